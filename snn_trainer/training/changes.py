"""Finding out that a Trainer's compiled steps are out of date, so that a change between steps takes effect.

What the libraries' code reads is compared attribute by attribute. The user's code is traced again, and compared with
what it computed before. A network takes several small updates' time to trace, so that is spared where its code
provably reads the same values.
"""

import io
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import nullcontext, redirect_stdout
from functools import partial
from typing import Any

import numpy as np

from .. import fingerprints, process
from ..errors import warn
from ..model.driver import Driver
from ..process import TRACING
from . import mistakes
from .options import HOOKS, Options
from .passes import Passes
from .reads import Reads
from .update import Updater

_MANY_COMPILES = 5
_SETTINGS = (
    "window",
    "reduction",
    "clip_norm",
    "lr_scale",
    "remat",
    "truncate",
    "micro_batch",
    "rule",
    "pool",
    "population",
)


class Rehearsed:
    """A part of the step that may run the user's code. ``rehearse`` traces it, and sums up what it computes."""

    def __init__(self, rehearse: Callable[[], Hashable]) -> None:
        self._rehearse = rehearse
        self._reads = Reads()
        self._digest = self._traced(noting=True)
        self.take_stock()

    def take_stock(self) -> None:
        """Tracing the user's code may itself change what that names, such as a count of calls."""
        places = self._reads.places()
        self._is_whole = self._reads.is_whole(places)
        self._named = [fingerprints.of_value(value, depth=0) for _, _, value in places]
        arrays = zip((value for _, _, value in places), self._named, strict=True)
        self._wide = {id(x): mark for x, mark in arrays if type(x) is np.ndarray and x.dtype.itemsize == 8}

    def has_changed(self, thorough: bool) -> bool | None:
        """None where it need not be traced to tell. With ``thorough`` it is, unless it has none of the user's code."""
        named, wide = self._named, self._wide
        self.take_stock()
        has_moved = named != self._named
        if self._is_whole and not has_moved and not (thorough and self._reads.functions):
            return None
        # While the compiled step lives, JAX gives each trace the same 32-bit copy of a 64-bit array.
        if any(self._wide.get(key, mark) != mark for key, mark in wide.items()):
            return True
        has_changed = self._traced(noting=has_moved) != self._digest
        self.take_stock()
        return has_changed

    def _traced(self, noting: bool) -> Hashable:
        """``noting`` which functions run slows the trace down."""
        with (
            TRACING,
            mistakes.explaining(),
            redirect_stdout(io.StringIO()),
            self._reads.noting() if noting else nullcontext(),
        ):
            digest = self._rehearse()
        mistakes.refuse_kept_placeholders(self._reads)
        return digest


class Changes:
    def __init__(self, trainer: Options, driver: Driver, updater: Updater, passes: Passes) -> None:
        self._trainer = trainer
        self._driver = driver
        self._updater = updater
        self._passes = passes
        self._counts: Counter[str] = Counter()
        self._attributes = self._of_attributes()
        self._rehearsed: dict[tuple[str, str, bool], Rehearsed] = {}  # By what is named if it changes, and its pass.

    def trace(self, trace: Callable[[], None]) -> None:
        """Trace a step, and note what it was traced with."""
        with TRACING, mistakes.explaining():
            rehearsals = self._passes.tracing(trace)
        for part, rehearse in (("the network", self._driver.rehearse), ("the optimiser", self._updater.rehearse)):
            if (part, "", False) not in self._rehearsed:
                self._rehearsed[part, "", False] = Rehearsed(rehearse)
        for rehearsal in rehearsals:
            key = ("a hook", rehearsal.function.__name__, rehearsal.mode.training)
            self._rehearsed[key] = Rehearsed(partial(self._passes.rehearse, rehearsal))
        for rehearsed in self._rehearsed.values():
            rehearsed.take_stock()
        self._attributes = self._of_attributes()  # After the trace, in which the user's code may set some.

    def found(self, function: str | None) -> bool:
        """Whether the steps must be compiled again. The hooks that ``function`` calls are traced again in any case."""
        now = self._of_attributes()
        changed = [name for name, before in self._attributes.items() if before != now[name]]
        if not changed:
            verdicts = {key: own.has_changed(key[1] == function) for key, own in self._rehearsed.items()}
            changed = sorted({f"Something that {key[0]} reads" for key, verdict in verdicts.items() if verdict})
            if False in verdicts.values():  # The user's code has run, and may have set some.
                self._attributes = self._of_attributes()
        if not changed:
            return False
        self._updater.refresh()
        self._driver.forget()
        self._attributes = self._of_attributes()
        self._counts.update(changed if self._rehearsed else ())
        self._rehearsed.clear()
        for name in changed:
            if self._counts[name] == _MANY_COMPILES:
                warn(
                    f"{name} keeps changing, and each change compiles the step again. Hold a number that changes in a "
                    "bm.Variable, and set its .value."
                )
        return True

    def _of_attributes(self) -> dict[str, Any]:
        names = (*_SETTINGS, *HOOKS, "rasters", "recorded")
        own = {f"self.{name}": fingerprints.of_value(getattr(self._trainer, name, None)) for name in names}
        own["The device"] = process.platform()
        return own | {"The network": self._driver.fingerprint(), "The optimiser": self._updater.fingerprint()}

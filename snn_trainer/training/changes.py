"""Finding out that a Trainer's compiled steps are out of date, so that a change between steps takes effect.

What the library's code reads is compared attribute by attribute. What a user's code reads is found by tracing that code
again. The hooks are quick to trace. A network is not, so it is traced only once something in its reach has changed.
"""

import io
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from typing import Any

import jax
import numpy as np

from .. import fingerprints
from ..errors import warn
from ..networks import Driver
from . import tracing
from .passes import Passes, Rehearsal
from .update import Updater

_MANY_COMPILES = 5


class Changes:
    def __init__(self, driver: Driver, updater: Updater, passes: Passes) -> None:
        self._driver = driver
        self._updater = updater
        self._passes = passes
        self._counts: Counter[str] = Counter()
        self._attributes = self._of_attributes({})
        self._is_traced = False
        self._hooks_code: list[Any] = []
        self._inner_code: list[Any] = []  # The user's code in the network and the optimiser.
        self._hooks_reach: Any = None
        self._inner_reach: Any = None
        self._inner_trace: Hashable = None
        self._hooks_traces: dict[tuple[str, bool], tuple[Rehearsal, Hashable]] = {}

    @contextmanager
    def tracing(self, settings: Callable[[], dict[str, Any]], parts: list[Any]) -> Iterator[None]:
        """Wrap the tracing of a step, and note what it was traced with. ``parts`` bring in the user's hooks."""
        driver = self._driver
        if not self._is_traced:
            self._hooks_code = fingerprints.users_code(parts)
            self._inner_code = fingerprints.users_code([*driver.nodes.values(), self._updater.opt])
        self._passes.rehearsals.clear()
        with tracing.explaining([*self._hooks_code, *self._inner_code]):
            yield
        for rehearsal in self._passes.rehearsals if self._hooks_code else ():
            name = rehearsal.function.__name__
            self._hooks_traces[name, rehearsal.mode.training] = rehearsal, self._of_hooks(rehearsal)
        if not self._is_traced:
            self._inner_trace = self._of_inner()
        self._is_traced = True
        self._attributes = self._of_attributes(settings())  # After the trace, in which the user's code may set some.
        self._hooks_reach = fingerprints.of_surroundings(self._hooks_code)
        self._inner_reach = fingerprints.of_surroundings(self._inner_code)

    def found(self, settings: dict[str, Any], function: str, thorough: bool) -> bool:
        """Whether the steps must be compiled again before ``function`` is run.

        Unless ``thorough``, the hooks too are traced only if something in their reach has changed.
        """
        now = self._of_attributes(settings)
        changed = [name for name, before in self._attributes.items() if before != now[name]]
        if self._is_traced:
            changed = changed or self._changed_code(function, thorough)
        if not changed:
            return False
        self._updater.refresh()
        self._attributes = self._of_attributes({})
        self._is_traced = False
        self._hooks_traces.clear()
        self._counts.update(changed)
        for name in changed:
            if self._counts[name] == _MANY_COMPILES:
                warn(
                    f"{name} keeps changing, and each change compiles the step again. Hold a number that changes in a "
                    "bm.Variable, and set its .value."
                )
        return True

    def _changed_code(self, function: str, thorough: bool) -> list[str]:
        if fingerprints.of_surroundings(self._inner_code) != self._inner_reach:
            if fingerprints.has_stale_copy(self._inner_code) or self._of_inner() != self._inner_trace:
                return ["Something that the network or the optimiser reads"]
            self._inner_reach = fingerprints.of_surroundings(self._inner_code)
        reach = fingerprints.of_surroundings(self._hooks_code)
        has_moved = reach != self._hooks_reach
        self._hooks_reach = reach
        traces = [
            trace for (name, _), trace in self._hooks_traces.items() if has_moved or (thorough and name == function)
        ]
        is_stale = has_moved and fingerprints.has_stale_copy(self._hooks_code)
        if is_stale or any(self._of_hooks(rehearsal) != before for rehearsal, before in traces):
            return ["Something that a hook reads"]
        return []

    def _of_attributes(self, settings: dict[str, Any]) -> dict[str, Any]:
        own = {f"self.{name}": fingerprints.of_value(value) for name, value in settings.items()}
        return own | {"The network": self._driver.fingerprint(), "The optimiser": self._updater.fingerprint()}

    def _of_hooks(self, rehearsal: Rehearsal) -> Hashable:
        keys = jax.ShapeDtypeStruct((rehearsal.batch.size,), np.uint32)
        with tracing.explaining(self._hooks_code), redirect_stdout(io.StringIO()):
            return fingerprints.of_trace(partial(self._passes.rehearse, rehearsal), rehearsal.batch, keys)

    def _of_inner(self) -> Any:
        if not self._inner_code:
            return None
        with tracing.explaining(self._inner_code), redirect_stdout(io.StringIO()):
            has_own_rule = bool(fingerprints.users_code([self._updater.opt]))
            return self._driver.fingerprint(deep=True), has_own_rule and fingerprints.of_trace(self._updater.rehearse)

"""Calling the steps: compiled once, compiled again when a setting changes, and freed with their Trainer."""

import gc
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import brainpy.math as bm
import jax

from ..diagnostics import eager, frozen, tracing, watch
from ..diagnostics.frozen import Frozen, Holder
from ..errors import warn
from ..networks import StackDriver
from . import steps

if TYPE_CHECKING:
    from .trainer import Trainer

# The Trainer's parts, and bookkeeping of ours and of BrainPy's. None is frozen into a step.
_NOT_FROZEN = (
    "_driver", "_updater", "_placement", "_checker", "_compiled", "_progress", "_feed", "_drawn", "_settled",
    "_implicit_vars", "_implicit_nodes", "_before_updates", "_after_updates", "_current_inputs", "_delta_inputs",
    "_abc_impl",
)  # fmt: skip
_MANY_COMPILES = 5

attributes_read: ContextVar[set[str] | None] = ContextVar("attributes_read", default=None)
"""While a step is traced: the Trainer's attributes that it reads. Others, such as a user's log, may change freely."""


class Compiled:
    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self.watched = watch.Watched()
        self._frozen: Frozen | None = None
        self._read: set[str] = set()
        self._changes: Counter[str] = Counter()
        self._environment: dict[str, Any] = {}
        # cls_jit keeps its first argument for as long as its cache lives, so it gets only a weak reference.
        self._jitted = bm.cls_jit(lambda own, step, *args: own()._trace(step, *args), static_argnums=(0,))
        weakref.finalize(self, self._jitted.clear_cache)

    def call(self, step: Callable[..., Any], *args: Any) -> Any:
        """Run one of ``steps``. If it raises, or is not an update, every variable is left as it was."""
        trainer = self._trainer
        driver, placement = trainer._driver, trainer._placement
        lasting = [*driver.variables.values(), *trainer._updater.state.values()]
        for variable in lasting if placement.mesh else ():
            variable.value = placement.replicate(variable.value)
        entry = [(variable, variable.value) for variable in (*lasting, *driver.transient, bm.random.DEFAULT)]
        try:
            if trainer.debug:
                result = self._uncompiled(step, *args)
            else:
                self._refresh()
                result = self._jitted(weakref.ref(self), step, *args)
            if step is steps.update:
                del entry[: len(lasting)]
            return result
        finally:
            for variable, value in entry:
                variable.restore_value(value)

    def _uncompiled(self, step: Callable[..., Any], *args: Any) -> Any:
        with ExitStack() as stack:
            stack.enter_context(watch.collecting(self.watched))
            stack.enter_context(eager.showing_numbers())
            if not isinstance(self._trainer._driver, StackDriver):  # A user's update may hold prints too.
                stack.enter_context(jax.disable_jit())
            return step(self._trainer, *jax.tree.map(jax.numpy.asarray, args))

    def _trace(self, step: Callable[..., Any], *args: Any) -> Any:
        placement = self._trainer._placement
        with self._noting_attributes(), tracing.explaining(), watch.collecting(self.watched), placement.tracing():
            return placement.everywhere(step(self._trainer, *args))

    @contextmanager
    def _noting_attributes(self) -> Iterator[None]:
        assert self._frozen is not None
        token = attributes_read.set(self._read)
        try:
            yield
        finally:
            attributes_read.reset(token)
            self._frozen.after_tracing()

    def _refresh(self) -> None:
        trainer = self._trainer
        self._environment["dt"] = trainer._driver.dt
        if self._frozen is None:
            self._frozen = Frozen(list(self._holders()), skip=[trainer], skip_names=_NOT_FROZEN)
        elif changes := [name for name in self._frozen.changes() if self._matters(name)]:
            self._jitted.clear_cache()
            gc.collect()  # While the old step lives, JAX reuses its copy of a NumPy array that has changed in place.
            trainer._updater.forget_compiled()
            self._changes.update(changes)
            for name in changes:
                if self._changes[name] == _MANY_COMPILES:
                    warn(
                        f"{name} keeps changing, and each change compiles the step again. Hold a number that changes "
                        "in a bm.Variable, and set its .value."
                    )

    def _matters(self, change: str) -> bool:
        return not change.startswith("self.") or change.removeprefix("self.") in self._read

    def _holders(self) -> Iterator[Holder]:
        trainer = self._trainer
        opt, nodes = trainer._updater.opt, trainer._driver.nodes
        objects = {"self": trainer, "opt": opt, "opt.lr": opt.lr}
        objects |= {f"net.{path}".rstrip("."): node for path, node in nodes.items()}
        yield Holder("brainpy", self._environment)
        for label, holder in objects.items():
            yield Holder(label, vars(holder), is_users=not type(holder).__module__.startswith("brain"))
        cells = [node.cell for node in nodes.values() if hasattr(node, "cell")]
        for kind, holder in {type(holder): holder for holder in (*objects.values(), *cells)}.items():
            yield from frozen.outside_values(kind, holder)

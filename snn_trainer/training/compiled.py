"""Calling a Trainer's steps under ``bm.cls_jit``, with little work on the host. They are freed with their Trainer."""

import gc
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import brainpy.math as bm
import jax

from ..errors import InputError
from ..networks import Driver
from ..networks.stepped import SteppedDriver
from ..parallel import Placement
from . import eager, watch
from .update import Updater

Watched = dict[str, float]


class _Program(NamedTuple):
    """One step, traced for one shape of batch."""

    states: list[Any]  # Every variable that it touches, in the order in which it takes their values.
    kept: list[tuple[int, Any]]  # Those whose new values outlast an update, each with its place;
    foreign: list[tuple[int, Any]]  # and those that outlast an evaluation too, being neither the network's nor opt's.
    calls_host: bool


class Compiled:
    """BrainPy's wrapper finds, checks and assigns each variable on every call, which takes longer than a small update.

    So the wrapper only traces here. Its inner function is called with the values, and while ``holding`` the new ones
    go straight into the next call.
    """

    def __init__(self, trainer: Any, driver: Driver, updater: Updater, placement: Placement) -> None:
        self._trainer = trainer
        self._driver = driver
        self._updater = updater
        self._placement = placement
        self._programs: dict[Hashable, _Program] = {}
        self._held: dict[int, tuple[Any, Any]] = {}  # By a variable's id: it, and the value that it is due.
        self._holds = False
        # cls_jit keeps its first argument for as long as its cache lives, so it gets only a weak reference.
        self._self = weakref.ref(self)
        self._jitted = bm.cls_jit(lambda own, method, *args: own().trace(method, *args), static_argnums=(0,))
        weakref.finalize(self, self._jitted.clear_cache)

    def trace(self, method: Callable[..., Any], *args: Any) -> Any:
        placement = self._placement
        result = method(self._trainer, *args)
        for variable in self._lasting() if placement.mesh else ():
            variable.value = placement.everywhere(variable.value)
        return placement.everywhere(result)

    def has(self, step: Any, *args: Any) -> bool:
        return _signature(step, args) in self._programs

    def prepare(self, step: Any, *args: Any) -> None:
        """Trace a method of the Trainer."""
        self.release()
        self._replicate()
        traced = self._jitted.stateful_fun
        touched = traced.get_state_trace(self._self, step.__func__, *args, compile_if_miss=True)
        passing = set(map(id, self._passing()))
        lasting = set(map(id, self._lasting()))
        written = zip(enumerate(touched.states), touched.been_writen, strict=True)
        kept = [(place, state) for (place, state), is_written in written if is_written and id(state) not in passing]
        self._programs[_signature(step, args)] = _Program(
            states=list(touched.states),
            kept=kept,
            foreign=[(place, state) for place, state in kept if id(state) not in lasting],
            calls_host=bool(traced.get_jaxpr(self._self, step.__func__, *args).effects),
        )

    def call(self, step: Any, *args: Any, label: str, keep: bool) -> tuple[Any, Watched]:
        """Start a prepared step. Unless ``keep``, the network and the optimiser are left as they were."""
        program = self._programs[_signature(step, args)]
        held = self._held
        if not held:
            self._replicate()
        values = [held[id(state)][1] if id(state) in held else state.value for state in program.states]
        watched: Watched = {}
        if program.calls_host:
            with watch.showing(label, watched):
                written, result = self._run(values, step, args)
        else:
            written, result = self._run(values, step, args)
        held.update(
            {id(state): (state, written[place]) for place, state in (program.kept if keep else program.foreign)}
        )
        if not self._holds:
            self.release()
        return result, watched

    def uncompiled(self, step: Any, *args: Any, label: str, keep: bool) -> tuple[Any, Watched]:
        """The same, line by line and with plain numbers."""
        self.release()
        self._replicate()
        passing = [(variable, variable.value) for variable in self._passing()]
        has_own_step = isinstance(self._driver, SteppedDriver)  # It may hold prints too, and a loop would trace it.
        undone = passing + [(variable, variable.value) for variable in self._lasting()]
        watched: Watched = {}
        try:
            with watch.showing(label, watched), eager.showing_numbers(), jax.disable_jit(has_own_step):
                result = step(*jax.tree.map(jax.numpy.asarray, args))
            undone = passing if keep else undone
        finally:
            for variable, value in undone:
                variable.restore_value(value)
        return result, watched

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Within this, the variables are out of date until ``release``."""
        before = self._holds
        self._holds = True
        try:
            yield
        finally:
            self._holds = before
            self.release()

    def release(self) -> None:
        """Give the variables their new values."""
        for variable, value in self._held.values():
            variable.value = value
        self._held.clear()

    def forget(self) -> None:
        self._programs.clear()
        self._jitted.clear_cache()
        gc.collect()  # While the old step lives, JAX reuses its copy of a NumPy array that has changed in place.

    def _run(self, values: list[Any], step: Any, args: tuple) -> tuple[Any, Any]:
        try:
            return self._jitted.jitted_fun(values, self._self, step.__func__, *args)
        except jax.errors.JaxRuntimeError as error:
            raise explained(error) from None

    def _lasting(self) -> list[Any]:
        return [*self._driver.variables.values(), *self._updater.state.values()]

    def _passing(self) -> list[Any]:
        return [*self._driver.transient, bm.random.DEFAULT]

    def _replicate(self) -> None:
        for variable in self._lasting() if self._placement.mesh else ():
            variable.value = self._placement.replicate(variable.value)


def explained(error: Exception) -> Exception:
    """XLA's error; or, where it ran out of memory, one that says what to do."""
    if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
        return error
    return InputError(
        f"This step does not fit in memory ({str(error).splitlines()[0][:120]}). Use fewer neurons, a smaller "
        "batch_size or micro_batch (--batch-size, --micro-batch), or remat (--remat) for long trials."
    )


def _signature(step: Any, args: tuple) -> Hashable:
    leaves, structure = jax.tree.flatten(args)
    return step.__func__, structure, *[(leaf.shape, leaf.dtype) for leaf in leaves]

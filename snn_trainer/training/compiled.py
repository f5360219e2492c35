"""Calling a Trainer's steps under ``bm.cls_jit``, with little work on the host. They are freed with their Trainer."""

import gc
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np

from .. import process
from ..backends.packing import packed
from ..backends.packs import PackedVariables
from ..errors import InputError
from ..model.driver import Driver
from ..model.traced import TracedDriver
from ..parallel import Placement
from ..process import TRACING, prepare_thread
from . import watch
from .changes import Changes
from .compiling import compile_unless_stopped
from .options import Options
from .update import Updater

# Updates share a call where each is so small that the call would take longer.
_SHARED = 16
SMALL_BYTES = 2**17  # Of a batch.
_SMALL_WORK = 2e7  # Steps times trials times weights.


class Started(NamedTuple):
    """A step that is under way."""

    result: Callable[[], Any]  # Gives None if the step could not be run.
    watched: dict[str, float]
    sharing: int = 1  # How many such steps one call may hold.


class _CompiledStep(NamedTuple):
    """One step, traced for one shape of batch."""

    run: Callable[..., tuple[list[Any], Any]]  # From the values of ``kept`` and ``read``, and the step's arrays.
    kept: PackedVariables  # Those that get new values.
    read: PackedVariables  # The others that it needs.
    calls_host: bool
    sharing: int
    donates: bool  # Whether a call writes over the values of ``kept`` that it is given.


@dataclass
class _SharedCall:
    steps: list[list[Any]] = field(default_factory=list)  # Each one's arrays.
    result: Any = None


class Compiled:
    """BrainPy's wrapper finds, checks and assigns each variable on every call, which takes longer than a small update.

    So the wrapper only traces here. The trace is called with the bare values, and while ``holding`` the new ones go
    straight into the next call.
    """

    def __init__(
        self, options: Options, driver: Driver, updater: Updater, placement: Placement, changes: Changes
    ) -> None:
        self._options = options
        self._driver = driver
        self._updater = updater
        self._placement = placement
        self._changes = changes
        self._steps: dict[str, Callable[..., Any]] = {}
        self._programs: dict[Hashable, _CompiledStep] = {}
        self.received: Callable[[], int] = lambda: 0  # The signal that ends a compile, if one is being held back.
        self._holds = False
        self._held: _CompiledStep | None = None  # The latest program,
        self._kept: list[Any] = []  # and the values of its variables.
        self._read: list[Any] | None = None
        self._next = _SharedCall()
        with TRACING:
            bm.random.DEFAULT.check_if_deleted()  # It makes its key on first use, which must not be inside a trace.
        # cls_jit keeps its first argument for as long as its cache lives, so it gets only a weak reference.
        self._jitted = bm.cls_jit(lambda own, name, *args: own().trace(name, *args), static_argnums=(0,))
        weakref.finalize(self, self._jitted.clear_cache)

    def trace(self, name: str, *args: object) -> Any:
        result = self._steps[name](*args)
        for variable in self._lasting() if self._placement.mesh else ():
            variable.value = self._placement.everywhere(variable.value)
        return self._placement.everywhere(result)

    def refresh(self, function: str | None = None) -> None:
        """Drop what was compiled if anything has changed. ``function`` names the pass that is to be made."""
        prepare_thread()
        if self._changes.found(function):
            self.release()
            self._jitted.clear_cache()
            if self._programs:
                self._programs.clear()
                gc.collect()  # While the old step lives, JAX reuses its copy of a NumPy array that was edited.

    def start(self, step: Callable[..., Any], *args: object, label: str, keep: bool = False) -> Started:
        """Run a step on a batch. Unless ``keep``, the network and the optimiser stay as they were."""
        if self._options.debug:
            return self._start_uncompiled(step, args, label, keep)
        arrays, structure = jax.tree.flatten(args)
        signature = (step.__name__, structure, *[(array.shape, array.dtype) for array in arrays])
        program = self._programs.get(signature)
        if program is None or program is not self._held:
            self.release()
            self._replicate()
            if program is None:
                program = self._programs[signature] = self._prepare(step, args, keep)
            self._held = program
            self._kept = program.kept.values()
            if program.donates:  # Others may hold the variables' own arrays.
                self._kept = jax.device_put(self._kept, may_alias=False)
        call = self._next
        call.steps.append(arrays)
        watched: dict[str, float] = {}
        if len(call.steps) == program.sharing:
            with watch.showing(label, watched) if program.calls_host else nullcontext():
                self._send()
        if not (self._holds and keep):
            self.release()
        place = len(call.steps) - 1 if program.sharing > 1 else None
        return Started(partial(self._result, call, place), watched, program.sharing)

    def _start_uncompiled(self, step: Callable[..., Any], args: tuple, label: str, keep: bool) -> Started:
        """Run a step line by line, with plain numbers."""
        self.release()
        self._replicate()
        has_own_step = isinstance(self._driver, TracedDriver)  # It may hold prints too, and a loop would trace it.
        passing = [(variable, variable.value) for variable in self._passing()]
        undone = passing + [(variable, variable.value) for variable in self._lasting()]
        watched: dict[str, float] = {}
        try:
            with TRACING, watch.showing(label, watched), jax.disable_jit(has_own_step):
                result = step(*jax.tree.map(jnp.asarray, args))
            undone = passing if keep else undone
        finally:
            for variable, value in undone:
                variable.restore_value(value)
        return Started(lambda: result, watched)

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Within this, the variables that an update changes are out of date until ``release``."""
        before = self._holds
        self._holds = True
        try:
            yield
        finally:
            self._holds = before
            self.release()

    def release(self, variables: list[Any] | None = None) -> None:
        """Let the variables be read and assigned: all of them, or at least these."""
        self._send()
        self._read = None
        if self._held is None or (
            variables is not None and set(map(id, variables)).isdisjoint(map(id, self._held.kept.variables))
        ):
            return
        self._held.kept.assign(self._kept)
        self._held = None
        self._kept = []

    def _send(self) -> None:
        """Make the call that has been filled so far."""
        call = self._next
        program = self._held
        if program is None or not call.steps:
            return
        self._next = _SharedCall()
        if self._read is None:
            self._read = program.read.values()
        arrays = _for_one_call(call.steps, program.sharing)
        try:
            self._kept, call.result = program.run(self._kept, self._read, arrays)
        except jax.errors.JaxRuntimeError as error:
            if any(array.is_deleted() for array in jax.tree.leaves(self._kept) if isinstance(array, jax.Array)):
                self._held = None  # The variables keep the values that they last had.
            raise explained(error) from None

    def _result(self, call: _SharedCall, place: int | None) -> Any:
        if call is self._next:
            self._send()
        return call.result if place is None else jax.tree.map(lambda rows: np.asarray(rows)[place], call.result)

    def _prepare(self, step: Callable[..., Any], args: tuple, keep: bool) -> _CompiledStep:
        traced = self._jitted.stateful_fun
        self._steps[step.__name__] = step
        static = (weakref.ref(self), step.__name__)
        self._changes.trace(lambda: traced.make_jaxpr(*static, *args))
        touched = traced.get_state_trace(*static, *args)
        states = list(touched.states)
        undone = set(map(id, self._passing() if keep else [*self._passing(), *self._lasting()]))
        kept = [i for i, state in enumerate(states) if touched.been_writen[i] and id(state) not in undone]
        read = [i for i, state in enumerate(states) if i not in kept and state is not bm.random.DEFAULT]
        structure = jax.tree.structure(args)
        calls_host = bool(traced.get_jaxpr(*static, *args).effects)
        is_packed = self._placement.mesh is None and not calls_host
        changing, fixed = (PackedVariables([states[i] for i in places], is_packed) for places in (kept, read))

        def run(kept_values: list[Any], read_values: list[Any], arrays: list[Any]) -> tuple[list[Any], Any]:
            unpacked = [*changing.packs.unpack(kept_values), *fixed.packs.unpack(read_values)]
            given = dict(zip([*kept, *read], unpacked, strict=True))
            # Every pass seeds the global generator itself.
            values = [given[i] if i in given else jax.random.key(0) for i in range(len(states))]
            written, result = traced.jaxpr_call(values, *static, *jax.tree.unflatten(structure, arrays))
            return changing.packs.pack([written[i] for i in kept]), result

        one = packed(run) if is_packed else run
        sharing = _SHARED if keep and not calls_host and self._is_small(args) else 1
        whole = one if sharing == 1 else _in_turn(one, traced.get_out_shapes(*static, *args)[0])
        arrays = jax.tree.leaves(args)
        donates = keep and process.platform() != "cpu"  # An accelerator's memory is scarce.
        jitted = jax.jit(whole, donate_argnums=(0,) if donates else ())
        lowered = jitted.lower(changing.values(), fixed.values(), _for_one_call([arrays], sharing))
        compile_unless_stopped(lowered, self.received)
        return _CompiledStep(jitted, changing, fixed, calls_host, sharing, donates)

    def _is_small(self, args: tuple) -> bool:
        batch = args[0]
        arrays = jax.tree.leaves(args)
        weights = sum(variable.size for variable in self._updater.trained.values())
        return (
            self._placement.mesh is None
            and not any(isinstance(array, jax.Array) for array in arrays)
            and sum(array.nbytes for array in arrays) <= SMALL_BYTES
            and batch.steps * batch.size * weights <= _SMALL_WORK
        )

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


def _in_turn(run: Callable[..., tuple], shapes: object) -> Callable[..., tuple]:
    """``run`` for each of some stacked steps. Their number is an argument, so any grouping gives the same bits."""

    def several(kept: list[Any], read: list[Any], arrays: list[Any]) -> tuple[list[Any], Any]:
        count, *stacked = arrays

        def one(place: jax.Array, carry: tuple) -> tuple:
            values, result = run(carry[0], read, [jax.lax.dynamic_index_in_dim(x, place, 0, False) for x in stacked])
            store = partial(jax.lax.dynamic_update_index_in_dim, index=place, axis=0)
            return values, jax.tree.map(store, carry[1], result)

        results = jax.tree.map(lambda like: jnp.zeros((_SHARED, *like.shape), like.dtype), shapes)
        return jax.lax.fori_loop(np.int32(0), count, one, (kept, results))

    return several


def _for_one_call(steps: list[list[Any]], sharing: int) -> list[Any]:
    return steps[0] if sharing == 1 else [np.int32(len(steps)), *_stacked(steps)]


def _stacked(steps: list[list[Any]]) -> Iterator[np.ndarray]:
    for arrays in zip(*steps, strict=True):
        stack = np.zeros((_SHARED, *arrays[0].shape), arrays[0].dtype)
        stack[: len(arrays)] = arrays
        yield stack

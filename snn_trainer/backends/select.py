"""Choosing a back end."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .. import process
from ..circuit.core import Circuit, Runner, Span, State, Trace, UnavailableError
from ..errors import InputError, warn
from . import loop, sparse_inputs, staged
from .cpu import runner as cpu
from .cuda import runner as cuda

BACKENDS = ("auto", "native", "loop")
_explained: set[str] = set()


class Backend(NamedTuple):
    name: str
    run: Runner
    max_events_per_step: float = 0.0  # The spikes a step below which it wants sparse inputs as a ``SpikeList``.
    lists_in_chunks: bool = False  # Whether it can run some of a ``SpikeList``'s steps.
    holds_stills: bool = False  # Whether it takes ``StillInputs`` as they are.
    run_from_rest: Runner | None = None  # A quicker way for whole trials, which takes and gives None for a state.
    run_by_traces: Runner | None = None  # Its own ``eligibility.run``, if it has one.
    kernels: str | None = None  # What it calls them.
    on_scan: tuple[tuple[str, str], ...] = ()  # The signals whose time loop it leaves to XLA, each with why.

    def runner_of(self, signal: str) -> str:
        """In words, what runs the neurons that send a signal."""
        why = dict(self.on_scan).get(signal)
        return f"XLA: {why}" if why else self.kernels or "XLA"


def select(requested: str, circuit: Circuit) -> Backend:
    """The back end for a circuit, whose arrays may be mere shapes. Its kernels are compiled here if need be."""
    if requested != "loop":
        try:
            return native(requested, circuit)
        except UnavailableError as error:
            reason = f"The native back end is not available: {error}."
            fall_back(requested, reason)
    if process.platform() != "cpu" and not circuit.stateful():
        return Backend("loop", staged.run)
    return Backend("loop", loop.run, max_events_per_step=sparse_inputs.break_even(circuit))


def fall_back(requested: str, reason: str, explained: set[str] = _explained) -> None:
    """Raise where "native" was asked for. Otherwise say, once for each reason, that "loop" is taken."""
    if requested == "native":
        raise InputError(f'{reason} backend="loop" runs any network, everywhere.')
    if reason not in explained:
        explained.add(reason)
        warn(
            f'{reason} It runs on "loop", which gives the same results more slowly. backend="loop" hides this warning.'
        )


def native(requested: str, circuit: Circuit) -> Backend:
    """Raises ``UnavailableError``, where ``select`` would fall back."""
    if circuit.dtype != "float32":
        raise UnavailableError(f"it is float32 only, and the network is {circuit.dtype}")
    if process.platform() == "cpu":
        cpu.load(circuit)
        if circuit.stateful():
            return Backend("native", _differentiated_on_loop, kernels="CPU kernel")
        by_traces = partial(cpu.run, by_traces=True)
        return Backend(
            "native",
            cpu.run,
            math.inf,
            lists_in_chunks=True,
            holds_stills=True,
            run_from_rest=cpu.run,
            run_by_traces=by_traces,
            kernels="CPU kernel",
        )
    circuit.refuse_stateful_terms()
    if process.platform() != "gpu":
        raise UnavailableError(f"it has no kernels for {process.platform()}")
    if "rocm" in process.device().client.platform_version.lower():
        raise UnavailableError("its kernels are for CUDA, and this GPU runs ROCm")
    return _on_cuda(requested, circuit)


def _on_cuda(requested: str, circuit: Circuit) -> Backend:
    """It is called "native" only if every time loop is a kernel."""
    timed = requested != "native"
    choices = cuda.load(circuit, timed)
    on_scan = []
    for stage, choice in choices:
        signals = [name for block in stage for name in block.outputs]
        if choice.reason:
            names = ", ".join(map(repr, dict.fromkeys(name.partition(":")[0] for name in signals)))
            fall_back(requested if choice.is_fault else "auto", f"There is no kernel for {names}: {choice.reason}.")
        if choice.launcher is None:
            on_scan += [(name, choice.reason or "its scan proved faster than the kernel") for name in signals]
    name = "native" if not on_scan else "mixed" if any(choice.launcher for _, choice in choices) else "loop"
    return Backend(name, partial(cuda.run, timed=timed), kernels="CUDA kernel", on_scan=tuple(on_scan))


def _differentiated_on_loop(circuit: Circuit, inputs: jax.Array, state: State, span: Span) -> Trace:
    """The kernels keep a term's state going forward only. They cannot record it at each step either."""

    def run_by(runner: Runner, *arguments: Any) -> Trace:
        *given, start, lengths, keys = arguments
        return runner(*given, Span(start, span.steps, lengths, keys))  # type: ignore[call-arg]

    if any(term.shown for term in circuit.stateful()):
        return loop.run(circuit, inputs, state, span)
    run = jax.custom_jvp(lambda *arguments: run_by(cpu.run, *arguments))
    run.defjvp(partial(jax.jvp, partial(run_by, loop.run)))
    return run(circuit, inputs, state, jnp.asarray(span.start, jnp.int32), span.lengths, span.keys)

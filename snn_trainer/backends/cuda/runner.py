"""The native GPU back end: each stage's time loop in a kernel that is generated from its blocks and terms.

XLA keeps the products that cover all steps at once, and the stages that no kernel serves.
"""

import os
import re
import subprocess
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import brainevent

from ...batch import Inputs
from ...circuit.core import Block, Circuit, Signals, Span, State, Trace, UnavailableError
from ...errors import InputError
from .. import build, staged, timings
from . import check
from .launch import SIGNATURES, TILE, Launcher
from .stage import LoopKernel

# Contraction is off so that the backward pass, which replays the cell, rounds as the forward pass did.
FLAGS = ["--fmad=false"]
NO_NVCC = (
    'nvcc was not found. pip install "snn_trainer[cuda]" brings it, with JAX for CUDA 13. The cuda12 extra brings '
    "none: with that, set CUDA_HOME to a CUDA 12 toolkit"
)

Stage = tuple[Block, ...]
_verdicts: dict[LoopKernel, Launcher | str] = {}  # Each kernel that passed its check, or why it did not.


class StageRunner(NamedTuple):
    """What runs a stage: a kernel, or else XLA's scan, because it is the faster or for a reason."""

    launcher: Launcher | None = None
    reason: str | None = None
    is_fault: bool = False  # Whether a kernel fits, but could not be built or was wrong.


def load(circuit: Circuit, timed: bool) -> list[tuple[Stage, StageRunner]]:
    """For each stage that has a time loop. Its kernel is compiled, and checked on the device, once in a process.

    With ``timed``, a recurrent stage uses its kernel only where that proves faster than XLA's scan.
    """
    check.remember(circuit.blocks)
    stages = staged.time_loops(circuit)
    kernels = ((_kernel(stage), stage) for stage in stages)
    _build({kernel: stage for kernel, stage in kernels if isinstance(kernel, LoopKernel) and kernel not in _verdicts})
    return [(stage, _choice(stage, timed)) for stage in stages]


def run(circuit: Circuit, inputs: Inputs, state: State, span: Span, timed: bool) -> Trace:
    """A ``Runner``, once ``timed`` is given."""

    def time_loop(stage: Stage, drives: staged.Drives, state: State, span: Span) -> tuple[State, Signals]:
        return (launchers.get(stage[0].outputs) or staged.scan)(stage, drives, state, span)

    launchers = {stage[0].outputs: choice.launcher for stage, choice in load(circuit, timed)}
    return staged.run(circuit, inputs, state, span, time_loop)


def _kernel(stage: Stage) -> LoopKernel | str:
    try:
        return LoopKernel.of(stage)
    except UnavailableError as error:
        return str(error)


def _choice(stage: Stage, timed: bool) -> StageRunner:
    kernel = _kernel(stage)
    verdict = kernel if isinstance(kernel, str) else _verdicts[kernel]
    if isinstance(verdict, str):
        return StageRunner(reason=verdict, is_fault=not isinstance(kernel, str))
    if timed and verdict.kernel.products and not check.beats_the_scan(verdict, stage, source([verdict.kernel])):
        return StageRunner()
    return StageRunner(verdict)


def _build(new: dict[LoopKernel, Stage]) -> None:
    """Kernels are built together, since nvcc is slow to start. Each stands or falls by its own check."""
    verdicts: list[Launcher | str] = []
    try:
        library = compile_kernels(source(list(new))) if new else ""
        for place, (kernel, stage) in enumerate(new.items()):
            fault = check.fault(launcher := Launcher(library, place, kernel), stage)
            verdicts.append(f"its CUDA kernel failed the check against loop ({fault})" if fault else launcher)
    except UnavailableError as error:
        verdicts = [str(error)] * len(new)
    for kernel, verdict in zip(new, verdicts, strict=True):
        agreed = timings.agreed(source([kernel]) + "is sound", verdict if isinstance(verdict, str) else "yes")
        if agreed == "yes" and isinstance(verdict, str):
            raise InputError(f'Another process has a kernel, but here {verdict}. Give all of them backend="loop".')
        _verdicts[kernel] = verdict if agreed == "yes" else agreed


def source(kernels: Sequence[LoopKernel]) -> str:
    loops = "".join(kernel.source(f"loop{i}") for i, kernel in enumerate(kernels))
    table = ", ".join(f"loop{i}::Kernel" for i in range(len(kernels)))
    return f"constexpr int TILE = {TILE};\n" + build.expand("cuda/cuda.cu", f"{loops}#define ST_LOOPS {table}\n")


def compile_kernels(text: str) -> str:
    """The name of the loaded library."""

    def compile_as(name: str) -> object:
        attempt = partial(brainevent.load_cuda_inline, name, text, SIGNATURES, extra_cuda_cflags=FLAGS)
        try:
            return attempt()
        except brainevent.HeaderNotFoundError:
            # The nvcc on the PATH is often a script, with no headers beside it. The real one can say where it is.
            steps = subprocess.run(["nvcc", "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True)
            home = re.search(r"^#\$ TOP=(.+)$", steps.stderr, re.MULTILINE)
            if home is None or "CUDA_HOME" in os.environ:
                raise
            os.environ["CUDA_HOME"] = os.path.normpath(home[1])
            try:
                return attempt()
            finally:
                del os.environ["CUDA_HOME"]

    try:
        return build.load(f"{text}{FLAGS}", compile_as)
    except UnavailableError as error:
        if isinstance(error.__cause__, brainevent.NvccNotFoundError):
            raise UnavailableError(NO_NVCC) from error
        raise

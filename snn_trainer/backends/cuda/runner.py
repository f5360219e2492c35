"""The native GPU back end: a block's time loop in one launch forward, and one backward.

XLA keeps the products that cover all steps at once, and the stages that no kernel fits. cuda_neuron.h
describes the arrays.
"""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import brainevent
import jax
import jax.numpy as jnp
import numpy as np

from ...circuit.core import Block, Circuit, Port, Runner, Signals, Span, State, Trace, UnavailableError
from ...circuit.plan import plan
from ...circuit.terms import Dense
from .. import build, staged
from ..codegen import block_source
from ..staged import Drives
from . import check

TILE = 16  # Steps between the states that a feed-forward block keeps for the backward pass.
WARP = 32
# Each trial of a recurrent block reads the whole matrix at every backward step, where XLA reads it once for the batch.
WIDEST_UNTIMED = 256  # Up to here, at least half of the matrix stays in registers.
WIDEST_POSSIBLE = 8192  # One step's outputs must fit in shared memory.
# Contraction is off so that the backward pass, which replays the cell, rounds as the forward pass did.
FLAGS = ["--fmad=false"]
SIGNATURES = {
    "forward": ["arg"] * 5 + ["ret"] * 3 + ["attr.layer:int32", "stream"],
    "backward": ["arg"] * 7 + ["ret"] * 3 + ["attr.layer:int32", "stream"],
}
NO_NVCC = (
    'nvcc was not found. pip install "snn_trainer[cuda]" brings it, with JAX for CUDA 13. jax[cuda12] brings none: '
    "either uninstall jax-cuda12-plugin and jax-cuda12-pjrt first, or keep them and set CUDA_HOME to a CUDA 12 toolkit"
)


class Feedback(NamedTuple):
    """Which of a block's outputs comes back, and into which port."""

    output: int
    port: int


class LoopKernel(NamedTuple):
    """All that a time loop is compiled for. Steps and trials are run-time arguments."""

    cell: str
    width: int
    ports: int
    outputs: int
    feedback: Feedback | None = None

    @classmethod
    def of(cls, stage: Sequence[Block]) -> "LoopKernel | None":
        """The kernel for a stage whose ports hold only the terms that read the stage itself, if there is one."""
        block, *others = stage
        if others or not block.ports:
            return None
        sizes = block.width, len(block.ports), len(block.outputs)
        match [(place, term) for place, port in enumerate(block.ports) for term in port.terms]:
            case [] if block.rest:
                return cls(block_source(block), *sizes)
            case [(port, Dense(source=source, delay=1))] if block.width <= WIDEST_POSSIBLE:
                return cls(block_source(block), *sizes, Feedback(block.outputs.index(source), port))
        return None

    def spelled(self, cell: str) -> str:
        if self.feedback is None:
            return f"Feedforward<{cell}, {self.width}>"
        return f"Recurrent<{cell}, {self.width}, {self.feedback.output}, {self.feedback.port}>"


_checked: dict[LoopKernel, "Launcher"] = {}
_failed: dict[tuple[LoopKernel, ...], str] = {}  # Remembered, because finding out again would take another compile.


def load(circuit: Circuit, timed: bool = True) -> Runner:
    """Compile, or find in the cache, a circuit's kernels. The first use in a process checks them on the device.

    With ``timed``, a wide recurrent block uses its kernel only where that proves faster than XLA's scan.
    """
    if not _launchers(circuit):
        raise UnavailableError("its CUDA kernels fit none of this network's populations")

    def run(circuit: Circuit, inputs: jax.Array, state: State, span: Span) -> Trace:
        return staged.run(circuit, inputs, state, span, Library(_launchers(circuit), timed))

    return run


def _launchers(circuit: Circuit) -> dict[LoopKernel, "Launcher"]:
    """The kernels that are new to this process are built together, since nvcc is slow to start."""
    examples = fitting(circuit)
    new = tuple(kernel for kernel in examples if kernel not in _checked)
    if new and new not in _failed:
        try:
            library = Library.of(compile_kernels(source(new)), new)
            check.verify(library, [examples[kernel] for kernel in new])
            _checked.update(library.launchers)
        except UnavailableError as error:
            _failed[new] = str(error)
    if new in _failed:
        raise UnavailableError(_failed[new])
    return {kernel: _checked[kernel] for kernel in examples}


def fitting(circuit: Circuit) -> dict[LoopKernel, Block]:
    """The kernels that a circuit can use, each with a block that it fits, cut off from the rest of the circuit."""
    found = {}
    for stage in plan(circuit):
        if len(stage) == 1:
            block = circuit.blocks[stage[0]]
            ports = (Port(tuple(term for term in port.terms if term.source in block.outputs)) for port in block.ports)
            alone = replace(block, ports=tuple(ports))
            if kernel := LoopKernel.of([alone]):
                found[kernel] = alone
    return found


def source(kernels: Sequence[LoopKernel]) -> str:
    structs = "".join(f"struct Cell{i} {{\n{kernel.cell}}};\n" for i, kernel in enumerate(kernels))
    table = ", ".join(kernel.spelled(f"Cell{i}") for i, kernel in enumerate(kernels))
    return build.expand("cuda/cuda.cu", f"constexpr int TILE = {TILE};\n{structs}#define ST_LAYERS {table}\n")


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


@dataclass(frozen=True)
class Library:
    """A ``staged.TimeLoop``. Each trial stops at its length: its state stays as it was, and its outputs are zero."""

    launchers: Mapping[LoopKernel, "Launcher"]
    timed: bool = False

    @classmethod
    def of(cls, name: str, kernels: Sequence[LoopKernel]) -> "Library":
        """All that was compiled from ``source(kernels)``."""
        return cls({kernel: Launcher(name, place, kernel) for place, kernel in enumerate(kernels)})

    def __call__(self, stage: tuple[Block, ...], drives: Drives, state: State, span: Span) -> tuple[State, Signals]:
        kernel = LoopKernel.of(stage)
        block = stage[0]
        if kernel is None or not self._is_worth_using(kernel, block, len(span.lengths)):
            return staged.scan(stage, drives, state, span)
        plane = (len(span.lengths), block.width)
        sent_last = [line[0] for line in state.lines.values()]
        outputs, last = _fused(
            self.launchers[kernel],
            _stacked(block.constants, plane[1:]),
            next((term.matrix() for term in block.terms()), None),
            _stacked(drives[0], (span.steps, *plane)),
            jnp.clip(span.lengths - span.start, 0, span.steps).astype(jnp.int32),
            _stacked([*state.blocks[0], *sent_last], plane),
        )
        lines = dict.fromkeys(state.lines, last[-1:])
        return State((tuple(last[: len(block.rest)]),), lines), dict(zip(block.outputs, outputs, strict=True))

    def _is_worth_using(self, kernel: LoopKernel, block: Block, trials: int) -> bool:
        if not self.timed or kernel.feedback is None or kernel.width <= WIDEST_UNTIMED:
            return True
        return check.beats_the_scan(replace(self, timed=False), block, trials, source([kernel]))


def _stacked(arrays: Sequence[jax.Array], shape: tuple[int, ...]) -> jax.Array:
    return jnp.asarray([jnp.broadcast_to(x, shape) for x in arrays], jnp.float32).reshape(len(arrays), *shape)


@dataclass(frozen=True)
class Launcher:
    """One kernel of a loaded library."""

    library: str
    place: int
    kernel: LoopKernel

    def launch(self, name: str, shapes: Sequence[tuple[int, ...]], *arrays: jax.Array | None) -> Sequence[jax.Array]:
        results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        call = jax.ffi.ffi_call(f"{self.library}.{name}", results, vmap_method="sequential")
        return call(*(jnp.zeros(0, jnp.float32) if x is None else x for x in arrays), layer=np.int32(self.place))

    def forward(self, arrays: Sequence, saved_planes: int) -> Sequence[jax.Array]:
        constants, recurrent, currents, lengths, state = arrays
        shapes = [(self.kernel.outputs, *currents.shape[1:]), state.shape, (saved_planes, *state.shape[1:])]
        return self.launch("forward", shapes, constants, _padded(recurrent), currents, lengths, state)


def _padded(matrix: jax.Array | None) -> jax.Array | None:
    return None if matrix is None else jnp.pad(matrix.astype(jnp.float32), (0, -len(matrix) % WARP))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(launcher: Launcher, *arrays: jax.Array | None) -> tuple:
    return tuple(launcher.forward(arrays, saved_planes=0)[:2])


def _fused_forward(launcher: Launcher, *arrays: jax.Array) -> tuple[tuple, tuple]:
    constants, recurrent, currents, lengths, state = arrays
    kernel = launcher.kernel
    steps = currents.shape[1]
    if kernel.feedback is None:
        outputs, last, saved = launcher.forward(arrays, saved_planes=-(-steps // TILE) * len(state))
        return (outputs, last), (constants, None, currents, lengths, saved, None)
    outputs, last, saved = launcher.forward(arrays, saved_planes=steps * (len(state) - 1 + kernel.ports))
    return (outputs, last), (constants, recurrent, None, lengths, saved, (state[-1], outputs[kernel.feedback.output]))


def _fused_backward(launcher: Launcher, residuals: tuple, cotangents: tuple) -> tuple:
    constants, recurrent, currents, lengths, saved, fed_back = residuals
    d_outputs, d_last = cotangents
    kernel = launcher.kernel
    shapes = [(kernel.ports, *d_outputs.shape[1:]), d_last.shape, (len(constants), *d_last.shape[1:])]
    transposed = None if recurrent is None else _padded(recurrent.T)
    d_currents, d_state, d_constants = launcher.launch(
        "backward", shapes, constants, transposed, currents, lengths, saved, d_outputs, d_last
    )
    d_recurrent = None
    if kernel.feedback is not None:
        before, sent = fed_back
        d_current = d_currents[kernel.feedback.port]
        product = partial(jnp.einsum, "tbi,tbj->ij", precision="highest")  # As Dense's own gradient.
        d_recurrent = product(before[None], d_current[:1]) + product(sent[:-1], d_current[1:])
    return d_constants.sum(1), d_recurrent, d_currents, None, d_state


_fused.defvjp(_fused_forward, _fused_backward)

"""The native GPU back end: each layer's time loop in one launch forward, and one backward.

XLA keeps the products that cover all steps at once. templates/cuda_neuron.h describes the arrays.
"""

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import brainevent
import jax
import jax.numpy as jnp
import numpy as np

from . import build, cuda_check, loop
from .chain import Link, Span, State
from .codegen import UnavailableError, cell_source

TILE = 16  # Steps between the states that a feed-forward layer keeps for the backward pass.
WARP = 32
# Limits on a recurrent layer, beyond which XLA's scan runs it. Each trial's block reads the whole matrix at every
# backward step, where XLA reads it once for the batch; that should only pay while most of it stays on the chip.
WIDEST_WORTHWHILE = 512
WIDEST_POSSIBLE = 8192  # One step's outputs must fit in shared memory.
# Contraction is off so that the backward pass, which replays the cell, rounds as the forward pass did.
FLAGS = ["--fmad=false"]
SIGNATURES = {
    "forward": ["arg"] * 5 + ["ret"] * 3 + ["attr.layer:int32", "stream"],
    "backward": ["arg"] * 7 + ["ret"] * 3 + ["attr.layer:int32", "stream"],
}
_checked: dict[tuple, "Library"] = {}
_failed: dict[tuple, str] = {}  # Remembered, because finding out again would take another compile.


class Layer(NamedTuple):
    """All that a kernel is compiled for. Steps and trials are run-time arguments."""

    cell: str
    size: int
    recurrent: bool

    @classmethod
    def of(cls, link: Link) -> "Layer":
        return cls(cell_source(link), link.size, link.recurrent is not None)


def source(layers: Sequence[Layer]) -> str:
    structs = "".join(f"struct Cell{i} {{\n{layer.cell}}};\n" for i, layer in enumerate(layers))
    table = ", ".join(
        f"{'Recurrent' if layer.recurrent else 'Feedforward'}<Cell{i}, {layer.size}>" for i, layer in enumerate(layers)
    )
    return build.expand("cuda.cu", f"constexpr int TILE = {TILE};\n{structs}#define ST_LAYERS {table}\n")


def load(links: Sequence[Link], widest: int = WIDEST_POSSIBLE) -> "Library":
    """Compile, or find in the cache, these layers' kernels. The first use in a process checks them on the device."""
    examples = {Layer.of(link): link for link in links if not _is_too_wide(link, widest)}
    if not examples:
        raise UnavailableError(f"every layer is recurrent and wider than {widest} neurons")
    layers = tuple(sorted(examples))
    if layers not in _checked and layers not in _failed:
        try:
            library = Library(_compile(source(layers)), layers)
            cuda_check.verify(library, list(examples.values()))
            _checked[layers] = library
        except UnavailableError as error:
            _failed[layers] = str(error)
    if layers in _failed:
        raise UnavailableError(_failed[layers])
    return replace(_checked[layers], widest=widest)


def _is_too_wide(link: Link, widest: int) -> bool:
    return link.recurrent is not None and link.size > widest


def _compile(text: str) -> str:
    def compile_as(name: str) -> Any:
        attempt = partial(brainevent.load_cuda_inline, name, text, SIGNATURES, extra_cuda_cflags=FLAGS)
        try:
            return attempt()
        except brainevent.HeaderNotFoundError:
            # The nvcc on the PATH is often a script, with no headers beside it. The real one can say where it is.
            plan = subprocess.run(["nvcc", "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True)
            home = re.search(r"^#\$ TOP=(.+)$", plan.stderr, re.MULTILINE)
            if home is None or "CUDA_HOME" in os.environ:
                raise
            os.environ["CUDA_HOME"] = os.path.normpath(home[1])
            try:
                return attempt()
            finally:
                del os.environ["CUDA_HOME"]

    return build.load(f"{text}{FLAGS}", compile_as)


@dataclass(frozen=True)
class Library:
    """A ``loop.TimeLoop``. Each trial stops at its length: its state stays as it was, and its outputs are zero."""

    name: str
    layers: tuple[Layer, ...]
    widest: int = WIDEST_POSSIBLE

    def __call__(self, link: Link, currents: jax.Array, state: State, span: Span) -> tuple[State, jax.Array]:
        if _is_too_wide(link, self.widest):
            return loop.scan_cell(link, currents, state, span)
        constants = jnp.asarray([link.constants[name] for name in sorted(link.constants)], jnp.float32)
        outputs, last_state = _fused(
            _Call(self.name, self.layers.index(Layer.of(link))),
            constants.reshape(-1, link.size),
            None if link.recurrent is None else link.recurrent.astype(jnp.float32),
            currents.astype(jnp.float32),
            jnp.clip(span.lengths - span.start, 0, span.steps).astype(jnp.int32),
            jnp.stack(state).astype(jnp.float32),
        )
        return tuple(last_state), outputs


@dataclass(frozen=True)
class _Call:
    library: str
    layer: int

    def kernel(self, name: str, shapes: Sequence[tuple[int, ...]], *arrays: jax.Array | None) -> Sequence[jax.Array]:
        results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        call = jax.ffi.ffi_call(f"{self.library}.{name}", results, vmap_method="sequential")
        return call(*(jnp.zeros(0, jnp.float32) if x is None else x for x in arrays), layer=np.int32(self.layer))

    def forward(self, arrays: Sequence, saved_steps: int) -> Sequence[jax.Array]:
        constants, recurrent, currents, lengths, state = arrays
        shapes = [currents.shape, state.shape, (saved_steps, *state.shape)]
        return self.kernel("forward", shapes, constants, _padded(recurrent), currents, lengths, state)


def _padded(matrix: jax.Array | None) -> jax.Array | None:
    return None if matrix is None else jnp.pad(matrix, (0, -len(matrix) % WARP))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(call: _Call, *arrays: jax.Array | None) -> tuple:
    return tuple(call.forward(arrays, saved_steps=0)[:2])


def _fused_forward(call: _Call, *arrays: jax.Array) -> tuple[tuple, tuple]:
    constants, recurrent, currents, lengths, state = arrays
    if recurrent is None:
        outputs, last_state, saved = call.forward(arrays, saved_steps=-(-len(currents) // TILE))
        return (outputs, last_state), (constants, None, currents, lengths, saved, None)
    outputs, last_state, saved = call.forward(arrays, saved_steps=len(currents))
    return (outputs, last_state), (constants, recurrent, None, lengths, saved, (state[-1], outputs))


def _fused_backward(call: _Call, residuals: tuple, cotangents: tuple) -> tuple:
    constants, recurrent, currents, lengths, saved, fed_back = residuals
    d_outputs, d_last_state = cotangents
    shapes = [d_outputs.shape, d_last_state.shape, (len(constants), *d_outputs.shape[1:])]
    transposed = None if recurrent is None else _padded(recurrent.T)
    d_currents, d_state, d_constants = call.kernel(
        "backward", shapes, constants, transposed, currents, lengths, saved, d_outputs, d_last_state
    )
    d_recurrent = None
    if recurrent is not None:
        before, outputs = fed_back
        d_recurrent = before.T @ d_currents[0] + jnp.einsum("tbi,tbj->ij", outputs[:-1], d_currents[1:])
    return d_constants.sum(1), d_recurrent, d_currents, None, d_state


_fused.defvjp(_fused_forward, _fused_backward)

"""The native CPU back end: a whole chain of layers in one call forward, and one backward.

This module packs arrays into the layout that templates/network.h describes.
"""

import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import brainevent
import jax
import jax.numpy as jnp
import numpy as np

from ..batch import SpikeList
from ..errors import whole_number
from . import build, draws
from .chain import Link, Result, Span, State
from .codegen import cell_source

TILE = 32  # Steps between the states that are kept for the backward pass.
_SIGNATURES = {"forward": ["arg"] * 6 + ["ret"] * 4, "backward": ["arg"] * 9 + ["ret"] * 3}


def compiler_flags() -> list[str]:
    native = "-mcpu=native" if platform.machine().lower() in ("arm64", "aarch64") else "-march=native"
    # Contraction is off so that the backward pass, which replays the cell, rounds as the forward pass did.
    return ["-O3", native, "-ffp-contract=off", "-fno-math-errno", "-pthread"]


def source(cells: Sequence[str]) -> str:
    structs = "".join(f"struct Cell{i} {{\n{body}}};\n" for i, body in enumerate(cells))
    table = ", ".join(f"rows_of<Cell{i}>()" for i in range(len(cells)))
    return build.expand("cpu.cpp", f"constexpr int TILE = {TILE};\n{structs}const CellRows CELLS[] = {{{table}}};\n")


def threads() -> int:
    """The cores that this process may use, unless SNN_TRAINER_THREADS says otherwise."""
    if given := os.environ.get("SNN_TRAINER_THREADS"):
        return whole_number("SNN_TRAINER_THREADS", int(given) if given.isdigit() else given)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def load(links: Sequence[Link]) -> "Library":
    """Compile, or find in the cache, the kernels for these layers' cells. Sizes are run-time arguments."""
    sources = {link.kind.position: cell_source(link) for link in links}
    cells = sorted(set(sources.values()))
    text, flags = source(cells), compiler_flags()
    name = build.load(
        f"{text}{flags}{build.processor()}",
        lambda name: brainevent.load_cpp_inline(name, text, _SIGNATURES, extra_cflags=flags),
    )
    return Library(name, {position: cells.index(cell) for position, cell in sources.items()})


@dataclass(frozen=True)
class Library:
    name: str
    cells: dict[int, int]  # From a layer's position to its cell's place in the library.

    def __call__(self, links: Sequence[Link], inputs: Any, states: Sequence[State], span: Span) -> Result:
        if isinstance(inputs, SpikeList):
            inputs = jnp.asarray(inputs.positions, jnp.int32)
        elif inputs.dtype != jnp.uint8:
            inputs = inputs.astype(jnp.float32)
        layout = [threads(), span.steps, *(number for link in links for number in self._describe(link))]
        widths = [_padded(link.size) for link in links]
        outputs, counts, state = _fused(
            _Call(self.name, span.steps, links[-1].size, sum(widths)),
            jnp.append(jnp.asarray(span.start, jnp.int32), np.array(layout, np.int32)),
            jnp.concatenate([_pack(link) for link in links]),
            inputs,
            span.lengths.astype(jnp.int32),
            span.keys,
            jnp.concatenate([_widen(x, width) for xs, width in zip(states, widths, strict=True) for x in xs], axis=1),
        )
        values = iter(_unpack(state, [link.size for link, xs in zip(links, states, strict=True) for _ in xs]))
        last_states = [tuple(next(values) for _ in xs) for xs in states]
        return Result(outputs, _unpack(counts, [link.size for link in links]), last_states)

    def _describe(self, link: Link) -> list[int]:
        kind = link.kind
        return [
            self.cells[kind.position],
            *link.weights.shape,
            _padded(link.size),
            link.recurrent is not None,
            kind.position,
            draws.dropout_level(kind.dropout),
            int(np.float32(kind.noise).view(np.int32)),
        ]


def _padded(size: int) -> int:
    """An odd number of cache lines, so that a column of a matrix spreads over all of the cache's sets."""
    return 16 * (-(-size // 16) | 1)


def _widen(values: jax.Array, width: int) -> jax.Array:
    return jnp.pad(values.astype(jnp.float32), [(0, 0), (0, width - values.shape[1])])


def _pack(link: Link) -> jax.Array:
    vectors = [link.bias, *(link.constants[name] for name in sorted(link.constants))]
    rows = [jnp.stack(vectors), link.weights, *([] if link.recurrent is None else [link.recurrent])]
    return _widen(jnp.concatenate(rows), _padded(link.size)).ravel()


def _unpack(packed: jax.Array, sizes: Sequence[int]) -> list[jax.Array]:
    starts = np.cumsum([0, *map(_padded, sizes)])
    return [packed[:, start : start + size] for start, size in zip(starts, sizes, strict=False)]


@dataclass(frozen=True)
class _Call:
    library: str
    steps: int
    outputs: int
    counts: int

    def kernel(self, name: str, shapes: Sequence[tuple[int, ...]], *arrays: jax.Array) -> Sequence[jax.Array]:
        results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        return jax.ffi.ffi_call(f"{self.library}.{name}", results, vmap_method="sequential")(*arrays)

    def forward(self, arrays: Sequence[jax.Array], tiles: int) -> Sequence[jax.Array]:
        trials, width = arrays[-1].shape
        shapes = [(self.steps, trials, self.outputs), (trials, self.counts), (trials, width), (tiles, trials, width)]
        return self.kernel("forward", shapes, *arrays)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(call: _Call, *arrays: jax.Array) -> tuple:
    return tuple(call.forward(arrays, tiles=0)[:3])


def _fused_forward(call: _Call, *primals: Any) -> tuple[tuple, tuple]:
    arrays = [primal.value for primal in primals]
    *results, checkpoints = call.forward(arrays, tiles=-(-call.steps // TILE))
    # Whether the inputs need a gradient must stay known while tracing, so it travels as structure, not as a value.
    return tuple(results), (arrays[:-1], checkpoints, () if primals[2].perturbed else None)


def _fused_backward(call: _Call, saved: tuple, cotangents: tuple) -> tuple:
    arrays, checkpoints, of_inputs = saved
    given = [x if isinstance(x, jax.Array) else jnp.zeros(x.shape, jnp.float32) for x in cotangents]
    shapes = [arrays[1].shape, (0,) if of_inputs is None else arrays[2].shape, checkpoints.shape[1:]]
    d_parameters, d_inputs, d_state = call.kernel("backward", shapes, *arrays, checkpoints, *given)
    return None, d_parameters, None if of_inputs is None else d_inputs, None, None, d_state


_fused.defvjp(_fused_forward, _fused_backward, symbolic_zeros=True)

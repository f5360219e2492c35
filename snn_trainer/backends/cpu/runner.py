"""The native CPU back end: a whole circuit in one call forward, and one backward.

The runtime, cpu.cpp, is compiled once and serves every circuit. Each block's function is a small library.
"""

import ctypes
import hashlib
import os
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from ...batch import Inputs, SpikeList, StillInputs
from ...circuit.core import Block, Circuit, Port, Span, State, Trace, UnavailableError
from ...circuit.terms import Term
from ...errors import whole_number
from .. import build
from ..codegen import block_source, headers
from . import layout, slabs
from .layout import Layout

_loaded: set[tuple[Hashable, str]] = set()  # Each runtime's kinds of term, and the source of a block that it knows.


def threads() -> int:
    """The cores that this process may use, unless SNN_TRAINER_THREADS says otherwise."""
    if given := os.environ.get("SNN_TRAINER_THREADS"):
        return whole_number("SNN_TRAINER_THREADS", int(given) if given.isdigit() else given)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def runtime_source(kinds: Sequence[type[Term]]) -> str:
    listed = f"#define ST_TERMS {', '.join(kind.__name__ for kind in kinds)}\n"
    return build.expand("cpu/cpu.cpp", "".join(headers(kinds)) + listed)


@cache
def runtime(kinds: Sequence[type[Term]]) -> tuple[ctypes.CDLL, str]:
    """The library, and the name that prefixes its FFI targets."""
    source = runtime_source(kinds)
    library = build.cpu_library(source)
    name = f"snn_trainer_{_hash(f'{source}{build.compiler_flags()}'):x}"
    for entry in ("forward", "backward", "traces"):
        jax.ffi.register_ffi_target(f"{name}.{entry}", jax.ffi.pycapsule(getattr(library, entry)), platform="cpu")
    return library, name


def _hash(source: str) -> int:
    return int.from_bytes(hashlib.sha256(source.encode()).digest()[:7])


def load(circuit: Circuit) -> list[list[int]]:
    """Compile, or find in the cache, the kernels of each block and of its terms, and return their hashes.

    Sizes are run-time arguments.
    """
    by_block = [[block_source(block), *map(_term_source, block.stateful())] for block in circuit.blocks]
    sources = [source for own in by_block for source in own]
    kinds = layout.kinds(circuit)
    if missing := sorted({source for source in sources if (kinds, source) not in _loaded}):
        with ThreadPoolExecutor(threads()) as pool:
            built = pool.submit(runtime, kinds)
            libraries = pool.map(build.cpu_library, [build.expand("cpu/block.cpp", source) for source in missing])
            for source, library in zip(missing, libraries, strict=True):
                entries = library.forward, library.backward, library.passes
                built.result()[0].add_kernel(ctypes.c_int64(_hash(source)), *entries)
                _loaded.add((kinds, source))
    return [list(map(_hash, own)) for own in by_block]


def _term_source(term: Term) -> str:
    if (own := term.elementwise()) is None:
        raise UnavailableError(f"the term {type(term).__name__} has a state of its own")
    ports, constants, rest = (Port(()),) * own.ports, (jnp.zeros(1),) * own.constants, (0.0,) * own.states
    return block_source(Block(own.function, 1, (), ports, constants, rest, label="The plasticity rule"))


def run(circuit: Circuit, inputs: Inputs, state: State | None, span: Span, by_traces: bool = False) -> Trace:
    """A ``Runner``. With ``by_traces`` its gradient is that of ``eligibility.run``.

    Without a ``state`` it starts from rest, and returns none either: short trials of wide layers are spared much.
    """
    first, count = (circuit, 1) if by_traces or isinstance(inputs, SpikeList) else slabs.divided(circuit)
    if isinstance(inputs, SpikeList):
        inputs = jnp.asarray(inputs.positions, jnp.int32)
    else:
        frames = inputs.frame[None] if isinstance(inputs, StillInputs) else inputs
        inputs = slabs.by_slab(jnp.asarray(frames, jnp.uint8 if frames.dtype == jnp.uint8 else jnp.float32), count)
    places = Layout(first, span.steps, len(span.lengths), count)
    keys = span.keys if layout.may_draw(circuit) else jnp.zeros(places.trials, jnp.uint32)  # XLA need not derive them.
    start = circuit.rest(1) if state is None else state
    last_state, *results = _fused(
        _Call(places, load(first), threads(), by_traces, keeps_state=state is not None),
        (jnp.asarray(span.start, jnp.int32), jnp.asarray(span.lengths, jnp.int32), keys, layout.tables(first)),
        inputs,
        [jnp.asarray(matrix, jnp.float32) for matrix in layout.matrices(circuit)],
        places.pack_state(start if count == 1 else slabs.by_slab(start, count)),
    )
    results = slabs.by_trial(results, count)
    kept = dict(zip(places.kept, results, strict=False))
    counts = dict(zip(places.counted, results[len(kept) :], strict=True))
    if state is not None:
        state = places.unpack_state(last_state)
        state = state if count == 1 else slabs.by_trial(state, count)
    return Trace.of(circuit, kept, {name: counts[name] for name in circuit.counted}, state)


@dataclass(frozen=True, eq=False)
class _Call:
    places: Layout
    kernels: list[list[int]]
    threads: int
    by_traces: bool
    keeps_state: bool

    def kernel(self, name: str, results: Sequence[Any], trained: Sequence[bool], *arrays: jax.Array) -> Any:
        call = jax.ffi.ffi_call(f"{runtime(self.places.kinds)[1]}.{name}", results, vmap_method="sequential")
        return call(*arrays, layout=self.places.numbers(self.kernels, self.threads, trained))

    def forward(self, arguments: tuple, is_for_backward: bool) -> Sequence[jax.Array]:
        """The tape's ticket, the checkpoints, the last state, each signal that is kept, and each count."""
        places = self.places
        later_tiles = (places.steps - 1) // places.tile if is_for_backward else 0
        results = [
            jax.ShapeDtypeStruct((int(is_for_backward),), jnp.int32),
            _floats(later_tiles, places.trials, places.carried),
            _floats(places.trials * self.keeps_state, places.carried),
            *(_floats(places.steps, places.trials, places.widths[name]) for name in places.kept),
            *(_floats(places.trials, places.widths[name]) for name in places.counted),
        ]
        return self.kernel("forward", results, [False] * places.matrices, *arguments)


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(call: _Call, span: tuple, inputs: jax.Array, matrices: list[jax.Array], state: jax.Array) -> tuple:
    return tuple(call.forward((*span, inputs, layout.pack(matrices, call.places.slabs), state), False)[2:])


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Wanted:
    """Which gradients are needed. That must stay known while tracing, so it travels as structure."""

    inputs: bool
    matrices: tuple[bool, ...]
    state: bool


def _fused_forward(call: _Call, *primals: Any) -> tuple[tuple, tuple]:
    span, inputs, matrices, state = custom_vjp_primal_tree_values(primals)
    wanted = _Wanted(primals[1].perturbed, tuple(matrix.perturbed for matrix in primals[2]), primals[3].perturbed)
    arguments = (*span, inputs, layout.pack(matrices, call.places.slabs), state)
    ticket, checkpoints, *results = call.forward(arguments, not call.by_traces)
    return tuple(results), (wanted, arguments, ticket, checkpoints)


def _fused_backward(call: _Call, saved: tuple, cotangents: tuple) -> tuple:
    wanted, arguments, *recorded = saved
    *_, inputs, parameters, state = arguments
    places = call.places
    given = [jnp.zeros(0, jnp.float32) if isinstance(d, SymbolicZero) else d for d in cotangents]
    if call.by_traces:
        (d_parameters,) = call.kernel("traces", [_floats(*parameters.shape)], wanted.matrices, *arguments, *given[1:])
        return None, None, places.unpack(d_parameters), None
    results = [
        _floats(*parameters.shape),
        _floats(*inputs.shape) if wanted.inputs else _floats(0),
        _floats(places.trials * wanted.state, places.carried),
    ]
    d_parameters, d_inputs, d_state = call.kernel("backward", results, wanted.matrices, *arguments, *recorded, *given)
    if wanted.state and len(state) < places.trials:  # All trials started from the same rows.
        d_state = d_state.reshape(-1, *state.shape).sum(0)
    return None, d_inputs if wanted.inputs else None, places.unpack(d_parameters), d_state if wanted.state else None


_fused.defvjp(_fused_forward, _fused_backward, symbolic_zeros=True)

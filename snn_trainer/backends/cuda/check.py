"""Trial runs on the device at hand: whether a CUDA kernel is right, and whether it is the faster."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...circuit.core import Block, Circuit, Signals, Span, State
from .. import staged, timings
from ..staged import Drives, TimeLoop
from .stage import as_products

TOLERANCE = 1e-3
_LENGTHS = (19, 6, 19, 0)
_TIMED_LENGTHS = np.full(64, 64)
# The size of the currents in each attempt. A sound kernel can fail one: rounding may flip a spike, and strong
# currents may overflow a cell.
_STRENGTHS = (8.0, 4.0, 1.0)
_real: dict[Hashable, tuple] = {}  # The constants and the rest of each kind of block, as last seen outside a trace.


class Case(NamedTuple):
    """Made-up arguments for a time loop, and slopes for its results."""

    stage: tuple[Block, ...]
    drives: Drives
    state: State
    lengths: np.ndarray
    slopes: tuple[tuple, Signals]


def remember(blocks: Sequence[Block]) -> None:
    """Note the constants that are numbers. A kernel that is first needed inside a trace is checked with them."""
    for block in blocks:
        own = block.constants, block.rest
        if not any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in jax.tree.leaves(own)):
            _real[_kind(block)] = jax.device_get(own)


def fault(time_loop: TimeLoop, stage: Sequence[Block]) -> str | None:
    """How values or gradients differ from the scan's, if they do. The blocks may hold mere shapes."""
    remember(stage)
    ours, reference = (jax.jit(partial(_results, candidate)) for candidate in (time_loop, staged.scan))
    for seed, strength in enumerate(_STRENGTHS):
        case = _case(stage, np.array(_LENGTHS), np.random.default_rng(seed), strength)
        try:
            with jax.core.eval_context(), jax.disable_jit(False), jax.debug_nans(False):
                found = difference(*jax.device_get((ours(case), reference(case))))
        except jax.errors.JaxRuntimeError as error:
            return str(error).partition("\n")[0]
        if found is None:
            break
    return found


def beats_the_scan(time_loop: TimeLoop, stage: Sequence[Block], identity: str) -> bool:
    """Whether a kernel takes less time than XLA, forward and backward."""

    def lead() -> float:
        case = _case(stage, _TIMED_LENGTHS, np.random.default_rng(0), _STRENGTHS[-1])
        ours, theirs = (timings.seconds(partial(_both_ways, each), case) for each in (time_loop, staged.scan))
        return theirs / ours

    return timings.measured(identity, lead) >= 1


def _kind(block: Block) -> Hashable:
    return block.label, block.width, len(block.constants), len(block.rest)


def _case(like: Sequence[Block], lengths: np.ndarray, rng: np.random.Generator, strength: float) -> Case:
    """The cells have their real constants, where those are known. All else is drawn."""
    widths = {name: block.width for block in like for name in block.outputs}

    def drawn(draw: Any, *arguments: Any) -> Any:
        return draw(*arguments).astype(np.float32)

    def filled(term: Any, width: int) -> Any:
        sources, shape = widths[term.source], term.weights.shape
        term = replace(term, weights=drawn(rng.normal, 0, 0.3 * (width / max(term.weights.size, 1)) ** 0.5, shape))
        if len(shape) == 2:
            return term
        senders, receivers = (rng.integers(size, size=shape, dtype=np.int32) for size in (sources, width))
        return replace(term, senders=np.sort(senders), receivers=receivers)

    def series(width: int, mean: float = 0.0) -> Any:
        return drawn(rng.normal, mean, 1, (lengths.max(), len(lengths), width))

    stage, states = [], []
    for block in jax.eval_shape(as_products, tuple(like)):
        made_up = tuple(drawn(rng.uniform, 0.3, 0.9, block.width) for _ in block.constants), (0.0,) * len(block.rest)
        constants, rest = _real.get(_kind(block), made_up)
        ports = tuple(replace(port, terms=tuple(filled(x, block.width) for x in port.terms)) for port in block.ports)
        stage.append(replace(block, ports=ports, constants=constants, rest=()))
        states.append(tuple(np.float32(x) + drawn(rng.uniform, 0, 0.5, (len(lengths), block.width)) for x in rest))
    stage = [replace(block, rest=(0.0,) * len(own)) for block, own in zip(stage, states, strict=True)]
    depths = Circuit(0, tuple(stage), ()).depths()
    lines = {name: drawn(rng.uniform, 0, 0.5, (depth, len(lengths), widths[name])) for name, depth in depths.items()}
    drives = tuple(tuple(strength * series(block.width, 0.3) for _ in block.ports) for block in stage)
    d_states = jax.tree.map(lambda x: drawn(rng.normal, 0, 1, x.shape), tuple(states))
    slopes = d_states, {name: series(width) for name, width in widths.items()}
    return Case(tuple(stage), drives, State(tuple(states), lines), lengths.astype(np.int32), slopes)


def _meaningful(time_loop: TimeLoop, case: Case, stage: tuple[Block, ...], drives: Drives, state: State) -> tuple:
    steps = len(next(iter(case.slopes[1].values())))
    span = Span(0, steps, jnp.asarray(case.lengths), jnp.zeros(len(case.lengths), jnp.uint32))
    alive = span.alive()
    last, sent = time_loop(stage, drives, state, span)
    states = jax.tree.map(lambda x: jnp.where(alive[-1], x, 0), last.blocks)
    return states, {name: jnp.where(alive, values, 0) for name, values in sent.items()}


def _both_ways(time_loop: TimeLoop, case: Case) -> dict[str, Any]:
    (states, sent), pull_back = jax.vjp(partial(_meaningful, time_loop, case), case.stage, case.drives, case.state)
    gradients = [x for x in jax.tree.leaves(pull_back(case.slopes)) if x.dtype != jax.float0]
    return {"outputs": sent, "states": states, "gradients": gradients}


def _results(time_loop: TimeLoop, case: Case) -> dict[str, Any]:
    results = _both_ways(time_loop, case)
    _, unsaved = _meaningful(time_loop, case, case.stage, case.drives, case.state)
    return results | {"outputs": (results["outputs"], unsaved)}  # With and without saving for a backward pass.


def difference(found: dict[str, Any], expected: dict[str, Any]) -> str | None:
    """The first group of arrays that is off by more than ``TOLERANCE`` of its largest value, in words.

    Where the reference itself overflows, as an exponential neuron's gradient may, nothing is compared.
    """
    for name in sorted(expected, reverse=True):  # Wrong values make wrong gradients, so those come last.
        pairs = list(zip(jax.tree.leaves(found[name]), jax.tree.leaves(expected[name]), strict=True))
        if pairs and not any(np.isfinite(theirs).any() for _, theirs in pairs):
            return f"none of the cell's {name} is finite, so nothing can be compared"
        for ours, theirs in pairs:
            known = np.isfinite(theirs)
            error = np.abs(ours[known] - theirs[known]).max(initial=0) / np.abs(theirs[known]).max(initial=1e-3)
            if not error <= TOLERANCE:
                return f"{name} differ by {error:.1e}"
    return None

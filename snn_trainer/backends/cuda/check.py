"""Trial runs on the device at hand: whether a CUDA kernel is right, and whether it is the faster.

The caller may be inside a trace. JAX keeps that per thread, so each trial run gets a new thread.
"""

import hashlib
import timeit
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...circuit.core import Block, Signals, Span, State, UnavailableError
from ...files import atomic
from .. import build, staged
from ..staged import Drives, TimeLoop

TOLERANCE = 1e-3
_LENGTHS = (19, 6, 19, 0)
_TIMED_STEPS = 64
# The size of the currents in each attempt. A sound kernel can fail one: rounding may flip a spike, and strong
# currents may overflow a cell.
_STRENGTHS = (8.0, 4.0, 1.0)
_winners: dict[Path, str] = {}


class Case(NamedTuple):
    """Made-up arguments for a time loop, and slopes for its results."""

    block: Block
    drives: Drives
    state: State
    lengths: np.ndarray
    slopes: tuple[State, Signals]


def verify(time_loop: TimeLoop, blocks: Sequence[Block]) -> None:
    """Raise ``UnavailableError`` unless values and gradients match the scan's. The blocks may hold mere shapes."""
    with ThreadPoolExecutor(1) as thread:
        for block in blocks:
            try:
                fault = thread.submit(_fault, time_loop, block).result()
            except jax.errors.JaxRuntimeError as error:
                fault = str(error).partition("\n")[0]
            if fault:
                raise UnavailableError(
                    f"its CUDA kernel for {block.label}, {block.width} wide, failed the check against loop ({fault})"
                )


def beats_the_scan(time_loop: TimeLoop, block: Block, trials: int, identity: str) -> bool:
    """Whether a kernel takes less time than XLA, forward and backward, on batches of about so many trials.

    The answer is kept in the kernel cache. That also keeps a resumed run on the arithmetic with which it began.
    """
    trials = 2 ** (trials - 1).bit_length()
    key = f"{identity} {trials} {jax.local_devices()[0].device_kind} {jax.__version__}"
    record = build.cache_folder() / f"snn_trainer_{hashlib.sha256(key.encode()).hexdigest()[:20]}.winner"
    if record not in _winners:
        with suppress(OSError, ValueError):
            _winners[record] = record.read_text()
    if _winners.get(record) not in ("kernel", "scan"):
        case = _case(block, np.full(trials, _TIMED_STEPS), np.random.default_rng(0), _STRENGTHS[-1])
        with ThreadPoolExecutor(1) as thread:
            ours, theirs = thread.map(partial(_seconds, case=case), (time_loop, staged.scan))
        _winners[record] = "kernel" if ours <= theirs else "scan"
        with suppress(OSError), atomic(record) as scratch:
            scratch.write_text(_winners[record])
    return _winners[record] == "kernel"


def _seconds(time_loop: TimeLoop, case: Case) -> float:
    """The shortest of five passes forward and backward. The first also compiles."""
    passes = jax.jit(partial(_both_ways, time_loop))
    case = jax.device_put(case)
    return min(timeit.repeat(lambda: jax.block_until_ready(passes(case)), number=1, repeat=5))


def _fault(time_loop: TimeLoop, like: Block) -> str | None:
    ours, reference = (jax.jit(partial(_results, candidate)) for candidate in (time_loop, staged.scan))
    for seed, strength in enumerate(_STRENGTHS):
        case = _case(like, np.array(_LENGTHS), np.random.default_rng(seed), strength)
        fault = difference(*jax.device_get((ours(case), reference(case))))
        if fault is None:
            break
    return fault


def _case(like: Block, lengths: np.ndarray, rng: np.random.Generator, strength: float) -> Case:
    plane = (len(lengths), like.width)
    series = (lengths.max(), *plane)

    def drawn(draw: Any, *arguments: Any) -> Any:
        return draw(*arguments).astype(np.float32)

    block = replace(
        like,
        ports=jax.tree.map(lambda matrix: drawn(rng.normal, 0, 0.3 / like.width**0.5, matrix.shape), like.ports),
        constants=tuple(drawn(rng.uniform, 0.3, 0.9, like.width) for _ in like.constants),
        rest=(0.0,) * len(like.rest),
    )
    drives = tuple(strength * drawn(rng.normal, 0.3, 1, series) for _ in like.ports)
    lines = {str(term.source): drawn(rng.uniform, 0, 0.5, (1, *plane)) for term in like.terms()}
    state = State((tuple(drawn(rng.uniform, 0, 0.5, plane) for _ in like.rest),), lines)
    results = state, dict.fromkeys(like.outputs, drives[0])
    slopes = jax.tree.map(lambda x: drawn(rng.normal, 0, 1, x.shape), results)
    return Case(block, (drives,), state, lengths.astype(np.int32), slopes)


def _meaningful(time_loop: TimeLoop, lengths: Any, block: Block, drives: Drives, state: State) -> tuple[State, Signals]:
    span = Span(0, len(drives[0][0]), lengths, jnp.zeros(len(lengths), jnp.uint32))
    alive = span.alive()
    state, sent = time_loop((block,), drives, state, span)
    return jax.tree.map(lambda x: jnp.where(alive[-1], x, 0), state), {k: jnp.where(alive, sent[k], 0) for k in sent}


def _both_ways(time_loop: TimeLoop, case: Case) -> dict[str, Any]:
    run = partial(_meaningful, time_loop, case.lengths)
    (state, sent), pull_back = jax.vjp(run, case.block, case.drives, case.state)
    return {"outputs": sent, "states": state, "gradients": pull_back(case.slopes)}


def _results(time_loop: TimeLoop, case: Case) -> dict[str, Any]:
    results = _both_ways(time_loop, case)
    _, unsaved = _meaningful(time_loop, case.lengths, case.block, case.drives, case.state)
    return results | {"outputs": (results["outputs"], unsaved)}  # With and without saving for a backward pass.


def difference(found: dict[str, Any], expected: dict[str, Any]) -> str | None:
    """The first group of arrays that is off by more than ``TOLERANCE`` of its largest value, in words."""
    for name in sorted(expected, reverse=True):  # Wrong values make wrong gradients, so those come last.
        for ours, theirs in zip(jax.tree.leaves(found[name]), jax.tree.leaves(expected[name]), strict=True):
            scale = np.abs(theirs).max()
            if not np.isfinite(scale):
                return f"the cell's {name} are not finite on the made-up case, so nothing can be compared"
            error = np.abs(ours - theirs).max() / max(scale, 1e-3)
            if not error <= TOLERANCE:
                return f"{name} differ by {error:.1e}"
    return None

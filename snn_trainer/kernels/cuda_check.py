"""The trial run that CUDA kernels must pass, on the device at hand, before a network may use them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import loop
from .chain import Link, Span, State
from .codegen import UnavailableError

TOLERANCE = 1e-3
_STEPS, _LENGTHS = 19, (19, 6, 19, 0)
# The size of the currents in each attempt. A sound kernel can fail one: rounding may flip a spike, and strong
# currents may overflow a cell.
_STRENGTHS = (8.0, 4.0, 1.0)


def verify(time_loop: loop.TimeLoop, links: Sequence[Link]) -> None:
    """Raise ``UnavailableError`` unless values and gradients match the scan's. The links may hold mere shapes."""
    # The caller may be inside a trace. JAX keeps that per thread, so a new thread computes for real.
    with ThreadPoolExecutor(1) as thread:
        for link in links:
            layer = f"{link.size} {type(link.kind.cell).__name__} neurons"
            try:
                fault = thread.submit(_fault, time_loop, link).result()
            except jax.errors.JaxRuntimeError as error:
                fault = str(error).partition("\n")[0]
            if fault:
                raise UnavailableError(f"its CUDA kernel for {layer} failed the check against loop ({fault})")


def _fault(time_loop: loop.TimeLoop, like: Link) -> str | None:
    ours, reference = (jax.jit(partial(_results, candidate)) for candidate in (time_loop, loop.scan_cell))
    for seed, strength in enumerate(_STRENGTHS):
        case = _case(like, np.random.default_rng(seed), strength)
        with jax.default_matmul_precision("highest"):
            found, expected = jax.device_get((ours(*case), reference(*case)))
        fault = _difference(found, expected)
        if fault is None:
            break
    return fault


def _case(like: Link, rng: np.random.Generator, strength: float) -> tuple:
    """Made-up numbers for a layer: arguments, and cotangents of the results."""
    size, trials, recurrent = like.size, len(_LENGTHS), like.recurrent is not None
    rest = [*like.kind.cell.state.values(), *([0.0] if recurrent else [])]
    matrix: Any = rng.normal(0, 0.3 / size**0.5, (size, size)) if recurrent else None
    constants: Any = {name: rng.uniform(0.3, 0.9, size) for name in like.constants}
    unused: Any = np.zeros((1, size))
    link = Link(unused, unused[0], matrix, constants, like.kind)
    currents = strength * rng.normal(0.3, 1, (_STEPS, trials, size))
    state = tuple(value + rng.uniform(0, 0.5, (trials, size)) for value in rest)
    cotangents = jax.tree.map(lambda x: rng.normal(size=x.shape), (state, currents))
    return jax.tree.map(lambda x: x.astype(np.float32), (link, currents, state, cotangents))


def _results(time_loop: loop.TimeLoop, link: Link, currents: jax.Array, state: State, cotangents: tuple) -> dict:
    span = Span(0, _STEPS, jnp.array(_LENGTHS), jnp.zeros(len(_LENGTHS), jnp.uint32))
    alive = span.alive()

    def meaningful(link: Link, currents: jax.Array, state: State) -> tuple[State, jax.Array]:
        state, outputs = time_loop(link, currents, state, span)
        return tuple(jnp.where(alive[-1], value, 0) for value in state), jnp.where(alive, outputs, 0)

    (last_state, outputs), pull_back = jax.vjp(meaningful, link, currents, state)
    d_link, d_currents, d_state = pull_back(cotangents)
    return {
        "outputs": (outputs, meaningful(link, currents, state)[1]),  # With and without saving for a backward pass.
        "states": last_state,
        "gradients": (d_link.recurrent, d_link.constants, d_currents, d_state),
    }


def _difference(found: dict, expected: dict) -> str | None:
    for name in ("outputs", "states", "gradients"):
        for ours, theirs in zip(jax.tree.leaves(found[name]), jax.tree.leaves(expected[name]), strict=True):
            scale = np.abs(theirs).max()
            if not np.isfinite(scale):
                return f"the cell's {name} are not finite on the made-up case, so nothing can be compared"
            error = np.abs(ours - theirs).max() / max(scale, 1e-3)
            if not error <= TOLERANCE:
                return f"{name} differ by {error:.1e}"
    return None

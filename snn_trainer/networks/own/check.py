"""Comparing a fused network with the network itself, over a few steps of a few trials."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...backends.circuit import Span
from ...backends.select import Backend
from ..mode import Mode
from . import loop
from .fused import Fusion
from .loop import Run
from .step import Step

TRIALS = 3
_STEPS = 24  # Besides the longest delay.
_STRENGTHS = (1.0, 8.0, 64.0, 512.0)  # Of the inputs, which are raised until every population fires.
_TRIES = 3  # Rounding alone can move a spike, but hardly for every input.
_TOLERANCE = 1e-3

Results = dict[str, list[np.ndarray]]


def mismatch(fusion: Fusion, backend: Backend, step: Step, parameters: Sequence[np.ndarray]) -> str | None:
    """What differs, if anything does. ``step`` is the network's own trace for ``TRIALS`` trials."""
    steps = _STEPS + max(fusion.outline().depths().values(), default=0)
    lengths = np.array([steps, steps - 3, steps], np.int32)
    span = Span(0, steps, lengths, np.array([11, 12, 13], np.uint32))  # type: ignore[arg-type]
    rng = np.random.default_rng(0)
    # Weights that start at zero would hide all that lies before them.
    parameters = [
        x if x.any() or x.dtype.kind != "f" else rng.uniform(0, 0.1, x.shape).astype(x.dtype) for x in parameters
    ]

    def plain(parameters: Sequence[jax.Array], inputs: jax.Array) -> Run:
        return loop.run_step(step, parameters, inputs, span, Mode())[1]

    def fused(parameters: Sequence[jax.Array], inputs: jax.Array) -> Run:
        return fusion.run(backend, step, parameters, inputs, span, Mode())

    with jax.core.eval_context(), jax.disable_jit(False), jax.debug_nans(False):
        theirs, ours = (_with_gradients(run, parameters) for run in (plain, fused))
        for strength in _STRENGTHS:
            for _ in range(_TRIES):
                shape = (steps, *step.input.shape)
                inputs = (strength * rng.uniform(0.5, 1.5, shape) * (rng.random(shape) < 0.3)).astype(np.float32)
                expected = theirs(inputs)
                difference = _difference(ours(inputs), expected, theirs(inputs * np.float32(1 + 1e-6)))
                if difference is None:
                    break
            if difference or (expected["spikes"] and all(counts.any() for counts in expected["spikes"])):
                break
    return difference


def _with_gradients(run: Callable[..., Run], parameters: Sequence[np.ndarray]) -> Callable[[np.ndarray], Results]:
    floats = [i for i, values in enumerate(parameters) if jnp.issubdtype(values.dtype, jnp.floating)]

    def score(chosen: list[jax.Array], others: list[jax.Array], inputs: jax.Array) -> tuple[jax.Array, Run]:
        given = dict(enumerate(others)) | dict(zip(floats, chosen, strict=True))
        result = run(list(given.values()), inputs)
        # Every output and count has a weight of its own, so that no two errors cancel.
        rng = np.random.default_rng(1)
        arrays = (result.outputs, *result.counts)
        return sum(jnp.vdot(rng.normal(size=x.shape).astype(np.float32), x) for x in arrays), result  # type: ignore[return-value]

    # It runs a few times only, so a quick compile is worth more than quick code.
    gradient = jax.jit(jax.grad(score, has_aux=True), compiler_options={"xla_backend_optimization_level": 0})

    def results(inputs: np.ndarray) -> Results:
        gradients, result = jax.device_get(gradient([parameters[i] for i in floats], list(parameters), inputs))
        return {"outputs": [result.outputs], "spikes": result.counts, "gradients": gradients}

    return results


def _difference(ours: Results, expected: Results, nudged: Results) -> str | None:
    """``nudged`` comes from inputs that differ by rounding, and shows how sensitive the network is to that."""
    for name, arrays in expected.items():
        floor = 1e-6 * max(map(_largest, arrays), default=0)
        for got, wanted, near in zip(ours[name], arrays, nudged[name], strict=True):
            with np.errstate(invalid="ignore", over="ignore"):
                sensitivity = 0 if name == "spikes" else min(10 * _largest(near - wanted), 0.1 * _largest(wanted))
                is_close = np.abs(got - wanted) <= _TOLERANCE * _largest(wanted) + sensitivity + floor
            if not (is_close | ~np.isfinite(wanted)).all():
                return name
    return None


def _largest(values: Any) -> float:
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))

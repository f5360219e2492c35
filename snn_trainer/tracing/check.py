"""Fusing a user's network, once it has given the network's own results over a few steps of a few trials."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .. import process
from ..backends.select import Backend, select
from ..circuit import dataflow
from ..circuit.core import Span, Trace, UnavailableError
from ..networks.mode import Mode
from . import unfused
from .fused import Fusion
from .step import TracedStep

_TRIALS = 3
_STEPS = 24  # Besides the longest delay.
_STRENGTHS = (1.0, 8.0, 64.0, 512.0)  # Of the inputs, which are raised until every population fires.
_TRIES = 3  # Rounding alone can move a spike, but hardly for every input.
_TOLERANCE = 1e-3
_COMPILED_PRODUCTS = 5e6  # In a step's convolutions. So many take some seconds in a compiled trial run.

Results = dict[str, list[np.ndarray]]


_verdicts: dict[Hashable, str | None] = {}  # A sweep builds the same network many times, and it is checked once.


class Choice(NamedTuple):
    fusion: Fusion
    backend: Backend


def choose(
    requested: str,
    mode: Mode,
    probe: TracedStep,
    trace: Callable[[int], TracedStep],
    numbers: Callable[[TracedStep], Sequence[np.ndarray]],
) -> Choice:
    """Raises ``UnavailableError`` where the network must take its own steps.

    Args:
        probe: the step for a number of trials that is the length of no other axis.
        trace: gives the step for another number of trials.
        numbers: gives a step's parameters as plain arrays, even while JAX is tracing.
    """
    with _refusing_on_errors():
        fusion = Fusion(probe)
        outline = fusion.outline(mode.record)
        if process.platform() != "cpu":  # A GPU's kernels are checked with the cells' real constants.
            with jax.core.eval_context():
                outline = fusion.circuit(numbers(probe), mode.record)
    backend = select(requested, outline)
    key = (fusion.key, backend.name)
    if key not in _verdicts:
        with _refusing_on_errors():
            fusion.check_clock()
            step = trace(_TRIALS)
            _verdicts[key] = _mismatch(fusion, backend, step, numbers(step))
    if _verdicts[key]:
        raise UnavailableError(
            f"in a trial run its {_verdicts[key]} differed from the network's own by more than {_TOLERANCE:.1%}. Its "
            "step either magnifies rounding, or computes something else for another number of trials"
        )
    return Choice(fusion, backend)


@contextmanager
def _refusing_on_errors() -> Iterator[None]:
    """A step may hold anything that JAX can do. One that cannot be read must still train on the loop."""
    try:
        yield
    except UnavailableError:
        raise
    except Exception as error:
        raise UnavailableError(f"reading its step failed with {type(error).__name__}: {error}") from error


def _mismatch(fusion: Fusion, backend: Backend, step: TracedStep, parameters: Sequence[np.ndarray]) -> str | None:
    """What differs, if anything does. ``step`` is the network's own trace for ``_TRIALS`` trials."""
    steps = _STEPS + max(fusion.outline().depths().values(), default=0)
    lengths = np.array([steps, steps - 3, steps], np.int32)
    takes_input = step.input in dataflow.ancestors(step.results)
    rng = np.random.default_rng(0)
    # Weights that start at zero would hide all that lies before them.
    parameters = [
        x if x.any() or x.dtype.kind != "f" else rng.uniform(0, 0.1, x.shape).astype(x.dtype) for x in parameters
    ]

    def plain(parameters: Sequence[jax.Array], inputs: jax.Array, keys: jax.Array) -> Trace:
        return unfused.run(step, parameters, inputs, Span(0, steps, jnp.asarray(lengths), keys), Mode())

    def fused(parameters: Sequence[jax.Array], inputs: jax.Array, keys: jax.Array) -> Trace:
        return fusion.run(backend, step, parameters, inputs, Span(0, steps, jnp.asarray(lengths), keys), Mode())

    with jax.core.eval_context(), jax.disable_jit(False), jax.debug_nans(False):
        theirs = _with_gradients(plain, parameters, is_compiled=not _has_large_convolutions(step))
        ours = _with_gradients(fused, parameters, is_compiled=True)
        for strength in _STRENGTHS if takes_input else _STRENGTHS[:1]:
            for attempt in range(_TRIES):
                keys = np.arange(_TRIALS, dtype=np.uint32) + 11 + attempt * _TRIALS
                shape = (steps, *step.input.shape)
                inputs = (strength * rng.uniform(0.5, 1.5, shape) * (rng.random(shape) < 0.3)).astype(np.float32)
                expected, found = theirs(inputs, keys), ours(inputs, keys)
                difference = _difference(found, expected, expected)
                if difference and takes_input:
                    difference = _difference(found, expected, theirs(inputs * np.float32(1 + 1e-6), keys))
                if difference is None:
                    break
            if difference or (expected["spikes"] and all(counts.any() for counts in expected["spikes"])):
                break
    return difference


def _has_large_convolutions(step: TracedStep) -> bool:
    """Inside a compiled loop on a CPU their gradient is so slow that one operation at a time is quicker."""
    products = 0
    for node in dataflow.ancestors(step.results):
        if node.op == "conv_general_dilated":
            kernel = node.inputs[1].shape
            channels = kernel[node.params["dimension_numbers"].rhs_spec[0]]
            products += math.prod(node.shape) * math.prod(kernel) // channels
    return process.platform() == "cpu" and products > _COMPILED_PRODUCTS


def _with_gradients(
    run: Callable[..., Trace], parameters: Sequence[np.ndarray], is_compiled: bool
) -> Callable[[np.ndarray, np.ndarray], Results]:
    floats = [i for i, values in enumerate(parameters) if jnp.issubdtype(values.dtype, jnp.floating)]

    def score(chosen: list[jax.Array], others: list[jax.Array], *batch: jax.Array) -> tuple[jax.Array, Trace]:
        given = dict(enumerate(others)) | dict(zip(floats, chosen, strict=True))
        result = run(list(given.values()), *batch)._replace(state=None)
        # Every output and count has a weight of its own, so that no two errors cancel.
        rng = np.random.default_rng(1)
        arrays = (result.outputs, *jax.tree.leaves(result.counts))
        # Behind the barrier, as XLA would work out their gradients while it compiles, slowly and with complaints.
        weights = jax.lax.optimization_barrier([rng.normal(size=x.shape).astype(np.float32) for x in arrays])
        return sum(map(jnp.vdot, weights, arrays)), result  # type: ignore[return-value]

    # It runs a few times only, so a quick compile is worth more than quick code.
    gradient = jax.jit(jax.grad(score, has_aux=True), compiler_options={"xla_backend_optimization_level": 0})

    def results(*batch: np.ndarray) -> Results:
        given = [jnp.asarray(values) for values in parameters]
        with jax.disable_jit(not is_compiled):
            gradients, result = jax.device_get(gradient([given[i] for i in floats], given, *map(jnp.asarray, batch)))
        return {"outputs": [result.outputs], "spikes": list(result.counts.values()), "gradients": gradients}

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


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))

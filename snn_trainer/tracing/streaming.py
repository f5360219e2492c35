"""A traced step as a stream runs it, with its state under the user's own paths."""

from collections.abc import Mapping, Sequence
from functools import partial

import jax

from ..backends.stream import Streamed
from ..circuit.dataflow import ancestors
from ..circuit.named_state import whole
from ..networks.mode import Mode
from . import unfused
from .check import Choice
from .step import TracedStep
from .style import StatePlace


def streamed(
    step: TracedStep, choice: Choice | None, parameters: Sequence[jax.Array], states: Mapping[str, StatePlace]
) -> Streamed:
    """Draws that all trials share are made before a fused run, and so leave a stream unfused."""
    is_random = any(node.op in ("key", "uniform", "normal") for node in ancestors(step.results.rest))
    if choice is None or choice.fusion.shares_draws:
        names = {path: whole(x.number, x.trial_axis, x.size) for path, x in states.items()}
        program = unfused.Unfused(step, parameters, unfused.recorded(Mode(), (), step.kept))
        return Streamed("loop", program, partial(unfused.rest, step, parameters), names, is_random)
    fusion = choice.fusion
    circuit = fusion.circuit(parameters)
    names = {path: (x.size, places) for path, x in states.items() if (places := fusion.places(circuit, x.number))}
    rest = partial(fusion.rest, circuit, step, parameters)
    return Streamed(choice.backend.name, circuit, rest, names, is_random, fusion.exact_steps, fusion.signals(step))

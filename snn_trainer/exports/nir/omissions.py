"""What a network does that NIR's nodes and edges cannot say, so that a reader who is not told runs another one."""

from collections.abc import Iterator

from ...cells.imported import MS, TIME_CONSTANTS
from ...circuit.core import INPUT
from .model import Model, Neurons


def omissions(model: Model, for_euler: bool) -> Iterator[str]:
    """A sentence for each. With ``for_euler``, the user has said how the reader steps."""
    for place, neurons in enumerate(model.neurons):
        if neurons.reset not in (None, "zero"):
            yield f"{neurons.title} has reset={neurons.reset!r}, but NIR's neurons reset to a fixed voltage."
        taus = [MS * neurons.values[name].min() for name in TIME_CONSTANTS if name in neurons.values]
        if not for_euler and model.dt > min(taus, default=model.dt) * (1 + 1e-4):
            yield (
                f"{neurons.title} has a time constant of {min(taus):.3g} ms, which is less than a step, so it needs "
                f"method={neurons.method!r}. For a tool that steps by Euler's method, give for_euler=True "
                "(--for-euler)."
            )
        sources = {path.source for path in neurons.received.paths} & _reached_without(neurons, model)
        for later in model.neurons[place + 1 :]:
            if later.name in sources:
                yield (
                    f"{neurons.title} must step first in its loop with {later.title[0].lower()}{later.title[1:]}, "
                    "which the input also reaches another way, but NIR has no order of steps."
                )


def _reached_without(avoided: Neurons, model: Model) -> set[str]:
    """What the input reaches by other ways. Every reader takes an edge from the rest for one that closes a loop."""
    others = [neurons for neurons in model.neurons if neurons is not avoided]
    reached = {INPUT}
    while new := {x.name for x in others if any(path.source in reached for path in x.received.paths)} - reached:
        reached |= new
    return reached

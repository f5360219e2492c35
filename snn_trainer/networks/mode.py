"""How a network is to be run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from ..backends.simulate import Chunking
from ..batch import Batch
from ..circuit.terms import static
from ..windows import Window


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Intervention:
    """A lesion or a stimulus. Its strength at a step is ``amounts``, times its gate if it ``is_timed``.

    Attributes:
        target: a population, a projection as "source->target", or a state's path.
        amounts: (H,). What a stimulus adds; or, for a lesion, 1 for each neuron that is silenced and 0 for the others.
        window, column: the steps of each trial at which it acts, and the column of ``info`` that scales it.
    """

    is_lesion: bool = static()
    target: str = static()
    amounts: Any = field(default=None)
    window: Window | None = static(default=None)
    column: str | None = static(default=None)

    @property
    def is_timed(self) -> bool:
        """Whether it differs from trial to trial. Its gate then reaches the network as one more input channel."""
        return self.window is not None or self.column is not None

    def gate(self, batch: Batch) -> jax.Array:
        """(T, B)."""
        steps = jnp.arange(batch.steps)[:, None]
        is_open = (steps < batch.lengths) & (
            self.window is None or self.window.covers(steps, batch.events, batch.lengths)
        )
        return jnp.where(is_open, 1.0 if self.column is None else batch.info[self.column], 0.0)


@dataclass(frozen=True)
class Mode:
    """The settings of one run. The default is plain evaluation.

    Attributes:
        keys: uint32 (B,), which seed each trial's draws.
        training: turns on dropout, noise and running statistics.
        noise: turns on noise alone, in evaluation.
        chunking: how long trials are cut up for the backward pass.
        mesh: the devices that share the trials.
        record: whether the spiking populations' spikes are kept.
        states: the paths of the states that are kept.
        interventions: those that are in force.
        progress: the share of the training that is done, from 0 to 1. Learned delays sharpen as it grows.
        rule: "bptt", "eprop" for the same values with that rule's gradient, or "force".
        learner: under "force", runs the circuit on a back end, given those, the inputs and the span.
        sparse_below: the share of a masked matrix up to which it is run as a list of synapses.
        measured: the projections, by number, whose norms go by the batch's statistics outside training too.

    >>> Mode(training=True).noisy
    True
    """

    keys: jax.Array | None = None
    training: bool = False
    noise: bool = False
    chunking: Chunking = field(default_factory=Chunking)
    mesh: jax.sharding.Mesh | None = None
    record: bool = False
    states: tuple[str, ...] = ()
    interventions: tuple[Intervention, ...] = ()
    progress: Any = 1.0
    rule: str = "bptt"
    learner: Callable[..., Any] | None = None
    sparse_below: float = 0.0
    measured: tuple[int, ...] = ()

    @property
    def gates(self) -> int:
        """How many of the input's last channels are the gates of interventions."""
        return sum(own.is_timed for own in self.interventions)

    @property
    def learns_statistics(self) -> bool:
        """Whether every norm goes by the batch's statistics, and its running ones follow them."""
        return self.training and self.rule != "force"

    @property
    def noisy(self) -> bool:
        return self.training or self.noise


def state_signal(path: str) -> str:
    """The signal that carries a state, as it is after each step."""
    return f"{path}:state"


def spike_signal(name: str) -> str:
    """The signal that carries the spikes of a population which sends something else."""
    return f"{name}:spikes"


def product_signal(edge: str, number: object) -> str:
    """The signal that carries what a projection delivers to its batch norm."""
    return f"{edge}:product {number}"


def payer(signal: str) -> str:
    """The population to which the weights behind a signal belong: its ``owner``, or the target of a product."""
    return owner(signal).rpartition("->")[2]


def owner(signal: str) -> str:
    """A population's pooled, delayed or lesioned output, such as "motor:late 2", counts as the population's."""
    return signal.partition(":")[0]

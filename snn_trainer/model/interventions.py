"""What an experimenter does to a network, as a map from its Circuit to another.

The gate of each timed intervention is one more input channel, after the network's own.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..circuit.core import INPUT, Arrays, Block, Circuit, Function, Port
from ..circuit.terms import Route
from ..networks import blocks
from ..networks.mode import Intervention, owner, product_signal, spike_signal
from ..networks.rules import trace_signal

StatePlaces = Mapping[str, tuple[str, int]]
"""For a state's path, its population and its place among that one's states."""

_DATA = f"{INPUT}:data"


def intervened(circuit: Circuit, interventions: Sequence[Intervention], states: StatePlaces) -> Circuit:
    made = list(circuit.blocks)
    timed = [number for number, own in enumerate(interventions) if own.is_timed]
    if timed and circuit.channels:
        made = [blocks.passing(_DATA, circuit.channels, Route.whole(INPUT, circuit.channels))]
        made += [block.reading({INPUT: _DATA}) for block in circuit.blocks]
    # Projections come first, while all signals have their names, and lesions of populations last.
    for number, own in sorted(
        enumerate(interventions), key=lambda item: ("->" not in item[1].target, item[1].is_lesion)
    ):
        amounts = jnp.asarray(own.amounts, circuit.dtype)
        gate = None
        if own.is_timed:
            channel = circuit.channels + timed.index(number)
            gate = Port((Route.between(INPUT, np.full(len(amounts), channel), np.arange(len(amounts))),))
        if not own.is_lesion:
            name, state = states.get(own.target, (own.target, None))
            _stimulate(made, name, state, amounts, gate, number)
        elif "->" in own.target:
            source, target = own.target.split("->")
            _cut(made, source, target, amounts, gate)
        else:
            _silence(made, own.target, amounts, gate, number)
    return replace(circuit, channels=circuit.channels + len(timed), blocks=tuple(made))


@dataclass(frozen=True)
class _Nudged:
    """A block's function with one more port, which is added to one of the states before the step."""

    function: Function
    place: int

    def __call__(self, constants: Arrays, state: Arrays, ports: Arrays) -> Any:
        nudged = tuple(values + ports[-1] if i == self.place else values for i, values in enumerate(state))
        return self.function(constants, nudged, ports[:-1])


def _stimulate(made: list[Block], name: str, state: int | None, amounts: Any, gate: Port | None, number: int) -> None:
    stimulus = Port((), amounts)
    if gate is not None:
        signal = f"{name}:stimulus {number}"
        made.insert(0, blocks.scaling(signal, gate.terms[0], amounts))
        stimulus = Port((Route.whole(signal, len(amounts)),))
    index = _sender(made, name)
    block = made[index]
    if state is None:
        first, *others = block.ports
        bias = first.bias if gate is not None else amounts + first.bias
        made[index] = replace(block, ports=(Port((*first.terms, *stimulus.terms), bias), *others))
    else:
        made[index] = replace(block, function=_Nudged(block.function, state), ports=(*block.ports, stimulus))


def _silence(made: list[Block], name: str, amounts: Any, gate: Port | None, number: int) -> None:
    for signal in list(_sent(made, name, spike_signal(name))):
        index = _sender(made, signal)
        whole = f"{signal}:whole"
        whole += f" {number}" * any(_sent(made, whole))
        outputs = tuple(whole if own == signal else own for own in made[index].outputs)
        made[index : index + 1] = [replace(made[index], outputs=outputs), _silenced(signal, whole, amounts, gate)]


def _cut(made: list[Block], source: str, target: str, amounts: Any, gate: Port | None) -> None:
    """The target reads other signals in place of those that come from the source."""
    index = _sender(made, target)
    products = product_signal(f"{source}->{target}", "")
    readers = [i for i, block in enumerate(made) if i == index or block.outputs[0].startswith(products)]
    signals = sorted({term.source for i in readers for term in made[i].terms() if owner(term.source or "") == source})
    cut = {signal: f"{signal}:cut {target}" for signal in signals}
    traces = trace_signal(f"{source}->{target}", "pre", "")
    made[:] = [x.reading(cut) if i in readers or x.outputs[0].startswith(traces) else x for i, x in enumerate(made)]
    for signal in signals:
        made.insert(0 if signal == INPUT else _sender(made, signal) + 1, _silenced(cut[signal], signal, amounts, gate))


def _silenced(name: str, source: str, amounts: Any, gate: Port | None) -> Block:
    if gate is None:
        return blocks.scaling(name, Route.whole(source, len(amounts)), 1 - amounts)
    return Block(_unless_gated, len(amounts), (name,), (Port((Route.whole(source, len(amounts)),)), gate), (amounts,))


def _unless_gated(constants: Arrays, state: Arrays, ports: Arrays) -> tuple[Arrays, Arrays]:
    return (), (ports[0] * (1 - constants[0] * ports[1]),)


def _sender(made: list[Block], signal: str) -> int:
    return next(i for i, block in enumerate(made) if signal in block.outputs)


def _sent(made: list[Block], *signals: str) -> Iterator[str]:
    return (signal for signal in signals if any(signal in block.outputs for block in made))

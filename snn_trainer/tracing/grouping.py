"""Grouping flows into as few blocks as their order allows."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from ..circuit import dataflow
from ..circuit.core import INPUT, Arrays, Block, Circuit, Port, State
from ..circuit.dataflow import Node
from ..circuit.named_state import Place, leaves_of, whole
from ..circuit.terms import Route, Term
from .flows import Fixed, Flow, Operation, PendingTerm, StateRead, Sum, Values, copy_of, vector
from .reading import Reading

_DTYPE = "float32"


@dataclass(eq=False)
class _Function:
    """A block's function, and the flows that stand in its arguments and results."""

    width: int
    constants: list[Fixed]
    state: list[StateRead]
    ports: dict[Flow, Sum]
    operations: list[Operation]
    outputs: list[Flow]
    literals: dict[Flow, float]
    untrained: set[Flow]  # Constants whose gradient nobody needs.

    def __call__(self, constants: Arrays, state: Arrays, ports: Arrays) -> tuple[list[Any], list[Any]]:
        values: dict[Flow, Any] = {flow: np.float32(value) for flow, value in self.literals.items()}
        values |= zip([*self.constants, *self.state, *self.ports], [*constants, *state, *ports], strict=True)
        values |= {flow: jax.lax.stop_gradient(values[flow]) for flow in self.constants if flow in self.untrained}
        for operation in self.operations:
            values[operation] = operation.compute([values[operand] for operand in operation.operands])
        return [values[row.new] for row in self.state], [values[flow] for flow in self.outputs]

    def plastic(self) -> list[int]:
        """For each of its terms with a state, which of the step's states that is."""
        return [pending.state for port in self.ports.values() for pending in port.terms if pending.state is not None]


class BlockLayout:
    """The structure of a step's Circuit. ``circuit`` fills it with the weights of the moment.

    Args:
        populations: their names, which their spikes' signals take.

    Attributes:
        output, spikes, states: the names of those signals.
    """

    def __init__(self, reading: Reading, weights: Sequence[Node], populations: Sequence[str]) -> None:
        self._channels = reading.input.width
        results = (_sendable(result.flow) for result in (*reading.spikes, *reading.states))
        wanted = _with_sums_joined([_sendable(reading.output), *results])
        flows = _reachable(wanted)
        _give_states_senders(flows)
        for pending in (pending for flow in flows if isinstance(flow, Sum) for pending in flow.terms):
            pending.source = _sendable(pending.source) if pending.source and pending.source.is_known else pending.source
            pending.watched = list(map(_sendable, pending.watched))
        flows = _reachable(wanted)
        self._order = {flow: i for i, flow in enumerate(flows)}
        self._rows = [flow for flow in flows if isinstance(flow, StateRead)]
        self._weights = set(weights)

        groups = _groups(flows)
        self._functions = [self._function(group) for group in groups]
        ports = [port for function in self._functions for port in function.ports.values()]
        sent = {*wanted, *(_sender(source)[0] for port in ports for source in port.reads())}
        titles = {wanted[0]: "output"} | dict(zip(wanted[1:], populations, strict=False))
        self._names: dict[Flow, str] = {reading.input: INPUT}
        for i, (function, group) in enumerate(zip(self._functions, groups, strict=True)):
            function.outputs = sorted(filter(sent.__contains__, group), key=lambda flow: flow not in titles)
            title = titles.get(function.outputs[0], f"block {i}")
            for flow in function.outputs:
                name = titles.get(flow, title)
                self._names[flow] = f"{name}:{len(self._names)}" if name in self._names.values() else name
        names = [self._names[flow] for flow in wanted]
        self.output = names[0]
        self.spikes = names[1 : 1 + len(populations)]
        self.states = names[1 + len(populations) :]

    def fixed_nodes(self) -> list[Node]:
        """Those whose values ``circuit`` needs."""
        flows = [flow for function in self._functions for flow in (*function.constants, *function.ports.values())]
        slices = [piece.node for flow in flows if isinstance(flow, Fixed | Sum) for piece in flow.slices]
        return slices + jax.tree.leaves([x.weights for flow in flows if isinstance(flow, Sum) for x in flow.terms])

    def circuit(self, values: Values, record: bool) -> Circuit:
        """Its blocks rest at zero: a run starts from ``state``."""
        blocks = tuple(
            Block(
                function,
                function.width,
                tuple(self._names[flow] for flow in function.outputs),
                tuple(self._port(port, values) for port in function.ports.values()),
                tuple(vector(flow.slices, flow.width, values, _DTYPE) for flow in function.constants),
                rest=(0.0,) * len(function.state),
                label=_label(function),
            )
            for function in self._functions
        )
        counted = tuple(dict.fromkeys(self.spikes))
        recorded = tuple(dict.fromkeys([*(self.spikes if record else ()), *self.states]))
        return Circuit(self._channels, blocks, (self.output,), counted, recorded, _DTYPE)

    def state(self, circuit: Circuit, rest: Sequence[jax.Array], trials: int) -> State:
        """The circuit's state, from the arrays of the network's own after a reset."""
        blocks = tuple(
            tuple(row.take(rest, trials, _DTYPE) for row in own.state)
            + tuple(term.starting(rest[place]) for term, place in zip(block.stateful(), own.plastic(), strict=True))
            for own, block in zip(self._functions, circuit.blocks, strict=True)
        )
        lines = circuit.rest(trials).lines
        for row in self._rows:
            if not row.starts_at_zero and self._names.get(row.new) in lines:
                lines[self._names[row.new]] = row.take(rest, trials, _DTYPE)[None]
        return State(blocks, lines)

    def places(self, circuit: Circuit, state: int) -> list[Place]:
        """Where one of the network's states lies in the circuit's. What no later step reads lies nowhere."""
        leaves: Any = leaves_of(circuit)
        depths = circuit.depths()
        found = []
        for function, own, block in zip(self._functions, leaves.blocks, circuit.blocks, strict=True):
            for leaf, place, term in zip(own[len(block.rest) :], function.plastic(), block.stateful(), strict=True):
                found += whole(leaf, 0, term.weights.size)[1] if place == state else []
        for row in (row for row in self._rows if row.state == state):
            within = np.arange(row.width)
            for function, own in zip(self._functions, leaves.blocks, strict=True):
                found += [Place(own[k], 0, within, row.places) for k, x in enumerate(function.state) if x is row]
            sender, delay = _sender(row)
            if depths.get(self._names.get(sender, ""), 0) >= delay:
                found.append(Place(leaves.lines[self._names[sender]], 1, within + (delay - 1) * row.width, row.places))
        return found

    def _function(self, group: list[Flow]) -> _Function:
        own = set(group)
        function = _Function(group[0].width, [], [], {}, [], [], {}, set())
        needed = set(group)
        queue = list(group)
        while queue:
            flow = queue.pop()
            if isinstance(flow, Operation) and (flow in own or flow.is_known):
                queue += set(flow.operands) - needed
                needed |= set(flow.operands)
        for flow in sorted(needed, key=self._order.__getitem__):
            if isinstance(flow, Fixed):
                if (value := flow.number()) is not None:
                    function.literals[flow] = value
                    continue
                function.constants.append(flow)
                if self._weights.isdisjoint(dataflow.ancestors([piece.node for piece in flow.slices])):
                    function.untrained.add(flow)
            elif isinstance(flow, StateRead) and flow.new in own:
                function.state.append(flow)
            elif isinstance(flow, Operation) and (flow in own or flow.is_known):
                function.operations.append(flow)
            else:
                is_own_sum = isinstance(flow, Sum) and (flow in own or flow.is_known)
                port: Any = flow if is_own_sum else Sum(flow.width, [PendingTerm(flow, partial(_whole, flow.width))])
                function.ports[flow] = port
        return function

    def _port(self, port: Sum, values: Values) -> Port:
        terms = []
        for pending in port.terms:
            sender, delay = _sender(pending.source) if pending.source else (None, 0)
            weights = jax.tree.map(values.__getitem__, pending.weights)
            watched = (self._names[flow] for flow in pending.watched)
            terms.append(pending.make(sender and self._names[sender], delay, weights, *watched))
        return Port(tuple(terms), vector(port.slices, port.width, values, _DTYPE) if port.slices else None)


def _whole(width: int, name: str, delay: int, _: None) -> Term:
    return Route.whole(name, width, delay)


def _label(function: _Function) -> str:
    nodes = [operation.node for operation in function.operations if operation.node]
    return f"the step at {dataflow.place(nodes[-1])}" if nodes else "the network"


def _is_placed(flow: Flow) -> bool:
    """Whether one block works it out, and may send it."""
    return isinstance(flow, Sum | Operation) and not flow.is_known


def _sendable(flow: Flow) -> Flow:
    return flow if _is_placed(flow) else copy_of(flow)


def _sender(flow: Flow) -> tuple[Flow, int]:
    """The flow whose past this is, and how many steps back."""
    delay = 0
    while isinstance(flow, StateRead):
        flow = flow.new
        delay += 1
    return flow, delay


def _reachable(wanted: Sequence[Flow | None]) -> list[Flow]:
    """Each after all that it reads within the step."""
    order: dict[Flow, None] = {}
    roots = [flow for flow in wanted if flow]
    for root in roots:  # It grows as states are found.
        stack = [root]
        while stack:
            flow = stack[-1]
            if waiting := [source for source in flow.reads() if source not in order]:
                stack += reversed(waiting)
                continue
            stack.pop()
            if flow not in order and isinstance(flow, StateRead):
                roots.append(flow.new)
            order[flow] = None
    return list(order)


def _with_sums_joined(wanted: list[Any]) -> list[Any]:
    """Make one port of ``a @ W + b @ V + bias``, where nothing else needs the parts."""
    flows = _reachable(wanted)
    rows = [flow for flow in flows if isinstance(flow, StateRead)]
    uses = Counter([*wanted, *(row.new for row in rows), *(source for flow in flows for source in flow.reads())])
    joined: dict[Any, Flow] = {}
    for flow in flows:
        if isinstance(flow, Sum):
            for pending in flow.terms:
                pending.source = joined.get(pending.source, pending.source)
                pending.watched = [joined.get(flow, flow) for flow in pending.watched]
        if not isinstance(flow, Operation):
            continue
        flow.operands = [joined.get(operand, operand) for operand in flow.operands]
        sums = [x for x in flow.operands if isinstance(x, Sum) and not x.is_known and uses[x] == 1]
        parts = [*sums, *(x for x in flow.operands if isinstance(x, Fixed))]
        if flow.node and flow.node.op == "add" and sums and len(parts) == 2:
            terms = [pending for part in sums for pending in part.terms]
            joined[flow] = Sum(flow.width, terms, [piece for part in parts for piece in part.slices])  # type: ignore[attr-defined]
            uses[joined[flow]] = uses[flow]
    for row in rows:
        row.new = joined.get(row.new, row.new)
    return [joined.get(flow, flow) for flow in wanted]


def _give_states_senders(flows: list[Flow]) -> None:
    """A state is the past of a signal. A delay line starts empty, so a state that does not gets a signal to itself."""
    rows = [flow for flow in flows if isinstance(flow, StateRead)]
    for row in rows:
        follows_unlike = isinstance(row.new, StateRead) and not row.new.starts_at_zero
        if not row.starts_at_zero or follows_unlike or row.new.is_known:
            row.new = copy_of(row.new)
    settled: set[Flow] = set()
    for row in rows:
        chain = set()
        while isinstance(row.new, StateRead) and row not in settled:
            chain.add(row)
            if row.new in chain:  # The values only go round.
                row.new = copy_of(row.new)
            else:
                row = row.new
        settled |= chain


def _groups(flows: list[Flow]) -> list[list[Flow]]:
    """Flows that are joined elementwise share a block, unless a term of the same step lies between them."""
    placed = [flow for flow in flows if _is_placed(flow)]
    family = {flow: [flow] for flow in placed}
    earliest: dict[Flow, int] = {}
    readers = defaultdict(list)
    for flow in placed:
        gap = int(isinstance(flow, Sum))
        sources = [source for source in flow.reads() if source in family]
        earliest[flow] = max((earliest[source] + gap for source in sources), default=0)
        for source in sources:
            readers[source].append((flow, gap))
        for operand in flow.operands if isinstance(flow, Operation) else ():
            relative = operand.new if isinstance(operand, StateRead) else operand
            if relative in family and family[relative] is not family[flow]:
                smaller, larger = sorted((family[flow], family[relative]), key=len)
                larger += smaller
                family |= dict.fromkeys(smaller, larger)

    # As late as possible, so that what depends on the old state alone waits for the rest of its family.
    last = {
        id(members): max(earliest[flow] for flow in members) for members in {id(x): x for x in family.values()}.values()
    }
    level: dict[Flow, int] = {}
    for flow in reversed(placed):
        level[flow] = min([last[id(family[flow])], *(level[reader] - gap for reader, gap in readers[flow])])
    groups = defaultdict(list)
    for flow in sorted(placed, key=level.__getitem__):
        groups[level[flow], id(family[flow])].append(flow)
    return list(groups.values())

"""The functions of a network's blocks. Equal ones compare equal, so that their traces and kernels are used again."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp

from .. import fingerprints
from ..cells import Cell
from ..circuit import dataflow
from ..circuit.core import Arrays, Block, Port, pass_on
from ..circuit.dataflow import Node
from ..circuit.spikes import fired, spikes_behind
from ..circuit.terms import Route, Term
from ..errors import InputError
from .part import is_ours

Step = tuple[Arrays, Arrays]


@dataclass(frozen=True)
class CellStep:
    """A cell as a block's function. It sends its output, with ``adds_spikes`` its spikes, and the ``kept`` states."""

    cell: Cell = field(compare=False)  # A user's cell need not be hashable.
    constants: tuple[str, ...]
    kept: tuple[str, ...] = ()
    adds_spikes: bool = False
    identity: Hashable = None

    @classmethod
    def of(cls, cell: Cell, constants: tuple[str, ...], kept: tuple[str, ...], is_spiking: bool) -> "CellStep":
        plain = cls(cell, constants)
        if is_built_in(cell):
            return cls(cell, constants, kept, "spike" in cell.state, (type(cell), _settings(cell)))
        identity = type(cell), plain._traced()
        _, (_, output), spikes = plain._graph(plain._probes())
        adds_spikes = is_spiking and spikes is not None and fired(spikes) is not fired(output)
        return cls(cell, constants, kept, adds_spikes, identity)

    def __call__(self, constants: Arrays, state: Arrays, ports: Arrays) -> Step:
        if self.adds_spikes and "spike" not in self.cell.state:
            arguments = jax.tree.map(jnp.asarray, (constants, state, ports))
            leaves, *nodes = self._graph(arguments)
            (after, output), spikes = dataflow.evaluate(
                nodes, dict(zip(leaves, jax.tree.leaves(arguments), strict=True))
            )
            spikes -= jax.lax.stop_gradient(jnp.where(output == 0, spikes, 0))  # Some other gate held this one back.
        else:
            after, output = self._step(constants, state, ports)
            spikes = after.get("spike")
        outputs = (output, spikes) if self.adds_spikes else (output,)
        return tuple(after[name] for name in self.cell.state), (*outputs, *(after[name] for name in self.kept))

    def _step(self, constants: Arrays, state: Arrays, ports: Arrays) -> tuple[dict[str, jax.Array], jax.Array]:
        names = self.cell.state
        named = dict(zip(self.constants, constants, strict=True))
        result: Any = self.cell.step(named, dict(zip(names, state, strict=True)), *ports)
        is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], dict)
        if not is_pair or set(result[0]) != set(names):
            raise InputError(
                f"{type(self.cell).__name__}.step must return (state, output), with state {sorted(names)}."
            )
        return result

    def _graph(
        self, arguments: Sequence[Sequence[Any]]
    ) -> tuple[list[Node], tuple[dict[str, Node], Node], Node | None]:
        """The leaves that stand for these arguments, the step's results, and its spikes where they can be told."""
        arrays, structure = jax.tree.flatten(arguments)
        leaves = [dataflow.leaf("argument", array) for array in arrays]
        after, output = dataflow.apply(lambda *flat: self._step(*jax.tree.unflatten(structure, flat)), *leaves)
        return leaves, (after, output), after.get("spike") or spikes_behind(output)

    def _probes(self) -> list[tuple[jax.ShapeDtypeStruct, ...]]:
        value = jax.ShapeDtypeStruct((2, 3), jnp.float32)
        return [(value,) * len(names) for names in (self.constants, self.cell.state, self.cell.ports)]

    def _traced(self) -> Hashable:
        """What the step and its gradient compute just now: a user's cell may read attributes and globals."""

        def both_ways(*arguments: Arrays) -> Any:
            results, pull_back = jax.vjp(lambda *arrays: jax.tree.map(jnp.float32, self(*arrays)), *arguments)
            return results, pull_back(results)

        return fingerprints.of_jaxpr(jax.make_jaxpr(both_ways)(*self._probes()).jaxpr)


def is_built_in(cell: Cell) -> bool:
    """Whether all of a cell's code is ours, and so cannot change."""
    return all(is_ours(type(code)) for code in (cell, *filter(callable, vars(cell).values())))


def _settings(cell: Cell) -> Hashable:
    """All that a built-in cell's step may read. Ranges and arrays are parameters, which reach it as constants."""
    return tuple(x if x is None or isinstance(x, str | Real) or callable(x) else ... for x in vars(cell).values())


def passing(name: str, width: int, term: Term) -> Block:
    """Sends a term as it is."""
    return Block(pass_on, width, (name,), (Port((term,)),))


def scaling(name: str, term: Term, factors: jax.Array) -> Block:
    """Sends a term times (width,) factors."""
    return Block(_scaled, len(factors), (name,), (Port((term,)),), (factors,))


def shifting(name: str, source: str, factors: jax.Array, offsets: jax.Array) -> Block:
    """Sends a signal times (width,) factors, plus as many offsets."""
    return Block(_shifted, len(factors), (name,), (Port((Route.whole(source, len(factors)),)),), (factors, offsets))


def dropped(constants: Arrays, state: Arrays, ports: Arrays) -> Step:
    threshold, scale = constants
    values, draws = ports
    return (), (jnp.where(draws >= threshold, values * scale, 0),)


def _scaled(constants: Arrays, state: Arrays, ports: Arrays) -> Step:
    return (), (constants[0] * ports[0],)


def _shifted(constants: Arrays, state: Arrays, ports: Arrays) -> Step:
    return (), (constants[0] * ports[0] + constants[1],)

"""The functions of a network's blocks. Equal ones compare equal, so that their traces and kernels are used again."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp

from .. import fingerprints
from ..backends.circuit import Arrays, Block, Port
from ..backends.terms import Route, Term
from ..cells import Cell
from ..errors import InputError
from .part import is_ours

Step = tuple[Arrays, Arrays]


@dataclass(frozen=True)
class CellStep:
    """A cell as a block's function. It sends the cell's output and, with ``voltage``, its voltage too."""

    cell: Cell = field(compare=False)  # A user's cell need not be hashable.
    constants: tuple[str, ...]
    voltage: bool
    identity: Hashable = None

    @classmethod
    def of(cls, cell: Cell, constants: tuple[str, ...], voltage: bool) -> "CellStep":
        traced = None if is_built_in(cell) else cls(cell, constants, voltage)._traced()
        return cls(cell, constants, voltage, (id(cell), traced))

    def __call__(self, constants: Arrays, state: Arrays, ports: Arrays) -> Step:
        names = self.cell.state
        named = dict(zip(self.constants, constants, strict=True))
        result: Any = self.cell.step(named, dict(zip(names, state, strict=True)), *ports)
        is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], dict)
        if not is_pair or set(result[0]) != set(names):
            raise InputError(
                f"{type(self.cell).__name__}.step must return (state, output), with state {sorted(names)}."
            )
        after, output = result
        outputs = (output, after["v" if "v" in names else next(iter(names))]) if self.voltage else (output,)
        return tuple(after[name] for name in names), outputs

    def _traced(self) -> Hashable:
        """What the step and its gradient compute just now: a user's cell may read attributes and globals."""

        def both_ways(*arguments: Arrays) -> Any:
            results, pull_back = jax.vjp(lambda *arrays: jax.tree.map(jnp.float32, self(*arrays)), *arguments)
            return results, pull_back(results)

        value = jax.ShapeDtypeStruct((2, 3), jnp.float32)
        arguments = [(value,) * len(names) for names in (self.constants, self.cell.state, self.cell.ports)]
        return fingerprints.of_jaxpr(jax.make_jaxpr(both_ways)(*arguments).jaxpr)


def is_built_in(cell: Cell) -> bool:
    """Whether all of a cell's code is ours, and so cannot change."""
    return all(is_ours(type(code)) for code in (cell, *filter(callable, vars(cell).values())))


def passing(name: str, width: int, term: Term) -> Block:
    """Sends a term as it is."""
    return Block(_passed, width, (name,), (Port((term,)),))


def scaling(name: str, source: str, factors: jax.Array) -> Block:
    """Sends a signal times (width,) factors."""
    return Block(_scaled, len(factors), (name,), (Port((Route.whole(source, len(factors)),)),), (factors,))


def shifting(name: str, source: str, factors: jax.Array, offsets: jax.Array) -> Block:
    """The same, plus (width,) offsets."""
    return replace(scaling(name, source, factors), function=_shifted, constants=(factors, offsets))


def dropped(constants: Arrays, state: Arrays, ports: Arrays) -> Step:
    threshold, scale = constants
    values, draws = ports
    return (), (jnp.where(draws >= threshold, values * scale, 0),)


def _passed(constants: Arrays, state: Arrays, ports: Arrays) -> Step:
    return (), ports


def _scaled(constants: Arrays, state: Arrays, ports: Arrays) -> Step:
    return (), (constants[0] * ports[0],)


def _shifted(constants: Arrays, state: Arrays, ports: Arrays) -> Step:
    return (), (constants[0] * ports[0] + constants[1],)

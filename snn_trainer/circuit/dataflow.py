"""A traced function as a graph of operations, with every call inlined, that can be rewritten and evaluated."""

import itertools
import math
import sys
import sysconfig
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from ..fingerprints import LIBRARIES
from .operations import CALLS, CHECKPOINTS, CUSTOM_CALLS
from .terms import Sparse

Tree = TypeVar("Tree")

DRAWS = ("_uniform", "_normal", "_bernoulli")
"""JAX's samplers that stay whole, as nodes of these names. What is inside them changes from version to version."""

_serials = itertools.count()


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One array: a leaf that is given from outside, a constant, or a result of an operation on ``inputs``.

    Attributes:
        op: a JAX primitive's name, "constant", or the kind of leaf.
        value: a constant's array; for a draw, its stream; for an operation of ours, its function.
        index: which of the equation's results this is.
        origin: the equation of the user's step that it came from, or whose call holds it.
        serial: greater than that of any input.
    """

    op: str
    shape: tuple[int, ...]
    dtype: Any
    inputs: tuple["Node", ...] = ()
    value: Any = None
    equation: JaxprEqn | None = None
    index: int = 0
    origin: JaxprEqn | None = None
    serial: int = field(init=False, default_factory=lambda: next(_serials))

    @property
    def params(self) -> Mapping[str, Any]:
        return {} if self.equation is None else self.equation.params

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def compute(self, *operands: Any) -> Sequence[Any]:
        """All the results of its operation."""
        if self.equation is None:
            return [self.value(*operands) if self.inputs else self.value]
        primitive = self.equation.primitive
        results = primitive.bind(*operands, **primitive.get_bind_params(self.equation.params))
        return results if primitive.multiple_results else [results]


def leaf(kind: str, like: "jax.ShapeDtypeStruct | Node") -> Node:
    return Node(kind, tuple(like.shape), like.dtype)


def constant(value: Any, dtype: Any = None) -> Node:
    if dtype is not None or not isinstance(value, jax.Array):
        value = np.asarray(value, dtype)
    return Node("constant", value.shape, value.dtype, value=value)


class Builder:
    """Adds jaxprs to a graph. The same operation on the same inputs becomes the same node.

    Args:
        plain: whether to inline functions with derivatives of their own too, which loses those derivatives.
        keeps_checkpoints: whether to leave those whole. Inlined, what they redo would be merged with its original.

    Attributes:
        effects: the operations that do more than give a result, such as printing.
    """

    def __init__(self, plain: bool = False, keeps_checkpoints: bool = False) -> None:
        self._calls = {*CALLS, *(CUSTOM_CALLS if plain else ())} - set(CHECKPOINTS if keeps_checkpoints else ())
        self.effects: list[Node] = []
        self._known: dict[Hashable, list[Node]] = {}

    def call(
        self, closed: ClosedJaxpr | Jaxpr, arguments: Sequence[Node], origin: JaxprEqn | None = None
    ) -> list[Node]:
        jaxpr = getattr(closed, "jaxpr", closed)
        constants = [self._constant(value, variable) for value, variable in _constants(closed)]
        nodes = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(atom: Var | Literal) -> Node:
            return self._constant(atom.val, atom) if isinstance(atom, Literal) else nodes[atom]

        for equation in jaxpr.eqns:
            results = self._add(equation, tuple(map(read, equation.invars)), origin or equation)
            nodes.update(zip(equation.outvars, results, strict=False))
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, value: Any, atom: Any) -> Node:
        is_small = not isinstance(value, jax.core.Tracer) and np.size(value) == 1 and not is_key(atom.aval)
        if not is_small:
            node = constant(value, None if isinstance(value, jax.Array) else atom.aval.dtype)
            return self._known.setdefault(id(node.value), [node])[0]
        node = constant(value, atom.aval.dtype)
        return self._known.setdefault((node.dtype, node.shape, node.value.tobytes()), [node])[0]

    def _add(self, equation: JaxprEqn, inputs: tuple[Node, ...], origin: JaxprEqn) -> list[Node]:
        op = equation.primitive.name
        if op in self._calls:
            name = equation.params.get("name")
            is_draw = name in DRAWS and inputs and is_key(inputs[0])
            if not is_draw and (name, len(inputs), len(equation.outvars)) != (Sparse.primitive, 4, 1):
                return self.call(equation.params.get("jaxpr") or equation.params["call_jaxpr"], inputs, origin)
            op = str(name)
        avals: list[Any] = [variable.aval for variable in equation.outvars]
        nodes = [Node(op, aval.shape, aval.dtype, inputs, None, equation, i, origin) for i, aval in enumerate(avals)]
        if equation.effects:
            self.effects.append(nodes[0] if nodes else Node(op, (), None, inputs, None, equation, 0, origin))
            return nodes
        # Functions and jaxprs among the parameters count by their identity.
        parameters = tuple(_hashable(value) for value in equation.params.values())
        return self._known.setdefault((op, inputs, parameters), nodes)


def apply(function: Callable[..., Any], *inputs: Node, origin: JaxprEqn | None = None, plain: bool = False) -> Any:
    """``function``, which is written in JAX, of nodes."""
    shapes = [jax.ShapeDtypeStruct(node.shape, node.dtype) for node in inputs]
    closed, results = jax.make_jaxpr(lambda *values: function(*values), return_shape=True)(*shapes)
    return jax.tree.unflatten(jax.tree.structure(results), Builder(plain).call(closed, inputs, origin))


def ancestors(roots: object, until: Iterable[Node] = ()) -> list[Node]:
    """A tree of nodes and all that they are made from, each after its inputs."""
    found = set(jax.tree.leaves(roots))
    ends = set(until)
    queue = list(found - ends)
    while queue:
        new = set(queue.pop().inputs) - found
        found |= new
        queue += new - ends
    return sorted(found, key=lambda node: node.serial)


def descendants(roots: object, sources: Iterable[Node]) -> set[Node]:
    """``sources``, and those of the ancestors of ``roots`` that depend on one."""
    found = set(sources)
    for node in ancestors(roots):
        if found.intersection(node.inputs):
            found.add(node)
    return found


def rewrite(roots: Tree, rule: Callable[[Node, Node], Node]) -> Tree:
    """Put ``rule(node, original)`` in the place of each node, where ``node`` has the rewritten inputs already."""
    new: dict[Node, Node] = {}
    for original in ancestors(roots):
        inputs = tuple(new[node] for node in original.inputs)
        new[original] = rule(original if inputs == original.inputs else replace(original, inputs=inputs), original)
    return jax.tree.map(new.__getitem__, roots)


def evaluate(roots: object, given: Mapping[Node, Any]) -> Any:
    """The arrays of a tree of nodes, from those of its leaves or of any nodes between."""
    values = dict(given)
    results: dict[Hashable, Sequence[Any]] = {}
    for node in ancestors(roots, until=given):
        if node not in values:
            call = (id(node.equation), node.inputs) if node.equation else node
            if call not in results:
                results[call] = node.compute(*(values[source] for source in node.inputs))
            values[node] = results[call][node.index] if results[call] else None
    return jax.tree.map(values.__getitem__, roots)


def value_of(node: Node) -> np.ndarray | None:
    """A node's array, if it is made from constants alone."""
    if any(not source.inputs and source.op != "constant" and source.equation is None for source in ancestors(node)):
        return None
    with jax.core.eval_context():
        return np.asarray(evaluate(node, {}))


def is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def frames(equation: JaxprEqn | None) -> list[Any]:
    """The Python calls that led to an equation, innermost first, as far as the call of the user's step."""
    traceback = None if equation is None else equation.source_info.traceback
    ours = tuple(str(Path(__file__).parents[1] / package) for package in ("circuit", "tracing"))
    return list(itertools.takewhile(lambda f: not f.file_name.startswith(ours), traceback.frames if traceback else ()))


def place(node: Node) -> str:
    """The user's line that made a node; failing that, the line of the BrainPy layer."""
    calls = [(frame, _library(frame.file_name)) for frame in frames(node.origin)]
    for wanted in (None, "brainpy"):
        for frame, library in calls:
            if library == wanted:
                return f"{frame.file_name}, line {frame.line_num}"
    return "the network's step"


def _library(file: str) -> str | None:
    for name in LIBRARIES:
        if any(Path(file).is_relative_to(folder) for folder in getattr(sys.modules.get(name), "__path__", ())):
            return name
    return "python" if file.startswith((sysconfig.get_path("stdlib"), "<frozen")) else None


def _constants(closed: ClosedJaxpr | Jaxpr) -> Iterable[tuple[Any, Any]]:
    return zip(getattr(closed, "consts", ()), getattr(closed, "jaxpr", closed).constvars, strict=True)


def _hashable(value: object) -> Hashable:
    if isinstance(value, tuple):
        return tuple(map(_hashable, value))
    return value if value is None or isinstance(value, int | float | str | np.dtype) else id(value)

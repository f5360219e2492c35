"""Making a step's program no longer for many small arrays than for a few.

XLA takes about 20 ms to compile each operation, and an update has a dozen for each variable. So operations that are
alike are done as one, on their arrays end to end. Where an operation only moves values, as a slice, a pad or a
concatenation does, their addresses are moved instead, here and now, and one gather fetches what is needed.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core.primitives import convert_element_type_p

from .. import fingerprints
from ..circuit import dataflow
from ..circuit.dataflow import Node
from ..circuit.operations import ELEMENTWISE
from .packs import is_small

_LARGEST_ADDRESSED = 2**22
_ROW = 32  # XLA compiles a longer reduction as several.
_JOINS = ("concatenate", "stack")
_REDUCTIONS = {  # Each with the value that changes nothing, and the types for which it does.
    "reduce_sum": (jnp.sum, 0, jnp.number),
    "reduce_max": (jnp.max, -np.inf, jnp.floating),
    "reduce_min": (jnp.min, np.inf, jnp.floating),
    "reduce_and": (jnp.all, True, jnp.bool_),
    "reduce_or": (jnp.any, False, jnp.bool_),
}


def packed(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function of trees of arrays, in fewer operations. It must have no effects, and is not differentiated."""

    def rewritten(*arguments: Any) -> Any:
        closed, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
        arrays = jax.tree.leaves(arguments)
        leaves = [dataflow.leaf("argument", jax.typeof(array)) for array in arrays]
        roots = dataflow.Builder(plain=True, keeps_checkpoints=True).call(closed, leaves)
        evaluation = _Evaluation(dict(zip(leaves, arrays, strict=True)))
        for group in _alike(dataflow.ancestors(roots)):
            evaluation.compute(group)
        values = [_typed(evaluation.value(root), aval) for root, aval in zip(roots, closed.out_avals, strict=True)]
        return jax.tree.unflatten(jax.tree.structure(results), values)

    return rewritten


def _typed(value: Any, aval: Any) -> Any:
    if jax.typeof(value).weak_type == aval.weak_type:
        return value
    return convert_element_type_p.bind(value, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None)


def _is_move(node: Node) -> bool:
    if node.op in _JOINS:
        return all(map(is_small, node.inputs))
    if node.op not in _MOVES or not is_small(node) or node.inputs[0].size > _LARGEST_ADDRESSED:
        return False
    is_spread = any(between for _, _, between in node.params.get("padding_config", ()))
    return not is_spread and not (node.op == "reshape" and node.params["dimensions"])


def _alike(nodes: Sequence[Node]) -> list[list[Node]]:
    """The operations that do more than move values, in groups, each group after all that it reads.

    Those of a group are made by the same operations from the same arguments, so none can depend on another.
    """
    numbers: dict[Hashable, int] = {}
    history: dict[Node, frozenset[int]] = {}
    groups = defaultdict(list)
    for node in nodes:
        sources = tuple(history[source] for source in node.inputs)
        if _is_move(node):
            history[node] = frozenset().union(*sources)
            continue
        key = _kind(node)
        number = numbers.setdefault((key, sources), len(numbers))
        history[node] = frozenset([number])
        if node.equation is not None:
            groups[number].append(node)
    return list(groups.values())


def _kind(node: Node) -> Hashable:
    if node.equation is None:
        return node.op if node.op == "constant" and node.size > 1 else node
    if not node.equation.primitive.multiple_results and all(map(is_small, (node, *node.inputs))):
        dtypes = tuple(array.dtype for array in (node, *node.inputs))
        if node.op in ELEMENTWISE:
            settings = (value for name, value in node.params.items() if name != "weak_type")
            return node.op, dtypes, fingerprints.of_parameter(tuple(settings))
        if node.op in _REDUCTIONS and jnp.issubdtype(node.dtype, _REDUCTIONS[node.op][2]):
            return node.op, dtypes, node if node.size > _ROW else None
    return id(node.equation), node.inputs


class _Evaluation:
    """Every array that is worked out gets a range of addresses. A node has an array of its own, addresses, or both."""

    def __init__(self, arguments: dict[Node, Any]) -> None:
        self._values = arguments
        self._addresses: dict[Node, np.ndarray] = {}
        self._arrays: list[Any] = []
        self._starts = [0]

    def compute(self, group: list[Node]) -> None:
        first = group[0]
        if all(node.equation is first.equation and node.inputs == first.inputs for node in group):
            results = first.compute(*map(self.value, first.inputs))
            self._values.update((node, results[node.index]) for node in group)
            return
        start = self._store(self._reduced(group) if first.op in _REDUCTIONS else self._mapped(group))
        for node in group:
            self._addresses[node] = start + np.arange(node.size).reshape(node.shape)
            start += node.size

    def value(self, node: Node) -> Any:
        if node not in self._values:
            if node.op == "constant":
                self._values[node] = node.value
            elif _is_move(node) and node.op not in _JOINS:
                self._values[node] = node.compute(*map(self.value, node.inputs))[node.index]
            else:
                self._values[node] = self._fetched(self._addressed(node), node.dtype)
        return self._values[node]

    def _mapped(self, group: list[Node]) -> jax.Array:
        operands = []
        for place, source in enumerate(group[0].inputs):
            addresses = [np.broadcast_to(self._addressed(node.inputs[place]), node.shape).ravel() for node in group]
            operands.append(self._fetched(np.concatenate(addresses), source.dtype))
        return group[0].compute(*operands)[0]

    def _reduced(self, group: list[Node]) -> jax.Array:
        """First each piece of a row, and then each row's pieces, so that little filling makes them equally long."""
        reduce, neutral, _ = _REDUCTIONS[group[0].op]
        dtype = group[0].dtype
        filler = self._store(np.asarray(neutral, dtype))

        def reduced(parts: list[np.ndarray], length: int) -> jax.Array:
            filled = [_padded(x, filler, ((0, 0, 0), (0, -x.shape[1] % length, 0))).reshape(-1, length) for x in parts]
            return reduce(self._fetched(np.concatenate(filled), dtype), axis=1).astype(dtype)  # type: ignore[operator]

        rows = []
        for node in group:
            axes = node.params["axes"]
            rows.append(np.moveaxis(self._addressed(node.inputs[0]), axes, range(-len(axes), 0)).reshape(node.size, -1))
        while (longest := max(x.shape[1] for x in rows)) > _ROW:
            start = self._store(reduced(rows, _ROW))
            for place, x in enumerate(rows):
                rows[place] = start + np.arange(len(x) * -(-x.shape[1] // _ROW)).reshape(len(x), -1)
                start += rows[place].size
        return reduced(rows, longest)

    def _store(self, array: Any) -> int:
        self._arrays.append(array)
        self._starts.append(self._starts[-1] + array.size)
        return self._starts[-2]

    def _addressed(self, node: Node) -> np.ndarray:
        if node not in self._addresses:
            if _is_move(node):
                self._addresses[node] = np.asarray(_MOVES[node.op](node, *map(self._addressed, node.inputs)))
            else:
                self._addresses[node] = self._store(self.value(node)) + np.arange(node.size).reshape(node.shape)
        return self._addresses[node]

    def _fetched(self, addresses: np.ndarray, dtype: Any) -> Any:
        """The values at some addresses: the arrays that hold them are joined, and one gather puts them in order."""
        wanted, places = np.unique(addresses, return_inverse=True)
        joined: list[Any] = []
        constants: list[np.ndarray] = []
        index = np.empty_like(wanted)
        is_constant = np.zeros(len(wanted), bool)
        end = 0
        for source, run in self._by_array(wanted):
            array, own = self._arrays[source], wanted[run] - self._starts[source]
            if isinstance(array, np.ndarray):
                constants.append(array.ravel()[own])
                is_constant[run] = True
                continue
            if array.size > 4 * len(own) or _is_a_run(own):  # Joining the whole of it would be a waste.
                array, own = _picked(array.ravel(), own), np.arange(len(own))
            joined.append(array.ravel())
            index[run] = end + own
            end += array.size
        index[is_constant] = end + np.arange(is_constant.sum())
        joined += [np.concatenate(constants)] if constants else []
        whole = joined[0] if len(joined) == 1 else jax.lax.concatenate(joined, 0)
        return _picked(whole, index[places.ravel()]).reshape(addresses.shape).astype(dtype)

    def _by_array(self, addresses: np.ndarray) -> list[tuple[int, slice]]:
        """Each array that holds some of these sorted addresses, and which."""
        runs, first = [], 0
        while first < len(addresses):
            source = bisect_right(self._starts, addresses[first]) - 1
            end = int(np.searchsorted(addresses, self._starts[source + 1]))
            runs.append((source, slice(first, end)))
            first = end
        return runs


def _is_a_run(index: np.ndarray) -> bool:
    return bool((np.diff(index) == 1).all())


def _picked(array: Any, index: np.ndarray) -> Any:
    if _is_a_run(index):
        return array[index[0] : index[-1] + 1]
    if (index == index[0]).all():
        return jnp.broadcast_to(array[index[0] : index[0] + 1], index.shape)
    if isinstance(array, np.ndarray):
        return array[index]
    by_place = jax.lax.GatherDimensionNumbers(offset_dims=(), collapsed_slice_dims=(0,), start_index_map=(0,))
    return jax.lax.gather(array, index.astype(np.int32)[:, None], by_place, (1,), mode="promise_in_bounds")


def _padded(x: np.ndarray, filler: Any, config: Sequence[tuple[int, int, int]]) -> np.ndarray:
    """A margin that is negative cuts."""
    x = x[tuple(slice(max(-low, 0), side + min(high, 0)) for side, (low, high, _) in zip(x.shape, config, strict=True))]
    return np.pad(x, [(max(low, 0), max(high, 0)) for low, high, _ in config], constant_values=filler) if config else x


def _broadcast(node: Node, x: np.ndarray) -> np.ndarray:
    new_axes = [axis for axis in range(len(node.shape)) if axis not in node.params["broadcast_dimensions"]]
    return np.broadcast_to(np.expand_dims(x, new_axes), node.shape)


def _sliced(node: Node, x: np.ndarray) -> np.ndarray:
    settings = node.params
    return x[
        tuple(map(slice, settings["start_indices"], settings["limit_indices"], settings["strides"] or [1] * x.ndim))
    ]


def _split(node: Node, x: np.ndarray) -> np.ndarray:
    start, axis = sum(node.params["sizes"][: node.index]), node.params["axis"]
    return x.take(np.arange(start, start + node.shape[axis]), axis)


_MOVES: dict[str, Callable[..., np.ndarray]] = {
    **dict.fromkeys(("reshape", "squeeze", "stop_gradient", "copy", "name"), lambda node, x: x.reshape(node.shape)),
    "broadcast_in_dim": _broadcast,
    "slice": _sliced,
    "split": _split,
    "transpose": lambda node, x: x.transpose(node.params["permutation"]),
    "pad": lambda node, x, filler: _padded(x, filler, node.params["padding_config"]),
    "concatenate": lambda node, *parts: np.concatenate(parts, node.params["dimension"]),
    "stack": lambda node, *parts: np.stack(parts, node.params["axis"]),
}
"""What each operation that only moves values does to their addresses."""

"""A circuit as the CPU's kernels read it: a list of integers, and its arrays packed into three.

Every row is padded to ``padded(width)`` floats.

- The **parameters** are one flat array: for each block its biases, its constants and each term's matrix. Where
  there are slabs, each has such an array.
- The **tables** are each term's ``table``, end to end.
- The **state** has a row for each trial: each block's states and its terms', each delay line from the newest step
  on. Within the kernels the counts follow.
- program.h reads the **numbers** in the order in which they are written here.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from ...circuit import terms
from ...circuit.core import INPUT, Block, Circuit, State, pass_on
from ...circuit.plan import Stage, plan, sent_by
from ...errors import InputError

_GROUP = 8  # As in matrix.h.
# All in floats.
_SMALL_MATRIX = 4_000  # Stays in the nearest cache, whatever else is done between its uses.
_FRAME = 40_000  # What a group's replay should store for a step, unless the weights are larger.
_FRAME_WITHOUT_WEIGHTS = 4_000  # The same, where its trials share no matrix.
_TILE = 250_000  # What it should store for a tile.
_WORTH_A_THREAD = 300_000  # Of neurons x steps x trials.
_WEIGHTS_LIKE_A_NEURON = 256  # In the time that they take.


def kinds(circuit: Circuit) -> tuple[type[terms.Term], ...]:
    """The kinds of term that this circuit's runtime is built with: ours, so that one serves most, and its own."""
    return tuple(dict.fromkeys([*filter(_is_ours, terms.KINDS), *map(type, circuit.terms())]))


def may_draw(circuit: Circuit) -> bool:
    return any(term.source is None or not _is_ours(type(term)) for term in circuit.terms())


def _is_ours(kind: type[terms.Term]) -> bool:
    return kind.__module__.startswith(terms.__name__)


def padded(width: int) -> int:
    """An odd number of cache lines, so that a column of a matrix spreads over all of the cache's sets."""
    return 16 * (-(-width // 16) | 1)


def _pad(values: jax.Array, xp: ModuleType = jnp) -> jax.Array:
    width = values.shape[-1]
    return xp.pad(values.astype(jnp.float32), [(0, 0)] * (values.ndim - 1) + [(0, padded(width) - width)])


def _is_worth_hoisting(term: terms.Term, block: Block) -> bool:
    """Whether keeping its weights in the cache over a tile saves more than keeping its sums there from step to step."""
    size = sum(leaf.size for leaf in jax.tree.leaves(term))
    return term.gains_from_tiles and (size > max(_SMALL_MATRIX, _GROUP * block.width) or term.reach > term.delay)


def _schedule(circuit: Circuit) -> list[Stage]:
    """The plan, with stages joined where nothing is gained by keeping them apart: then signals stay in the cache."""
    stages: list[Stage] = []
    for stage in plan(circuit):
        blocks = [circuit.blocks[index] for index in stage]
        hoisted = {term.source for block in blocks for term in block.terms() if _is_worth_hoisting(term, block)}
        if stages and hoisted.isdisjoint(sent_by(circuit, stages[-1])):
            stages[-1] += stage
        else:
            stages.append(stage)
    return stages


def _stack(vectors: Sequence[jax.Array | None], width: int) -> jax.Array:
    rows = [jnp.broadcast_to(0.0 if vector is None else vector, (width,)) for vector in vectors]
    return jnp.array(rows, jnp.float32).reshape(-1, width)


def _matrices(block: Block) -> Iterator[jax.Array]:
    yield _stack([port.bias for port in block.ports], block.width)
    yield from (_stack([constant], block.width) for constant in block.constants)  # Each may be trained or not.
    yield from (matrix for term in block.terms() if (matrix := term.matrix()) is not None)


def matrices(circuit: Circuit) -> list[jax.Array]:
    """The arrays that go into the parameters."""
    return [matrix for block in circuit.blocks for matrix in _matrices(block)]


def pack(arrays: Sequence[jax.Array], slabs: int = 1) -> jax.Array:
    by_slab = (array.reshape(len(array), slabs, array.shape[1] // slabs).swapaxes(0, 1) for array in arrays)
    return jnp.concatenate([_pad(array).reshape(slabs, -1) for array in by_slab], axis=1).ravel()


def _tables(circuit: Circuit) -> list[list[jax.Array | None]]:
    widths = circuit.widths()
    return [[term.table(widths.get(term.source, 0), block.width) for term in block.terms()] for block in circuit.blocks]


def tables(circuit: Circuit) -> jax.Array:
    return jnp.concatenate([jnp.zeros(0, jnp.int32), *jax.tree.leaves(_tables(circuit))])


class Layout:
    """Where everything lies. It holds none of the circuit's arrays, only their shapes.

    Attributes:
        kept, counted: the signals that are returned whole, and those whose counts are.
        trials: the rows of a batch, which has one for each slab of each trial.
        tile: the steps between the states that are saved for the backward pass.
        carried: the floats of a trial's state, without the counts.
    """

    def __init__(self, circuit: Circuit, steps: int, trials: int, slabs: int = 1) -> None:
        self._circuit, arrays, own_tables = jax.eval_shape(
            lambda: (circuit, [list(_matrices(block)) for block in circuit.blocks], _tables(circuit))
        )
        ends = accumulate((0 if table is None else table.size for own in own_tables for table in own), initial=0)
        self._table_offsets = [[next(ends) for _ in own] for own in own_tables]
        self._shapes = [array.shape for own in arrays for array in own]
        self._first_matrix = [0, *accumulate(map(len, arrays))]
        self._offsets = [0, *accumulate(rows * padded(width) for rows, width in self._shapes)]
        self.matrices = len(self._shapes)
        self._depths = circuit.depths()
        self.kinds = kinds(circuit)
        self.widths = circuit.widths()
        self.steps = steps
        self.trials = trials * slabs
        self.slabs = slabs
        self.counted = [name for name in self.widths if name in circuit.counted]
        self.kept = list(dict.fromkeys((*circuit.outputs, *circuit.recorded)))

        self._rest = jax.eval_shape(lambda: circuit.rest(1)).blocks
        starts = accumulate((padded(values.size) for own in self._rest for values in own), initial=0)
        self._state_offsets = [[next(starts) for _ in own] for own in self._rest]
        end = next(starts)
        self._lines = {}
        for name, depth in self._depths.items():
            self._lines[name] = end
            end += depth * padded(self.widths[name])
        self.carried = end
        self._counts = {}
        for name in self.counted:
            self._counts[name] = end
            end += padded(self.widths[name])
        self.state_size = end
        if (largest := max(self._offsets[-1], next(ends), end)) >= 2**31:
            raise InputError(f"The kernels count weights and states in 32 bits, and this network has {largest:,}.")

        # Trials run side by side to share each fetch of the weights, which is of no use where those are few.
        row = sum((len(block.rest) + len(block.ports)) * padded(block.width) for block in circuit.blocks) or 1
        self._group = int(np.clip(max(self._offsets[-1], _FRAME) // row, 1, _GROUP))
        if slabs > 1 or not any(type(term) in (terms.Dense, terms.Sparse) for term in circuit.terms()):
            self._group = int(np.clip(_FRAME_WITHOUT_WEIGHTS // row, 1, _GROUP))
        fitting = int(np.clip(max(self._offsets[-1], _TILE) // (row * self._group), 8, 32))
        self.tile = max(min(steps, max([fitting, *self._depths.values()])), 1)

    def unpack(self, parameters: jax.Array) -> list[jax.Array]:
        """The reverse of ``pack``."""
        by_slab = parameters.reshape(self.slabs, -1)

        def matrix(start: int, rows: int, width: int) -> jax.Array:
            part = by_slab[:, start : start + rows * padded(width)].reshape(self.slabs, rows, padded(width))
            return part[..., :width].swapaxes(0, 1).reshape(rows, self.slabs * width)

        return [matrix(start, *shape) for start, shape in zip(self._offsets, self._shapes, strict=False)]

    def pack_state(self, state: State, xp: ModuleType = jnp) -> jax.Array:
        """(rows, ``carried``). ``xp`` is NumPy where nothing is to be compiled."""
        parts = [_pad(values.reshape(len(values), -1), xp) for own in state.blocks for values in own]
        lines = (_pad(state.lines[name], xp).swapaxes(0, 1) for name in self._lines)
        parts += [line.reshape(len(line), -1) for line in lines]
        return xp.concatenate(parts, axis=1) if parts else xp.zeros((self.trials, 0), xp.float32)

    def unpack_state(self, packed: jax.Array) -> State:
        def rows(start: int, count: int, width: int) -> jax.Array:
            part = packed[:, start : start + count * padded(width)]
            return part.reshape(self.trials, count, padded(width))[..., :width].swapaxes(0, 1)

        def like(rest: jax.ShapeDtypeStruct, start: int) -> jax.Array:
            return packed[:, start : start + rest.size].reshape(self.trials, *rest.shape[1:])

        states = tuple(tuple(map(like, *own)) for own in zip(self._rest, self._state_offsets, strict=True))
        lines = {name: rows(start, self._depths[name], self.widths[name]) for name, start in self._lines.items()}
        return State(states, lines)

    def numbers(self, kernels: Sequence[Sequence[int]], threads: int, trained: Sequence[bool]) -> np.ndarray:
        """``kernels`` has each block's hash and its terms'. ``trained`` says which matrices need a gradient."""
        circuit = self._circuit
        per_step = max(sum(block.width for block in circuit.blocks), self._offsets[-1] // _WEIGHTS_LIKE_A_NEURON)
        work = self.steps * self.trials * per_step
        stages = _schedule(circuit)
        numbers = [min(threads, 1 + work // _WORTH_A_THREAD), self.steps, self.tile, self._group, self.slabs]
        numbers.append(len(self.widths))
        for name in self.widths:
            numbers += self._signal(name, stages)
        numbers.append(len(stages))
        for stage in stages:
            numbers.append(len(stage))
            for index in stage:
                numbers += self._block(index, kernels[index], sent_by(circuit, stage), trained)
        return np.array(numbers, np.int32)

    def _signal(self, name: str, stages: list[Stage]) -> list[int]:
        blocks = self._circuit.blocks
        readers = [(stage, t) for stage in stages for i in stage for t in blocks[i].terms() if t.source == name]
        # A count is quicker to add up from events, unless they would have to be spread out again.
        is_spread = any(isinstance(term, terms.Maximum | terms.Convolution) for _, term in readers)
        is_listed = any(term.reads_events for _, term in readers) or (name in self._counts and not is_spread)
        is_local = name != INPUT and all(name in sent_by(self._circuit, stage) for stage, _ in readers)
        return [
            self.widths[name],
            self._depths.get(name, 0),
            is_listed,
            is_local,
            self._lines.get(name, -1),
            self._counts.get(name, -1),
            self.kept.index(name) if name in self.kept else -1,
        ]

    def _block(
        self, index: int, kernels: Sequence[int], stepping_together: list[str], trained: Sequence[bool]
    ) -> list[int]:
        block = self._circuit.blocks[index]
        signals = list(self.widths)
        first_output = signals.index(block.outputs[0]) if block.outputs else 0
        biases = self._first_matrix[index]
        constants = biases + 1
        matrix = biases + len(block.constants)
        state_offsets = self._state_offsets[index]
        of_terms = zip(state_offsets[len(block.rest) :], kernels[1:], strict=True)
        numbers = [*divmod(kernels[0], 2**31), block.width, len(block.rest), first_output, len(block.outputs)]
        numbers.append(state_offsets[0] if state_offsets else 0)
        is_read = any(term.source in block.outputs for term in self._circuit.terms())
        numbers.append(is_read or block.function is not pass_on)
        numbers += [self._offsets[biases], self._offsets[constants], len(block.constants)]
        numbers += [*trained[constants : matrix + 1], len(block.ports)]
        table_offsets = iter(self._table_offsets[index])
        for port in block.ports:
            numbers.append(len(port.terms))
            for term in port.terms:
                source = -1 if term.source is None else signals.index(term.source)
                is_hoisted = term.source not in stepping_together and _is_worth_hoisting(term, block)
                numbers += [self.kinds.index(type(term)), source, term.delay, is_hoisted]
                if jax.tree.leaves(term):
                    matrix += 1
                    numbers += [trained[matrix], self._offsets[matrix], padded(self._shapes[matrix][1])]
                else:
                    numbers += [False, 0, 0]
                numbers.append(next(table_offsets))
                if term.elementwise() is None:
                    numbers.append(-1)
                else:
                    state, kernel = next(of_terms)
                    numbers += [state, *divmod(kernel, 2**31), len(term.watched), *map(signals.index, term.watched)]
                numbers += term.numbers()
        return numbers

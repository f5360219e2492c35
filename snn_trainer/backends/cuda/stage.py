"""From a stage's blocks and terms to the description, in C++, that its time loop is compiled for.

cuda_neuron.h describes the arrays, and cuda_recurrent.h the lanes, levels and taps.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import jax

from ...circuit.core import Block, Port, UnavailableError
from ...circuit.terms import Sparse
from ..codegen import block_source

WARP = 32
_SHARED_FLOATS = 12_000  # Of the 48 KiB of shared memory that every GPU gives a CUDA block.
_CACHED_WEIGHTS = 64  # In each thread's registers, going backward.


class BlockShape(NamedTuple):
    """A block, with the numbers of its arrays."""

    cell: str
    width: int
    constants: int
    states: int
    ports: int
    outputs: int

    @property
    def padded(self) -> int:
        return -(-self.width // WARP) * WARP


class Product(NamedTuple):
    """A term, from an output of one of the stage's blocks to a port of one."""

    source: int
    output: int
    target: int
    port: int
    delay: int
    synapses: int | None  # None for a full matrix.


class Tap(NamedTuple):
    """A block's output, or its port's gradient, so many steps away from the one that the block has just taken."""

    block: int
    place: int
    lag: int


class Threads(NamedTuple):
    each: int  # Neurons to a thread.
    columns: int  # Threads to a group.
    groups: int


def as_products(stage: Sequence[Block]) -> tuple[Block, ...]:
    """The same stage, with no terms but ``Dense`` and ``Sparse``."""

    def rewritten(port: Port) -> Port:
        for term in port.terms:
            if term.as_products() is None:
                raise UnavailableError(f"a {type(term).__name__.lower()} lies inside its loop")
        return Port(tuple(product for term in port.terms for product in term.as_products() or ()))

    return tuple(replace(block, ports=tuple(map(rewritten, block.ports))) for block in stage)


class LoopKernel(NamedTuple):
    """All that a time loop is compiled for. Steps and trials are run-time arguments."""

    blocks: tuple[BlockShape, ...]
    products: tuple[Product, ...]

    @classmethod
    def of(cls, stage: Sequence[Block]) -> "LoopKernel":
        """For a stage whose ports hold only the terms that read the stage itself. Raises ``UnavailableError``."""
        senders = {name: (i, output) for i, block in enumerate(stage) for output, name in enumerate(block.outputs)}
        products = tuple(
            Product(*senders[term.source], i, place, term.delay, term.weights.size if type(term) is Sparse else None)
            for i, block in enumerate(jax.eval_shape(as_products, stage))
            for place, port in enumerate(block.ports)
            for term in port.terms
        )
        blocks = (
            BlockShape(block_source(x), x.width, *map(len, (x.constants, x.rest, x.ports, x.outputs))) for x in stage
        )
        kernel = cls(tuple(blocks), products)
        if products and any(kernel._shared_floats(is_backward, groups=1) > _SHARED_FLOATS for is_backward in (0, 1)):
            raise UnavailableError("what its neurons send each other in a step does not fit in shared memory")
        return kernel

    def starts(self, kind: str) -> list[int]:
        """Where each block's "constants", "states", "ports" or "outputs" begin among those of a step, then the end."""
        return [0, *accumulate(getattr(block, kind) * block.width for block in self.blocks)]

    def source(self, name: str) -> str:
        """A namespace of that name, in which ``Kernel`` launches the loop."""
        lanes = [0, *accumulate(block.padded for block in self.blocks)]
        kinds = ("constants", "states", "ports", "outputs")
        structs = []
        for i, (block, level) in enumerate(zip(self.blocks, self._levels(), strict=True)):
            places = {f"{kind}_at": self.starts(kind)[i] for kind in kinds}
            numbers = _numbers(width=block.width, padded=block.padded, lane=lanes[i], level=level, **places)
            structs.append(f"struct Block{i} {{\n{block.cell}  {numbers}\n}};")
        if not self.products:
            return "\n".join([f"namespace {name} {{", *structs, "using Kernel = Feedforward<Block0>;", "}\n"])
        most = {f"most_{kind}": max(getattr(block, kind) for block in self.blocks) for kind in kinds}
        whole = _numbers(lanes=lanes[-1], levels=1 + max(self._levels()), states=self.starts("states")[-1], **most)
        structs.append(f"struct Stage {{ {whole} {_listed('Blocks', 'Block', self.blocks)} }};")
        structs += [self._direction("Onward", is_backward=False), self._direction("Back", is_backward=True)]
        return "\n".join([f"namespace {name} {{", *structs, "using Kernel = Recurrent<Onward, Back>;", "}\n"])

    def _direction(self, name: str, is_backward: int) -> str:
        """Going backward, each product leads from its target's port to its source's output."""
        threads = self._threads(is_backward)
        taps = self._taps(is_backward)
        room = [_CACHED_WEIGHTS * (is_backward and threads.columns * threads.groups <= 512)] * len(self.blocks)
        lines = [
            f"struct Tap{i} {{ using Of = Block{tap.block}; {_numbers(place=tap.place, lag=tap.lag, at=at)} }};"
            for i, (tap, at) in enumerate(taps.items())
        ]
        weights_at = table_at = 0
        for i, product in enumerate(self.products):
            tap = self._tap(product, is_backward)
            to, place = (product.source, product.output) if is_backward else (product.target, product.port)
            is_dense = product.synapses is None
            rows = self.blocks[tap.block].padded
            cached = min(room[to], rows // threads.groups) * is_dense
            numbers = _numbers(
                is_dense=int(is_dense),
                place=place,
                tap_at=taps[tap],
                weights_at=weights_at,
                table_at=table_at,
                cached=cached,
                cached_at=_CACHED_WEIGHTS - room[to] if cached else 0,
            )
            lines.append(f"struct Product{i} {{ using From = Block{tap.block}; using To = Block{to}; {numbers} }};")
            room[to] -= cached
            weights_at += rows * self.blocks[to].padded if product.synapses is None else product.synapses
            table_at += 0 if product.synapses is None else self.blocks[to].width + 1 + product.synapses
        lines.append(_numbers(**threads._asdict(), tapped=self._tapped(is_backward), cached=_CACHED_WEIGHTS))
        lines += [_listed("Taps", "Tap", taps), _listed("Products", "Product", self.products)]
        return "\n".join([f"struct {name} : Stage {{", *(f"  {line}" for line in lines), "};"])

    def _levels(self) -> list[int]:
        """A block steps after those that it reads within a step. The products are in the order of their targets."""
        levels = [0] * len(self.blocks)
        for product in self.products:
            if product.delay == 0:
                levels[product.target] = max(levels[product.target], levels[product.source] + 1)
        return levels

    def _tap(self, product: Product, is_backward: int) -> Tap:
        levels = self._levels()
        lag = product.delay - (levels[product.target] <= levels[product.source])  # It is then read a step later.
        return Tap(product.target, product.port, lag) if is_backward else Tap(product.source, product.output, lag)

    def _taps(self, is_backward: int) -> dict[Tap, int]:
        """Each with its place in shared memory."""
        taps = dict.fromkeys(self._tap(product, is_backward) for product in self.products)
        return dict(zip(taps, accumulate((self.blocks[tap.block].padded for tap in taps), initial=0), strict=False))

    def _tapped(self, is_backward: int) -> int:
        return sum(self.blocks[tap.block].padded for tap in self._taps(is_backward))

    def _shared_floats(self, is_backward: int, groups: int) -> int:
        sums = max(block.outputs if is_backward else block.ports for block in self.blocks)
        tapped = self._tapped(is_backward)
        return tapped + tapped // WARP + (groups - 1) * sums * sum(block.padded for block in self.blocks)

    def _threads(self, is_backward: int) -> Threads:
        lanes = sum(block.padded for block in self.blocks)
        # Half as many threads get twice the registers, which leaves room for weights beside the cell's derivative.
        most = 512 if is_backward and lanes <= 512 else 1024
        each = -(-lanes // most)
        columns = -(-lanes // (each * WARP)) * WARP
        fitting = (n for n in (4, 2) if n * columns <= most and self._shared_floats(is_backward, n) <= _SHARED_FLOATS)
        return Threads(each, columns, next(fitting, 1))


def _numbers(**values: int) -> str:
    return f"static constexpr int {', '.join(f'{name.upper()} = {value}' for name, value in values.items())};"


def _listed(name: str, prefix: str, items: Iterable[object]) -> str:
    return f"using {name} = List<{', '.join(f'{prefix}{i}' for i, _ in enumerate(items))}>;"

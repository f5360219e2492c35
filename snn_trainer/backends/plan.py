"""Which blocks of a circuit must step together, and which can each run through many steps in turn."""

from graphlib import TopologicalSorter

from .circuit import INPUT, Circuit

Stage = tuple[int, ...]
"""Blocks, by their place in the circuit, that step together in that order."""


def plan(circuit: Circuit) -> list[Stage]:
    """The circuit's strongly connected components, each after all that it reads.

    A stage is one loop of the circuit, or a block that is in none. A term whose source lies in an earlier stage can be
    worked out for many steps at once.
    """
    needs = _needs(circuit)
    upstream = [_upstream(block, needs) for block in range(len(needs))]
    stage_of = [
        tuple(sorted(other for other in found if block in upstream[other])) for block, found in enumerate(upstream)
    ]
    graph = {
        stage: sorted({stage_of[need] for block in stage for need in needs[block]} - {stage}) for stage in stage_of
    }
    return list(TopologicalSorter(graph).static_order())


def sent_by(circuit: Circuit, stage: Stage) -> list[str]:
    return [name for block in stage for name in circuit.blocks[block].outputs]


def _needs(circuit: Circuit) -> list[set[int]]:
    """For each block, the blocks that it reads."""
    sender = {name: index for index, block in enumerate(circuit.blocks) for name in block.outputs}
    needs: list[set[int]] = [set() for _ in circuit.blocks]
    for index, block in enumerate(circuit.blocks):
        for term in block.terms():
            if term.source is None or term.source == INPUT:
                continue
            if sender[term.source] >= index and term.delay == 0:
                raise ValueError(f"Block {index} reads {term.source!r} before it is sent. That takes a delay.")
            needs[index].add(sender[term.source])
    return needs


def _upstream(block: int, needs: list[set[int]]) -> set[int]:
    """The block, and all whose signals can reach it."""
    found = {block}
    queue = [block]
    while queue:
        new = needs[queue.pop()] - found
        found |= new
        queue += new
    return found

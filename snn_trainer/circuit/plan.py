"""Which blocks of a circuit must step together, and which can each run through many steps in turn."""

from graphlib import TopologicalSorter

import numpy as np
from scipy.sparse.csgraph import connected_components

from .core import INPUT, Circuit

Stage = tuple[int, ...]
"""Blocks, by their place in the circuit, that step together in that order."""


def plan(circuit: Circuit) -> list[Stage]:
    """The circuit's strongly connected components, each after all that it reads.

    A stage is one loop of the circuit, or a block that is in none. A term whose source lies in an earlier stage can be
    worked out for many steps at once.
    """
    reads = _reads(circuit)
    _, component = connected_components(reads, connection="strong")
    stage_of = [tuple(np.flatnonzero(component == own).tolist()) for own in component]
    graph = {
        stage: sorted({stage_of[sender] for sender in reads[list(stage)].nonzero()[1]} - {stage}) for stage in stage_of
    }
    return list(TopologicalSorter(graph).static_order())


def sent_by(circuit: Circuit, stage: Stage) -> list[str]:
    return [name for block in stage for name in circuit.blocks[block].outputs]


def _reads(circuit: Circuit) -> np.ndarray:
    """Whether the block of each row reads that of each column."""
    sender = {name: index for index, block in enumerate(circuit.blocks) for name in block.outputs}
    reads = np.zeros((len(circuit.blocks),) * 2, bool)
    for index, block in enumerate(circuit.blocks):
        for term in block.terms():
            reads[index, [sender[name] for name in term.watched]] = True
            if term.source is None or term.source == INPUT:
                continue
            if sender[term.source] >= index and term.delay == 0:
                raise ValueError(f"Block {index} reads {term.source!r} before it is sent. That takes a delay.")
            reads[index, sender[term.source]] = True
    return reads

"""Dividing trials into folds, and putting the folds' answers together again."""

from dataclasses import dataclass

import numpy as np

from ..trials import Trials


@dataclass(frozen=True)
class Fold:
    """Test trial n is the whole set's trial ``members[n]``, from its step ``firsts[n]`` on."""

    known: Trials
    test: Trials
    members: np.ndarray
    firsts: np.ndarray
    groups: np.ndarray | None = None  # Of the known trials.

    def place(self, whole: np.ndarray, part: np.ndarray) -> None:
        """Copy an array of the test trials, (N,) or (T, N, ...), into the like array of the whole set."""
        if part.ndim == 1:
            whole[self.members] = part
            return
        for n, (member, first, length) in enumerate(zip(self.members, self.firsts, self.test.lengths, strict=True)):
            whole[first : first + length, member] = part[:length, n]


def divide(trials: Trials, count: int, groups: np.ndarray | None, seed: int) -> list[Fold]:
    """Whole groups; else blocks of time for a continuous recording; else trials at random, with balanced classes."""
    if groups is not None or not trials.continuous:
        pairs = trials.fold_indices(count, seed=seed, groups=groups)
        return [
            Fold(trials[rest], trials[held], held, np.zeros_like(held), None if groups is None else groups[rest])
            for rest, held in pairs
        ]

    # The blocks follow each other through the recording's stretches, laid end to end.
    origins = np.cumsum(trials.lengths) - trials.lengths
    folds = []
    covered = 0
    for known, test in trials.folds(count):
        starts = covered + np.cumsum(test.lengths) - test.lengths
        members = np.searchsorted(origins, starts, side="right") - 1
        folds.append(Fold(known, test, members, starts - origins[members]))
        covered += int(test.lengths.sum())
    return folds

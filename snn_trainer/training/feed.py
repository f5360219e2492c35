"""From a data source to batches, in an order that depends only on (seed, epoch), and in few enough shapes."""

import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from ..batch import Batch
from ..errors import InputError
from ..trials import Trials
from . import resident, startup

if TYPE_CHECKING:
    from .trainer import Trainer

Source = Trials | Callable[..., Iterable[Any]]
DEFAULT_BATCH = 32
_LENGTH_GROUPS = 4
_AHEAD = 2


@dataclass
class Shapes:
    """The padded shapes for batches that arrive one by one: the first one's, or else a coarse bucket's."""

    steps: int = 0
    size: int = 0

    def fit(self, steps: int, size: int) -> tuple[int, int]:
        self.steps, self.size = self.steps or steps, max(self.size, size)
        bucket = max(16, 1 << (steps - 1).bit_length())
        if steps > 256 and steps <= bucket * 3 // 4:
            bucket = bucket * 3 // 4
        return (min(bucket, self.steps) if steps <= self.steps else bucket), self.size


def check_source(name: str, source: Any) -> None:
    if isinstance(source, Iterator):
        raise InputError(
            f"{name} is a generator, which would be spent after one epoch. Pass a callable that makes a new one: "
            "make_batches, not make_batches()."
        )
    if not isinstance(source, Trials) and not callable(source):
        raise InputError(
            f"{name} must be st.Trials, or a callable that yields (X, Y, onset) batches, not a {type(source).__name__}."
        )


def as_trials(item: Any) -> Trials:
    if isinstance(item, Trials):
        return item
    if not isinstance(item, tuple | list) or len(item) not in (2, 3):
        came = f"{len(item)} items" if isinstance(item, tuple | list) else f"a {type(item).__name__}"
        raise InputError(f"A batch must be (X, Y, onset), (X, Y) or st.Trials, not {came}.")
    return Trials(item[0], item[1], onsets=item[2] if len(item) == 3 else None)


class Feed:
    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self._evaluation_shapes = Shapes()
        self._resident = resident.Resident()
        self._takes_spike_lists: bool | None = None

    def count(self) -> int | None:
        """Batches in an epoch, where that is known beforehand."""
        source = self._trainer.data
        return -(-len(source) // self._batch_size(source)) if isinstance(source, Trials) else None

    def training(self, epoch: int, skip: int) -> Iterator[Batch]:
        trainer, source = self._trainer, self._trainer.data
        assert source is not None
        if not isinstance(source, Trials):
            for position, trials in islice(enumerate(self.called(source, epoch)), skip, None):
                yield self.single(trials, seed=(trainer.seed, epoch, position))
            return
        trainer._checker.scoring(source, trainer.window)
        startup.calibrate(trainer, source)
        size, seed = self._padded(self._batch_size(source), training=True), (trainer.seed, epoch)
        plan = self._plan(source, np.random.default_rng(seed))[skip:]
        if trainer.augment is None and trainer._placement.mesh is None and resident.suits(source):
            whole = partial(self._assemble, source, np.arange(len(source)), len(source) + 1, compact=False)
            yield from (self._resident.take(source, whole, chosen, size, steps) for chosen, steps in plan)
        else:
            yield from _ahead(partial(self._assemble, source, chosen, size, steps, seed) for chosen, steps in plan)

    def called(self, source: Callable[..., Iterable[Any]], epoch: int) -> Iterator[Trials]:
        """A callable's batches, each checked."""
        try:
            takes_epoch = "epoch" in inspect.signature(source).parameters
        except ValueError:  # A built-in without a signature.
            takes_epoch = False
        items, position = source(epoch=epoch) if takes_epoch else source(), -1
        if not isinstance(items, Iterable) or (isinstance(items, tuple) and items and hasattr(items[0], "shape")):
            raise InputError("The data callable must yield its (X, Y, onset) batches, or return a list of them.")
        for position, item in enumerate(items):
            try:
                trials = as_trials(item)
                self._trainer._checker.scoring(trials, self._trainer.window, whole_set=False)
            except InputError as error:
                raise InputError(f"Batch {position} of epoch {epoch + 1}: {error}") from None
            yield trials
        if position < 0:
            raise InputError(
                f"The data callable gave no batches in epoch {epoch + 1}. If it returns one generator each time, that "
                "is spent: pass a callable that makes a new one."
            )

    def single(self, trials: Trials, seed: tuple[int, ...] | None) -> Batch:
        """All of ``trials`` as one batch: for training if there is a seed, else for evaluation."""
        if seed is not None:
            startup.calibrate(self._trainer, trials)
        shapes = self._evaluation_shapes if seed is None else self._trainer._progress.shapes
        steps, size = shapes.fit(trials.steps if seed is None else self._room(trials.steps), len(trials))
        size = self._padded(size, training=seed is not None)
        return self._assemble(trials, np.arange(len(trials)), size, steps, seed, compact=False)

    def evaluation(self, trials: Trials) -> Iterator[tuple[np.ndarray, Batch]]:
        """Each batch with the trials that it holds."""
        trainer, lengths = self._trainer, trials.lengths
        size = trainer.micro_batch or trainer.batch_size or DEFAULT_BATCH
        size = min(size, max(len(trials), len(trainer.data) if isinstance(trainer.data, Trials) else size))
        steps, _ = self._evaluation_shapes.fit(int(lengths.max()), 0)
        groups = [np.arange(start, min(start + size, len(trials))) for start in range(0, len(trials), size)]
        size = self._padded(size, training=False)
        return zip(
            groups, _ahead(partial(self._assemble, trials, chosen, size, steps) for chosen in groups), strict=True
        )

    def _batch_size(self, trials: Trials) -> int:
        return min(self._trainer.batch_size or DEFAULT_BATCH, len(trials))

    def _room(self, steps: int) -> int:
        augment = self._trainer.augment
        return steps if augment is None else augment._max_steps(steps)

    def _padded(self, size: int, *, training: bool) -> int:
        """Up to a whole number of trials for each device and each micro-batch."""
        trainer = self._trainer
        parts = self._parts(size) if training else 1
        unit = parts * trainer._placement.devices
        return -(-size // unit) * unit

    def _parts(self, size: int) -> int:
        trainer = self._trainer
        if trainer.micro_batch and trainer.micro_batch % trainer._placement.devices:
            raise InputError(f"micro_batch={trainer.micro_batch} must be a multiple of the number of devices.")
        return -(-size // (trainer.micro_batch or size))

    def _plan(self, trials: Trials, rng: np.random.Generator) -> list[tuple[np.ndarray, int]]:
        """Each batch's trials and steps. Every epoch has the same shapes, so only the first compiles."""
        size, lengths = self._batch_size(trials), trials.lengths
        order, longest = rng.permutation(len(trials)), int(lengths.max())
        by_length = self._trainer.by_length
        if by_length is None:
            by_length = lengths.mean() < longest / 2 and len(trials) >= 8 * size
        if not by_length:
            return [(order[i : i + size], self._room(longest)) for i in range(0, len(order), size)]
        halvings = np.minimum(np.log2(longest / lengths).astype(int), _LENGTH_GROUPS - 1)
        order = order[np.argsort(halvings[order], kind="stable")]
        batches = [order[i : i + size] for i in range(0, len(order), size)]
        plan = [(chosen, self._room(longest >> int(halvings[chosen].min()))) for chosen in batches]
        return [plan[i] for i in rng.permutation(len(plan))]

    def _assemble(
        self,
        trials: Trials,
        chosen: np.ndarray,
        size: int,
        steps: int,
        seed: tuple[int, ...] | None = None,
        compact: bool = True,
    ) -> Batch:
        trainer = self._trainer
        share, devices = trainer._placement.share(size), trainer._placement
        batch = trials._batch(
            chosen[share],
            size=share.stop - share.start,
            steps=steps,
            compact=compact and self.takes_spike_lists(),
            dtype=trainer._driver.dtype,
            augment=None if seed is None else trainer.augment,
            seed=seed or (),
        )
        if trainer._has_classes and batch.targets is not None:
            labels = batch.targets.reshape(batch.targets.shape[: 1 + batch._per_step])
            if labels.dtype.kind == "f":
                labels = np.nan_to_num(labels, posinf=0, neginf=0).astype(np.int32)
            batch = replace(batch, targets=labels)
        return devices.split(batch)

    def takes_spike_lists(self) -> bool:
        if self._takes_spike_lists is None:
            self._takes_spike_lists = self._trainer._driver.backend()[1]
        return self._takes_spike_lists


def _ahead(jobs: Iterable[Callable[[], Batch]]) -> Iterator[Batch]:
    """Each job's batch, made on another thread while earlier ones are in use."""
    with ThreadPoolExecutor(1) as pool:
        queue: deque = deque()
        for job in jobs:
            queue.append(pool.submit(job))
            if len(queue) > _AHEAD:
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()

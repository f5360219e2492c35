"""From a data source to batches, in an order that depends only on (seed, epoch), and in few enough shapes."""

import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from .. import process
from ..batch import Batch, targets_per_step
from ..errors import InputError, whole_number
from ..model.driver import Driver
from ..parallel import Placement
from ..trials import Trials
from ..trials.access import listed_a_step, make_batch, max_steps
from ..trials.loaders import as_source
from ..trials.sources import Source, batches_of, checked_source, gathered
from . import resident
from .checks import Checker
from .options import Options
from .state import Shapes
from .weights import Weights

DEFAULT_BATCH = 32
_LENGTH_GROUPS = 4
_WORTH_A_THREAD = 2e-3  # Seconds to make a batch. Handing one over takes a tenth of that.
_MOST_THREADS = 8


@dataclass
class Batches:
    _options: Options
    _driver: Driver
    _checker: Checker
    _weights: Weights
    _placement: Placement

    def __post_init__(self) -> None:
        self._least_steps = 0
        self._evaluation_shapes = Shapes()
        self._resident = resident.Resident()

    def count(self) -> int | None:
        """Batches in an epoch, where that is known beforehand."""
        source = self._options.data
        return -(-len(source) // self._batch_size(source)) if isinstance(source, Trials) else None

    def pad_to(self, steps: int | None) -> None:
        self._least_steps = 0 if steps is None else whole_number("steps", steps)
        if steps is not None:
            self._evaluation_shapes.steps = steps

    def sample(self, source: Source | None) -> Trials:
        """What is calibrated on: these trials or the training trials, or else a callable's first batch."""
        source = self._options.data if source is None else checked_source("What is calibrated on", source)
        if source is None:
            raise InputError("This Trainer has no data to calibrate on. Pass some: trainer.calibrate(trials).")
        return source if isinstance(source, Trials) else next(self.called(source, epoch=0))

    def gathered(self, source: Source) -> Trials:
        return gathered(source, dt=self._driver.dt)

    def training(self, epoch: int, skip: int, shapes: Shapes) -> Generator[Batch, None, None]:
        options = self._options
        source = options.data
        if source is None:
            raise InputError("The Trainer's data was taken away during fit.")
        if not isinstance(source, Trials):
            for position, trials in islice(enumerate(self.called(source, epoch)), skip, None):
                yield self.single(trials, shapes, seed=(options.seed, epoch, position))
            return
        self._checker.scoring(source, options.window)
        self._weights.calibrate(source)
        size = self._padded(self._batch_size(source), training=True)
        seed = (options.seed, epoch)
        plan = self._plan(source, np.random.default_rng(seed))[skip:]
        assemble = partial(self._assemble, source, compact=self._is_compact(source))
        if options.augment is None and self._placement.mesh is None and self._resident.holds(source, assemble, size):
            yield from (self._resident.take(chosen, size, steps) for chosen, steps in plan)
        else:
            yield from _ahead(partial(assemble, chosen, size, steps, seed) for chosen, steps in plan)

    def called(self, source: Callable[..., Iterable[Any]], epoch: int) -> Iterator[Trials]:
        """The batches of a callable, a data set or a loader, each checked."""
        source = as_source(source, dt=self._driver.dt, batch_size=self._options.batch_size, seed=self._options.seed)
        return batches_of(source, epoch, partial(self._checker.scoring, window=self._options.window, whole_set=False))

    def single(self, trials: Trials, shapes: Shapes | None = None, seed: tuple[int, ...] | None = None) -> Batch:
        """All of ``trials`` as one batch: for training, with its shapes and seed, or else for evaluation."""
        if shapes is None:
            steps, size = self._evaluation_shapes.fit(trials.steps, len(trials))
        else:
            self._weights.calibrate(trials)
            steps, size = shapes.fit(max_steps(self._options.augment, trials.steps), len(trials))
        return self._assemble(trials, np.arange(len(trials)), self._padded(size, shapes is not None), steps, seed)

    def evaluation(self, trials: Trials, indices: np.ndarray | None = None) -> Iterator[tuple[np.ndarray, Batch]]:
        """Each batch with the trials that it holds. Those at ``indices`` get the shapes that all of them would."""
        options = self._options
        size = options.micro_batch or options.batch_size or DEFAULT_BATCH
        size = min(size, max(len(trials), len(options.data) if isinstance(options.data, Trials) else size))
        size = min(size, len(trials)) if trials.continuous else size  # Fillers as long as a recording are dear.
        steps, _ = self._evaluation_shapes.fit(max(int(trials.lengths.max()), self._least_steps), 0)
        indices = np.arange(len(trials)) if indices is None else indices
        groups = [indices[start : start + size] for start in range(0, len(indices), size)]
        assemble = partial(self._assemble, trials, compact=self._is_compact(trials))
        size = self._padded(size, training=False)
        return zip(groups, _ahead(partial(assemble, chosen, size, steps) for chosen in groups), strict=True)

    def _batch_size(self, trials: Trials) -> int:
        return min(self._options.batch_size or DEFAULT_BATCH, len(trials))

    def _padded(self, size: int, training: bool) -> int:
        """Up to a whole number of trials for each device and each micro-batch."""
        micro_batch = self._options.micro_batch
        unit = self._placement.devices
        if training and micro_batch:
            if micro_batch % unit:
                raise InputError(f"micro_batch={micro_batch} must be a multiple of the number of devices.")
            unit *= -(-size // micro_batch)
        return -(-size // unit) * unit

    def _plan(self, trials: Trials, rng: np.random.Generator) -> list[tuple[np.ndarray, int]]:
        """Each batch's trials and steps. Every epoch has the same shapes, so only the first compiles."""
        size = self._batch_size(trials)
        lengths = trials.lengths
        longest = max(int(lengths.max()), min(self._least_steps, trials.steps))
        room = partial(max_steps, self._options.augment)
        order = rng.permutation(len(trials))
        by_length = self._options.by_length
        if by_length is None:
            by_length = lengths.mean() < longest / 2 and len(trials) >= 8 * size
        if not by_length:
            return [(order[i : i + size], room(longest)) for i in range(0, len(order), size)]
        halvings = np.minimum(np.log2(longest / lengths).astype(int), _LENGTH_GROUPS - 1)
        order = order[np.argsort(halvings[order], kind="stable")]
        batches = [order[i : i + size] for i in range(0, len(order), size)]
        plan = [(chosen, room(longest >> int(halvings[chosen].min()))) for chosen in batches]
        return [plan[i] for i in rng.permutation(len(plan))]

    def _assemble(
        self,
        trials: Trials,
        chosen: np.ndarray,
        size: int,
        steps: int,
        seed: tuple[int, ...] | None = None,
        compact: bool = False,
    ) -> Batch:
        share = self._placement.share(size)
        batch = make_batch(
            trials,
            chosen[share],
            size=share.stop - share.start,
            steps=steps,
            compact=compact,
            dtype=self._driver.dtype,
            augment=None if seed is None else self._options.augment,
            seed=seed or (),
        )
        if self._checker.has_classes and batch.targets is not None:
            labels = batch.targets.reshape(batch.targets.shape[: 2 if targets_per_step(batch) else 1])
            if labels.dtype.kind == "f":
                labels = np.nan_to_num(labels, posinf=0, neginf=0).astype(np.int32)
            batch = replace(batch, targets=labels)
        return self._placement.split(batch)

    def _is_compact(self, trials: Trials) -> bool:
        """Whether spikes travel as lists. To an accelerator they do, even where it then spreads them out."""
        if process.platform() != "cpu":
            return True
        backend = self._driver.backend()
        if backend.name == "loop" and (self._options.remat or self._options.truncate):
            return False  # A list would be spread out as floats, which take four times the room of bytes.
        return backend.max_events_per_step > 0 and listed_a_step(trials) < backend.max_events_per_step


def _ahead(jobs: Iterator[Callable[[], Batch]]) -> Iterator[Batch]:
    """Each job's batch. Once one has proved slow, the rest are made on other threads while earlier ones are in use."""
    for job in jobs:
        start = time.thread_time()
        batch = job()
        is_slow = time.thread_time() - start > _WORTH_A_THREAD
        yield batch
        if is_slow:
            break
    else:
        return
    # On a CPU the step itself needs the cores.
    threads = 1 if process.platform() == "cpu" else min(_MOST_THREADS, os.cpu_count() or 1)
    with ThreadPoolExecutor(threads) as pool:
        queue: deque[Future[Batch]] = deque()
        for job in jobs:
            queue.append(pool.submit(job))
            if len(queue) > threads + 1:
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()

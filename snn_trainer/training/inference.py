"""Running a Trainer's network over a whole set of trials, without training it."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ..batch import Batch
from ..diagnostics.health import Tally
from ..errors import InputError
from ..recording import Recording
from ..trials import Trials
from ..trials.limits import check_size
from ..windows import host_mask
from . import steps
from .feed import Source, check_source

if TYPE_CHECKING:
    from .trainer import Trainer


def evaluate(trainer: "Trainer", source: Source) -> dict[str, float]:
    check_source("What is evaluated", source)
    feed, tally = trainer._feed, Tally()
    if isinstance(source, Trials):
        trainer._checker.scoring(source, trainer.window)
        batches = (batch for _, batch in feed.evaluation(source))
    else:
        batches = (feed.single(trials, seed=None) for trials in feed.called(source, epoch=0))
    for batch in batches:
        tally.add(_call(trainer, steps.scores, batch))
    if not tally.count("trials"):
        raise InputError(f"The window {trainer.window} is empty in every trial, so nothing was scored.")
    return tally.scores(trainer.reduction)


def predict(trainer: "Trainer", trials: Trials) -> tuple[np.ndarray, np.ndarray | None]:
    return _collect(trainer, steps.outputs, trials)


def record(trainer: "Trainer", trials: Trials, layers: bool) -> Recording:
    outputs, predictions = predict(trainer, trials)
    traces = dict(zip(trainer._driver.spiking, _collect(trainer, steps.traces, trials), strict=True)) if layers else {}
    return Recording(
        outputs=outputs,
        spikes={path: spikes for path, (spikes, _) in traces.items()},
        voltages={path: voltages for path, (_, voltages) in traces.items() if voltages is not None},
        window=host_mask(trainer.window, trials.steps, trials.events, trials.lengths, trials.mask),
        lengths=trials.lengths,
        events=trials.events,
        dt=trainer._driver.dt,
        targets=trials.targets,
        predictions=predictions,
        classes=trainer._checker.class_names or trials.classes,
    )


def input_gradients(trainer: "Trainer", trials: Trials) -> Any:
    _check(trainer, trials)
    trainer._checker.scoring(trials, trainer.window)
    lengths = trials.lengths
    each = [
        gradients[: lengths[trial], slot].copy()
        for chosen, gradients in _results(trainer, steps.input_gradients, trials)
        for slot, trial in enumerate(chosen)
    ]
    return trials._like_inputs(each)


def _check(trainer: "Trainer", trials: Any) -> None:
    if not isinstance(trials, Trials):
        raise InputError(f"This takes st.Trials, not a {type(trials).__name__}. Wrap (T, N, F) inputs: st.Trials(X).")
    trainer._checker.inputs(trials)


def _call(trainer: "Trainer", step: Callable[..., Any], batch: Batch) -> Any:
    result = jax.tree.map(np.asarray, trainer._compiled.call(step, batch))
    trainer._compiled.watched.show("evaluation")
    return result


def _results(trainer: "Trainer", step: Callable[..., Any], trials: Trials) -> Iterator[tuple[np.ndarray, Any]]:
    return ((chosen, _call(trainer, step, batch)) for chosen, batch in trainer._feed.evaluation(trials))


def _collect(trainer: "Trainer", step: Callable[..., Any], trials: Trials) -> Any:
    """A step's results for all trials: arrays of (B,) become (N,), and those of (T, B, ...) become (T, N, ...)."""
    _check(trainer, trials)

    def room_for(part: np.ndarray) -> np.ndarray:
        shape = (len(trials),) if part.ndim == 1 else (trials.steps, len(trials), *part.shape[2:])
        check_size("The result", shape, part.dtype, "Take fewer trials at a time: trials[:100].")
        return np.zeros(shape, part.dtype)

    whole = None
    for chosen, result in _results(trainer, step, trials):
        whole = jax.tree.map(room_for, result) if whole is None else whole
        for target, part in zip(jax.tree.leaves(whole), jax.tree.leaves(result), strict=True):
            if part.ndim == 1:
                target[chosen] = part[: len(chosen)]
            else:
                target[: len(part), chosen] = part[: trials.steps, : len(chosen)]
    return whole

"""How much each neuron's activity varies within each task."""

from dataclasses import dataclass

import numpy as np

from ..errors import InputError, one_of, positive
from ..recording import Recording
from ..windows import Window, host_mask

_SMOOTH_MS = 50.0


@dataclass(frozen=True, eq=False)
class TaskVariance:
    """The result of ``task_variance``.

    Attributes:
        values: (H, tasks), in Hz² for spikes and else in the state's unit squared. NaN for a task in which no two
            trials share a step of the window.
        tasks: the name of each column.

    Example:
        >>> TaskVariance(np.array([[1.0, 4.0], [0.0, 0.0]]), ("go", "anti")).normalised.tolist()
        [[0.25, 1.0], [0.0, 0.0]]
    """

    values: np.ndarray
    tasks: tuple[str, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", np.asarray(self.values, float))
        if self.values.shape[1:] != (len(self.tasks),) or not self.values.size:
            raise InputError(f"values must be (neurons, {len(self.tasks)} tasks), not {self.values.shape}.")

    @property
    def normalised(self) -> np.ndarray:
        """(H, tasks): each neuron's variances over its largest. Those of a neuron that never varies stay 0."""
        largest = np.fmax.reduce(self.values, axis=1, keepdims=True)
        return self.values / np.where(largest > 0, largest, 1)


def task_variance(
    recording: Recording,
    layer: str | None = None,
    *,
    by: str = "task",
    window: Window | None = None,
    align: str | None = None,
    smooth_ms: float | None = None,
) -> TaskVariance:
    """The variance of each neuron's activity across a task's trials at each step, averaged over a window.

    This is the task variance of Yang et al. (2019). With n trials inside their window at a step, it is
    ``Σ_steps Σ_trials (activity - the step's mean)² / Σ_steps (n - 1)``. So padding never enters, and a step that few
    trials reach counts for little. Record without noise, or the noise counts as variance.

    Args:
        recording: from ``trainer.record``.
        layer: a key of ``recording.spikes``, whose rates in Hz are taken, or a state's path, such as "motor.w".
            Default: the last spiking layer, or else the last state.
        by: the column of ``recording.info`` that names each trial's task. Tasks come in sorted order.
        window: the steps to average over, such as ``between("delay", "delay_end")``. Default: the scored ones.
        align: the event on which a task's trials are lined up. Default: the first step of each one's window.
        smooth_ms: the standard deviation of a Gaussian that first smooths each whole trial; 0 for none. Default: 50 for
            spikes, and 0 for a state.

    Example:
        >>> from snn_trainer.recording import example
        >>> variance = task_variance(example(), "hidden", by="coherence")
        >>> variance.values.shape, variance.tasks
        ((4, 4), ('-0.5', '-0.1', '0.1', '0.5'))
    """
    if not isinstance(recording, Recording):
        raise InputError(f"task_variance takes the Recording of trainer.record, not a {type(recording).__name__}.")
    layer, activity = recording.activity(layer)
    is_spikes = layer in recording.spikes
    if by not in recording.info or recording.info[by].ndim != 1:
        raise InputError(f"by={by!r} must be a column with one task a trial. The info has {list(recording.info)}.")
    if window is not None and not isinstance(window, Window):
        raise InputError(f"window must be a window such as st.after('stimulus'), not {window!r}.")
    if align is not None:
        one_of("align", align, list(recording.events))
    if smooth_ms is None:
        smooth_ms = _SMOOTH_MS if is_spikes else 0.0
    sigma = positive("smooth_ms", smooth_ms, or_zero=True) / recording.dt

    lengths = recording.lengths.astype(int)
    inside = recording.window if window is None else host_mask(window, len(activity), recording.events, lengths, None)
    zeros = inside.argmax(0) if align is None else recording.events[align].astype(int)
    tasks, task_of = np.unique(recording.info[by], return_inverse=True)
    values = np.full((activity.shape[2], len(tasks)), np.nan)
    for task in range(len(tasks)):
        # Welford's running sums, trial by trial: lining up all of a layer's activity at once would take gigabytes.
        count = np.zeros((2 * len(activity) + 1, 1))
        mean = np.zeros((len(count), activity.shape[2]))
        squares = np.zeros(activity.shape[2])
        for trial in np.flatnonzero((task_of == task) & inside.any(0)):
            steps = np.flatnonzero(inside[: lengths[trial], trial])
            course = _smoothed(activity[: lengths[trial], trial].astype(float), sigma)[steps]
            if not np.isfinite(course).all():
                raise InputError(f"{layer} is not finite in trial {trial}, so it has no variance.")
            rows = steps - zeros[trial] + len(activity)
            count[rows] += 1
            deviation = course - mean[rows]
            mean[rows] += deviation / count[rows]
            squares += (deviation * (course - mean[rows])).sum(0)
        if freedom := np.maximum(count - 1, 0).sum():
            values[:, task] = squares / freedom
    if np.isnan(values).all():
        raise InputError(
            f"No two trials of one {by} share a step of the window, so there is no variance across trials."
        )
    return TaskVariance(values * (1000 / recording.dt if is_spikes else 1) ** 2, tuple(map(str, tasks.tolist())))


def _smoothed(course: np.ndarray, sigma: float) -> np.ndarray:
    """Near the trial's ends, the Gaussian is scaled up to the steps that there are."""
    from scipy.ndimage import gaussian_filter1d  # Slow to import, and a loss never needs it.

    if not sigma:
        return course
    # Measured from its first step, a constant course stays exactly constant.
    total, reach = (
        gaussian_filter1d(x, sigma, axis=0, mode="constant") for x in (course - course[0], np.ones((len(course), 1)))
    )
    return course[0] + total / reach

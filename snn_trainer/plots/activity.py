"""What the neurons did: spikes, mean rates or states, and the population's path."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from matplotlib.typing import ColorType

from ..errors import InputError, positive
from ..recording import Recording
from ..simulation import Simulation
from .selection import (
    Condition,
    check,
    conditions,
    index,
    mean_and_error,
    shade_window,
    time_axis,
    trial_times,
)
from .simulations import raster_with_rates
from .style import GREY, PALETTE, SHADE, PathLike, finish, panels


def raster(
    recording: Recording | Simulation,
    *,
    trial: int | None = None,
    neuron: int | None = None,
    layer: str | None = None,
    align: str = "onset",
    by: str | None = None,
    path: PathLike | None = None,
) -> Figure:
    """The spikes of every neuron in one trial, or of one neuron in every trial, sorted by condition.

    Args:
        recording: from ``trainer.record``; or from ``st.simulate``, whose populations are drawn above their rates.
        trial: the trial to show. Default: the first, unless ``neuron`` is given.
        neuron: the neuron to show.
        layer: a key of ``recording.spikes``. Default: the last.
        align: the event at time 0.
        by: the column of ``recording.info`` that gives each trial's condition. Default: its class or target.
        path: where to save the figure.

    Example:
        >>> from snn_trainer.recording import example
        >>> raster(example(), neuron=3, by="coherence").axes[0].get_title()
        'Neuron 3 of hidden'
    """
    if isinstance(recording, Simulation):
        if (neuron, align, by) != (None, "onset", None):
            raise InputError("A simulation has no events or conditions, so its raster takes only trial and layer.")
        return raster_with_rates(recording, 0 if trial is None else trial, layer, path)
    check(recording, align)
    layer, spikes = recording.activity(layer)
    if layer not in recording.spikes:
        raise InputError(f"A raster shows spikes, but {layer} is a state. Draw it with plots.state (--kind state).")
    if trial is not None and neuron is not None:
        raise InputError("A raster shows one trial or one neuron, so give only one of the two.")
    if by is not None and neuron is None:
        raise InputError("by sorts the trials of one neuron. Choose it with neuron=0 (--neuron 0).")
    (ax,) = panels(size=(8, 4))
    if neuron is None:
        trial = index("trial", 0 if trial is None else trial, spikes.shape[1])
        times = trial_times(recording, trial, align)
        steps, rows = np.nonzero(spikes[: len(times), trial])
        shade_window(ax, recording, trial, align)
        _ticks(ax, times[steps], rows, spikes.shape[2], "black")
        ax.set(ylabel="Neuron", title=f"Trial {trial} in {layer}")
        ax.legend([Patch(color=SHADE)], ["scored window"], loc="lower right", bbox_to_anchor=(1, 1), frameon=False)
    else:
        times, aligned = recording.aligned(spikes[:, :, index("neuron", neuron, spikes.shape[2])], align)
        groups = conditions(recording, by)
        first = 0
        for _, members, colour in groups:
            steps, rows = np.nonzero(aligned[:, members] > 0)
            _ticks(ax, times[steps], first + rows, spikes.shape[1], colour)
            first += len(members)
        ax.set(ylabel="Trial, sorted by condition", title=f"Neuron {neuron} of {layer}", xlim=times[[0, -1]])
        _legend(ax, groups[::-1])
    time_axis(ax, align)
    return finish(ax, path)


def rates(
    recording: Recording,
    *,
    neuron: int | None = None,
    layer: str | None = None,
    align: str = "onset",
    by: str | None = None,
    bin_ms: float | None = None,
    path: PathLike | None = None,
) -> Figure:
    """Firing rate around an event for each condition, beside the histogram of the neurons' mean rates.

    For a state's path, it is that state's mean in its own unit.

    Args:
        recording: from ``trainer.record``.
        neuron: the neuron to show. Default: the mean of the layer.
        layer: a key of ``recording.spikes`` or a state's path. Default: the last spiking layer, else the last state.
        align: the event at time 0, which is the edge of a bin.
        by: the column of ``recording.info`` that gives each trial's condition. Default: its class or target.
        bin_ms: a multiple of ``dt``. Default: about 50 bins.
        path: where to save the figure.

    Example:
        >>> from snn_trainer.recording import example
        >>> course, _ = rates(example(), by="coherence", bin_ms=50).axes
        >>> [text.get_text() for text in course.get_legend().get_texts()]
        ['coherence -0.5', 'coherence -0.1', 'coherence 0.1', 'coherence 0.5']
    """
    check(recording, align)
    layer, values = recording.activity(layer)
    is_spikes = layer in recording.spikes
    scale = 1000 / recording.dt if is_spikes else 1.0
    per_step = values.mean(2) if neuron is None else values[:, :, index("neuron", neuron, values.shape[2])]
    times, aligned = recording.aligned(per_step * scale, align)
    width = max(len(times) / 50 // 1, 1) if bin_ms is None else positive("bin_ms", bin_ms) / recording.dt
    if not np.isclose(width, round(width)) or round(width) == 0:
        raise InputError(f"bin_ms must be a multiple of the step of {recording.dt:g} ms, not {bin_ms}.")
    edges, binned = _binned(np.rint(times / recording.dt).astype(int), aligned, round(width))

    course, spread = panels(1, 2, size=(5, 3.8), width_ratios=(2, 1))
    groups = conditions(recording, by)
    for _, members, colour in groups:
        course.stairs(mean_and_error(binned[:, members])[0], edges * recording.dt, baseline=None, color=colour, lw=1.4)
    course.set(
        ylabel="Firing rate (Hz)" if is_spikes else layer,
        title=f"Mean of {layer}" if neuron is None else f"Neuron {neuron} of {layer}",
    )
    time_axis(course, align)
    _legend(course, groups)

    inside = np.arange(len(values))[:, None] < recording.lengths
    means = values.mean((0, 1), dtype=float, where=inside[..., None]) * scale
    if is_spikes:
        course.set_ylim(bottom=0)
        spread.hist(means, bins=20, range=(0, means.max() or 1), color=PALETTE[0])
        spread.set(xlabel="Mean firing rate (Hz)", title=f"{np.sum(means == 0)} of {len(means)} silent")
    else:
        spread.hist(means[np.isfinite(means)], bins=20, color=PALETTE[0])
        spread.set_xlabel(f"Mean of {layer}")
    spread.set_ylabel("Neurons")
    spread.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    return finish(course, path)


def trajectories(
    recording: Recording,
    *,
    layer: str | None = None,
    align: str = "onset",
    by: str | None = None,
    smooth_ms: float | None = None,
    path: PathLike | None = None,
) -> Figure:
    """Each condition's mean path through the first two principal components of the mean firing rates, or of a state.

    Args:
        recording: from ``trainer.record``.
        layer: a key of ``recording.spikes`` or a state's path. Default: the last spiking layer, else the last state.
        align: the event on which trials are aligned before they are averaged. A dot marks it.
        by: the column of ``recording.info`` that gives each trial's condition. Default: its class or target.
        smooth_ms: the standard deviation of the Gaussian that smooths the rates. Default: a fortieth of the longest
            trial for spikes, and no smoothing for a state.
        path: where to save the figure.

    Example:
        >>> from snn_trainer.recording import example
        >>> trajectories(example(), smooth_ms=20).axes[0].get_title()
        'Population activity in hidden'
    """
    check(recording, align)
    layer, values = recording.activity(layer)
    is_spikes = layer in recording.spikes
    if values.shape[2] < 2 or not values.any():
        needed = "spikes" if is_spikes else "activity"
        raise InputError(f"Trajectories need at least two neurons and some {needed}, which {layer} lacks.")
    sigma = recording.lengths.max() / 40 if is_spikes else 0.0
    if smooth_ms is not None:
        sigma = positive("smooth_ms", smooth_ms) / recording.dt
    scale, unit = (1000 / recording.dt, " (Hz)") if is_spikes else (1.0, "")
    groups = conditions(recording, by)
    means = [_mean_course(recording, values, members, align, sigma) for _, members, _ in groups]
    everything = np.concatenate([course for _, course in means])
    if not np.isfinite(everything).all():
        raise InputError(f"{layer} is not finite everywhere, so it has no principal components.")
    centre = everything.mean(0)
    variances, directions = np.linalg.eigh((everything - centre).T @ (everything - centre))
    shares = variances[:-3:-1].clip(0) / (variances.sum() or 1)
    plane = directions[:, :-3:-1]
    plane = plane * np.sign(plane[np.abs(plane).argmax(0), [0, 1]])

    (ax,) = panels(size=(7, 4.6))
    for (steps, course), (_, _, colour) in zip(means, groups, strict=True):
        points = scale * (course - centre) @ plane
        ax.plot(*points.T, color=colour)
        for where, marker in ((0, "s"), (steps == 0, "o"), (-1, "X")):
            ax.plot(*points[where].T, marker, color=colour, markeredgecolor="white", markersize=8)
    ax.set_xlabel(f"Component 1{unit}, {100 * shares[0]:.0f} % of the variance")
    ax.set_ylabel(f"Component 2{unit}, {100 * shares[1]:.0f} % of the variance")
    ax.set_title(f"Population activity in {layer}")
    marks = {"start": "s", align: "o", "end": "X"}
    _legend(ax, groups, *(Line2D([], [], color=GREY, marker=m, linestyle="", label=name) for name, m in marks.items()))
    return finish(ax, path)


def _ticks(ax: Axes, times: np.ndarray, rows: np.ndarray, count: int, colour: ColorType) -> None:
    ax.plot(times, rows, "|", color=colour, markersize=np.clip(200 / count, 2.2, 12), markeredgewidth=1.1)
    ax.set_ylim(-1, count)
    ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def _legend(ax: Axes, groups: list[Condition], *more: Line2D) -> None:
    lines = [Line2D([], [], color=colour, label=name) for name, _, colour in groups] if 1 < len(groups) <= 20 else []
    lines += more
    if lines:
        # Given apart, since matplotlib would hide a line whose own label starts with an underscore.
        names = [str(line.get_label()) for line in lines]
        ax.legend(lines, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")


def _binned(steps: np.ndarray, aligned: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The bins' edges in steps, and each trial's mean in each bin over the steps that it has."""
    edges = width * np.arange(steps[0] // width, steps[-1] // width + 2)
    padded = np.pad(aligned, ((steps[0] - edges[0], edges[-1] - steps[-1] - 1), (0, 0)), constant_values=np.nan)
    return edges, np.ma.masked_invalid(padded).reshape(-1, width, aligned.shape[1]).mean(1).filled(np.nan)


def _mean_course(
    recording: Recording, values: np.ndarray, members: np.ndarray, align: str, sigma: float
) -> tuple[np.ndarray, np.ndarray]:
    """Steps since the event that at least half of the trials have, and each neuron's smoothed mean there."""
    from scipy.ndimage import gaussian_filter1d  # Slow to import, and no other plot needs it.

    # Summed trial by trial: aligning all of a layer's spikes at once would take gigabytes.
    at = recording.events[align][members].astype(int)
    lengths = recording.lengths[members].astype(int)
    steps = np.arange(-at.max(), (lengths - at).max())
    total = np.zeros((len(steps), values.shape[2]))
    count = np.zeros((len(steps), 1))
    for trial, first, length in zip(members, at.max() - at, lengths, strict=True):
        total[first : first + length] += values[:length, trial]
        count[first : first + length] += 1
    kept = 2 * count[:, 0] >= count.max()
    if sigma:
        total, count = (gaussian_filter1d(sums, sigma, axis=0, mode="constant") for sums in (total, count))
    return steps[kept], total[kept] / count[kept]

"""Any state of a network over one trial."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator

from ..errors import InputError
from ..recording import Recording
from .selection import check, index, shade_window, spans, time_axis, trial_times
from .style import GREY, PALETTE, SHADE, PathLike, finish, panels


def state(
    recording: Recording,
    layer: str | None = None,
    *,
    trial: int = 0,
    neurons: Sequence[int] | None = None,
    align: str = "onset",
    path: PathLike | None = None,
) -> Figure:
    """A state over the time of one trial: a line for each of up to seven neurons, and an image for more.

    Args:
        recording: from ``trainer.record(trials, states=...)``.
        layer: the state's path, such as "motor.w". Default: the last of ``recording.states``, or else the last voltage.
        trial: the trial to show.
        neurons: the indices of those to show, in this order. Default: all.
        align: the event at time 0.
        path: where to save the figure.

    Example:
        >>> from snn_trainer.recording import example
        >>> state(example(), "hidden.w", trial=3, neurons=[0, 2]).axes[0].get_title()
        'hidden.w in trial 3'
    """
    check(recording, align)
    if layer is None:
        paths = [f"{name}.v" for name in recording.voltages] + list(recording.states)
        if not paths:
            raise InputError("This recording holds no state. Use trainer.record(trials, states=True).")
        layer = paths[-1]
    layer, values = recording.activity(layer)
    trial = index("trial", trial, values.shape[1])
    if neurons is not None and (np.ndim(neurons) != 1 or len(neurons) == 0):
        raise InputError(f"neurons must be a list of at least one neuron's index, not {neurons!r}.")
    width = values.shape[2]
    chosen = [index("neuron", neuron, width) for neuron in (range(width) if neurons is None else neurons)]
    times = trial_times(recording, trial, align)
    shown = values[: len(times), trial][:, chosen].astype(float)

    (ax,) = panels(size=(8, 4))
    if len(chosen) <= len(PALETTE):
        shade_window(ax, recording, trial, align)
        lines = [ax.plot(times, course, color=c, linewidth=1.2)[0] for course, c in zip(shown.T, PALETTE, strict=False)]
        names = [*(f"neuron {neuron}" for neuron in chosen), "scored window"]
        keys = [*lines, Patch(color=SHADE)]
        ax.legend(keys, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
        ax.set_ylabel(layer)
    else:
        extent = (times[0], times[-1] + recording.dt, -0.5, len(chosen) - 0.5)
        image = ax.imshow(shown.T, aspect="auto", origin="lower", extent=extent, interpolation="nearest")
        ax.figure.colorbar(image, label=layer)
        for span in times[0] + recording.dt * spans(recording.window[: len(times), trial]):
            ax.plot(
                span,
                [1.015] * 2,
                color=GREY,
                lw=4,
                transform=ax.get_xaxis_transform(),
                clip_on=False,
                solid_capstyle="butt",
            )
        key = Line2D([], [], color=GREY, linewidth=4)
        ax.legend(
            [key], ["scored window"], loc="lower right", bbox_to_anchor=(1, 1.01), frameon=False, fontsize="small"
        )
        ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
        ax.yaxis.set_major_formatter(FuncFormatter(lambda y, _: str(chosen[int(y)]) if 0 <= y < len(chosen) else ""))
        ax.set(ylabel="Neuron", xlim=extent[:2])
    ax.set_title(f"{layer} in trial {trial}", pad=12)
    time_axis(ax, align)
    return finish(ax, path)

"""A look at the data before training."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure

from ..errors import whole_number
from ..trials import Trials
from ..trials.core import contents_of
from .selection import spans
from .style import GREY, PALETTE, PathLike, finish, panels

if TYPE_CHECKING:
    from ..windows import Window


def inputs(trials: Trials, path: PathLike | None = None, *, window: "Window | None" = None, count: int = 8) -> Figure:
    """A raster of ``count`` trials spread over the set, each with its window (by default ``after()``) shaded.

    Inputs that are not spike counts are drawn as an image.

    Example:
        >>> trials = Trials(np.random.default_rng(0).poisson(0.2, (40, 10, 5)), onsets=np.arange(10, 20), dt=5.0)
        >>> len(inputs(trials, count=2).axes)
        2
    """
    from ..windows import after, host_mask  # Imports JAX, which the other plots do without.

    window = after() if window is None else window
    chosen = np.linspace(0, len(trials) - 1, min(whole_number("count", count), len(trials))).round().astype(int)
    shown = trials[chosen]
    width = trials.dt or 1.0
    scored = host_mask(window, shown.steps, shown.events, shown.lengths, shown.mask)
    axes = panels(len(shown), size=(8, max(1.0, 3 / len(shown))), sharex=True, sharey=True)
    contents, rows = contents_of(shown)
    store = contents.store
    top = trials.channels - 0.5
    for number, (ax, trial, row) in enumerate(zip(axes, shown, rows, strict=True)):
        end = trial.lengths[0] * width
        if store.spikes:
            step, channel = np.divmod(np.unique(store.positions(row)), trial.channels)
            size = float(np.clip(50 / trial.channels, 1, 8))
            ax.plot((step + 0.5) * width, channel, "|", color="black", markersize=size, mew=0.7, rasterized=True)
        else:
            ax.imshow(store.frames(row).T, "Greys", aspect="auto", origin="lower", extent=(0, end, -0.5, top))
        for start, stop in width * spans(scored[:, number]):
            ax.axvspan(start, stop, color=PALETTE[4], alpha=0.3, linewidth=0)
        ax.axvline(end, color=GREY, linewidth=0.8)
        ax.set(xlim=(0, shown.lengths.max() * width * 1.005), ylim=(-0.5, top))
        ax.yaxis.get_major_locator().set_params(integer=True, nbins=3, min_n_ticks=1)  # type: ignore[call-arg]
        ax.text(1.01, 0.5, f"trial {chosen[number]}{_label(trial)}", transform=ax.transAxes, va="center", size="small")
    axes[0].set_title(f"Shaded: the window {window}", size="medium", loc="left")
    axes[-1].set_xlabel("step" if trials.dt is None else "time from the trial's start (ms)")
    axes[0].figure.supylabel("channel", size="medium")
    return finish(axes[0], path)


def _label(trial: Trials) -> str:
    targets = trial.targets
    names = trial.classes or ()
    if targets is None or trial.per_step or targets.size > 1:
        return ""
    value = targets.item()
    if targets.dtype.kind == "f":
        return f"\ntarget {value:.3g}"
    return f"\n{names[value]}" if 0 <= value < len(names) else f"\nclass {value}"

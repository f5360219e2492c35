"""A set of trials in a few lines of text."""

import numpy as np

from ..masks import flags, labelled_steps, within
from .core import Trials, contents_of

_SAMPLE = 2000  # Trials whose inputs are read, so that a large file answers at once.
_CLASSES_SHOWN = 40
_VALUES_SHOWN = 6


def summary(trials: Trials) -> str:
    image = "" if trials.image_shape is None else ", images of " + " × ".join(map(str, trials.image_shape))
    rows = [
        ("trials", f"{len(trials):,}, continuous" if trials.continuous else f"{len(trials):,}"),
        ("channels", f"{trials.channels:,}{image}"),
        *[("held", "each trial's input is still, the same at every step")] * trials.still,
        ("dt", "not given" if trials.dt is None else f"{trials.dt:g} ms"),
        *_inputs(trials),
        ("lengths", f"{_spread(trials.lengths)} steps"),
        *(("onsets" if name == "onset" else name, f"step {_spread(at)}") for name, at in trials.events.items()),
        *_targets(trials),
        *(("info", f"{name}: {_column(values)}") for name, values in trials.info.items()),
        *(("channel", f"{name}: {_column(values)}") for name, values in trials.channel_info.items()),
        *(("target", f"{name}: {_column(values)}") for name, values in trials.target_info.items()),
    ]
    return "\n".join(f"{name:<9} {text}" for name, text in rows)


def _spread(values: np.ndarray, form: str = ".7g") -> str:
    low = values.min()
    high = values.max()
    return f"{low:{form}}" if low == high else f"{low:{form}} to {high:{form}} (median {np.median(values):{form}})"


def _column(values: np.ndarray) -> str:
    found = np.unique(values)
    if len(found) > _VALUES_SHOWN and values.dtype.kind != "U":
        return _spread(values[np.isfinite(values)])
    names = [f"{value:.7g}" if isinstance(value, float) else str(value) or '""' for value in found.tolist()]
    more = f" and {len(found) - _VALUES_SHOWN:,} more" if len(found) > _VALUES_SHOWN else ""
    return ", ".join(names[:_VALUES_SHOWN]) + more


def _inputs(trials: Trials) -> list[tuple[str, str]]:
    data, rows = contents_of(trials)
    store = data.store
    sampled = ""
    if len(rows) > _SAMPLE:
        rows = rows[np.linspace(0, len(rows) - 1, _SAMPLE).astype(int)]
        sampled = f" in a sample of {_SAMPLE:,} trials"
    steps = int(store.lengths[rows].sum())
    if not store.spikes:
        frames = (store.frames(row).astype(np.float64) for row in rows)
        low, high, total, squares = np.array([(x.min(), x.max(), x.sum(), (x**2).sum()) for x in frames]).T
        mean = total.sum() / (steps * store.channels)
        power = squares.sum() / (steps * store.channels)
        spread = f"mean {mean:.3g}, standard deviation {max(power - mean**2, 0) ** 0.5:.3g}"
        return [("inputs", f"values from {low.min():.3g} to {high.max():.3g}, {spread}{sampled}")]
    counts = np.zeros(store.channels, np.int64)
    silent = 0
    for row in rows:
        positions = store.positions(row)
        counts += np.bincount(positions % store.channels, minlength=store.channels)
        silent += len(positions) == 0
    rates, unit = (counts / steps, "spikes a step") if trials.dt is None else (counts / steps / trials.dt * 1000, "Hz")
    return [
        ("spikes", f"{counts.sum():,}{sampled}; {(counts == 0).sum()} silent channels, {silent} silent trials"),
        ("rates", f"{_spread(rates, '.3g')} {unit} over channels, mean {rates.mean():.3g}"),
    ]


def _targets(trials: Trials) -> list[tuple[str, str]]:
    targets = trials.targets
    mask = trials.mask
    rows = []
    inside = np.arange(trials.steps)[:, None] < trials.lengths if trials.per_step or mask is not None else None
    if mask is not None and inside is not None:
        weights = mask[inside]
        text = f"{100 * labelled_steps(mask)[inside].mean():.1f} % of steps have a label"
        if mask.ndim == 3:
            text += f"; by output, {100 * flags(weights).mean():.1f} % of entries"
        if mask.dtype != bool and weights.any():
            text += f"; weights {_spread(weights[weights > 0], '.3g')}"
        rows.append(("mask", text))
        counted = within(flags(mask), inside)
        inside = labelled_steps(counted)
    if targets is None:
        return [*rows, ("targets", "none")]
    each = "step" if trials.per_step else "trial"
    targets = targets[inside] if trials.per_step else targets
    width = int(np.prod(targets.shape[1:]))
    if targets.dtype.kind == "f" or width > 1 or targets.size == 0:
        if mask is not None and mask.ndim == 3:
            targets = targets[counted[inside] if trials.per_step else counted.any(0)]
        finite = targets[np.isfinite(targets)]
        text = f"{width} {'values' if width > 1 else 'value'} a {each}"
        if finite.size:
            text += f", {_spread(finite, '.3g')}"
        if missing := np.isnan(targets).sum():
            text += f"; {missing:,} NaN, which are not scored"
        if infinite := np.isinf(targets).sum():
            text += f"; {infinite:,} not finite"
        return [*rows, ("targets", text)]
    names = dict(enumerate(trials.classes or ()))
    sizes = dict.fromkeys(names, 0) | dict(
        zip(*(x.tolist() for x in np.unique(targets, return_counts=True)), strict=True)
    )
    rows.append(("targets", f"{len(sizes)} classes, one a {each}"))
    for label, size in sorted(sizes.items())[:_CLASSES_SHOWN]:
        name = f"{label} {names.get(label, '')}".strip()
        rows.append(("", f"{name}: {size:,} ({100 * size / targets.size:.1f} %)"))
    if len(sizes) > _CLASSES_SHOWN:
        rows.append(("", f"and {len(sizes) - _CLASSES_SHOWN} more"))
    return rows

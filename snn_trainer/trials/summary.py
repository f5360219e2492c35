"""A set of trials in a few lines of text."""

import numpy as np

from .core import Trials

_SAMPLE = 2000  # Trials whose inputs are read, so that a large file answers at once.
_CLASSES_SHOWN = 40


def summary(trials: Trials) -> str:
    rows = [
        ("trials", f"{len(trials):,}"),
        ("channels", f"{trials.channels:,}"),
        ("dt", "not given" if trials.dt is None else f"{trials.dt:g} ms"),
        *_inputs(trials),
        ("lengths", f"{_spread(trials.lengths)} steps"),
        *(("onsets" if name == "onset" else name, f"step {_spread(at)}") for name, at in trials.events.items()),
        *_targets(trials),
    ]
    return "\n".join(f"{name:<9} {text}" for name, text in rows)


def _spread(values: np.ndarray, form: str = ".7g") -> str:
    low, high = values.min(), values.max()
    return f"{low:{form}}" if low == high else f"{low:{form}} to {high:{form}} (median {np.median(values):{form}})"


def _inputs(trials: Trials) -> list[tuple[str, str]]:
    store, rows = trials._data.store, trials._rows
    sampled = ""
    if len(rows) > _SAMPLE:
        rows = rows[np.linspace(0, len(rows) - 1, _SAMPLE).astype(int)]
        sampled = f" in a sample of {_SAMPLE:,} trials"
    steps = int(store.lengths[rows].sum())
    if not store.spikes:
        frames = (store.frames(row).astype(np.float64) for row in rows)
        low, high, total, squares = np.array([(x.min(), x.max(), x.sum(), (x**2).sum()) for x in frames]).T
        mean, power = total.sum() / (steps * store.channels), squares.sum() / (steps * store.channels)
        spread = f"mean {mean:.3g}, standard deviation {max(power - mean**2, 0) ** 0.5:.3g}"
        return [("inputs", f"values from {low.min():.3g} to {high.max():.3g}, {spread}{sampled}")]
    counts, silent = np.zeros(store.channels, np.int64), 0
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
    targets, mask, rows = trials.targets, trials.mask, []
    inside = np.arange(trials.steps)[:, None] < trials.lengths if trials.per_step or mask is not None else None
    if mask is not None and inside is not None:
        rows.append(("mask", f"{100 * mask[inside].mean():.1f} % of steps have a label"))
        inside &= mask
    if targets is None:
        return [*rows, ("targets", "none")]
    each = "step" if trials.per_step else "trial"
    targets = targets[inside] if trials.per_step else targets
    width = int(np.prod(targets.shape[1:]))
    if targets.dtype.kind == "f" or width > 1 or targets.size == 0:
        finite = targets[np.isfinite(targets)]
        text = f"{width} value{'s' * (width > 1)} a {each}" + (f", {_spread(finite, '.3g')}" if finite.size else "")
        return [
            *rows,
            ("targets", text + f"; {targets.size - finite.size:,} not finite" * (finite.size < targets.size)),
        ]
    names = dict(enumerate(trials.classes or ()))
    sizes = dict.fromkeys(names, 0) | dict(
        zip(*(x.tolist() for x in np.unique(targets, return_counts=True)), strict=True)
    )
    rows.append(("targets", f"{len(sizes)} classes, one a {each}"))
    for label, size in sorted(sizes.items())[:_CLASSES_SHOWN]:
        name = f"{label} {names.get(label, '')}".strip()
        rows.append(("", f"{name}: {size:,} ({100 * size / targets.size:.1f} %)"))
    return rows + [("", f"and {len(sizes) - _CLASSES_SHOWN} more")] * (len(sizes) > _CLASSES_SHOWN)

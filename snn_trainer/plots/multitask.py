"""Which neurons serve which tasks."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from ..errors import InputError, one_of
from .style import SHADE, PathLike, finish, panels

if TYPE_CHECKING:
    from ..analysis import Clusters, TaskVariance

Scores = Mapping[Any, Mapping[str, float] | float]  # By task, as ``trainer.evaluate(trials, by="task")`` gives them.
_MOST_NUMBERED = 300  # Cells of a table.


def task_variance(
    variance: "TaskVariance", clusters: "Clusters | None" = None, *, path: PathLike | None = None
) -> Figure:
    """Each neuron's normalised variance in each task, with the neurons sorted by cluster.

    Args:
        variance: from ``st.analysis.task_variance``. A task without a variance is grey.
        clusters: from ``st.analysis.cluster_neurons``. Neurons in no cluster are left out. By default all the neurons
            are drawn, sorted by the task in which they vary most.
        path: where to save the figure.

    Example:
        >>> from snn_trainer.analysis import TaskVariance, cluster_neurons
        >>> variance = TaskVariance(np.array([[9, 1], [0, 2], [4, 0], [0, 0], [1, 7]]), ("go", "anti"))
        >>> task_variance(variance, cluster_neurons(variance)).axes[0].get_xlabel()
        'Cluster (4 of 5 neurons)'
    """
    if not hasattr(variance, "normalised"):
        raise InputError(f"This plot takes the result of st.analysis.task_variance, not a {type(variance).__name__}.")
    shares = variance.normalised
    if clusters is not None and np.shape(getattr(clusters, "labels", ())) != (len(shares),):
        raise InputError(f"clusters must be the result of st.analysis.cluster_neurons for these {len(shares)} neurons.")
    order = np.nan_to_num(shares).argmax(1).argsort(kind="stable")
    if clusters is not None:
        order = np.concatenate(clusters.members)
    (ax,) = panels(size=(8, 1.6 + 0.28 * len(variance.tasks)))
    scale = colormaps["viridis"].with_extremes(bad=SHADE)
    image = ax.imshow(shares[order].T, scale, vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    ax.figure.colorbar(image, label="Normalised task variance")
    ax.set_yticks(range(len(variance.tasks)), variance.tasks)
    if clusters is None:
        ax.set(xticks=[], xlabel=f"{len(order)} neurons, by the task in which they vary most")
    else:
        edges = np.cumsum([0, *map(len, clusters.members)]) - 0.5
        for edge in edges[1:-1]:
            ax.axvline(edge, color="white", linewidth=1.5)
        ax.set_xticks((edges[:-1] + edges[1:]) / 2, map(str, range(len(edges) - 1)))
        ax.set_xlabel(f"Cluster ({len(order)} of {len(shares)} neurons)")
    return finish(ax, path)


def lesions(
    intact: Scores,
    lesioned: Sequence[Scores] | Mapping[Any, Scores],
    *,
    metric: str = "loss",
    path: PathLike | None = None,
) -> Figure:
    """A table of how much each lesion changes each task's loss. Red is worse, blue is better, and NaN is grey.

    Args:
        intact: ``trainer.evaluate(trials, by="task")``, or one number a task.
        lesioned: the same under each lesion: a list with one for each cluster, or a dict by the lesions' names.
        metric: the score to compare. Lower is better, unless its name ends in "accuracy" or "r2".
        path: where to save the figure.

    Example:
        >>> intact = {"go": {"loss": 0.1}, "anti": {"loss": 0.2}}
        >>> lesions(intact, [{"go": {"loss": 0.6}, "anti": {"loss": 0.2}}]).axes[0].images[0].get_array().tolist()
        [[0.5], [0.0]]
    """
    if not isinstance(lesioned, Mapping | Sequence) or not lesioned:
        raise InputError("lesioned must be a list or a dict with the scores by task under at least one lesion.")
    named = lesioned if isinstance(lesioned, Mapping) else dict(enumerate(lesioned))
    before = _by_task("intact", intact, intact, metric)
    changes = np.transpose([_by_task(f"lesioned[{name!r}]", x, intact, metric) - before for name, x in named.items()])
    reach = np.abs(changes[np.isfinite(changes)]).max(initial=0) or 1

    (ax,) = panels(size=(3.4 + 0.55 * len(named), 1.6 + 0.32 * len(intact)))
    scale = colormaps["RdBu" if metric.endswith(("accuracy", "r2")) else "RdBu_r"].with_extremes(bad=SHADE)
    image = ax.imshow(changes, scale, vmin=-reach, vmax=reach, aspect="auto")
    ax.figure.colorbar(image, label=f"Change in {metric}")
    names = [str(name) for name in named]
    ax.set_xticks(range(len(names)), names, rotation=90 if max(map(len, names)) > 6 else 0)
    ax.set_yticks(range(len(intact)), map(str, intact))
    ax.set_xlabel("Lesion" if isinstance(lesioned, Mapping) else "Lesioned cluster")
    if changes.size <= _MOST_NUMBERED:
        digits = int(np.clip(2 - np.floor(np.log10(reach)), 0, 4))
        for y, x in np.argwhere(~np.isnan(changes)):
            ink = "white" if 0.6 * reach < abs(changes[y, x]) <= reach else "black"
            ax.text(x, y, f"{changes[y, x]:z.{digits}f}", ha="center", va="center", color=ink, fontsize="x-small")
    return finish(ax, path)


def _by_task(name: str, scores: Scores, intact: Scores, metric: str) -> np.ndarray:
    """The metric in each of the intact network's tasks."""
    if not isinstance(scores, Mapping) or not scores:
        raise InputError(f'{name} must hold scores by task, as trainer.evaluate(trials, by="task") gives them.')
    if set(scores) != set(intact):
        raise InputError(f"{name} has the tasks {list(scores)}, but intact has {list(intact)}.")
    values: list[object] = []
    for task in intact:
        value = scores[task]
        if isinstance(value, Mapping):
            one_of("metric", metric, list(value))
            value = value[metric]
        if not isinstance(value, Real):
            raise InputError(f"{name}[{task!r}] must be a number or a dict of scores, not {value!r}.")
        values.append(value)
    return np.array(values, float)

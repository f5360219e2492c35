"""Groups of neurons that serve the same tasks."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ..errors import InputError, positive, whole_number
from .variance import TaskVariance

_MOST_CLUSTERS = 20
_RESTARTS = 10


@dataclass(frozen=True, eq=False)
class Clusters:
    """The result of ``cluster_neurons``.

    Attributes:
        labels: (H,) each neuron's cluster from 0, or -1 for one that hardly varies in any task.
        silhouettes: the mean silhouette, from -1 to 1, of each number of clusters that was tried.

    Example:
        >>> [neurons.tolist() for neurons in Clusters(np.array([1, -1, 0, 1]), {2: 0.6}).members]
        [[2], [0, 3]]
    """

    labels: np.ndarray
    silhouettes: dict[int, float]

    @property
    def members(self) -> list[np.ndarray]:
        """Each cluster's neurons, as ``trainer.lesion`` takes them."""
        return [np.flatnonzero(self.labels == cluster) for cluster in range(self.labels.max() + 1)]


def cluster_neurons(
    variance: TaskVariance, *, counts: int | Iterable[int] | None = None, threshold: float = 1e-3, seed: int = 0
) -> Clusters:
    """Cluster neurons by k-means on their normalised task variance, with the k whose mean silhouette is highest.

    Clusters are numbered in the order of the task in which they vary most. Tasks without a variance are left out.

    Args:
        variance: from ``task_variance``.
        counts: the numbers of clusters to try, or the one to use. Default: 2 to 20, as far as the neurons allow.
        threshold: a neuron joins no cluster unless its largest variance is above this share of the largest of all.
        seed: fixes the ten starts of each k-means.

    Example:
        >>> values = np.array([[9.0, 1.0], [0.1, 2.0], [4.0, 0.0], [0.0, 0.0], [0.5, 7.0]])
        >>> cluster_neurons(TaskVariance(values, ("go", "anti"))).labels.tolist()
        [0, 1, 0, -1, 1]
    """
    from scipy.spatial.distance import cdist  # Slow to import, and a loss never needs it.

    if not isinstance(variance, TaskVariance):
        raise InputError(f"cluster_neurons takes the result of task_variance, not a {type(variance).__name__}.")
    whole_number("seed", seed, least=0)
    if positive("threshold", threshold, or_zero=True) >= 1:
        raise InputError(f"threshold is a share of the largest variance, so it must be below 1, not {threshold}.")
    measured = ~np.isnan(variance.values).any(0)
    if measured.sum() < 2:
        raise InputError(f"Clustering compares tasks, so it needs the variance in at least 2, not {measured.sum()}.")
    largest = variance.values[:, measured].max(1)
    active = largest > threshold * largest.max()
    points = variance.normalised[active][:, measured]
    most = min(len(np.unique(points.round(9), axis=0)), len(points) - 1)
    if counts is None:
        counts = range(2, max(min(most, _MOST_CLUSTERS), 2) + 1)
    tried = sorted({whole_number("counts", k, least=2) for k in (counts if isinstance(counts, Iterable) else [counts])})
    if not tried:
        raise InputError("counts is empty. Give the numbers of clusters to try, such as range(2, 10).")
    if tried[-1] > most:
        raise InputError(
            f"{len(points)} of {len(active)} neurons vary enough to be clustered, and too few of them differ to make "
            f"{tried[-1]} clusters."
        )

    distances = cdist(points, points)
    found = {k: _k_means(points, k, np.random.default_rng([seed, k])) for k in tried}
    silhouettes = {k: _silhouette(distances, labels) for k, labels in found.items()}
    best = max(silhouettes, key=silhouettes.__getitem__)
    centres = np.array([points[found[best] == cluster].mean(0) for cluster in range(best)])
    order = np.lexsort((centres.sum(1), centres.argmax(1)))
    labels = np.full(len(active), -1)
    labels[active] = order.argsort()[found[best]]
    return Clusters(labels, silhouettes)


def _k_means(points: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """The labels of the tightest of several runs."""
    from scipy.cluster.vq import ClusterError, kmeans2

    runs = []
    for _ in range(_RESTARTS):
        with suppress(ClusterError):  # A run that loses a cluster is no answer for this k.
            centres, labels = kmeans2(points, k, iter=50, minit="++", missing="raise", seed=rng)
            runs.append((((points - centres[labels]) ** 2).sum(), labels))
    if not runs:
        raise InputError(f"These neurons do not fall into {k} clusters. Try fewer, with counts=.")
    return min(runs, key=lambda run: run[0])[1]


def _silhouette(distances: np.ndarray, labels: np.ndarray) -> float:
    """The mean of ``(b - a) / max(a, b)``, for a point's mean distances a in its cluster and b to the nearest other."""
    is_member = labels[:, None] == np.arange(labels.max() + 1)
    sizes = is_member.sum(0)
    totals = distances @ is_member
    own = totals[is_member] / np.maximum(sizes[labels] - 1, 1)
    nearest = np.where(is_member, np.inf, totals / sizes).min(1)
    return float(np.where(sizes[labels] > 1, (nearest - own) / np.maximum(own, nearest), 0).mean())

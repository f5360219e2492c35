"""Measures of population activity: its leading direction, which can sit inside a loss, and the tasks of each neuron."""

from .clusters import Clusters, cluster_neurons
from .directions import leading_direction
from .variance import TaskVariance, task_variance

__all__ = ["Clusters", "TaskVariance", "cluster_neurons", "leading_direction", "task_variance"]

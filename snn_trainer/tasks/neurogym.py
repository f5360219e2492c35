"""NeuroGym's supervised tasks as trials."""

import sys
import warnings
from importlib import import_module
from importlib.util import find_spec
from numbers import Real
from types import ModuleType
from typing import Any

import numpy as np

from ..errors import InputError, require, whole_number
from ..trials import Trials
from ..trials.contents import from_arrays
from ..trials.core import from_contents


def from_neurogym(task: Any, n: int, *, onset: str | None = None, seed: int = 0, **settings: Any) -> Trials:
    """Draw trials from a NeuroGym task. Needs the extra ``neurogym``.

    Inputs are the task's observations, and targets its correct action at each step: classes for a discrete action
    space, where class 0 is usually "keep fixating", and values for a continuous one. The start of each period that
    every trial has becomes an event of the same name.

    Args:
        task: a name such as ``"PerceptualDecisionMaking-v0"``, or an environment, which is seeded anew.
        n: the number of trials.
        onset: the period whose start is the onset. Default: ``decision``, or else the period that starts last.
        seed: fixes every draw.
        settings: for ``neurogym.make``, such as ``dt=20`` or ``timing={"delay": ("uniform", (100, 900))}``.

    Returns:
        Trials of (T, N, F) observations and (T, N) classes or (T, N, K) values. ``info`` has each number or word that
        the task tells of a trial, such as its coherence; NaN or "" in a trial that lacks it.

    Example:
        >>> trials = from_neurogym("PerceptualDecisionMaking-v0", 4, dt=100)
        >>> trials.targets.shape, sorted(trials.info)
        ((22, 4), ['coh', 'ground_truth'])
    """
    whole_number("n, the number of trials,", n)
    env = _environment(task, settings)
    _seed(env, whole_number("seed", seed, least=0))
    inputs, targets, periods, facts = zip(*(_draw(env, task) for _ in range(n)), strict=True)
    events = {
        name: np.array([starts[name] for starts in periods])
        for name in periods[0]
        if all(name in starts for starts in periods)
    }
    if not events:
        raise InputError(f"The trials of {task} have no period in common, so none can be the onset.")
    if onset is None:
        onset = "decision" if "decision" in events else max(reversed(events), key=lambda name: events[name].mean())
    if onset not in events:
        raise InputError(f"onset must be a period that every trial of {task} has ({', '.join(events)}), not {onset!r}.")
    discrete = hasattr(env.action_space, "n")
    padded = np.zeros((max(map(len, targets)), n, *targets[0].shape[1:]), np.int32 if discrete else np.float32)
    for i, target in enumerate(targets):
        padded[: len(target), i] = target
    names = dict.fromkeys(name for trial in facts for name in trial)
    info = {name: np.array([trial.get(name) for trial in facts], object) for name in names}
    contents = from_arrays(
        list(inputs), targets=padded, per_step=True, onsets=events[onset], events=events, dt=float(env.unwrapped.dt),
        info=info,
    )  # fmt: skip
    return from_contents(contents)


def _import_neurogym() -> ModuleType:
    """NeuroGym 2.3 imports PyTorch without depending on it, for a probe of PyTorch models that no task uses."""
    if "neurogym" in sys.modules or find_spec("torch") is not None:
        return require("neurogym", "neurogym")
    stand_in = ModuleType("neurogym.wrappers.components.probes.activation")
    vars(stand_in)["ActivationProbe"] = lambda *_, **__: import_module("torch")  # Fails when used, not when imported.
    sys.modules[stand_in.__name__] = stand_in
    try:
        return require("neurogym", "neurogym")
    finally:
        del sys.modules[stand_in.__name__]


def _environment(task: Any, settings: dict[str, Any]) -> Any:
    neurogym = _import_neurogym()
    if isinstance(task, str):
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*render_modes")
                task = neurogym.make(task, **settings)
        except require("gymnasium", "neurogym").error.Error as error:
            raise InputError(f"{error} NeuroGym's documentation lists its tasks.") from None
        except TypeError as error:
            raise InputError(f"{task} does not take the settings {settings}: {error}") from None
    elif settings:
        raise InputError(
            f"Settings ({', '.join(settings)}) apply to a task's name, not to an environment already made."
        )
    if not isinstance(getattr(task, "unwrapped", None), neurogym.core.TrialEnv):
        raise InputError(f"task must be the name of a NeuroGym task or a neurogym TrialEnv, not {task!r}.")
    # Gymnasium's own wrappers only forward these calls, and warn that they do.
    while not hasattr(type(task), "new_trial"):
        if not type(task).__module__.startswith("gymnasium.") or hasattr(task.__class__, "observation"):
            raise InputError(
                f"The wrapper {type(task).__name__} acts step by step, so whole trials would ignore it. Leave it out."
            )
        task = task.env
    return task


def _seed(env: Any, seed: int) -> None:
    env.unwrapped.seed(seed)
    if hasattr(type(env), "seed"):  # A schedule of tasks seeds each of them and itself.
        env.seed(seed)


def _draw(env: Any, task: Any) -> tuple[np.ndarray, np.ndarray, dict[str, int], dict[str, object]]:
    """A trial's observations and correct actions, the first step of each period, and its conditions."""
    # NeuroGym never forgets a period, so one that this trial lacks would keep an earlier trial's start.
    for member in getattr(env, "__dict__", {}).get("envs", [env]):
        member.unwrapped.start_ind.clear()
    told = env.new_trial() or {}
    trial = env.unwrapped
    if not (hasattr(trial, "ob") and hasattr(trial, "gt")):
        raise InputError(
            f"{task} gives rewards but no correct action at each step, so there is nothing to fit. "
            "Choose a task that NeuroGym tags as supervised."
        )
    facts: dict[str, object] = {str(name): x for name, x in told.items() if isinstance(x, Real | str | np.bool_)}
    observations = np.array(trial.ob, np.float32).reshape(len(trial.ob), -1)
    return observations, np.array(trial.gt), dict(trial.start_ind), facts

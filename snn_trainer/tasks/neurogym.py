"""NeuroGym's supervised tasks as trials."""

import copy
import inspect
import random
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from numbers import Real
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..errors import InputError, require, whole_number
from ..trials import Trials
from ..trials.contents import from_arrays
from ..trials.core import from_contents
from ..trials.limits import check_size
from .lineup import channel_names, line_up, named_channels

if TYPE_CHECKING:
    import gymnasium
    import neurogym

_FEWEST_TO_JUDGE = 64  # The trials from which the default onset is told, so that small sets get that of large ones.


class _Drawn(NamedTuple):
    """One trial. ``starts`` and ``ends`` hold each period's first step, and the step after its last."""

    observations: np.ndarray
    actions: np.ndarray
    starts: dict[str, int]
    ends: dict[str, int]
    facts: dict[str, object]


def from_neurogym(
    task: "str | gymnasium.Env | Sequence[Any] | Mapping[str, Any]",
    n: int,
    *,
    onset: str | None = None,
    seed: int = 0,
    **settings: object,
) -> Trials:
    """Draw trials from a NeuroGym task, or from several in turn. Needs the extra ``neurogym``.

    Inputs are the task's observations, and targets its correct action at each step: classes for a discrete action
    space, where class 0 is usually "keep fixating", and values for a continuous one. The start of each period that
    every trial has becomes an event of the same name.

    Several tasks share the observations and the actions that NeuroGym names alike, in groups of one size. The last
    inputs are a one-hot rule, which is on throughout the trial, and ``info["task"]`` is the task's name. Each period of
    any task gives two events, such as "delay" and "delay_end". A trial without that period has both at its end, so
    ``between("delay", "delay_end")`` is empty there.

    Args:
        task: a name such as ``"PerceptualDecisionMaking-v0"``, or an environment, which is seeded anew and copied.
            Or a list of these, or a dict by the names to give them. There, ``(name, settings)`` has its own settings.
        n: the number of trials, of all the tasks together.
        onset: the period whose start is the onset. By default ``decision`` or else the last period, and an earlier one
            where answers are due before that. Each task has its own default.
        seed: fixes every draw.
        settings: for ``neurogym.make``, such as ``dt=20`` or ``timing={"delay": ("uniform", (100, 900))}``.

    Returns:
        Trials of (T, N, F) observations and (T, N) classes or (T, N, K) values. ``info`` has each number or word that
        the task tells of a trial, such as its coherence; NaN or "" in a trial that lacks it.

    Example:
        >>> trials = from_neurogym("PerceptualDecisionMaking-v0", 4, dt=100)
        >>> trials.targets.shape, sorted(trials.info)
        ((22, 4), ['coh', 'ground_truth'])
        >>> both = from_neurogym({"go": "yang19.rtgo-v0", "match": "yang19.dms-v0"}, 2)
        >>> both.channels, both.info["task"].tolist(), (both.events["delay_end"] - both.events["delay"]).tolist()
        (35, ['go', 'match'], [0, 10])
    """
    whole_number("n, the number of trials,", n)
    whole_number("seed", seed, least=0)
    if isinstance(task, list | tuple | Mapping):
        return _several(_by_name(task, settings), n, onset, seed)
    with _seeded_globally(seed):
        env = _seeded(_environment(task, settings), seed)
        drawn, onsets = _draw_many(env, task, n, onset)
    events = {name: np.array([trial.starts[name] for trial in drawn]) for name in _common_periods(drawn)}
    return _trials(drawn, _is_discrete(env), onsets=onsets, events=events, dt=float(env.unwrapped.dt))


def _by_name(tasks: Sequence[Any] | Mapping[str, Any], settings: dict[str, object]) -> dict[str, Any]:
    """Each task's environment."""
    if not tasks:
        raise InputError("task is empty. Give at least one NeuroGym task.")
    envs: dict[str, Any] = {}
    for key, task in tasks.items() if isinstance(tasks, Mapping) else ((None, task) for task in tasks):
        has_settings = isinstance(task, tuple | list) and len(task) == 2 and isinstance(task[1], Mapping)
        given, own = task if has_settings else (task, {})
        env = _environment(given, settings | dict(own))
        name = (given if isinstance(given, str) else type(env.unwrapped).__name__) if key is None else key
        if not isinstance(name, str) or not name:
            raise InputError(f"A task's name must be text, not {name!r}.")
        if name in envs:
            raise InputError(f"Two tasks are called {name!r}. Name them in a dict: {{'easy': ..., 'hard': ...}}.")
        envs[name] = env
    return envs


def _several(envs: dict[str, Any], n: int, onset: str | None, seed: int) -> Trials:
    count = len(envs)
    if n < count:
        raise InputError(f"n counts the trials of all the tasks together, so {count} tasks need more than n={n}.")
    dt = _shared("dt", {name: float(env.unwrapped.dt) for name, env in envs.items()}, "Give them one, such as dt=20.")
    kinds = {name: "discrete" if _is_discrete(env) else "continuous" for name, env in envs.items()}
    discrete = _shared("kind of action", kinds, "Classes and values cannot be the targets of one set.") == "discrete"

    each = []
    onsets = np.zeros(n, int)
    for number, (name, env) in enumerate(envs.items()):
        own_seed, *member_seeds = np.random.SeedSequence([seed, number]).generate_state(1 + len(_members(env))).tolist()
        with _seeded_globally(own_seed):
            env = _seeded(env, own_seed)
            for member, member_seed in zip(_members(env), member_seeds, strict=True):
                member.seed(member_seed)  # A schedule gives all its members one seed, and so the same stimuli.
            own, onsets[number::count] = _draw_many(env, name, len(range(number, n, count)), onset)
        each.append(own)

    def lined_up(kind: str, widths: list[int]) -> Any:
        named = {
            name: named_channels(name, [getattr(member, f"{kind}_space") for member in _members(env)], width)
            for (name, env), width in zip(envs.items(), widths, strict=True)
        }
        return line_up(kind, named, widths)

    inputs, input_places = lined_up("observation", [own[0].observations.shape[1] for own in each])
    widths = [
        int(env.action_space.n) if discrete else own[0].actions[0].size
        for env, own in zip(envs.values(), each, strict=True)
    ]
    actions, action_places = lined_up("action", widths)
    steps = max(len(trial.actions) for own in each for trial in own)
    check_size("The tasks' inputs", (steps, n, len(inputs) + count), np.float32, "Draw fewer trials.")

    names = list(envs)
    drawn = []
    for index in range(n):
        turn, number = divmod(index, count)
        trial = each[number][turn]
        observations = np.zeros((len(trial.observations), len(inputs) + count), np.float32)
        observations[:, input_places[number]] = trial.observations
        observations[:, len(inputs) + number] = 1
        if discrete:
            targets = np.where(trial.actions < 0, -1, action_places[number][trial.actions.astype(int).clip(0)])
        else:
            targets = np.full((len(trial.actions), len(actions)), np.nan)  # Other tasks' outputs are not scored.
            targets[:, action_places[number]] = trial.actions.reshape(len(targets), -1)
        facts = trial.facts | {"task": names[number]}
        drawn.append(trial._replace(observations=observations, actions=targets, facts=facts))
    channel_info = {"group": [one.group for one in inputs] + ["task"] * count, "name": channel_names(inputs) + names}
    classes = channel_names(actions) if discrete else None
    events = _period_edges(drawn)
    return _trials(drawn, discrete, onsets=onsets, events=events, dt=dt, classes=classes, channel_info=channel_info)


def _shared(what: str, values: Mapping[str, Any], advice: str) -> Any:
    first, *others = values
    for other in others:
        if values[other] != values[first]:
            raise InputError(
                f"The tasks differ in their {what}: {values[first]} in {first}, {values[other]} in {other}. {advice}"
            )
    return values[first]


def _period_edges(drawn: Sequence[_Drawn]) -> dict[str, np.ndarray]:
    """The start and the end of every period. A trial that lacks one has both at its own end."""
    lengths = [len(trial.actions) for trial in drawn]
    periods = dict.fromkeys(name for trial in drawn for name in trial.starts)
    ends = {f"{name}_end": [trial.ends.get(name, np.inf) for trial in drawn] for name in periods}
    starts = {name: [trial.starts.get(name, np.inf) for trial in drawn] for name in periods}
    return {name: np.minimum(at, lengths).astype(int) for name, at in (ends | starts).items()}


def _trials(drawn: Sequence[_Drawn], discrete: bool, **rest: Any) -> Trials:
    shape = (max(len(trial.actions) for trial in drawn), len(drawn), *drawn[0].actions.shape[1:])
    targets = np.zeros(shape, np.int32 if discrete else np.float32)
    for i, trial in enumerate(drawn):
        targets[: len(trial.actions), i] = trial.actions
    info = {}
    for name in dict.fromkeys(name for trial in drawn for name in trial.facts):
        values = [trial.facts.get(name) for trial in drawn]
        if any(isinstance(value, str) for value in values):  # One task's number may be another's word.
            values = ["" if value is None else str(value) for value in values]
        info[name] = np.array(values, object)
    inputs = [trial.observations for trial in drawn]
    return from_contents(from_arrays(inputs, targets=targets, per_step=True, info=info, **rest))  # type: ignore[arg-type]


def _is_discrete(env: Any) -> bool:
    return hasattr(env.action_space, "n")


def _common_periods(drawn: Sequence[_Drawn]) -> list[str]:
    return [name for name in drawn[0].starts if all(name in trial.starts for trial in drawn)]


def _draw_many(env: Any, task: object, n: int, onset: str | None) -> tuple[list[_Drawn], np.ndarray]:
    """n trials of one task, and their onsets."""
    judged = [_draw(env, task)]
    steps, channels = judged[0].observations.shape
    check_size("The task's inputs", (steps, n, channels), np.float32, "Draw fewer trials.")
    judged += [_draw(env, task) for _ in range(1, n if onset else max(n, _FEWEST_TO_JUDGE))]
    drawn = judged[:n]
    if _is_discrete(env) and max(trial.actions.max() for trial in drawn) >= env.action_space.n:
        raise InputError(f"The ground truth of {task} is not one of its {env.action_space.n} actions.")
    periods = _common_periods(drawn)
    if not periods:
        raise InputError(f"The trials of {task} have no period in common, so none can be the onset.")
    onset = onset or _default_onset(judged, _is_discrete(env))
    if onset is not None and onset not in periods:
        raise InputError(
            f"onset must be a period that every trial of {task} has ({', '.join(periods)}), not {onset!r}."
        )
    return drawn, np.array([trial.starts[onset] if onset else 0 for trial in drawn])


def _default_onset(drawn: Sequence[_Drawn], discrete: bool) -> str | None:
    """The period that no answer precedes: ``decision``, or else the last such. None if there is no such period."""
    starts: dict[str, list[int]] = {name: [] for name in drawn[0].starts}
    for _, actions, periods, _, _ in drawn:
        answers = (actions != (0 if discrete else actions[0])).reshape(len(actions), -1).any(1)
        first = answers.argmax() if answers.any() else len(actions) - 1
        starts = {name: [*at, periods[name]] for name, at in starts.items() if periods.get(name, np.inf) <= first}
    if "decision" in starts:
        return "decision"
    return max(reversed(starts), key=lambda name: sum(starts[name]), default=None)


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


def _environment(task: Any, settings: dict[str, object]) -> Any:
    neurogym = _import_neurogym()
    if isinstance(task, str):
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*render_modes")
                task = neurogym.make(task, **settings)
        except require("gymnasium", "neurogym").error.Error as error:
            raise InputError(f"{error} NeuroGym's documentation lists its tasks.") from None
        except (TypeError, ValueError) as error:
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


@contextmanager
def _seeded_globally(seed: int) -> Iterator[None]:
    """A task's timing may be a function that draws from NumPy's or Python's own generator."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    np.random.seed(seed)
    random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def _members(env: "neurogym.TrialEnv") -> list["neurogym.TrialEnv"]:
    """The tasks of a schedule, or the only one."""
    return [member.unwrapped for member in vars(env).get("envs", [env])]


def _seeded(env: "neurogym.TrialEnv", seed: int) -> "neurogym.TrialEnv":
    """A copy to draw from, so that what a task counts from trial to trial starts the same in each call."""
    env.unwrapped.seed(seed)
    if {"envs", "schedule"} <= set(vars(env)):  # Its own seed method reaches through wrappers, which warns or fails.
        for part in (*_members(env), env.schedule):
            part.seed(seed)
    elif hasattr(type(env), "seed"):
        env.seed(seed)
    env = copy.deepcopy(env)
    for member in _members(env):
        if isinstance(vars(member).get("_rng"), np.random.Generator):  # Some tasks' second generator is never seeded.
            member._rng = np.random.default_rng(seed)
        if hasattr(member, "new_block") and not inspect.signature(member.new_block).parameters:
            member.new_block()  # The first block was drawn when the task was made.
    return env


def _draw(env: "neurogym.TrialEnv", task: object) -> _Drawn:
    # NeuroGym never forgets a period, so one that this trial lacks would keep an earlier trial's start.
    for member in _members(env):
        member.start_ind.clear()
        member.end_ind.clear()
    told = env.new_trial() or {}
    trial = env.unwrapped
    if not (hasattr(trial, "ob") and hasattr(trial, "gt")):
        raise InputError(
            f"{task} gives rewards but no correct action at each step, so there is nothing to fit. "
            "Choose a task that NeuroGym tags as supervised."
        )
    facts: dict[str, object] = {str(name): x for name, x in told.items() if isinstance(x, Real | str | np.bool_)}
    observations = np.array(trial.ob, np.float32).reshape(len(trial.ob), -1)
    return _Drawn(observations, np.array(trial.gt), dict(trial.start_ind), dict(trial.end_ind), facts)

"""Memory and decision tasks whose inputs are Poisson spike trains."""

import numpy as np

from ..errors import InputError, positive, whole_number
from ..trials import Trials
from ..trials.limits import check_size


def cued_report(n: int, *, seed: int = 0) -> Trials:
    """See a value, stay quiet until a cue, then report the value and hold it.

    A trial has 100 steps of 4 ms. For the first 80 ms, channels 0-31 fire according to how near the value is to
    the one that each prefers. Channels 32-39 fire from the cue on, which comes between 120 and 240 ms.

    Returns:
        Trials whose targets are the values, uniform in -1 to 1. The onset is the cue, and the event ``delay`` is
        where the value disappears. ``info`` has the ``value`` and the wait for the cue, ``delay_ms``.

    Example:
        >>> trials = cued_report(8)
        >>> trials.inputs.shape, trials.targets.shape
        ((100, 8, 40), (8,))
    """
    rng = _generator(n, seed)
    dt = 4.0
    steps = 100
    shown = 20
    _check_amount(n, steps, 40)
    values = rng.uniform(-1, 1, n).astype(np.float32)
    cues = rng.integers(30, 60, n, endpoint=True)
    preferred = np.linspace(-1.25, 1.25, 32)
    inputs = []
    for value, cue in zip(values, cues, strict=True):
        rates = np.zeros((steps, 40))
        rates[:shown, :32] = 150 * np.exp(-0.5 * ((value - preferred) / 0.25) ** 2)
        rates[cue:, 32:] = 150
        inputs.append(_spikes(rng, rates, dt))
    return Trials(
        inputs, values, onsets=cues, events={"delay": np.full(n, shown)}, dt=dt,
        info={"value": values, "delay_ms": (cues - shown) * dt},
        channel_info={"group": np.repeat(["value", "cue"], [32, 8])},
    )  # fmt: skip


def evidence_accumulation(
    n: int, *, cues: int = 7, delay_ms: tuple[float, float] = (500, 1500), dt: float = 1.0, seed: int = 0
) -> Trials:
    """Count cues on the left and on the right, wait, then name the side that had more (Bellec et al. 2020).

    There are four groups of 10 channels: left, right and recall fire at 40 Hz when on, and the fourth always fires
    at 10 Hz. A cue lasts 100 ms and one starts every 150 ms. Each trial favours one side, which gets each cue with
    probability 0.7. The recall signal fills the trial's last 150 ms.

    Args:
        n: the number of trials.
        cues: cues in a trial; odd, so that there is no tie.
        delay_ms: the shortest and longest wait between the cues and the recall, drawn uniformly for each trial.
        dt: the step in ms, at most 50.
        seed: fixes every draw.

    Returns:
        Trials of the classes left and right. The onset is the recall, and the event ``delay`` is where the wait starts.
        ``info`` has the ``evidence`` (cues on the right less those on the left), the ``side`` and ``delay_ms``.

    Example:
        >>> trials = evidence_accumulation(20, dt=10)
        >>> bool(((trials.info["evidence"] > 0) == trials.targets).all())
        True
    """
    rng = _generator(n, seed)
    if whole_number("cues", cues) % 2 == 0:
        raise InputError(f"cues must be odd, so that one side always has more, not {cues}.")
    dt = _step(dt)
    wait_starts = round(150 * cues / dt)
    _check_amount(n, (150 * (cues + 1) + _range(delay_ms)[1]) / dt, 40)
    recalls = wait_starts + _delays(rng, n, delay_ms, dt)
    sides = (rng.random((n, cues)) < rng.choice([0.3, 0.7], (n, 1))).astype(int)
    inputs = []
    for trial_sides, recall in zip(sides, recalls, strict=True):
        rates = np.zeros((recall + round(150 / dt), 4))
        for cue, side in enumerate(trial_sides):
            start = round(150 * cue / dt)
            rates[start : start + round(100 / dt), side] = 40
        rates[recall:, 2] = 40
        rates[:, 3] = 10
        inputs.append(_spikes(rng, rates.repeat(10, axis=1), dt))
    evidence = 2 * sides.sum(1) - cues
    majority = (evidence > 0).astype(int)
    classes = ("left", "right")
    return Trials(
        inputs, majority, onsets=recalls, events={"delay": np.full(n, wait_starts)}, dt=dt, classes=classes,
        info={"evidence": evidence, "side": np.take(classes, majority), "delay_ms": (recalls - wait_starts) * dt},
        channel_info={"group": np.repeat(["left", "right", "recall", "noise"], 10)},
    )  # fmt: skip


def delayed_match_to_sample(
    n: int, *, stimuli: int = 4, delay_ms: tuple[float, float] = (200, 800), dt: float = 5.0, seed: int = 0
) -> Trials:
    """See a sample, wait, see a test stimulus, then say whether the two were the same.

    Each stimulus has a group of 10 channels, and one more group gives the signal to answer. A group fires at 80 Hz
    when on and at 2 Hz otherwise. The sample comes after 50 to 150 ms; sample, test and answer last 200 ms each.

    Args:
        n: the number of trials.
        stimuli: how many different stimuli there are. The test matches with probability one half in any case.
        delay_ms: the shortest and longest wait between sample and test, drawn uniformly for each trial.
        dt: the step in ms, at most 50.
        seed: fixes every draw.

    Returns:
        Trials of the classes different and same, with the events ``sample``, ``delay`` and ``test``. The onset is the
        signal to answer. ``info`` has the stimuli ``sample`` and ``test``, whether they ``match``, and ``delay_ms``.

    Example:
        >>> trials = delayed_match_to_sample(20, stimuli=3)
        >>> trials.channels, bool(((trials.info["sample"] == trials.info["test"]) == trials.targets).all())
        (40, True)
    """
    rng = _generator(n, seed)
    stimuli = whole_number("stimuli", stimuli, least=2)
    dt = _step(dt)
    period = round(200 / dt)
    _check_amount(n, (750 + _range(delay_ms)[1]) / dt, 10 * (stimuli + 1))
    sample = _delays(rng, n, (50, 150), dt)
    test = sample + period + _delays(rng, n, delay_ms, dt)
    same = rng.integers(2, size=n)
    first = rng.integers(stimuli, size=n)
    second = np.where(same, first, (first + rng.integers(1, stimuli, n)) % stimuli)
    inputs = []
    for i in range(n):
        rates = np.full((test[i] + 2 * period, stimuli + 1), 2.0)
        for start, group in ((sample[i], first[i]), (test[i], second[i]), (test[i] + period, stimuli)):
            rates[start : start + period, group] = 80
        inputs.append(_spikes(rng, rates.repeat(10, axis=1), dt))
    events = {"sample": sample, "delay": sample + period, "test": test}
    return Trials(
        inputs, same, onsets=test + period, events=events, dt=dt, classes=("different", "same"),
        info={"sample": first, "test": second, "match": same == 1, "delay_ms": (test - sample - period) * dt},
        channel_info={"group": np.repeat([*(f"stimulus {i}" for i in range(stimuli)), "answer"], 10)},
    )  # fmt: skip


def _generator(n: int, seed: int) -> np.random.Generator:
    whole_number("n, the number of trials,", n)
    return np.random.default_rng(whole_number("seed", seed, least=0))


def _step(dt: float) -> float:
    if positive("dt", dt) > 50:
        raise InputError(f"dt must be at most 50 ms, the task's shortest period, not {dt}.")
    return float(dt)


def _check_amount(n: int, steps: float, channels: int) -> None:
    advice = "Draw fewer or shorter trials, or join several sets with other seeds in Trials.save_parts."
    check_size("The task's inputs", (round(steps), n, channels), np.uint8, advice)
    check_size("One trial's rates", (round(steps), channels), np.float64, "Take a wider step or a shorter delay.")


def _range(delay_ms: tuple[float, float]) -> tuple[float, float]:
    if np.shape(delay_ms) != (2,):
        raise InputError(f"delay_ms must be (shortest, longest), not {delay_ms!r}. For a fixed delay give it twice.")
    shortest, longest = (positive("each end of delay_ms", end, or_zero=True) for end in delay_ms)
    if shortest > longest:
        raise InputError(f"delay_ms must be (shortest, longest), in that order, not {delay_ms!r}.")
    return shortest, longest


def _delays(rng: np.random.Generator, n: int, delay_ms: tuple[float, float], dt: float) -> np.ndarray:
    shortest, longest = _range(delay_ms)
    return rng.integers(round(shortest / dt), round(longest / dt), n, endpoint=True)


def _spikes(rng: np.random.Generator, rates_hz: np.ndarray, dt: float) -> np.ndarray:
    return rng.poisson(rates_hz * dt / 1000).astype(np.uint8)

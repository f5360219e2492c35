"""The result of a simulation, and the usual statistics of its spikes."""

import math
import os
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .errors import InputError, one_of, positive, whole_number
from .files import atomic
from .recording import read_arrays

_FORMAT = 1


class SpikeTrains(NamedTuple):
    """The spikes of ``size`` neurons. Each trial has their steps, in order, and their neurons."""

    size: int
    trials: tuple[tuple[np.ndarray, ...], ...]


@dataclass(frozen=True, eq=False, repr=False)
class Simulation:
    """What ``st.simulate`` returns. Where there is only one spiking population, a method needs no name for it.

    Attributes:
        dt: the step in ms.
        first_step, end_step: the steps that it covers.
        trials: how many there are.
        spikes: by population.
        states: the (T, N, H) states that were asked for, by path, each as it is after the steps at ``times``.
        outputs: (T, N, K) at the same times. None where the network has no outputs, or they are only its spikes.
        stride: the steps from one of those values to the next.
        backend: the one that ran it, "native" or "loop".
        weights: each plastic projection's last, by "source->target": (N, from, to), or a list of sparse arrays.
            Those of BrainPy's STDP go by their path, and have their own shape after N.

    Example:
        >>> example()
        Simulation(1 trial of 1000 ms; cells: 50 neurons at 19.9 Hz)
    """

    dt: float
    first_step: int
    end_step: int
    trials: int
    spikes: dict[str, SpikeTrains]
    states: dict[str, np.ndarray]
    outputs: np.ndarray | None
    stride: int
    backend: str
    weights: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        rates = "".join(
            f"; {name}: {x.size} neurons at {self.rates(name).mean():.3g} Hz" for name, x in self.spikes.items()
        )
        states = f"; states {list(self.states)}" if self.states else ""
        return f"Simulation({self.trials} trial{'s' * (self.trials > 1)} of {self.duration:g} ms{rates}{states})"

    @property
    def duration(self) -> float:
        """In ms."""
        return (self.end_step - self.first_step) * self.dt

    @property
    def times(self) -> np.ndarray:
        """(T,) ms: the steps after which ``states`` and ``outputs`` were kept."""
        return (
            np.arange(self.first_step // self.stride, self.end_step // self.stride) * self.stride + self.stride - 1
        ) * self.dt

    def spike_times(self, population: str | None = None, trial: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Each spike's time in ms, in order, and its neuron. The first step is at 0.

        >>> times, neurons = example().spike_times("cells")
        >>> bool((np.diff(times) >= 0).all()), int(neurons.max())
        (True, 49)
        """
        if whole_number("trial", trial, least=0) >= self.trials:
            raise InputError(f"trial must be from 0 to {self.trials - 1}, not {trial}.")
        steps, neurons = self._trains(population).trials[trial]
        return steps * self.dt, neurons

    def between(self, start: float, stop: float | None = None) -> "Simulation":
        """The part from ``start`` up to ``stop`` ms, such as all after the first transient. Times stay as they are.

        >>> example().between(200.0).duration
        800.0
        """
        first = max(self._step_at(positive("start", start, or_zero=True)), self.first_step)
        end = self.end_step if stop is None else min(self._step_at(positive("stop", stop)), self.end_step)
        if first >= end:
            raise InputError(f"Nothing of the simulation, which ends at {self.end_step * self.dt:g} ms, lies there.")

        def cut(steps: np.ndarray, neurons: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            inside = slice(*np.searchsorted(steps, [first, end]))
            return steps[inside], neurons[inside]

        rows = slice(*(step // self.stride - self.first_step // self.stride for step in (first, end)))
        return replace(
            self,
            first_step=first,
            end_step=end,
            spikes={name: SpikeTrains(x.size, tuple(cut(*own) for own in x.trials)) for name, x in self.spikes.items()},
            states={path: values[rows] for path, values in self.states.items()},
            weights=self.weights if end == self.end_step else {},
            outputs=None if self.outputs is None else self.outputs[rows],
        )

    def rates(self, population: str | None = None) -> np.ndarray:
        """(H,): each neuron's rate in Hz, over all trials.

        >>> round(example().rates().mean())
        20
        """
        trains = self._trains(population)
        counts = np.sum([np.bincount(neurons, minlength=trains.size) for _, neurons in trains.trials], axis=0)
        return counts * (1000 / (self.duration * self.trials))

    def population_rate(self, population: str | None = None, bin_ms: float = 5.0) -> tuple[np.ndarray, np.ndarray]:
        """The times in ms at which the bins start, and the mean rate of the neurons in each, (bins, N) in Hz.

        >>> example().population_rate(bin_ms=250.0)[1].round().ravel().tolist()
        [19.0, 20.0, 22.0, 19.0]
        """
        counts, width = self._binned(population, bin_ms)
        rates = np.column_stack([own.mean(1) for own in counts]) * (1000 / (width * self.dt))
        return (self.first_step + width * np.arange(len(rates))) * self.dt, rates

    def cv(self, population: str | None = None) -> np.ndarray:
        """(H,): the standard deviation of each neuron's intervals over their mean. NaN with fewer than two intervals.

        It is 0 for a clock, and 1 for a Poisson train. The intervals of all trials are pooled.

        >>> round(np.nanmean(example().cv()), 1).item()
        0.9
        """
        trains = self._trains(population)
        sums = np.zeros((3, trains.size))
        for steps, neurons in trains.trials:
            order = np.argsort(neurons, kind="stable")
            follows = np.diff(neurons[order]) == 0
            intervals = np.diff(steps[order])[follows].astype(float)
            sums += [np.bincount(neurons[order][1:][follows], intervals**power, trains.size) for power in range(3)]
        count, total, squares = sums
        return np.sqrt(np.maximum(_ratio(count * squares, total**2, count > 1) - 1, 0))

    def fano(self, population: str | None = None, bin_ms: float = 100.0) -> np.ndarray:
        """(H,): the variance of each neuron's count in a bin over its mean. NaN for a silent neuron.

        The variance is from trial to trial, at the same time. With one trial it is from bin to bin.

        >>> round(np.nanmean(example().fano()), 1).item()
        0.9
        """
        counts, _ = self._binned(population, bin_ms, fewest=2 if self.trials == 1 else 1)
        total: Any = sum(counts)
        samples = self.trials if self.trials > 1 else total.shape[0]
        squared_sums = total.power(2).sum(0) if self.trials > 1 else total.sum(0) ** 2
        deviations = sum(own.power(2).sum(0) for own in counts) - squared_sums / samples
        return _ratio(deviations / (samples - 1), total.sum(0) / samples, True)

    def synchrony(self, population: str | None = None, bin_ms: float = 5.0) -> float:
        """Golomb's χ of the counts in bins: the root of their mean's variance in time, over their mean variance.

        It is 1 where all neurons fire together, and about 1 / √H where they are independent.

        >>> round(example().synchrony(), 1)
        0.1
        """
        counts, _ = self._binned(population, bin_ms, fewest=2)
        together = sum(np.var(own.mean(1)) for own in counts)
        alone = sum(np.mean(own.power(2).mean(0) - own.mean(0) ** 2) for own in counts)
        return math.sqrt(together / alone) if alone else math.nan

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a compressed ``.npz`` that ``np.load`` reads without pickle.

        For each population it has ``steps_<name>``, ``neurons_<name>``, and ``sizes_<name>``: the number of neurons,
        then each trial's number of spikes. States are ``state_<path>`` and weights ``weights_<name>``. Sparse ones have
        ``wiring_<name>``, whose columns are their shape, and then each synapse's sender and receiver.

        >>> example().save("simulation.npz")
        >>> Simulation.load("simulation.npz").duration
        1000.0
        """
        if not os.fspath(path).endswith(".npz"):
            raise InputError(f"A simulation is saved as .npz, so {os.fspath(path)!r} needs that suffix.")
        arrays = {name: x for name, x in vars(self).items() if x is not None and not isinstance(x, dict)}
        arrays |= {f"state_{name}": values for name, values in self.states.items()}
        for name, (size, trials) in self.spikes.items():
            arrays[f"steps_{name}"], arrays[f"neurons_{name}"] = map(np.concatenate, zip(*trials, strict=True))
            arrays[f"sizes_{name}"] = [size, *(len(steps) for steps, _ in trials)]
        for name, weights in self.weights.items():
            is_sparse = isinstance(weights, list)
            arrays[f"weights_{name}"] = [own.data for own in weights] if is_sparse else weights
            if is_sparse:
                arrays[f"wiring_{name}"] = np.column_stack([weights[0].shape, weights[0].tocoo().coords])
        with atomic(path) as scratch:
            np.savez_compressed(scratch, simulation_format=_FORMAT, **arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Simulation":
        """Read what ``save`` wrote."""
        arrays = read_arrays(path)
        if "simulation_format" not in arrays:
            raise InputError(f"{path} is not a simulation. Make one with st.simulate(net, 1000.0).save(FILE).")
        if arrays["simulation_format"] > _FORMAT:
            raise InputError(f"{path} was written by a later version. Upgrade snn_trainer.")

        def group(prefix: str) -> dict[str, np.ndarray]:
            return {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}

        spikes = {}
        for name, (size, *counts) in group("sizes_").items():
            parts = (np.split(arrays[f"{kind}_{name}"], np.cumsum(counts)[:-1]) for kind in ("steps", "neurons"))
            spikes[name] = SpikeTrains(int(size), tuple(zip(*parts, strict=True)))
        numbers = {
            name: arrays[name].item() for name in ("dt", "first_step", "end_step", "trials", "stride", "backend")
        }
        weights: dict[str, Any] = group("weights_")
        for name, wiring in group("wiring_").items():
            weights[name] = [sparse.csr_array((own, wiring[:, 1:]), tuple(wiring[:, 0])) for own in weights[name]]
        return cls(spikes=spikes, weights=weights, states=group("state_"), outputs=arrays.get("outputs"), **numbers)

    def _trains(self, population: str | None) -> SpikeTrains:
        if not self.spikes:
            raise InputError("This network has no spiking population. Keep its activity with simulate(states=...).")
        population = next(iter(self.spikes)) if population is None and len(self.spikes) == 1 else population
        one_of("population", population, list(self.spikes))
        return self.spikes[population]  # type: ignore[index]

    def _step_at(self, time: float) -> int:
        return math.ceil(time / self.dt - 1e-6)

    def _binned(self, population: str | None, bin_ms: float, fewest: int = 1) -> tuple[list[sparse.csr_array], int]:
        """Each trial's (bins, H) counts, and the steps of a bin. A last bin that is not whole is left out."""
        trains = self._trains(population)
        width = round(positive("bin_ms", bin_ms) / self.dt)
        bins = (self.end_step - self.first_step) // max(width, 1)
        if not math.isclose(width * self.dt, bin_ms, rel_tol=1e-6) or bins < fewest:
            raise InputError(
                f"bin_ms must be a multiple of the step of {self.dt:g} ms, and at most {self.duration / fewest:g} ms, "
                f"not {bin_ms}."
            )
        counts = []
        for steps, neurons in trains.trials:
            whole = slice(np.searchsorted(steps, self.first_step + bins * width))
            places = (steps[whole] - self.first_step) // width, neurons[whole]
            counts.append(sparse.csr_array((np.ones(len(places[0])), places), (bins, trains.size)))
        return counts, width


def _ratio(top: np.ndarray, bottom: np.ndarray, is_known: Any) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(len(top), np.nan), where=is_known & (bottom > 0))


def example() -> Simulation:
    """Made-up Poisson spikes, for the examples."""
    spikes = np.nonzero(np.random.default_rng(0).random((1000, 50)) < 0.02)
    return Simulation(1.0, 0, 1000, 1, {"cells": SpikeTrains(50, (spikes,))}, {}, None, 1, "loop")

"""Finding which of NIR's neurons a block's function is, if any, by experiments on it.

Pulses give its decays, gains and threshold. The result is kept only if it then follows the block through random input,
from weak to far above threshold.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from ...cells.imported import MS
from ...circuit.core import Arrays, Block

_STEPS = 48
_TRIALS = 32
_STRENGTHS = np.resize([0.3, 1.0, 3.0, 10.0], _TRIALS)[:, None]
_DEPTH = 64.0  # How far below rest a voltage is put, so that it does not fire.
_HUGE = 2.0**40  # A pulse beside which no bias costs a gain its precision.
_CLOSE = 1e-4


@dataclass(frozen=True)
class Dynamics:
    """Each array has one value a neuron. Without ``membrane``, the output is the current itself::

    current = Σ_p gains[p] port_p(t - lags[p]) + bias
    i ← synapse i + (1 - synapse) current
    v ← membrane v + (1 - membrane) (leak + i),  or v + i where membrane is 1
    output = scale v + shift,  or a spike where v > threshold, and then v ← v_reset, or v - threshold if that is None
    """

    gains: np.ndarray
    lags: list[int]
    bias: np.ndarray
    membrane: np.ndarray | None = None
    synapse: np.ndarray | float = 0.0
    leak: np.ndarray | float = 0.0
    scale: np.ndarray | float = 1.0
    shift: np.ndarray | float = 0.0
    threshold: np.ndarray | None = None
    v_reset: np.ndarray | None = None

    def node(self, dt: float) -> tuple[str, dict[str, np.ndarray]]:
        """The type of node and its parameters, for exponential steps of ``dt`` ms."""
        ones = np.ones_like(self.bias)
        step = dt / MS
        if np.all(self.membrane == 1):
            kind = "I"
            values = {"r": ones / step}
        elif np.any(self.synapse):
            kind = "CubaLI"
            values = {"tau_syn": _tau(self.synapse, step), "tau_mem": _tau(self.membrane, step), "w_in": ones}
        else:
            kind = "LI"
            values = {"tau": _tau(self.membrane, step)}
        if kind != "I":
            values |= {"r": ones, "v_leak": self.leak * ones}
        if self.threshold is None:
            return kind, values
        v_reset = 0 * ones if self.v_reset is None else self.v_reset
        return f"{kind}F", values | {"v_threshold": self.threshold, "v_reset": v_reset}

    def outputs(self, ports: np.ndarray) -> np.ndarray:
        """(T, B, width) from (T, ports, B, width)."""
        current = np.zeros(ports[:, 0].shape) + self.bias
        for port, (gain, lag) in enumerate(zip(self.gains, self.lags, strict=True)):
            current[lag:] += gain * ports[: len(ports) - lag, port]
        if self.membrane is None:
            return current
        i = v = np.zeros(current.shape[1:])
        outputs = []
        for now in current:
            i = self.synapse * i + (1 - self.synapse) * now
            v = self.membrane * v + _uptake(self.membrane) * (self.leak + i)
            if self.threshold is None:
                outputs.append(self.scale * v + self.shift)
            else:
                outputs.append(v > self.threshold)
                v = np.where(outputs[-1], v - self.threshold if self.v_reset is None else self.v_reset, v)
        return np.array(outputs, float)


def measure(block: Block, output: str) -> Dynamics | None:
    """Of one of the block's outputs. None if NIR has no such neurons."""
    if not 0 < len(block.ports) <= _TRIALS - 2:
        return None
    bench = _Bench(block, block.outputs.index(output))
    with np.errstate(all="ignore"):  # Wrong guesses divide by zero, and then fail their test.
        for voltage in (None, *range(len(block.rest))):
            guess = bench.as_affine() if voltage is None else bench.as_neurons(voltage)
            if guess is not None and bench.confirms(guess):
                return guess
    return None


class _Bench:
    def __init__(self, block: Block, output: int) -> None:
        self.ports = len(block.ports)
        self.width = block.width
        self.rest = np.array([np.broadcast_to(x, block.width) for x in block.rest], float).reshape(-1, block.width)
        bare = replace(block, ports=())
        dtype = jnp.result_type(jnp.float32, *block.constants)

        def step(state: Arrays, ports: jax.Array) -> tuple[Arrays, tuple[Arrays, jax.Array]]:
            state, outputs = bare.step(state, tuple(ports), ports[0])
            return state, (state, outputs[output])

        self._run = jax.jit(lambda state, ports: jax.lax.scan(step, tuple(state.astype(dtype)), ports.astype(dtype))[1])

    def run(
        self, ports: np.ndarray | None = None, voltage: int | None = None, offsets: np.ndarray | float = 0.0
    ) -> tuple:
        """The outputs and the state ``voltage``, each (T, B, width). That state starts, and is counted, from rest."""
        start = np.repeat(self.rest[:, None], _TRIALS, axis=1)
        if voltage is not None:
            start[voltage] += offsets
        states, outputs = self._run(start, self.pulses(0.0) if ports is None else ports)
        voltages = None if voltage is None else np.asarray(states[voltage], float) - self.rest[voltage]
        return np.asarray(outputs, float), voltages

    def pulses(self, heights: np.ndarray | float) -> np.ndarray:
        """Trial 2 + p has a pulse on port p in its first step."""
        ports = np.zeros((_STEPS, self.ports, _TRIALS, self.width), np.float32)
        ports[0, np.arange(self.ports), 2 + np.arange(self.ports)] = heights
        return ports

    def as_affine(self) -> Dynamics:
        outputs, _ = self.run(self.pulses(_HUGE))
        gains, lags = _first_responses((outputs[:, 2 : 2 + self.ports] - outputs[:, :1]) / _HUGE)
        return Dynamics(gains, lags, outputs[0, 0])

    def as_neurons(self, voltage: int) -> Dynamics | None:
        offsets = np.full((_TRIALS, 1), -_DEPTH)
        offsets[1] *= 2
        heights: np.ndarray = np.ones((self.ports, self.width))
        for _ in range(2):  # The second time, each pulse lowers the voltage by enough to be measured well.
            outputs, v = self.run(self.pulses(heights), voltage, offsets)
            responses = (v[:, 2 : 2 + self.ports] - v[:, :1]) / heights
            gains, lags = _first_responses(responses)
            heights = np.where(gains == 0, 1, -_DEPTH / gains)
        membrane = _snapped((v[0, 0] - v[0, 1]) / _DEPTH, to=1.0, within=1e-6)
        port = int(np.abs(gains).min(axis=1).argmax())
        synapse = _snapped(responses[lags[port] + 1, port] / gains[port] - membrane)
        integrates = (membrane == 1).all() and not synapse.any()
        if not (integrates or ((membrane >= 0) & (membrane < 1) & (synapse >= 0) & (synapse < 1)).all()):
            return None

        # What the voltage gains by itself in the first step, and how much more in the second.
        first = _snapped(v[0, 0] + membrane * _DEPTH)
        more = _snapped(v[1, 0] - membrane * v[0, 0] - first)
        steady = more / synapse if synapse.any() else first
        uptake = _uptake(membrane)
        gain = uptake * (1 - synapse)
        linear = Dynamics(gains / gain, lags, steady / gain, membrane, synapse, _snapped(first - steady) / uptake)
        scale = _snapped((outputs[0, 0] - outputs[0, 1]) / (v[0, 0] - v[0, 1]), to=1.0)
        if scale.any():
            return replace(linear, scale=scale, shift=_snapped(outputs[0, 0] - scale * v[0, 0]))

        low = np.full(self.width, -(_DEPTH**2))
        high = -low
        for _ in range(8):  # Each round narrows the start from which a neuron just fires, by a factor of 31.
            starts = np.linspace(low, high, _TRIALS)
            quiet = (self.run(None, voltage, starts)[0][0] == 0).sum(0).clip(1, _TRIALS - 1)
            low, high = np.take_along_axis(starts, np.stack([quiet - 1, quiet]), 0)
        after = self.run(None, voltage, high + np.arange(1, _TRIALS + 1)[:, None])[1][0]
        v_reset = _snapped(after[0]) if np.allclose(after[0], after[1], rtol=0, atol=_CLOSE) else None
        return replace(linear, threshold=membrane * high + first, v_reset=v_reset)

    def confirms(self, guess: Dynamics) -> bool:
        """Rounding moves a spike now and then, so each neuron may differ on a few trials."""
        unit = 1.0 if guess.threshold is None else np.abs(guess.threshold) / _uptake(guess.membrane)
        noise = np.random.default_rng(0).normal(0.2, 1, self.pulses(0.0).shape) * _STRENGTHS
        gains = np.where(guess.gains == 0, 1, guess.gains)[:, None]
        ports = (noise * unit / gains).astype(np.float32)
        expected = guess.outputs(ports)
        errors = np.abs(self.run(ports)[0] - expected).max(0)
        same = errors <= 1e-3 * np.abs(expected).max(0)
        is_telling = expected.any() or not self.rest.size  # Neurons may be silent by chance, but a lesion has no state.
        return bool(is_telling and (same.mean(0) >= 7 / 8).all())


def _first_responses(responses: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """From (T, ports, width), each port's first that is not zero, and its step."""
    lags = (responses[:-2] != 0).any(axis=2).argmax(axis=0)
    return responses[lags, np.arange(len(lags))], lags.tolist()


def _snapped(values: np.ndarray, to: float = 0.0, within: float = _CLOSE) -> np.ndarray:
    return np.full_like(values, to) if (np.abs(values - to) < within).all() else values


def _uptake(membrane: np.ndarray | None) -> np.ndarray | float:
    return 1.0 if membrane is None else np.where(membrane == 1, 1, 1 - membrane)


def _tau(decay: np.ndarray | float | None, step: float) -> np.ndarray:
    return -step / np.log(np.maximum(np.asarray(decay), 1e-30))

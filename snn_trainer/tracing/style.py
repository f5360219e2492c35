"""What is needed of a network in order to trace it, whichever of BrainPy's styles it is written in."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import brainpy.math as bm
import brainstate
import brainunit as u
import jax
import jax.numpy as jnp
import numpy as np

from ..batch import as_floats
from ..errors import InputError
from ..fingerprints import is_library
from ..networks.mode import Mode
from . import calling
from .calling import Calling, InputShape
from .step import Observed, arrays_of, touch


class StatePlace(NamedTuple):
    """Where a state lies among the arrays of a network's transient variables."""

    holder: Any
    leaf: int  # Among the holder's own arrays,
    number: int  # and among all.
    trial_axis: int | None
    size: int  # In one trial.


Reader = Callable[[], Any]


class Style(ABC):
    """Attributes:

    nodes, variables, transient, spiking: as a ``Driver`` has them.
    states: by path.
    plastic: for those of them that are the weights of BrainPy's STDP, their shape in one trial.
    sizes: of the spiking populations.
    progress: stands in a traced step for the share of the training that is done.
    """

    nodes: dict[str, Any]
    variables: dict[str, Any]
    transient: list[Any]
    spiking: dict[str, Any]
    states: dict[str, StatePlace]
    resetting: str  # How a network of this style resets a state, for messages.

    def __init__(self, net: Any, how: Calling) -> None:
        self.net = net
        self.plastic: dict[str, tuple[int, ...]] = {}
        self.progress = bm.Variable(1.0)
        self.output = how.output
        self.roles = calling.roles(type(net).update, has_input=how.simulated != 0 and not how.assigned)
        self._how = how
        if how.input_unit is not None and "input" not in self.roles:
            raise InputError("The network's update takes no input, so input_unit has no use.")

    @abstractmethod
    def dt(self) -> float | None:
        """The step that the network was built for, if it says."""

    @abstractmethod
    def running(self, dt: float, mode: Mode) -> AbstractContextManager[None]:
        """Set the step and the training flag that the network reads."""

    @abstractmethod
    def shared(self) -> Mapping[str, Any]:
        """What BrainPy offers every layer to read."""

    @abstractmethod
    def reset(self, trials: int) -> None: ...

    @abstractmethod
    def step(self, i: jax.Array, x: Any) -> Any:
        """Call the network."""

    @abstractmethod
    def spikes(self, node: Any) -> Any:
        """What a population has sent."""

    def variables_of(self, holders: list[Any]) -> list[Any]:
        """For each array of these states, the one of ``variables`` that stands for it."""
        return [holder for holder in holders for _ in jax.tree.leaves(holder.value)]

    def offer_dt(self, dt: float) -> None:  # noqa: B027
        """The data asks for this step, which settles it where the network's own signs disagree."""

    @abstractmethod
    def check_dt(self, dt: float, substeps: int) -> None:
        """Refuse to let the network take steps of ``dt``, if a part of it was built for others."""

    def pull(self) -> None:  # noqa: B027
        """Bring ``variables`` up to date, where they are copies of the network's."""

    def push(self) -> None:  # noqa: B027
        """Bring the network up to date, where ``variables`` are copies."""

    def check_carried(self, path: str) -> None:
        """This variable changes in evaluation too, the outputs depend on it, and no reset touches it."""
        owner = self.nodes.get(path.rpartition(".")[0])
        if not is_library(type(owner).__module__) or owner is None:
            raise InputError(
                f"net.{path} changes at every step and is not reset, so one batch would depend on the last. "
                f"{self.resetting} A running statistic must change only while the flag fit is set."
            )

    def voltage(self, node: object) -> str | None:
        """The path of a population's voltage."""
        named = getattr(node, "state", None) if hasattr(node, "voltage_name") else vars(node)
        holders = [named.get(name) for name in (getattr(node, "voltage_name", "V"), "v")]  # type: ignore[union-attr]
        return next((path for holder in holders for path, x in self.states.items() if x.holder is holder), None)

    def read(self, path: str) -> jax.Array:
        """A state's present value: (trials, size), or (1, size) if the trials share it."""
        place = self.states[path]
        values = calling.plain(jax.tree.leaves(place.holder.value)[place.leaf])
        return (
            jnp.moveaxis(values, place.trial_axis or 0, 0).reshape(-1, place.size)
            if values.ndim
            else values.reshape(1, 1)
        )

    def observe(
        self,
        senders: Sequence[Reader],
        states: Sequence[str],
        shape: InputShape,
        i: jax.Array,
        x: jax.Array,
        stimuli: Sequence[tuple[Any, jax.Array]] = (),
    ) -> Observed:
        """Take one step, and read what these ``senders`` give before and after it.

        Each stimulus is a population of ours or a state's path, with the (trials, size) values that are added to it.
        """

        def flat(values: object) -> jax.Array:
            values = as_floats(calling.plain(values))
            rows = values.reshape(len(x), -1) if values.shape[:1] == (len(x),) else values.reshape(1, -1)
            return jnp.broadcast_to(rows, (len(x), rows.shape[1]))

        first = 0
        for path, channels in self._how.assigned:
            self._change(
                path, jnp.broadcast_to(x[:, first : first + channels], (len(x), self.states[path].size)), False
            )
            first += channels
        with ExitStack() as stack:
            for target, values in stimuli:
                if isinstance(target, str):
                    self._change(target, values, adds=True)
                else:
                    stack.enter_context(target.stimulated(values))
            earlier = [flat(read()) for read in senders]
            result = self.step(i, self._with_unit(shape(x)))
        if self._how.simulated is not None and self.output is None and not hasattr(result, "shape"):
            result = jnp.zeros((len(x), 1), bool)  # Like any spikes that are returned, these are not kept.
        is_state = self.output in self.states and not (isinstance(result, Mapping) and self.output in result)
        output = flat(self.read(self.output)) if is_state else calling.plain(calling.chosen(result, self.output))  # type: ignore[arg-type]
        if not isinstance(output, jax.Array) or not output.ndim or len(output) != len(x):
            came = getattr(output, "shape", type(output).__name__)
            raise InputError(f"For {len(x)} trials the network's update must return ({len(x)}, outputs), not {came}.")
        output = flat(output) if output.ndim > 2 else as_floats(output)
        return Observed(output, [flat(read()) for read in senders], [flat(self.read(path)) for path in states], earlier)

    def _arguments(self, i: jax.Array, time: Any, x: Any) -> list[Any]:
        return [{"time": time, "index": i, "input": x}[role] for role in self.roles]

    def _with_unit(self, x: jax.Array) -> Any:
        return x if self._how.input_unit is None else x * self._how.input_unit

    def _change(self, path: str, values: jax.Array, adds: bool) -> None:
        """Add to a state, or set it, in its own unit."""
        holder, leaf, _, trial_axis, _ = self.states[path]
        leaves, structure = jax.tree.flatten(holder.value)
        if not jnp.issubdtype(leaves[leaf].dtype, jnp.floating) or leaves[leaf].size != values.size:
            raise InputError(f"A stimulus is added to floats that each trial has to itself, and {path!r} holds others.")
        rows = jnp.moveaxis(leaves[leaf], trial_axis or 0, 0)
        values = values.reshape(rows.shape).astype(rows.dtype)
        leaves[leaf] = jnp.moveaxis(rows + values if adds else values, 0, trial_axis or 0)
        holder.value = jax.tree.unflatten(structure, leaves)

    def _find_states(self, paths: Mapping[int, str]) -> None:
        """Fill in ``sizes`` and ``states``, given the variables' paths by their ids. It resets the network."""
        shapes = []
        for trials in (2, 3):
            self.reset(trials)
            shapes.append([np.shape(array) for array in arrays_of(self.transient)])
        self.sizes = {name: math.prod(np.shape(calling.plain(self.spikes(x)))[1:]) for name, x in self.spiking.items()}
        self.states = {}
        owners = [(x, *leaf) for x in self.transient for leaf in enumerate(jax.tree.leaves_with_path(x.value))]
        for number, ((holder, leaf, (keys, _)), two, three) in enumerate(zip(owners, *shapes, strict=True)):
            axis = next((i for i, sides in enumerate(zip(two, three, strict=True)) if sides == (2, 3)), None)
            if id(holder) in paths:
                inner = [] if isinstance(holder.value, u.Quantity) else [str(x.key) for x in keys if hasattr(x, "key")]
                size = math.prod(three) // (1 if axis is None else 3)
                self.states[".".join([paths[id(holder)], *inner])] = StatePlace(holder, leaf, number, axis, size)


def in_each_trial(
    step: Callable[[Any], Any], x: Any, states: Sequence[brainstate.State], generators: Sequence[Any]
) -> Any:
    """Take a ``step`` that is written for one trial, where ``x`` and the states have a first axis of trials.

    Each trial gets its own draws from the random ``generators``.
    """
    holders = [*states, *generators]

    def in_one_trial(values: list[Any], x: Any) -> tuple[list[Any], Any]:
        for holder, value in zip(holders, values, strict=True):
            holder.restore_value(value)
        result = step(x)
        return [state.value for state in states], jax.tree.map(_unwrapped, result, is_leaf=_is_wrapped)

    touch(states)
    keys = [jax.random.split(generator.split_key(), len(x)) for generator in generators]
    later_keys = [generator.value for generator in generators]
    values, result = jax.vmap(in_one_trial)([*(state.value for state in states), *keys], x)
    for holder, value in zip(holders, [*values, *later_keys], strict=True):
        holder.restore_value(value)
    return result


def _is_wrapped(value: object) -> bool:
    return isinstance(value, bm.Array)


def _unwrapped(value: Any) -> Any:
    return value.value if _is_wrapped(value) else value


def check_delay(name: str, time: float, length: int, dt: float, substeps: int) -> None:
    """A delay's buffer gets its length when it is built."""
    if time and length and length not in (math.floor(time / dt), math.ceil(time / dt)):
        raise InputError(
            f"The delay of {time:g} ms in {name} was built for dt={time / length:.3g} ms, and would last "
            f"{length * dt:g} ms at dt={dt:g} ms. {advice(time / length, dt * substeps, substeps)}"
        )


def name_of(path: str, node: object) -> str:
    return f"net.{path} ({type(node).__name__})" if path else f"net ({type(node).__name__})"


def advice(built: float, wanted: float, substeps: int) -> str:
    """What to do about a network that was built for one step, in ms, and gets data with another."""
    ratio = round(wanted / built)
    text = f"Build and run it with dt={wanted:g}, as after bm.set_dt({wanted:g}), or bin the data again."
    if ratio >= 1 and ratio != substeps and math.isclose(ratio * built, wanted, rel_tol=0.02):
        text += f" To keep both steps, give the Trainer substeps={ratio}."
    return text

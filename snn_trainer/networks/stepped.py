"""Networks that are run one step at a time, under ``bm.for_loop``."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from numbers import Real
from typing import Any

import brainpy as bp
import brainpy.math as bm
import brainstate
import jax
import jax.numpy as jnp

from ..batch import Batch, as_floats
from ..errors import InputError, warn
from ..layers import context
from ..layers.base import CellLayer
from . import paths
from .driver import Driver

_DEFAULT_DT = 0.1


class SteppedDriver(Driver):
    @abstractmethod
    def _running(self, size: int, training: bool) -> AbstractContextManager[None]:
        """Reset the network for ``size`` trials, and set the step and the training flag."""

    @abstractmethod
    def _step(self, i: jax.Array, x: jax.Array) -> Any: ...

    @abstractmethod
    def _spikes(self, node: Any) -> jax.Array: ...

    @abstractmethod
    def _voltage(self, node: Any) -> jax.Array | None: ...

    def run(self, batch: Batch) -> jax.Array:
        return self._loop(batch, lambda output: output)

    def rasters(self, batch: Batch) -> list[jax.Array]:
        return self._loop(batch, lambda _: [self._flat_spikes(node) for node in self.spiking.values()])

    def traces(self, batch: Batch) -> list[tuple[jax.Array, jax.Array | None]]:
        return self._loop(batch, lambda _: [(self._flat_spikes(n), self._voltage(n)) for n in self.spiking.values()])

    def _flat_spikes(self, node: Any) -> jax.Array:
        spikes = as_floats(self._spikes(node))
        return spikes.reshape(len(spikes), -1)

    def _loop(self, batch: Batch, keep: Callable[[jax.Array], Any]) -> Any:
        settings = context.current()
        chunking, layers = settings.chunking, list(self.spiking.values())
        entry = [variable.value for variable in self.transient]
        for variable, value in zip(self.transient, entry, strict=True):
            variable.value = (
                value  # A delay's reset bypasses state tracking, and would leak a tracer unless seen first.
            )
        with self._running(batch.size, training=settings.keys is not None):
            counts = brainstate.ShortTermState([jnp.zeros_like(self._flat_spikes(layer)) for layer in layers])

            def step(i: jax.Array, x: jax.Array) -> Any:
                def while_alive(values: jax.Array) -> jax.Array:
                    return jnp.where((i < batch.lengths).reshape(-1, *[1] * (values.ndim - 1)), values, 0)

                output = _checked_output(self._step(i, while_alive(as_floats(x).astype(self.dtype))), batch.size)
                fired = (while_alive(self._flat_spikes(layer)) for layer in layers)
                counts.value = [count + spikes for count, spikes in zip(counts.value, fired, strict=True)]
                return jax.tree.map(while_alive, keep(output))

            def chunk(times: jax.Array, xs: jax.Array) -> Any:
                for variable in self.transient:
                    variable.value = jax.tree.map(lambda value: chunking.carried(value, times[0]), variable.value)
                return bm.for_loop(step, (times, xs))

            times, size = jnp.arange(batch.steps, dtype=jnp.int32), chunking.size(batch.steps)
            inputs = batch._inputs if isinstance(batch._inputs, jax.Array) else batch.inputs
            if size == batch.steps:
                kept = bm.for_loop(step, (times, inputs))
            else:
                parts = chunking.split(inputs)
                times = jnp.arange(len(parts) * size, dtype=jnp.int32).reshape(-1, size)
                kept = bm.for_loop(brainstate.transform.checkpoint(chunk) if chunking.remat else chunk, (times, parts))
                kept = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: batch.steps], kept)
        settings.counts.update(zip(map(id, layers), counts.value, strict=True))
        # The state's shape on entry is part of the compile key, so it leaves as it came.
        for variable, value in zip(self.transient, entry, strict=True):
            variable.value = value
        return kept


def _checked_output(output: Any, size: int) -> jax.Array:
    output = getattr(output, "value", output)
    if not isinstance(output, jax.Array) or output.ndim not in (1, 2) or len(output) != size:
        came = getattr(output, "shape", type(output).__name__)
        raise InputError(f"For {size} trials the network's update must return ({size}, outputs), not {came}.")
    return as_floats(output)


class BrainPyDriver(SteppedDriver):
    def __init__(self, net: bp.DynamicalSystem) -> None:
        super().__init__(net)
        everything = self._survey()
        integrators = (vars(node).get("integral") for node in self.nodes.values())
        self._built_with = [dt for integrator in integrators if isinstance(dt := getattr(integrator, "dt", None), Real)]
        self._check_modes()
        self._check_containers()
        before = {path: variable.value for path, variable in everything.items()}
        net.reset(2)  # Whatever this touches is the state of a trial.
        reset = {path for path, variable in everything.items() if variable.value is not before[path]}
        self._check_resets(everything, reset)
        self.transient = [everything[path] for path in everything if path in reset]
        self.variables = {path: variable for path, variable in everything.items() if path not in reset}
        self._warned: set[str] = set()
        for path in reset:
            everything[path].value = before[path]

    def _own_dt(self) -> float | None:
        own = getattr(self.net, "dt", None)
        if isinstance(own, Real):
            return float(own)
        # BrainPy's default is no sign of what the user meant: it is back as soon as a training_environment ends.
        return next((float(dt) for dt in (bm.get_dt(), *self._built_with) if dt != _DEFAULT_DT), None)

    @contextmanager
    def _running(self, size: int, training: bool) -> Iterator[None]:
        before = {name: bp.share.load(name, default) for name, default in (("fit", False), ("i", 0), ("t", 0.0))}
        before["dt"] = bm.get_dt()
        bp.share.save(dt=self.dt, fit=training)
        try:
            self.net.reset(size)
            values = {path: variable.value for path, variable in self.variables.items()}
            yield
            self._check_leftovers([path for path, value in values.items() if self.variables[path].value is not value])
        finally:
            bp.share.save(**before)

    def _step(self, i: jax.Array, x: jax.Array) -> Any:
        if not (self.net.before_updates or self.net.after_updates):
            return self.net.step_run(i, x)
        bp.share.save(i=i, t=i * self.dt)  # step_run would skip the top object's hooks, which advance its delays.
        output = self.net(x)
        bp.clear_input(self.net)
        return output

    def _spikes(self, node: Any) -> jax.Array:
        return node.spike.value

    def _voltage(self, node: Any) -> jax.Array | None:
        voltage = (
            node.state.get("v", next(iter(node.state.values()))) if isinstance(node, CellLayer) else vars(node).get("V")
        )
        return voltage.value.reshape(len(voltage.value), -1) if isinstance(voltage, bm.Variable) else None

    def _check_modes(self) -> None:
        for path, node in self.nodes.items():
            holds_numbers = any(isinstance(value, bm.Variable) for value in vars(node).values()) or hasattr(node, "W")
            built_in = type(node).__module__.startswith("brainpy.")
            if built_in and holds_numbers and isinstance(getattr(node, "mode", None), bm.NonBatchingMode):
                message = (
                    f"{_name(path, node)} was built outside training mode, so it {{}}. "
                    "Build the network inside `with bm.training_environment():`."
                )
                if not isinstance(node, bp.dnn.Layer):
                    raise InputError(message.format("cannot run a batch of trials"))
                warn(message.format("has no train vars"))

    def _check_containers(self) -> None:
        tracked = set(map(id, paths.parts(self.net).values()))
        for path, part in paths.parts(self.net, plain_containers=True).items():
            if id(part) not in tracked and isinstance(part, bm.Variable) and ".refs." not in f".{path}":
                raise InputError(
                    f"net.{path} is held in a plain list, tuple or dict, where BrainPy neither trains nor resets it. "
                    "Use bm.NodeList or bm.NodeDict for layers, and bm.VarList or bm.VarDict for variables."
                )

    def _check_resets(self, everything: dict[str, Any], reset: set[str]) -> None:
        for path, variable in everything.items():
            if path in reset and isinstance(variable, bm.TrainVar):
                raise InputError(f"net.{path} is a TrainVar, but reset_state overwrites it before every batch.")
            if path not in reset and getattr(variable, "batch_axis", None) is not None:
                raise InputError(
                    f"net.{path} has a batch axis, but net.reset leaves it alone, so it would carry over from one "
                    "batch to the next. Set it in a reset_state(self, batch_size) method of the layer that owns it."
                )

    def _check_leftovers(self, written: list[str]) -> None:
        for path in set(written) - self._warned:
            owner = self.nodes.get(path.rpartition(".")[0])
            if not type(owner).__module__.startswith("brainpy."):
                self._warned.add(path)
                warn(
                    f"net.{path} changes as the network runs and is not reset, so it carries over from batch to "
                    "batch. Unless it is a running statistic, set it in reset_state(self, batch_size)."
                )


def _name(path: str, node: Any) -> str:
    return f"net{'.' * bool(path)}{path} ({type(node).__name__})"

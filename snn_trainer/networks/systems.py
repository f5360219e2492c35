"""Networks in BrainPy's usual style, which are ``bp.DynamicalSystem`` objects."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

import brainpy as bp
import brainpy.math as bm
import brainstate
import jax

from ..errors import InputError, warn
from . import paths
from .mode import Mode
from .own.substeps import advice
from .population import Population
from .relays import Dropout
from .stepped import SteppedDriver

_DEFAULT_DT = 0.1
_NOT_NOISE = (Dropout, bp.dnn.Dropout, bp.dnn.normalization.BatchNorm)


class BrainPyDriver(SteppedDriver):
    def _find_parts(self) -> None:
        parts = paths.parts(self.net)
        self.nodes = {path: part for path, part in parts.items() if isinstance(part, bm.BrainPyObject)}
        self.spiking = {
            path or "net": node for path, node in self.nodes.items() if isinstance(vars(node).get("spike"), bm.Variable)
        }
        everything = {
            path: variable
            for path, variable in paths.variables(self.net).items()
            if not isinstance(variable, brainstate.random.RandomState)  # Its draws follow from the Trainer's seed.
        }
        integrators = (vars(node).get("integral") for node in self.nodes.values())
        steps = (getattr(integrator, "dt", None) for integrator in integrators)
        self._built_with = [float(dt) for dt in steps if isinstance(dt, Real)]
        self._built_with += [node.built_dt for node in self.nodes.values() if isinstance(node, Population)]
        self._warned: set[str] = set()
        self._check_modes()
        self._check_containers()
        before = {path: variable.value for path, variable in everything.items()}
        self.net.reset(2)  # Whatever this touches is the state of a trial.
        reset = {path for path, variable in everything.items() if variable.value is not before[path]}
        self._check_resets(everything, reset)
        self.transient = [everything[path] for path in everything if path in reset]
        self.variables = {path: variable for path, variable in everything.items() if path not in reset}
        for path in reset:
            everything[path].value = before[path]

    def _network_dt(self) -> float | None:
        own = getattr(self.net, "dt", None)
        if isinstance(own, Real):
            return float(own)
        # BrainPy's default is no sign of what the user meant: it is back as soon as a training_environment ends.
        return next((float(dt) for dt in (bm.get_dt(), *self._built_with) if dt != _DEFAULT_DT), None)

    def _check_dt(self, dt: float) -> None:
        """A delay's buffer gets its length when it is built, and an integrator its default step."""
        for path, node in self.nodes.items():
            is_users = not type(node).__module__.startswith(("brainpy.", "snn_trainer."))
            for name, value in vars(node).items() if is_users and path not in self._warned else ():
                if isinstance(value, bp.integrators.Integrator) and not math.isclose(value.dt, dt, rel_tol=1e-6):
                    self._warned.add(path)
                    warn(
                        f"The integrator {name} of {_name(path, node)} was built for dt={value.dt:g} ms, and takes "
                        f"such steps unless its call passes dt={dt:g}. "
                        + advice(value.dt, dt * self.substeps, self.substeps)
                    )
            if isinstance(node, bp.delay.Delay) and node.max_length and node.max_time:
                steps = node.max_time / dt
                if node.max_length in (math.floor(steps), math.ceil(steps)):
                    continue
                built = node.max_time / node.max_length
                raise InputError(
                    f"The delay of {node.max_time:g} ms in {_name(path, node)} was built for dt={built:.3g} ms, "
                    f"and would last {node.max_length * dt:g} ms at dt={dt:g} ms. "
                    + advice(built, dt * self.substeps, self.substeps)
                )

    @contextmanager
    def _running(self, mode: Mode) -> Iterator[None]:
        unset = {"fit": False, "noise": False, "i": 0, "t": 0.0}
        before = {name: bp.share.load(name, value) for name, value in unset.items()} | {"dt": bm.get_dt()}
        # Users turn their noise on by "fit", but so do some layers that are not noise.
        is_fit = mode.training or (mode.noise and not any(isinstance(x, _NOT_NOISE) for x in self.nodes.values()))
        bp.share.save(dt=self.dt / self.substeps, fit=is_fit, noise=mode.noisy)
        try:
            yield
        finally:
            bp.share.save(**before)

    def _reset(self, trials: int) -> None:
        self.net.reset(trials)

    def _step(self, i: jax.Array, x: jax.Array) -> Any:
        if not (self.net.before_updates or self.net.after_updates):
            return self.net.step_run(i, x)
        bp.share.save(i=i, t=i * bm.get_dt())  # step_run would skip the top object's hooks, which advance its delays.
        output = self.net(x)
        bp.clear_input(self.net)
        return output

    def _spikes(self, node: Any) -> jax.Array:
        return node.spike.value

    def _voltage(self, node: Any) -> jax.Array | None:
        state = vars(node).get("state")  # Our own layers keep theirs by name.
        if isinstance(state, bm.VarDict) and state:
            return state.get("v", next(iter(state.values()))).value
        named = (vars(node).get(name) for name in ("V", "v"))
        return next((x.value for x in named if isinstance(x, bm.Variable) and x.shape == node.spike.shape), None)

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

    def _check_written(self, holders: list[Any]) -> None:
        written = {path for path, variable in self.variables.items() if any(variable is held for held in holders)}
        for path in written - self._warned:
            owner = self.nodes.get(path.rpartition(".")[0])
            if not type(owner).__module__.startswith("brainpy."):
                self._warned.add(path)
                warn(
                    f"net.{path} changes as the network runs and is not reset, so it carries over from batch to "
                    "batch. Unless it is a running statistic, set it in reset_state(self, batch_size)."
                )


def _name(path: str, node: Any) -> str:
    return f"net.{path} ({type(node).__name__})" if path else f"net ({type(node).__name__})"

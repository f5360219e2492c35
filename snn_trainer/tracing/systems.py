"""Networks in BrainPy's usual style, which are ``bp.DynamicalSystem`` objects."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Real
from typing import Any

import brainpy as bp
import brainpy.math as bm
import brainstate
import jax
import jax.numpy as jnp

from ..errors import InputError
from ..networks import Network, paths
from ..networks.mode import Mode
from ..networks.population import Population
from ..networks.relays import Dropout
from .calling import Calling
from .naming import authors_path
from .style import Style, check_delay, name_of

_DEFAULT_DT = 0.1
_NOT_NOISE = (Dropout, bp.dnn.Dropout, bp.dnn.normalization.BatchNorm)


class SystemStyle(Style):
    resetting = "Set it in reset_state(self, batch_size)."

    def __init__(self, net: bp.DynamicalSystem, how: Calling) -> None:
        super().__init__(net, how)
        self._survey()
        self._check_modes()
        self._check_containers()
        before = {variable: variable.value for variable in paths.variables(net).values()}
        self._make_states()
        everything = {
            path: variable
            for path, variable in paths.variables(net).items()
            if not isinstance(variable, brainstate.random.RandomState)  # Its draws follow from the Trainer's seed.
        }
        made = {path: variable.value for path, variable in everything.items()}
        self.reset(2)  # Whatever this touches is the state of a trial.
        reset = {path for path, variable in everything.items() if variable.value is not made[path]}
        self.transient = [everything[path] for path in everything if path in reset]
        self.variables = {path: variable for path, variable in everything.items() if path not in reset}
        self._find_spiking()
        self._find_states(self._state_paths(everything))
        for variable, value in before.items():
            variable.restore_value(value)
        self._check_resets(everything, reset)

    def _survey(self) -> None:
        self.nodes = _nodes(self.net)
        self._built_with = _built_with(self.nodes)
        self._overruled: tuple[float, float] | None = None  # BrainPy's global step, and the one that is used instead.

    def _find_spiking(self) -> None:
        self.spiking = {
            authors_path(path) or "net": node
            for path, node in self.nodes.items()
            if isinstance(spike := vars(node).get("spike"), bm.Variable) and not isinstance(spike, bm.VariableView)
        }

    def dt(self) -> float | None:
        settled = self._overruled[1] if self._overruled and self._overruled[0] == bm.get_dt() else None
        return _dt(self.net, self._built_with, settled)

    def offer_dt(self, dt: float) -> None:
        if (
            not self._overruled
            and self._built_with
            and all(math.isclose(dt, x, rel_tol=1e-6) for x in self._built_with)
        ):
            self._overruled = bm.get_dt(), self._built_with[0]

    def check_dt(self, dt: float, substeps: int) -> None:
        for path, node in self.nodes.items():
            if isinstance(node, bp.delay.Delay):
                check_delay(name_of(path, node), node.max_time, node.max_length, dt, substeps)

    @contextmanager
    def running(self, dt: float, mode: Mode) -> Iterator[None]:
        unset = {"fit": False, "noise": False, "progress": False, "i": 0, "t": 0.0}
        before = {name: bp.share.load(name, value) for name, value in unset.items()} | {"dt": bm.get_dt()}
        # Users turn their noise on by "fit", but so do some layers that are not noise.
        is_fit = mode.training or (mode.noise and not any(isinstance(x, _NOT_NOISE) for x in self.nodes.values()))
        bp.share.save(dt=dt, fit=is_fit, noise=mode.noisy, progress=mode.training and self.progress)
        try:
            with ExitStack() as stack:
                for path, node in self.nodes.items():
                    if isinstance(node, bp.integrators.Integrator) and not math.isclose(node.dt, dt, rel_tol=1e-6):
                        stack.enter_context(_insisting_on_dt(path, node, dt))
                yield
        finally:
            bp.share.save(**before)

    def shared(self) -> Mapping[str, Any]:
        return bp.share.get_shargs()

    def reset(self, trials: int) -> None:
        # BrainPy's recurrent cells draw their trained first state again in each reset, and so would never learn it.
        cells = [(node, node.state2train.value) for node in self.nodes.values() if _trains_first_state(node)]
        self.net.reset(trials)
        for node, first in cells:
            node.state2train.value = first
            node.state.value = jnp.broadcast_to(first, node.state.shape)

    def step(self, i: jax.Array, x: Any) -> Any:
        time = i * bm.get_dt()
        arguments = self._arguments(i, time, x)
        if not (self.net.before_updates or self.net.after_updates):
            return self.net.step_run(i, *arguments)
        bp.share.save(i=i, t=time)  # step_run would skip the top object's hooks, which advance its delays.
        output = self.net(*arguments)
        bp.clear_input(self.net)
        return output

    def spikes(self, node: bp.DynamicalSystem) -> jax.Array:
        return (node.last_output if isinstance(node, Population) else node.spike).value

    def _make_states(self) -> None:
        """Some networks have no state until their first reset, and may then give it no batch axis."""
        known = {(path, name) for path, node in self.nodes.items() for name in vars(node)}
        self.reset(2)
        for path, node in self.nodes.items():
            for name, value in vars(node).items():
                is_new = (path, name) not in known and isinstance(value, bm.Variable)
                if is_new and value.batch_axis is None and value.shape[:1] == (2,):
                    vars(node)[name] = bm.Variable(value.value, batch_axis=0)

    def _state_paths(self, variables: Mapping[str, Any]) -> dict[int, str]:
        """The states of our own populations are named after their cell's, as in a Network."""
        named = {id(variable): authors_path(path) for path, variable in variables.items()}
        for path, node in self.nodes.items():  # A projection's synapses may be kept by the population that they reach.
            synapses = getattr(node, "refs", {}).get("syn") if isinstance(node, bp.Projection) else None
            for name, variable in paths.variables(synapses).items():
                if "._" in named.get(id(variable), ""):
                    named[id(variable)] = f"{authors_path(path)}.syn.{name}"
        ours = {authors_path(path): node for path, node in self.nodes.items() if isinstance(node, Population)}
        if isinstance(self.net, Network):
            ours = dict(self.net.populations)
        for name, population in ours.items():
            named.pop(id(population.last_output), None)
            named.pop(id(population._fired), None)
            named |= {id(x): f"{name}.{state}".removeprefix(".") for state, x in population.state.items()}
        return named

    def _check_modes(self) -> None:
        for path, node in self.nodes.items():
            holds_numbers = any(isinstance(value, bm.Variable) for value in vars(node).values()) or hasattr(node, "W")
            built_in = type(node).__module__.startswith("brainpy.")
            if built_in and holds_numbers and isinstance(getattr(node, "mode", None), bm.NonBatchingMode):
                lack = "has no train vars" if isinstance(node, bp.dnn.Layer) else "cannot run a batch of trials"
                raise InputError(
                    f"{name_of(path, node)} was built outside training mode, so it {lack}. Build the network inside "
                    "`with bm.training_environment():`. A layer that is to stay fixed takes mode=bm.batching_mode."
                )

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


def built_dt(net: bp.DynamicalSystem) -> float | None:
    """The step that a network was built for, if it says."""
    return _dt(net, _built_with(_nodes(net)), None)


def _dt(net: bp.DynamicalSystem, built_with: list[float], settled: float | None) -> float | None:
    own = getattr(net, "dt", None)
    if isinstance(own, Real):
        return float(own)
    # BrainPy's default is no sign of what the user meant: it is back as soon as a training_environment ends.
    return settled or next((float(dt) for dt in (bm.get_dt(), *built_with) if dt != _DEFAULT_DT), None)


def _nodes(net: bp.DynamicalSystem) -> dict[str, Any]:
    return {path: part for path, part in paths.parts(net).items() if isinstance(part, bm.BrainPyObject)}


def _built_with(nodes: Mapping[str, Any]) -> list[float]:
    steps = (getattr(vars(node).get("integral"), "dt", None) for node in nodes.values())
    integrators = [float(dt) for dt in steps if isinstance(dt, Real)]
    return integrators + [node.built_dt for node in nodes.values() if isinstance(node, Population)]


def _trains_first_state(node: object) -> bool:
    is_brainpys = type(node).reset_state.__module__.startswith("brainpy.") if hasattr(node, "reset_state") else False  # type: ignore[attr-defined]
    return is_brainpys and isinstance(vars(node).get("state2train"), bm.Variable)


@contextmanager
def _insisting_on_dt(path: str, integrator: bp.integrators.Integrator, dt: float) -> Iterator[None]:
    """An integrator takes the step that it was built with, unless its call passes one."""

    def integral(*args: Any, **arguments: Any) -> Any:
        if "dt" not in arguments:
            raise InputError(
                f"The integrator net.{path} was built for dt={integrator.dt:g} ms, and would take such steps while the "
                f"network runs at dt={dt:g} ms. Build it with dt={dt:g}, or pass dt= to its call."
            )
        return own(*args, **arguments)

    own = integrator.integral
    integrator.integral = integral
    try:
        yield
    finally:
        integrator.integral = own

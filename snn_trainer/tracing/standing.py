"""Networks that are written for one trial, simulated from the state in which they stand.

Such a network need have no reset and no training mode. Its state is whatever its step changes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import brainpy as bp
import brainpy.math as bm
import brainstate
import brainunit as u
import jax
import jax.numpy as jnp
import numpy as np

from ..errors import InputError
from ..networks import paths
from ..networks.mode import Mode
from . import calling
from .calling import Calling
from .modules import ModuleStyle
from .naming import follow, module_parts
from .style import Style, in_each_trial
from .systems import SystemStyle
from .tracer import in_its_shape


class Standing(Style):
    """What both of BrainPy's styles share."""

    def reset(self, trials: int) -> None:
        for state, value in zip(self.transient, self._first, strict=True):
            state.restore_value(jax.tree.map(partial(_for_each, trials), value))

    def _stand(self, step: Callable[[jax.Array, Any], Any], also: Sequence[Any] = ()) -> list[Any]:
        """Find what one ``step`` changes, and note the present values of that and of ``also``."""
        assigned = [follow(self.net, path) for path, _ in self._how.assigned]
        for state, (path, _) in zip(assigned, self._how.assigned, strict=True):
            if not isinstance(state, brainstate.State):
                raise InputError(f"inputs names {path!r}, which is no variable of the network.")

        def traced(shape: calling.InputShape) -> brainstate.transform.StatefulFunction:
            function = brainstate.transform.StatefulFunction(lambda i, x: step(i, self._with_unit(shape(x)[0])))
            function.make_jaxpr(np.int32(0), x)
            return function.get_state_trace(np.int32(0), x)

        x = np.zeros((1, self._how.simulated or self._how.channels or 1), jnp.result_type(float))
        _, trace = in_its_shape(calling.input_shapes(x.shape[1], None), x, traced)
        changed = {id(state): state for state in (*trace.get_write_states(), *assigned, *also)}.values()
        self._generators = [state for state in changed if isinstance(state, brainstate.random.RandomState)]
        states: list[Any] = [x for x in changed if not isinstance(x, brainstate.random.RandomState | bm.VariableView)]
        self._first = [jax.tree.map(np.asarray, state.value) for state in states]
        return states


class StandingSystem(Standing, SystemStyle):
    """BrainPy's STDP takes one trial, so a network with it is run in this way even if it has a batch axis.

    A train var that the step changes is where each trial's own copy of it starts.
    """

    def __init__(self, net: bp.DynamicalSystem, how: Calling) -> None:
        Style.__init__(self, net, how)
        self._survey()
        plastic = [x for node in self.nodes.values() if _is_stdp(node) for x in _weights_in_variables(node.comm)]
        everything = paths.variables(net)
        batched = [
            x for x in paths.parts(net, plain_containers=True).values() if getattr(x, "batch_axis", None) is not None
        ]
        with _kept(batched):
            for variable in batched:
                variable.restore_value(jnp.take(variable.value, 0, variable.batch_axis))
            with self.running(how.dt or self.dt() or bm.get_dt(), Mode(noise=True)):
                changed = self._stand(partial(SystemStyle.step, self), batched)
        self._copies = {x: brainstate.ShortTermState(x.value) for x in changed if isinstance(x, bm.TrainVar)}
        self._changed = changed
        self.transient = [self._copies.get(state, state) for state in changed]
        passing = set(map(id, (*self.transient, *self._generators)))
        self.variables = {path: variable for path, variable in everything.items() if id(variable) not in passing}
        self._find_spiking()
        self.spiking = {name: node for name, node in self.spiking.items() if id(node.spike) in passing}
        named = self._state_paths(everything)
        with _kept(self.transient):
            self._find_states(named | {id(copy): named[id(x)] for x, copy in self._copies.items() if id(x) in named})
        self.plastic = {named[id(x)]: x.shape for x in plastic if named.get(id(x)) in self.states}

    def reset(self, trials: int) -> None:
        super().reset(trials)
        for variable, copy in self._copies.items():
            copy.restore_value(jnp.broadcast_to(variable.value, (trials, *variable.shape)))

    def step(self, i: jax.Array, x: Any) -> Any:
        with _kept(list(self._copies)):
            for variable, copy in self._copies.items():
                variable.restore_value(copy.value)
            result = in_each_trial(partial(super().step, i), x, self._changed, self._generators)
            for variable, copy in self._copies.items():
                copy.value = variable.value
        return result


class StandingModule(Standing, ModuleStyle):
    """Its states have been made, by ``made_states``."""

    def __init__(self, net: brainstate.nn.Module, how: Calling) -> None:
        Style.__init__(self, net, how)
        self._mirrors = []
        with brainstate.environ.context(dt=(self.dt() or how.dt or bm.get_dt()) * u.ms):
            known = self._survey()
            with self.running(self.dt(), Mode(noise=True)):  # type: ignore[arg-type]
                changed = self._stand(self._call)
            self._mirror(changed)
            with _kept(self.transient):
                self._find_states(known)

    def step(self, i: jax.Array, x: Any) -> Any:
        return in_each_trial(partial(self._call, i), x, self.transient, self._generators)


def has_stdp(net: Any) -> bool:
    return isinstance(net, bp.DynamicalSystem) and any(map(_is_stdp, paths.parts(net).values()))


def _is_stdp(node: object) -> bool:
    return isinstance(node, bp.dyn.STDP_Song2000)


def _weights_in_variables(layer: Any) -> Iterator[bm.Variable]:
    """Weights that are no variable are put into one, as BrainPy's STDP does in its first step."""
    for name in vars(layer).keys() & {"W", "weight"}:
        if np.ndim(weights := vars(layer)[name]):
            if not isinstance(weights, bm.Variable):
                setattr(layer, name, bm.Variable(weights))
            yield getattr(layer, name)


def has_batch_axis(net: Any) -> bool:
    """For a module, once its states have been made for no batch: whether they have such an axis all the same."""
    if isinstance(net, bp.DynamicalSystem):
        variables = paths.variables(net).values()
        is_batched = isinstance(net.mode, bm.BatchingMode)
        return is_batched or any(getattr(variable, "batch_axis", None) is not None for variable in variables)
    shapes = [
        np.shape(x) for state in net.states(brainstate.HiddenState).values() for x in jax.tree.leaves(state.value)
    ]
    return not shapes or all(len(shape) > 1 and shape[0] == 1 for shape in shapes)


@contextmanager
def made_states(net: brainstate.nn.Module, dt: float, seed: int) -> Iterator[None]:
    """Within this a module has its states for one trial: those that it has already, or else new ones from the seed."""
    before = module_parts(net)
    attributes = [(x, dict(vars(x))) for x in before.values() if not isinstance(x, brainstate.State)]
    with _kept([x for x in (*before.values(), brainstate.random.DEFAULT) if isinstance(x, brainstate.State)]):
        present = {path: x.value for path, x in before.items() if isinstance(x, brainstate.State)}
        try:
            brainstate.random.DEFAULT.value = jax.random.key(seed)
            with brainstate.environ.context(dt=dt * u.ms):
                _init_states(net)
            for path, state in module_parts(net).items():
                if path in present and _shapes(present[path]) == _shapes(state.value):
                    state.restore_value(present[path])
            yield
        finally:
            for node, own in attributes:
                vars(node).update(own)


def _init_states(net: brainstate.nn.Module) -> None:
    try:
        brainstate.nn.init_all_states(net)
    except TypeError as error:
        if "batch_size" not in str(error):
            raise
        brainstate.nn.init_all_states(net, batch_size=1)


def _shapes(value: object) -> list[tuple[int, ...]]:
    return list(map(np.shape, jax.tree.leaves(value)))


@contextmanager
def _kept(states: list[Any]) -> Iterator[None]:
    entry = [state.value for state in states]
    try:
        yield
    finally:
        for state, value in zip(states, entry, strict=True):
            state.restore_value(value)


def _for_each(trials: int, values: np.ndarray) -> jax.Array:
    """Values that are all the same stay one number, so that a delay can be seen to start empty."""
    is_even = values.size and (values == values.flat[0]).all()
    return jnp.broadcast_to(values.flat[0] if is_even else values, (trials, *values.shape))

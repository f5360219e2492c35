"""Networks in the ``brainpy.state`` style, which are ``brainstate.nn.Module`` objects."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import brainpy.math as bm
import brainstate
import brainunit as u
import jax
import jax.numpy as jnp
import numpy as np

from ..networks.mode import Mode
from .calling import Calling
from .naming import module_parts
from .step import arrays_of
from .style import Style, check_delay, in_each_trial, name_of

_NOT_NOISE = re.compile("Dropout|BatchNorm")  # These have no common base.
_GENERATOR = brainstate.random.RandomState


class ModuleStyle(Style):
    """BrainPy's optimisers take only TrainVars, so each array of the module's parameters is mirrored in one.

    A module whose states have no batch axis is written for one trial, and is mapped over the batch.
    """

    resetting = "Make it a brainstate.HiddenState, in init_state."

    def __init__(self, net: brainstate.nn.Module, how: Calling) -> None:
        super().__init__(net, how)
        with brainstate.environ.context(dt=(self.dt() or how.dt or bm.get_dt()) * u.ms):
            self._is_for_one_trial = _is_for_one_trial(net)
            brainstate.nn.init_all_states(net, **self._batch(1))
            paths = self._survey()
            self._mirror([x for x in net.states().values() if not isinstance(x, brainstate.LongTermState)])
            self._find_states(paths)
            self.reset(1)

    def _survey(self) -> dict[int, str]:
        """Find the nodes, and return the paths of all parts by their ids."""
        parts = module_parts(self.net)
        self.nodes = {path: part for path, part in parts.items() if not isinstance(part, brainstate.State)}
        self.spiking = {path or "net": node for path, node in self.nodes.items() if _fires(node)}
        self._slots = [
            (x, name, own) for x in self.nodes.values() for name, own in vars(x).items() if _holds_a_trials_state(own)
        ]
        return {id(part): path for path, part in parts.items()}

    def _mirror(self, transient: list[brainstate.State]) -> None:
        self.variables = {}
        self.transient = [state for state in transient if not isinstance(state, brainstate.random.RandomState)]
        self._mirrors: list[tuple[brainstate.State, list[Any]]] = []
        for path, state in self.net.states().items():
            if isinstance(state, brainstate.random.RandomState) or any(state is other for other in transient):
                continue  # A generator's draws follow from the Trainer's seed.
            kind = bm.TrainVar if isinstance(state, brainstate.ParamState) else bm.Variable
            leaves = jax.tree.leaves_with_path(state.value)
            names = [_dotted([*path, *(k.key for k in keys if hasattr(k, "key"))]) for keys, _ in leaves]
            arrays = [jnp.asarray(np.asarray(leaf)) for _, leaf in leaves]
            mirrors = dict(zip(names, map(kind, arrays), strict=True))
            self.variables.update(mirrors)
            self._mirrors.append((state, list(mirrors.values())))
        self.push()  # A parameter that was a Python number is an array from now on.

    def pull(self) -> None:
        for state, mirrors in self._mirrors:
            for mirror, leaf in zip(mirrors, jax.tree.leaves(state.value), strict=True):
                mirror.value = leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf, mirror.dtype)

    def push(self) -> None:
        for state, mirrors in self._mirrors:
            state.value = jax.tree.unflatten(jax.tree.structure(state.value), [mirror.value for mirror in mirrors])

    def dt(self) -> float | None:
        dt = brainstate.environ.all().get("dt")
        return None if dt is None else _in_ms(dt)

    def check_dt(self, dt: float, substeps: int) -> None:
        for path, node in self.nodes.items():
            if isinstance(node, brainstate.nn.Delay):
                every = getattr(node, "update_every", None)
                if every is None:
                    check_delay(name_of(path, node), _in_ms(node.max_time), node.max_length - 1, dt, substeps)
                else:
                    check_delay(name_of(path, node), _in_ms(every), node.update_every_step, dt, substeps)

    @contextmanager
    def running(self, dt: float, mode: Mode) -> Iterator[None]:
        entry = [state.value for state, _ in self._mirrors]
        self.push()
        # A later init_all_states, by the user or by another Trainer, has given the network other states than ours.
        theirs = [vars(node)[name] for node, name, _ in self._slots]
        for node, name, own in self._slots:
            vars(node)[name] = own
        # Users turn their noise on by "fit", but so do some layers that are not noise.
        has_others = any(_NOT_NOISE.search(kind.__name__) for node in self.nodes.values() for kind in type(node).mro())
        is_fit = mode.training or (mode.noise and not has_others)
        try:
            with brainstate.environ.context(dt=dt * u.ms, fit=is_fit, noise=mode.noisy):
                yield
            for state, mirrors in self._mirrors:
                if not isinstance(state, brainstate.ParamState):
                    for mirror, leaf in zip(mirrors, jax.tree.leaves(state.value), strict=True):
                        mirror.value = leaf
        finally:
            for (state, _), value in zip(self._mirrors, entry, strict=True):
                state.value = value
            for (node, name, _), present in zip(self._slots, theirs, strict=True):
                vars(node)[name] = present

    def shared(self) -> Mapping[str, Any]:
        return brainstate.environ.all()

    def reset(self, trials: int) -> None:
        """By ``init_state`` where there is no ``reset_state`` to match. A state that is made anew keeps its object."""
        lasting = [
            (x, name, own)
            for x in self.nodes.values()
            for name, own in vars(x).items()
            if isinstance(own, brainstate.LongTermState)
        ]
        try:
            for node in filter(_lacks_reset, self.nodes.values()):
                node.init_state(**self._batch(trials))
            brainstate.nn.reset_all_states(self.net, **self._batch(trials))
        finally:
            for node, name, before in [*self._slots, *lasting]:
                if (after := vars(node)[name]) is not before:
                    vars(node)[name] = before
                    for old, new in zip(_states_in(before), _states_in(after), strict=True):
                        if not isinstance(old, brainstate.LongTermState):
                            old.value = new.value
        for state in self.transient if self._is_for_one_trial else ():
            state.value = jax.tree.map(lambda x: jnp.broadcast_to(x, (trials, *jnp.shape(x))), state.value)

    def _batch(self, trials: int) -> dict[str, int]:
        return {} if self._is_for_one_trial else {"batch_size": trials}

    def variables_of(self, holders: list[Any]) -> list[Any]:
        mirrors = {id(state): own for state, own in self._mirrors}
        return [x for holder in holders for x in mirrors.get(id(holder), [None] * len(jax.tree.leaves(holder.value)))]

    def step(self, i: jax.Array, x: Any) -> Any:
        if not self._is_for_one_trial:
            return self._call(i, x)
        generators = {id(x): x for x in (brainstate.random.DEFAULT, *self.net.states(_GENERATOR).values())}
        return in_each_trial(partial(self._call, i), x, self.transient, list(generators.values()))

    def _call(self, i: jax.Array, x: Any) -> Any:
        time = i * brainstate.environ.get_dt()
        with brainstate.environ.context(i=i, t=time):
            return self.net(*self._arguments(i, time, x))

    def spikes(self, node: brainstate.nn.Module) -> Any:
        return node.spike if isinstance(vars(node).get("spike"), brainstate.State) else node.get_spike()


def _is_for_one_trial(net: brainstate.nn.Module) -> bool:
    shapes = []
    for trials in (2, 3):
        try:
            brainstate.nn.init_all_states(net, batch_size=trials)
        except TypeError as error:
            if "batch_size" not in str(error):
                raise
            return True
        shapes.append([np.shape(x) for x in arrays_of(list(net.states(brainstate.HiddenState).values()))])
    # The delay that a prefetch makes has no right place for a batch axis.
    has_prefetch = any(isinstance(node, brainstate.nn.StateWithDelay) for node in net.nodes().values())
    return has_prefetch or any(two == three != () for two, three in zip(*shapes, strict=True))


def _fires(node: object) -> bool:
    if isinstance(vars(node).get("spike"), brainstate.State):
        return True
    try:
        return node.get_spike() is not None  # type: ignore[attr-defined]
    except (AttributeError, NotImplementedError, TypeError):  # It has none, inherits an empty one, or needs arguments.
        return False


def _lacks_reset(node: object) -> bool:
    """Whether the last class to define ``init_state`` or ``reset_state`` has only the first."""
    own: Mapping[str, Any] = next(
        (vars(kind) for kind in type(node).__mro__ if vars(kind).keys() & {"init_state", "reset_state"}), {}
    )
    return "init_state" in own and "reset_state" not in own


def _holds_a_trials_state(value: object) -> bool:
    return any(not isinstance(state, brainstate.LongTermState) for state in _states_in(value))


def _states_in(value: object) -> list[brainstate.State]:
    if isinstance(value, dict | list | tuple):
        return [state for item in (value.values() if isinstance(value, dict) else value) for state in _states_in(item)]
    return [value] if isinstance(value, brainstate.State) else []


def _in_ms(time: Any) -> float:
    return float(time.to_decimal(u.ms) if isinstance(time, u.Quantity) else time)


def _dotted(path: Iterable[object]) -> str:
    return ".".join(map(str, path))

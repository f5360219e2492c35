"""Networks in the ``brainpy.state`` style, which are ``brainstate.nn.Module`` objects."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import brainpy.math as bm
import brainstate
import brainunit as u
import jax
import jax.numpy as jnp

from .mode import Mode
from .stepped import SteppedDriver

_NOT_NOISE = re.compile("Dropout|BatchNorm")  # These have no common base.


class ModuleDriver(SteppedDriver):
    """BrainPy's optimisers take only TrainVars, so each array of the module's parameters is mirrored in one."""

    def _find_parts(self) -> None:
        net = self.net
        with brainstate.environ.context(dt=self.dt / self.substeps * u.ms):
            brainstate.nn.init_all_states(net, batch_size=1)
        self.nodes = {_dotted(path): node for path, node in net.nodes().items()}
        self.spiking = {path or "net": node for path, node in self.nodes.items() if hasattr(node, "get_spike")}
        self.variables = {}
        self.transient = []
        self._mirrors: list[tuple[brainstate.State, list[Any]]] = []
        for path, state in net.states().items():
            if isinstance(state, brainstate.random.RandomState):
                continue  # Its draws follow from the Trainer's seed.
            if not isinstance(state, brainstate.LongTermState):
                self.transient.append(state)
                continue
            kind = bm.TrainVar if isinstance(state, brainstate.ParamState) else bm.Variable
            leaves = jax.tree.leaves_with_path(state.value)
            mirrors = {_dotted([*path, *(k.key for k in keys if hasattr(k, "key"))]): kind(jnp.asarray(leaf))
                       for keys, leaf in leaves}  # fmt: skip
            self.variables.update(mirrors)
            self._mirrors.append((state, list(mirrors.values())))

    def pull(self) -> None:
        for state, mirrors in self._mirrors:
            for mirror, leaf in zip(mirrors, jax.tree.leaves(state.value), strict=True):
                mirror.value = leaf

    def push(self) -> None:
        for state, mirrors in self._mirrors:
            state.value = jax.tree.unflatten(jax.tree.structure(state.value), [mirror.value for mirror in mirrors])

    def _network_dt(self) -> float | None:
        dt = brainstate.environ.all().get("dt")
        return None if dt is None else float(dt.to_decimal(u.ms) if isinstance(dt, u.Quantity) else dt)

    @contextmanager
    def _running(self, mode: Mode) -> Iterator[None]:
        entry = [state.value for state, _ in self._mirrors]
        self.push()
        # Users turn their noise on by "fit", but so do some layers that are not noise.
        has_others = any(_NOT_NOISE.search(kind.__name__) for node in self.nodes.values() for kind in type(node).mro())
        is_fit = mode.training or (mode.noise and not has_others)
        try:
            with brainstate.environ.context(dt=self.dt / self.substeps * u.ms, fit=is_fit, noise=mode.noisy):
                yield
            for state, mirrors in self._mirrors:
                if not isinstance(state, brainstate.ParamState):
                    for mirror, leaf in zip(mirrors, jax.tree.leaves(state.value), strict=True):
                        mirror.value = leaf
        finally:
            for (state, _), value in zip(self._mirrors, entry, strict=True):
                state.value = value

    def _reset(self, trials: int) -> None:
        brainstate.nn.reset_all_states(self.net, batch_size=trials)

    def _variables_of(self, holders: list[Any]) -> list[Any]:
        mirrors = {id(state): own for state, own in self._mirrors}
        return [x for holder in holders for x in mirrors.get(id(holder), [None] * len(jax.tree.leaves(holder.value)))]

    def _step(self, i: jax.Array, x: jax.Array) -> Any:
        with brainstate.environ.context(i=i, t=i * brainstate.environ.get_dt()):
            return u.get_magnitude(self.net(x))

    def _spikes(self, node: Any) -> jax.Array:
        return u.get_magnitude(node.get_spike())

    def _voltage(self, node: Any) -> jax.Array | None:
        return u.get_magnitude(node.V.value) if hasattr(node, "V") else None


def _dotted(path: Any) -> str:
    return ".".join(map(str, path))

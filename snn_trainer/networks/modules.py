"""Networks in the ``brainpy.state`` style, which are ``brainstate.nn.Module`` objects."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import brainpy.math as bm
import brainstate
import brainunit as u
import jax
import jax.numpy as jnp

from .stepped import SteppedDriver


class ModuleDriver(SteppedDriver):
    """BrainPy's optimisers take only TrainVars, so each array of the module's parameters is mirrored in one."""

    def __init__(self, net: brainstate.nn.Module) -> None:
        super().__init__(net)
        with brainstate.environ.context(dt=self.dt * u.ms):
            brainstate.nn.init_all_states(net, batch_size=1)
        self.nodes = {_dotted(path): node for path, node in net.nodes().items()}
        self.spiking = {path or "net": node for path, node in self.nodes.items() if hasattr(node, "get_spike")}
        self.variables, self.transient = {}, []
        self._mirrors: list[tuple[brainstate.State, list[Any]]] = []
        for path, state in net.states().items():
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

    def _own_dt(self) -> float | None:
        dt = brainstate.environ.all().get("dt")
        return None if dt is None else float(dt.to_decimal(u.ms) if isinstance(dt, u.Quantity) else dt)

    @contextmanager
    def _running(self, size: int, training: bool) -> Iterator[None]:
        entry = [state.value for state, _ in self._mirrors]
        self.push()
        with brainstate.environ.context(dt=self.dt * u.ms, fit=training):
            brainstate.nn.reset_all_states(self.net, batch_size=size)
            yield
        for (state, mirrors), value in zip(self._mirrors, entry, strict=True):
            if not isinstance(state, brainstate.ParamState):
                for mirror, leaf in zip(mirrors, jax.tree.leaves(state.value), strict=True):
                    mirror.value = leaf
            state.value = value

    def _step(self, i: jax.Array, x: jax.Array) -> Any:
        with brainstate.environ.context(i=i, t=i * brainstate.environ.get_dt()):
            return u.get_magnitude(self.net(x))

    def _spikes(self, node: Any) -> jax.Array:
        return u.get_magnitude(node.get_spike())

    def _voltage(self, node: Any) -> jax.Array | None:
        return u.get_magnitude(node.V.value) if hasattr(node, "V") else None


def _dotted(path: Any) -> str:
    return ".".join(map(str, path))

"""One update: clip, step, scale by group, constrain, and undo it all if anything is not finite."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import brainpy as bp
import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..errors import InputError, positive
from ..networks import Driver, paths
from .bridges import OptaxOptimizer, rate_as


class Outcome(NamedTuple):
    applied: jax.Array
    grad_norm: jax.Array  # Before clipping.
    lr: jax.Array
    moved: jax.Array  # For each trained variable, whether it had any gradient,
    finite: jax.Array  # and whether that gradient and its new value were finite.


class Updater:
    def __init__(self, opt: Any, driver: Driver) -> None:
        if isinstance(opt, optax.GradientTransformation):
            opt = OptaxOptimizer(opt)
        if not isinstance(opt, bp.optim.Optimizer):
            raise InputError(f"opt must be a BrainPy or optax optimiser, such as bp.optim.Adam(lr=1e-3), not {opt!r}.")
        self.opt, self._driver = opt, driver
        trained = driver.trained
        if not trained:
            raise InputError(
                "The network has no train vars. Build it inside `with bm.training_environment():`, and hold its "
                "layers as attributes or in a bm.NodeList."
            )
        if not opt.vars_to_train:
            opt.register_train_vars(trained)
        path_of = {id(variable): path for path, variable in trained.items()}
        if strangers := [key for key, variable in opt.vars_to_train.items() if id(variable) not in path_of]:
            raise InputError(
                f"The optimiser already holds {strangers[0]}, which is not a train var of this network. "
                "Make a new optimiser for each network."
            )
        self._keys = {path_of[id(variable)]: key for key, variable in opt.vars_to_train.items()}
        self.trained = {path: trained[path] for path in self._keys}
        if not isinstance(opt.lr.lr, bm.Variable):
            # A plain number would be frozen into the compiled step, and set_value silently ignored.
            opt.lr.lr = bm.Variable(jnp.asarray(float(opt.lr.lr)))
        self.state = self._named_state()
        # The first update would end a weak type in the network or the moments, and so cost a second compile.
        # The rate and the counters stay weak: they are set from Python numbers, and must not widen what they scale.
        for variable in (*driver.variables.values(), *opt.implicit_vars.values()):
            if getattr(variable.value, "weak_type", False):
                variable.value = jax.device_put(np.asarray(variable.value))
        self._first_lr = float(f"{float(opt.lr.lr.value):.7g}")

    def _named_state(self) -> dict[str, Any]:
        """The optimiser's and the schedule's state, by names that do not depend on how it was registered."""
        moments = {id(variable): key for key, variable in self.opt.implicit_vars.items()}
        longest_first = sorted(self._keys.items(), key=lambda item: -len(item[1]))

        def renamed(key: str) -> str:
            return next((path + key[len(own) :] for path, own in longest_first if key.startswith(own)), key)

        return {
            renamed(moments[id(variable)]) if id(variable) in moments else path: variable
            for path, variable in paths.variables(self.opt).items()
        }

    def scales(self, lr_scale: Mapping[str, float] | None) -> dict[str, float]:
        """Each matched variable's factor on the learning rate. Of several patterns, the last one wins."""
        scales = {}
        for pattern, factor in (lr_scale or {}).items():
            matches = [path for path in self.trained if fnmatchcase(path, pattern)]
            if not matches:
                raise InputError(f"lr_scale: {pattern!r} matches none of the train vars: {', '.join(self.trained)}.")
            scales.update(dict.fromkeys(matches, positive(f"lr_scale[{pattern!r}]", factor, or_zero=True)))
        return scales

    def apply(
        self,
        grads: dict[str, jax.Array],
        *,
        usable: jax.Array,
        entry: Mapping[str, jax.Array],
        clip_norm: float | None,
        lr_scale: Mapping[str, float] | None,
    ) -> Outcome:
        """``entry`` holds the network's variables as they were before the pass, which may have changed statistics."""
        scales = self.scales(lr_scale)
        before = [(self._driver.variables[path], value) for path, value in entry.items()]
        before += [(variable, variable.value) for variable in self.state.values()]
        moved = jnp.stack([(grads[path] != 0).any() for path in self.trained])
        grads = {path: jnp.zeros_like(grad) if scales.get(path) == 0 else grad for path, grad in grads.items()}
        norm, lr = _global_norm(list(grads.values())), jnp.asarray(bm.as_jax(self.opt.lr()))
        shrink = 1.0 if clip_norm is None else jnp.minimum(1.0, clip_norm / norm)
        with rate_as(self.opt, min((grad.dtype for grad in grads.values()), key=lambda dtype: dtype.itemsize)):
            self.opt.update({key: grads[path] * shrink for path, key in self._keys.items()})
        for path, scale in scales.items():
            self.trained[path].value = entry[path] + scale * (self.trained[path].value - entry[path])
        self._driver.constrain()

        finite = jnp.stack([_finite(grads[path]) & _finite(self.trained[path].value) for path in self.trained])
        changed = [(variable, old) for variable, old in before if variable.value is not old]
        applied = usable & finite.all() & jnp.stack([_finite(variable.value) for variable, _ in changed]).all()
        for variable, old in changed:
            variable.value = jnp.where(applied, variable.value, old)
        return Outcome(applied, norm, lr, moved, finite)

    def end_epoch(self) -> None:
        self.opt.lr.step_epoch()

    def forget_compiled(self) -> None:
        """Some of BrainPy's schedulers compile themselves, and would keep their old settings."""
        for kind in type(self.opt.lr).__mro__:
            for method in vars(kind).values():
                if hasattr(method, "clear_cache"):
                    method.clear_cache()

    def describe(self) -> dict[str, Any]:
        if isinstance(self.opt, OptaxOptimizer):
            return {"kind": "optax", "first_update": self.opt.first_update()}
        return {**_settings(self.opt), "lr": self._first_lr, "schedule": _settings(self.opt.lr)}


def _settings(holder: Any) -> dict[str, Any]:
    plain = (bool, int, float, str, list, tuple, jax.Array)
    public = {name: value for name, value in vars(holder).items() if name[0] != "_" and isinstance(value, plain)}
    return {"kind": type(holder).__name__, **{name: np.asarray(value).tolist() for name, value in public.items()}}


def _finite(values: jax.Array) -> jax.Array:
    return jnp.isfinite(values).all() if jnp.issubdtype(values.dtype, jnp.inexact) else jnp.asarray(True)


def _global_norm(grads: list[jax.Array]) -> jax.Array:
    # Scaled first: the squares of a large but finite gradient would overflow.
    largest = jnp.maximum(jnp.stack([jnp.abs(grad).max() for grad in grads]).max(), 1e-30)
    return largest * jnp.sqrt(sum(((grad / largest) ** 2).sum() for grad in grads))

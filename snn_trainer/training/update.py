"""What surrounds ``opt.update``: clip, scale by range and group, constrain, and undo all that is not finite."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import brainpy as bp
import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np
import optax

from .. import fingerprints
from ..backends.packs import as_one
from ..errors import InputError, positive
from ..model.driver import Driver
from ..networks import paths
from .optimisers import OptaxOptimizer, rate_as

Arrays = dict[str, jax.Array]
Optimiser: TypeAlias = bp.optim.Optimizer | optax.GradientTransformation | optax.MultiSteps


class PendingUpdate(NamedTuple):
    grads: Arrays  # By the optimiser's own names.
    outcome: Arrays  # For the host; complete once the step has ended.


class Updater:
    """An optimiser, with a network's train vars registered.

    Attributes:
        trained: those variables, by path.
        state: the optimiser's and its schedule's variables, by names that do not depend on how they were registered.
        in_ranges: whether a parameter that is bounded on both sides is stepped in units of its range.
        moving: the paths of the network's variables that an update changes, running statistics included.

    Example:
        >>> import brainpy as bp
        >>> import snn_trainer as st
        >>> from snn_trainer.model.drivers import driver_for
        >>> "layers.0.W" in Updater(bp.optim.SGD(lr=0.1), driver_for(st.Stack(st.Readout(3, 1)))).trained
        True
    """

    def __init__(self, opt: Optimiser, driver: Driver) -> None:
        if isinstance(opt, optax.GradientTransformation | optax.MultiSteps):
            opt = OptaxOptimizer(opt)
        if not isinstance(opt, bp.optim.Optimizer):
            raise InputError(f"opt must be a BrainPy or optax optimiser, such as bp.optim.Adam(lr=1e-3), not {opt!r}.")
        self.opt = opt
        self._driver = driver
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
        self._known = self._train_vars()
        self.trained = {path: trained[path] for path in self._keys}
        self.in_ranges = True
        self.moving = set(self.trained)
        self._find_state()
        # The first update would end a weak type in the network or the moments, and so cost a second compile.
        # The rate and the counters stay weak: they are set from Python numbers, and must not widen what they scale.
        for variable in (*driver.variables.values(), *opt.implicit_vars.values()):
            if getattr(variable.value, "weak_type", False):
                variable.value = jax.device_put(np.asarray(variable.value))
        self._first_lr = float(f"{float(opt.lr.lr.value):.7g}")

    def scales(self, lr_scale: Mapping[str, float] | None) -> dict[str, float]:
        """Each matched variable's factor on the learning rate. Of several patterns, the last one wins."""
        scales = {}
        for pattern, factor in (lr_scale or {}).items():
            matches = [path for path in self.trained if fnmatchcase(path, pattern)]
            if not matches:
                raise InputError(f"lr_scale: {pattern!r} matches none of the train vars: {', '.join(self.trained)}.")
            scales.update(dict.fromkeys(matches, positive(f"lr_scale[{pattern!r}]", factor, or_zero=True)))
        return scales

    def begin(self) -> Arrays:
        """Every variable's value before the pass, which may itself change running statistics."""
        self._driver.pull()
        return {name: variable.value for name, variable in self._variables().items()}

    @contextmanager
    def step(
        self,
        grads: Arrays,
        before: Arrays,
        loss: jax.Array,
        usable: jax.Array,
        clip_norm: float | None,
        lr_scale: Mapping[str, float] | None,
    ) -> Iterator[PendingUpdate]:
        """Yields the gradients for ``opt.update``, and afterwards scales, constrains and checks what that did.

        Meanwhile the optimiser sees a bounded parameter p as p / (high - low), and its gradient to match.
        """
        scales = self.scales(lr_scale)
        grads = as_one(grads)
        peaks = jnp.stack([jnp.abs(grads[path]).max(initial=0) for path in self.trained])
        moved = peaks != 0
        peaks = jnp.where(np.array([scales.get(path) == 0 for path in self.trained]), 0, peaks)
        ranges = self._driver.ranges() if self.in_ranges else {}
        units = {path: high - low for path, (low, high) in ranges.items() if path in self.trained}
        grads = {path: jnp.zeros_like(grad) if scales.get(path) == 0 else grad for path, grad in grads.items()}
        norm = _global_norm(list(grads.values()), peaks.max())
        outcome = {"moved": moved, "grad_norm": norm, "lr": jnp.asarray(bm.as_jax(self.opt.lr()))}
        shrink = 1.0 if clip_norm is None else jnp.minimum(1.0, clip_norm / norm)
        seen = {path: before[path] for path in scales} | {path: before[path] / units[path] for path in units}
        for path in units:
            self.trained[path].value = seen[path]
        given = {key: grads[path] * (shrink * float(units.get(path, 1))) for path, key in self._keys.items()}
        narrowest = min((grad.dtype for grad in grads.values()), key=lambda dtype: dtype.itemsize)
        with (
            rate_as(self.opt, narrowest),
            self.opt.at_loss(loss) if isinstance(self.opt, OptaxOptimizer) else nullcontext(),
        ):
            yield PendingUpdate(given, outcome)
        for path, start in seen.items():
            variable = self.trained[path]
            variable.value = before[path] + float(scales.get(path, 1) * units.get(path, 1)) * (variable.value - start)
        self._driver.constrain()
        outcome |= self._keep_if_finite(peaks, before, usable & ~jnp.isnan(norm))
        self._driver.push()

    def _keep_if_finite(self, peaks: jax.Array, before: Arrays, usable: jax.Array) -> Arrays:
        finite = jnp.isfinite(peaks) & jnp.stack([jnp.isfinite(own.value).all() for own in self.trained.values()])
        changed = {name: variable for name, variable in self._variables().items() if variable.value is not before[name]}
        others = _all_finite([variable.value for name, variable in changed.items() if name not in self.trained])
        applied = usable & finite.all() & others
        for name, variable in changed.items():
            variable.value = jnp.where(applied, variable.value, before[name])
        self.moving |= changed.keys() & self._driver.variables.keys()
        return {"applied": applied, "finite": finite}

    def rehearse(self) -> Hashable:
        """What the optimiser computes just now, unless it and its schedule are BrainPy's own."""
        if all(type(part).__module__.startswith("brainpy.") for part in (self.opt, self.opt.lr)):
            return None
        grads = {key: self.trained[path].value for path, key in self._keys.items()}
        with rate_as(self.opt, self._driver.dtype):
            return fingerprints.of_trace(self.opt.update, grads)

    def fingerprint(self) -> Any:
        schedule = self.opt.lr
        settings = fingerprints.of_attributes(schedule) if hasattr(schedule, "__dict__") else None
        return fingerprints.of_attributes(self.opt, depth=1), settings, self.in_ranges

    def refresh(self) -> None:
        """Take in whatever has been assigned to the optimiser, and refuse train vars that it does not hold."""
        if new := [path for key, path in self._train_vars().items() if key not in self._known]:
            raise InputError(
                f"net.{new[0]} was added after this Trainer was made, so it would not be trained or saved. "
                "Make a new Trainer, with a new optimiser."
            )
        self._find_state()
        # Some of BrainPy's schedulers compile themselves, and would keep their old settings.
        for kind in type(self.opt.lr).__mro__:
            for method in vars(kind).values():
                if hasattr(method, "clear_cache"):
                    method.clear_cache()

    def describe(self) -> dict[str, Any]:
        self._find_state()
        if isinstance(self.opt, OptaxOptimizer):
            return {"kind": "optax", "first_update": self.opt.first_update()}
        return {**_settings(self.opt), "lr": self._first_lr, "schedule": _settings(self.opt.lr)}

    def _variables(self) -> dict[str, Any]:
        return self._driver.variables | {f"opt/{name}": variable for name, variable in self.state.items()}

    def _train_vars(self) -> dict[int, str]:
        found = paths.variables(self._driver.net)
        return {id(variable): path for path, variable in found.items() if isinstance(variable, bm.TrainVar)}

    def _find_state(self) -> None:
        opt = self.opt
        if isinstance(opt.lr, Real):
            opt.lr = bp.optim.Constant(float(opt.lr))
        if not isinstance(opt.lr, bp.optim.Scheduler):
            raise InputError(f"opt.lr must be a number or a BrainPy scheduler, not {opt.lr!r}. See st.as_scheduler.")
        if not isinstance(opt.lr.lr, bm.Variable):
            # A plain number would be frozen into the compiled step, and set_value silently ignored.
            opt.lr.lr = bm.Variable(jax.device_put(float(opt.lr.lr)))
        moments = {id(variable): key for key, variable in opt.implicit_vars.items()}
        longest_first = sorted(self._keys.items(), key=lambda item: -len(item[1]))

        def renamed(key: str) -> str:
            return next((path + key[len(own) :] for path, own in longest_first if key.startswith(own)), key)

        self.state = {
            renamed(moments[id(variable)]) if id(variable) in moments else path: variable
            for path, variable in paths.variables(opt).items()
        }


def _settings(holder: object) -> dict[str, Any]:
    plain = (bool, int, float, str, list, tuple, jax.Array)
    public = {name: value for name, value in vars(holder).items() if name[0] != "_" and isinstance(value, plain)}
    return {"kind": type(holder).__name__, **{name: np.asarray(value).tolist() for name, value in public.items()}}


def _all_finite(arrays: list[jax.Array]) -> Any:
    return jnp.stack([True, *(jnp.isfinite(x).all() for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact))]).all()


def _global_norm(grads: list[jax.Array], largest: jax.Array) -> jax.Array:
    # Scaled first: the squares of a large but finite gradient would overflow.
    largest = jnp.maximum(largest, 1e-30)
    return largest * jnp.sqrt(jnp.stack([((grad / largest) ** 2).sum() for grad in grads]).sum())

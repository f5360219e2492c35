"""optax optimisers and schedules, dressed as BrainPy's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import brainpy as bp
import brainpy.math as bm
import jax
import jax.numpy as jnp
import optax

from ..errors import InputError

_OPTAX_RATE = "An optax optimiser keeps its rate to itself, so it cannot be set. Give it a schedule, or use bp.optim."


class _Schedule(bp.optim.CallBasedScheduler):
    def __init__(self, schedule: Callable[[Any], Any]) -> None:
        super().__init__(lr=float(schedule(0)))
        self._schedule = schedule

    def __call__(self, i: Any = None) -> Any:
        return self._schedule(self.last_call.value + 1 if i is None else i)

    def set_value(self, learning_rate: Any) -> None:
        raise InputError("This learning rate comes from a schedule function, so it cannot be set.")


def as_scheduler(schedule: Callable[[Any], Any]) -> bp.optim.Scheduler:
    """A function from the update's number to a learning rate, such as an optax schedule, for a BrainPy optimiser.

    Example:
        >>> import brainpy as bp
        >>> import snn_trainer as st
        >>> opt = bp.optim.Adam(lr=st.as_scheduler(lambda update: 0.01 / (1 + update)))
        >>> opt.lr(3)
        0.0025
    """
    if not callable(schedule):
        raise InputError(f"A schedule is a function of the update's number, not {schedule!r}.")
    return _Schedule(schedule)


class _Unknown(bp.optim.Constant):
    """optax keeps its rate to itself."""

    def set_value(self, learning_rate: Any) -> None:
        raise InputError(_OPTAX_RATE)


class OptaxOptimizer(bp.optim.Optimizer):
    def __init__(self, transformation: optax.GradientTransformation | optax.MultiSteps) -> None:
        if isinstance(transformation, optax.MultiSteps):
            transformation = optax.GradientTransformationExtraArgs(transformation.init, transformation.update)
        self._transformation = optax.with_extra_args_support(transformation)
        self._loss: Any = 0.0
        super().__init__(lr=_Unknown(float("nan")))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "lr" and not isinstance(value, _Unknown | _Cast):
            raise InputError(_OPTAX_RATE)
        super().__setattr__(name, value)

    def register_train_vars(self, train_vars: dict[str, Any] | None = None) -> None:
        if train_vars:
            self.vars_to_train.update(train_vars)
            self._check_usable()
            leaves, self._structure = jax.tree.flatten(self._transformation.init(self._values()))
            self.state = bm.VarList([bm.Variable(jnp.asarray(leaf)) for leaf in leaves])

    def update(self, grads: dict[str, jax.Array]) -> None:
        values = self._values()
        state = jax.tree.unflatten(self._structure, [variable.value for variable in self.state])
        updates, state = self._transformation.update(grads, state, values, value=self._loss)
        for variable, leaf in zip(self.state, jax.tree.leaves(state), strict=True):
            variable.value = jnp.asarray(leaf).astype(variable.dtype)
        for name, variable in self.vars_to_train.items():
            variable.value = (values[name] + updates[name]).astype(variable.dtype)

    def first_update(self) -> float:
        """The first step on unit weights and gradients. optax hides its settings, but most show here."""
        ones = jax.tree.map(jnp.ones_like, self._values())
        updates, _ = jax.jit(self._first_updates)(ones)
        return float(f"{float(jax.tree.leaves(updates)[0].ravel()[0]):.5g}")

    @contextmanager
    def at_loss(self, loss: jax.Array) -> Iterator[None]:
        """Some transformations, such as ``reduce_on_plateau``, go by the batch's loss."""
        self._loss = loss
        try:
            yield
        finally:
            self._loss = 0.0

    def _first_updates(self, x: dict[str, jax.Array]) -> tuple:
        return self._transformation.update(x, self._transformation.init(x), x, value=1.0)

    def _check_usable(self) -> None:
        try:
            jax.eval_shape(self._first_updates, self._values())
        except (TypeError, AttributeError, ValueError) as error:
            raise InputError(
                "An optax optimiser is given the gradients, the weights and the loss, and this one needs more, as a "
                f"line search or lookahead does ({error})."
            ) from None

    def _values(self) -> dict[str, jax.Array]:
        return {name: variable.value for name, variable in self.vars_to_train.items()}


class _Cast:
    def __init__(self, schedule: Any, dtype: Any) -> None:
        self._schedule = schedule
        self._dtype = dtype

    def __call__(self, *step: Any) -> jax.Array:
        return jnp.asarray(bm.as_jax(self._schedule(*step)), self._dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._schedule, name)


@contextmanager
def rate_as(opt: Any, dtype: Any) -> Iterator[None]:
    """Under x64 some of BrainPy's schedulers give a float64 rate, with which it cannot update float32 weights."""
    schedule = opt.lr
    opt.lr = _Cast(schedule, dtype)
    try:
        yield
    finally:
        opt.lr = schedule

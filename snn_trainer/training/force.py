"""Training a readout by least squares: recursively while the network runs, which is FORCE, or at once."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import brainpy as bp
import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from .. import losses
from ..backends.select import Backend
from ..backends.simulate import Chunking, simulate
from ..batch import Batch, Inputs
from ..circuit.core import Circuit, Span, Trace
from ..errors import InputError, positive
from ..model.driver import Driver
from ..model.readout import LinearReadout
from ..networks import delays
from ..networks.mode import Mode
from ..windows import Window
from .options import Options, own_hooks

_OF_GRADIENTS = ("clip_norm", "lr_scale", "remat", "truncate", "micro_batch")
_exact = partial(jnp.matmul, precision="highest")


class RLS(bp.optim.Optimizer):
    """Recursive least squares: the optimiser of ``rule="force"`` (Sussillo and Abbott, 2009).

    Args:
        regularisation: the inverse correlation matrix P starts as the identity over this. Larger values learn slower.
        every: the ms between updates of the weights; by default each step.

    >>> RLS(regularisation=10.0, every=2.5).every
    2.5
    """

    def __init__(self, regularisation: float = 1.0, every: float | None = None) -> None:
        super().__init__(lr=1.0)
        self.regularisation = positive("regularisation", regularisation)
        self.every = None if every is None else positive("every, in ms,", every)
        self._steps: list[jax.Array] = []  # What the latest run has found, while a step is traced.

    def __setattr__(self, name: str, value: object) -> None:
        if name == "regularisation" and name in vars(self):
            raise InputError("The regularisation is where P starts, so it cannot be changed. Make a new RLS.")
        super().__setattr__(name, value)

    def register_train_vars(self, train_vars: dict[str, Any] | None = None) -> None:
        if not train_vars:
            return
        self.vars_to_train.update(train_vars)
        size = sum(variable.size // variable.shape[-1] for variable in train_vars.values())
        dtype = next(iter(train_vars.values())).dtype
        self.register_implicit_vars({"P": bm.Variable(jnp.eye(size, dtype=dtype) / self.regularisation)})

    def update(self, grads: dict[str, jax.Array]) -> None:
        """``grads`` are minus the whole change that a run has made."""
        for key, variable in self.vars_to_train.items():
            variable.value -= self.lr() * grads[key]
        if self._steps:
            self.implicit_vars["P"].value = self._steps.pop()

    def note(self, inverse: jax.Array) -> None:
        """Take this for P at the next ``update``."""
        self._steps = [inverse]


def optimiser(opt: Any, driver: Driver) -> RLS:
    """That of ``rule="force"``, with the readout's variables registered."""
    opt = RLS() if opt is None else opt
    readout = LinearReadout(driver, 'rule="force"')
    readout.check_cell()
    if isinstance(opt, RLS) and not opt.vars_to_train:
        paths = {id(variable): path for path, variable in driver.trained.items()}
        opt.register_train_vars({paths[id(variable)]: variable for variable in readout.variables})
    return opt


def check(options: Options, opt: Any, devices: int, classifies: bool) -> None:
    if (options.rule == "force") != isinstance(opt, RLS):
        raise InputError('rule="force" and the optimiser st.RLS go together, from the moment that a Trainer is made.')
    if options.rule != "force":
        return
    idle = [name for name in _OF_GRADIENTS if getattr(options, name) is not None] + ["devices"] * (devices > 1)
    idle += [f"a {name} of your own" for name in own_hooks(options) if name != "metrics"]
    if idle or classifies:
        what = idle[0] if idle else "a Classifier"
        raise InputError(f'rule="force" takes no gradient, and minimises squared error, so it does not go with {what}.')


class Force:
    """One batch's run, in which the readout learns. The trials run side by side, and share the weights."""

    def __init__(self, opt: RLS, driver: Driver, batch: Batch, window: Window) -> None:
        self._opt = opt
        self._driver = driver
        self._readout = LinearReadout(driver, 'rule="force"')
        self._targets, self._weights = _taught(batch, window, driver)
        self._change: Any = None

    def run(self, backend: Backend, circuit: Circuit, inputs: Inputs, span: Span) -> Trace:
        readout = self._readout
        circuit = readout.with_regressors(circuit)
        dt = self._driver.dt / self._driver.substeps
        every = int(delays.whole_steps("every", self._opt.every or dt, dt))

        def learning(circuit: Circuit, inputs: Inputs, carry: tuple, span: Span) -> Trace:
            state, change, inverse = carry
            trace = backend.run(readout.changed(circuit, change), inputs, state, span)
            regressors = readout.regressors(circuit, trace.signals)[-1]
            last = span.start + span.steps - 1
            step = last // self._driver.substeps
            roots = jnp.sqrt(jnp.where(last < span.lengths, self._weights[step], 0))[:, None]
            errors = roots * (trace.outputs[-1] - self._targets[step])
            more, inverse = jax.lax.cond(
                roots.any(),
                _update,
                lambda inverse, *_: (jnp.zeros_like(change), inverse),
                inverse,
                roots * regressors,
                errors,
            )
            return trace._replace(state=(readout.as_if_always(circuit, trace.state, more), change + more, inverse))

        first = (
            circuit.rest(len(span.lengths)),
            jnp.zeros_like(readout.coefficients()),
            self._opt.implicit_vars["P"].value,
        )
        chunks = Chunking(remat=every)
        trace = simulate(backend._replace(run=learning), circuit, inputs, span, state=first, chunking=chunks)
        _, self._change, inverse = trace.state
        self._opt.note(inverse)
        return trace._replace(state=None)

    def grad(self, objective: Callable[..., Any], grad_vars: dict[str, Any], has_aux: bool) -> Callable[..., Any]:
        """In the place of ``bm.grad``: minus the change of each variable, and what else the objective gives."""

        def changes(*arguments: Any) -> tuple[dict[str, jax.Array], Any]:
            _, sums = objective(*arguments)
            found = dict(zip(map(id, self._readout.variables), self._readout.values_for(-self._change), strict=True))
            return {path: found[id(variable)] for path, variable in grad_vars.items()}, sums

        return changes


def ridge(
    driver: Driver, window: Window, batches: Iterable[tuple[Batch, np.ndarray]], regularisation: float
) -> dict[str, np.ndarray]:
    """By path, the readout's variables with the least squared error plus ``regularisation`` times their squares."""
    regularisation = positive("regularisation", regularisation, or_zero=True)
    readout = LinearReadout(driver, "fit_readout")
    readout.check_cell()
    if readout.is_fed_back:
        raise InputError('The output is fed back, so the activity depends on the readout. Train it by rule="force".')

    @bm.jit
    def moments(batch: Batch, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
        seen = []

        def run(backend: Backend, circuit: Circuit, inputs: Inputs, span: Span) -> Trace:
            circuit = readout.with_regressors(circuit)
            trace = simulate(backend, circuit, inputs, span)
            seen.append(readout.regressors(circuit, trace.signals)[driver.substeps - 1 :: driver.substeps])
            return trace

        outputs = driver.run(batch, Mode(keys=keys, interventions=driver.interventions, learner=run)).outputs
        targets, weights = _taught(batch, window, driver)
        roots = jnp.sqrt(weights)[..., None]
        return roots * seen[0], roots * (targets - outputs + _exact(seen[0], readout.coefficients()))

    gram, products = np.zeros((readout.size, readout.size)), np.zeros((readout.size, driver.width or 1))
    for batch, keys in batches:
        regressors, wanted = (np.asarray(x, float).reshape(-1, x.shape[2]) for x in moments(batch, keys))
        gram += regressors.T @ regressors
        products += regressors.T @ wanted
    if not gram.any():
        raise InputError("Nothing reaches the readout inside the trials' windows, so there is nothing to fit it to.")
    gram[np.diag_indices_from(gram)] += regularisation
    solution = np.linalg.solve(gram, products) if regularisation else scipy.linalg.lstsq(gram, products)[0]
    paths = {id(variable): path for path, variable in driver.variables.items()}
    values = zip(readout.variables, readout.values_for(solution), strict=True)
    return {paths[id(variable)]: np.asarray(x, variable.dtype) for variable, x in values}


def _taught(batch: Batch, window: Window, driver: Driver) -> tuple[jax.Array, jax.Array]:
    """(T, B, K) targets, and (T, B) weights. All outputs share their regressors, so a step counts for all or none."""
    like = jnp.zeros((batch.steps, batch.size, driver.width or 1), driver.dtype)
    targets, weights = losses.weighed_targets(like, batch.targets, window.mask(batch))
    return jnp.broadcast_to(targets, like.shape), weights.astype(like.dtype).min(2)


def _update(inverse: jax.Array, regressors: jax.Array, errors: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The change of the coefficients, and the next P, for one row of each from each trial, by Woodbury's identity."""
    projected = _exact(regressors, inverse)
    root = jnp.linalg.cholesky(jnp.eye(len(errors), dtype=inverse.dtype) + _exact(projected, regressors.T))
    gains, errors = (jax.scipy.linalg.solve_triangular(root, x, lower=True) for x in (projected, errors))
    return -_exact(gains.T, errors), inverse - _exact(gains.T, gains)

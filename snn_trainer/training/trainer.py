"""The Trainer."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import brainpy as bp
import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from .. import losses, requirements
from ..backends.select import BACKENDS
from ..backends.stream import Stream
from ..batch import Batch
from ..errors import InputError, one_of
from ..exports.cost import count_cost
from ..model import perturbing
from ..model.constraints import ByPath
from ..model.driver import Driver
from ..model.drivers import driver_for
from ..parallel import Placement
from ..recording import Recording
from ..runs import History, RunFolder
from ..tracing.calling import Calling
from ..trials import Augment, Trials
from ..trials.sources import Source, checked_source, from_arrays
from ..windows import Window, after
from . import config, eager, force, tally
from .batches import Batches
from .callbacks import Callback, Checkpoints, EarlyStopping, Functions, Health, Interrupts, ProgressBar
from .changes import Changes
from .checks import Checker, check_fit, check_outputs, check_per_trial
from .compiled import Compiled
from .evaluation import Evaluator
from .fitting import Fitter
from .options import Options, own_hooks
from .passes import Passes, UpdateConditions, accumulated
from .state import TrainingState
from .tally import Report, Sums
from .update import Optimiser, Updater
from .weights import Weights


class Trainer(Options):
    """Trains a network to give each trial's target inside that trial's window, by squared error.

    A new task is a subclass with its own ``loss``; ``metrics``, ``penalty`` and ``forward`` are optional. A setting,
    or anything that a hook reads, may be changed between steps. The step is then compiled again, unless the value is
    held in a ``bm.Variable``. ``net``, ``opt``, ``devices``, ``substeps``, ``signs``, ``masks``, ``output`` and
    ``input_unit`` are fixed.

    Args:
        net: a ``Stack``, a ``Network``, any ``bp.DynamicalSystem``, or a ``brainstate.nn.Module``.
        opt: a BrainPy or optax optimiser; Adam at 0.002 by default.
        data: ``Trials``, or a callable that yields ``(X, Y, onset)`` batches or ``Trials`` afresh each epoch. If it
            has a parameter named ``epoch``, it is given the epoch's number from 0.
        window: the steps that are scored; ``after()`` by default. A trial whose window is empty has no weight.
        batch_size: for ``Trials``; 32 by default.
        reduction: "mean" or "sum", over trials and, in the default loss, over the window.
        clip_norm: the largest global norm of the gradient.
        lr_scale: factors on the learning rate by pattern of attribute path, such as ``{"*tau*": 10}``. 0 freezes.
        augment: random changes to the training trials.
        seed: of the data's order, augmentation, dropout and noise.
        remat: recompute chunks of this many steps in the backward pass. Less memory, the same gradient.
        truncate: cut the gradient every so many steps, while the state carries on.
        micro_batch: accumulate each batch's gradient over parts of at most this many trials.
        by_length: batch trials of like length together. By default, where over half of all steps would be padding.
        devices: split each batch over this many devices; see ``st.parallel``.
        debug: run the step uncompiled, so that ``print``, ``if`` and breakpoints see numbers.
        rule: "bptt"; "eprop", the online rule whose memory does not grow with the trial; or "force", which trains the
            readout alone as the network runs, with ``RLS`` for the optimiser.
        backend: "native" (fused kernels, or an error), "loop", or "auto". By default the network's own, else "auto".
        substeps: steps of the network for each step of the data.
        signs, masks: by a weight's attribute path: the signs that it keeps, and where it may be other than zero.
        output: for your own network, an index or key into what ``update`` returns, or the path of a state.
        input_unit: for your own network, the unit that its input must carry, such as ``brainunit.mA``.

    Example:
        >>> import numpy as np
        >>> import snn_trainer as st
        >>> trials = st.Trials(np.ones((10, 4, 3)), np.full(4, 0.5), onsets=[2, 3, 4, 5])  # (T, N, F) and (N,)
        >>> trainer = st.Trainer(st.Stack(st.Readout(3, 1), backend="loop"), data=trials)
        >>> trainer.fit(2, progress=False).batch_loss.shape
        (2,)
    """

    _has_classes = False

    def __init__(
        self,
        net: object,
        opt: Optimiser | None = None,
        data: Source | None = None,
        *,
        window: Window | None = None,
        batch_size: int | None = None,
        reduction: str = "mean",
        clip_norm: float | None = None,
        lr_scale: Mapping[str, float] | None = None,
        augment: Augment | None = None,
        seed: int = 0,
        remat: int | None = None,
        truncate: int | None = None,
        micro_batch: int | None = None,
        by_length: bool | None = None,
        devices: int | None = None,
        debug: bool = False,
        rule: str = "bptt",
        backend: str | None = None,
        substeps: int = 1,
        signs: ByPath | None = None,
        masks: ByPath | None = None,
        output: int | str | None = None,
        input_unit: object = None,
    ) -> None:
        super().__init__(substeps)
        self.batch_size = batch_size
        self.by_length = by_length
        self.data = data
        self.window = after() if window is None else window
        self.augment = augment
        self.seed = seed
        self.reduction = reduction
        self.rule = rule
        self.clip_norm = clip_norm
        self.lr_scale = lr_scale
        self.remat = remat
        self.truncate = truncate
        self.micro_batch = micro_batch
        self.debug = debug
        self._placement = Placement(devices)
        dt = self.data.dt and self.data.dt / self.substeps if isinstance(self.data, Trials) else None
        calling = Calling(output, input_unit, dt, self.data.channels if isinstance(self.data, Trials) else None)
        self._driver = driver_for(net, backend, self.substeps, signs, masks, calling)
        self._constraints = {"signs": config.digests(signs), "masks": config.digests(masks)}
        self._checker = Checker(self._driver, classes=self._has_classes, width=self._known_width())
        if isinstance(self.data, Trials):
            self._checker.scoring(self.data, self.window)
            if backend == "native":
                self._driver.backend()  # Raises now where it cannot be had.
        self._passes = Passes(self, self._driver, self._placement.mesh)
        self._driver.check_rule(self._passes.mode(training=True, rule=rule))
        opt = force.optimiser(opt, self._driver) if rule == "force" else opt
        force.check(self, opt, self._placement.devices, self._has_classes)
        self._updater = Updater(bp.optim.Adam(lr=2e-3) if opt is None else opt, self._driver)  # Registers train vars.
        self._updater.scales(lr_scale)
        self._weights = Weights(self._driver, self._updater, self._placement)
        self._batches = Batches(self, self._driver, self._checker, self._weights, self._placement)
        changes = Changes(self, self._driver, self._updater, self._passes)
        self._compiled = Compiled(self, self._driver, self._updater, self._placement, changes)
        self._evaluator = Evaluator(
            self,
            self._driver,
            self._checker,
            self._batches,
            self._passes,
            self._compiled,
            self._summed_scores,
            self._answers,
        )
        parts = self._updater, self._weights, self._placement, self._batches, self._compiled, self._evaluator
        self._fitter = Fitter(self, self._driver, *parts, self._one_update)
        self._progress = TrainingState(list(self._updater.trained))
        if isinstance(self.data, Trials):
            self._weights.calibrate(self.data)

    # One update, and the hooks that it calls. They run on a whole batch, under the bm.cls_jit of self._compiled.

    def _one_update(self, batch: Batch, conditions: UpdateConditions) -> Report:
        scored = self.window.scored(batch).any(0).sum()
        divisor = jnp.maximum(scored, 1).astype(self._driver.dtype) if self.reduction == "mean" else 1
        force.check(self, self.opt, self.devices, self._has_classes)
        forced = force.Force(self.opt, self._driver, batch, self.window) if self.rule == "force" else None
        grad = forced.grad if forced else eager.grad if self.debug else bm.grad

        def objective(part: Batch, keys: jax.Array, key: jax.Array) -> tuple[jax.Array, Sums]:
            mode = self._passes.mode(
                training=True,
                keys=keys,
                interventions=conditions.interventions,
                progress=conditions.progress,
                rule=self.rule,
                learner=forced and forced.run,
            )
            sums = self._passes.through(self._summed_scores, part, mode, key)
            return sums["sum/loss"] / divisor, sums

        before = self._updater.begin()
        gradient = grad(objective, grad_vars=self._updater.trained, has_aux=True)
        grads, sums = accumulated(
            gradient, batch, conditions.key(), self.micro_batch, self._updater.trained, self.debug
        )
        loss = sums["sum/loss"] / divisor
        usable = jnp.isfinite(loss) & (scored > 0)
        with self._updater.step(grads, before, loss, usable, self.clip_norm, self.lr_scale) as step:
            self.opt.update(step.grads)
        return Report.of({"loss": loss, "signal": conditions.signal(), **step.outcome, **sums})

    def forward(self, batch: Batch) -> jax.Array:
        """Reset the network and run it over the batch, as ``bm.for_loop`` would: the outputs (T, B, K).

        To change the inputs, call ``super().forward(batch.with_inputs(x))``.
        """
        return self._passes.run(batch).outputs

    def loss(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        """One value a trial, shape (B,): ``(outputs - targets)²`` inside the window."""
        return losses.squared_error(outputs, batch.targets, self.window.mask(batch), over_time=self.reduction)

    def penalty(self, rates: list[jax.Array], batch: Batch) -> jax.Array | float:
        """Added to each trial's loss. ``rates`` holds each spiking layer's (B, H) firing rates in Hz."""
        return 0.0

    def metrics(self, outputs: jax.Array, batch: Batch) -> dict[str, jax.Array]:
        """Further scores by name, each one value a trial. Their means go into ``evaluate`` and the history."""
        return {}

    def rasters(self, batch: Batch) -> list[jax.Array]:
        """For use in a hook: each spiking layer's differentiable (T, B, H) spikes, from the outputs' own run."""
        return self._passes.rasters(batch)

    def recorded(self, path: str, batch: Batch) -> jax.Array:
        """For use in a hook: a state such as "motor.w" after each step, (T, B, H), as ``rasters`` gives spikes."""
        return self._passes.state(path, batch)

    def _summed_scores(self, batch: Batch) -> Sums:
        outputs = self._checked_forward(batch)
        counts = self._passes.counts()
        seconds = jnp.maximum(batch.lengths, 1).astype(self._driver.dtype)[:, None] * (self._driver.dt / 1000)
        rates = [count / seconds for count in counts.values()]
        with requirements.collected() as unmet:
            loss = check_per_trial(self, "loss", self.loss(outputs, batch), batch)
            loss += check_per_trial(self, "penalty", self.penalty(rates, batch), batch)
            outputs = jax.lax.stop_gradient(outputs)
            metrics = self.metrics(outputs, batch)
        if not isinstance(metrics, dict) or "loss" in metrics:
            raise InputError(
                f'{type(self).__name__}.metrics must return a dict of per-trial values, none named "loss".'
            )
        scores = {"loss": loss} | {name: check_per_trial(self, "metrics", x, batch) for name, x in metrics.items()}
        mask = self.window.mask(batch)
        return tally.summed(scores, counts, batch, mask) | self._pooled_sums(outputs, batch, mask) | unmet

    def _answers(self, batch: Batch) -> dict[str, Any]:
        outputs = self._checked_forward(batch)
        return {"outputs": jnp.atleast_3d(outputs), "predictions": self._conclude(outputs, batch)}

    def _checked_forward(self, batch: Batch) -> jax.Array:
        outputs = check_outputs(self, self.forward(batch), batch)
        self._checker.learn_width(self._width_of(outputs, batch))
        return outputs

    # Training.

    def fit(
        self,
        epochs: int,
        *,
        validation: Source | None = None,
        run: str | os.PathLike[str] | None = None,
        resume: bool = False,
        overwrite: bool = False,
        monitor: str = "val_loss",
        patience: int | None = None,
        tolerance: float | None = None,
        callbacks: Sequence[Callable[[Any, dict[str, Any]], Any]] = (),
        checkpoint_every: int | None = None,
        progress: bool = True,
        notes: Mapping[str, Any] | None = None,
    ) -> History:
        """Train for ``epochs`` more epochs, and return this call's history. The last weights stay in place.

        Args:
            validation: scored after each epoch. The best epoch's weights are kept for ``restore_best``.
            run: a folder for the settings, checkpoints, history and loss plot. Another run in it is refused.
            resume: continue the run in that folder exactly, or start it. ``epochs`` is then the total.
            overwrite: replace the run in that folder.
            monitor: the score that picks the best epoch. Lower is better, unless its name ends in "accuracy" or "r2".
            patience: stop after this many epochs in which it has not improved.
            tolerance: stop once an epoch's training loss is at most this.
            callbacks: functions of ``(trainer, row)``, called with each epoch's scores. Returning True stops.
            checkpoint_every: updates between checkpoints, besides the one at each epoch's end; 1000 by default.
            progress: show the loss and the time left on stderr.
            notes: anything that JSON can hold, kept in the run's config.json under "notes".
        """
        validation = checked_source("validation", validation)
        check_fit(epochs, self.data, validation, run, resume, overwrite, monitor, patience, checkpoint_every, notes)
        for source in (self.data, validation):
            if isinstance(source, Trials):
                self._checker.scoring(source, self.window)
        state = self._progress
        total = epochs + (0 if resume else state.epochs.rows)
        held_out = config.identify(validation)
        functions = Functions(self, callbacks)
        own = {name: value for name, value in vars(self).items() if isinstance(value, bm.Variable)}
        saved = config.Saved(self._driver, self._weights, self._updater, own, self._checker, self._compiled.release)
        stopping = EarlyStopping(saved.present_weights, monitor, held_out, patience, tolerance, resume)
        bar = ProgressBar(total, self._batches.count(), progress)
        chain: list[Callback] = [stopping, Health(self._driver), bar, functions]
        if run is not None:
            settings = self._config(total, held_out, monitor) | {"notes": dict(notes or {})}
            chain.append(
                Checkpoints(
                    RunFolder(run), settings, saved, self._placement, resume, overwrite, checkpoint_every or 1000
                )
            )
        chain.append(Interrupts(self._compiled, self._placement.processes, total, run))
        return self._fitter.fit(state, total, validation, chain, calls_user=bool(callbacks))

    def f_train(self, epochs: int) -> np.ndarray:
        """``fit(epochs).batch_loss``."""
        return self.fit(epochs).batch_loss

    def train(self, X: ArrayLike, Y: ArrayLike, onset: ArrayLike | None = None) -> float:
        """One update on X (T, B, F), Y and onset (B,). Returns the loss before it."""
        state = self._progress
        trials = from_arrays(X, Y, onset)
        self._checker.scoring(trials, self.window)
        batch = self._batches.single(trials, state.shapes, seed=(self.seed, state.started))
        state.note(self._fitter.start_update(state, batch, min(state.started / 500, 1.0), refresh=True), state.by_hand)
        self._compiled.release()  # Also where a callback of fit calls this.
        Health(self._driver).after_single_update(state)
        return state.loss

    def fit_readout(self, trials: Source | None = None, *, regularisation: float = 1.0) -> None:
        """Set the readout's weights and bias by ridge regression on the network's activity inside the window.

        They minimise the sum of squared errors over ``trials``, or else the training data, plus ``regularisation``
        times their own sum of squares. The rest of the network stays as it is, with its noise off.
        """
        self._refuse_own_forward("fit_readout")
        if self._has_classes or (trials is None and self.data is None):
            raise InputError("fit_readout needs trials whose targets are numbers. For classes, make them one-hot.")
        trials = self._batches.gathered(self.data if trials is None else trials)  # type: ignore[arg-type]
        self._checker.scoring(trials, self.window)
        self._weights.calibrate(trials)
        batches = ((batch, keys) for _, batch, keys in self._evaluator.keyed(trials))
        self._weights.load(self._weights.values() | force.ridge(self._driver, self.window, batches, regularisation))

    def calibrate(self, trials: Source | None = None, *, share: float | None = None) -> None:
        """Scale each population's input weights until it fires on ``share`` of the steps; by default 0.02.

        It looks at ``trials``, or else at the training data. A ``Stack`` or ``Network`` does this by itself.
        """
        trials = self._batches.sample(trials)
        self._checker.inputs(trials)
        self._weights.calibrate(trials, share, requested=True)

    def restart(self, data: Source | None = None, *, seed: int | None = None, steps: int | None = None) -> None:
        """Go back to the first weights, optimiser state and an empty history, and keep what has been compiled.

        Args:
            data: the training data from now on, such as the next fold. Calibration is made again, and sees this alone.
            seed: draws new first weights: those of a ``Stack`` or ``Network`` that is built with this seed. Weights
                that were given stay. Each trained matrix of your own network gets its first values in a new order.
            steps: pad batches to at least this many steps, so that folds of unlike length share one compile.
        """
        self.data = self.data if data is None else data
        if isinstance(self.data, Trials):
            self._checker.scoring(self.data, self.window)
        self._batches.pad_to(steps)
        self._weights.restart(seed)
        self._progress = TrainingState(list(self._updater.trained))
        if isinstance(self.data, Trials):
            self._weights.calibrate(self.data)

    def restore_best(self) -> None:
        """Load the weights of the best validation epoch."""
        if not self._progress.best:
            raise InputError("There is no best epoch yet. Train with fit(..., validation=trials).")
        self._driver.forget()
        if self._weights.is_edited_since(self._progress.best, self._progress.best_shape):
            raise InputError(
                "The network has been pruned or edited since its best epoch, whose weights and score are those of the "
                "network as it was. Call restore_best before such an edit, or fit with validation after it."
            )
        self._weights.load(self._progress.best)

    def restore(self, run: str | os.PathLike[str], *, best: bool = True, strict: bool = True) -> None:
        """Load the network's weights from a run folder: the best, if it had validation, else the last.

        Arrays of your own network that are no variables, such as drawn wiring, are restored too. A network that would
        still answer otherwise than the trained one is refused; with ``strict=False`` it gets the variables alone.

        A Trainer without data also learns the run's class names, and refuses trials that number them otherwise.
        """
        folder = RunFolder(run)
        self._weights.restore(folder, best, strict)
        if self.data is None and (folder.path / "config.json").exists():
            self._checker.adopt_labels(folder.config())

    # Using the network. With ``noise``, its noise is on, and ``seed`` fixes each trial's draws. Dropout stays off.

    def check(self, trials: Source) -> None:
        """Raise an ``InputError`` that names the trial, unless these trials can be scored. Nothing is run."""
        self._checker.scoring(self._batches.gathered(trials), self.window)

    def evaluate(
        self, trials: Source, *, by: str | ArrayLike | None = None, noise: bool = False, seed: int = 0
    ) -> dict[Any, Any]:
        """The loss, penalty included, and each metric, by name.

        Args:
            by: the name of a column of ``trials.info``, or (N,) values. The result then holds each value's scores.
            noise: leave the network's noise on. Dropout stays off.
            seed: of the draws, which are each trial's own.
        """
        source = checked_source("What is evaluated", trials, required=True)
        if by is None:
            return self._evaluator.tally(source, noise, seed).scores(self.reduction)
        tallies = self._evaluator.tallies(source, by, noise, seed)
        return {value: sums.scores(self.reduction) for value, sums in tallies.items()}

    def predict(self, trials: Source, *, noise: bool = False, seed: int = 0) -> np.ndarray:
        """The outputs (T, N, K), zero past each trial's length. ``noise`` and ``seed`` are as for ``evaluate``."""
        return self._evaluator.collect("answers", trials, noise, seed)["outputs"]

    def record(
        self,
        trials: Source,
        *,
        layers: bool = True,
        states: bool | str | Sequence[str] = (),
        noise: bool = False,
        seed: int = 0,
    ) -> Recording:
        """What ``st.plots`` draws: the outputs and windows and, with ``layers``, each one's spikes and voltages.

        ``states`` names further ones to keep, by paths such as "motor.w" or "neurons.V"; True keeps all.
        """
        return self._evaluator.record(trials, layers, states, noise, seed)

    def input_gradients(self, trials: Source) -> Any:
        """The gradient of each trial's own loss with respect to its inputs, in the shape that the inputs came in."""
        return self._evaluator.input_gradients(trials)

    def lesion(
        self, population: str, neurons: ArrayLike | None = None, *, window: Window | None = None
    ) -> AbstractContextManager[None]:
        """Within ``with trainer.lesion("motor"):`` that population sends nothing; or only the listed ``neurons`` don't.

        The neurons go on integrating and resetting, and are recorded as silent. It holds for all that the Trainer runs,
        counts or exports, training included. Lesions and stimuli may be nested.

        Args:
            population: its name. In your own network it may also be a state's path, such as that of rate units.
            window: the steps of each trial at which the neurons are silent; all by default.
        """
        return perturbing.in_force(self._driver, perturbing.lesion(self._driver, population, neurons, window))

    def stimulate(
        self, target: str, strength: ArrayLike, neurons: ArrayLike | None = None, *, window: Window | None = None
    ) -> AbstractContextManager[None]:
        """Within ``with trainer.stimulate("motor", 0.5):`` that is added to the population's current at each step.

        Args:
            target: a population, whose first port is driven, or the path of a state, which is added to before each
                step, in its own unit.
            strength: a number, one for each of the neurons, or the name of a column of the trials' ``info``.
            neurons, window: as for ``lesion``.
        """
        return perturbing.in_force(self._driver, perturbing.stimulus(self._driver, target, strength, neurons, window))

    def stream(self, *, noise: bool = False, seed: int = 0) -> Stream:
        """The network as it is now, one step at a time: ``y = stream(x)``, from (B, F) to (B, K) NumPy arrays.

        It keeps its state from call to call, until ``stream.reset()``. ``stream.state`` is that state by path, and may
        be assigned. ``stream.refresh()`` takes up the present weights. ``noise`` and ``seed`` are as for ``predict``.
        """
        self._refuse_own_forward("stream")
        one_of("noise", noise, (False, True))
        return self._driver.stream(noise, seed)

    def cost(self, trials: Source) -> dict[str, Any]:
        """What the network costs to run, counted as NeuroBench defines it: in all and, under "layers", for each.

        "synaptic_operations" is the mean number a trial of non-zero inputs that meet a non-zero weight. There are also
        "accumulates", "multiply_accumulates", "dense_operations", "activation_sparsity", "connection_sparsity" and
        "footprint_bytes".
        """
        self._refuse_own_forward("cost")
        trials = self._batches.gathered(trials)
        self._checker.inputs(trials)
        return count_cost(self._driver, ((batch, keys) for _, batch, keys in self._evaluator.keyed(trials)))

    def settings(self) -> dict[str, Any]:
        """The Trainer's, the network's and the optimiser's settings, as a run's config.json holds them."""
        described = self._config(0, None, "val_loss")
        return {group: described[group] for group in ("trainer", "network", "optimiser")}

    def summary(self) -> dict[str, Any]:
        """A run's metrics.json: the last epoch's training scores and, with validation, the best epoch's scores."""
        return self._progress.scores()

    @property
    def net(self) -> Any:
        """The network."""
        return self._driver.net

    @property
    def opt(self) -> Any:
        """The optimiser; an optax one comes dressed as BrainPy's."""
        return self._updater.opt

    @property
    def backend(self) -> str:
        """The back end that runs the network: "native" or "loop". It may be assigned, as in the constructor.

        On a GPU it is "mixed" where only some populations run in kernels.
        """
        return self._driver.backend().name

    @backend.setter
    def backend(self, name: str) -> None:
        one_of("backend", name, BACKENDS)
        self._driver.requested = name

    @property
    def backends(self) -> dict[str, str]:
        """What runs each population, in words: "CPU kernel", "CUDA kernel", or "XLA" and on a GPU the reason."""
        backend = self._driver.backend()
        return {name: backend.runner_of(name) for name in self._driver.populations}

    @property
    def devices(self) -> int:
        """The number of devices that share each batch."""
        return self._placement.devices

    @property
    def driver(self) -> Driver:
        """The network as the Trainer runs it, with its step, signs and masks. Exports read it."""
        return self._driver

    @property
    def history(self) -> History:
        """Everything so far, over all calls of ``fit`` and ``train``."""
        return self._progress.history()

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "A Trainer holds compiled code, and cannot be pickled or copied. A Stack or a Network can: pass "
            "trainer.net, and make a Trainer where it is needed. fit(run=...) saves a whole training."
        )

    def _config(self, epochs: int, validation: object, monitor: str) -> dict[str, Any]:
        own = {"classifies": self._has_classes, "hooks": own_hooks(self), "monitor": monitor}
        own |= self._constraints
        return config.describe(self, own, self._driver, self._updater, self._placement.devices, epochs, validation)

    def _refuse_own_forward(self, method: str) -> None:
        if "forward" in own_hooks(self):
            raise InputError(
                f"{method}() runs the network alone, so it would leave out what {type(self).__name__}.forward does. "
                f"Use st.Trainer(trainer.net).{method}, and give it the inputs as forward passes them on."
            )

    # What a Classifier or a Regressor does otherwise.

    def _known_width(self) -> int | None:
        """The number of answers, where it is known without a run."""
        return None if "forward" in own_hooks(self) else self._driver.width

    def _width_of(self, outputs: jax.Array, batch: Batch) -> int:
        return outputs.shape[2] if outputs.ndim == 3 else 1

    def _conclude(self, outputs: jax.Array, batch: Batch) -> jax.Array | None:
        """A Recording's predictions."""
        return None

    def _pooled_sums(self, outputs: jax.Array, batch: Batch, mask: jax.Array) -> Sums:
        """For the scores that are no mean over trials. Only under the default loss do outputs estimate the targets."""
        return {} if "loss" in own_hooks(self) else {"moments/guess": tally.moments(outputs, batch.targets, mask)}

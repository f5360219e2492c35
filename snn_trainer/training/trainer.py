"""The Trainer."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import brainpy as bp
import brainpy.math as bm
import jax
import numpy as np

from .. import losses
from ..batch import Batch
from ..errors import InputError
from ..networks import driver_for
from ..optim import Updater
from ..parallel import Placement
from ..recording import Recording
from ..runs import History, RunFolder
from ..runs.loading import load_weights
from ..trials import Augment, Trials
from ..windows import Window, after
from . import fitting, inference, options, startup
from .checks import Checker
from .compiled import Compiled, attributes_read
from .feed import Feed, Source
from .progress import Progress


class Trainer:
    """Trains a network to give each trial's target inside that trial's window, by squared error.

    A new task is a subclass with its own ``loss``; ``metrics``, ``penalty`` and ``forward`` are optional. Any setting,
    and any attribute that a hook reads, may be changed between steps. The step is then compiled again, unless the
    value is held in a ``bm.Variable``.

    Args:
        net: a ``Stack``, any ``bp.DynamicalSystem``, or a ``brainstate.nn.Module``.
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
    """

    _has_classes = False

    def __init__(
        self,
        net: Any,
        opt: Any = None,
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
    ) -> None:
        self.data, self.batch_size, self.by_length, self.augment, self.seed = data, batch_size, by_length, augment, seed
        self.window = after() if window is None else window
        self.reduction, self.clip_norm, self.lr_scale = reduction, clip_norm, lr_scale
        self.remat, self.truncate, self.micro_batch, self.debug = remat, truncate, micro_batch, debug
        self._placement, self._driver = Placement(devices), driver_for(net)
        width = None if self._overrides("forward") else self._driver.width
        self._checker = Checker(self._driver, classes=self._has_classes, width=width)
        if isinstance(data, Trials):
            self._checker.scoring(data, self.window)
        self._updater = Updater(bp.optim.Adam(lr=2e-3) if opt is None else opt, self._driver)
        self._updater.scales(lr_scale)
        self._progress, self._compiled, self._feed = Progress(), Compiled(self), Feed(self)
        if isinstance(data, Trials):
            startup.calibrate(self, data)

    def __setattr__(self, name: str, value: Any) -> None:
        options.check(name, value, vars(self))
        held = vars(self).get(name)
        if isinstance(held, bm.Variable) and not isinstance(value, bm.Variable):
            held.value = value
        else:
            super().__setattr__(name, value)

    if not TYPE_CHECKING:  # It would make type checkers accept any attribute.

        def __getattribute__(self, name: str) -> Any:
            if (read := attributes_read.get()) is not None:
                read.add(name)
            return object.__getattribute__(self, name)

    @property
    def net(self) -> Any:
        return self._driver.net

    @property
    def opt(self) -> Any:
        return self._updater.opt

    @property
    def history(self) -> History:
        """Everything so far, over all calls of ``fit`` and ``train``."""
        return self._progress.history()

    # Hooks. They run inside the compiled step, on a whole batch.

    def loss(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        """One value a trial, shape (B,)."""
        return losses.squared_error(outputs, batch.targets, self.window.mask(batch), over_time=self.reduction)

    def metrics(self, outputs: jax.Array, batch: Batch) -> dict[str, jax.Array]:
        """Further scores by name, each one value a trial. Their means go into ``evaluate`` and the history."""
        return {}

    def penalty(self, rates: list[jax.Array], batch: Batch) -> jax.Array | float:
        """Added to each trial's loss. ``rates`` holds each spiking layer's (B, H) firing rates in Hz."""
        return 0.0

    def forward(self, batch: Batch) -> jax.Array:
        """The outputs (T, B, K). To change the inputs, call ``super().forward(batch.with_inputs(x))``."""
        return self._driver.run(batch)

    def rasters(self, batch: Batch) -> list[jax.Array]:
        """For use in a hook: each spiking layer's differentiable (T, B, H) spikes. This runs the network again."""
        return self._driver.rasters(batch)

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
        callbacks: Sequence[fitting.Callback] = (),
        checkpoint_every: int | None = None,
        progress: bool = True,
    ) -> History:
        """Train for ``epochs`` more epochs, and return this call's history. The last weights stay in place.

        Args:
            validation: scored after each epoch. The best epoch's weights are kept for ``restore_best``.
            run: a folder for the settings, checkpoints, history and loss plot. Another run in it is refused.
            resume: continue the run in that folder exactly, or start it. ``epochs`` is then the total.
            overwrite: replace the run in that folder.
            monitor: the score that picks the best epoch. Lower is better, unless its name ends in "accuracy".
            patience: stop after this many epochs in which it has not improved.
            tolerance: stop once an epoch's training loss is at most this.
            callbacks: functions of ``(trainer, row)``, called with each epoch's scores. Returning True stops.
            checkpoint_every: updates between checkpoints, besides the one at each epoch's end; 1000 by default.
            progress: show the loss and the time left on stderr.
        """
        return fitting.Fit(
            self, epochs, validation, run, resume, overwrite, monitor, patience, tolerance, callbacks,
            checkpoint_every, progress,
        )()  # fmt: skip

    def f_train(self, epochs: int) -> np.ndarray:
        """``fit(epochs).batch_loss``."""
        return self.fit(epochs).batch_loss

    def train(self, X: Any, Y: Any, onset: Any = None) -> float:
        """One update on X (T, B, F), Y and onset (B,). Returns the loss before it."""
        return fitting.one_update(self, Trials(X, Y, onsets=onset))

    def evaluate(self, trials: Source) -> dict[str, float]:
        """The loss, penalty included, and each metric, without dropout or noise."""
        return inference.evaluate(self, trials)

    def predict(self, trials: Trials) -> np.ndarray:
        """The outputs (T, N, K), zero past each trial's length."""
        return inference.predict(self, trials)[0]

    def record(self, trials: Trials, *, layers: bool = True) -> Recording:
        """What ``st.plots`` draws: the outputs and windows and, with ``layers``, each one's spikes and voltages."""
        return inference.record(self, trials, layers)

    def input_gradients(self, trials: Trials) -> Any:
        """The gradient of each trial's own loss with respect to its inputs, in the shape that the inputs came in."""
        return inference.input_gradients(self, trials)

    def restore_best(self) -> None:
        """Load the weights of the best validation epoch."""
        if not self._progress.best:
            raise InputError("There is no best epoch yet. Train with fit(..., validation=trials).")
        load_weights(self._driver, self._progress.best)

    def restore(self, run: str | os.PathLike[str], *, best: bool = True) -> None:
        """Load the network's weights from a run folder: the best, if it had validation, else the last."""
        load_weights(self._driver, RunFolder(run).weights(best=best))

    def _overrides(self, hook: str) -> bool:
        return not getattr(getattr(self, hook), "__module__", "").startswith("snn_trainer.training.")

    def _conclude(self, outputs: jax.Array, batch: Batch) -> jax.Array | None:
        """A Recording's predictions."""
        return None

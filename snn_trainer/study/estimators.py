"""The network of ``snn-trainer train``, behind scikit-learn's interface."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError, whole_number
from ..masks import r_squared, window_means
from ..model.drivers import driver_for
from ..networks import description
from ..runs.loading import load_weights, weights_of
from ..training import Classifier, Regressor, Trainer
from ..trials import Augment, Trials
from ..trials.stills import USUAL_STEPS
from ..windows import Window, parse
from .baseline import check_installed
from .learners import Learner

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
except ImportError:  # The names can be imported all the same, and say what is missing when they are used.

    class _WithoutScikitLearn:
        def __new__(cls, *_: object, **__: object) -> Self:
            check_installed()
            return super().__new__(cls)

    BaseEstimator = _WithoutScikitLearn
    ClassifierMixin, RegressorMixin = type("ClassifierMixin", (), {}), type("RegressorMixin", (), {})

Range = float | tuple[float, float]


@dataclass(kw_only=True, eq=False, repr=False)
class _SpikingEstimator(BaseEstimator):
    """The flags that both estimators take. None leaves the choice to the training data, as in the shell."""

    dt: float | None = None
    onset: int = 0
    steps: int | None = None
    hidden: int | tuple[int, ...] | list[int] | None = None
    conv: int | tuple[int, ...] | list[int] | None = None
    kernel: int | None = None
    downsample: str | None = None
    norm: str | None = None
    for_nir: str | bool | None = None
    cell: str | None = None
    recurrent: bool | None = None
    connect: float | None = None
    tau: Range | None = None
    readout_tau: Range | None = None
    delays: float | None = None
    dropout: float | None = None
    input_dropout: float | None = None
    augment: Augment | str | None = None
    weight_decay: float | None = None
    lr: float | None = None
    batch_size: int | None = None
    epochs: int | None = None
    validation: float | None = None
    patience: int | None = None
    window: Window | str | None = None
    scale: bool | None = None
    rule: str | None = None
    truncate: int | None = None
    start_from: str | None = None
    reset: str | None = None
    bits: int | None = None
    prune: float | None = None
    latency: int | None = None
    seed: int = 0
    backend: str | None = None
    remat: int | None = None
    micro_batch: int | None = None
    devices: int | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """A Trainer holds compiled code, so it is stored as its network's description and weights."""
        state = dict(super().__getstate__())
        if (trainer := state.pop("trainer_", None)) is not None:
            options = {"window": repr(trainer.window), "batch_size": trainer.batch_size}
            options |= {"pool": trainer.pool} if isinstance(trainer, Classifier) else {}
            state["_stored"] = description.describe(trainer.net), weights_of(trainer.driver), options
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored = state.pop("_stored", None)
        super().__setstate__(state)
        if stored is not None:
            described, weights, options = stored
            net = description.rebuild(described, self.backend or "auto")
            load_weights(driver_for(net), weights)
            kind = Classifier if "pool" in options else Regressor
            self.trainer_: Trainer = kind(net, **options | {"window": parse(options["window"])})

    def _train(self, trials: Trials, groups: ArrayLike | None, **changes: Any) -> Trials:
        """Returns the trials, with their labels numbered as the outputs are."""
        settings = self.get_params(deep=False) | changes
        seed = whole_number("seed", settings.pop("seed"), least=0)
        del settings["dt"], settings["onset"], settings["steps"]
        if groups is not None and np.shape(groups) != (len(trials),):
            raise InputError(f"groups must have one value a trial, shape ({len(trials)},), not {np.shape(groups)}.")
        learner = Learner(trials, None, seed, settings)
        self.trainer_ = learner.learn(learner.trials, None if groups is None else np.asarray(groups))
        self.n_features_in_ = trials.channels
        self._held_for = trials.steps if trials.still else None
        return learner.trials

    def _inputs(self, X: ArrayLike) -> np.ndarray:
        from sklearn.utils import check_array

        inputs = check_array(X, allow_nd=True, ensure_2d=False, estimator=self, input_name="X")
        if inputs.ndim not in (2, 3, 4):
            raise InputError(
                f"X must be (trials, steps, channels); or, for still inputs, (trials, features) or (trials, channels, "
                f"height, width). It is {inputs.shape}. Reshape your data: X[:, None] is one feature."
            )
        return inputs

    def _trials(self, inputs: np.ndarray, targets: np.ndarray | None = None, **options: Any) -> Trials:
        onsets = np.full(len(inputs), whole_number("onset", self.onset, least=0))
        if inputs.ndim != 3:
            steps = USUAL_STEPS if self.steps is None else self.steps
            return Trials.from_static(inputs, targets, steps=steps, onsets=onsets, dt=self.dt, **options)
        if self.steps is not None:
            raise InputError(
                f"steps says how long a still input is held, but X of {inputs.shape} is (trials, steps, channels). For "
                "grey images pass X[:, None]."
            )
        return Trials(inputs.swapaxes(0, 1), targets, onsets=onsets, dt=self.dt, **options)

    def _new_trials(self, X: ArrayLike) -> Trials:
        from sklearn.utils.validation import check_is_fitted

        check_is_fitted(self)
        trials = self._trials(self._inputs(X))
        if trials.channels != self.n_features_in_:
            raise InputError(
                f"X has {trials.channels} features, but {type(self).__name__} is expecting {self.n_features_in_} "
                "features as input. Those are the channels, on the last axis."
            )
        if self._held_for != (trials.steps if trials.still else None):
            fitted = "a course in time" if self._held_for is None else f"still inputs, held for {self._held_for} steps"
            raise InputError(f"This {type(self).__name__} was fitted to {fitted}, and X of {np.shape(X)} is not.")
        return trials

    def _targets(self, y: ArrayLike | None, trials: int, **options: Any) -> np.ndarray:
        from sklearn.utils import check_array

        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        targets = check_array(y, ensure_2d=False, estimator=self, input_name="y", **options)
        if len(targets) != trials:
            raise InputError(
                f"X has {trials} trials but y has {len(targets)}. Both have the trials on their first axis."
            )
        return targets


@dataclass(kw_only=True, eq=False, repr=False)
class SpikingClassifier(ClassifierMixin, _SpikingEstimator):
    """A scikit-learn classifier of (N, T, F) trials, with a label each. Needs the ``study`` extra.

    X may also be still: (N, F) features, or (N, C, H, W) images.
    It takes the flags of ``snn-trainer train`` as keywords, and picks the others as a fold of ``crossvalidate`` does.

    Args:
        dt: milliseconds in a step; 1 by default.
        onset: the step at which each trial's default window opens.
        steps: for how many a still input is held; 8 by default.
        class_weight: "balanced", "none", or a dict by label. By default "balanced" where the classes are uneven.

    Attributes:
        classes_: the labels, sorted.
        trainer_: the fitted ``Classifier``, for ``record``, ``lesion`` and its ``net``.

    Example:
        >>> side = np.arange(24) % 2
        >>> X = np.random.default_rng(0).poisson(0.1 + 2 * np.eye(2)[side, None], (24, 10, 2))
        >>> model = SpikingClassifier(hidden=8, epochs=1, backend="loop").fit(X, np.array(["left", "right"])[side])
        >>> model.classes_.tolist(), model.predict_proba(X).shape
        (['left', 'right'], (24, 2))
    """

    pool: str | None = None
    class_weight: str | Mapping[Any, float] | None = None

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Train a new network. If trials are held out for validation, they are whole ``groups``."""
        from sklearn.utils.multiclass import check_classification_targets
        from sklearn.utils.validation import column_or_1d

        inputs = self._inputs(X)
        labels = column_or_1d(self._targets(y, len(inputs), dtype=None), warn=True)
        check_classification_targets(labels)
        classes, numbers = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise InputError(f"y has one class, {classes[0]}, so there is nothing to tell apart.")
        weights: Any = self.class_weight
        if isinstance(weights, Mapping):
            if unknown := [label for label in weights if label not in classes.tolist()]:
                raise InputError(f"class_weight names {unknown[0]!r}, but the classes are {classes.tolist()}.")
            weights = [weights.get(label, 1.0) for label in classes.tolist()]
        trials = self._trials(inputs, numbers, classes=list(map(str, classes)))
        learned = np.asarray(self._train(trials, groups, class_weight=weights).targets)
        # A network that was started from has its own order of classes, and perhaps more of them.
        self._outputs = learned[np.unique(numbers, return_index=True)[1]]
        self.classes_ = classes
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """(N, C), in the order of ``classes_``."""
        trials = self._new_trials(X)
        assert isinstance(self.trainer_, Classifier)
        found = self.trainer_.probabilities(trials)[:, self._outputs]
        return found / found.sum(1, keepdims=True)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """(N,) the likeliest label."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]


@dataclass(kw_only=True, eq=False, repr=False)
class SpikingRegressor(RegressorMixin, _SpikingEstimator):
    """The same as ``SpikingClassifier``, for values: y is (N,), (N, K), or (N, T, K) with a target at each step.

    Attributes:
        trainer_: the fitted ``Regressor``.

    Example:
        >>> X = np.random.default_rng(0).normal(size=(24, 10, 2))
        >>> SpikingRegressor(hidden=8, epochs=1, backend="loop").fit(X, X.mean(1)).predict(X).shape
        (24, 2)
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Train a new network. If trials are held out for validation, they are whole ``groups``."""
        inputs = self._inputs(X)
        targets = self._targets(y, len(inputs), dtype=float, allow_nd=True)
        if targets.ndim > 2 and inputs.ndim == 3 and targets.shape[:-1] != inputs.shape[:2]:
            raise InputError(f"A target at each step is (N, T, K), with {inputs.shape[:2]} first, not {targets.shape}.")
        self._train(self._trials(inputs, targets.swapaxes(0, 1) if targets.ndim == 3 else targets), groups)
        self._target_axes = targets.ndim
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """In the shape of ``fit``'s y: the outputs at each step, or their mean over the window."""
        trials = self._new_trials(X)
        recording = self.trainer_.record(trials, layers=False)
        if self._target_axes == 3:
            return recording.outputs.swapaxes(0, 1).astype(float)
        means = window_means(recording.outputs, recording.window)
        return means[:, 0] if self._target_axes == 1 else means

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """R², averaged over the targets. With a target at each step, it is over the steps of the window."""
        if np.ndim(y) < 3:
            return float(super().score(X, y, sample_weight))
        trials = self._new_trials(X)
        recording = self.trainer_.record(trials, layers=False)
        inside = recording.window
        weights = np.broadcast_to(1.0 if sample_weight is None else sample_weight, inside.shape)[inside]
        return r_squared(recording.outputs[inside], np.asarray(y, float).swapaxes(0, 1)[inside], weights[:, None])

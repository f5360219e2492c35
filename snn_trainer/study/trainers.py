"""From a recipe and some trials to a Trainer."""

from typing import Any

import brainpy as bp
import jax
import jax.numpy as jnp
import numpy as np

from .. import losses, windows
from ..batch import Batch
from ..errors import InputError, inform
from ..exports.nir.exporting import to_nir
from ..exports.nir.importing import from_nir
from ..networks import Network, Stack
from ..runs import RunFolder, load_network
from ..training import Classifier, Regressor, Trainer
from ..trials import Trials
from . import layers, scaling, settings
from .recipe import Recipe, has_classes, is_nir
from .rows import Rows

_MOST_CLASSES = 10_000
_UNSCALED = (1.0, 0.0)


class ScaledRegressor(Regressor):
    """Squared error in units of each target's spread, which the network's output scaling holds, so all count alike."""

    def loss(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        spread = self.net.output_scaling.scale.value
        weights = jnp.where(spread > 0, 1 / spread, 0)
        targets = None if batch.targets is None else batch.targets * weights
        return losses.squared_error(outputs * weights, targets, self.window.mask(batch))  # type: ignore[arg-type]


def training_and_validation(
    known: Trials, recipe: Recipe, seed: int, groups: str | np.ndarray | None
) -> tuple[Trials, Trials | None]:
    validation = None
    if isinstance(recipe.validation, str):
        validation = Trials.load(recipe.validation)
    elif recipe.validation:
        known, validation = known.split(recipe.validation, seed=seed, groups=groups)
    if recipe.pieces is None:
        return known, validation
    # Cut only now, so that no piece straddles the split.
    length, stride, warmup = recipe.pieces
    return known.pieces(min(length, int(known.lengths.max())), stride=stride, warmup=warmup), validation


def network(recipe: Recipe, trials: Trials, seed: int, backend: str) -> Network:
    """A network in the shape that the trials need. ``fit_scaling`` then gives it their units."""
    net = _new_or_trained(recipe, trials, seed, backend)
    if recipe.for_nir is not None:
        try:
            to_nir(net, target=None if recipe.for_nir == "any" else recipe.for_nir)
        except InputError as error:
            raise InputError(f"--for-nir: this network could not be exported, so it is not trained. {error}") from None
    return net


def _new_or_trained(recipe: Recipe, trials: Trials, seed: int, backend: str) -> Network:
    if recipe.start_from is not None:
        return _trained(recipe, recipe.start_from, trials, backend)
    targets = Rows.of(trials, windows.parse(recipe.window)).take(trials.targets)
    width = _count_classes(trials, targets) if has_classes(trials) else targets.shape[1]
    return Stack(
        *layers.of(recipe, trials, width),
        dt=trials.dt or 1.0,
        seed=seed,
        backend=backend,
        calibrate=recipe.calibrate,
        input_scaling=_UNSCALED if recipe.scale_inputs else None,
        output_scaling=_UNSCALED if recipe.scale_targets else None,
    )


def fit_scaling(net: Network, recipe: Recipe, training: Trials) -> None:
    """Have the network standardise its inputs, and give its outputs the targets' mean and spread."""
    if recipe.scale_inputs:
        inputs = scaling.of_inputs(training)
        if recipe.conv or (training.still and training.image_shape):
            inputs = inputs.shared_by(layers.input_shape(training)[0])
        net.input_scaling = (inputs.inverse, -inputs.centre * inputs.inverse)  # type: ignore[assignment]
    if recipe.scale_targets:
        rows = Rows.of(training, windows.parse(recipe.window))
        targets = scaling.of_targets(rows.take(training.targets), rows.weights)
        net.output_scaling = (targets.spread, targets.centre)  # type: ignore[assignment]


def trainer_kind(net: Network, recipe: Recipe, trials: Trials) -> type[Trainer]:
    if has_classes(trials):
        return Classifier
    if net.output_scaling is not None:
        return ScaledRegressor
    return Regressor if recipe.reports_r2 else Trainer


def scoring_options(net: Network, recipe: Recipe, trials: Trials) -> dict[str, Any]:
    options: dict[str, Any] = {"window": recipe.scored()}
    if recipe.pool is not None and not has_classes(trials):
        raise InputError("--pool is for class labels, but the targets are floats.")
    if recipe.pool is not None:
        return options | {"pool": None if recipe.pool == "none" else recipe.pool}
    answers_by_spikes = has_classes(trials) and all(net.populations[name].spiking for name in net.graph.outputs)
    return options | {"pool": "count"} if answers_by_spikes and not trials.per_step else options


def trainer(kind: type[Trainer], net: Network, recipe: Recipe, training: Trials, **options: Any) -> Trainer:
    """``options`` are further ones of the Trainer."""
    fit_scaling(net, recipe, training)
    if recipe.class_weight != "none":
        if not has_classes(training):
            raise InputError("--class-weight is for class labels, but the targets are floats.")
        names = training.classes or [str(label) for label in range(int(np.max(np.asarray(training.targets))) + 1)]
        options["class_weight"] = settings.class_weight_of(recipe.class_weight, names)
    if recipe.lr * recipe.weight_decay >= 1:
        raise InputError(
            f"--weight-decay {recipe.weight_decay:g} at --lr {recipe.lr:g} would erase the weights at once."
        )
    rate = bp.optim.CosineAnnealingLR(recipe.lr, recipe.epochs)
    return kind(
        net,
        bp.optim.AdamW(lr=rate, weight_decay=recipe.weight_decay) if recipe.weight_decay else bp.optim.Adam(lr=rate),
        training,
        batch_size=recipe.batch_size,
        clip_norm=1.5,
        augment=settings.augment_of(recipe.augment),
        truncate=recipe.truncate,
        rule=recipe.rule,
        **scoring_options(net, recipe, training),
        **options,
    )


def _trained(recipe: Recipe, source: str, trials: Trials, backend: str) -> Network:
    """The network of a run or a NIR file. It keeps the scaling that its weights were learned with."""
    if is_nir(source):
        if trials.dt is None:
            raise InputError(f"{source} does not say how long a step is, and nor do the trials. Save them with dt.")
        net = from_nir(source, dt=trials.dt, reset=recipe.reset, backend=backend)
    else:
        net = load_network(source, backend=backend)
        learned = RunFolder(source).config()["classes"]
        classes = list(trials.classes or ())
        if learned and classes and learned[: len(classes)] != classes:
            if len(learned) != len(classes):
                raise InputError(
                    f"The {len(learned)} outputs of {source} stand for {learned}, and cannot stand for the "
                    f"{len(classes)} classes {classes}. Name the classes alike, or leave out --start-from."
                )
            inform(f"The outputs of {source} stand for {learned}, and are now trained to stand for {classes}.")
    if recipe.bits is not None:
        for projection in net.projections:
            if not projection.identity:
                projection.bits = recipe.bits
    if recipe.prune is not None:
        net.prune(recipe.prune)
    return net


def _count_classes(trials: Trials, labels: np.ndarray) -> int:
    count = len(trials.classes) if trials.classes else int(labels.max(initial=0)) + 1
    if count > _MOST_CLASSES:
        raise InputError(f"Integer targets are classes, but one is {count - 1}. Save them as floats to regress.")
    return max(count, 2)

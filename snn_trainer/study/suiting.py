"""The defaults that follow from a training part: its time scales, and how easily it is learned by heart.

They are measured, and never picked by a score. Each is rounded, so that the folds of a study mostly agree and share
one compiled network.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from .. import windows
from ..trials import Trials
from ..trials.access import holds_counts
from . import timescales
from .recipe import FEW_TRIALS, Recipe, has_classes, pieces_of
from .rows import Rows

MEASURED = (
    "tau", "readout_tau", "pieces", "cell", "input_dropout", "hidden", "recurrent", "latency", "weight_decay",
    "class_weight",
)  # fmt: skip

_BRISK = 8  # The time scale, in beats, up to which a target is as quick as a reach.
_SCALES_TO_VALIDATE = 30  # A stretch with fewer of the target's time scales is too short to pick an epoch by.


def suited(recipe: Recipe, known: Trials, given: Collection[str], *, balance: bool, is_fold: bool = False) -> Recipe:
    """The recipe for these training trials. The settings that were ``given`` stay.

    Args:
        balance: whether all classes are to count alike.
        is_fold: whether the network is scored on another part, so that it can do without validation.
    """
    found: dict[str, Any] = {"class_weight": "balanced"} if balance else {}
    if known.per_step:
        found |= _for_a_course(recipe, known, is_fold and recipe.patience is None)
    elif len(known) < FEW_TRIALS and recipe.start_from is None:
        found |= _for_few_trials(recipe, known)
    fixed = {*given, *("hidden", "recurrent") * bool(recipe.conv), *("cell",) * bool(recipe.for_nir)}
    return replace(recipe, **{name: value for name, value in found.items() if name not in fixed})


def _for_a_course(recipe: Recipe, known: Trials, may_train_on_all: bool) -> dict[str, Any]:
    """A slow target needs a memory to match, and pieces that are long enough to fill it."""
    if recipe.tau is None and recipe.pieces is None:
        return {}
    beat = timescales.beat_of(known)
    scale = timescales.of_course(known, Rows.of(known, windows.parse(recipe.window)))
    slowness = 2 ** round(np.log2(max(scale, 1) / (_BRISK * beat)))
    if slowness <= 1:
        return {}
    found: dict[str, Any] = {}
    if recipe.pieces is not None and known.lengths.max() // 6 > recipe.pieces.length < 3 * _BRISK * beat * slowness:
        pieces = pieces_of(known, 3 * _BRISK * beat * slowness)
        found["pieces"] = pieces._replace(stride=max(recipe.pieces.stride, pieces.length // 6))
    if may_train_on_all and Recipe.validation * known.lengths.sum() < _SCALES_TO_VALIDATE * scale:  # type: ignore[operator]
        found["validation"] = 0.0
    if recipe.start_from is None:
        found["input_dropout"] = round(min(recipe.input_dropout * slowness**0.5, 0.35), 2)  # More steps average it out.
        ms = beat * (known.dt or 1.0)
        found["tau"] = (round(ms / 2 * slowness**0.5, 3), 4 * ms * slowness)
        found["readout_tau"] = (ms / 2 * slowness, 2 * ms * slowness)
        found |= {"cell": "lif"} if slowness >= 4 else {}  # Adaptation would filter the slow course out.
    return found


def _for_few_trials(recipe: Recipe, known: Trials) -> dict[str, Any]:
    """The more channels there are for each trial, the more easily the trials are learned by heart."""
    crowding = round(min(3 * known.channels / len(known), 1.0) * 4) / 4
    is_usual_window = windows.parse(recipe.window) == windows.after()
    if has_classes(known) and holds_counts(known):
        found: dict[str, Any] = {"weight_decay": crowding} | ({"hidden": (128,)} if known.channels > 100 else {})
        return found | ({"latency": timescales.latency_of(known)} if is_usual_window else {})
    # Decay would shrink values towards their mean. Recurrence stays wherever the answer may have to be remembered.
    needs_no_memory = is_usual_window and not known.onsets.any() and recipe.connect is None
    return {"recurrent": False} if crowding >= 0.5 and needs_no_memory else {}

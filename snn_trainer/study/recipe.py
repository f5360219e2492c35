"""The settings that ``train`` and ``crossvalidate`` pick for a set of trials."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import windows
from ..errors import InputError, one_of, positive, whole_number
from ..runs import RunFolder, schema
from ..trials import Trials
from ..trials.access import holds_counts
from . import settings
from .timescales import beat_of

CELLS = ("adlif", "lif", "cubalif", "alif", "sinabs", "if")
SPIKING_POOLS = ("count", "first_spike")

FEW_TRIALS = 600

_OF_A_NEW_NETWORK = (
    "hidden", "cell", "recurrent", "connect", "dropout", "input_dropout", "scale", "delays", "tau", "readout_tau",
    "conv", "kernel", "downsample", "norm",
)  # fmt: skip
_FEWEST_PIECES = 250  # Those of a short recording overlap more, or its epochs would have too few updates.
_SHORTEST = 40  # The steps that a continuous recording needs.


class Pieces(NamedTuple):
    """How a continuous recording is cut, in steps. A piece starts from rest, so its ``warmup`` is not scored."""

    length: int
    stride: int
    warmup: int


@dataclass(frozen=True)
class Recipe:
    """All that decides what is learned. The first group of fields are flags of ``snn-trainer train``."""

    hidden: tuple[int, ...] = (128, 128)
    cell: str = "adlif"
    recurrent: bool = True
    connect: float | None = None
    dropout: float = 0.15
    input_dropout: float = 0.0
    lr: float = 0.01
    batch_size: int = 64
    epochs: int = 30
    patience: int | None = None
    validation: float | str = 0.1  # A share, or a file.
    window: str = "after"
    pool: str | None = None
    truncate: int | None = None
    rule: str = "bptt"
    scale: bool = True
    delays: float | None = None
    bits: int | None = None
    prune: float | None = None
    start_from: str | None = None
    reset: str | None = None
    tau: tuple[float, float] | None = None  # In ms, as is the next.
    readout_tau: tuple[float, float] | None = None
    pieces: Pieces | None = None  # For one continuous recording.
    latency: int = 0  # The steps by which the window is moved.
    augment: str = "none"
    weight_decay: float = 0.0
    class_weight: str = "none"
    conv: tuple[int, ...] = ()
    kernel: int = 3
    downsample: str = "max"
    norm: str = "none"
    for_nir: str | None = None

    calibrate: float = 0.02
    scale_inputs: bool = False
    scale_targets: bool = False
    reports_r2: bool = True

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Recipe":
        current = schema.current_recipe(dict(stored))
        values: dict[str, Any] = {name: tuple(x) if isinstance(x, list) else x for name, x in current.items()}
        values["pieces"] = values["pieces"] and Pieces(*values["pieces"])
        return cls(**values)

    def scored(self) -> windows.Window:
        """The steps from which the network's answer is taken."""
        window = windows.parse(self.window)
        return window.shift(self.latency) if self.latency else window

    def settings(self) -> dict[str, Any]:
        """The flags that give this recipe."""
        idle: tuple[str, ...] = () if self.start_from is None else _OF_A_NEW_NETWORK
        idle += ("hidden", "recurrent") * (not self.hidden) + ("conv", "kernel", "downsample") * (not self.conv)
        return {name: getattr(self, name) for name in SETTINGS if name not in idle}

    def with_settings(self, given: Mapping[str, Any]) -> "Recipe":
        """The recipe with the user's choices, which are checked. None is no choice."""
        for name in given:
            one_of("A setting's name", name, SETTINGS)
        chosen = {name: value for name, value in given.items() if value is not None}
        if "window" in chosen:
            chosen["window"] = str(chosen["window"])
        if "start_from" in chosen:
            chosen["start_from"] = str(Path(chosen["start_from"]).resolve())
        if "connect" in chosen and positive("--connect", chosen["connect"]) > 1:
            raise InputError(f"--connect is the chance of each recurrent synapse, at most 1, not {chosen['connect']}.")
        if "connect" in chosen and not chosen.setdefault("recurrent", True):
            raise InputError("--connect makes the recurrence sparse, so it does not go with --no-recurrent.")
        chosen |= {name: read(name, chosen[name]) for name, read in settings.READERS.items() if name in chosen}
        if "pieces" in chosen:
            if self.pieces is None:
                raise InputError("--pieces says how one continuous recording is cut, but these are trials.")
            chosen["pieces"] = Pieces(*chosen["pieces"])
        recipe = replace(self, **self._implied_by(chosen) | chosen)
        recipe._check_layers(chosen)
        if "readout_tau" in chosen and recipe.pool in SPIKING_POOLS:
            raise InputError(f"--readout-tau is for a leaky readout, but with --pool {recipe.pool} the outputs spike.")
        if recipe.pieces and recipe.latency:
            raise InputError("--latency moves the window of trials, but this is one continuous recording.")
        if recipe.start_from is not None and (idle := [name for name in chosen if name in _OF_A_NEW_NETWORK]):
            raise InputError(f"--{idle[0].replace('_', '-')} shapes a new network, but --start-from gives one.")
        if recipe.start_from is None and recipe.prune is not None:
            raise InputError("--prune removes a trained network's smallest weights. Name its run with --start-from.")
        if recipe.reset is not None and not is_nir(recipe.start_from):
            raise InputError("--reset says how the neurons of a NIR file reset. Name one with --start-from.")
        if recipe.delays is not None:
            positive("--delays", recipe.delays)
        one_of("--cell", recipe.cell, CELLS)
        positive("--lr", recipe.lr)
        whole_number("--epochs", recipe.epochs)
        if not isinstance(recipe.validation, str) and positive("--validation", recipe.validation, or_zero=True) >= 1:
            raise InputError(f"--validation is a share of the trials, below 1, or a file, not {recipe.validation}.")
        if recipe.pieces and recipe.window != Recipe.window:
            raise InputError(
                "--window chooses steps in trials, but this is one continuous recording. Leave it out, and mark steps "
                "that must not be scored with Trials(mask=...)."
            )
        return recipe if recipe.scale else replace(recipe, scale_inputs=False, scale_targets=False)

    def _implied_by(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults that these choices change, unless they are the recipe's own already."""
        implied: dict[str, Any] = {}
        if chosen.get("conv") and not self.conv:
            implied |= {"hidden": (), "cell": "lif", "recurrent": False, "norm": "batch", "dropout": 0.1}
            implied |= {"calibrate": 0.1, "lr": min(self.lr, 0.005)}
        if "for_nir" in chosen and chosen["for_nir"] != self.for_nir:
            tool = chosen["for_nir"]
            implied |= {"cell": "sinabs" if tool == "sinabs" else "lif"}
            implied |= {"recurrent": False} if tool in ("snntorch", "sinabs") else {}
            implied |= {"downsample": "mean"} if tool == "sinabs" else {}
            implied |= {"pool": "count"} if tool == "snntorch" and not self.scale_targets else {}
        return implied

    def _check_layers(self, chosen: Collection[str]) -> None:
        def refuse(why: str, *names: str) -> None:
            for name in (name for name in names if name in chosen):
                raise InputError(f"--{name.replace('_', '-')} {why}.")

        if not self.conv:
            refuse("shapes convolutions, and there are none. Ask for some with --conv", "kernel", "downsample")
            whole_number("The number of layers in --hidden", len(self.hidden))
        if not self.hidden and self.recurrent:
            refuse("is for the layers of --hidden, and there are none after --conv", "connect", "recurrent")
        if self.cell == "if":
            refuse("has no use with --cell if, which does not leak", "tau")
        one_of("--downsample", self.downsample, ("max", "mean", "stride", "none"))
        one_of("--norm", self.norm, ("batch", "none"))
        one_of("--for-nir", self.for_nir, (None, "any", "snntorch", "sinabs", "norse"))


_NAMES = [field.name for field in fields(Recipe)]
SETTINGS = tuple(_NAMES[: _NAMES.index("calibrate")])

CUED = Recipe(hidden=(128,), dropout=0.0, batch_size=32, epochs=15)
_SMALL = Recipe(hidden=(64,), batch_size=16, epochs=60)
# With recurrence, or without heavy noise, a network learns a recording session's few trials by heart.
_SESSION = replace(_SMALL, recurrent=False, dropout=0.3, calibrate=0.05, augment="drop=0.2")


def has_classes(trials: Trials) -> bool:
    return np.asarray(trials[0].targets).dtype.kind == "i"


def is_nir(source: str | None) -> bool:
    return source is not None and Path(source).suffix.lower() == ".nir"


def choose(trials: Trials) -> Recipe:
    """The defaults for the kind and the amount of data. ``suiting.suited`` then fits them to a training part."""
    classes = has_classes(trials)
    counts = holds_counts(trials)
    if trials.continuous or trials.starts is not None or (trials.per_step and counts and not classes):
        return replace(_decoder(trials), scale_targets=not classes)
    if trials.still:
        return replace(_for_stills(trials), scale_inputs=True, scale_targets=not classes)
    if len(trials) < FEW_TRIALS and classes and counts:
        return _SESSION
    return replace(_by_size(len(trials)), scale_inputs=not counts, scale_targets=not classes)


def for_folds(trials: Trials) -> Recipe:
    """A tenth of a small fold is too few trials to pick an epoch by, so it trains on all, as its baseline does."""
    recipe = choose(trials)
    return replace(recipe, validation=0.0) if len(trials) < FEW_TRIALS and not trials.per_step else recipe


def for_fine_tuning(recipe: Recipe, source: str) -> Recipe:
    """Gentler steps, and the window and the pooling that the run was trained with."""
    recipe = replace(recipe, lr=recipe.lr / 5, scale_inputs=False, scale_targets=False)
    if is_nir(source) or recipe.pieces:
        return recipe
    trained = RunFolder(source).config()["trainer"]
    pool = trained.get("pool", "auto")
    return replace(recipe, window=trained["window"], pool={"auto": None, None: "none"}.get(pool, pool))


def unrecorded(trials: Trials, config: Mapping[str, Any]) -> Recipe:
    """The recipe of a run that does not record one, as far as its configuration shows it."""
    recipe = _SESSION if config["trainer"]["augment"] else _by_size(len(trials))
    return replace(recipe, scale=False, reports_r2=False)


def _by_size(trials: int) -> Recipe:
    return _SMALL if trials < FEW_TRIALS else Recipe(epochs=int(np.clip(100_000 // trials, 10, 60)))


def _for_stills(trials: Trials) -> Recipe:
    """There is nothing to remember, and neurons must answer within a few steps."""
    dt = trials.dt or 1.0
    quick = {"tau": (dt, 4 * dt), "readout_tau": (dt, 2 * dt), "calibrate": 0.15, "lr": 0.005}
    hidden = (64,) if len(trials) < FEW_TRIALS else (256,)
    return replace(_by_size(len(trials)), hidden=hidden, cell="lif", recurrent=False, **quick)  # type: ignore[arg-type]


def _decoder(trials: Trials) -> Recipe:
    """For behaviour that goes on while the neurons fire, such as the velocity of a hand."""
    beat = beat_of(trials)
    beat_ms = beat * (trials.dt or 1.0)
    pieces = pieces_of(trials, 60 * beat) if trials.continuous else None
    examples = trials.lengths.sum() / pieces.stride if pieces else len(trials)
    return Recipe(
        hidden=(256,),
        dropout=0.05,
        input_dropout=min(0.35, trials.channels / 300),  # Few channels cannot stand in for each other.
        lr=0.005,
        batch_size=32 if examples >= 400 else 16,
        epochs=int(np.clip(20_000 // examples, 20, 50 if pieces else 80)),
        calibrate=0.08 / beat**0.5,
        scale_inputs=True,
        tau=(beat_ms / 2, 4 * beat_ms),
        readout_tau=(beat_ms / 2, 2 * beat_ms),
        pieces=pieces,
    )


def pieces_of(recording: Trials, length: int) -> Pieces:
    """Pieces of this many steps, unless the recording is too short for six of them."""
    steps = int(recording.lengths.max())
    if steps < _SHORTEST:
        raise InputError(f"A recording of {steps} steps is too short to split in time: it needs at least {_SHORTEST}.")
    length = min(length, steps // 6)
    stride = np.clip(recording.lengths.sum() // _FEWEST_PIECES, 1, length // 3)
    return Pieces(length, int(stride), warmup=length // 6)

"""A run folder's Trainer, rebuilt for ``evaluate`` and ``predict``, and its scores."""

import json
import re
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from .. import windows
from ..errors import InputError
from ..runs import RunFolder, load_network
from ..study import metrics
from ..study.recipe import Recipe
from ..study.rows import Rows
from ..study.trainers import ScaledRegressor
from ..training import Classifier, Regressor, Trainer
from ..trials import Trials
from .cued import BuiltInCuedReport

_OURS = {kind.__name__: kind for kind in (BuiltInCuedReport, ScaledRegressor)}
_FREE_AMONG_SEEDS = ("seed", "backend", "remat", "micro_batch", "trials", "start_from")  # Files count by contents.


def seed_folders(run: str | Path) -> dict[int, Path]:
    """The runs of ``train --seeds`` in a folder that is no run itself, by seed."""
    if Path(run, "config.json").exists():
        return {}
    folders = [config.parent for config in Path(run).glob("seed-*/config.json")]
    found = {int(match[1]): folder for folder in folders if (match := re.fullmatch(r"seed-(\d+)", folder.name))}
    return dict(sorted(found.items()))


def check_one_experiment(notes: Mapping[Path, Mapping[str, Any] | None]) -> None:
    """Refuse to average runs, given by their notes, that ``train`` made with other flags or from other files."""
    made = [(run, own) for run, own in notes.items() if own and "flags" in own]
    for (first, ours), (second, theirs) in pairwise(made):
        # What each run measured on its own training trials may differ too.
        free = {*_FREE_AMONG_SEEDS, *(set(ours.get("measured", ())) & set(theirs.get("measured", ())))}
        ours, theirs = ({**own, "flags": _settings(own) | own["flags"]} for own in (ours, theirs))
        flags = [name for name in ours["flags"] | theirs["flags"] if name not in free]
        changed = [
            name for name in flags if json.dumps(ours["flags"].get(name)) != json.dumps(theirs["flags"].get(name))
        ]
        for digest, flag in (("inputs", "trials"), ("start", "start_from")):
            has_digests = digest in ours and digest in theirs
            if ours[digest] != theirs[digest] if has_digests else ours["flags"].get(flag) != theirs["flags"].get(flag):
                changed.append(flag)
        if changed:
            raise InputError(
                f"{first} and {second} differ in {', '.join(changed)}, so they are not seeds of one experiment. "
                "Give each experiment a folder of its own."
            )


def _settings(notes: Mapping[str, Any]) -> dict[str, Any]:
    return Recipe.from_json(notes["recipe"]).settings() if "recipe" in notes else {}


def rebuild(run: str | Path, *, last: bool, backend: str, scoring: bool) -> Trainer:
    if seeds := seed_folders(run):
        raise InputError(f"{run} holds a run for each seed. Choose one, such as {next(iter(seeds.values()))}")
    config = RunFolder(run).config()
    saved = config["trainer"]
    # A user's own class may share the name of one of ours.
    is_ours = saved["class"] == BuiltInCuedReport.__name__ or "recipe" in (config.get("notes") or {})
    answering = [hook for hook in saved["hooks"] if hook in ("forward", "decide")]
    if needed := answering or (saved["hooks"] if scoring and not is_ours else []):
        raise InputError(
            f"{run} was trained by {saved['class']}, whose {needed[0]}() only its own code has. "
            f"Build it in Python and call trainer.restore(run){'' if answering else ', or use snn-trainer predict'}."
        )
    net = load_network(run, best=not last, backend=backend)
    options = {"window": windows.parse(saved["window"]), "reduction": saved["reduction"]}
    options |= {"batch_size": saved["batch_size"], "substeps": saved["substeps"]}
    if saved["classifies"]:
        options |= {name: saved.get(name) for name in ("pool", "population", "class_weight")}
        trainer: Trainer = Classifier(net, **options)
    else:
        trainer = (_OURS.get(saved["class"], Regressor) if is_ours else Regressor)(net, **options)
    trainer.restore(run, best=not last)  # For the names of its classes.
    return trainer


def scores_of(trainer: Trainer, trials: Trials) -> dict[str, Any]:
    """Those of ``evaluate`` and, where the classes are uneven, the ones that do not flatter the commonest."""
    found = dict(trainer.evaluate(trials))
    if isinstance(trainer, Classifier):
        rows = Rows.of(trials, trainer.window)
        true = rows.take(trials.targets)
        if metrics.are_uneven(true):
            answers, scores = rows.take(trainer.classify(trials)), rows.take(trainer.probabilities(trials))
            each = metrics.statistics(true, answers, scores)
            found |= {name: statistic(rows.weights) for name, statistic in each.items() if name not in found}
    return found

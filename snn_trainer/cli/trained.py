"""A run folder's Trainer, rebuilt for ``evaluate`` and ``predict``."""

import re
from pathlib import Path

from .. import windows
from ..errors import InputError, warn
from ..runs import RunFolder, load_network
from ..study.trainers import ScaledRegressor
from ..training import Classifier, Regressor, Trainer
from .cued import BuiltInCuedReport

_OURS = {kind.__name__: kind for kind in (BuiltInCuedReport, ScaledRegressor)}


def seed_folders(run: str | Path) -> dict[int, Path]:
    """The runs of ``train --seeds`` in a folder that is no run itself, by seed."""
    if Path(run, "config.json").exists():
        return {}
    folders = [config.parent for config in Path(run).glob("seed-*/config.json")]
    found = {int(match[1]): folder for folder in folders if (match := re.fullmatch(r"seed-(\d+)", folder.name))}
    return dict(sorted(found.items()))


def rebuild(run: str | Path, *, last: bool, backend: str, scoring: bool) -> Trainer:
    if seeds := seed_folders(run):
        raise InputError(f"{run} holds a run for each seed. Choose one, such as {next(iter(seeds.values()))}")
    config = RunFolder(run).config()
    saved = config["trainer"]
    if needed := [hook for hook in ("forward", "decide") if hook in saved["hooks"]]:
        raise InputError(
            f"{run} was trained by {saved['class']}, whose {needed[0]}() only its own code has. "
            "Build it in Python and call trainer.restore(run)."
        )
    net = load_network(run, best=not last, backend=backend)
    options = {"window": windows.parse(saved["window"]), "reduction": saved["reduction"]}
    options |= {"batch_size": saved["batch_size"]}
    # A user's own class may share the name of one of ours.
    is_ours = saved["class"] == BuiltInCuedReport.__name__ or "recipe" in (config.get("notes") or {})
    if saved["classifies"]:
        trainer: Trainer = Classifier(net, pool=saved["pool"], population=saved.get("population"), **options)
    else:
        trainer = (_OURS.get(saved["class"], Regressor) if is_ours else Regressor)(net, **options)
    if scoring and saved["hooks"] and not is_ours:
        warn(
            f"{saved['class']} had its own {' and '.join(saved['hooks'])}, which the run folder does not hold. "
            f"These are a plain {type(trainer).__name__}'s scores."
        )
    trainer.restore(run, best=not last)  # For the names of its classes.
    return trainer

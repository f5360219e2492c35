"""A run folder's Trainer, rebuilt for ``evaluate`` and ``predict``."""

from .. import windows
from ..errors import InputError, warn
from ..runs import RunFolder, load_network
from ..training import Classifier, Trainer
from .cued import BuiltInCuedReport


def rebuild(run: str, *, last: bool, backend: str, scoring: bool) -> Trainer:
    config = RunFolder(run).config()
    saved = config["trainer"]
    if "forward" in saved["hooks"]:
        raise InputError(
            f"{run} was trained by {saved['class']}, whose forward() only its own code has. "
            "Build it in Python and call trainer.restore(run)."
        )
    net = load_network(run, best=not last, backend=backend)
    options = {"window": windows.parse(saved["window"]), "reduction": saved["reduction"]}
    options |= {"batch_size": saved["batch_size"]}
    if saved["classifies"]:
        trainer: Trainer = Classifier(net, pool=saved["pool"], **options)
    else:
        trainer = (BuiltInCuedReport if saved["class"] == BuiltInCuedReport.__name__ else Trainer)(net, **options)
    if scoring and saved["hooks"] and not isinstance(trainer, BuiltInCuedReport):
        warn(
            f"{saved['class']} had its own {' and '.join(saved['hooks'])}, which the run folder does not hold. "
            f"These are a plain {type(trainer).__name__}'s scores."
        )
    trainer.restore(run, best=not last)
    return trainer

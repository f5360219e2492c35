"""What happens once, before a Trainer's first update."""

import io
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ..errors import InputError
from ..layers import calibration
from ..networks import StackDriver
from ..runs import checkpoint
from ..runs.loading import load_weights
from ..trials import Trials

if TYPE_CHECKING:
    from .trainer import Trainer

_TRIALS, _STEPS = 64, 2000  # The most that calibration looks at.


def calibrate(trainer: "Trainer", trials: Trials) -> None:
    driver = trainer._driver
    if not isinstance(driver, StackDriver):
        return
    if not calibration.pending(driver.net):
        driver.net._settled = True
        return
    chosen = np.unique(np.linspace(0, len(trials) - 1, _TRIALS).astype(int))
    steps = int(trials.lengths[chosen].max())
    batch = trials._batch(chosen, size=len(chosen), steps=steps, dtype=driver.dtype)
    batch = replace(batch.with_inputs(batch._inputs[:_STEPS]), lengths=np.minimum(batch.lengths, _STEPS))
    calibration.calibrate(driver.net, batch)


def agree(trainer: "Trainer") -> None:
    """Have all processes start from the first one's weights: with unlike seeds they would drift apart unseen."""
    if trainer._placement.processes > 1:
        driver, message = trainer._driver, io.BytesIO()
        driver.pull()
        notes = {"seed": trainer.seed}
        checkpoint.write(message, checkpoint.Checkpoint(notes, {"net": checkpoint.values_of(driver.variables)}))
        first = checkpoint.read(io.BytesIO(trainer._placement.from_first(message.getvalue())))
        load_weights(driver, first.groups["net"])
        if trainer.seed != first.notes["seed"]:
            raise InputError(
                f"Every process needs the same seed, but this has {trainer.seed} and the first has another."
            )

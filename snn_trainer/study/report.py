"""From the answers of each fold to a study's scores, and its table and picture of those answers."""

from collections import Counter
from pathlib import Path

import numpy as np

from .. import plots
from ..recording import Recording
from ..trials import Trials
from ..windows import Window
from . import metrics, tables
from .folds import Fold
from .results import Comparison, CrossValidation
from .rows import Rows, constant_guess
from .uncertainty import Jackknife

Arrays = dict[str, np.ndarray]


class OutOfFold:
    """Each row's answer by the network, the linear decoder and the constant guess of the fold that held it out."""

    def __init__(
        self,
        trials: Trials,
        window: Window,
        metric: str,
        folds: list[Fold],
        network: list[Arrays],
        linear: list[Arrays],
    ) -> None:
        self.trials = trials
        self.metric = metric
        self.rows = rows = Rows.of(trials, window)
        self.true = rows.take(trials.targets)
        self.recording, self.fold_of = _joined(trials, rows, folds, network)
        self.models = [str(arrays["words"]) for arrays in linear]
        guesses = []
        for number, fold in enumerate(folds):
            known = Rows.of(fold.known, window)
            guesses.append(
                constant_guess(known.take(fold.known.targets), np.sum(self.fold_of == number), known.weights)
            )
        self.answers = {
            "network": rows.answers(self.recording.outputs, self.recording.predictions),
            "linear": self._in_order([arrays["answers"] for arrays in linear]),
            "chance": self._in_order(guesses),
        }
        scores = {"network": self._class_scores(network), "linear": self._class_scores(linear), "chance": None}
        self.statistics = {
            name: metrics.statistics(self.true, answers, scores[name], self.fold_of)
            for name, answers in self.answers.items()
        }

    def result(self, file: str, groups: np.ndarray | None, shuffled: list[float]) -> CrossValidation:
        weights = self.rows.weights
        jackknife = Jackknife.of(self.trials, self.rows, self.fold_of, groups)
        compared = {}
        for metric, ours in self.statistics["network"].items():
            if theirs := self.statistics["linear"].get(metric):
                network, linear = (
                    jackknife.estimate(each, weights, is_share=metric != "r2") for each in (ours, theirs)
                )
                compared[metric] = Comparison(network, linear, *jackknife.compare(ours, theirs, weights))
        folds = [
            {"fold": number, "answers": int(np.sum(self.fold_of == number))}
            | self._scores(self.fold_of == number)
            | {"linear_model": model}
            for number, model in enumerate(self.models)
        ]
        model, wins = Counter(self.models).most_common(1)[0]
        overall = self._scores(slice(None))
        return CrossValidation(
            file,
            self.metric,
            network=overall["network"],
            linear=overall["linear"],
            chance=overall["chance"],
            folds=folds,
            shuffled=shuffled,
            recording=self.recording,
            linear_model=model if wins == len(folds) else f"{model}, in {wins} of {len(folds)} folds",
            scores=compared,
            paired_over=jackknife.words,
        )

    def write(self, folder: Path) -> None:
        recording, rows, linear = self.recording, self.rows, self.answers["linear"]
        tables.write_table(
            folder / "predictions.csv", tables.answer_columns(recording, rows, linear=linear, fold=self.fold_of)
        )
        recording.save(folder / "predictions.npz")
        if self.metric == "r2":
            shape = rows.window.shape if rows.per_step else rows.window.shape[1:]
            placed = np.zeros((*shape, linear.shape[1]))
            placed[(rows.steps, rows.trials) if rows.per_step else rows.trials] = linear
            names = tables.target_names(self.trials)
            plots.decoded(recording, baseline=placed, names=names, path=folder / "decoded.png")

    def _scores(self, held: np.ndarray | slice) -> dict[str, float]:
        true, weights = self.true[held], self.rows.weights[held]
        return {
            name: metrics.statistics(true, answers[held])[self.metric](weights) if len(true) else float("nan")
            for name, answers in self.answers.items()
        }

    def _in_order(self, parts: list[np.ndarray]) -> np.ndarray:
        """From one array a fold to the order of the rows."""
        return np.concatenate(parts)[self.fold_of.argsort(kind="stable").argsort()]

    def _class_scores(self, done: list[Arrays]) -> np.ndarray | None:
        if not all("scores" in arrays for arrays in done):
            return None
        width = max(self.true.max() + 1, *(arrays["scores"].shape[1] for arrays in done))
        return self._in_order([np.pad(x["scores"], ((0, 0), (0, width - x["scores"].shape[1]))) for x in done])


def _joined(trials: Trials, rows: Rows, folds: list[Fold], done: list[Arrays]) -> tuple[Recording, np.ndarray]:
    """The folds' recordings as one of the whole set, and the fold of each row."""
    shape = rows.window.shape if trials.per_step else (len(trials),)
    outputs = np.zeros((trials.steps, len(trials), done[0]["outputs"].shape[2]), done[0]["outputs"].dtype)
    predictions = np.full(shape, -1) if "predictions" in done[0] else None
    numbers = np.zeros(shape, int)
    for number, (fold, arrays) in enumerate(zip(folds, done, strict=True)):
        fold.place(outputs, arrays["outputs"])
        fold.place(numbers, np.full(arrays["outputs"].shape[:2] if trials.per_step else len(fold.test), number))
        if predictions is not None:
            fold.place(predictions, arrays["predictions"])
    recording = Recording(
        outputs=outputs,
        spikes={},
        voltages={},
        window=rows.window,
        lengths=trials.lengths,
        events=trials.events,
        dt=float(done[0]["dt"]),
        targets=trials.targets,
        predictions=predictions,
        classes=trials.classes,
        info=dict(trials.info),
        mask=trials.mask,
    )
    return recording, rows.take(numbers)

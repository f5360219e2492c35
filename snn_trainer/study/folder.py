"""The folder in which a study keeps the work on one set of trials."""

import json
import re
import shutil
from pathlib import Path
from typing import Any, NoReturn

from ..errors import InputError
from ..runs import RunFolder, schema

_REPORTS = ("predictions.csv", "predictions.npz", "decoded.png")
_SHARED_REPORTS = ("folds.csv", "scores.csv", "scores.png", "scores.pdf")  # Of all sets, one folder up.


class StudyFolder:
    """Holds ``study.json``, which says what shaped the rest: a run for each fold, its answers, and the reports."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path / "study.json"

    def run(self, fold: int) -> Path:
        return self.path / f"fold-{fold}"

    def answers(self, name: str) -> Path:
        return self.path / "answers" / f"{name}.npz"

    def written(self) -> list[Path]:
        """All that the study may write or delete."""
        reports = [*(self.path / name for name in _REPORTS), *(self.path.parent / name for name in _SHARED_REPORTS)]
        return [*reports, *self._work(), self._file]

    def clear(self) -> None:
        """``study.json`` goes last, so that work which an interruption leaves is still described."""
        for made in self.written():
            if made.is_dir() and not made.is_symlink():
                shutil.rmtree(made)
            else:
                made.unlink(missing_ok=True)

    def stored(self, now: dict[str, Any] | None = None) -> dict[str, Any] | None:
        """The stored study in the present format, for comparing with ``now``. None if no work has been done here."""
        try:
            return schema.current_study(self._file, json.loads(self._file.read_bytes()), now)
        except InputError:
            raise
        except (FileNotFoundError, ValueError, TypeError, KeyError):
            if self._work():
                self.refuse("folds of an unknown study, since its study.json is missing or damaged")
            return None

    def check(self, study: dict[str, Any]) -> None:
        """Raise unless the work in the folder, if any, is that of this very study."""
        study = json.loads(json.dumps(study))
        stored = self.stored(study) or study
        if changed := [name for name in study | stored if name != "format" and stored.get(name) != study.get(name)]:
            words = {"start": "first weights, hooks or --start-from contents", "division": "trials in its folds"}
            self.refuse(f"a study with other {', '.join(words.get(name, name) for name in changed[:5])}")

    def write(self, study: dict[str, Any]) -> None:
        RunFolder(self.path).write_json(self._file.name, {"format": schema.FORMAT} | study)

    def refuse(self, held: str) -> NoReturn:
        raise InputError(
            f"{self.path} holds {held}. Replace it with overwrite=True (--overwrite), or choose another folder."
        ) from None

    def _work(self) -> list[Path]:
        return [path for path in self.path.glob("*") if re.fullmatch(r"fold-\d+|answers", path.name)]

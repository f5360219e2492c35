"""The International Brain Laboratory's ALF: a folder with a file for each attribute of an object, and its revisions."""

import re
from pathlib import Path

import numpy as np

from ..errors import InputError
from .sheets import read_table
from .sorters import add_columns, clustered
from .spikes import Spikes, read_npy
from .table import ColumnTable, as_cells, shortlist

_TABLES = (".csv", ".tsv", ".pqt", ".parquet")


def is_alf(folder: Path, name: str = "spikes") -> bool:
    return any(path.suffix in (".npy", ".pqt") for path in _attributes(folder, name).values())


def read_alf(folder: Path) -> Spikes:
    """Spikes by cluster, in seconds. The ``clusters.*`` files, with a row for each cluster, become columns."""
    files = _attributes(folder, "spikes")
    if not {"times", "clusters"} <= files.keys():
        raise InputError(f"{folder}: an ALF folder needs spikes.times.npy and spikes.clusters.npy.")
    spikes = clustered(files["times"], files["clusters"])
    spikes.notes += _revision_notes([files["times"], files["clusters"]])
    ids = spikes.units.columns["id"].astype(np.int64)
    # What was written before the latest sorting describes other clusters.
    described = _attributes(folder, "clusters")
    outdated = [path for path in described.values() if _revision(path.parent) < _revision(files["clusters"].parent)]
    spikes.notes += [f"not read, being of an earlier sorting: {path.name}" for path in outdated]
    arrays, unread = _arrays({name: path for name, path in described.items() if path not in outdated})
    for name, values in arrays.items():
        if values.ndim == 1 and len(ids) and 0 <= ids[0] <= ids[-1] < len(values):
            spikes.units.columns["area" if name == "acronym" else name] = as_cells(values[ids])
    for path in unread:
        if path.suffix in _TABLES and ".metrics" in path.name:
            add_columns(spikes.units, path)
        else:
            spikes.notes.append(f"not read: {path.name}")
    return spikes


def read_alf_trials(folder: Path) -> ColumnTable:
    """The columns of ``trials.table``, and the attributes that have a file of their own."""
    files = _attributes(folder, "trials")
    arrays, unread = _arrays(files)
    columns = {}
    if (path := files.get("table")) in unread and path.suffix in _TABLES:
        unread.remove(path)
        columns = read_table(path, ["intervals_0", "intervals_1"], None).columns
        newer = _revision(path.parent)
        in_table = {name for name in arrays if name in columns or f"{name}_0" in columns}
        arrays = {x: y for x, y in arrays.items() if x not in in_table or _revision(files[x].parent) >= newer}
    if "intervals" in arrays and arrays["intervals"].shape[1:] == (2,):
        arrays["intervals_0"], arrays["intervals_1"] = arrays.pop("intervals").T
    columns |= {name: values for name, values in arrays.items() if values.ndim == 1}
    note = f"not read: {shortlist(path.name for path in unread)}"
    if not columns:
        raise InputError(f"{folder} has neither trials.table.pqt nor trials.*.npy files ({note}).")
    edges = {"intervals_0": "start_time", "intervals_1": "stop_time"}
    table = ColumnTable.of(f"the trials of {folder}", {edges.get(name, name): x for name, x in columns.items()})
    table.notes += [*_revision_notes(list(files.values())), *([note] if unread else [])]
    return table


def _revision(folder: Path) -> str:
    """The label of a folder named ``#label#``. Labels sort from old to new, and any other folder has the oldest."""
    return folder.name[1:-1] if re.fullmatch("#.+#", folder.name) else ""


def _revision_notes(files: list[Path]) -> list[str]:
    return [f"{path.name} is read from the revision {path.parent.name}" for path in files if _revision(path.parent)]


def _attributes(folder: Path, name: str) -> dict[str, Path]:
    """The newest file of each of an object's attributes; for the folder of a revision, the newest up to that one.

    Files are named ``[_namespace_]object.attribute[.anything].extension``.
    """
    if not folder.is_dir():
        return {}
    limit = _revision(folder.absolute())
    root = folder.absolute().parent if limit else folder
    revisions = [path for path in root.glob("#*#") if path.is_dir() and (not limit or _revision(path) <= limit)]
    newest: dict[str, Path] = {}
    for place in [root, *sorted(revisions, key=_revision)]:
        found: dict[str, Path] = {}
        for path in sorted(place.glob(f"*{name}.*.*")):
            if (match := re.fullmatch(rf"(?:_\w+?_)?{name}\.(\w+)\..*", path.name)) and ".metadata." not in path.name:
                if match[1] in found:
                    raise InputError(
                        f"{place} has both {found[match[1]].name} and {path.name}. Keep one of them there."
                    )
                found[match[1]] = path
        newest |= found
    return newest


def _arrays(files: dict[str, Path]) -> tuple[dict[str, np.ndarray], list[Path]]:
    """The arrays among an object's files, and the files that hold none, or none that is safe and small enough."""
    arrays, unread = {}, []
    for name, path in files.items():
        try:
            values = read_npy(path)
            arrays[name] = values.ravel() if values.shape[1:] == (1,) else values
        except InputError:
            unread.append(path)
    return arrays, unread

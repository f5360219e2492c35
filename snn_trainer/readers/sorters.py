"""Folders of arrays: the one that Kilosort writes and Phy curates, and the International Brain Laboratory's ALF."""

import re
from pathlib import Path

import numpy as np

from ..errors import InputError
from .sheets import read_sheet
from .spikes import Spikes, read_npy, read_vector, units_table
from .table import Table, as_cells, shortlist


def is_kilosort(folder: Path) -> bool:
    return (folder / "spike_times.npy").is_file()


def read_kilosort(folder: Path) -> Spikes:
    """Spikes by cluster. The ``cluster_*.tsv`` files become columns of the units."""
    names = [name for name in ("spike_clusters.npy", "spike_templates.npy") if (folder / name).is_file()]
    if not names:
        raise InputError(f"{folder} has spike_times.npy but neither spike_clusters.npy nor spike_templates.npy.")
    spikes = _clustered(folder / "spike_times.npy", folder / names[0])
    if spikes.times.dtype.kind != "f" or (spikes.times % 1 == 0).all():  # Otherwise someone has made seconds of them.
        spikes.stated_unit = "samples"
        spikes.rate = _sample_rate(folder / "params.py")
    # Phy rewrites cluster_group.tsv on each save, so its labels outrank the copy in cluster_info.tsv.
    for path in sorted(folder.glob("cluster_*.[tc]sv"), key=lambda path: (path.stem == "cluster_group", path.name)):
        _add_columns(spikes.units, path)
    if "group" in spikes.units.columns:
        group = spikes.units.columns["group"]
        group[group == ""] = "unsorted"
    return spikes


def _clustered(times_file: Path, clusters_file: Path) -> Spikes:
    times = read_vector(times_file)
    clusters = read_vector(clusters_file)
    if len(clusters) != len(times):
        raise InputError(f"{times_file} has {len(times):,} spikes but {clusters_file.name} has {len(clusters):,}.")
    ids, rows = np.unique(clusters, return_inverse=True)
    return Spikes(times, rows, units_table(str(times_file.parent), ids))


def _add_columns(units: Table, path: Path) -> None:
    table = read_sheet(path, ["cluster_id", "id"], None).table()
    id_column = table.first_of(["cluster_id", "id"])
    if id_column is not None:
        row_of = {cluster: row for row, cluster in enumerate(table.numbers(id_column).tolist())}
        rows = [row_of.get(cluster, -1) for cluster in units.columns["id"].tolist()]
        for name in (name for name in table.columns if name not in (id_column, "id")):
            units.columns[name] = np.append(table.columns[name], "")[rows]


def _sample_rate(params: Path) -> float | None:
    """Read, never run: params.py is Python."""
    text = params.read_text(errors="replace") if params.is_file() else ""
    match = re.search(r"(?m)^sample_rate\s*=\s*(\d+\.?\d*(?:[eE]\+?\d+)?)\s*(?:#.*)?$", text)
    return (float(match[1]) or None) if match else None


def _attributes(folder: Path, name: str) -> dict[str, Path]:
    """An ALF object's files, which are named ``[_namespace_]object.attribute[.anything].extension``."""
    found: dict[str, Path] = {}
    for path in sorted(folder.glob(f"*{name}.*.*")) if folder.is_dir() else ():
        if match := re.fullmatch(rf"(?:_\w+?_)?{name}\.(\w+)\..*", path.name):
            if match[1] in found:
                raise InputError(f"{folder} has both {found[match[1]].name} and {path.name}. Keep one of them there.")
            found[match[1]] = path
    return found


def is_alf(folder: Path, name: str = "spikes") -> bool:
    return any(path.suffix in (".npy", ".pqt") for path in _attributes(folder, name).values())


def read_alf(folder: Path) -> Spikes:
    """Spikes by cluster, in seconds. The ``clusters.*`` files, with a row for each cluster, become columns."""
    files = _attributes(folder, "spikes")
    if not {"times", "clusters"} <= files.keys():
        raise InputError(f"{folder}: an ALF folder needs spikes.times.npy and spikes.clusters.npy.")
    spikes = _clustered(files["times"], files["clusters"])
    ids = spikes.units.columns["id"].astype(np.int64)
    arrays, unread = _arrays(_attributes(folder, "clusters"))
    for name, values in arrays.items():
        if values.ndim == 1 and len(ids) and 0 <= ids[0] <= ids[-1] < len(values):
            spikes.units.columns["area" if name == "acronym" else name] = as_cells(values[ids])
    for path in unread:
        if path.suffix in (".csv", ".tsv") and ".metrics" in path.name:
            _add_columns(spikes.units, path)
        else:
            spikes.notes.append(f"not read: {path.name}")
    return spikes


def read_alf_trials(folder: Path) -> Table:
    arrays, unread = _arrays(_attributes(folder, "trials"))
    if "intervals" in arrays and arrays["intervals"].shape[1:] == (2,):
        arrays["start_time"], arrays["stop_time"] = arrays.pop("intervals").T
    columns = {name: values for name, values in arrays.items() if values.ndim == 1}
    note = f"not read: {shortlist(path.name for path in unread)}; save such a table as CSV and give that to --trials"
    if not columns:
        raise InputError(f"{folder} has no trials.*.npy files ({note}).")
    table = Table.of(f"the trials of {folder}", columns)
    table.notes += [note] if unread else []
    return table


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

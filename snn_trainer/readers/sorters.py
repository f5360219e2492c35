"""The folder of arrays that Kilosort writes and Phy curates."""

import re
from pathlib import Path

import numpy as np

from ..errors import InputError
from .sheets import read_table
from .spikes import Spikes, read_vector, units_table
from .table import ColumnTable


def is_kilosort(folder: Path) -> bool:
    return (folder / "spike_times.npy").is_file()


def read_kilosort(folder: Path) -> Spikes:
    """Spikes by cluster. The ``cluster_*.tsv`` files become columns of the units."""
    names = [name for name in ("spike_clusters.npy", "spike_templates.npy") if (folder / name).is_file()]
    if not names:
        raise InputError(f"{folder} has spike_times.npy but neither spike_clusters.npy nor spike_templates.npy.")
    spikes = clustered(folder / "spike_times.npy", folder / names[0])
    if spikes.times.dtype.kind != "f" or (spikes.times % 1 == 0).all():  # Otherwise someone has made seconds of them.
        spikes.stated_unit = "samples"
        spikes.rate = _sample_rate(folder / "params.py")
    # Phy rewrites cluster_group.tsv on each save, so its labels outrank the copy in cluster_info.tsv.
    for path in sorted(folder.glob("cluster_*.[tc]sv"), key=lambda path: (path.stem == "cluster_group", path.name)):
        add_columns(spikes.units, path)
    columns = spikes.units.columns
    if "group" not in columns and "KSLabel" in columns:  # Nobody has curated the clusters, so Kilosort's labels stand.
        columns["group"] = columns["KSLabel"]
    if "group" in columns:
        columns["group"] = np.where(columns["group"] == "", "unsorted", columns["group"])
    return spikes


def clustered(times_file: Path, clusters_file: Path) -> Spikes:
    times = read_vector(times_file)
    clusters = read_vector(clusters_file)
    if len(clusters) != len(times):
        raise InputError(f"{times_file} has {len(times):,} spikes but {clusters_file.name} has {len(clusters):,}.")
    ids, rows = np.unique(clusters, return_inverse=True)
    return Spikes(times, rows, units_table(str(times_file.parent), ids))


def add_columns(units: ColumnTable, path: Path) -> None:
    table = read_table(path, ["cluster_id", "id"], None)
    id_column = table.first_of(["cluster_id", "id"])
    if id_column is not None:
        row_of = {cluster: row for row, cluster in enumerate(table.numbers(id_column).tolist())}
        rows = [row_of.get(cluster, -1) for cluster in units.columns["id"].tolist()]
        for name in (name for name in table.columns if name not in (id_column, "id")):
            cells = table.columns[name]
            units.columns[name] = np.append(cells, "" if cells.dtype == object else np.nan)[rows]


def _sample_rate(params: Path) -> float | None:
    """Read, never run: params.py is Python."""
    text = params.read_text(errors="replace") if params.is_file() else ""
    match = re.search(r"(?m)^sample_rate\s*=\s*(?:[\w.]*float\d*\()?(\d+\.?\d*(?:[eE]\+?\d+)?)\)?\s*(?:#.*)?$", text)
    return (float(match[1]) or None) if match else None

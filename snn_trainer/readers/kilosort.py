"""The folder that Kilosort writes and Phy curates."""

import re
from pathlib import Path

import numpy as np

from ..errors import InputError
from .sheets import read_table
from .spikes import Spikes, read_npy, units_table


def is_kilosort(folder: Path) -> bool:
    return (folder / "spike_times.npy").is_file()


def read_kilosort(folder: Path) -> Spikes:
    """Spikes by cluster. The ``cluster_*.tsv`` files become columns of the units."""
    times = read_npy(folder / "spike_times.npy")
    names = [name for name in ("spike_clusters.npy", "spike_templates.npy") if (folder / name).is_file()]
    if not names:
        raise InputError(f"{folder} has spike_times.npy but neither spike_clusters.npy nor spike_templates.npy.")
    clusters = read_npy(folder / names[0])
    if len(clusters) != len(times):
        raise InputError(f"{folder}: spike_times.npy has {len(times):,} spikes but {names[0]} has {len(clusters):,}.")
    ids, rows = np.unique(clusters, return_inverse=True)
    spikes = Spikes(times, rows, units_table(str(folder), ids), stated_unit="samples")
    if times.dtype.kind == "f" and (times % 1 != 0).any():
        spikes.stated_unit = None  # Not sample numbers: someone has converted them.
    else:
        spikes.rate = _sample_rate(folder / "params.py")
    # Phy rewrites cluster_group.tsv on each save, so its labels outrank the copy in cluster_info.tsv.
    for path in sorted(folder.glob("cluster_*.[tc]sv"), key=lambda path: (path.stem == "cluster_group", path.name)):
        table = read_table(path, ["cluster_id", "id"], None)
        id_column = table.first_of(["cluster_id", "id"])
        if id_column is not None:
            row_of = {cluster: row for row, cluster in enumerate(table.numbers(id_column).tolist())}
            for name, cells in table.columns.items():
                if name != id_column and name != "id":
                    spikes.units.columns[name] = np.array(
                        [cells[row_of[i]] if i in row_of else "" for i in ids], object
                    )
    return spikes


def _sample_rate(params: Path) -> float | None:
    """Read, never run: params.py is Python."""
    text = params.read_text(errors="replace") if params.is_file() else ""
    match = re.search(r"(?m)^sample_rate\s*=\s*(\d+\.?\d*(?:[eE]\+?\d+)?)\s*(?:#.*)?$", text)
    return (float(match[1]) or None) if match else None

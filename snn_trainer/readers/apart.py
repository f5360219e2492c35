"""``convert --join``: recordings that were made apart become one population."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import InputError
from ..trials import Trials, population
from ..trials.core import contents_of, from_contents
from .sources import SpikeSource, as_path
from .table import shortlist

_SESSIONS = (".nwb", ".mat", ".npz")


def recordings_in(source: SpikeSource) -> list[Path]:
    """The files that were listed, or the sessions and trials files in one folder."""
    given = [as_path(each) for each in source] if isinstance(source, list | tuple) else [as_path(source)]
    files = [file for file in given if file]
    if len(files) < len(given):
        raise InputError("join takes files. For Trials in memory, use Trials.pseudopopulation.")
    if len(files) == 1 and files[0].is_dir():
        files = sorted(x for x in files[0].iterdir() if x.suffix.lower() in _SESSIONS and not x.name.startswith("."))
    if len({file.resolve() for file in files}) < max(len(files), 2):
        raise InputError(f"--join takes two or more different files, or a folder of {', '.join(_SESSIONS)} files.")
    return files


def join_recordings(
    files: Sequence[Path], read: Callable[[Path], Trials], by: Sequence[str], least: int | None
) -> tuple[Trials, list[str]]:
    """Recordings with fewer than ``least`` trials of some condition are left out."""
    parts = {}
    for file in files:
        try:
            parts[str(file)] = contents_of(read(file))
        except InputError as error:
            raise InputError(str(error) if str(file) in str(error) else f"{file}: {error}") from None
    found = {name: population.conditions_of(part, by, name) for name, part in parts.items()}
    conditions = {condition for each in found.values() for condition in each}
    fewest = {name: min(len(each.get(condition, ())) for condition in conditions) for name, each in found.items()}
    kept = [name for name in parts if fewest[name] >= (least or 0)]
    lines = [f"recordings: kept {len(kept):,} of {len(parts):,}"]
    if dropped := [name for name in parts if name not in kept]:
        lines.append(f"  dropped {len(dropped):,} with under {least} trials of some condition: {shortlist(dropped, 5)}")
    if len(kept) < 2:
        raise InputError(
            f"--min-trials {least} leaves {len(kept)} of the recordings; the best has {max(fewest.values())}."
        )
    joined = from_contents(population.joined([parts[name] for name in kept], by, 0, kept))
    recorded = sum(len(parts[name][1]) for name in kept)
    poorest = min(kept, key=fewest.__getitem__)
    lines += [
        f"recorded trials: used {len(joined) * len(kept):,} of {recorded:,}, each once",
        f"note: {poorest} has only {fewest[poorest]} trials of some condition; --min-trials leaves such recordings out",
    ][: 1 + (fewest[poorest] < max(fewest.values()))]
    return joined, lines

"""Public data sets, downloaded once and checked against their checksums."""

import hashlib
import os
import re
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import InputError, one_of, require
from ..files import atomic
from ..trials.storage import PathLike

_ZENKE_LAB = "https://zenkelab.org/datasets/"
_DANDI = "https://api.dandiarchive.org/api/"
_BASES = {
    "alm": _DANDI,
    "ecg": "https://raw.githubusercontent.com/byin-cwi/Efficient-spiking-networks/bfd47cf/data/",
    "fsdd": "https://github.com/Jakobovski/free-spoken-digit-dataset/archive/",
    "shd": _ZENKE_LAB,
    "yinyang": "https://raw.githubusercontent.com/lkriener/yin_yang_data_set/e6eef96/publication_data/",
}
_CHECKSUMS = {
    "alm": {
        "sub-anm369962_ses-20170309.nwb": "8d1e87886816241d34c0ca248fc564d325c3aae1a35d0b22e01900ab1bd1a442",
        "sub-anm372904_ses-20170619.nwb": "8dd6b41adc3de11952332e9af7964442f1facc7461fe0ef966ff729372f37ac7",
    },
    "ecg": {
        "QTDB_test.mat": "916f11e21679a5b61988305bbb7cd1e6df8b34f1ed4a157a7a4e295d400ef232",
        "QTDB_train.mat": "72d1a10c96f1540880447e07256835d66da419c0b34f3dff495731a7928c5bc7",
    },
    # GitHub may compress an archive differently from day to day, so this is the digest of the recordings in it.
    "fsdd": {"26eb9aa.zip": "9fd5f947ef0bba8df5d0129f920b858ab3f1bee5ea01c849ee00b9730c8d0f55"},
    # The sums that the tonic and SpikingJelly loaders list.
    "shd": {
        "shd_test.h5.zip": "md5:1503a5064faa34311c398fb0a1ed0a6f",
        "shd_train.h5.zip": "md5:f3252aeb598ac776c1b526422d90eecb",
    },
    "yinyang": {
        "test_labels.npy": "b4337aa983ea3928d1d8ee78268e8e266ede6ca3a401ade7b02eb47c9d90be93",
        "test_samples.npy": "1559e64b45a5e28df8a9d1158d891383d5745b0af2edbbca31ca4e2faeb95b4c",
        "train_labels.npy": "d38863599b41c3d67d5e606b21c3ea10f7956758471e946adcb120c4e5ae31c9",
        "train_samples.npy": "88ce43d8e7620b4dcd0712a582882325e609183eb71f2368cce8e87930e122d5",
        "validation_labels.npy": "abd956deb8e62f528a271d323c7498e6d331cd261f143b539b1219d274936008",
        "validation_samples.npy": "88f7e23daf578da390fe3ca10370d38fdb6060a08249ecb1be832e3e6cce75d3",
    },
}
_FSDD_TAKES = 45  # The checksum covers takes 0 to 44, which are all that the experiments use.
_TIMEOUT = 60


def fetch(name: str, root: PathLike | None = None) -> Path:
    """Download a data set unless it is already there, and return its folder.

    Args:
        name: "alm", "ecg", "fsdd", "shd" or "yinyang". data/README.md gives their sources and licences.
        root: where the folder goes. By default ``data/`` in a clone of snn_trainer, else the user's cache.

    Example:
        >>> def training_points():  # Needs the network on its first call.
        ...     import numpy as np
        ...     return np.load(fetch("yinyang") / "train_samples.npy")
        >>> fetch("mnist")
        Traceback (most recent call last):
        snn_trainer.errors.InputError: name must be one of 'alm', 'ecg', 'fsdd', 'shd', 'yinyang', not 'mnist'.
    """
    one_of("name", name, sorted(_CHECKSUMS))
    pooch = require("pooch", "download")
    folder = (_default_root(pooch) if root is None else Path(root)) / name
    for file, checksum in _CHECKSUMS[name].items():
        url = _BASES[name] + file
        try:
            if name == "fsdd":
                _fetch_recordings(pooch, url, checksum, folder)
            elif file.endswith(".zip"):
                _fetch_zipped(pooch, url, checksum, folder / file.removesuffix(".zip"))
            else:
                download = _from_dandi(pooch, file) if name == "alm" else _downloader(pooch)
                pooch.retrieve(url, checksum, file, folder, downloader=download)
        except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
            raise InputError(
                f"Could not download {file} of {name!r} from {_BASES[name]}: {error}\n"
                f"Get the data set by hand and put it in {folder}."
            ) from None
    return folder


def _default_root(pooch: ModuleType) -> Path:
    for clone in (Path.cwd(), Path(__file__).parents[2]):
        if (clone / "snn_trainer").is_dir() and (clone / "data" / "README.md").is_file():
            return clone / "data"
    return Path(pooch.os_cache("snn_trainer"))


def _downloader(pooch: ModuleType) -> Any:
    return pooch.HTTPDownloader(timeout=_TIMEOUT, chunk_size=2**16)


def _from_dandi(pooch: ModuleType, file: str) -> Callable[..., None]:
    """DANDI serves a file by an id, which is looked up from its path."""

    def download(_url: str, output: str, fetcher: object) -> None:
        api, path = _BASES["alm"], f"{file.partition('_')[0]}/{file}"
        listing = f"{api}dandisets/000006/versions/draft/assets/"
        response = require("requests", "download").get(listing, params={"path": path}, timeout=_TIMEOUT)
        response.raise_for_status()
        ids = {asset["path"]: asset["asset_id"] for asset in response.json()["results"]}
        _downloader(pooch)(f"{api}assets/{ids[path]}/download/", output, fetcher)

    return download


def _fetch_zipped(pooch: ModuleType, url: str, checksum: str, target: Path) -> None:
    if target.exists():
        return
    archive_path = pooch.retrieve(url, checksum, f"{target.name}.zip", target.parent, downloader=_downloader(pooch))
    with zipfile.ZipFile(archive_path) as archive, atomic(target) as scratch:
        member = {Path(name).name: name for name in archive.namelist()}[target.name]
        scratch.write_bytes(archive.read(member))
    os.remove(archive_path)


def _fetch_recordings(pooch: ModuleType, url: str, checksum: str, folder: Path) -> None:
    if _digest({file.name: file.read_bytes() for file in folder.glob("*.wav") if _is_used(file.name)}) == checksum:
        return
    with tempfile.TemporaryFile() as download:
        _downloader(pooch)(url, download, None)
        with zipfile.ZipFile(download) as archive:
            paths = [Path(name) for name in archive.namelist()]
            used = [path for path in paths if path.parent.name == "recordings" and _is_used(path.name)]
            recordings = {path.name: archive.read(path.as_posix()) for path in used}
    if _digest(recordings) != checksum:
        raise ValueError("the recordings do not match their checksum.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in recordings.items():
        (folder / name).write_bytes(content)


def _is_used(name: str) -> bool:
    match = re.fullmatch(r"\d_[a-z]+_(\d+)\.wav", name)
    return match is not None and int(match[1]) < _FSDD_TAKES


def _digest(files: dict[str, bytes]) -> str:
    digest = hashlib.sha256()
    for name in sorted(files):
        digest.update(name.encode() + hashlib.sha256(files[name]).digest())
    return digest.hexdigest()

"""Writing files so that a reader finds the old one or the new one, never a part, and no input is lost."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import InputError


@contextmanager
def atomic(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path with the same suffix, which replaces ``path`` if the block ends well."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def refuse_overwriting(written: Iterable[str | os.PathLike[str]], read: Iterable[str | os.PathLike[str]]) -> None:
    """Raise if a path that is to be written or deleted is one that is read, or a folder that holds one."""
    targets = [Path(path).resolve() for path in written]
    for file in read:
        source = Path(file).resolve()
        if any(_is_same(target, place) for target in targets for place in (source, *source.parents)):
            raise InputError(f"This would overwrite {file}, which belongs to what is being read. Choose another --out.")


def _is_same(first: Path, second: Path) -> bool:
    """Also where the file system ignores the case of names."""
    return first == second or (first.exists() and second.exists() and first.samefile(second))

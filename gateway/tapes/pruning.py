"""Deleting a folder's oldest tapes to make room, while other workers write there too."""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterator
from pathlib import Path

_OPENING = re.compile(rb'\{"tape":\d+,"origin":')


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The lock is on the folder itself, so it leaves no file and ends with its process."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def prune(folder: Path, ours: re.Pattern[str], size: int, count: int | None = None) -> None:
    """Leave no more than so many bytes of tapes, and so many tapes.

    `ours` matches the names that the gateway gives, which sort by age. A file counts only if it has
    such a name and is no link, and is deleted only if it also begins as the gateway begins a tape.
    """
    sizes = {}
    with os.scandir(folder) as entries:
        for entry in entries:
            if ours.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):
                    sizes[entry.name] = entry.stat().st_size
    total, left = sum(sizes.values()), len(sizes)
    for name in sorted(sizes):
        if total <= size and (count is None or left <= count):
            return
        with (
            contextlib.suppress(FileNotFoundError, PermissionError),
            (folder / name).open("rb") as file,
        ):
            if _OPENING.match(file.read(32)):
                (folder / name).unlink()
        total, left = total - sizes[name], left - 1

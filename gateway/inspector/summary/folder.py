"""Reading a folder of tapes. Every file in it ends up as a digest, or is skipped with a reason."""

import gc
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from gateway.inspector.story import GOOD
from gateway.inspector.summary.digest import Digest, digest_of
from gateway.inspector.summary.vocabularies import shared_vocabulary
from gateway.inspector.words import clipped
from gateway.tapes.playback import check_tape
from gateway.tapes.tape import TapeError, read_header, read_tape

TAPES_PER_PROCESS = 200  # fewer are read sooner than a process is started
MOST_PROCESSES = 16

_GOOD_ENDINGS = tuple(f',"verdict":"{verdict}"}}\n'.encode() for verdict in GOOD)

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Skipped:
    path: Path
    reason: str
    damaged: bool = False  # it is named as a tape, or may hold some


def files_in(folder: Path) -> tuple[list[Path], list[Skipped]]:
    """The tapes at any depth, and all else."""
    tapes: list[Path] = []
    skipped: list[Skipped] = []

    def shut(error: OSError) -> None:
        if Path(error.filename) == folder:
            raise TapeError(f"{folder}: {error.strerror}")
        skipped.append(Skipped(Path(error.filename), str(error.strerror), damaged=True))

    for parent, folders, files in os.walk(folder, onerror=shut):
        links = (path for name in folders if os.path.islink(path := Path(parent, name)))  # noqa: PTH114
        skipped += (Skipped(link, "a link to a folder, which is not followed") for link in links)
        for path in (Path(parent, name) for name in files):
            if path.suffix.lower() != ".jsonl":
                skipped.append(Skipped(path, "its name does not end in .jsonl"))
            elif os.path.isfile(path):  # noqa: PTH113 (it raises nothing)
                tapes.append(path)
            else:  # a pipe would never end
                skipped.append(Skipped(path, "it is no readable file", damaged=True))
    return tapes, skipped


def read_all(paths: Sequence[Path]) -> Iterator[Digest | Skipped]:
    return spread(_digest, paths, TAPES_PER_PROCESS)


def may_have_failed(path: Path) -> bool:
    """False only if it ends in a good verdict, as the recorder spells one. Nothing is parsed."""
    try:
        return not path.read_bytes().endswith(_GOOD_ENDINGS)
    except OSError:
        return True  # so that it is read, and named


def of_request(paths: Sequence[Path], request_id: str) -> tuple[list[Path], list[Skipped]]:
    """The tapes of one request, by their headers alone, and those that have no readable header."""
    found, skipped = [], []
    for path in paths:
        try:
            if read_header(path).request_id == request_id:
                found.append(path)
        except TapeError as error:
            skipped.append(_damaged(path, error))
    return found, skipped


def spread(job: Callable[[Path], _T], paths: Sequence[Path], least: int) -> Iterator[_T]:
    """`map`, on as many cores as can each be given at `least` so many."""
    processes = min(len(paths) // least, os.cpu_count() or 1, MOST_PROCESSES)
    if processes < 2:
        yield from map(job, paths)
        return
    with ProcessPoolExecutor(processes, initializer=_prepare) as pool:
        yield from pool.map(job, paths, chunksize=max(least // 4, 1))


def _prepare() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers to it
    gc.set_threshold(50_000)  # or each tape's bursts would set off a collection


def _digest(path: Path) -> Digest | Skipped:
    try:
        tape = read_tape(path)
        vocabulary = shared_vocabulary(tape)
        check_tape(tape, path, vocabulary)
        return digest_of(tape, path, vocabulary)
    except Exception as error:  # whatever one tape does, the others are still summed up
        return _damaged(path, error)


def _damaged(path: Path, error: Exception) -> Skipped:
    reason = str(error).removeprefix(str(path)).lstrip(",: ")
    if not isinstance(error, TapeError):
        reason = f"it cannot be played ({type(error).__name__}: {reason})"
    return Skipped(path, clipped(reason, 200), damaged=True)

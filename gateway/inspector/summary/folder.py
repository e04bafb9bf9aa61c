"""Reading a folder of tapes. Every file in it ends up as a digest, or is skipped with a reason."""

import functools
import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from gateway.inspector.repairs import SENTENCES
from gateway.inspector.summary.digest import Digest, digest_of
from gateway.inspector.words import clipped
from gateway.tapes.outline import outline_of
from gateway.tapes.playback import open_tape, play
from gateway.tapes.tape import TapeError, read_header, read_tape, skim_tape
from gateway.turn.legs import Cause

TAPES_PER_PROCESS = 200  # below this, starting a process costs more than it saves
MOST_PROCESSES = 16

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Skipped:
    path: Path
    reason: str
    damaged: bool = False  # it is a tape or a folder that cannot be read


def files_in(folder: Path) -> tuple[list[Path], list[Skipped]]:
    """The tapes in a folder and its subfolders, and the files that are skipped."""
    tapes: list[Path] = []
    skipped: list[Skipped] = []

    def unreadable(error: OSError) -> None:
        if Path(error.filename) == folder:
            raise TapeError(f"{folder}: {error.strerror}")
        skipped.append(Skipped(Path(error.filename), str(error.strerror), damaged=True))

    for parent, folders, files in os.walk(folder, onerror=unreadable):
        links = (path for name in folders if os.path.islink(path := Path(parent, name)))  # noqa: PTH114
        skipped += (Skipped(link, "a link to a folder, which is not followed") for link in links)
        for path in (Path(parent, name) for name in files):
            if path.suffix.lower() != ".jsonl":
                skipped.append(Skipped(path, "its name does not end in .jsonl"))
            elif os.path.isfile(path):  # noqa: PTH113 (it raises nothing)
                tapes.append(path)
            else:  # reading a named pipe would block
                skipped.append(Skipped(path, "it is no readable file", damaged=True))
    copies = _second_names(tapes)
    skipped += (Skipped(link, "a link to a tape that is counted already") for link in copies)
    return [path for path in tapes if path not in copies], skipped


def _second_names(tapes: Sequence[Path]) -> set[Path]:
    links = {path for path in tapes if path.is_symlink()}
    if not links:
        return links
    first = {path.resolve(): path for path in [*sorted(links), *{*tapes} - links]}
    return links - {*first.values()}


def read_all(paths: Sequence[Path], afresh: bool = False) -> Iterator[Digest | Skipped]:
    """Digest each tape. Unless `afresh`, a valid outline is used in place of parsing."""
    return spread(functools.partial(_digest, afresh=afresh), paths, TAPES_PER_PROCESS)


def of_request(paths: Sequence[Path], request_id: str) -> tuple[list[Path], list[Skipped]]:
    """Find one request's tapes by their headers. Also returns those with unreadable headers."""
    found, skipped = [], []
    for path in paths:
        try:
            if read_header(path).request_id == request_id:
                found.append(path)
        except TapeError as error:
            skipped.append(_damaged(path, error))
    return found, skipped


def spread(job: Callable[[Path], _T], paths: Sequence[Path], least: int) -> Iterator[_T]:
    """`map` over several processes, as long as each gets at least `least` paths."""
    processes = min(len(paths) // least, os.cpu_count() or 1, MOST_PROCESSES)
    if processes < 2:
        yield from map(job, paths)
        return
    with ProcessPoolExecutor(processes, initializer=_prepare) as pool:
        yield from pool.map(job, paths, chunksize=max(least // 4, 1))


def _prepare() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    gc.set_threshold(50_000)  # the default would collect several times for each tape
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """Exit with the parent. A process pool's workers would outlive one that was killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _digest(path: Path, afresh: bool) -> Digest | Skipped:
    try:
        return (None if afresh else _outlined(path)) or _parsed(path)
    except Exception as error:  # one bad tape must not stop the summary
        return _damaged(path, error)


def _outlined(path: Path) -> Digest | None:
    if (skimmed := skim_tape(path)) is None:
        return None
    tape, outline = skimmed
    if tape.verdict is None or any(each.kind not in SENTENCES for each in outline.repairs):
        return None  # another release wrote it
    if any(leg.cause in (Cause.RECOVERY, Cause.REWRITE) for leg in tape.legs):
        return digest_of(read_tape(path), path, outline, tape.verdict)
    return digest_of(tape, path, outline, tape.verdict)


def _parsed(path: Path) -> Digest:
    tape = open_tape(path)
    playback = play(tape, sys.maxsize)
    return digest_of(tape, path, outline_of(tape, playback), playback.verdict.code)


def _damaged(path: Path, error: Exception) -> Skipped:
    reason = str(error).removeprefix(str(path)).lstrip(",: ")
    if not isinstance(error, TapeError):
        reason = f"it cannot be played ({type(error).__name__}: {reason})"
    return Skipped(path, clipped(reason, 200), damaged=True)

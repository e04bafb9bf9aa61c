"""The tapes of the latest failed turns (`--keep-failed`), in a folder that all workers share."""

import asyncio
import contextlib
import fcntl
import logging
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gateway import limits
from gateway.tapes.recorder import locked, prune, tape_of, warn_of_no_tape
from gateway.tapes.tape import TapeError, tape_bytes
from gateway.turn.turn import Turn

log = logging.getLogger("burstgate")

PATIENCE = 5  # seconds that a client's error may wait for its tape

_ID = re.compile(r"[0-9a-f]{48}")  # the model's number, the time, and 112 random bits
_INNER = "files"


@contextlib.contextmanager
def private_folder(count: int) -> Iterator[Path | None]:
    """A temporary folder for the tapes, unless none are wanted or there is no place for them."""
    with contextlib.ExitStack() as owned:
        folder = None
        try:
            folder = owned.enter_context(temporary_folder("failed")) if count else None
        except OSError as error:
            log.warning("No failed turns are kept. Set TMPDIR to a folder for them (%s).", error)
        yield folder


@contextlib.contextmanager
def temporary_folder(name: str) -> Iterator[Path]:
    """A folder that only this user can open, for as long as the block runs. Raises `OSError`.

    A gateway that is killed cannot delete its folder. But its lock on the folder ends, which tells
    the next gateway to delete it.
    """
    _delete_abandoned(name)
    own = Path(tempfile.mkdtemp(prefix=f"burstgate-{name}-"))
    with locked(own):
        try:
            (own / _INNER).mkdir(0o700)
            yield own / _INNER
        finally:
            shutil.rmtree(own, ignore_errors=True)


def _delete_abandoned(name: str) -> None:
    # The inner folder is made only once the outer is locked, so a starting gateway's is skipped.
    for inner in Path(tempfile.gettempdir()).glob(f"burstgate-{name}-*/{_INNER}"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            descriptor = os.open(inner.parent, os.O_RDONLY | os.O_NOFOLLOW)
            opened.callback(os.close, descriptor)
            if os.fstat(descriptor).st_uid == os.getuid():
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(inner.parent)


class KeptTapes:
    """Each model keeps its own `count` tapes, within an equal share of `KEPT_BYTES`."""

    def __init__(self, folder: Path, count: int, models: Sequence[str]) -> None:
        self._models = models
        self._folder = folder
        self._count = count
        self._writer = ThreadPoolExecutor(1, "keeper")

    async def keep(self, model: str, turn: Turn, verdict: str, request_id: str) -> str | None:
        """Write the turn's tape, and return its id once every worker can read it."""
        writing = self._writer.submit(self._write, model, turn, verdict, request_id)
        try:
            return await asyncio.wait_for(asyncio.wrap_future(writing), PATIENCE)
        except Exception as error:  # the client must still get the turn's own error
            warn_of_no_tape(request_id, error)
            return None

    def path(self, name: str) -> Path | None:
        """The file for a tape's id, which may have been deleted. None if the id is malformed."""
        return self._folder / name if _ID.fullmatch(name) else None

    def close(self) -> None:
        self._writer.shutdown(cancel_futures=True)

    def _write(self, model: str, turn: Turn, verdict: str, request_id: str) -> str:
        data = tape_bytes(tape_of(turn, verdict, request_id))
        prefix, share = f"{self._models.index(model):04x}", limits.KEPT_BYTES // len(self._models)
        if len(data) > share:
            raise TapeError(f"its {len(data):,} bytes are too many to keep")
        with locked(self._folder):
            prune(self._folder, re.compile(f"{prefix}.+"), share - len(data), self._count - 1)
            # No atomic write is needed: the id is given out only afterwards.
            path = self._folder / f"{prefix}{time.time_ns():016x}{secrets.token_hex(14)}"
            try:
                path.touch(0o600)
                path.write_bytes(data)
            except OSError:
                path.unlink(missing_ok=True)
                raise
        return path.name

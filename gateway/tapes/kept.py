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
from gateway.tapes.pruning import locked, prune
from gateway.tapes.tape import TapeError, tape_bytes
from gateway.tapes.taping import tape_of, warn_of_no_tape
from gateway.turn.turn import Turn

log = logging.getLogger("burstgate")

PATIENCE = 5  # seconds that a client's error may wait for its tape

_ID = re.compile(r"[0-9a-f]{48}")  # the model's number, the time, and 112 random bits
_TAPES = "tapes"


@contextlib.contextmanager
def private_folder(count: int) -> Iterator[Path | None]:
    """A place for so many tapes, which only this user can open, for as long as the block runs.

    A gateway that is killed cannot delete its folder. Its lock on it ends, though, and by that the
    next gateway knows to.
    """
    with contextlib.ExitStack() as owned:
        folder = None
        try:
            if count:
                _delete_abandoned()
                own = Path(tempfile.mkdtemp(prefix="burstgate-failed-"))
                owned.enter_context(locked(own))
                owned.callback(shutil.rmtree, own, ignore_errors=True)
                (own / _TAPES).mkdir(0o700)
                folder = own / _TAPES
        except OSError as error:
            log.warning("No failed turns are kept. Set TMPDIR to a folder for them (%s).", error)
        yield folder


def _delete_abandoned() -> None:
    # A folder gets its inner one only when it is locked, so none is taken while it is being made.
    for inner in Path(tempfile.gettempdir()).glob(f"burstgate-failed-*/{_TAPES}"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            descriptor = os.open(inner.parent, os.O_RDONLY | os.O_NOFOLLOW)
            opened.callback(os.close, descriptor)
            if os.fstat(descriptor).st_uid == os.getuid():
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(inner.parent)


class KeptTapes:
    """Each model has its own `count` and share of the bytes, so that it pushes out no other's."""

    def __init__(self, folder: Path, count: int, models: Sequence[str]) -> None:
        self._models = models
        self._folder = folder
        self._count = count
        self._writer = ThreadPoolExecutor(1, "keeper")

    async def keep(self, model: str, turn: Turn, verdict: str, request_id: str) -> str | None:
        """The tape's id, once any worker can read it."""
        writing = self._writer.submit(self._write, model, turn, verdict, request_id)
        try:
            return await asyncio.wait_for(asyncio.wrap_future(writing), PATIENCE)
        except Exception as error:  # the client is still owed its own
            warn_of_no_tape(request_id, error)
            return None

    def path(self, name: str) -> Path | None:
        """Where a tape is, unless it has been deleted. None if no tape can have this id."""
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
            # Nobody has the id until the file is whole, and it need not outlive a crash.
            path = self._folder / f"{prefix}{time.time_ns():016x}{secrets.token_hex(14)}"
            try:
                path.touch(0o600)
                path.write_bytes(data)
            except OSError:
                path.unlink(missing_ok=True)
                raise
        return path.name

"""Writing turns to tapes (`--record`), off the event loop and never at a turn's expense."""

import re
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

from engine_adapter.errors import StartupError
from gateway.settings import Settings
from gateway.tapes.outline import outline_of_turn
from gateway.tapes.pruning import locked, prune
from gateway.tapes.tape import TapeError, tape_bytes, write_whole
from gateway.tapes.taping import tape_of, warn_of_no_tape
from gateway.turn.turn import Turn

BACKLOG = 1024  # turns that may wait for a slow disk

_NAME = re.compile(r"\d{8}T\d{6}\.\d{6}-[a-z_]+-[0-9a-f]{6}\.jsonl")


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise StartupError(f"cannot record to {folder}: {reason}") from None


class Recorder:
    """To keep to `--record-max-bytes` with no ledger, and without listing the folder for each tape,
    a worker that prunes leaves a tenth of the bound free. Each then writes only its share of that
    tenth before it prunes again."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder = folder
        self._with_prompts = settings.record_prompts
        self._only_failed = settings.record_only == "failed"
        self._bound = settings.record_max_bytes
        self._workers = settings.workers
        self._share = 0  # bytes that it may yet write without pruning
        self._writer = ThreadPoolExecutor(1, "recorder")
        self._room = threading.Semaphore(BACKLOG)

    def record(self, turn: Turn, verdict: str, request_id: str, *, failed: bool) -> str | None:
        """The name that the turn's file is about to get, if it gets one."""
        if not failed and (self._only_failed or turn.plan.plain or turn.first_token is None):
            return None
        if not self._room.acquire(blocking=False):
            warn_of_no_tape(request_id, TapeError("the disk is not keeping up"))
            return None
        name = f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-{verdict}-{secrets.token_hex(3)}.jsonl"
        self._writer.submit(self._write, name, turn, verdict, request_id, failed)
        return name

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, name: str, turn: Turn, verdict: str, request_id: str, failed: bool) -> None:
        try:
            tape = tape_of(turn, verdict, request_id, with_prompt=self._with_prompts)
            tape.bystander = not failed and (tape.finish is None or verdict == "cancelled")
            self._store(tape_bytes(tape, outline_of_turn(tape, turn)), self._folder / name)
        except Exception as error:  # nobody waits for this thread, so it must speak for itself
            warn_of_no_tape(request_id, error)
        finally:
            self._room.release()

    def _store(self, data: bytes, path: Path) -> None:
        if self._bound is None or len(data) <= self._share:
            self._share -= len(data)
            write_whole(data, path)
            return
        free = self._bound // 10
        if len(data) > self._bound - free:
            raise TapeError(f"its {len(data):,} bytes are too many for --record-max-bytes")
        with locked(self._folder):
            prune(self._folder, _NAME, self._bound - free - len(data))
            write_whole(data, path)
        self._share = free // self._workers

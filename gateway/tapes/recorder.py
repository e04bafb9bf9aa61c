"""Makes tapes of finished turns, and writes them to the `--record` folder.

The work is done in a thread. If the disk fails or falls behind, the tape is lost with a warning,
and the turn is unaffected.
"""

import contextlib
import fcntl
import logging
import os
import re
import secrets
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from engine_adapter.errors import StartupError
from gateway.settings import Settings
from gateway.tapes.outline import outline_of_turn
from gateway.tapes.playback import ReplayEngine
from gateway.tapes.tape import Header, Tape, TapeError, tape_bytes, write_whole
from gateway.turn.turn import Turn
from parsers.position import Position
from parsers.registry import FORMATS, marker_tokens

log = logging.getLogger("burstgate")

BACKLOG = 1024  # turns that may wait for a slow disk

_BUILT_IN = [format.description for format in FORMATS.values()]  # a tape has only their names
_NAME = re.compile(r"\d{8}T\d{6}\.\d{6}-[a-z_]+-[0-9a-f]{6}\.jsonl")
_OPENING = re.compile(rb'\{"tape":\d+,"origin":')


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise StartupError(f"cannot record to {folder}: {reason}") from None


class Recorder:
    """Writes one worker's tapes.

    Listing the folder for each tape would be slow. So pruning frees a tenth of
    `--record-max-bytes`, and each worker writes its share of that tenth before it prunes again.
    """

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder = folder
        self._with_prompts = settings.record_prompts
        self._only_failed = settings.record_only == "failed"
        self._bound = settings.record_max_bytes
        self._workers = settings.workers
        self._share = 0  # bytes that this worker may write before it prunes
        self._writer = ThreadPoolExecutor(1, "recorder")
        self._room = threading.Semaphore(BACKLOG)

    def record(self, turn: Turn, verdict: str, request_id: str, *, failed: bool) -> str | None:
        """Queue a turn to be written. Returns its file's name, or None if it is not recorded."""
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
        except Exception as error:  # nothing awaits this thread, so log the error here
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


def tape_of(turn: Turn, verdict: str, request_id: str, *, with_prompt: bool = False) -> Tape:
    plan, requirements = turn.plan, turn.plan.rules.requirements
    allowed = [tool["function"]["name"] for tool in requirements.tools]
    header = Header(
        origin="recorded",
        format=plan.format.name,
        description=None if plan.format in _BUILT_IN else plan.format.to_data(),
        in_reasoning=plan.position is Position.REASONING,
        model=plan.model,
        engine=plan.engine_kind,
        request_id=request_id,
        tools=[dict(tool) for tool in plan.tools],
        past_calls=plan.past_calls,
        prefill=plan.prefill,
        tool_choice=requirements.choice,
        tool_name=requirements.name,
        allowed_tools=allowed if len(allowed) < len(plan.tools) else None,
        parallel_tool_calls=requirements.parallel,
        strict_tools=requirements.strict,
        answer_schema=None
        if requirements.answer_schema is None
        else dict(requirements.answer_schema),
        answer_pattern=dict(requirements.answer_pattern or {}) or None,
        on_truncation=plan.rules.on_truncation,
        invalid_calls=plan.rules.invalid_calls,
        tool_deltas="eager" if plan.eager else "held",
        probe=plan.rules.probe,
        max_tokens=plan.max_tokens,
        min_tokens=plan.sampling.min_tokens,
        ignore_eos=plan.sampling.ignore_eos,
        stop=list(plan.stop),
        stop_tokens=list(plan.stop_tokens),
        prompt=list(plan.prompt) if with_prompt else None,
    )
    if isinstance(plan.engine, ReplayEngine):  # a replay of a constructed tape is constructed too
        source = plan.engine.tape.header
        header.origin, header.note = source.origin, f"A replay. {source.note or ''}".strip()
    bursts = turn.bursts.by_leg(turn.started)
    legs = [replace(leg, bursts=its) for leg, its in zip(turn.legs, bursts, strict=True)]
    used = {*turn.bursts.tokens, *(token for leg in legs for token in leg.injected)}
    markers = marker_tokens(plan.format, plan.vocabulary)
    if plan.plain:
        header.plain, header.hidden_tokens = True, sorted(used.intersection(plan.plain.hidden))
    else:
        known = {*markers.values(), *plan.stop_tokens}
        header.hidden_tokens = sorted(used.intersection(plan.vocabulary.controls) - known)
    pieces = {token: plan.vocabulary.piece(token) for token in used}
    markers |= {text: token for text, token in plan.vocabulary.markers.items() if token in used}
    return Tape(header, markers, pieces, legs, turn.transcript.ending, verdict)


def warn_of_no_tape(request_id: str, error: Exception) -> None:
    """Log why a tape was lost. Other errors' messages are left out, as they may quote the turn."""
    why = error if isinstance(error, TapeError) else getattr(error, "strerror", None)
    log.warning("no tape for %s: %s", request_id, why or type(error).__name__)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock a folder against other processes. The kernel releases the lock if this one dies."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def prune(folder: Path, ours: re.Pattern[str], size: int, count: int | None = None) -> None:
    """Delete the oldest tapes until at most `size` bytes and `count` tapes are left.

    `ours` matches the gateway's file names, which sort by age. Other files and links are ignored. A
    file is deleted only if it also begins like a tape.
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

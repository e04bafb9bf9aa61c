"""Writing each turn to a tape (`--record`), off the event loop and never at a turn's expense."""

import logging
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

from engine_adapter.errors import StartupError
from gateway.tapes.tape import Header, Tape, write_tape
from gateway.turn.turn import Turn
from parsers.position import Position
from parsers.registry import marker_tokens

log = logging.getLogger("burstgate")

BACKLOG = 1024  # turns that may wait for a slow disk


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise StartupError(f"cannot record to {folder}: {reason}") from None


class Recorder:
    def __init__(self, folder: Path, *, with_prompts: bool) -> None:
        self._folder = folder
        self._with_prompts = with_prompts
        self._writer = ThreadPoolExecutor(1, "recorder")
        self._room = threading.Semaphore(BACKLOG)

    def record(self, turn: Turn, verdict: str, request_id: str) -> None:
        if self._room.acquire(blocking=False):
            self._writer.submit(self._write, turn, verdict, request_id)
        else:
            log.warning("no tape for %s: the disk is not keeping up", request_id)

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, turn: Turn, verdict: str, request_id: str) -> None:
        name = f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-{verdict}-{secrets.token_hex(3)}.jsonl"
        try:
            write_tape(self._tape(turn, verdict, request_id), self._folder / name)
        except Exception as error:  # nobody waits for this thread, so it must speak for itself
            log.warning("no tape for %s: %s", request_id, getattr(error, "strerror", type(error)))
        finally:
            self._room.release()

    def _tape(self, turn: Turn, verdict: str, request_id: str) -> Tape:
        plan, requirements = turn.plan, turn.plan.rules.requirements
        allowed = [tool["function"]["name"] for tool in requirements.tools]
        header = Header(
            origin="recorded",
            format=plan.format,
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
            prompt=list(plan.prompt) if self._with_prompts else None,
        )
        used = {token for leg in turn.legs for token in leg.injected}
        used.update(token for leg in turn.legs for _, tokens in leg.bursts for token in tokens)
        pieces = {token: plan.vocabulary.piece(token) for token in used}
        markers = marker_tokens(plan.format, plan.vocabulary)
        markers |= {text: token for text, token in plan.vocabulary.markers.items() if token in used}
        return Tape(header, markers, pieces, turn.legs, turn.transcript.ending, verdict)

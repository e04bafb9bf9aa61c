"""One line of JSON for each turn, and for each request that is refused before it has one.

A line is all ASCII, so no text in it can end the line or steer a terminal. An error's message is
left out wherever it might quote a prompt or an output.
"""

import json
import logging
import time
from collections import Counter
from datetime import UTC, datetime

from gateway.errors import GatewayError
from gateway.turn.turn import Turn

log = logging.getLogger("burstgate.turn")

# The errors whose messages are logged, because they never quote a request's body.
_QUOTE_NOTHING = frozenset(
    {
        *("overloaded", "shutting_down", "engine_unavailable"),
        *("request_timeout", "body_too_large", "foreign_origin"),
    }
)


def log_refusal(request_id: str, error: GatewayError, **facts: str | None) -> None:
    known = {"code": error.code, "status": error.status, "param": error.param and error.param[:200]}
    message = error.message if error.code in _QUOTE_NOTHING else None
    _write(request_id, _given({**known, "message": message, **facts}))


def log_turn(request_id: str, turn: Turn, verdict: str, **facts: str | None) -> None:
    plan, parser = turn.plan, turn.parser
    failures = [
        {"leg": number, "replica": failure.replica, "reason": failure.reason}
        for number, leg in enumerate(turn.legs)
        for failure in leg.failures
    ]
    line = {
        "choice": turn.choice,
        "model": plan.model,
        "format": plan.read_as,
        "verdict": verdict,
        "prompt_tokens": plan.prompt_tokens,
        "completion_tokens": parser.tokens,
        "reasoning_tokens": parser.reasoning_tokens,
        "bursts": len(turn.bursts.sizes),
        "legs": [leg.cause for leg in turn.legs],
        "repairs": Counter(repair.kind for repair in turn.transcript.repairs),
        "first_token_ms": turn.first_token and round((turn.first_token - turn.started) * 1000),
        "ms": round((time.monotonic() - turn.started) * 1000),
    }
    replica = next((leg.replica for leg in reversed(turn.legs) if leg.replica), None)
    refusal = next((call.reason for call in turn.transcript.calls if call.reason), None)
    more = {"refusal": refusal, "off_schema": len(turn.off_schema), "replica": replica}
    _write(request_id, line | _given({**more, "failures": failures, **facts}))


def _given(fields: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value}


def _write(request_id: str, fields: dict[str, object]) -> None:
    line = {"time": datetime.now(UTC).isoformat(), "request_id": request_id, **fields}
    log.info("%s", json.dumps(line, separators=(",", ":")))

"""Messages events, and the message that they add up to. One block is open at a time."""

import json
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import orjson

from gateway.apis.protocol import report_of
from gateway.apis.replies import dumps, encode_reasoning, sse_event
from gateway.errors import GatewayError
from gateway.turn.parts import CallOpened, LogprobContent, Outcome, Part, Usage
from gateway.turn.turn import Turn
from parsers.events import Content, Reasoning

# No signature is checked, but clients send a thinking block back only if it has one.
_SIGNATURE = "burstgate"
_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}
# Errors name fields as Chat Completions does. These are their names in Messages.
_PARAMS = {"response_format": "output_config.format", "reasoning_effort": "output_config.effort"}
_DELTAS = {
    "thinking": b'"type":"thinking_delta","thinking"',
    "text": b'"type":"text_delta","text"',
    "tool_use": b'"type":"input_json_delta","partial_json"',
}
_DELTA = (
    b"event: content_block_delta\n"
    b'data: {"type":"content_block_delta","index":%d,"delta":{%b:%%b}}\n\n'
)


def error_event(error: GatewayError, kind: str | None = None) -> dict[str, Any]:
    kind = kind or ("api_error" if error.retryable else "invalid_request_error")
    wire = error.to_wire() | {"type": kind, "param": error.param_as(_PARAMS)}
    # The SDK exposes `details.error_code`, not `code`, and takes any value only on `api_error`.
    if kind == "api_error":
        wire["details"] = {"error_code": error.code}
    elif (error.code, error.param) == ("not_found", "thread"):
        # The SDK's tool runner uses threads by default, and sends the whole history on this code.
        wire["details"] = {"error_code": "thread_not_found"}
    return {"type": "error", "error": wire}


class MessagesWriter:
    def __init__(self, model: str, omits_thinking: bool) -> None:
        """Omitted thinking is encoded in its block's signature, which the client sends back."""
        self._omits_thinking = omits_thinking
        self._omitted: list[str] = []  # of the open block
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._turns: Sequence[Turn] = ()
        self._index = -1  # of the open block
        self._kind: str | None = None
        self._delta = b""  # the open block's delta event, with a slot for the text

    def follow(self, turns: Sequence[Turn]) -> None:
        self._turns = turns

    def open(self, usage: Usage) -> bytes:
        counts = _usage(Usage(usage.prompt_tokens, 0, 0, usage.cached_tokens))
        unended = {"stop_reason": None, "stop_sequence": None, "usage": counts}
        return _event("message_start", message={**self._head, "content": [], **unended})

    def write(self, choice: int, part: Part) -> bytes:
        if self._omits_thinking and isinstance(part, Reasoning):
            self._omitted.append(part.text)
            part = replace(part, text="")  # an empty delta still keeps the stream alive
        match part:
            case Reasoning() if self._kind != "thinking":
                start = self._start({"type": "thinking", "thinking": "", "signature": ""})
            case Content() | LogprobContent() if self._kind != "text":
                start = self._start({"type": "text", "text": ""})
            case CallOpened():
                start = self._start(_tool_use(part, {}))
                return start + self._delta % dumps(part.arguments and _input(part.arguments))
            case _:
                return self._delta % dumps(part.text)
        return start + self._delta % dumps(part.text)

    def heartbeat(self) -> bytes:
        return _event("ping")

    def close(self, outcomes: Sequence[Outcome], usage: Usage) -> bytes:
        fields = {"delta": _ending(outcomes[0]), "usage": _usage(usage), **report_of(self._turns)}
        return self._stop() + _event("message_delta", **fields) + _event("message_stop")

    def fail(self, error: GatewayError) -> bytes:
        # The open block stays open, because Claude Code runs a call once its block stops.
        return sse_event(error_event(error), "error")

    def whole(self, outcomes: Sequence[Outcome], usage: Usage) -> dict[str, Any]:
        content = [_block(part, self._omits_thinking) for part in outcomes[0].parts]
        ending = {**_ending(outcomes[0]), "usage": _usage(usage), **report_of(self._turns)}
        return {**self._head, "content": content, **ending}

    def _start(self, block: dict[str, Any]) -> bytes:
        stop = self._stop()
        self._index += 1
        self._kind = block["type"]
        self._delta = _DELTA % (self._index, _DELTAS[block["type"]])
        return stop + _event("content_block_start", index=self._index, content_block=block)

    def _stop(self) -> bytes:
        if self._kind is None:
            return b""
        stop = _event("content_block_stop", index=self._index)
        if self._kind != "thinking":
            return stop
        signed = encode_reasoning("".join(self._omitted)) if self._omits_thinking else _SIGNATURE
        self._omitted.clear()
        signature = {"type": "signature_delta", "signature": signed}
        return _event("content_block_delta", index=self._index, delta=signature) + stop


def _event(kind: str, **fields: object) -> bytes:
    return sse_event({"type": kind, **fields}, kind)


def _block(part: Part, omits_thinking: bool) -> dict[str, Any]:
    match part:
        case Reasoning() if omits_thinking:
            return {"type": "thinking", "thinking": "", "signature": encode_reasoning(part.text)}
        case Reasoning():
            return {"type": "thinking", "thinking": part.text, "signature": _SIGNATURE}
        case CallOpened():
            # As written, so that no number is rounded on the way.
            return _tool_use(part, orjson.Fragment(_input(part.arguments)))
    return {"type": "text", "text": part.text}


def _tool_use(call: CallOpened, arguments: object) -> dict[str, Any]:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _input(arguments: str) -> str:
    """A block's input has to be an object, and a forwarded call's arguments may be anything."""
    # orjson would refuse `1e999` and half an emoji, which are valid JSON. `int` refuses NaN.
    with suppress(ValueError, RecursionError):
        if isinstance(json.loads(arguments, parse_int=str, parse_constant=int), dict):
            return arguments
    return orjson.dumps({"INVALID_JSON": arguments}).decode()


def _ending(outcome: Outcome) -> dict[str, Any]:
    code, stop_string = outcome.verdict.code, outcome.transcript.stop_string
    if code == "stop" and stop_string is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": stop_string}
    return {"stop_reason": _STOP_REASONS[code], "stop_sequence": None}


def _usage(usage: Usage) -> dict[str, Any]:
    cached = usage.cached_tokens or 0
    return {
        "input_tokens": usage.prompt_tokens - cached,  # unlike OpenAI's, without those cached
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }

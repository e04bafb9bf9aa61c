"""Chat Completions chunks and responses.

SDKs' stream helpers are picky. The role, and a call's id, type and name, each come once and
first. Null delta fields are left out. An error is never preceded by a finish reason.
"""

import secrets
import time
from collections.abc import Collection, Sequence
from typing import Any

from gateway.apis.custom_tools import custom_input
from gateway.apis.replies import dumps, logprob_entries, sse_event
from gateway.errors import GatewayError
from gateway.turn.parts import CallOpened, LogprobContent, Outcome, Part, TokenLogprob, Usage
from gateway.turn.turn import Turn
from parsers.events import CallArguments, Content, Reasoning

_DONE = b"data: [DONE]\n\n"


class ChatWriter:
    def __init__(
        self,
        model: str,
        choices: int,
        reasoning_field: str,
        with_usage: bool,
        custom: Collection[str],
        request_id: str | None,
    ) -> None:
        """`custom` names the tools whose calls are written as custom calls."""
        self._custom = custom
        self._head = {
            "id": f"chatcmpl-{request_id or secrets.token_hex(12)}",
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": model,
        }
        self._choices = choices
        self._turns: Sequence[Turn] = ()
        self._reasoning_field = reasoning_field
        self._with_usage = with_usage
        # Nearly every chunk is one text delta, so everything but the text is serialised once.
        head = dumps(self._head)[:-1].replace(b"%", b"%%")
        delta = b'data: %b,"choices":[{"index":%%d,"delta":{"%b":%%b},"finish_reason":null}]}\n\n'
        self._reasoning = delta % (head, reasoning_field.encode())
        self._content = delta % (head, b"content")

    def follow(self, turns: Sequence[Turn]) -> None:
        self._turns = turns

    def open(self, usage: Usage) -> bytes:
        return b"".join(self._chunk(n, {"role": "assistant"}) for n in range(self._choices))

    def write(self, choice: int, part: Part) -> bytes:
        match part:
            case Reasoning():
                return self._reasoning % (choice, dumps(part.text))
            case Content():
                return self._content % (choice, dumps(part.text))
            case LogprobContent():
                return self._chunk(
                    choice, {"content": part.text}, logprobs=_logprobs(part.logprobs)
                )
            case CallOpened():
                call = {"index": part.index, **self._call(part.id, part.name, part.arguments)}
                return self._chunk(choice, {"tool_calls": [call]})
            case CallArguments():
                call = {"index": part.index, "function": {"arguments": part.text}}
                return self._chunk(choice, {"tool_calls": [call]})

    def heartbeat(self) -> bytes:
        return self._chunk(0, {})

    def close(self, outcomes: Sequence[Outcome], usage: Usage) -> bytes:
        events = [
            self._chunk(choice, {}, finish_reason=outcome.verdict.code)
            for choice, outcome in enumerate(outcomes)
        ]
        end = closing(self._head, usage if self._with_usage else None)
        return b"".join([self._reports(), *events, end])

    def fail(self, error: GatewayError) -> bytes:
        return self._reports() + failing(error)

    def whole(self, outcomes: Sequence[Outcome], usage: Usage) -> dict[str, Any]:
        choices = [
            {
                "index": choice,
                "message": self._message(outcome),
                "logprobs": None if outcome.logprobs is None else _logprobs(outcome.logprobs),
                "finish_reason": outcome.verdict.code,
            }
            for choice, outcome in enumerate(outcomes)
        ]
        for turn in self._turns:
            if report := turn.report():
                choices[turn.choice]["burstgate"] = report
        return {
            **self._head,
            "object": "chat.completion",
            "choices": choices,
            "usage": usage_counts(usage),
        }

    def _reports(self) -> bytes:
        reports = ((turn.choice, turn.report()) for turn in self._turns)
        return b"".join(self._chunk(choice, {}, burstgate=each) for choice, each in reports if each)

    def _message(self, outcome: Outcome) -> dict[str, Any]:
        transcript, calls = outcome.transcript, outcome.verdict.calls
        content = transcript.content or (None if calls else "")
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if reasoning := transcript.reasoning:
            message[self._reasoning_field] = reasoning
        if calls:
            message["tool_calls"] = [self._call(c.id, c.name, c.arguments or "{}") for c in calls]
        return message

    def _call(self, id_: str, name: str, arguments: str) -> dict[str, Any]:
        if name in self._custom:
            custom = {"name": name, "input": custom_input(arguments)}
            return {"id": id_, "type": "custom", "custom": custom}
        return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}

    def _chunk(self, choice: int, delta: dict[str, Any], **more: object) -> bytes:
        entry = {"index": choice, "delta": delta, "finish_reason": None, **more}
        return sse_event({**self._head, "choices": [entry]})


def _logprobs(logprobs: Sequence[TokenLogprob]) -> dict[str, Any]:
    return {"content": logprob_entries(logprobs), "refusal": None}


def closing(head: dict[str, Any], usage: Usage | None) -> bytes:
    """The usage chunk and `[DONE]`, which end a Chat or Completions stream."""
    if usage is None:
        return _DONE
    return sse_event({**head, "choices": [], "usage": usage_counts(usage)}) + _DONE


def failing(error: GatewayError) -> bytes:
    return sse_event({"error": error.to_wire()}) + _DONE


def usage_counts(usage: Usage) -> dict[str, Any]:
    counts = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
    if usage.cached_tokens is not None:
        counts["prompt_tokens_details"] = {"cached_tokens": usage.cached_tokens}
    return counts

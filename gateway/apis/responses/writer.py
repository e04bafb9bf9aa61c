"""Responses events, and the response that they add up to.

Codex keeps an item, and runs a call, as soon as it is done. So a call is done only after a good
verdict, even in eager mode, and a turn that fails leaves its open items open.
"""

import itertools
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from gateway.apis.protocol import report_of
from gateway.apis.replies import dumps, logprob_entries, sse_event
from gateway.apis.responses.builtin_tools import ARGUMENT_FIELDS, call_fields
from gateway.apis.responses.items import (
    BuiltinCallItem,
    CallItem,
    CustomCallItem,
    Event,
    Item,
    ItemSlot,
    MessageItem,
    ReasoningItem,
    SummaryItem,
    TextItem,
)
from gateway.apis.responses.tools import Target
from gateway.errors import GatewayError
from gateway.turn.parts import CallOpened, LogprobContent, Outcome, Part, Usage
from gateway.turn.turn import Turn
from parsers.events import CallArguments, Content, Reasoning

# Errors name fields as Chat Completions does. These are their names in Responses.
_PARAMS = {
    "messages": "input",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "max_tokens": "max_output_tokens",
    "logprobs": "top_logprobs",
}
_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")


def error_object(error: GatewayError) -> dict[str, Any]:
    return error.to_wire() | {"param": error.param_as(_PARAMS)}


class ResponsesWriter:
    def __init__(
        self, echo: dict[str, Any], targets: Mapping[str, Target], summary: bool, stored: bool
    ) -> None:
        self.stored = stored  # the response has to be saved before its last event is sent
        self._random = secrets.token_hex(16)
        self._response = {
            "id": f"resp_{self._random}",
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **echo,
        }
        self._targets = targets
        self._turns: Sequence[Turn] = ()
        self._reasoning_kind = SummaryItem if summary else ReasoningItem
        self._sequence = itertools.count()
        self._items: list[Item] = []
        self._calls: dict[int, CallItem] = {}
        self._text: TextItem | None = None  # the open reasoning or message item
        self._delta = b""  # that item's delta event, with slots for the sequence number and text

    def follow(self, turns: Sequence[Turn]) -> None:
        """A response reports the sampling values that were used, defaults included."""
        self._turns = turns
        self._response |= {name: getattr(turns[0].plan.sampling, name) for name in _SAMPLING}

    def open(self, usage: Usage) -> bytes:
        return self._report("created") + self._report("in_progress")

    def write(self, choice: int, part: Part) -> bytes:
        match part:
            case Reasoning():
                return self._write_text(self._reasoning_kind, part.text)
            case Content():
                return self._write_text(MessageItem, part.text)
            case LogprobContent():
                return self._write_with_logprobs(part)
            case CallOpened():
                return self._open_call(part)
            case CallArguments():
                return self._encode_all(self._calls[part.index].extend(part.text))

    def heartbeat(self) -> bytes:
        # The event lists the items so far, because Node's stream helper takes it as a snapshot.
        return self._report("in_progress")

    def close(self, outcomes: Sequence[Outcome], usage: Usage) -> bytes:
        verdict = outcomes[0].verdict
        status = "incomplete" if verdict.code == "length" else "completed"
        passed = {call.id for call in verdict.calls}
        events: list[Event] = []
        for call in self._calls.values():
            if call.call_id in passed:
                events += call.finish()
        if self._text is not None:
            events += self._text.finish(status)
        # Drop any item that is still open: an eager call that the token limit cut.
        self._items = [item for item in self._items if item.status != "in_progress"]
        self._response |= {"status": status, "usage": _usage(usage), **report_of(self._turns)}
        if status == "incomplete":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self._response["completed_at"] = int(time.time())
        return self._encode_all([*events, (status, {"response": self.snapshot()})])

    def fail(self, error: GatewayError) -> bytes:
        # The SDKs raise only for a nested error. Codex reads only `response.failed`, and retries
        # on any code that it does not know.
        nested = error_object(error)
        flat = {key: nested[key] for key in ("code", "message", "param")}
        code = "server_error" if error.retryable else "invalid_prompt"
        if error.code == "context_length_exceeded":
            code = error.code
        self._response |= {"status": "failed", "error": {"code": code, "message": error.message}}
        # A client that reads the failed response must find no call in it to run.
        self._items = [item for item in self._items if isinstance(item, TextItem)]
        return b"".join([self._encode("error", flat | {"error": nested}), self._report("failed")])

    def whole(self, outcomes: Sequence[Outcome], usage: Usage) -> dict[str, Any]:
        for part in outcomes[0].parts:
            self.write(0, part)
        self.close(outcomes, usage)
        return self.snapshot()

    def snapshot(self) -> dict[str, Any]:
        """The response as it stands."""
        return self._response | {"output": [item.wire() for item in self._items]}

    def checkpoint(self) -> Callable[[], None]:
        """A function that takes back what is written from now on, so that `fail` can follow."""
        response, items, number = dict(self._response), list(self._items), next(self._sequence)
        self._sequence = itertools.count(number)

        def restore() -> None:
            self._response, self._items, self._sequence = response, items, itertools.count(number)

        return restore

    def _write_text(self, kind: type[TextItem], text: str) -> bytes:
        item, opening = self._text, b""
        if item is None or type(item) is not kind:
            item = kind(self._slot())
            opening = self._open_text(item)
        item.pieces.append(text)
        return opening + self._delta % (next(self._sequence), dumps(text))

    def _write_with_logprobs(self, part: LogprobContent) -> bytes:
        item, opening = self._text, b""
        if not isinstance(item, MessageItem):
            item = MessageItem(self._slot())
            opening = self._open_text(item)
        logprobs = logprob_entries(part.logprobs)
        item.pieces.append(part.text)
        item.logprobs.items += logprobs.items
        fields = {**item.place, "delta": part.text, "logprobs": logprobs}
        return b"".join([opening, self._encode_all([(item.delta, fields)])])

    def _open_text(self, item: TextItem) -> bytes:
        opening = self._open(item)
        self._text = item
        kind = f"response.{item.delta}"
        head = sse_event({"type": kind, **item.place, **item.extras()}, kind).removesuffix(b"}\n\n")
        self._delta = head + b',"sequence_number":%d,"delta":%b}\n\n'
        return opening

    def _open_call(self, part: CallOpened) -> bytes:
        target = self._targets.get(part.name) or Target(part.name)
        if target.type in ARGUMENT_FIELDS and (fields := call_fields(target.type, part.arguments)):
            builtin = BuiltinCallItem(self._slot(), part.id, fields)
            return self._open(builtin) + self._encode_all(builtin.finish())
        kind = CustomCallItem if target.type == "custom" else CallItem
        item = self._calls[part.index] = kind(self._slot(), part.id, target)
        opening = self._open(item)
        if part.arguments:  # a held call, which arrives whole and checked
            whole = self._encode_all([*item.extend(part.arguments), *item.finish()])
            opening = b"".join([opening, whole])
            del self._calls[part.index]
        return opening

    def _open(self, item: Item) -> bytes:
        ending = [] if self._text is None else self._text.finish()
        self._text = None
        self._items.append(item)
        return self._encode_all([*ending, *item.open()])

    def _slot(self) -> ItemSlot:
        return ItemSlot(self._random, len(self._items))

    def _report(self, kind: str) -> bytes:
        return self._encode_all([(kind, {"response": self.snapshot()})])

    def _encode_all(self, events: Iterable[Event]) -> bytes:
        return b"".join(self._encode(f"response.{kind}", fields) for kind, fields in events)

    def _encode(self, kind: str, fields: dict[str, Any]) -> bytes:
        return sse_event({"type": kind, "sequence_number": next(self._sequence), **fields}, kind)


def _usage(usage: Usage) -> dict[str, Any]:
    cached = usage.cached_tokens or 0
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }

"""The Chat writer for requests that use vLLM's extra output options, such as `return_token_ids`.

This subclass keeps the cost of those options off the usual per-token path.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gateway.apis.chat.writer import ChatWriter, usage_counts
from gateway.apis.replies import sse_event
from gateway.turn.parts import CallOpened, Outcome, Part, Usage
from gateway.turn.turn import Turn
from parsers.events import Content, Reasoning


@dataclass(frozen=True, slots=True)
class Details:
    no_reasoning: bool = False
    token_ids: bool = False
    prompt_text: bool = False
    stop_string: bool = False
    running_usage: bool = False


class DetailedWriter(ChatWriter):
    def __init__(self, details: Details, *arguments: Any) -> None:
        """The other arguments are those of `ChatWriter`."""
        super().__init__(*arguments)
        self._details = details
        self._prompt_fields: dict[str, Any] = {}  # sent with the first chunk
        # By choice, how many tokens can no longer be taken back, and how many ids have been sent.
        self._settled = [0] * self._choices
        self._sent = [0] * self._choices

    def follow(self, turns: Sequence[Turn]) -> None:
        super().follow(turns)
        plan = turns[0].plan
        if self._details.token_ids:
            self._prompt_fields["prompt_token_ids"] = list(plan.prompt)
        if self._details.prompt_text:
            self._prompt_fields["prompt_text"] = plan.vocabulary.decode(plan.prompt)

    def write(self, choice: int, part: Part) -> bytes:
        if not isinstance(part, CallOpened):
            self._settled[choice] = max(self._settled[choice], part.end)
        match part:
            case Reasoning() if self._details.no_reasoning:
                return self._chunk(choice, {})  # an empty delta still keeps the stream alive
            case Reasoning():
                return self._chunk(choice, {self._reasoning_field: part.text})
            case Content():
                return self._chunk(choice, {"content": part.text})
        return super().write(choice, part)

    def close(self, outcomes: Sequence[Outcome], usage: Usage) -> bytes:
        self._settled = [turn.parser.tokens for turn in self._turns]
        stops = [(choice, self._stop_string(outcome)) for choice, outcome in enumerate(outcomes)]
        events = [self._chunk(choice, {"content": stop}) for choice, stop in stops if stop]
        return b"".join(events) + super().close(outcomes, usage)

    def whole(self, outcomes: Sequence[Outcome], usage: Usage) -> dict[str, Any]:
        completion = super().whole(outcomes, usage)
        for choice, turn in zip(completion["choices"], self._turns, strict=True):
            if self._details.token_ids:
                choice["token_ids"] = turn.tokens()
        return completion | self._prompt_fields

    def _message(self, outcome: Outcome) -> dict[str, Any]:
        message = super()._message(outcome)
        if self._details.no_reasoning:
            message.pop(self._reasoning_field, None)
        if stop := self._stop_string(outcome):
            message["content"] = outcome.transcript.content + stop
        return message

    def _stop_string(self, outcome: Outcome) -> str | None:
        return outcome.transcript.stop_string if self._details.stop_string else None

    def _chunk(self, choice: int, delta: dict[str, Any], **more: object) -> bytes:
        turn, entry = self._turns[choice], {"index": choice, "delta": delta, "finish_reason": None}
        if self._details.token_ids:
            more["token_ids"] = turn.tokens(self._sent[choice], self._settled[choice])
            self._sent[choice] = self._settled[choice]
        chunk = {**self._head, "choices": [entry | more], **self._prompt_fields}
        self._prompt_fields = {}
        if self._details.running_usage:
            counts = turn.plan.prompt_tokens, turn.parser.tokens, turn.parser.reasoning_tokens
            chunk["usage"] = usage_counts(Usage(*counts, None))
        return sse_event(chunk)

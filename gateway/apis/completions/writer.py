"""Completions chunks and responses, which have one shape."""

import math
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from gateway.apis.chat.writer import closing, failing, usage_counts
from gateway.apis.completions.request import CompletionRequest
from gateway.apis.replies import LEAST_LOGPROB, sse_event
from gateway.errors import GatewayError
from gateway.turn.parts import LogprobContent, Outcome, Part, TokenLogprob, Usage
from gateway.turn.turn import Turn
from parsers.events import Content


class CompletionWriter:
    def __init__(self, model: str, fields: CompletionRequest) -> None:
        options = fields.stream_options
        self._head = {
            "id": f"cmpl-{fields.request_id or secrets.token_hex(12)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._with_usage = options and options.include_usage
        self._running_usage = options and options.include_usage and options.continuous_usage_stats
        self._with_stop_string = fields.include_stop_str_in_output
        self._with_ids = fields.return_token_ids
        self._turns: Sequence[Turn] = ()
        self._sent: dict[int, int] = {}  # by choice, the tokens whose ids have gone out
        self._offsets = Counter[int]()  # by choice, the characters of the tokens scored so far

    def follow(self, turns: Sequence[Turn]) -> None:
        self._turns = turns

    def open(self, usage: Usage) -> bytes:
        return b""

    def write(self, choice: int, part: Part) -> bytes:
        end = part.end if isinstance(part, Content | LogprobContent) else 0
        return self._chunk(self._choice(choice, [part]) | self._ids(choice, end))

    def heartbeat(self) -> bytes:
        return self._chunk(self._choice(0, []))

    def close(self, outcomes: Sequence[Outcome], usage: Usage) -> bytes:
        events = [self._chunk(self._ending(*each)) for each in enumerate(outcomes)]
        return b"".join([*events, closing(self._head, usage if self._with_usage else None)])

    def fail(self, error: GatewayError) -> bytes:
        return failing(error)

    def whole(self, outcomes: Sequence[Outcome], usage: Usage) -> dict[str, Any]:
        choices = [self._ending(*each) for each in enumerate(outcomes)]
        return {**self._head, "choices": choices, "usage": usage_counts(usage)}

    def _chunk(self, choice: dict[str, Any]) -> bytes:
        chunk = {**self._head, "choices": [choice]}
        if self._running_usage:
            turn = self._turns[choice["index"]]
            chunk["usage"] = usage_counts(
                Usage(turn.plan.prompt_tokens, turn.parser.tokens, 0, None)
            )
        return sse_event(chunk)

    def _ending(self, index: int, outcome: Outcome) -> dict[str, Any]:
        """A choice's last chunk. In a reply that does not stream, it has all the text."""
        choice, stop = self._choice(index, outcome.parts), outcome.transcript.stop_string
        if stop and self._with_stop_string:
            choice["text"] += stop
        turn = self._turns[index]
        asked_for = set(turn.tokens()[-1:]).intersection(turn.plan.sampling.stop_token_ids)
        reasons = {
            "finish_reason": outcome.verdict.code,
            "stop_reason": stop or min(asked_for, default=None),
        }
        return choice | reasons | self._ids(index, turn.parser.tokens)

    def _ids(self, index: int, end: int) -> dict[str, Any]:
        """The unsent token ids up to `end`. A choice's first chunk also has the prompt's ids."""
        if not self._with_ids:
            return {}
        turn, start = self._turns[index], self._sent.get(index, 0)
        first = {} if index in self._sent else {"prompt_token_ids": list(turn.plan.prompt)}
        self._sent[index] = max(start, end)
        return {"token_ids": turn.tokens(start, end), **first}

    def _choice(self, index: int, parts: Sequence[Part]) -> dict[str, Any]:
        text = "".join(part.text for part in parts if isinstance(part, Content | LogprobContent))
        scored = [part.logprobs for part in parts if isinstance(part, LogprobContent)]
        logprobs = (
            self._logprobs(index, [each for run in scored for each in run]) if scored else None
        )
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": None}

    def _logprobs(self, index: int, logprobs: Sequence[TokenLogprob]) -> dict[str, Any]:
        tokens, offsets = [each.piece.decode(errors="replace") for each in logprobs], []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token)
        known = [None if math.isnan(each.logprob) else each for each in logprobs]
        return {
            "tokens": tokens,
            "token_logprobs": [each and max(each.logprob, LEAST_LOGPROB) for each in known],
            "top_logprobs": [each and _likeliest(each) for each in known],
            "text_offset": offsets,
        }


def _likeliest(token: TokenLogprob) -> dict[str, float]:
    """The alternatives and the token itself, by text. Partial characters all decode to U+FFFD,
    so the highest logprob is kept for each text."""
    top: dict[str, float] = {}
    for piece, logprob in (*token.top, (token.piece, token.logprob)):
        text = piece.decode(errors="replace")
        top[text] = max(logprob, top.get(text, LEAST_LOGPROB))
    return top

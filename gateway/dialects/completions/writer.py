"""Completions chunks and responses, which have one shape."""

import math
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from gateway.dialects.chat.writer import DONE, usage_counts
from gateway.dialects.frames import LEAST_LOGPROB, frame
from gateway.errors import GatewayError
from gateway.turn.outcome import Outcome, Usage
from gateway.turn.parts import LogprobContent, Part, TokenLogprob
from gateway.turn.turn import Turn
from parsers.events import Content


class CompletionWriter:
    def __init__(self, model: str, with_usage: bool, with_stop_string: bool) -> None:
        self._head = {
            "id": f"cmpl-{secrets.token_hex(12)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._with_usage = with_usage
        self._with_stop_string = with_stop_string
        self._offsets = Counter[int]()  # by choice, the characters of the tokens scored so far

    def follow(self, turns: Sequence[Turn]) -> None:
        pass

    def open(self, usage: Usage) -> bytes:
        return b""

    def write(self, choice: int, part: Part) -> bytes:
        return self._chunk(self._choice(choice, [part]))

    def heartbeat(self) -> bytes:
        return self._chunk(self._choice(0, []))

    def close(self, outcomes: Sequence[Outcome], usage: Usage) -> bytes:
        frames = [self._chunk(self._ending(*each)) for each in enumerate(outcomes)]
        if self._with_usage:
            frames.append(frame({**self._head, "choices": [], "usage": usage_counts(usage)}))
        return b"".join([*frames, DONE])

    def fail(self, error: GatewayError) -> bytes:
        return frame({"error": error.to_wire()}) + DONE

    def whole(self, outcomes: Sequence[Outcome], usage: Usage) -> dict[str, Any]:
        choices = [self._ending(*each) for each in enumerate(outcomes)]
        return {**self._head, "choices": choices, "usage": usage_counts(usage)}

    def _chunk(self, choice: dict[str, Any]) -> bytes:
        return frame({**self._head, "choices": [choice]})

    def _ending(self, index: int, outcome: Outcome) -> dict[str, Any]:
        """With all of the text, if there was no stream to carry it."""
        choice, stop = self._choice(index, outcome.parts), outcome.transcript.stop_string
        if stop and self._with_stop_string:
            choice["text"] += stop
        return choice | {"finish_reason": outcome.verdict.code, "stop_reason": stop}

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
    """The token itself is among them. Of parts of characters, which look alike, the best counts."""
    top: dict[str, float] = {}
    for piece, logprob in (*token.top, (token.piece, token.logprob)):
        text = piece.decode(errors="replace")
        top[text] = max(logprob, top.get(text, LEAST_LOGPROB))
    return top

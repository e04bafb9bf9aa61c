"""What a dialect is told at the end of a successful request."""

from collections.abc import Sequence
from dataclasses import dataclass

from gateway.turn.parts import Part, TokenLogprob
from parsers.turn.transcript import Transcript
from parsers.turn.verdict import Verdict


@dataclass(frozen=True, slots=True)
class Outcome:
    """One choice. Its transcript is the fold of what was streamed; its calls are the verdict's."""

    transcript: Transcript
    verdict: Verdict
    logprobs: Sequence[TokenLogprob] | None = None
    parts: Sequence[Part] = ()  # if there was no stream, what it would have carried


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int  # with the reasoning, the stop token and any tokens injected
    reasoning_tokens: int
    cached_tokens: int | None  # where the engine reports them

"""What an API's writer is given: the parts of a reply as they come, and then its outcome."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from parsers.events import CallArguments, Content, Reasoning
from parsers.turn.transcript import Transcript
from parsers.turn.verdict import Verdict


@dataclass(slots=True)
class CallOpened:
    """A new call. A held one comes with all its arguments, and an eager one with none."""

    index: int
    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A token's log probability, and those of the likeliest tokens in its place."""

    piece: bytes
    logprob: float
    # Two sequences, because pairs would make a million objects for a long reply, and freeing those
    # would stall every stream.
    top_pieces: Sequence[bytes]
    top_logprobs: Sequence[float]

    @property
    def top(self) -> Iterator[tuple[bytes, float]]:
        return zip(self.top_pieces, self.top_logprobs, strict=True)


@dataclass(slots=True)
class LogprobContent:
    """What `Content` becomes when the request asks for logprobs."""

    text: str
    logprobs: list[TokenLogprob]
    end: int = 0  # as in the `Content`


Delta: TypeAlias = Reasoning | Content | CallArguments
Part: TypeAlias = Delta | CallOpened | LogprobContent


def merged(parts: list[Part]) -> list[Part]:
    """The same parts, with each run of deltas of one kind as a single delta."""
    result: list[Part] = []
    for _, group in itertools.groupby(parts, type):
        run = list(group)
        deltas = [part for part in run if isinstance(part, Delta)]
        if len(deltas) > 1:
            text = "".join(delta.text for delta in deltas)
            run = [replace(deltas[0], text=text, end=deltas[-1].end)]
        result += run
    return result


@dataclass(frozen=True, slots=True)
class Outcome:
    """One choice of a successful request. The client gets the verdict's calls."""

    transcript: Transcript
    verdict: Verdict
    logprobs: Sequence[TokenLogprob] | None = None
    parts: Sequence[Part] = ()  # for a reply that is not streamed, all its parts


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int  # with the reasoning, the stop token and any tokens injected
    reasoning_tokens: int
    cached_tokens: int | None  # where the engine reports them

"""Logprobs, matched to the content that their tokens became. Reasoning and markers have none."""

import math
from array import array
from collections.abc import Sequence

from engine_adapter.errors import EngineFailed
from engine_adapter.protocol import Burst, Logprob
from gateway.turn.parts import LogprobContent, Part, TokenLogprob
from gateway.turn.plan import Plan
from parsers import Vocabulary
from parsers.events import Content


class Logprobs:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.sent: list[TokenLogprob] = []
        self._vocabulary = vocabulary
        self._waiting: dict[int, Logprob] = {}  # by position in the turn

    def add(self, position: int, logprobs: Sequence[Logprob]) -> None:
        self._waiting.update(enumerate(logprobs, position))

    def rewind(self, keep: int, unsays_answer: bool) -> None:
        if unsays_answer:
            self.sent.clear()
        self._waiting = {at: logprob for at, logprob in self._waiting.items() if at < keep}

    def attach(self, parts: list[Part]) -> list[Part]:
        return [self._with_logprobs(part) if isinstance(part, Content) else part for part in parts]

    def _with_logprobs(self, content: Content) -> LogprobContent:
        # A token that two deltas share goes with the first.
        found = (self._waiting.pop(at, None) for at in range(content.start, content.end))
        logprobs = [_spelt(each, self._vocabulary) for each in found if each is not None]
        self.sent += logprobs
        return LogprobContent(content.text, logprobs, content.end)


def echo(plan: Plan, text: str, first: Burst) -> Part:
    """The prompt as the start of a completion. Nothing predicts its first token, which gets NaN."""
    if not plan.sampling.prompt_logprobs:
        return Content(text, 0, 0)
    if first.prompt_logprobs is None and len(plan.prompt) > 1:
        raise EngineFailed("it sent no logprobs for the prompt")
    logprobs = [Logprob(plan.prompt[0], math.nan), *(first.prompt_logprobs or ())]
    return LogprobContent(text, [_spelt(each, plan.vocabulary) for each in logprobs])


def _spelt(logprob: Logprob, vocabulary: Vocabulary) -> TokenLogprob:
    pieces = tuple([vocabulary.piece(token) for token, _ in logprob.top])
    values = array("d", [value for _, value in logprob.top])
    return TokenLogprob(vocabulary.piece(logprob.token), logprob.logprob, pieces, values)

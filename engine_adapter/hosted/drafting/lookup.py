"""Guesses that cost no forward pass: from earlier text, and from what the grammar forces."""

from array import array
from collections.abc import Callable, Iterator
from heapq import merge
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from engine_adapter.hosted.grammar.constraint import Constraint

_LONGEST_MATCH = 16
_LONG_ENOUGH = 8  # a match this long ends the search
_MOST_CANDIDATES = 4096
_FORCED_CHARACTERS = 256


class Guess(NamedTuple):
    token: int
    kind: str  # guesses of one kind are right about equally often


# How often each kind of guess is assumed to be right, until the engine has measured it.
PRIORS = {
    "match 1": 0.2,
    "match 2": 0.35,
    "match 3": 0.5,
    "match 4": 0.65,
    "match 8": 0.85,
    "match 16": 0.95,
    "marker": 0.95,
    "forced": 0.9,
    "forced, last": 0.6,
}
_MATCH_KINDS = [
    f"match {max(n for n in (0, 1, 2, 3, 4, 8, 16) if n <= length)}"
    for length in range(_LONGEST_MATCH + 1)
]


class Ngrams:
    """Finds earlier matches in a growing list of tokens, by scanning it.

    A scan of 100,000 tokens takes about 20 µs, while an index would take 200 ms to build each turn.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._text = array("i")
        self._copying = 0  # the index of the last guess from a long match

    def guesses(self, context: list[int]) -> Iterator[Guess]:
        """What followed the longest earlier match for the end of `context`, then shorter ones."""
        tokens = self._tokens
        # If the model is copying a passage, look near the last guess first, and skip the scan.
        for at in range(self._copying + 1, max(self._copying - _LONGEST_MATCH, 0), -1):
            if at < len(tokens) and (length := self._match(at, context)) >= _LONG_ENOUGH:
                self._copying = at
                yield Guess(tokens[at], _MATCH_KINDS[length])
                break
        else:
            self._copying = 0
        for at in self._latest_matches(context):
            if (length := self._match(at, context)) >= _LONG_ENOUGH and not self._copying:
                self._copying = at
            yield Guess(tokens[at], _MATCH_KINDS[length])

    def _latest_matches(self, context: list[int]) -> list[int]:
        """Where the last match of each length ends, longest first."""
        self._text.extend(self._tokens[len(self._text) :])
        text = np.frombuffer(self._text, np.int32)
        last = (text[:-1] == context[-1]).nonzero()[0]
        latest: dict[int, None] = {}
        for back in range(1, _LONG_ENOUGH + 1):
            if not len(last):
                break
            latest[int(last[-1]) + 1] = None
            if len(last) == 1 or back == len(context):
                break
            last = last[
                (text.take(last - back, mode="wrap") == context[-1 - back]) & (last >= back)
            ]
            last = last[-_MOST_CANDIDATES:]
        return [*reversed(latest)]

    def _match(self, at: int, context: list[int]) -> int:
        length, most = 0, min(at, len(context), _LONGEST_MATCH)
        while length < most and self._tokens[at - 1 - length] == context[-1 - length]:
            length += 1
        return length


class Guesser:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._letter = tokenizer and tokenizer.token_to_id("a")  # a token that any free text allows

    def chain(
        self,
        tokens: list[int],
        ngrams: Ngrams,
        constraint: Constraint | None,
        odds: Callable[[str], float],
    ) -> Iterator[Guess]:
        """The likeliest guess, then the likeliest after it, and so on.

        This advances `constraint`, so call it inside `constraint.tentative()`.
        """
        context = tokens[-_LONGEST_MATCH:]
        while True:
            if constraint is None:
                guess = next(ngrams.guesses(context), None)
            else:
                both = self._forced(constraint), ngrams.guesses(context)
                guesses = merge(*both, key=lambda guess: -odds(guess.kind))
                guess = next((guess for guess in guesses if constraint.attempt(guess.token)), None)
            if guess is None:
                return
            yield guess
            context.append(guess.token)

    def _forced(self, constraint: Constraint) -> Iterator[Guess]:
        """A guess from what the grammar forces, found without building a mask, which is slow."""
        if self._tokenizer and (text := constraint.forced_text()[:_FORCED_CHARACTERS]):
            # The text is certain, but its tokens are not: the last may merge with what follows.
            tokens = self._tokenizer.encode(text, add_special_tokens=False).ids
            if tokens:
                yield Guess(tokens[0], "forced" if len(tokens) > 1 else "forced, last")
        elif self._letter and (marker := constraint.forced_marker(self._letter)) is not None:
            yield Guess(marker, "marker")

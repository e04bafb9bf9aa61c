"""Guesses that cost no forward pass: from earlier text, and from what the grammar forces."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tokenizers import Tokenizer

from engine_adapter.hosted.grammar.constraint import Constraint, only_token

_ORDERS = (8, 4, 2, 1)
_LONGEST_MATCH = 16
_INDEX_PER_STEP = 4096  # so that a long prompt is indexed without a stall
_FORCED_CHARACTERS = 256


class Guess(NamedTuple):
    token: int
    kind: str  # guesses of one kind are right about equally often


# How often each kind of guess is right, until the engine has seen better.
PRIORS = {
    "match 1": 0.2,
    "match 2": 0.35,
    "match 3": 0.5,
    "match 4": 0.65,
    "match 8": 0.85,
    "match 16": 0.95,
    "only token": 1.0,
    "forced": 0.9,
    "forced, last": 0.6,
}
_MATCH_KINDS = [
    f"match {max(n for n in (0, 1, 2, 3, 4, 8, 16) if n <= length)}"
    for length in range(_LONGEST_MATCH + 1)
]


class Ngrams:
    """Where each n-gram of a growing list of tokens was last followed by something."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._indexed = 1
        self._after: dict[int, int] = {}

    def catch_up(self) -> None:
        tokens, start = self._tokens, self._indexed
        self._indexed = min(len(tokens), start + _INDEX_PER_STEP)
        for order in _ORDERS:
            for at in range(max(start, order), self._indexed):
                self._after[hash(tuple(tokens[at - order : at]))] = at

    def guesses(self, context: list[int]) -> Iterator[Guess]:
        """What followed the longest earlier match for the end of `context`, then shorter ones."""
        tokens = self._tokens
        for order in _ORDERS:
            if at := self._after.get(hash(tuple(context[-order:]))):
                length, most = 0, min(at, len(context), _LONGEST_MATCH)
                while length < most and tokens[at - 1 - length] == context[-1 - length]:
                    length += 1
                if length:
                    yield Guess(tokens[at], _MATCH_KINDS[length])


class Guesser:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer

    def chain(
        self,
        tokens: list[int],
        ngrams: Ngrams,
        constraint: Constraint | None,
        odds: Callable[[str], float],
    ) -> Iterator[Guess]:
        """The likeliest guess, then the likeliest after it, and so on.

        It moves a constraint on, so call it within `tentative`.
        """
        context = tokens[-_LONGEST_MATCH:]
        while True:
            if constraint is None:
                guess = next(ngrams.guesses(context), None)
            else:
                guesses = [*self._forced(constraint), *ngrams.guesses(context)]
                guesses.sort(key=lambda guess: -odds(guess.kind))
                guess = next((guess for guess in guesses if constraint.attempt(guess.token)), None)
            if guess is None:
                return
            yield guess
            context.append(guess.token)

    def _forced(self, constraint: Constraint) -> Iterator[Guess]:
        if (token := only_token(constraint.mask())) is not None:
            yield Guess(token, "only token")
        elif self._tokenizer and (text := constraint.forced_text()[:_FORCED_CHARACTERS]):
            # The text is certain, but not how the model will split it. Its last token above all
            # may run on into what follows.
            tokens = self._tokenizer.encode(text, add_special_tokens=False).ids
            if tokens:
                yield Guess(tokens[0], "forced" if len(tokens) > 1 else "forced, last")

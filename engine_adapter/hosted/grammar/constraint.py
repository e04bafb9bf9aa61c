"""A grammar, as it applies to one sequence.

Two rules keep speculation from breaking it:

- Between steps the matcher holds committed tokens and nothing else. Drafts go in only inside
  `tentative`, which takes them out again however it ends.
- The matcher never terminates. To xgrammar the stop token is an id beyond the vocabulary, and
  this class decides where the real ones are allowed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import xgrammar
from numpy.typing import NDArray

Mask = NDArray[np.uint8]  # a bit for each token, least significant first; set means allowed

_DEAD_END = "the structural tag has reached a point where it allows no token and no stop"


class GrammarError(Exception):
    """The request's grammar cannot be used. The message is for the client."""


@dataclass(frozen=True, slots=True)
class CompiledTag:
    compiled: xgrammar.CompiledGrammar
    named: frozenset[int]  # the tokens that the grammar names by id
    vocabulary_size: int


class Constraint:
    def __init__(self, grammar: CompiledTag, stops: frozenset[int]) -> None:
        self.stops = stops
        self._named = grammar.named
        self._size = grammar.vocabulary_size
        self._matcher = xgrammar.GrammarMatcher(grammar.compiled)
        self._tried = 0
        if not self.mask().any():
            raise GrammarError(_DEAD_END)

    def resume(self, written: list[int]) -> None:
        """Move past the tokens that an earlier request wrote under this grammar."""
        if not all(map(self._matcher.accept_token, written)):
            raise GrammarError("the structural tag does not allow the tokens already written")

    @contextmanager
    def tentative(self) -> Iterator[None]:
        """A block in which `attempt` advances the grammar. All of that is undone at its end."""
        try:
            yield
        finally:
            if self._tried:
                self._matcher.rollback(self._tried)
            self._tried = 0

    def attempt(self, token: int) -> bool:
        """Move past a draft, if the grammar allows it and goes on after it."""
        accepted = token not in self.stops and self._matcher.accept_token(token)
        self._tried += accepted
        return accepted

    def allowed(self, drafts: list[int]) -> list[int]:
        """The drafts before the first refused one. This is far cheaper than their masks."""
        if not drafts:
            return drafts
        with self.tentative():
            return list(takewhile(self.attempt, drafts))

    def masks(self, drafts: list[int]) -> list[Mask]:
        """The masks before and after each draft, up to the first draft that the grammar refuses."""
        masks = [self.mask()]
        if not masks[0].any():
            raise GrammarError(_DEAD_END)
        with self.tentative():
            for token in drafts:
                if not (allows(masks[-1], token) and self.attempt(token)):
                    break
                if not (mask := self.mask()).any():
                    break
                masks.append(mask)
        return masks

    def forced_marker(self, ordinary: int) -> int | None:
        """The marker that must come next, if any. `ordinary` is a token that free text allows."""
        if not self._named or self._accepts(ordinary) or self._matcher.is_completed():
            return None
        markers = [token for token in self._named if self._accepts(token)]
        return markers[0] if len(markers) == 1 else None

    def commit(self, token: int) -> None:
        """Move past a sampled token that is not a stop."""
        if not self._matcher.accept_token(token):
            raise GrammarError(f"the structural tag refused token {token}, which it had allowed")

    def forced_text(self) -> str:
        """The text that must come next, which may be none."""
        return self._matcher.find_jump_forward_string()

    def mask(self) -> Mask:
        mask = open_mask(self._size)
        self._matcher.fill_next_token_bitmask(mask.view(np.int32)[None])
        whole, extra = divmod(self._size, 8)
        mask[whole] &= (1 << extra) - 1
        mask[whole + 1 :] = 0
        complete = self._matcher.is_completed()
        for stop in self.stops:
            if complete or (stop in self._named and allows(mask, stop) and self._completes(stop)):
                mask[stop >> 3] |= 1 << (stop & 7)
            else:
                forbid(mask, stop)
        return mask

    def _accepts(self, token: int) -> bool:
        if accepted := self._matcher.accept_token(token):
            self._matcher.rollback(1)
        return accepted

    def _completes(self, stop: int) -> bool:
        """Whether the grammar itself ends with this stop token, as a Harmony call may."""
        if not self._matcher.accept_token(stop):
            return False
        complete = self._matcher.is_completed()
        self._matcher.rollback(1)
        return complete


def open_mask(vocabulary_size: int) -> Mask:
    """A mask that allows every token, padded to 32-bit words and for xgrammar's stop token."""
    return np.full(4 * (vocabulary_size // 32 + 1), 0xFF, np.uint8)


def allows(mask: Mask, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


def forbid(mask: Mask, token: int) -> None:
    mask[token >> 3] &= 0xFF ^ (1 << (token & 7))

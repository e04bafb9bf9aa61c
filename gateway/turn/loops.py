"""Finds the exact token at which the output has become one block, repeated.

Nothing is done for each token. For each size in a doubling series, the finder now and then looks
for the nearest earlier copy of that many latest tokens. In a loop whose block is no longer than
that size, the copy lies exactly one block back (Fine and Wilf's lemma). How far back the block
repeats tells when to look again. A look costs a few times its size, and comes about once in half
that many tokens, so the cost is amortised O(1).
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

REPEATS = 4
LONGEST_BLOCK = 8192


@dataclass(frozen=True, slots=True)
class Repetition:
    """Tokens that end in one block, repeated. The last copy may be cut short."""

    block: int
    length: int


class LoopFinder:
    """A loop is at least `least` tokens, and at least `REPEATS` blocks."""

    def __init__(self, least: int) -> None:
        self._least = least
        self.rewind()

    def rewind(self) -> None:
        """Forget what was seen, since the tokens are no longer the same."""
        self._looks = dict.fromkeys(_scales(self._least // REPEATS), self._least)
        self._block = 0  # the block's length, if the latest token was in a loop
        self.due = self._least
        """How many tokens there are when `is_loop` next has to be asked."""

    def is_loop(self, tokens: Sequence[int]) -> bool:
        count = len(tokens)
        if count < self.due:
            return False
        if not (self._block and count == self.due and tokens[-1] == tokens[-1 - self._block]):
            self._block = self._look(tokens)
        self.due = count + 1 if self._block else min(self._looks.values())
        return bool(self._block)

    def _look(self, tokens: Sequence[int]) -> int:
        count = len(tokens)
        for scale, due in self._looks.items():
            if due > count:
                continue
            wait = (scale + 1) // 2
            if block := _block(tokens, scale):
                needed = max(self._least, REPEATS * block)
                if not (missing := needed - _length(tokens, block, needed)):
                    return block
                wait = min(wait, missing)
            self._looks[scale] = count + wait
        return 0


def last_repetition(tokens: Sequence[int]) -> Repetition | None:
    """The longest run of `REPEATS` blocks or more in which these tokens end."""
    blocks = sorted({_block(tokens, scale) for scale in _scales(1)} - {0})
    found = (Repetition(block, _length(tokens, block, len(tokens))) for block in blocks)
    loops = (each for each in found if each.length >= REPEATS * each.block)
    return max(loops, key=lambda each: each.length, default=None)


def _scales(smallest: int) -> Iterator[int]:
    scale = max(smallest, 1)
    while scale < LONGEST_BLOCK:
        yield scale
        scale *= 2
    yield scale


def _block(tokens: Sequence[int], scale: int) -> int:
    """The distance to the previous copy of the latest `scale` tokens, or 0 if over `scale`."""
    # Search a reversed string, because `find` takes linear time on any text, and `rfind` may not.
    text = "".join([chr(token % sys.maxunicode) for token in reversed(tokens[-2 * scale :])])
    return max(text.find(text[:scale], 1), 0)


def _length(tokens: Sequence[int], block: int, most: int) -> int:
    """How many of the latest tokens, up to `most`, repeat a block of this size."""
    latest = tokens[-most:][::-1]
    pairs = enumerate(zip(latest, latest[block:], strict=False), block)
    return next((at for at, (later, earlier) in pairs if later != earlier), len(latest))

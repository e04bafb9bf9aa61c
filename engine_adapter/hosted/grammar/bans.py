"""`min_tokens` and `bad_words`: the tokens that a sequence may not write next.

A ban depends only on the tokens before it, and every drafted position gets its own. So drafts
change nothing, and there is no state to roll back.
"""

from collections import defaultdict
from collections.abc import Iterable

from tokenizers import Tokenizer

from engine_adapter.hosted.grammar.constraint import GrammarError, Mask, allows, forbid, open_mask


def word_tokens(tokenizer: Tokenizer, words: Iterable[str]) -> list[list[int]]:
    """The tokens of each word at the start of a text, and after a space."""
    texts = [gap + word.lstrip() for word in words for gap in ("", " ")]
    encodings = tokenizer.encode_batch(texts, add_special_tokens=False)
    return [encoding.ids for encoding in encodings if encoding.ids]


class Bans:
    def __init__(
        self,
        vocabulary_size: int,
        prompt_length: int,
        min_tokens: int,
        stops: frozenset[int],
        words: Iterable[list[int]],
    ) -> None:
        self._size, self._stops = vocabulary_size, stops
        self._prompt_length, self._least_length = prompt_length, prompt_length + min_tokens
        # The last token of each bad word, keyed by the tokens before it.
        self._last_tokens = defaultdict[tuple[int, ...], list[int]](list)
        for *start, last in words:
            self._last_tokens[tuple(start)].append(last)
        self._lengths = {len(start) for start in self._last_tokens}

    def masks(
        self, tokens: list[int], drafts: list[int], masks: list[Mask] | None
    ) -> list[Mask] | None:
        """A mask for each position, as in `Constraint.masks`, narrowing the grammar's `masks`."""
        if len(tokens) >= self._least_length and not self._last_tokens:
            return masks
        written = tokens[max(self._prompt_length, len(tokens) - max(self._lengths, default=0)) :]
        narrowed: list[Mask] = []
        for at in range(len(masks) if masks else len(drafts) + 1):
            mask = masks[at] if masks else open_mask(self._size)
            mask = _without(mask, self._completing([*written, *drafts[:at]]))
            if len(tokens) + at < self._least_length:
                going_on = _without(mask, self._stops)
                mask = going_on if going_on.any() else mask  # a complete grammar may stop early
            if not mask.any():
                break
            narrowed.append(mask)
            if at < len(drafts) and not allows(mask, drafts[at]):
                break
        if not narrowed:
            raise GrammarError("the structural tag allows nothing here but one of bad_words")
        return narrowed

    def _completing(self, written: list[int]) -> Iterable[int]:
        """The tokens that would finish a bad word."""
        for length in self._lengths:
            if length <= len(written):
                yield from self._last_tokens.get(tuple(written[len(written) - length :]), ())


def _without(mask: Mask, tokens: Iterable[int]) -> Mask:
    mask = mask.copy()
    for token in tokens:
        forbid(mask, token)
    return mask

"""From sealed text to ids, paying once for what a conversation says again on every turn.

The text between two markers is tokenised by itself, so what is remembered of it is exact.
"""

import secrets
import sys
from collections.abc import Sequence

from parsers.caches import DigestCache
from parsers.prompts import seal
from parsers.prompts.errors import PromptTooLong
from parsers.vocabulary import Vocabulary

TOKEN_CACHE = DigestCache[tuple[int, ...]]("tokens", 128 << 20, sys.getsizeof)

# A run with more characters than this for each token of room is measured before it is tokenised.
_LIKELY_TO_FIT = 5
_SLICE = 1 << 15
_TOKENS_ADDED_BY_A_CUT = 16


class Tokeniser:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._scope = secrets.token_hex(16)  # the cache serves every vocabulary
        self._ids = list(range(len(vocabulary)))  # one object for each, which all prompts share

    def tokenise(self, parts: Sequence[str | Sequence[int]], limit: int) -> list[int]:
        """Raises `PromptTooLong`, having tokenised little more than fits."""
        runs: list[str | Sequence[int]] = []
        for part in parts:
            if isinstance(part, str):
                runs += seal.runs(part)
            else:
                runs.append(part)
        texts = {run for run in runs if isinstance(run, str)}
        sources = [text.encode(errors="surrogatepass") for text in texts]
        keys = dict(zip(texts, TOKEN_CACHE.keys(self._scope, sources), strict=True))
        known = dict(zip(texts, TOKEN_CACHE.find(keys.values()), strict=True))
        tokens: list[int] = []
        for run in runs:
            if not isinstance(run, str):
                tokens += run
            elif (ids := known[run]) is not None:
                tokens += ids
            else:
                ids = known[run] = self._encode(run, limit - len(tokens), limit)
                TOKEN_CACHE.keep(keys[run], ids)
                tokens += ids
            if len(tokens) > limit:
                raise PromptTooLong(limit)
        return tokens

    def _encode(self, run: str, room: int, limit: int) -> tuple[int, ...]:
        marker, text = seal.marker_and_text(run)
        if len(text) > _SLICE and self._overflows(text, room):
            raise PromptTooLong(limit)
        return (*marker, *map(self._ids.__getitem__, self._vocabulary.encode_text(text)))

    def _overflows(self, text: str, room: int) -> bool:
        """Whether a long text surely does not fit, found by tokenising no more of it than fits."""
        if len(text) <= room * _LIKELY_TO_FIT:
            return False
        if len(text) > room * self._vocabulary.longest:
            return True
        for start in range(0, len(text), _SLICE):
            counted = len(self._vocabulary.encode_text(text[start : start + _SLICE]))
            room -= counted - _TOKENS_ADDED_BY_A_CUT
            if room < 0:
                return True
        return False

"""From sealed text to ids, paying once for what a conversation says again on every turn.

The text between two markers is tokenised by itself, so what is remembered of it is exact. It is
remembered in segments of several such runs, because a look-up costs more than a short run's bytes.
"""

import secrets
import sys
from functools import partial

from parsers.caches import Cache
from parsers.prompts import seal
from parsers.prompts.errors import PromptTooLong
from parsers.prompts.ids import Encoded, Ids
from parsers.vocabulary import Vocabulary

TOKEN_CACHE = Cache[Encoded](
    "tokens", 400 << 20, lambda part: sum(map(sys.getsizeof, (part, part.packed, part.spelt)))
)

SEGMENT = 1024  # characters, and then as many more as it takes to reach a seal

# A run with more characters than this for each token of room is measured before it is tokenised.
_LIKELY_TO_FIT = 5
_SLICE = 1 << 15
_TOKENS_ADDED_BY_A_CUT = 16


class Tokeniser:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._scope = secrets.token_bytes(16)  # the cache serves every vocabulary

    def tokenise(self, text: str, limit: int) -> Ids:
        """Raises `PromptTooLong`, having tokenised little more than fits."""
        by_text: dict[str, list[int]] = {}  # most runs are a template's own few words
        parts, room = [], limit
        for segment in seal.segments(text, SEGMENT):
            source = self._scope + segment.encode(errors="surrogatepass")
            part = TOKEN_CACHE.get(source, partial(self._encode, segment, by_text, room, limit))
            parts.append(part)
            if (room := room - part.length) < 0:
                raise PromptTooLong(limit)
        return Ids.of(parts)

    def _encode(
        self, segment: str, by_text: dict[str, list[int]], room: int, limit: int
    ) -> Encoded:
        tokens: list[int] = []
        for markers, text in seal.runs(segment):
            if text not in by_text:
                if len(text) > _SLICE and self._overflows(text, room):
                    raise PromptTooLong(limit)
                by_text[text] = self._vocabulary.encode_text(text)
            tokens += markers
            tokens += by_text[text]
        return Encoded.of(tokens)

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

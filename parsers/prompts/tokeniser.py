"""From sealed text to ids, with a cache for what a conversation repeats on every turn.

The text between two markers is tokenised by itself, so its cached ids are exact. The cache holds
segments of several such texts, because a look-up costs more than tokenising a short one.
"""

import secrets
import sys
from collections.abc import Callable
from functools import partial

from parsers.caches import DigestCache
from parsers.conversation import PromptError, PromptTooLong
from parsers.prompts import seal
from parsers.prompts.ids import Encoded, Ids
from parsers.vocabulary import Vocabulary

TOKEN_CACHE = DigestCache[Encoded](
    "tokens", 400 << 20, lambda part: sum(map(sys.getsizeof, (part, part.packed, part.listed)))
)

SEGMENT = 1024  # characters, and then as many more as it takes to reach a seal

# A text with more characters than this for each token of room is counted before it is tokenised.
_LIKELY_TO_FIT = 5
_SLICE = 1 << 15
_TOKENS_ADDED_BY_A_CUT = 16


class Tokeniser:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._scope = secrets.token_bytes(16)  # the cache serves every vocabulary

    def tokenise(self, text: str, limit: int) -> Ids:
        """Raises `PromptTooLong`, having tokenised little more than fits."""
        by_text: dict[str, list[int]] = {}  # most texts are a template's own few words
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
                by_text[text] = encode_within(self._vocabulary.encode_text, text, room, limit)
            tokens += markers
            tokens += by_text[text]
        return Encoded.of(tokens)


def encode_within(
    encode: Callable[[str], list[int]], text: str, room: int, limit: int, param: str = "messages"
) -> list[int]:
    """The ids of `text`, which has `room` tokens left of a prompt's `limit`.

    A text that may be far too long is first counted in slices, so that the work is bounded by the
    room. Raises `PromptTooLong`, or `PromptError` about `param` if the tokenizer gives up.
    """
    try:
        if len(text) > max(_SLICE, room * _LIKELY_TO_FIT):
            counted = 0
            for start in range(0, len(text), _SLICE):
                counted += len(encode(text[start : start + _SLICE])) - _TOKENS_ADDED_BY_A_CUT
                if counted > room:
                    raise PromptTooLong(limit)
        tokens = encode(text)
    except BaseException as error:
        # A panic in the tokenizer's Rust is no `Exception`, and its class cannot be imported.
        if type(error).__name__ != "PanicException":
            raise
        raise PromptError(
            f"{param}: the model's tokenizer gave up on a text of {len(text):,} characters. That "
            "happens on a run of millions of spaces or the like, so shorten any such run.",
            param,
        ) from None
    if len(tokens) > room:
        raise PromptTooLong(limit)
    return tokens

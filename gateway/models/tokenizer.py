"""A checkpoint's tokenizer as it stands, for text that has no template around it.

`Vocabulary` tokenises the texts between a prompt's markers. This adds what a whole text gets, such
as BOS, and so gives the ids that vLLM would.
"""

import threading
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

from tokenizers import Tokenizer

from gateway.errors import RequestError
from parsers.caches import begin_slow_work
from parsers.checkpoint import RANKS, TOKENIZER
from parsers.prompts.tokeniser import encode_within
from parsers.vocabulary import Vocabulary


class WholeTokenizer:
    """The tokenizer is loaded on first use, since most gateways never need it."""

    def __init__(self, path: Path, size: int) -> None:
        self._path = path
        self._size = size
        self._loading = threading.Lock()
        self._loaded: Tokenizer | None = None

    @cached_property
    def special_tokens(self) -> frozenset[int]:
        added = self._tokenizer.get_added_tokens_decoder()
        return frozenset(token for token, about in added.items() if about.special)

    def encode(self, text: str, add_special_tokens: bool, limit: int) -> list[int]:
        """Raises `PromptTooLong` past `limit` tokens, and `PromptError` if the tokenizer fails."""
        encode = partial(self._encode, add_special_tokens=add_special_tokens)
        return encode_within(encode, text, limit, limit, "prompt")

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode_batch([list(tokens)], skip_special_tokens=False)[0])

    def names(self, tokens: Sequence[int]) -> list[str | None]:
        return [self._tokenizer.id_to_token(token) for token in tokens]

    def check(self, tokens: Sequence[int], param: str) -> None:
        if (highest := max(tokens, default=0)) >= self._size:
            raise RequestError(f"{param}: the token {highest} is outside the vocabulary.", param)

    @property
    def _tokenizer(self) -> Tokenizer:
        if self._loaded is None:
            begin_slow_work()
        with self._loading:
            if self._loaded is None:
                self._loaded = Tokenizer.from_str(self._path.read_text(encoding="utf-8-sig"))
                self._loaded.no_truncation()
                self._loaded.no_padding()
            return self._loaded

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL.
        [encoding] = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)


class _RankTokenizer(WholeTokenizer):
    """For a table of ranks, which adds no BOS and has no special tokens, `Vocabulary` is enough."""

    special_tokens = frozenset[int]()

    def __init__(self, path: Path, vocabulary: Vocabulary) -> None:
        super().__init__(path, len(vocabulary))
        self._vocabulary = vocabulary

    def decode(self, tokens: Sequence[int]) -> str:
        return self._vocabulary.decode(tokens)

    def names(self, tokens: Sequence[int]) -> list[str | None]:
        return [self.decode([token]) for token in tokens]

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._vocabulary.encode(text)


def whole_tokenizer(folder: Path, vocabulary: Vocabulary) -> WholeTokenizer:
    if (folder / TOKENIZER).is_file():
        return WholeTokenizer(folder / TOKENIZER, len(vocabulary))
    return _RankTokenizer(folder / RANKS, vocabulary)

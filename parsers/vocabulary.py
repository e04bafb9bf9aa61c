"""The bytes of every token, and the way back from text to tokens."""

import base64
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Self

import orjson
from tokenizers import Tokenizer

_SURROGATE = re.compile("[\ud800-\udfff]")
# Makers do not mark all their control tokens as special, and fine-tunes mark some words so.
_BRACKETED = re.compile(r"<\S.*>｜?|\[/?[gs]?[A-Z_]+\]")
_CONTROL = re.compile(
    r"<[|｜].*>｜?|<.*[|｜]>|</?tool_response>|<unused\d+>|\[(?:[gs]?MASK|[BE]OS|EOT|PAD|UNK)\]"
)
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
# tiktoken's regex engine gives up on a very long run, so the makers also cut runs at this length.
_LONGEST_RUN = 25_000
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{_LONGEST_RUN},}}|(?<!\S)\S{{{_LONGEST_RUN},}}")

# Text on which tokenizers are likely to differ: cases, numbers, spaces, accents and scripts.
_AWKWARD = (
    "  I'LL say they've 1234567 items, at ١٢٣٤.5 or ½²!\r\n\r\n\tif (camelCase_HTTPx >= -1) {\n"
    "        é e\u0301 ﬁ \u212b \uff46\uff55 İ ß\xa0\u2003\u2028\ufeff\x00\x1f\x85 ▁ <0x41> "
    "你好\uff0c世界。こんにちは 한국어 Привет مرحبا नमस्ते สวัสดี 👩🏽\u200d💻 🇳🇴 \U000e0041 \n \n  "
    "a \u180e1 \u180e's"  # PCRE2, which fastokens uses for an unusual pattern, calls this a space
)
_CHECKED_PIECES = 4000


class RankTable:
    """A vocabulary that comes as tiktoken's table of ranks, with no `tokenizer.json`."""

    def __init__(self, ranks: dict[bytes, int], words: str, path: str | PathLike[str]) -> None:
        """`words` is the pattern that cuts a text before its bytes merge. Raises `ValueError`."""
        import tiktoken

        self.pieces = {rank: piece for piece, rank in ranks.items()}
        has_every_byte = all(bytes([byte]) in ranks for byte in range(256))
        if not has_every_byte or max(self.pieces) - min(self.pieces) != len(ranks) - 1:
            raise ValueError(f"the vocabulary {path} lacks some of its lines")
        self._encoding = tiktoken.Encoding(
            Path(path).name, pat_str=words, mergeable_ranks=ranks, special_tokens={}
        )

    @classmethod
    def from_file(cls, path: str | PathLike[str], words: str) -> Self:
        try:
            lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
            rows = (line.split() for line in lines if line.strip())
            ranks = {base64.b64decode(piece, validate=True): int(rank) for piece, rank in rows}
        except OSError as error:
            raise ValueError(f"cannot read the vocabulary {path}: {error.strerror}") from error
        except ValueError as error:
            raise ValueError(f"the vocabulary {path} is not a table of ranks: {error}") from error
        return cls(ranks, words, path)

    def encode(self, text: str) -> list[int]:
        runs = _LONG_RUN.finditer(text) if len(text) > _LONGEST_RUN else ()
        cuts = [at for run in runs for at in range(*run.span(), _LONGEST_RUN)[1:]]
        parts = (text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True))
        return [token for part in parts for token in self._encoding.encode_ordinary(part)]


class _Fastokens:
    def __init__(self, original: Tokenizer) -> None:
        import fastokens

        self._tokenizer = fastokens.Tokenizer.from_json_str(original.to_str())

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode_ordinary(text).ids
        return ids


class Vocabulary:
    """A model's tokens. Build one with `from_file` and share it between turns and threads.

    `markers` maps the text of every added token to its id. `controls` has the ids of those that
    lay out a prompt, as against words that were added. `longest` is the number of bytes in the
    longest token.
    """

    def __init__(
        self,
        pieces: Mapping[int, bytes],
        markers: Mapping[str, int],
        tokenizer: Tokenizer | RankTable | None,
        special: Collection[int] = (),
    ) -> None:
        self.markers: Mapping[str, int] = dict(markers)
        self.controls = frozenset(
            token
            for text, token in markers.items()
            if (_BRACKETED if token in special else _CONTROL).fullmatch(text)
        )
        self._pieces = {**pieces, **{token: text.encode() for text, token in markers.items()}}
        self.longest = max(map(len, self._pieces.values()), default=0)
        self._size = max(self._pieces, default=-1) + 1
        # The tokenizer has no added tokens, so `encode_text` never gives one. `encode` adds them.
        self._tokenizer: Tokenizer | RankTable | _Fastokens | None = tokenizer
        texts = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
        self._marker = re.compile(f"({texts or '(?!)'})")

    @classmethod
    def from_file(cls, path: str | PathLike[str]) -> Self:
        """Read a Hugging Face `tokenizer.json`. Raises `ValueError` if that cannot be done."""
        try:
            spec = orjson.loads(Path(path).read_bytes().removeprefix(b"\xef\xbb\xbf"))
        except OSError as error:
            raise ValueError(f"cannot read the vocabulary {path}: {error.strerror}") from error
        except orjson.JSONDecodeError as error:
            raise ValueError(f"the vocabulary {path} is not JSON: {error}") from error
        try:
            added = spec.get("added_tokens") or ()
            markers = {token["content"]: token["id"] for token in added}
            special = {token["id"] for token in added if token.get("special")}
            bare = spec | {"added_tokens": [], "truncation": None, "padding": None}
            for stage in ("normalizer", "pre_tokenizer"):
                bare[stage] = _without_prefix(spec.get(stage))
            tokenizer = Tokenizer.from_str(orjson.dumps(bare).decode())
        except Exception as error:  # tokenizers raises nothing more specific
            raise ValueError(f"the vocabulary {path} is not a tokenizer.json: {error}") from error
        to_bytes = _piece_decoder(spec.get("decoder"))
        pieces = {token: to_bytes(name) for name, token in tokenizer.get_vocab().items()}
        return cls(pieces, markers, tokenizer, special)

    @classmethod
    def from_tekken(cls, path: str | PathLike[str]) -> Self:
        """Read Mistral's `tekken.json`, in which control tokens come before a table of ranks."""
        try:
            spec = orjson.loads(Path(path).read_bytes())
            config = spec["config"]
            first, size = config["default_num_special_tokens"], config["default_vocab_size"]
            rows = spec["vocab"][: size - first]
            ranks = {base64.b64decode(row["token_bytes"]): first + row["rank"] for row in rows}
            named = {token["rank"]: token["token_str"] for token in spec["special_tokens"]}
            markers = {named.get(token, f"<SPECIAL_{token}>"): token for token in range(first)}
            words = config["pattern"]
        except OSError as error:
            raise ValueError(f"cannot read the vocabulary {path}: {error.strerror}") from error
        except (ValueError, LookupError, TypeError) as error:
            problem = "is not Tekken's of version 7 or later, which names its special_tokens"
            raise ValueError(f"the vocabulary {path} {problem} ({error!r})") from error
        table = RankTable(ranks, words, path)
        return cls(table.pieces, markers, table, range(first))

    @classmethod
    def from_pieces(
        cls, pieces: Mapping[int, bytes], markers: Mapping[str, int], special: Collection[int] = ()
    ) -> Self:
        """A sparse vocabulary, such as a tape holds. It decodes and parses, but cannot encode."""
        return cls(pieces, markers, None, special)

    def __len__(self) -> int:
        """One more than the highest id."""
        return self._size

    @property
    def can_encode(self) -> bool:
        """False for a vocabulary that was built from pieces."""
        return self._tokenizer is not None

    def use_fastokens(self) -> None:
        """Encode with fastokens from now on. It takes seconds to load, and is many times faster.

        Raises `ValueError`, and changes nothing, unless it gives the same ids for a trial text.
        """
        if not isinstance(self._tokenizer, Tokenizer):
            return
        some = self.decode(range(0, self._size, max(self._size // _CHECKED_PIECES, 1)))
        trials = [_AWKWARD, *_AWKWARD.split(" "), some, some[::-1]]
        fast = _Fastokens(self._tokenizer)
        if [*map(fast.encode, trials)] != self._encode_all(trials):
            raise ValueError("its ids differ from the tokenizer's")
        self._tokenizer = fast

    def piece(self, token: int) -> bytes:
        """The token's bytes, which may be part of a character. An unknown id has none."""
        return self._pieces.get(token, b"")

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of some tokens, markers included, with U+FFFD for bytes that are not UTF-8."""
        return b"".join(map(self.piece, tokens)).decode(errors="replace")

    def encode(self, text: str) -> list[int]:
        """Tokenise trusted text: a marker's text in it becomes that marker's token."""
        parts = self._marker.split(text)
        first, *others = self._encode_all(parts[::2])
        for marker, tokens in zip(parts[1::2], others, strict=True):
            first.append(self.markers[marker])
            first += tokens
        return first

    def encode_text(self, text: str) -> list[int]:
        """Tokenise any text with ordinary tokens only, even a marker's text. No space is added."""
        return self._encode_all([text])[0]

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        if self._tokenizer is None:
            raise ValueError("this vocabulary was built from pieces, so it cannot encode text")
        # JSON can carry half a surrogate pair, which has no UTF-8.
        texts = [text if text.isascii() else _SURROGATE.sub("\ufffd", text) for text in texts]
        if not isinstance(self._tokenizer, Tokenizer):
            return [*map(self._tokenizer.encode, texts)]
        # Unlike `encode`, the batch call releases the GIL.
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]


def _without_prefix(stage: Any) -> Any:
    """A normalizer or pre-tokenizer that puts no space before a text, as SentencePiece's do.

    A prompt is tokenised piece by piece between its markers, and no piece is the start of a text.
    """
    match stage:
        case {"type": "Prepend"}:
            return {"type": "Sequence", "normalizers": []}
        case {"normalizers": parts}:
            return stage | {"normalizers": [*map(_without_prefix, parts)]}
        case {"pretokenizers": [{"type": "WhitespaceSplit"}, *_]}:
            return stage  # this stage drops the spaces between words, and the prefix restores them
        case {"pretokenizers": parts}:
            return stage | {"pretokenizers": [*map(_without_prefix, parts)]}
        case {"type": "Metaspace" | "ByteLevel"}:
            return stage | {"add_prefix_space": False, "prepend_scheme": "never"}
    return stage


def _piece_decoder(decoder: Any) -> Callable[[str], bytes]:
    """The function from a token's name in `tokenizer.json` to its bytes."""
    if b'"ByteLevel"' not in orjson.dumps(decoder):
        return _sentencepiece_bytes
    # Byte-level BPE shows printable bytes as themselves, and the rest in order from U+0100.
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    table = {0x100 + rank: byte for rank, byte in enumerate(hidden)}
    return lambda name: name.translate(table).encode("latin-1", errors="replace")


def _sentencepiece_bytes(name: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(name)
    return bytes.fromhex(byte[1]) if byte else name.replace("\u2581", " ").encode()

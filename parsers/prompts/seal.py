"""Keeps a format's markers apart from a client's text with the same characters.

A prompt is first written as one string. In our own text and in a template's source, each marker
is replaced by its *seal*: a secret of this process, then the token id. Only seals become marker
tokens. No client knows the secret, so nothing it sends can be one, however a template cuts, joins
or wraps it. The text between two seals is tokenised in one piece, exactly as the maker's tokenizer
does between two markers.
"""

import functools
import re
import secrets
from collections.abc import Iterator

from parsers.vocabulary import Vocabulary

_SECRET = secrets.token_hex(16)
_SEALED = re.compile(_SECRET + r"([\d,]+);")

BOOKMARK = secrets.token_hex(16)
"""A string that is in no client's text, for finding a place in a prompt again."""


def sealed(*tokens: int) -> str:
    """Text that becomes these ids."""
    return f"{_SECRET}{','.join(map(str, tokens))};"


def split(text: str) -> list[str]:
    """Texts at the even indices, and between them the marker ids, as digits."""
    return _SEALED.split(text)


def runs(text: str) -> Iterator[tuple[list[int], str]]:
    """Each seal's ids, with the text up to the next seal. The first text has no ids before it."""
    first, *others = text.split(_SECRET)
    yield [], first
    for run in others:
        digits, _, after = run.partition(";")
        yield _ids(digits), after


def segments(text: str, length: int) -> list[str]:
    """The text, cut before the first seal after every `length` characters.

    A change early in the text moves the next few cuts. Later cuts soon fall on the same seals as
    before, so most segments are still found in the cache.
    """
    cut, start = [], 0
    while (end := text.find(_SECRET, start + length)) >= 0:
        cut.append(text[start:end])
        start = end
    return [*cut, text[start:]]


def is_torn(text: str) -> bool:
    """Whether the text holds only a part of some seal."""
    rest = _SEALED.sub("", text)
    return _SECRET[:8] in rest or _SECRET[-8:] in rest


def _ids(digits: str) -> list[int]:
    return [*map(int, digits.split(","))]


class Seal:
    """Seals the markers in trusted text. A marker that has no token of its own stays text."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        longest_first = sorted(vocabulary.markers, key=len, reverse=True)
        self._marker = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._apply = functools.cache(self._seal)

    def __call__(self, trusted: str) -> str:
        return self._apply(trusted)

    def undo(self, text: str) -> str:
        """Turn seals back into their markers, for text that leaves the process."""
        text = text.replace(BOOKMARK, "")
        return _SEALED.sub(lambda found: self._vocabulary.decode(_ids(found[1])), text)

    def index(self, value: object, index: int) -> int:
        """Where an index into a text falls, once that text is sealed. Other values are the same."""
        if not isinstance(value, str) or _SECRET not in value:
            return index
        index = index if index >= 0 else max(0, index + len(self.undo(value)))
        for found in _SEALED.finditer(value):
            if found.start() >= index:
                break
            index += len(found[0]) - len(self.undo(found[0]))
            if index < found.end():
                raise ValueError(f"it cuts {self.undo(found[0])} apart")
        return index

    def _seal(self, trusted: str) -> str:
        markers = self._vocabulary.markers
        return self._marker.sub(lambda found: sealed(markers[found[0]]), trusted)

"""Keeps a format's markers apart from text that only spells them.

A prompt is first written as one string. In our own text and in a template's source, each marker
is replaced by its *seal*: a secret of this process, then the token id. Only seals become marker
tokens. No client knows the secret, so nothing it sends can be one, however a template cuts, joins
or wraps it. The text between two seals is tokenised in one piece, exactly as the maker's tokenizer
does between two markers.
"""

import functools
import re
import secrets

from parsers.vocabulary import Vocabulary

_SECRET = secrets.token_hex(16)
_SEALED = re.compile(_SECRET + r"(\d+);")

BOOKMARK = secrets.token_hex(16)
"""A string that is in no client's text, for finding a place in a prompt again."""


def sealed(token: int) -> str:
    """Text that becomes this one id."""
    return f"{_SECRET}{token};"


def split(text: str) -> list[str]:
    """Runs of text at the even places, and between them the marker ids, as digits."""
    return _SEALED.split(text)


def runs(text: str) -> list[str]:
    """The text, cut before each seal. `marker_and_text` reads a run."""
    if _SECRET not in text:
        return [f";{text}"]
    first, *others = text.split(_SECRET)
    return [f";{first}", *others] if first else others


def marker_and_text(run: str) -> tuple[list[int], str]:
    """The id that a run begins with, if it has one, and the text after it."""
    digits, _, text = run.partition(";")
    return [int(digits)] if digits else [], text


class Seal:
    """Call it on trusted text alone. A marker that has no token of its own stays text."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        longest_first = sorted(vocabulary.markers, key=len, reverse=True)
        self._marker = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._apply = functools.cache(self._seal)

    def __call__(self, trusted: str) -> str:
        return self._apply(trusted)

    def undo(self, text: str) -> str:
        """Spell the markers out again, for text that leaves the process."""
        text = text.replace(BOOKMARK, "")
        return _SEALED.sub(lambda found: self._vocabulary.decode([int(found[1])]), text)

    def _seal(self, trusted: str) -> str:
        markers = self._vocabulary.markers
        return self._marker.sub(lambda found: sealed(markers[found[0]]), trusted)

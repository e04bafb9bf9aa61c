"""Formats numbers, sentences and untrusted text for a person to read."""

import itertools
import unicodedata
from collections import Counter
from dataclasses import dataclass

LONGEST_QUOTE = 80


_HIDDEN = ("Cc", "Cf", "Cs", "Zl", "Zp")
_JOINERS = "\u200c\u200d"  # emoji and several scripts need these
_SYMBOLS = {"\n": "↵", "\t": "⇥"}


@dataclass(frozen=True, slots=True)
class Sentence:
    parts: tuple[str, ...]  # the odd-numbered ones are quotations from a tape

    def __str__(self) -> str:
        return "`".join(self.parts)


def sentence(template: str, **values: object) -> Sentence:
    """Fill in a template, whose backticks mark quotations. Backticks in values are plain text."""
    shown = {name: clipped(str(value), LONGEST_QUOTE) for name, value in values.items()}
    return Sentence(tuple(part.format_map(shown) for part in template.split("`")))


def clipped(text: str, most: int) -> str:
    """`visible(text)`, with its middle cut out if it is longer than `most` characters."""
    return visible(text if len(text) <= most else f"{text[: most - 21]}…{text[-20:]}")


def where_they_differ(first: str, second: str) -> tuple[str, str]:
    """Two texts, without as much of their common start as would make them clip alike."""
    if first == second or clipped(first, LONGEST_QUOTE) != clipped(second, LONGEST_QUOTE):
        return first, second
    same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    start = max(len([*same]) - 20, 0)
    return f"…{first[start:]}", f"…{second[start:]}"


def describe_sizes(sizes: Counter[int]) -> str:
    tokens = sum(size * count for size, count in sizes.items())
    if not tokens:
        return "no tokens"
    return (
        f"{counted(tokens, 'token')} in {counted(sizes.total(), 'burst')}, "
        f"{tokens / sizes.total():.1f} on average and at most {max(sizes):,}"
    )


def describe_time(ms: float) -> str:
    return f"{ms:.3g} ms" if ms < 999.5 else f"{ms / 1000:.4g} s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def visible(text: str) -> str:
    """`text` on one line, with control characters shown as escapes.

    Control characters can drive a terminal, and bidirectional ones can reorder text on any screen.
    """
    return text if text.isprintable() else "".join(map(_shown, text))


def _shown(character: str) -> str:
    if character in _JOINERS or unicodedata.category(character) not in _HIDDEN:
        return character
    return _SYMBOLS.get(character) or character.encode("unicode_escape").decode()

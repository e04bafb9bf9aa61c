"""Remembers what a renderer has made of each message, so that a next turn converts only its end.

A stretch of messages is its own key. A history that was read before has the very same strings
again, whose hashes Python keeps, so looking one up does not read its text.
"""

import gc
import secrets
import sys
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, Generic, TypeVar

from parsers.caches import SourceCache
from parsers.conversation import Message

_Made = TypeVar("_Made")

STRETCH = 16  # messages
MESSAGE_CACHE = SourceCache[list[Any]]("messages", 80 << 20)


class Recall(Generic[_Made]):
    """`convert` depends on its message alone. What it makes is shared, so nothing may change it."""

    def __init__(self, convert: Callable[[Message], _Made]) -> None:
        self._convert = convert
        self._scope = secrets.token_hex(16)

    def __call__(self, messages: Sequence[Message]) -> list[_Made]:
        whole = len(messages) - len(messages) % STRETCH
        stretches = [tuple(messages[at : at + STRETCH]) for at in range(0, whole, STRETCH)]
        made = MESSAGE_CACHE.get(self._scope, stretches, self._make)
        return [*chain.from_iterable(made), *map(self._convert, messages[whole:])]

    def _make(self, stretch: tuple[Message, ...]) -> tuple[list[_Made], int]:
        made = [*map(self._convert, stretch)]
        return made, _size_of(stretch, made)


def _size_of(*level: object) -> int:
    """Of plain data and all that it holds. Parsed arguments can take many times their text."""
    sizes: dict[int, int] = {}
    while level := tuple(each for each in level if not isinstance(each, type)):
        sizes.update(zip(map(id, level), map(sys.getsizeof, level), strict=True))
        keys = [key for each in level if isinstance(each, dict) for key in each]
        level = (*gc.get_referents(*level), *keys)
    return sum(sizes.values())

"""What a process remembers from one request to the next: bounded in bytes, and never told apart
from a fresh result, except by its speed.

Speed tells a client what others have sent. So all that is done under one `salted` salt has entries
of its own.
"""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from hashlib import sha256
from typing import Any, Generic, TypeVar

from cachetools import LRUCache

_ENTRY_BYTES = 320  # the key, and its places in the tables
_PAIR_BYTES = 256  # the tuples and numbers around a source and its value
# hashlib lets go of the GIL for more bytes than this, but too briefly for the event loop to take
# it. Each time, the loop begins its wait anew, and so never comes to demand its turn.
_PIECE = 2047

_Value = TypeVar("_Value")
_Source = TypeVar("_Source", bound=Hashable)
_salt = contextvars.ContextVar[str | None]("salt", default=None)

CACHES: dict[str, "_Cache[Any]"] = {}
"""Every cache of this process, by name."""


@contextlib.contextmanager
def salted(salt: str | None) -> Iterator[None]:
    before = _salt.set(salt)
    try:
        yield
    finally:
        _salt.reset(before)


def digest_of(source: bytes) -> bytes:
    digest = sha256()
    for at in range(0, len(source), _PIECE):
        digest.update(source[at : at + _PIECE])
    return digest.digest()


def _owner(scope: str) -> bytes:
    """A digest, since a salt may be kilobytes, which nothing counts."""
    return digest_of(ascii((scope, _salt.get())).encode())


class _Cache(Generic[_Value]):
    """It forgets what was used longest ago, and is safe to share between threads."""

    def __init__(self, name: str, limit: int, size_of: Callable[[_Value], int]) -> None:
        self.hits = self.misses = 0
        self._size_of: Callable[[_Value], int] = lambda value: size_of(value) + _ENTRY_BYTES
        self._lock = threading.Lock()
        self.resize(limit)
        CACHES[name] = self

    @property
    def size(self) -> int:
        return int(self._entries.currsize)

    def resize(self, limit: int) -> None:
        """Start again, empty, with room for so many bytes."""
        self._entries = LRUCache[Hashable, _Value](limit, self._size_of)

    def find(self, keys: Iterable[Hashable]) -> list[_Value | None]:
        values: list[_Value | None] = []
        with self._lock:
            entries, missing = self._entries, 0
            for key in keys:
                try:
                    values.append(entries[key])
                except KeyError:
                    values.append(None)
                    missing += 1
            self.hits += len(values) - missing
            self.misses += missing
        return values

    def keep(self, key: Hashable, value: _Value) -> None:
        with self._lock:
            if self._size_of(value) <= self._entries.maxsize:
                self._entries[key] = value


class DigestCache(_Cache[_Value]):
    """Values by a digest of what they are made from."""

    def get(self, source: bytes, make: Callable[[], _Value]) -> _Value:
        key = self.key("", source)
        [value] = self.find([key])
        if value is None:
            self.keep(key, value := make())
        return value

    def key(self, scope: str, source: bytes) -> bytes:
        """`scope` names whatever else the value depends on."""
        return _owner(scope) + digest_of(source)


class SourceCache(_Cache[tuple[Hashable, _Value, int]]):
    """Values beside what they are made from. It is for whole prompts, where encoding and digests
    would take most of the time.

    The table has only hashes, since it would compare a key three times in one look-up.
    """

    def __init__(self, name: str, limit: int) -> None:
        super().__init__(name, limit, lambda entry: entry[2] + _PAIR_BYTES)

    def get(
        self, scope: str, sources: Iterable[_Source], make: Callable[[_Source], tuple[_Value, int]]
    ) -> Iterator[_Value]:
        """`make` gives a value, and the bytes that it and its source take."""
        owner = _owner(scope)
        owned = [(owner, source) for source in sources]
        keys = [*map(hash, owned)]
        for whole, key, entry in zip(owned, keys, self.find(keys), strict=True):
            if entry is None or entry[0] != whole:
                self.keep(key, entry := (whole, *make(whole[1])))
            yield entry[1]

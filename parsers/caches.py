"""What a process remembers from one request to the next: bounded in bytes, and never told apart
from a fresh result, except by its speed.

Speed tells a client what others have sent. So all that is done under one `salted` salt has entries
of its own.
"""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from hashlib import sha256
from typing import Any, Generic, TypeVar

from cachetools import LRUCache

_ENTRY_BYTES = 320  # the key, and its places in the tables
# hashlib lets go of the GIL for more bytes than this, but too briefly for the event loop to take
# it. Each time, the loop begins its wait anew, and so never comes to demand its turn.
_PIECE = 2047

_Value = TypeVar("_Value")
_salt = contextvars.ContextVar[str | None]("salt", default=None)

CACHES: dict[str, "DigestCache[Any]"] = {}
"""Every cache of this process, by name."""


@contextlib.contextmanager
def salted(salt: str | None) -> Iterator[None]:
    before = _salt.set(salt)
    try:
        yield
    finally:
        _salt.reset(before)


def _owner(scope: str) -> bytes:
    return ascii((scope, _salt.get())).encode()


class DigestCache(Generic[_Value]):
    """Values by a digest of what they are made from. It is safe to share between threads."""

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

    def get(self, source: bytes, make: Callable[[], _Value]) -> _Value:
        [key] = self.keys("", [source])
        [value] = self.find([key])
        if value is None:
            self.keep(key, value := make())
        return value

    def keys(self, scope: str, sources: Sequence[bytes]) -> list[bytes]:
        """`scope` names whatever else their values depend on."""
        head, keys = sha256(_owner(scope)), []
        for source in sources:
            digest = head.copy()
            if len(source) <= _PIECE:
                digest.update(source)
            else:
                for at in range(0, len(source), _PIECE):
                    digest.update(source[at : at + _PIECE])
            keys.append(digest.digest())
        return keys

    def whole_keys(self, scope: str, sources: Iterable[Hashable]) -> list[Hashable]:
        """Keys that hold their sources, so the values' sizes have to count those. They are for
        whole prompts, where encoding and digests would take most of the time."""
        owner = sha256(_owner(scope)).digest()  # a salt may be kilobytes, which nothing counts
        return [(owner, source) for source in sources]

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

"""Results that a process keeps from one request to the next, within a bound in bytes.

A fast reply could tell one client what another has sent. So entries that are made under one
`salted` salt are never found under another.

A few bytes of schema can take seconds to compile. So the event loop plans a request under
`only_quick_work`, and hands it to a thread if such a result turns out not to be here.
"""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from hashlib import sha256
from typing import Any, Generic, TypeVar

_ENTRY_BYTES = 320  # the key, and its places in the tables
# hashlib's brief releases of the GIL starve the event loop, so hash under 2,048 bytes at a time.
_HASHED_AT_ONCE = 2047

_Value = TypeVar("_Value")
_salt = contextvars.ContextVar("salt", default=b"")
_only_quick = contextvars.ContextVar("only_quick", default=False)

CACHES: dict[str, "DigestCache[Any]"] = {}
"""Every cache of this process, by name."""


@contextlib.contextmanager
def salted(salt: str | None) -> Iterator[None]:
    before = _salt.set(b"" if salt is None else digest_of(ascii(salt).encode()))
    try:
        yield
    finally:
        _salt.reset(before)


class _SlowWork(Exception):
    pass


@contextlib.contextmanager
def only_quick_work() -> Iterator[None]:
    """Leave the block, with no error, as soon as it comes to `begin_slow_work`."""
    before = _only_quick.set(True)
    try:
        yield
    except _SlowWork:
        pass
    finally:
        _only_quick.reset(before)


def begin_slow_work() -> None:
    if _only_quick.get():
        raise _SlowWork


def digest_of(source: bytes) -> bytes:
    digest = sha256()
    for at in range(0, len(source), _HASHED_AT_ONCE):
        digest.update(source[at : at + _HASHED_AT_ONCE])
    return digest.digest()


class DigestCache(Generic[_Value]):
    """An LRU cache, keyed by a digest of what each value is made from. Threads may share it."""

    def __init__(
        self, name: str, limit: int, size_of: Callable[[_Value], int], *, slow: bool = False
    ) -> None:
        """`slow` says that a small source can take long to make into a value."""
        self._is_slow = slow
        self.hits = self.misses = 0
        self._size_of: Callable[[_Value], int] = lambda value: size_of(value) + _ENTRY_BYTES
        self._lock = threading.Lock()
        self.resize(limit)
        CACHES[name] = self

    @property
    def size(self) -> int:
        return int(self._entries.currsize)

    def resize(self, limit: int) -> None:
        """Start again, empty, with room for `limit` bytes."""
        from cachetools import LRUCache  # reading alone makes no cache, and needs no cachetools

        self._entries = LRUCache[bytes, _Value](limit, self._size_of)

    def get(self, source: bytes, make: Callable[[], _Value]) -> _Value:
        """The value for `source`, which has to hold everything that `make` depends on."""
        key = _salt.get() + digest_of(source)
        with self._lock:
            if key in self._entries:
                self.hits += 1
                return self._entries[key]
            if self._is_slow:
                begin_slow_work()
            self.misses += 1
        value = make()
        with self._lock:
            if self._size_of(value) <= self._entries.maxsize:
                self._entries[key] = value
        return value

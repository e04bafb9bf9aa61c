"""One model's part of the slots and of the bodies' bytes. A stuck model can hold no more."""

import contextlib
from collections.abc import Iterator, MutableSequence

from gateway.errors import TurnError


class Quota:
    def __init__(
        self, model: str, slots: int, room: int, counts: MutableSequence[int], worker: int
    ) -> None:
        """`counts` has a place for each worker's requests, and all share it. `room` is our own."""
        self._model = model
        self._slots = slots
        self._room = room
        self._counts = counts
        self._worker = worker
        self._held = 0

    def running(self) -> int:
        return sum(self._counts)

    @contextlib.contextmanager
    def share(self, size: int) -> Iterator[None]:
        """For a request whose body has so many bytes."""
        if self.running() >= self._slots:
            raise self._full(f"{self._slots} requests")
        if self._held and self._held + size > self._room:
            raise self._full(f"{self._room:,} bytes of requests")
        self._counts[self._worker] += 1
        self._held += size
        try:
            yield
        finally:
            self._counts[self._worker] -= 1
            self._held -= size

    def _full(self, limit: str) -> TurnError:
        return TurnError("overloaded", f"{self._model} is at its limit of {limit}.")

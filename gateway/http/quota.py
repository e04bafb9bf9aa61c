"""One model's `--max-concurrency`, so that a model which is stuck cannot hold the others' slots."""

import contextlib
from collections.abc import Iterator, MutableSequence

from gateway.errors import TurnError


class Quota:
    def __init__(self, model: str, limit: int, counts: MutableSequence[int], worker: int) -> None:
        """`counts` has a place for each worker's requests to the model, and all share it."""
        self._refusal = f"{model} is at its limit of {limit} requests."
        self._limit = limit
        self._counts = counts
        self._worker = worker

    def running(self) -> int:
        return sum(self._counts)

    @contextlib.contextmanager
    def share(self) -> Iterator[None]:
        if self.running() >= self._limit:
            raise TurnError("overloaded", self._refusal)
        self._counts[self._worker] += 1
        try:
            yield
        finally:
            self._counts[self._worker] -= 1

"""One vocabulary for all the tapes of a model.

A parser remembers what each token does, for as long as its vocabulary lives. With a vocabulary for
each tape it would learn the same words ten thousand times, which takes longer than parsing does.
"""

import functools
from collections.abc import Mapping

from gateway.tapes.tape import Tape
from parsers import Vocabulary


class _Gathered(Vocabulary):
    def __init__(self, markers: Mapping[str, int]) -> None:
        super().__init__({}, markers, None)
        self.gathered: dict[int, bytes] = {}

    def piece(self, token: int) -> bytes:
        return super().piece(token) or self.gathered.get(token, b"")


def shared_vocabulary(tape: Tape) -> Vocabulary | None:
    """None if the tape gives some token other bytes than an earlier one did."""
    shared = _shared(tape.header.model, frozenset(tape.markers.items()))
    known = map(shared.gathered.setdefault, tape.pieces, tape.pieces.values())
    return shared if [*known] == [*tape.pieces.values()] else None


@functools.lru_cache(32)
def _shared(model: str | None, markers: frozenset[tuple[str, int]]) -> _Gathered:
    return _Gathered(dict(markers))

"""What a database has to do to hold responses.

A response is stored with only its own input and output, and the key of the response before it. So
a conversation takes linear space, and its history is read by following the keys.

A response expires once it has not been used for a while, and the least recently used ones are
evicted to make room. Reading a response counts as using it, so a live conversation keeps its start.
"""

from typing import Literal, NamedTuple, Protocol, TypeAlias

Column: TypeAlias = Literal["input", "output", "envelope"]


class StoredRow(NamedTuple):
    previous: str  # the key of the response before, or ""
    input: bytes  # a JSON list of items
    output: bytes  # likewise
    envelope: bytes  # the response object, with no output

    def size(self) -> int:
        return len(self.input) + len(self.output) + len(self.envelope)


class Database(Protocol):
    """Every method blocks, and may raise one of `errors`."""

    errors: tuple[type[Exception], ...]  # with OSError, which a timeout is too
    threads: int  # how many may call it at once

    def check(self) -> None:
        """Connect, and make sure that responses can be stored here."""

    def put(self, key: str, row: StoredRow) -> None: ...

    def get(self, key: str, column: Column) -> bytes | None: ...

    def chain(self, key: str, most_bytes: int) -> list[tuple[str, bytes, bytes]]:
        """The `previous`, `input` and `output` of this response and those before it, newest first.

        The list ends early at a missing response, or once it has more than `most_bytes`.
        """

    def delete(self, key: str) -> bool:
        """Returns whether the response was there."""

    def close(self) -> None: ...

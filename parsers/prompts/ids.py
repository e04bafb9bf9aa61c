"""A prompt's token ids, packed and already spelt as JSON.

A list of 100,000 numbers takes milliseconds to join, to write and to free, and an agent would pay
that on every turn. Bytes are only copied.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import orjson

if TYPE_CHECKING:
    _Array = array[int]
else:
    _Array = array  # it takes no subscript before Python 3.12


@dataclass(frozen=True, slots=True, eq=False)
class Encoded:
    """Some ids in a row."""

    packed: bytes
    spelt: bytes  # with a comma after each
    length: int

    @classmethod
    def of(cls, tokens: list[int]) -> "Encoded":
        spelt = orjson.dumps(tokens)[1:-1] + b"," if tokens else b""
        return cls(array("I", tokens).tobytes(), spelt, len(tokens))


class Ids(_Array):
    """Never change one: its `json` would stay as it was."""

    json: bytes

    @classmethod
    def of(cls, parts: Sequence[Encoded]) -> "Ids":
        ids = cls("I", b"".join([part.packed for part in parts]))
        spelt = [part.spelt for part in parts if part.length] or [b""]
        ids.json = b"".join([b"[", *spelt[:-1], spelt[-1].removesuffix(b","), b"]"])
        return ids

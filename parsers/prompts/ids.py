"""A prompt's token ids, both packed and already written as JSON.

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
    _Array = array  # `array` takes no subscript before Python 3.12


@dataclass(frozen=True, slots=True, eq=False)
class Encoded:
    """The ids of one segment of a prompt."""

    packed: bytes
    listed: bytes  # in decimal, with a comma after each
    length: int

    @classmethod
    def of(cls, tokens: list[int]) -> "Encoded":
        listed = orjson.dumps(tokens)[1:-1] + b"," if tokens else b""
        return cls(array("I", tokens).tobytes(), listed, len(tokens))


class Ids(_Array):
    """A whole prompt's ids. Do not change the array, because `json` would not follow."""

    json: bytes

    @classmethod
    def of(cls, parts: Sequence[Encoded]) -> "Ids":
        ids = cls("I", b"".join([part.packed for part in parts]))
        listed = [part.listed for part in parts if part.length] or [b""]
        ids.json = b"".join([b"[", *listed[:-1], listed[-1].removesuffix(b","), b"]"])
        return ids

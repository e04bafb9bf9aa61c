"""Reads the fields at the start of a GGUF, and checks that the rest of the file is there.

The `gguf` package's reader takes several seconds over a vocabulary, and this takes a tenth of that.
"""

import math
import mmap
import re
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

_MAGIC = b"GGUF"
_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))  # as `struct` names them
_LENGTH = struct.Struct("<Q")
# The bytes that 256 weights take, by ggml's number for their type. A newer type is not checked.
_SIZES = {0: 1024, 1: 512, 2: 144, 3: 160, 6: 176, 7: 192, 8: 272, 10: 84, 11: 110, 12: 144}
_SIZES |= {13: 176, 14: 210, 16: 66, 17: 74, 18: 98, 19: 50, 20: 144, 21: 110, 22: 82, 23: 136}
_SIZES |= {29: 56, 30: 512, 34: 54, 35: 66, 39: 136, 40: 144}


class GgufError(ValueError):
    """The message is a clause about the file."""


def has_magic(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC
    return False


def parts_of(path: Path) -> list[Path]:
    """All the files of a split GGUF, in order, from any one of them. Most have only one."""
    if not (found := _PART.search(path.name)):
        return [path]
    stem, count = path.name[: found.start()], found[1]
    numbers = range(1, max(int(count), 1) + 1)
    return [path.with_name(f"{stem}-{number:05}-of-{count}.gguf") for number in numbers]


def read_header(path: Path) -> dict[str, Any]:
    """The fields of a GGUF, by their keys. Raises `GgufError`."""
    parts = parts_of(path)
    headers = [_read(part, "it" if len(parts) == 1 else f"its part {part.name}") for part in parts]
    if (count := headers[0].get("split.count") or 1) != len(parts):
        raise GgufError(
            f"it is one of {count} parts, whose names have to end as in -00001-of-00002.gguf"
        )
    return headers[0]


def _read(path: Path, subject: str) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                raise GgufError(f"{subject} is not a GGUF file")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                size, (fields, needed) = len(data), _Reader(data).header()
    except GgufError:
        raise
    except OSError as error:
        raise GgufError(f"{subject} cannot be read: {error.strerror}") from None
    except (struct.error, ArithmeticError, LookupError, TypeError, ValueError):
        raise GgufError(f"{subject} is damaged, or cut short within its header") from None
    if size < needed:
        raise GgufError(f"{subject} is cut short, at {size:,} of {needed:,} bytes")
    return fields


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._at = data, len(_MAGIC)

    def header(self) -> tuple[dict[str, Any], int]:
        """The fields, and the size that the whole file should have."""
        version, tensors, count = self._numbers("IQQ")
        if version not in (2, 3):
            raise GgufError("only versions 2 and 3 of GGUF are supported, in little-endian order")
        fields = {self._strings(1)[0]: self._value() for _ in range(count)}
        if not tensors:
            return fields, self._at
        end = max(self._end_of_tensor() for _ in range(tensors))
        return fields, self._at + -self._at % int(fields.get("general.alignment", 32)) + end

    def _end_of_tensor(self) -> int:
        """Where the next tensor's weights end, counted from the start of all weights."""
        self._strings(1)
        [dimensions] = self._numbers("I")
        if not 0 < dimensions <= 4:
            raise ValueError
        *shape, kind, offset = self._numbers(f"{dimensions}QIQ")
        return int(offset + math.prod(shape) * _SIZES.get(kind, 0) // 256)

    def _value(self) -> Any:
        [kind] = self._numbers("I")
        if kind != _ARRAY:
            return self._values(kind, 1)[0]
        return self._values(*self._numbers("IQ"))

    def _values(self, kind: int, count: int) -> list[Any]:
        if count >= 1 << 24:  # far more than any vocabulary, so the count is damaged
            raise ValueError
        if kind == _STRING:
            return self._strings(count)
        return list(self._numbers(f"{count}{_NUMBERS[kind]}"))

    def _numbers(self, layout: str) -> tuple[Any, ...]:
        numbers = struct.unpack_from(f"<{layout}", self._data, self._at)
        self._at += struct.calcsize(f"<{layout}")
        return numbers

    def _strings(self, count: int) -> list[str]:
        data, at, strings = self._data, self._at, []
        for _ in range(count):
            [length] = _LENGTH.unpack_from(data, at)
            if length >= 1 << 26:
                raise ValueError
            at += _LENGTH.size + length
            strings.append(data[at - length : at].decode())
        self._at = at
        return strings

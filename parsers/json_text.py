"""Reads and writes clients' JSON, in any Unicode encoding and with integers of any size.

orjson, which the per-token path uses, reads only UTF-8, and rounds or refuses beyond 64 bits.
"""

import gc
import json
import math
from collections.abc import Callable
from typing import Any

import orjson

NESTING = 100  # levels, in what a client or a model writes

_LONG = 1 << 20


class TooManyObjects(ValueError):
    """A text has more objects than `read_json` was told to allow."""


def read_json(data: bytes | str, levels: int, objects: float = math.inf) -> Any:
    """Parse JSON. Raises `ValueError` if it is invalid or nested deeper than `levels`.

    A text over 1 MiB raises `TooManyObjects` as soon as it has more than `objects` objects.
    """
    try:
        # `json.loads` holds the GIL until it calls a hook, so a long text gets one.
        hook = _counter(objects) if len(data) > _LONG else None
        outer = [json.loads(data, parse_float=_finite, parse_constant=_finite, object_hook=hook)]
        if not _is_clean(outer, levels):
            _replace_surrogates(outer, levels)
    except RecursionError:
        raise ValueError(f"it is nested more than {levels} levels deep") from None
    return outer[0]


def json_bytes(value: object) -> bytes:
    """Compact JSON. orjson is tried first, since it is ten times as fast as `json`."""
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:  # such as an integer beyond 64 bits
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=dict).encode(
            errors="surrogatepass"
        )


def _counter(most: float) -> Callable[[dict[str, Any]], dict[str, Any]]:
    made: list[dict[str, Any]] = []

    def counted(each: dict[str, Any]) -> dict[str, Any]:
        made.append(each)
        if len(made) > most:
            while made:  # free them one by one, so that other threads can run meanwhile
                made.pop().clear()
            raise TooManyObjects
        return each

    return counted


def _finite(literal: str) -> float:
    if not math.isfinite(number := float(literal)):
        raise ValueError(f"{literal[:40]} is not a finite number")
    return number


def _is_clean(outer: list[Any], levels: int) -> bool:
    """Whether a value is within `levels` and has no lone surrogate. This check runs in C."""
    values = outer
    for _ in range(levels):
        if not (values := gc.get_referents(*values)):  # the next level's values
            break
    try:
        return not values and bool(orjson.dumps(outer))
    except orjson.JSONEncodeError:
        return False


def _replace_surrogates(node: Any, levels: int) -> None:
    """Replace lone surrogates with U+FFFD. JavaScript's `slice` leaves them, and UTF-8 has none."""
    if levels < 0:
        raise RecursionError
    if type(node) is dict and not all(map(str.isascii, node)):
        items = [(_without_surrogates(key), child) for key, child in node.items()]
        node.clear()
        node.update(items)
    for key, child in node.items() if type(node) is dict else enumerate(node):
        if type(child) is str:
            if not child.isascii():
                node[key] = _without_surrogates(child)
        elif child and type(child) in (dict, list):
            _replace_surrogates(child, levels - 1)


def _without_surrogates(text: str) -> str:
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

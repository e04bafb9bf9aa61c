"""JSON as clients and their files have it: in any Unicode encoding, with integers of any size.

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
    pass


def read_json(data: bytes | str, levels: int, objects: float = math.inf) -> Any:
    """Raises `ValueError` unless it is JSON, with no more than so many `levels`. A long text is
    read no further than so many `objects`."""
    try:
        # The parser holds the GIL until it calls Python, which a long text has to let it do.
        hook = _counter(objects) if len(data) > _LONG else None
        outer = [json.loads(data, parse_float=_finite, parse_constant=_finite, object_hook=hook)]
        if not _is_sound(outer, levels):
            _mend(outer, levels)
    except RecursionError:
        raise ValueError(f"it is nested more than {levels} levels deep") from None
    return outer[0]


def json_bytes(value: object) -> bytes:
    """A request's tools go through this several times, and orjson takes a tenth as long."""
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
            while made:  # the parser would free all of it without letting another thread run
                made.pop().clear()
            raise TooManyObjects
        return each

    return counted


def _finite(spelling: str) -> float:
    if not math.isfinite(number := float(spelling)):
        raise ValueError(f"{spelling[:40]} is not a finite number")
    return number


def _is_sound(outer: list[Any], levels: int) -> bool:
    """Whether `_mend` surely has nothing to do. It takes no step in Python for each value."""
    values = outer
    for _ in range(levels):
        if not (values := gc.get_referents(*values)):  # all that these lists and dicts hold
            break
    try:
        return not values and bool(orjson.dumps(outer))
    except orjson.JSONEncodeError:
        return False


def _mend(node: Any, levels: int) -> None:
    """Put U+FFFD for each half emoji, such as JavaScript's `slice` leaves: it has no UTF-8."""
    if levels < 0:
        raise RecursionError
    if type(node) is dict and not all(map(str.isascii, node)):
        items = [(_whole(key), child) for key, child in node.items()]
        node.clear()
        node.update(items)
    for key, child in node.items() if type(node) is dict else enumerate(node):
        if type(child) is str:
            if not child.isascii():
                node[key] = _whole(child)
        elif child and type(child) in (dict, list):
            _mend(child, levels - 1)


def _whole(text: str) -> str:
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

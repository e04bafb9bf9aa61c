"""What the dialects' responses have in common."""

from collections.abc import Iterable, Sequence
from typing import Any

import orjson

from gateway.turn.parts import TokenLogprob

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class JsonList:
    """A list whose items `dumps` has written already, and which may be tens of megabytes long.

    orjson, `replace`, `%` and `+` would each keep the GIL while they went over all of that. Only
    `join` lets go of it, so nothing else may copy what holds such a list.
    """

    __slots__ = ("items",)

    def __init__(self, items: Iterable[bytes] = ()) -> None:
        self.items = list(items)


def logprob_entries(logprobs: Sequence[TokenLogprob]) -> JsonList:
    """Each is JSON already. As objects, a long reply's would hold up every other stream, both while
    the collector walked them and while they were written out."""

    def entry(piece: bytes, logprob: float) -> dict[str, Any]:
        token = piece.decode(errors="replace")
        return {"token": token, "logprob": max(logprob, LEAST_LOGPROB), "bytes": list(piece)}

    entries = (
        entry(each.piece, each.logprob) | {"top_logprobs": [entry(*top) for top in each.top]}
        for each in logprobs
    )
    # orjson's own bytes keep all the room that they were written in.
    return JsonList(bytes(memoryview(dumps(each))) for each in entries)


def dumps(value: object) -> bytes:
    """JSON that stays on one line even for readers that split at Unicode's line separators."""
    try:
        return _on_one_line(orjson.dumps(value))
    except orjson.JSONEncodeError:
        return _with_lists(value)


def frame(data: object, event: str | None = None) -> bytes:
    name = b"" if event is None else b"event: %b\n" % event.encode()
    return b"".join((name, b"data: ", dumps(data), b"\n\n"))


def _on_one_line(data: bytes) -> bytes:
    if data.isascii():
        return data
    return (
        data.replace(b"\xe2\x80\xa8", b"\\u2028")
        .replace(b"\xe2\x80\xa9", b"\\u2029")
        .replace(b"\xc2\x85", b"\\u0085")
    )


def _with_lists(value: object) -> bytes:
    lists: list[bytes] = []

    def leave_gap(unknown: object) -> orjson.Fragment:
        if not isinstance(unknown, JsonList):
            raise TypeError
        lists.append(b",".join(unknown.items))
        return orjson.Fragment(b"[\0]")  # no JSON has this byte

    around = _on_one_line(orjson.dumps(value, leave_gap)).split(b"\0")
    return b"".join(piece for pair in zip(around, [*lists, b""], strict=True) for piece in pair)

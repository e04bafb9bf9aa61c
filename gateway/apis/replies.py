"""What the APIs' replies have in common: JSON, server-sent events, and encoded reasoning."""

import base64
from collections.abc import Iterable, Sequence
from typing import Any

import orjson

from gateway.turn.parts import TokenLogprob

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_REASONING_PREFIX = "burstgate.1."


class JsonList:
    """A JSON list whose items are already serialised. It may be tens of megabytes long.

    orjson, `bytes.replace`, `%` and `+` hold the GIL while they copy, which stalls other streams.
    `bytes.join` releases it, so use only `join` on bytes that contain such a list.
    """

    __slots__ = ("items",)

    def __init__(self, items: Iterable[bytes] = ()) -> None:
        self.items = list(items)


def logprob_entries(logprobs: Sequence[TokenLogprob]) -> JsonList:
    """Serialise each entry at once. Kept as dicts, those of a long reply would stall other streams,
    both during garbage collection and when they were finally serialised."""

    def entry(piece: bytes, logprob: float) -> dict[str, Any]:
        token = piece.decode(errors="replace")
        return {"token": token, "logprob": max(logprob, LEAST_LOGPROB), "bytes": list(piece)}

    entries = (
        entry(each.piece, each.logprob) | {"top_logprobs": [entry(*top) for top in each.top]}
        for each in logprobs
    )
    # Copy each result, because orjson's bytes keep their whole over-allocated buffer.
    return JsonList(bytes(memoryview(dumps(each))) for each in entries)


def dumps(value: object) -> bytes:
    """JSON that stays on one line even for readers that split at Unicode's line separators."""
    try:
        data = orjson.dumps(value)
    except orjson.JSONEncodeError:
        return _with_lists(value)
    return data if data.isascii() else _on_one_line(data)


def sse_event(data: object, event: str | None = None) -> bytes:
    name = b"" if event is None else b"event: %b\n" % event.encode()
    return b"".join((name, b"data: ", dumps(data), b"\n\n"))


def encode_reasoning(reasoning: str) -> str:
    """For `encrypted_content` or a `signature`, which every client sends back. Despite those names
    this is only base64, and hides nothing from the client."""
    return _REASONING_PREFIX + base64.urlsafe_b64encode(reasoning.encode()).decode()


def decode_reasoning(encoded: str | None) -> str:
    """The reasoning, or nothing if another server wrote the field."""
    if encoded is None or not encoded.startswith(_REASONING_PREFIX):
        return ""
    try:
        return base64.urlsafe_b64decode(encoded.removeprefix(_REASONING_PREFIX)).decode()
    except ValueError:
        return ""


def _on_one_line(data: bytes) -> bytes:
    return (
        data.replace(b"\xe2\x80\xa8", b"\\u2028")
        .replace(b"\xe2\x80\xa9", b"\\u2029")
        .replace(b"\xc2\x85", b"\\u0085")
    )


def _with_lists(value: object) -> bytes:
    lists: list[bytes] = []

    def placeholder(unknown: object) -> orjson.Fragment:
        if not isinstance(unknown, JsonList):
            raise TypeError
        lists.append(b",".join(unknown.items))
        return orjson.Fragment(b"[\0]")  # a NUL byte cannot occur in JSON

    around = _on_one_line(orjson.dumps(value, placeholder)).split(b"\0")
    return b"".join(piece for pair in zip(around, [*lists, b""], strict=True) for piece in pair)

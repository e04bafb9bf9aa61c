"""What the dialects' responses have in common."""

from collections.abc import Sequence
from typing import Any

import orjson

from gateway.turn.parts import TokenLogprob

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def logprob_entries(logprobs: Sequence[TokenLogprob]) -> list[orjson.Fragment]:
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
    return [orjson.Fragment(bytes(memoryview(orjson.dumps(each)))) for each in entries]


def dumps(value: object) -> bytes:
    """JSON that stays on one line even for readers that split at Unicode's line separators."""
    data = orjson.dumps(value)
    if data.isascii():
        return data
    return (
        data.replace(b"\xe2\x80\xa8", b"\\u2028")
        .replace(b"\xe2\x80\xa9", b"\\u2029")
        .replace(b"\xc2\x85", b"\\u0085")
    )


def frame(data: object, event: str | None = None) -> bytes:
    name = b"" if event is None else b"event: %b\n" % event.encode()
    return b"%bdata: %b\n\n" % (name, dumps(data))

"""The messages of the hosted engine's batched connection, a WebSocket for all of a gateway's legs.

The gateway numbers its legs. To start one it sends the number, a space, and a body for the token
route. To cancel one it sends the number alone. For each step the engine sends one JSON list, which
has a pair for each leg that the step concerned:

    [7, [1079, 374]]                                  only tokens, as most bursts are
    [8, {"tokens": [2], "finish": "stop", ...}]       the fields of a `Burst`
    [9, {"error": {"message": "...", "code": 400}}]   as the token route would say it
"""

from typing import Any

from engine_adapter.protocol import Burst, Logprob

PATH = "/burstgate/v1/legs"
MAX_BODY_BYTES = 64 << 20
MAX_MESSAGE_BYTES = MAX_BODY_BYTES + 64


def write_request(number: int, body: bytes = b"") -> bytes:
    return b"%d %b" % (number, body)


def read_request(message: bytes) -> tuple[int, bytes]:
    """Raises `ValueError` if it has no number."""
    number, _, body = message.partition(b" ")
    return int(number), body


def write_burst(burst: Burst) -> object:
    """A value for orjson, which writes a dataclass as an object."""
    is_plain = burst.finish is None and burst.logprobs is None and burst.cached_tokens is None
    return burst.tokens if is_plain else burst


def read_burst(fields: dict[str, Any]) -> Burst:
    if fields["finish"] not in (None, "stop", "length"):
        raise ValueError("not a finish")
    logprobs = fields["logprobs"] and [
        Logprob(each["token"], float(each["logprob"]), [(int(t), float(p)) for t, p in each["top"]])
        for each in fields["logprobs"]
    ]
    return Burst(fields["tokens"], fields["finish"], logprobs, fields["cached_tokens"])

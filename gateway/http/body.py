"""A request's body: read within bounds, and decoded however an editor or a script saved it."""

import asyncio
import codecs
import re
from typing import Any

import orjson
from starlette.requests import Request

from gateway import limits
from gateway.errors import RequestError

# A backslash pair and a whole surrogate pair are matched only to step over them.
_LONE_SURROGATE = re.compile(
    r"\\\\|\\ud[89ab][\da-f]{2}\\ud[c-f][\da-f]{2}|(\\ud[89a-f][\da-f]{2}|[\ud800-\udfff])",
    re.IGNORECASE,
)


async def receive_body(request: Request, limit: int, seconds: float) -> bytes:
    too_large = RequestError(f"The body is larger than {limit:,} bytes.", None, "body_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    chunks, size = [], 0
    try:
        async with asyncio.timeout(seconds):
            async for chunk in request.stream():
                size += len(chunk)
                if size > limit:
                    raise too_large
                chunks.append(chunk)
    except TimeoutError:
        message = f"The body did not arrive in {seconds:g} s."
        raise RequestError(message, None, "request_timeout") from None
    return b"".join(chunks)


def decode_body(data: bytes) -> dict[str, Any]:
    try:
        body = orjson.loads(data)
    except orjson.JSONDecodeError:
        try:
            body = orjson.loads(_mended(data))
        except (orjson.JSONDecodeError, UnicodeError) as error:
            raise RequestError(f"The body is not valid JSON: {error}.", "body") from None
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.", "body")
    _check_nesting(body)
    return body


def _mended(data: bytes) -> str:
    """Without a BOM, and with U+FFFD for the half emoji that JavaScript's `slice` leaves."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", "surrogatepass")
    return _LONE_SURROGATE.sub(lambda match: "\ufffd" if match[1] else match[0], text)


def _check_nesting(body: dict[str, Any]) -> None:
    level: list[Any] = [body]
    for _ in range(limits.NESTING):
        level = [
            child
            for node in level
            for child in (node.values() if isinstance(node, dict) else node)
            if child and isinstance(child, (dict, list))
        ]
        if not level:
            return
    raise RequestError(f"The body is nested more than {limits.NESTING} levels deep.", "body")

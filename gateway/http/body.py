"""A request's body: read within bounds, and decoded however an editor or a script saved it."""

import asyncio
from typing import Any

from starlette.requests import Request

from gateway import limits
from gateway.errors import RequestError
from gateway.json_text import read_json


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
        body = read_json(data, limits.NESTING)
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.", "body") from None
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.", "body")
    return body

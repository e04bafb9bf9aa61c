"""A request's body: read within bounds, and decoded however an editor or a script saved it."""

import asyncio
import contextlib
from typing import Any

from starlette.requests import Request

from gateway import limits
from gateway.errors import RequestError, TurnError, prompt_too_long
from gateway.settings import Settings
from parsers.json_text import TooManyObjects, read_json


class Bodies:
    """Bounds the total size of a worker's request bodies. A body counts until its response has
    ended, because the prompt that is made from it lives that long."""

    def __init__(self, settings: Settings) -> None:
        self._largest = settings.max_body_bytes
        self._total = max(settings.max_total_body_bytes, self._largest)
        self._seconds = settings.client_timeout
        self._held = 0

    async def receive(self, request: Request, owned: contextlib.AsyncExitStack) -> bytes:
        """Count only bytes that have arrived, so that a Content-Length alone reserves nothing."""
        size, chunks = 0, []

        @owned.callback
        def release() -> None:
            self._held -= size

        self._check(0, int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(self._seconds):
                async for chunk in request.stream():
                    self._check(size, len(chunk))
                    size += len(chunk)
                    self._held += len(chunk)
                    chunks.append(chunk)
        except TimeoutError:
            message = f"The body did not arrive in {self._seconds:g} s."
            raise RequestError(message, None, "request_timeout") from None
        return b"".join(chunks)

    def hold(self, size: int, owned: contextlib.AsyncExitStack) -> None:
        """Count a stored history as if the client had sent it."""
        self._check(0, size)
        self._held += size

        @owned.callback
        def release() -> None:
            self._held -= size

    def _check(self, size: int, more: int) -> None:
        if size + more > self._largest:
            raise _too_large(f"the body is larger than {self._largest:,} bytes")
        if self._held + more > self._total:
            cause = f"The gateway is at its limit of {self._total:,} bytes of requests."
            raise TurnError("overloaded", cause)


def decode_body(data: bytes) -> dict[str, Any]:
    if len(data) > limits.COMMAS and data.count(b",") > limits.COMMAS:
        raise _too_large(f"the body has more than {limits.COMMAS:,} commas")
    try:
        body = read_json(data, limits.NESTING, limits.OBJECTS)
    except TooManyObjects:
        raise prompt_too_long(f"it has more than {limits.OBJECTS:,} messages and parts.") from None
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.", "body") from None
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.", "body")
    return body


def _too_large(how: str) -> RequestError:
    """Worded as a prompt that is too long, because agents compact their history on those words."""
    message = f"{prompt_too_long(how).message}. Compact the history, or leave out old images."
    return RequestError(message, None, "body_too_large")

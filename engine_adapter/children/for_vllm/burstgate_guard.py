"""Middleware that runs inside vLLM, whose own key guards only some routes.

`/invocations`, for one, generates for anybody. vLLM has its own environment, and gets this folder
on its PYTHONPATH. So this module imports only the standard library, and is alone here.
"""

import hmac
import os
from collections.abc import Awaitable, Callable
from typing import Any

_OPEN = ("/health", "/metrics")


class RequireKey:
    """Admits nobody if `VLLM_API_KEY` is not set."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app
        self._key = os.environb.get(b"VLLM_API_KEY")

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or scope["path"] in _OPEN:
            return await self._app(scope, receive, send)
        given = dict(scope["headers"]).get(b"authorization", b"")
        if self._key and hmac.compare_digest(given, b"Bearer " + self._key):
            return await self._app(scope, receive, send)
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            headers = [(b"content-type", b"application/json")]
            await send({"type": "http.response.start", "status": 401, "headers": headers})
            await send({"type": "http.response.body", "body": b'{"error": "Unauthorized"}'})
        return None

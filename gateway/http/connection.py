"""Limits on the time and size of a request's headers, which uvicorn leaves unbounded."""

import asyncio
import re
from typing import Any

from starlette.datastructures import Headers
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gateway import limits
from gateway.apis import chat
from gateway.errors import RequestError
from gateway.http.endpoint import error_response
from gateway.http.guard import ID_HEADERS, request_id_of
from gateway.telemetry.log import log_refusal
from gateway.telemetry.metrics import Metrics

KEEP_ALIVE = 75  # seconds; longer than proxies keep an idle connection, so that they close first

# Java's client offers HTTP/2 on every request, and httptools drops the body of such an offer.
_BEFORE_UPGRADE = re.compile(rb"(?:[^\r\n]++\r\n)+?(?=upgrade:)", re.IGNORECASE)


def bounded_connection(seconds: float, metrics: Metrics) -> type[asyncio.Protocol]:
    """uvicorn's `http` protocol, with a time and a size for the headers of each request."""

    class Connection(HttpToolsProtocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._unanswered = 0
            self._in_request = False
            self._header_bytes: int | None = None  # None outside a request's headers
            self._timer = self.loop.call_later(seconds, self._give_up)

        def data_received(self, data: bytes) -> None:
            if not self._in_request and (head := _BEFORE_UPGRADE.match(data)):
                data = head[0] + b"ignored-" + data[head.end() :]
            super().data_received(data)
            if self._header_bytes is not None:
                self._header_bytes += len(data)
                if self._header_bytes > limits.HEADER_BYTES:
                    self.send_400_response(f"The headers pass {limits.HEADER_BYTES:,} bytes.")

        def on_message_begin(self) -> None:
            self._in_request, self._header_bytes = True, 0
            super().on_message_begin()

        def on_headers_complete(self) -> None:
            self._header_bytes = None
            self._unanswered += 1
            self._timer.cancel()
            super().on_headers_complete()

        def on_message_complete(self) -> None:
            self._in_request = False
            super().on_message_complete()

        def on_response_complete(self) -> None:
            self._unanswered -= 1
            if not self._unanswered and not self.transport.is_closing():
                self._timer = self.loop.call_later(KEEP_ALIVE + seconds, self._give_up)
            super().on_response_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._timer.cancel()
            super().connection_lost(exc)

        def send_400_response(self, msg: str) -> None:
            """uvicorn calls this for malformed HTTP too. Its own reply has no id or code."""
            if self.transport.is_closing():
                return
            error = RequestError(msg, None)
            request_id, response = self._refuse(error).encode(), error_response(chat, error)
            ids = [(name, request_id) for name in ID_HEADERS]
            headers = [*response.raw_headers, *ids, (b"connection", b"close")]
            head = b"".join(b"%b: %b\r\n" % header for header in headers)
            self.transport.write(b"HTTP/1.1 400 Bad Request\r\n" + head + b"\r\n" + response.body)
            self.transport.close()

        def _give_up(self) -> None:
            if self._header_bytes is not None:  # an idle connection is closed unlogged
                message = "The headers did not arrive in time."
                self._refuse(RequestError(message, None, "request_timeout"))
            self.transport.close()

        def _refuse(self, error: RequestError) -> str:
            """Count and log a request that no route will answer, and return its id."""
            begun: dict[str, Any] = dict(self.scope) if self._in_request else {}
            headers = Headers(raw=begun.get("headers", []))
            request_id: str = begun.get("request_id") or request_id_of(headers)
            metrics.count_refusal(error.code, None)
            log_refusal(request_id, error, message=error.message)
            return request_id

    return Connection

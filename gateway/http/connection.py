"""A client's connection between requests, where uvicorn alone waits and buffers for ever."""

import asyncio
import re

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gateway import limits

KEEP_ALIVE = 75  # seconds; longer than proxies keep an idle connection, so that they close first

# Java's client offers HTTP/2 on every request, and httptools drops the body of such an offer.
_BEFORE_UPGRADE = re.compile(rb"(?:[^\r\n]++\r\n)+?(?=upgrade:)", re.IGNORECASE)


def bounded_connection(seconds: float) -> type[asyncio.Protocol]:
    """uvicorn's `http` protocol, with a time and a size for the headers of each request."""

    class Connection(HttpToolsProtocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._unanswered = 0
            self._in_request = False
            self._header_bytes: int | None = None  # None outside a request's headers
            self._patience = self.loop.call_later(seconds, transport.close)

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
            self._patience.cancel()
            super().on_headers_complete()

        def on_message_complete(self) -> None:
            self._in_request = False
            super().on_message_complete()

        def on_response_complete(self) -> None:
            self._unanswered -= 1
            if not self._unanswered and not self.transport.is_closing():
                self._patience = self.loop.call_later(KEEP_ALIVE + seconds, self.transport.close)
            super().on_response_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._patience.cancel()
            super().connection_lost(exc)

    return Connection

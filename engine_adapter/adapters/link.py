"""HTTP to one engine, with every fault turned into an `EngineError`."""

import asyncio
import secrets
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import aiohttp
import httpx
import orjson
import yarl
from httpx_aiohttp import AiohttpTransport

from engine_adapter.errors import EngineFailed, EngineUnavailable, shortened
from engine_adapter.protocol import Label

CONNECT_TIMEOUT = 5.0
HANDSHAKE_TIMEOUT = 5.0  # every new leg waits for the one batched connection
PING_SECONDS = 60.0  # a connection is pinged after this much silence, and has half to answer
CLOSE_TIMEOUT = 0.1
IDLE_SECONDS = 4.0  # engines close an idle connection after five
MAX_DOCUMENT_BYTES = 4 << 20
MAX_REASON = 32_000  # characters

# httpx's transport translates only some of aiohttp's exceptions.
TRANSPORT_FAULTS = (httpx.HTTPError, aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)

_T = TypeVar("_T")


class UpgradeRefused(EngineUnavailable):
    """The server answers, but not with a WebSocket."""


class Link:
    """Connections to one engine. Callers set the timeouts, since one here would cost every read.

    Questions are asked with httpx, straight on its transport, since a client would send them
    through any proxy that the environment names. Legs use the aiohttp session under that transport,
    since each layer above it costs every token.
    """

    def __init__(self, url: str, key: str | None) -> None:
        """For `https://ADDRESS#NAME`, connect to ADDRESS, with NAME as the host and for TLS."""
        self.url, _, name = url.partition("#")
        self.address = url
        self.key = key
        self._name = name or None
        self._headers = {"content-type": "application/json", "user-agent": "burstgate"}
        if name:
            self._headers["host"] = httpx.URL(self.url).copy_with(host=name).netloc.decode()
        if key:
            self._headers["authorization"] = f"Bearer {key}"
        self._session = aiohttp.ClientSession(
            # The gateway bounds concurrency itself.
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=IDLE_SECONDS, ssl=httpx.create_ssl_context()
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT),
            skip_auto_headers=("Accept", "Accept-Encoding"),
            auto_decompress=False,
        )
        self._transport = AiohttpTransport(client=self._session)

    async def send(self, path: str, body: object = None) -> httpx.Response:
        """GET `path`, or POST `body` to it. The caller reads and closes the response."""
        request = httpx.Request(
            "GET" if body is None else "POST",
            self.url + path,
            headers=self._headers,
            content=None if body is None else orjson.dumps(body),
            extensions={"timeout": {"connect": CONNECT_TIMEOUT}, "sni_hostname": self._name},
        )
        return await _twice(lambda: self._transport.handle_async_request(request))

    async def send_leg(
        self, path: str, body: Mapping[str, Any], label: Label, id_field: str | None = None
    ) -> aiohttp.ClientResponse:
        """POST a leg, with an id in `x-request-id`, and in the body if it has a field for one."""

        def post() -> Awaitable[aiohttp.ClientResponse]:
            named, headers = body, {**self._headers, **label.headers}
            if label.name:
                unique = headers["x-request-id"] = attempt_id(label)
                named = {**body, id_field: unique} if id_field else body
            return self._session.post(
                yarl.URL(self.url + path, encoded=True),
                data=orjson.dumps(named),
                headers=headers,
                allow_redirects=False,
                server_hostname=self._name,
            )

        return await _twice(post)

    @asynccontextmanager
    async def websocket(self, path: str) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        async def connect() -> aiohttp.ClientWebSocketResponse:
            try:
                async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                    return await self._session.ws_connect(
                        yarl.URL(self.url + path, encoded=True),
                        headers=self._headers,
                        server_hostname=self._name,
                        max_msg_size=0,
                        heartbeat=PING_SECONDS,
                    )
            except aiohttp.WSServerHandshakeError as refusal:
                if refusal.status == 401 or refusal.status >= 500:
                    raise unavailable(refusal.status) from None
                raise UpgradeRefused("The engine refuses a batched connection.") from None

        socket = await _twice(connect)
        try:
            yield socket
        finally:
            with suppress(TimeoutError):
                async with asyncio.timeout(CLOSE_TIMEOUT):
                    await socket.close()

    async def ask(self, path: str, body: object = None) -> Any:
        """Fetch JSON. Returns None if there is no such route, and {} if the body is not JSON."""
        response = await self.send(path, body)
        document = await read_document(response)
        if response.status_code in (404, 405):
            return None
        if not response.is_success:
            raise unavailable(response.status_code)
        return document

    def redact(self, message: str) -> str:
        """An engine's error text, shortened, and without the engine's address and key."""
        url = httpx.URL(self.url)
        for secret in (self.key, self.url, url.netloc.decode()):
            if secret:
                message = message.replace(secret, "[engine]")
        return shortened(message, MAX_REASON)

    async def aclose(self) -> None:
        await self._session.close()


async def _twice(attempt: Callable[[], Awaitable[_T]]) -> _T:
    try:
        try:
            return await attempt()
        except TRANSPORT_FAULTS:
            # The engine may have just closed the idle connection, or connecting may have timed out
            # because this process was paused.
            return await attempt()
    except TRANSPORT_FAULTS as fault:
        raise EngineUnavailable("The engine cannot be reached.") from fault


def attempt_id(label: Label) -> str:
    """The random prefix makes every attempt's id unique, as SGLang requires. SGLang also aborts
    requests by id prefix, and treats ids that begin with HEALTH_CHECK specially."""
    return f"{secrets.token_hex(6)}-{label.name}"


def unavailable(status: int, said: str = "") -> EngineUnavailable:
    if status in (401, 403):
        return EngineUnavailable("The engine refuses the gateway's key. Check --engine-api-key.")
    message = f"The engine is not serving: it answers with status {status}."
    return EngineUnavailable(message, said=said)


async def read_document(response: httpx.Response) -> Any:
    """The body as JSON, or an empty object if it is none. Closes the response."""
    try:
        return orjson.loads(await read_body(response))
    except orjson.JSONDecodeError:
        return {}


async def read_body(response: httpx.Response) -> bytearray:
    """Read a body of bounded size, and close the response."""
    try:
        return await _read_bounded(response.aiter_raw())
    finally:
        await response.aclose()


async def read_refusal(response: aiohttp.ClientResponse) -> Any:
    """The error in the body of a response that refuses a leg. Closes the response."""
    async with response:
        body = await _read_bounded(response.content.iter_any())
    try:
        document = orjson.loads(body)
    except orjson.JSONDecodeError:  # as from a proxy, or a server whose handler has crashed
        return body.decode(errors="replace").strip()
    if isinstance(document, dict):
        return document.get("error") or document.get("detail") or document
    return document


async def _read_bounded(chunks: AsyncIterable[bytes]) -> bytearray:
    body = bytearray()
    try:
        async for chunk in chunks:
            body += chunk
            if len(body) > MAX_DOCUMENT_BYTES:
                raise EngineFailed("The engine sent an oversized answer.")
    except TRANSPORT_FAULTS as fault:
        raise EngineFailed("The engine broke off its answer.") from fault
    return body

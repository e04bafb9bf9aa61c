"""HTTP to one engine, with every fault turned into an `EngineError`."""

import secrets
from collections.abc import Callable, Mapping
from typing import Any

import aiohttp
import httpx
import orjson
from httpx_aiohttp import AiohttpTransport

from engine_adapter.errors import EngineFailed, EngineUnavailable, shortened
from engine_adapter.protocol import Label

CONNECT_TIMEOUT = 5.0
MAX_DOCUMENT_BYTES = 4 << 20
MAX_REASON = 32_000  # characters

# The gateway bounds concurrency itself. Engines close an idle connection after five seconds.
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=4)

# The transport translates only some of aiohttp's exceptions.
TRANSPORT_FAULTS = (httpx.HTTPError, aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)


class Link:
    """Connections to one engine. Callers set the timeouts, since one here would cost every read.

    Requests go straight to the transport. An httpx client would add a generator step to every
    token, and would send prompts through any proxy that the environment names.
    """

    def __init__(self, url: str, key: str | None) -> None:
        """For `https://ADDRESS#NAME`, connect to ADDRESS, with NAME as the host and for TLS."""
        self.url, _, name = url.partition("#")
        self.address = url
        self.key = key
        self._headers = {"content-type": "application/json", "user-agent": "burstgate"}
        self._extensions: dict[str, Any] = {"timeout": {"connect": CONNECT_TIMEOUT}}
        if name:
            self._headers["host"] = httpx.URL(self.url).copy_with(host=name).netloc.decode()
            self._extensions["sni_hostname"] = name
        if key:
            self._headers["authorization"] = f"Bearer {key}"
        self._transport = AiohttpTransport(limits=_LIMITS)

    async def send(self, path: str, body: object = None) -> httpx.Response:
        """GET `path`, or POST `body` to it. The caller reads and closes the response."""
        return await self._send(lambda: self._request(path, body, {}))

    async def send_leg(
        self, path: str, body: Mapping[str, Any], label: Label, id_field: str | None = None
    ) -> httpx.Response:
        """POST a leg, with an id in `x-request-id`, and in the body if it has a field for one."""

        def request() -> httpx.Request:
            if not label.name:
                return self._request(path, body, label.headers)
            # The random prefix makes every attempt's id unique, as SGLang requires. SGLang also
            # aborts requests by id prefix, and treats ids that begin with HEALTH_CHECK specially.
            unique = f"{secrets.token_hex(6)}-{label.name}"
            named = {**body, id_field: unique} if id_field else body
            return self._request(path, named, {**label.headers, "x-request-id": unique})

        return await self._send(request)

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
        await self._transport.aclose()

    def _request(self, path: str, body: object, headers: Mapping[str, str]) -> httpx.Request:
        return httpx.Request(
            "GET" if body is None else "POST",
            self.url + path,
            headers={**self._headers, **headers},
            content=None if body is None else orjson.dumps(body),
            extensions=self._extensions,
        )

    async def _send(self, request: Callable[[], httpx.Request]) -> httpx.Response:
        try:
            try:
                return await self._transport.handle_async_request(request())
            except TRANSPORT_FAULTS:
                # Try once more. The engine may have just closed the idle connection, or connecting
                # may have timed out because this process was paused.
                return await self._transport.handle_async_request(request())
        except TRANSPORT_FAULTS as fault:
            raise EngineUnavailable("The engine cannot be reached.") from fault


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
    body = bytearray()
    try:
        async for chunk in response.aiter_raw():
            body += chunk
            if len(body) > MAX_DOCUMENT_BYTES:
                raise EngineFailed("The engine sent an oversized answer.")
        return body
    except TRANSPORT_FAULTS as fault:
        raise EngineFailed("The engine broke off its answer.") from fault
    finally:
        await response.aclose()

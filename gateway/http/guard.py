"""What every request passes first: it gets an id, and its origin and key are checked."""

import hmac
import ipaddress
import re
import secrets
from collections.abc import Awaitable, Callable, Collection

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.errors import REQUEST_ID, GatewayError, RequestError
from gateway.http.playground import tape_page
from gateway.http.tapes import TAPES, wants_html

ID_HEADERS = (b"x-request-id", b"request-id")  # as OpenAI's SDKs read it, and as Anthropic's do
_GUARDED = ("/v1", "/tokenize", "/detokenize")
_SAFE_ID = re.compile(r"[A-Za-z0-9_.:=-]{1,128}")
# A page's script sees no other headers than these, and the SDKs retry by them.
_EXPOSED = (*(name.decode() for name in ID_HEADERS), "x-should-retry", "retry-after-ms")


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        api_key: str | None,
        origins: Collection[str],
        refuse: Callable[[Scope, GatewayError], Response],
    ) -> None:
        self._app = app
        self._key = api_key and api_key.encode()
        self._origins = frozenset(origins)
        self._refuse = refuse
        # CORS comes before the key check: a preflight has no key, and a page has to read its 401.
        self._with_cors = CORSMiddleware(
            self._check,
            allow_origin_regex=".*",  # only requests from allowed origins reach it
            allow_methods=("*",),  # so that the routes refuse and log a wrong method
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=_EXPOSED,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        request_id = scope["request_id"] = request_id_of(headers)
        REQUEST_ID.set(request_id)
        scope["send_body"] = send  # no middleware changes a body, and each would cost every token

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                ids = [(name, request_id.encode()) for name in ID_HEADERS]
                message["headers"] = [*message["headers"], *ids]
            return send(message)

        app = self._with_cors if self._is_allowed(headers.get("origin")) else self._check
        await app(scope, receive, send_with_id)

    def _check(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        path, headers = scope["path"], Headers(scope=scope)
        if (error := self._objection(path, headers)) is None:
            return self._app(scope, receive, send)
        response = self._refuse(scope, error)
        # A link cannot carry the key, so a browser gets a page that asks for it.
        if error.status == 401 and path.startswith(TAPES) and wants_html(headers.get("accept", "")):
            response = tape_page().response(error.status)
        return response(scope, receive, send)

    def _objection(self, path: str, headers: Headers) -> RequestError | None:
        origin, host = headers.get("origin"), headers.get("host", "")
        if origin is not None and not (self._is_allowed(origin) or self._is_own(origin, host)):
            message = (
                f"Requests from the origin {origin[:200]!r} are refused. To admit that web page "
                "or app, name it with --allow-origin. To use the playground under a host name "
                "other than localhost, set --api-key."
            )
            return RequestError(message, None, "foreign_origin")
        if self._key and path.startswith(_GUARDED) and not _carries(headers, self._key):
            message = "The API key is missing or wrong. Send it as a Bearer token or x-api-key."
            return RequestError(message, None, "invalid_api_key")
        return None

    def _is_allowed(self, origin: str | None) -> bool:
        return origin is not None and not self._origins.isdisjoint((origin.lower(), "*"))

    def _is_own(self, origin: str, host: str) -> bool:
        if origin.partition("://")[2].lower() != host.lower() or not host:
            return False
        # Anybody can point a name of theirs at this address (DNS rebinding), so without a key
        # only a name that nobody else controls will do.
        name = re.sub(r":\d+$", "", host.lower()).strip("[]")
        return bool(self._key) or name == "localhost" or _is_address(name)


def request_id_of(headers: Headers) -> str:
    given = headers.get("x-request-id", "")
    return given if _SAFE_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"


def _carries(headers: Headers, key: bytes) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offers = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return any(hmac.compare_digest(offer.encode("latin-1"), key) for offer in offers)


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True

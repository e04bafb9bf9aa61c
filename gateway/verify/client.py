"""Talks Chat Completions to one server. Nothing is retried, and no redirect is followed."""

import codecs
import json
import os
import re
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any

import httpx

from gateway.verify.replies import ServerReply
from gateway.verify.tools import Json

_CONNECT_SECONDS = 10
_LINE_END = re.compile(rb"\r\n|\n|\r(?!\Z)")  # a last \r may be half of \r\n


class CannotVerify(Exception):
    """The run cannot start or go on. The message is one line for the user."""


def base_url(given: str) -> httpx.URL:
    """Takes a host and port, a base URL, or the whole URL of the route."""
    try:
        url = httpx.URL(given if "://" in given else f"http://{given}")
    except httpx.InvalidURL as error:
        raise CannotVerify(f"{given} is not a URL: {error}") from None
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise CannotVerify(f"{given} is not a URL such as http://127.0.0.1:8000/v1.")
    path = url.path.rstrip("/")
    return url.copy_with(path=path.removesuffix("/chat/completions") or "/" if path else "/v1")


class ChatServer:
    def __init__(self, url: str, model: str | None, key: str | None, timeout: float) -> None:
        if key and not (key.isascii() and key.isprintable()):
            raise CannotVerify("--api-key has a character that a header cannot hold.")
        self._base = base_url(url)
        self.url = str(self._base.copy_with(userinfo=b"", query=None))  # fit to be shown
        self.model = model
        self._is_model_chosen = model is not None
        self._listed: list[str] = []
        self._has_key, self._has_answered = bool(key), False
        self._http = httpx.AsyncClient(
            headers={"authorization": f"Bearer {key.strip()}"} if key else {},
            timeout=httpx.Timeout(timeout, connect=_CONNECT_SECONDS),
            # A server may close an idle connection just as it is used, which would be an error.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def connect(self, needs_model: bool) -> None:
        """See that the server is up, and find its model if none was named."""
        try:
            response = await self._http.get(self._route("models"))
        except httpx.RequestError as error:
            raise CannotVerify(f"{self.url} does not answer: {_cause(error)}") from None
        try:
            self._listed = [str(each["id"]) for each in response.json()["data"]]
        except (ValueError, LookupError, TypeError):
            self._listed = []
        if self.model is None and len(self._listed) == 1:
            self.model = self._listed[0]
        if self.model is None and needs_model:
            self._check_key(response)
            some = ", ".join(self._listed[:5]) + ", …" * (len(self._listed) > 5)
            found = (
                f"has several models ({some})" if some else f"lists no model at {response.url.path}"
            )
            raise CannotVerify(f"{self.url} {found}. Name one with --model.")

    async def ask(self, request: Json) -> list[ServerReply]:
        """A reply for each choice, or one that is an error."""
        body = json.dumps(request | {"model": self._model_for(request)})
        headers = {"content-type": "application/json"}
        route, request_id = self._route("chat/completions"), None
        try:
            async with self._http.stream("POST", route, content=body, headers=headers) as response:
                request_id = response.headers.get("x-request-id")
                replies = await self._read(response)
        except httpx.ConnectError as error:
            raise CannotVerify(f"{self.url} no longer answers: {_cause(error)}") from None
        except httpx.RequestError as error:
            replies = [ServerReply(error=f"no reply: {_cause(error)}")]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            replies = [ServerReply(error=f"not a Chat Completions reply: {error}")]
        for reply in replies:
            reply.request_id = request_id
        return replies

    def _route(self, name: str) -> httpx.URL:
        return self._base.copy_with(path=f"{self._base.path.rstrip('/')}/{name}")

    def _model_for(self, request: Json) -> object:
        """A saved request keeps its model if the server has it, unless one was named."""
        if not self._is_model_chosen and request.get("model") in self._listed:
            return request["model"]
        return self.model or request["model"]

    def _check_key(self, response: httpx.Response) -> None:
        if response.status_code in (401, 403):
            fault = "refuses the key" if self._has_key else "wants a key. Give it with --api-key"
            raise CannotVerify(f"{self.url} {fault} (HTTP {response.status_code}).")

    async def _read(self, response: httpx.Response) -> list[ServerReply]:
        if not response.is_success:
            await response.aread()
            error = f"HTTP {response.status_code}: {_error_in(response)}"
            if not self._has_answered:
                self._check_key(response)
                if response.status_code in (404, 405) or response.is_redirect:
                    raise CannotVerify(f"Check the URL and --model: {self.url} gives {error}")
            return [ServerReply(error=error)]
        self._has_answered = True
        replies: dict[int, ServerReply] = defaultdict(ServerReply)
        is_whole = not await _is_stream(response)
        usage = None
        async for data in _body(response) if is_whole else _events(response):
            if data == b"[DONE]":
                is_whole = True
                break
            chunk = json.loads(data)
            if chunk.get("error") or chunk.get("object") == "error":
                return [ServerReply(replies[0].message, error=_describe(chunk))]
            usage = chunk.get("usage") or usage
            for choice in chunk.get("choices") or ():
                replies[choice.get("index") or 0].add(choice)
        for reply in replies.values():
            reply.usage = usage
            _ = reply.content, reply.calls  # these raise for a message of the wrong shape
            if not is_whole and reply.finish_reason is None:
                reply.error = "the stream broke off"
        return list(replies.values()) or [
            ServerReply(error="" if is_whole else "the stream broke off")
        ]


async def _is_stream(response: httpx.Response) -> bool:
    """The SDKs read a stream under any content type, so a server may well send the wrong one."""
    if "text/event-stream" in response.headers.get("content-type", "").lower():
        return True
    return (await response.aread()).lstrip().startswith((b"data:", b"event:", b":"))


async def _body(response: httpx.Response) -> AsyncIterator[bytes]:
    yield await response.aread()


async def _events(response: httpx.Response) -> AsyncIterator[bytes]:
    """Each event's data. That of an `error` event is put in the form of an error chunk."""
    name, data = b"", list[bytes]()
    async for line in _lines(response):
        field, _, value = line.removeprefix(codecs.BOM_UTF8).strip().partition(b":")
        if field == b"data":
            data.append(value.strip())
        elif field == b"event":
            name = value.strip()
        elif not line.strip():
            if any(data):
                text = b"\n".join(data)
                yield _as_error(text) if name == b"error" else text
            name, data = b"", []


async def _lines(response: httpx.Response) -> AsyncIterator[bytes]:
    """Ends with a blank one. httpx's `aiter_lines` would split at U+2028, which text may hold."""
    rest = b""
    async for received in response.aiter_bytes():
        *lines, rest = _LINE_END.split(rest + received)
        for line in lines:
            yield line
    yield rest
    yield b""


def _as_error(data: bytes) -> bytes:
    try:
        error = json.loads(data)
    except ValueError:
        error = data.decode(errors="replace")
    return json.dumps({"object": "error", "error": error}).encode()


def _error_in(response: httpx.Response) -> str:
    if location := response.headers.get("location"):
        return f"moved to {location}"
    try:
        return _describe(response.json())
    except ValueError:
        return response.text.strip()[:200] or response.reason_phrase


def _describe(body: Any) -> str:
    match body:
        case {"error": error} | {"detail": error} if error:
            return _describe(error)
        case {"code": str(code), "message": str(message)}:
            return f"{code}: {message}"
        case {"message": str(message)} if message:
            return message
    return str(body)


def _cause(error: BaseException) -> str:
    if isinstance(error, httpx.ConnectTimeout):
        return f"no connection within {_CONNECT_SECONDS} s"
    if isinstance(error, httpx.TimeoutException):
        return "it was silent for all of --timeout"
    cause: BaseException | None = error
    while cause:  # httpx hides "Connection refused" behind "All connection attempts failed"
        if isinstance(cause, ConnectionError) and cause.errno:
            return os.strerror(cause.errno)
        cause = cause.__cause__ or cause.__context__
    return str(error) or type(error).__name__

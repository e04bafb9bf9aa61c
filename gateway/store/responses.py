"""Saves responses, and finds what a request refers to. The database is used only in threads.

A response's key is a digest of its id and its `cache_salt`, so one tenant cannot name another's.
An item's id contains the random part of its response's id, so items need no index.
"""

import asyncio
import hashlib
import logging
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import orjson

from gateway import limits
from gateway.apis.replies import dumps
from gateway.apis.responses.request import Recalled, as_items
from gateway.errors import RequestError, TurnError, prompt_too_long
from gateway.settings import Settings
from gateway.store.protocol import Column, Database, StoredRow
from parsers.json_text import TooManyObjects, json_bytes, read_json

log = logging.getLogger("burstgate")

TIMEOUT = 10  # seconds for one operation, its wait for a thread included

_ITEM_ID = re.compile(r"([a-z]+)_([0-9a-f]{32})[0-9a-f]{2,8}")
_INPUT_PREFIX = "item"  # of the id that an input item gets if it has none
_GONE = "It was deleted, expired or evicted, was never stored, or has another cache_salt."

_T = TypeVar("_T")


class ResponseStore:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self._largest_row = settings.store_max_bytes
        self._longest_history = settings.max_body_bytes  # as if the client had sent it all
        self._threads = ThreadPoolExecutor(database.threads, "store")

    async def recall(self, body: dict[str, Any]) -> Recalled:
        """What a request refers to. A request that refers to nothing does not use the database."""
        previous, items = body.get("previous_response_id"), body.get("input")
        items = items if isinstance(items, list) and len(items) <= limits.MESSAGES else []
        previous = previous if isinstance(previous, str) else ""  # validation refuses any other
        if not previous and not any(map(_referred_id, items)):
            return Recalled()
        return await self._run(self._recall, previous, items, body.get("cache_salt"))

    async def save(self, body: dict[str, Any], response: dict[str, Any]) -> None:
        await self._run(self._save, body, response)

    async def retrieve(self, id_: str, salt: str | None) -> bytes:
        """The response, as JSON."""
        return await self._run(self._retrieve, id_, salt)

    async def input_items(self, id_: str, salt: str | None) -> list[dict[str, Any]]:
        """All the items that a response was made from, those of earlier responses included."""
        return await self._run(self._input_items, id_, salt)

    async def delete(self, id_: str, salt: str | None) -> None:
        if not await self._run(self._database.delete, _key(id_, salt)):
            raise _no_response(id_)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._database.close()

    async def _run(self, function: Callable[..., _T], *arguments: object) -> _T:
        try:
            async with asyncio.timeout(TIMEOUT):
                return await asyncio.wrap_future(self._threads.submit(function, *arguments))
        except self._database.errors as error:
            log.warning("The store of responses failed: %s: %s", type(error).__name__, error)
            cause = "The store of responses does not work. A request with store: false needs none."
            raise TurnError("store_unavailable", cause) from None

    def _save(self, body: dict[str, Any], response: dict[str, Any]) -> None:
        id_, salt = response["id"], body.get("cache_salt")
        prefix = id_.replace("resp", _INPUT_PREFIX)
        items = [
            item if item.get("id") else {**item, "id": f"{prefix}{index:02x}"}
            for index, item in enumerate(as_items(body.get("input")) or ())
        ]
        previous = body.get("previous_response_id")
        row = StoredRow(
            _key(previous, salt) if previous else "",
            json_bytes(items),
            dumps(response["output"]),
            dumps({name: value for name, value in response.items() if name != "output"}),
        )
        if row.size() > self._largest_row:
            raise RequestError("store: the response is larger than --store-max-bytes.", "store")
        self._database.put(_key(id_, salt), row)

    def _retrieve(self, id_: str, salt: str | None) -> bytes:
        key = _key(id_, salt)
        envelope, output = self._database.get(key, "envelope"), self._database.get(key, "output")
        if envelope is None or output is None:
            raise _no_response(id_)
        return b"".join([envelope.removesuffix(b"}"), b',"output":', output, b"}"])

    def _recall(self, previous: str, items: list[Any], salt: object) -> Recalled:
        reader = _Reader(self._database, salt, self._longest_history)
        earlier = reader.history(previous, with_output=True) if previous else []
        if earlier is None:
            message = f"Previous response with id {previous[:80]!r} not found, or one before it."
            param = "previous_response_id"
            raise RequestError(f"{message} {_GONE}", param, "previous_response_not_found")
        return Recalled(earlier, reader.resolved(items), self._longest_history - reader.room)

    def _input_items(self, id_: str, salt: str | None) -> list[dict[str, Any]]:
        # The newest response adds its own input and output to a history that was within the limit.
        reader = _Reader(self._database, salt, 3 * self._longest_history)
        if (items := reader.history(id_, with_output=False)) is None:
            message = f"Response with id {id_[:80]!r} not found, or one before it. {_GONE}"
            raise RequestError(message, None, "not_found")
        return [_listed(item) for item in items]


class _Reader:
    """Reads one request's history, up to a number of bytes."""

    def __init__(self, database: Database, salt: object, room: int) -> None:
        self.room = room
        self._database = database
        self._salt = salt
        self._loaded: dict[tuple[str, Column], dict[str, Any]] = {}  # a response's items, by id
        self._seen = set[str]()

    def history(self, id_: str, *, with_output: bool) -> list[Any] | None:
        """The items of all earlier responses and this one's input, or None if any is missing."""
        rows = self._database.chain(_key(id_, self._salt), self.room)
        lists = [each for _, asked, output in reversed(rows) for each in (asked, _finished(output))]
        self._spend(sum(len(asked) + len(output) for _, asked, output in rows))
        if not rows or rows[-1][0]:
            return None
        try:
            return self.resolved(_items(lists if with_output else lists[:-1]))
        except RequestError as error:
            if error.code != "not_found":
                raise
            return None  # an item that an earlier request referred to has gone since

    def resolved(self, items: Iterable[Any]) -> list[Any]:
        """The items, with each reference replaced by the item that it names."""
        return [self._find(id_) or item if (id_ := _referred_id(item)) else item for item in items]

    def _find(self, id_: str) -> dict[str, Any] | None:
        """None for another server's reasoning, which no model here could read."""
        if not (parts := _ITEM_ID.fullmatch(id_)):
            if id_.startswith("rs_"):
                return None
            raise _no_item(id_)
        column: Column = "input" if parts[1] == _INPUT_PREFIX else "output"
        place = (_key(f"resp_{parts[2]}", self._salt), column)
        if place not in self._loaded:
            data = self._database.get(*place) or b"[]"
            self._spend(len(data))
            self._loaded[place] = {item["id"]: item for item in _items([data])}
        if (item := self._loaded[place].get(id_)) is None:
            raise _no_item(id_)
        if id_ in self._seen:  # a repeat adds to the prompt, though nothing more is read
            self._spend(len(json_bytes(item)))
        self._seen.add(id_)
        return dict(item)

    def _spend(self, size: int) -> None:
        self.room -= size
        if self.room < 0:
            raise prompt_too_long("its stored history is larger than --max-body-bytes.")


def _key(id_: str, salt: object) -> str:
    return hashlib.sha256(orjson.dumps([id_, str(salt or "")])).hexdigest()[:32]


def _referred_id(item: object) -> str | None:
    """The id in an `item_reference`, whose type may be left out."""
    if isinstance(item, dict) and isinstance(id_ := item.get("id"), str):
        kind = item.get("type")
        if kind == "item_reference" or not (kind or item.get("role")):
            return id_
    return None


def _finished(output: bytes) -> bytes:
    """A response's output, without the items that a failure has left open."""
    if b'"in_progress"' not in output:
        return output
    return json_bytes([item for item in _items([output]) if item["status"] != "in_progress"])


def _items(lists: Iterable[bytes]) -> list[Any]:
    """The items of several JSON lists, in one list."""
    joined = b",".join([each[1:-1] for each in lists if each != b"[]"])
    try:
        return list(read_json(b"[%b]" % joined, 2 * limits.NESTING, limits.OBJECTS))
    except TooManyObjects:
        raise prompt_too_long(f"it has more than {limits.OBJECTS:,} messages and parts.") from None


def _listed(item: dict[str, Any]) -> dict[str, Any]:
    """An input item in the full form that OpenAI lists, whatever short form was sent."""
    if item.get("role") and item.get("type") in (None, "message"):
        item = {**item, "type": "message"}
        if isinstance(text := item["content"], str):
            said = {"type": "output_text", "annotations": []}
            kind = said if item["role"] == "assistant" else {"type": "input_text"}
            item["content"] = [{**kind, "text": text}]
    return {"status": "completed", **item}


def _no_response(id_: str) -> RequestError:
    return RequestError(f"Response with id {id_[:80]!r} not found. {_GONE}", None, "not_found")


def _no_item(id_: str) -> RequestError:
    return RequestError(f"Item with id {id_[:80]!r} not found. {_GONE}", "input", "not_found")

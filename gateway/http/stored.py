"""The routes of a stored response. One made with a `cache_salt` needs that in the query."""

import asyncio
from typing import Any, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from gateway.errors import RequestError
from gateway.store.responses import ResponseStore
from parsers.chat.fields import Wire, refusal, validated
from parsers.json_text import json_bytes

RESPONSE = "/v1/responses/{id}"
INPUT_ITEMS = "/v1/responses/{id}/input_items"


class _Query(Wire):
    cache_salt: str | None = None
    stream: bool = False
    after: str | None = None
    limit: int = Field(default=20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


async def respond(store: ResponseStore | None, request: Request) -> Response:
    if store is None:
        raise RequestError("No responses are stored here: see --store.", None, "not_found")
    id_, query = request.path_params["id"], validated(_Query, dict(request.query_params))
    if query.stream:
        raise refusal("stream", "a stored response cannot be streamed again")
    if request.method == "DELETE":
        await store.delete(id_, query.cache_salt)
        body = json_bytes({"id": id_, "object": "response", "deleted": True})
    elif request.scope["path"].endswith(f"{id_}/input_items"):
        items = await store.input_items(id_, query.cache_salt)
        body = await asyncio.to_thread(_page, items, query)
    else:
        body = await store.retrieve(id_, query.cache_salt)
    return Response(body, headers={"cache-control": "no-store"}, media_type="application/json")


def _page(items: list[dict[str, Any]], query: _Query) -> bytes:
    seen = set[str]()
    for place, item in enumerate(items):
        while item["id"] in seen:  # clients may repeat an id, and `after` has to name one place
            item["id"] += f"_{place}"
        seen.add(item["id"])
    items = items if query.order == "asc" else items[::-1]
    starts = {None: 0, **{item["id"]: place for place, item in enumerate(items, 1)}}
    if query.after not in starts:
        raise refusal("after", "no input item has this id")
    rest = items[starts[query.after] :]
    data = rest[: query.limit]
    ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {}
    return json_bytes({"object": "list", "data": data, "has_more": len(rest) > len(data), **ends})

"""The routes."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.telemetry import TelemetryConfig
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Scope

from gateway.apis import chat, completions, messages, responses
from gateway.apis.protocol import Api
from gateway.errors import GatewayError, RequestError, TurnError, for_client, shutting_down
from gateway.http import stored
from gateway.http.endpoint import Endpoint, Gateway, error_response, json_response
from gateway.http.guard import Guard
from gateway.http.playground import pages
from gateway.http.tapes import TAPES, TapeRoute
from gateway.http.tokens import count_tokens, detokenize, input_tokens, tokenize
from gateway.models.registry import ServedModel
from gateway.tapes.backend import ReplayBackend

APIS: dict[str, Api] = {
    "/v1/chat/completions": chat,
    "/v1/responses": responses,
    "/v1/messages": messages,
    "/v1/completions": completions,
}
QUERIES: dict[str, Callable[..., dict[str, Any]]] = {
    "/v1/messages/count_tokens": count_tokens,
    "/v1/responses/input_tokens": input_tokens,
    "/tokenize": tokenize,
    "/detokenize": detokenize,
}


def create_app(gateway: Gateway) -> ASGIApp:
    # FastAPI's own telemetry would pass on exceptions' messages, which may quote a prompt.
    silent: TelemetryConfig = {"tracing": False, "metrics": False, "logs": False}
    app = FastAPI(openapi_url=None, redirect_slashes=False, telemetry=silent)
    registry, started = gateway.registry, int(time.time())
    for path, api in APIS.items():
        app.router.add_route(path, Endpoint(gateway, api), ["POST"])  # type: ignore[arg-type]

    def refuse(scope: Scope, error: GatewayError) -> Response:
        apis = (each for at, each in APIS.items() if scope["path"].startswith(at))
        return gateway.refuse(scope, next(apis, chat), error)

    def card(model: ServedModel) -> dict[str, object]:
        return {
            "id": model.name,
            "object": "model",
            "created": started,
            "owned_by": "burstgate",
            "parent": model.backend.name if model.lora else None,
            "max_model_len": model.backend.context_length,
            "burstgate": {
                "pictures": model.backend.images,
                "replay": isinstance(model.backend, ReplayBackend),
            },
            # The same again, as Anthropic's SDKs read it.
            "type": "model",
            "display_name": model.name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(started)),
            "lifecycle": "active",
            "max_input_tokens": model.backend.context_length,
        }

    async def query(request: Request) -> Response:
        path = request.scope["path"]
        try:
            async with contextlib.AsyncExitStack() as owned:
                return json_response(await gateway.admit(request, owned, QUERIES[path]))
        except ClientDisconnect:
            return Response(status_code=400)  # the client has gone, so this is never read
        except Exception as error:
            return refuse(request.scope, for_client(error))

    for path in QUERIES:
        app.router.add_route(path, query, ["POST"])

    async def stored_response(request: Request) -> Response:
        try:
            with gateway.admission.slot():
                return await stored.respond(gateway.store, request)
        except Exception as error:
            return refuse(request.scope, for_client(error))

    app.router.add_route(stored.RESPONSE, stored_response, ["GET", "DELETE"])
    app.router.add_route(stored.INPUT_ITEMS, stored_response, ["GET"])

    @app.get("/v1/models")
    async def list_models() -> Response:
        cards = [card(model) for model in registry.models()]
        return json_response({"object": "list", "data": cards, "has_more": False})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str, request: Request) -> Response:
        try:
            return json_response(card(await registry.resolve(name)))
        except GatewayError as error:
            api = messages if "anthropic-version" in request.headers else chat
            return gateway.refuse(request.scope, api, error)

    tapes = TapeRoute(gateway.sinks.kept)

    @app.api_route(TAPES + "{name}", methods=["GET", "HEAD"])
    async def get_tape(name: str, request: Request) -> Response:
        try:
            return await tapes.respond(name, request.headers.get("accept", ""))
        except Exception as error:
            return refuse(request.scope, for_client(error))

    for path, page in pages().items():
        app.router.add_route(path, page.show, ["GET"])

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "alive"})

    @app.get("/ready")
    async def ready() -> Response:
        if gateway.admission.draining:
            return error_response(chat, shutting_down())
        if not await registry.ready():
            return error_response(chat, TurnError("engine_unavailable", "No engine answers."))
        return json_response({"status": "ready"})

    @app.get("/metrics")
    async def metrics() -> Response:
        texts = await asyncio.gather(*(each.engine_metrics() for each in registry.backends))
        engines = {each.name: text for each, text in zip(registry.backends, texts, strict=True)}
        exposition = await asyncio.to_thread(gateway.sinks.metrics.exposition, engines)
        return Response(exposition, media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        code = "method_not_allowed" if error.status_code == 405 else "not_found"
        message = f"There is no {request.method} {path[:200]}."
        return refuse(request.scope, RequestError(message, None, code))

    return Guard(app, gateway.settings.api_key, gateway.settings.allow_origin, refuse)

"""The routes."""

import asyncio
import time

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from gateway.dialects import chat
from gateway.dialects.protocol import Dialect
from gateway.endpoint import Endpoint, Gateway, error_response, json_response
from gateway.errors import GatewayError, RequestError, TurnError, shutting_down
from gateway.guard import Guard

DIALECTS: dict[str, Dialect] = {
    "/v1/chat/completions": chat,
}


def create_app(gateway: Gateway) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    backend, started = gateway.backend, int(time.time())
    for path, dialect in DIALECTS.items():
        app.router.add_route(path, Endpoint(gateway, dialect), ["POST"])  # type: ignore[arg-type]

    def refuse(path: str, error: GatewayError) -> Response:
        dialect = next((each for at, each in DIALECTS.items() if path.startswith(at)), chat)
        return gateway.refuse(dialect, error)

    def model() -> dict[str, object]:
        return {
            "id": backend.name,
            "object": "model",
            "created": started,
            "owned_by": "burstgate",
            "max_model_len": backend.context_length,
        }

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [model()]})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        return json_response(model())  # a request may name any model

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "alive"})

    @app.get("/ready")
    async def ready() -> Response:
        if gateway.admission.draining:
            return error_response(chat, shutting_down())
        if not await backend.ready():
            return error_response(chat, TurnError("engine_unavailable", "No engine answers."))
        return json_response({"status": "ready"})

    @app.get("/metrics")
    async def metrics() -> Response:
        exposition = await asyncio.to_thread(gateway.metrics.exposition)
        return Response(exposition, media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        code = "method_not_allowed" if error.status_code == 405 else "not_found"
        return refuse(path, RequestError(f"There is no {request.method} {path[:200]}.", None, code))

    return Guard(app, gateway.settings.api_key, refuse)

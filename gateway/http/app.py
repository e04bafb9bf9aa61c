"""The routes."""

import asyncio
import time

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from gateway.dialects import chat, messages, responses
from gateway.dialects.protocol import Dialect
from gateway.errors import GatewayError, RequestError, TurnError, for_client, shutting_down
from gateway.http.body import decode_body
from gateway.http.endpoint import Endpoint, Gateway, error_response, json_response
from gateway.http.guard import Guard
from gateway.http.playground import playground
from gateway.request.tools import check_request

DIALECTS: dict[str, Dialect] = {
    "/v1/chat/completions": chat,
    "/v1/responses": responses,
    "/v1/messages": messages,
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
            # The same again, as Anthropic's SDKs read it.
            "type": "model",
            "display_name": backend.name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(started)),
            "lifecycle": "active",
            "max_input_tokens": backend.context_length,
        }

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        def count(data: bytes) -> int:
            asked = messages.read_count(decode_body(data))
            check_request(asked)
            return backend.count_tokens(asked)

        try:
            with gateway.admission.slot():
                tokens = await asyncio.to_thread(count, await gateway.body_of(request))
        except ClientDisconnect:
            return Response(status_code=400)  # nobody is left to read it
        except Exception as error:
            return gateway.refuse(messages, for_client(error))
        return json_response({"input_tokens": tokens})

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [model()], "has_more": False})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        return json_response(model())  # a request may name any model

    page, page_headers = playground()

    @app.get("/")
    async def show_playground() -> Response:
        return Response(page, headers=page_headers, media_type="text/html")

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
        engines = await backend.engine_metrics()
        exposition = await asyncio.to_thread(gateway.metrics.exposition, engines)
        return Response(exposition, media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        code = "method_not_allowed" if error.status_code == 405 else "not_found"
        return refuse(path, RequestError(f"There is no {request.method} {path[:200]}.", None, code))

    return Guard(app, gateway.settings.api_key, refuse)

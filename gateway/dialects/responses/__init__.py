"""OpenAI's Responses, with nothing stored."""

from typing import Any

from gateway.dialects.protocol import Writer
from gateway.dialects.responses.request import ResponsesRequest
from gateway.dialects.responses.tools import Toolbox
from gateway.dialects.responses.writer import ResponsesWriter, error_object
from gateway.dialects.wire import validated
from gateway.errors import GatewayError
from gateway.request.request import TurnRequest
from gateway.settings import Settings


def read(body: dict[str, Any], model: str, settings: Settings) -> tuple[TurnRequest, Writer]:
    request = validated(ResponsesRequest, body)
    toolbox = Toolbox(request.tools or ())
    order = request.order(toolbox)
    echo = {"model": model, "tools": toolbox.echo, **request.echo()}
    return order, ResponsesWriter(echo, toolbox.targets, request.wants_summary())


def error_body(error: GatewayError) -> dict[str, Any]:
    return {"error": error_object(error)}

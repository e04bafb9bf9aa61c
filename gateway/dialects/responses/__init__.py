"""OpenAI's Responses, with nothing stored."""

from typing import Any

import orjson

from gateway.dialects.protocol import Writer
from gateway.dialects.responses.request import ResponsesRequest
from gateway.dialects.responses.tools import Toolbox
from gateway.dialects.responses.writer import ResponsesWriter, error_object
from gateway.errors import GatewayError
from gateway.request.request import TurnRequest
from gateway.settings import Settings
from parsers.chat.fields import validated
from parsers.json_text import json_bytes


def read(body: dict[str, Any], model: str, settings: Settings) -> tuple[TurnRequest, Writer]:
    fields = validated(ResponsesRequest, body)
    toolbox = Toolbox(fields.tools or ())
    request = fields.turn_request(toolbox)
    echo = {"model": model, "tools": toolbox.echo, **fields.echo()}
    # Serialise these once for all events. `json_bytes` keeps integers beyond 64 bits.
    echo = {name: orjson.Fragment(json_bytes(value)) for name, value in echo.items()}
    return request, ResponsesWriter(echo, toolbox.targets, fields.wants_summary())


def read_count(body: dict[str, Any]) -> TurnRequest:
    """The request whose prompt `input_tokens` is asked to measure."""
    fields = validated(ResponsesRequest, body)
    return fields.turn_request(Toolbox(fields.tools or ()))


def error_body(error: GatewayError) -> dict[str, Any]:
    return {"error": error_object(error)}

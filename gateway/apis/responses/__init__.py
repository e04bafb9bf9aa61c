"""OpenAI's Responses."""

from typing import Any

import orjson

from gateway.apis.protocol import Writer
from gateway.apis.responses.request import Recalled, ResponsesRequest
from gateway.apis.responses.tools import Toolbox
from gateway.apis.responses.writer import ResponsesWriter, error_object
from gateway.errors import GatewayError
from gateway.request.request import TurnRequest
from gateway.settings import Settings
from parsers.chat.fields import validated
from parsers.json_text import json_bytes


def read(
    body: dict[str, Any], model: str, settings: Settings, recalled: Recalled | None = None
) -> tuple[TurnRequest, Writer]:
    """`recalled` is what the store has found for the request, or None if there is no store."""
    fields = validated(ResponsesRequest, body)
    toolbox = Toolbox(fields.tools or (), settings.strict_tools)
    request = fields.turn_request(toolbox, recalled)
    stored = recalled is not None and fields.store is not False
    echo = {"model": model, "tools": toolbox.echo, **fields.echo(stored)}
    # Serialise these once for all events. `json_bytes` keeps integers beyond 64 bits.
    echo = {name: orjson.Fragment(json_bytes(value)) for name, value in echo.items()}
    return request, ResponsesWriter(echo, toolbox.targets, fields.wants_summary(), stored)


def read_count(body: dict[str, Any], settings: Settings, recalled: Recalled | None) -> TurnRequest:
    """The request whose prompt `input_tokens` is asked to measure."""
    fields = validated(ResponsesRequest, body)
    return fields.turn_request(Toolbox(fields.tools or (), settings.strict_tools), recalled)


def error_body(error: GatewayError) -> dict[str, Any]:
    return {"error": error_object(error)}

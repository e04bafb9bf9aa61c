"""OpenAI's Chat Completions."""

from typing import Any

from gateway.apis.chat.detailed import DetailedWriter, Details
from gateway.apis.chat.request import ChatRequest
from gateway.apis.chat.writer import ChatWriter
from gateway.apis.protocol import Writer
from gateway.errors import GatewayError
from gateway.request.request import TurnRequest
from gateway.settings import Settings
from parsers.chat.fields import validated


def read(body: dict[str, Any], model: str, settings: Settings) -> tuple[TurnRequest, Writer]:
    fields = validated(ChatRequest, body)
    request = fields.turn_request()
    with_usage = bool(fields.stream_options and fields.stream_options.include_usage)
    chosen = fields.burstgate.reasoning_field if fields.burstgate else None
    field = chosen or settings.reasoning_field
    style = model, request.choices, field, with_usage, fields.custom_names(), fields.request_id
    details = fields.details()
    return request, ChatWriter(*style) if details == Details() else DetailedWriter(details, *style)


def error_body(error: GatewayError) -> dict[str, Any]:
    return {"error": error.to_wire()}

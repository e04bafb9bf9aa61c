"""OpenAI's Chat Completions."""

from typing import Any

from gateway.dialects.chat.request import ChatRequest
from gateway.dialects.chat.writer import ChatWriter
from gateway.dialects.protocol import Writer
from gateway.dialects.wire import validated
from gateway.errors import GatewayError
from gateway.request.request import TurnRequest
from gateway.settings import Settings


def read(body: dict[str, Any], model: str, settings: Settings) -> tuple[TurnRequest, Writer]:
    request = validated(ChatRequest, body)
    order = request.order()
    with_usage = bool(request.stream_options and request.stream_options.include_usage)
    field = request.burstgate.reasoning_field if request.burstgate else None
    return order, ChatWriter(model, order.choices, field or settings.reasoning_field, with_usage)


def error_body(error: GatewayError) -> dict[str, Any]:
    return {"error": error.to_wire()}

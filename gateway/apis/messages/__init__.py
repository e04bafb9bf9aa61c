"""Anthropic's Messages."""

from dataclasses import replace
from typing import Any

from gateway.apis.messages.request import CountRequest, MessagesRequest
from gateway.apis.messages.writer import MessagesWriter, error_event
from gateway.apis.protocol import Writer
from gateway.errors import GatewayError
from gateway.request.request import TurnRequest
from gateway.settings import Settings
from parsers.chat.fields import validated

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


def read(body: dict[str, Any], model: str, settings: Settings) -> tuple[TurnRequest, Writer]:
    fields = validated(MessagesRequest, body)
    omitted = fields.thinking is not None and fields.thinking.display == "omitted"
    request = replace(fields.turn_request(settings.strict_tools), hides_reasoning=omitted)
    return request, MessagesWriter(model, omits_thinking=omitted)


def read_count(body: dict[str, Any], settings: Settings) -> TurnRequest:
    """The request whose prompt `count_tokens` is asked to measure."""
    return validated(CountRequest, body).prompt_request(settings.strict_tools)


def error_body(error: GatewayError) -> dict[str, Any]:
    return error_event(error, _ERROR_TYPES.get(error.status))

"""OpenAI's Completions, with vLLM's further fields. A prompt is continued as plain text."""

from typing import Any

from gateway.apis.chat import error_body
from gateway.apis.completions.request import CompletionRequest, refuse_the_rest
from gateway.apis.completions.writer import CompletionWriter
from gateway.apis.protocol import Writer
from gateway.request.request import TurnRequest
from gateway.settings import Settings
from parsers.chat.fields import validated

__all__ = ["error_body", "read"]


def read(body: dict[str, Any], model: str, settings: Settings) -> tuple[TurnRequest, Writer]:
    refuse_the_rest(body)
    if settings.request_defaults.keys() & {"max_tokens", "max_completion_tokens"}:
        body = {"max_tokens": None, **body}  # the operator's default, and not the API's
    fields = validated(CompletionRequest, body)
    return fields.turn_request(), CompletionWriter(model, fields)

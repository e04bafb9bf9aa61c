"""Every error that a client can get.

GatewayError
├── RequestError   the request is at fault (4xx), and sending it again cannot help
└── TurnError      the model, an engine or the load is at fault, and a retry may well succeed
"""

import logging
import traceback
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from engine_adapter.errors import EngineError, EngineRefused, EngineStalled, EngineUnavailable
from parsers.conversation import PromptError

log = logging.getLogger("burstgate")

REQUEST_ID = ContextVar("request_id", default="no request")

RETRYABLE_STATUS = {
    "reasoning_without_output": 502,
    "reasoning_truncated": 502,
    "reasoning_loop": 502,
    "output_loop": 502,
    "empty_output": 502,
    "truncated_tool_call": 502,
    "malformed_tool_call": 502,
    "unknown_tool": 502,
    "invalid_output": 502,
    "unchecked_output": 502,
    "engine_failed": 502,
    "engine_unavailable": 503,
    "engine_timeout": 504,
    "store_unavailable": 503,
    "overloaded": 429,
    "shutting_down": 503,
    "internal_error": 500,
}
REQUEST_STATUS = {
    "invalid_request": 400,
    "context_length_exceeded": 400,
    "previous_response_not_found": 400,
    "invalid_api_key": 401,
    "foreign_origin": 403,
    "not_found": 404,
    "model_not_found": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "body_too_large": 413,
}


class GatewayError(Exception):
    retryable: bool
    type: str

    def __init__(self, code: str, message: str, status: int, param: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.status = status
        self.param = param
        self.tape: str | None = None  # the URL path of the failed turn's tape

    def to_wire(self) -> dict[str, Any]:
        return {
            "message": self.message,
            "type": self.type,
            "code": self.code,
            "param": self.param,
            "retryable": self.retryable,
            **({"tape": self.tape} if self.tape else {}),
        }

    def param_as(self, names: Mapping[str, str]) -> str | None:
        """`param`, translated by `names`, unless the message already begins with it."""
        if self.param is None or self.message.startswith(self.param):
            return self.param
        return names.get(self.param, self.param)

    def headers(self) -> dict[str, str]:
        if not self.retryable:
            return {"x-should-retry": "false"}
        # After bad output a retry can follow at once. Overload and lost engines need a moment.
        delay = "100" if self.status == 502 else "1000"
        return {"x-should-retry": "true", "retry-after-ms": delay}


class RequestError(GatewayError):
    retryable = False
    type = "invalid_request_error"

    def __init__(self, message: str, param: str | None, code: str = "invalid_request") -> None:
        super().__init__(code, message, REQUEST_STATUS[code], param)


class TurnError(GatewayError):
    retryable = True
    type = "server_error"

    def __init__(self, code: str, cause: str) -> None:
        # Some agents ignore `retryable` and look for the words "retry your request".
        super().__init__(code, f"{cause} Please retry your request.", RETRYABLE_STATUS[code])


def prompt_too_long(detail: str) -> RequestError:
    """Agents compact their history when they see this error's code, or its first words."""
    return RequestError(f"prompt is too long: {detail}", "messages", "context_length_exceeded")


def shutting_down() -> TurnError:
    return TurnError("shutting_down", "The gateway is shutting down.")


def for_client(error: BaseException, grammar_param: str = "tools") -> GatewayError:
    """Turn any exception into the error that the client gets."""
    match error:
        case GatewayError():
            return error
        case PromptError():
            return RequestError(error.message, error.param)
        case EngineRefused(fault="context"):
            return prompt_too_long(f"it does not fit the context. {error}")
        case EngineRefused(fault="grammar"):
            return RequestError(f"The engine cannot enforce this schema. {error}", grammar_param)
        case EngineRefused():
            return RequestError(str(error), error.param)
        case EngineUnavailable():
            return TurnError("engine_unavailable", _sentence("No engine is available", error))
        case EngineStalled():
            return TurnError("engine_timeout", _sentence("The engine stalled", error))
        case EngineError():
            return TurnError("engine_failed", _sentence("The engine failed", error))
    # The exception's own message is left out, because it may quote a prompt.
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("unexpected %s in %s\n%s", type(error).__name__, REQUEST_ID.get(), frames)
    return TurnError("internal_error", "The gateway failed, and has logged where.")


def _sentence(summary: str, error: EngineError) -> str:
    return f"{summary} ({str(error).rstrip('.')})."

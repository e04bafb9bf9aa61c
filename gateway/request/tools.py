"""Checks on the tools and schemas of a request, the same in every dialect."""

import re
from collections.abc import Sequence

from gateway import limits
from gateway.errors import RequestError
from gateway.request.request import TurnRequest
from parsers.caches import salted
from parsers.conversation import Requirements, Tool
from parsers.json_text import json_bytes
from parsers.schemas.checks import flaw

# Some format ends a name at each of these characters.
_NAME = re.compile(rf'[^\s\x00-\x1f"<>\\]{{1,{limits.TOOL_NAME}}}')


def check_request(request: TurnRequest, *, strict: bool = False) -> None:
    """Every declared tool is checked, since the prompt lists those that cannot be called too.

    Only a schema that is enforced can be refused. Any other is read as far as it can be.
    """
    check_names(request.conversation.tools, request.requirements)
    with salted(request.cache_salt):
        _check_schemas(request.conversation.tools, request.requirements, strict)


def _check_schemas(tools: Sequence[Tool], requirements: Requirements, strict: bool) -> None:
    for function in (tool["function"] for tool in tools):
        enforced = strict or requirements.strict or function.get("strict")
        if enforced and (why := flaw(function.get("parameters") or {})):
            message = f"The schema of the tool {function['name']!r} is invalid: {why}."
            raise RequestError(message, "tools")
    if requirements.answer_schema is not None and (why := flaw(requirements.answer_schema)):
        raise RequestError(f"The response format's schema is invalid: {why}.", "response_format")


def check_names(tools: Sequence[Tool], requirements: Requirements) -> None:
    if len(tools) > limits.TOOLS:
        raise RequestError(f"There are more than {limits.TOOLS} tools.", "tools")
    if len(json_bytes(tools)) > limits.ALL_SCHEMAS_BYTES:
        raise RequestError(f"The tools take more than {limits.ALL_SCHEMAS_BYTES:,} bytes.", "tools")
    seen = set()
    for tool in tools:
        function = tool["function"]
        name = function["name"]
        if not _NAME.fullmatch(name):
            raise RequestError(
                f"The tool name {name[:80]!r} must have 1 to {limits.TOOL_NAME} characters, and "
                "no spaces, quotes, backslashes or angle brackets.",
                "tools",
            )
        if name in seen:
            raise RequestError(f"Two tools are named {name!r}.", "tools")
        seen.add(name)
    if requirements.choice == "required" and not requirements.tools:
        raise RequestError("tool_choice requires a call, but there are no tools.", "tool_choice")
    if requirements.name not in (None, *seen):
        message = (
            f"tool_choice names {str(requirements.name)[:80]!r}, which is not among the tools."
        )
        raise RequestError(message, "tool_choice")

"""Sorts a reply into one of eight kinds, from the request and the reply alone."""

import functools
import json
from collections.abc import Iterator
from enum import StrEnum
from typing import Any, NoReturn

import jsonschema_rs

from gateway.verify.leaks import find_leak
from gateway.verify.replies import ServerReply
from gateway.verify.tools import Json


class ReplyKind(StrEnum):
    ANSWER = "answer"
    CALL = "call"
    OFF_SCHEMA = "off_schema"
    LENGTH = "length"
    ERROR = "error"
    EMPTY = "empty"
    LEAKED = "leaked"
    INVALID_CALL = "invalid_call"


BROKEN = (ReplyKind.EMPTY, ReplyKind.LEAKED, ReplyKind.INVALID_CALL)
# Finish reasons that tell a client of a failure.
_FAILED = ("error", "abort", "content_filter", "repetition", "insufficient_system_resource")


def judge(request: Json, reply: ServerReply) -> tuple[ReplyKind, str]:
    """The reply's kind, and what is wrong with it. Of several faults, the worst counts."""
    if reply.error:
        return ReplyKind.ERROR, reply.error
    if reply.finish_reason in _FAILED:
        return ReplyKind.ERROR, f"the finish reason is {reply.finish_reason}"
    if reply.finish_reason in ("length", "model_length"):
        return ReplyKind.LENGTH, "the token limit was reached"
    tools, calls = declared_tools(request), reply.calls
    for call in calls:
        if (name := call.get("name")) not in list(tools):
            return ReplyKind.INVALID_CALL, f"there is no tool {name}"
        if tools[name] is not None and arguments_of(call, tools[name]) is None:
            return ReplyKind.INVALID_CALL, f"the arguments of {name} are not a JSON object"
    may_look_like_a_call = request.get("tool_choice") == "none" or wants_json(request)
    if leak := find_leak(reply.content, () if may_look_like_a_call else tools, _given(request)):
        return ReplyKind.LEAKED, leak
    if not calls and not reply.content.strip():
        reasoned = reply.message.get("reasoning") or reply.message.get("reasoning_content")
        return ReplyKind.EMPTY, "there is only reasoning" if reasoned else "there is nothing"
    if not calls and reply.finish_reason == "tool_calls":
        return ReplyKind.INVALID_CALL, "the finish reason is tool_calls, but there is no call"
    for breach in _breaches(request, reply, tools):
        return ReplyKind.OFF_SCHEMA, breach
    return ReplyKind.CALL if calls else ReplyKind.ANSWER, ""


def declared_tools(request: Json) -> dict[str, Json | None]:
    """Each tool's schema by its name. A custom tool takes free text, and has None."""
    tools = request.get("tools") or ()
    functions = [tool["function"] for tool in tools if "function" in tool]
    functions += request.get("functions") or ()
    custom = {tool["custom"]["name"]: None for tool in tools if "custom" in tool}
    return {each["name"]: each.get("parameters") or {} for each in functions} | custom


def wants_json(request: Json) -> bool:
    return (request.get("response_format") or {}).get("type") in ("json_object", "json_schema")


def answer_schema(request: Json) -> Json:
    described = (request.get("response_format") or {}).get("json_schema")
    return (described.get("schema") or {}) if described else {"type": "object"}


def arguments_of(call: Json, schema: Json | None = None) -> Json | None:
    """None if they cannot be read. A tool with no parameters may be called with no text."""
    text = call.get("arguments")
    if not text and not (schema or {}).get("properties"):
        return {}
    try:
        arguments = _parse(text)
    except (TypeError, ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None


def misfit(value: object, schema: Json) -> str:
    """How the value breaks the schema, or nothing."""
    if (checker := validator(json.dumps(schema))) is None:
        return ""
    try:
        return next((error.message for error in checker.iter_errors(value)), "")
    except ValueError as error:  # half a surrogate pair, or nesting too deep
        return str(error)


@functools.lru_cache(maxsize=1024)
def validator(schema: str) -> jsonschema_rs.Validator | None:
    """None if this is not JSON Schema, or refers to another document, which is never fetched."""
    try:
        return jsonschema_rs.validator_for(json.loads(schema), offline=True)
    except (ValueError, jsonschema_rs.ReferencingError):
        return None


def _breaches(request: Json, reply: ServerReply, tools: dict[str, Json | None]) -> Iterator[str]:
    names = [call["name"] for call in reply.calls]
    for call in reply.calls:
        schema = tools[call["name"]]
        if schema and (fault := misfit(arguments_of(call, schema), schema)):
            yield f"{call['name']}: {fault}"
    match request.get("tool_choice"):
        case "none" if names:
            yield "tool_choice forbids a call"
        case "required" if not names:
            yield "tool_choice requires a call"
        case {"function": {"name": name}} if set(names) != {name}:
            yield f"tool_choice requires a call to {name}"
    if request.get("parallel_tool_calls") is False and len(names) > 1:
        yield "parallel_tool_calls forbids a second call"
    if wants_json(request) and not names and not reply.message.get("refusal"):
        try:
            if fault := misfit(_parse(reply.content), answer_schema(request)):
                yield f"the answer: {fault}"
        except (ValueError, RecursionError):
            yield "the answer is not JSON"


def _given(request: Json) -> str:
    """The text that the model was given, and so may repeat."""
    texts = []
    for message in request["messages"]:
        if message.get("role") != "assistant":
            content = message.get("content")
            parts = content if isinstance(content, list) else [content]
            texts += [part.get("text") if isinstance(part, dict) else part for part in parts]
    return "\n".join(text for text in texts if isinstance(text, str))


def _parse(text: Any) -> Any:
    return json.loads(text, parse_constant=_not_json)


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")

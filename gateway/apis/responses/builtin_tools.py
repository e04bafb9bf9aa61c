"""OpenAI's built-in tools that the client runs: tool search, the two shells and apply_patch.

OpenAI's models know these tools from training. Ours see each as a function named after its type,
and its calls and results are translated to and from that type's own items.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

import orjson

from gateway import limits
from parsers.chat.fields import Wire, arguments_text
from parsers.chat.tools import function_tool
from parsers.conversation import Tool
from parsers.json_text import json_bytes, read_json

# By tool type, the field of a call item that holds the function's arguments.
ARGUMENT_FIELDS = {
    "tool_search": "arguments",
    "shell": "action",
    "local_shell": "action",
    "apply_patch": "operation",
}

_TEXT, _TEXTS = {"type": "string"}, {"type": "array", "items": {"type": "string"}}
_TIMEOUT = {"timeout_ms": {"type": "integer"}}
_PATCH_TYPES = {"type": "string", "enum": ["create_file", "update_file", "delete_file"]}
# By tool type: a description, the parameters, and the required ones among those.
_FUNCTIONS: Mapping[str, tuple[str, dict[str, Any], list[str]]] = {
    "tool_search": ("Search for more tools.", {"query": _TEXT}, ["query"]),
    "shell": (
        "Run shell command lines, in order, and get their output.",
        {"commands": _TEXTS, **_TIMEOUT, "max_output_length": {"type": "integer"}},
        ["commands"],
    ),
    "local_shell": (
        "Run a program, given as its name and its arguments, and get its output.",
        {"command": _TEXTS, "working_directory": _TEXT, **_TIMEOUT},
        ["command"],
    ),
    "apply_patch": (
        "Create, update or delete one file. To create it, give each of its lines in diff, after a "
        "+. To update it, give hunks that each begin with the line @@. In a hunk, put a space "
        "before a line that stays, - before one to remove and + before one to add.",
        {"type": _PATCH_TYPES, "path": _TEXT, "diff": _TEXT},
        ["type", "path"],
    ),
}


class _Skill(Wire):
    name: str = ""
    description: str = ""
    path: str = ""


class _Environment(Wire):
    type: str
    skills: list[_Skill] | None = None


class BuiltinTool(Wire):
    type: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    execution: Literal["server", "client"] | None = None
    environment: _Environment | None = None

    def runs_in_client(self) -> bool:
        if self.type == "tool_search":
            return self.execution == "client"
        return self.environment is None or self.environment.type == "local"

    def function(self) -> Tool:
        about, properties, required = _FUNCTIONS[self.type]
        schema = {"type": "object", "properties": properties, "required": required}
        if self.type == "tool_search":
            about = self.description or about
            return function_tool(self.type, about, self.parameters or schema, strict=False)
        skills = (self.environment and self.environment.skills) or ()
        listed = [f"The skill {each.name} is at {each.path}. {each.description}" for each in skills]
        # Strict, because an SDK fails on an item of the wrong shape, and cannot tell the model.
        closed = {**schema, "additionalProperties": False}
        return function_tool(self.type, "\n".join([about, *listed]), closed, strict=True)


def call_fields(kind: str, arguments: str) -> dict[str, Any] | None:
    """The fields of a call's item, or None for forwarded arguments that are not an object."""
    value = None
    with suppress(ValueError):
        value = read_json(arguments or "{}", limits.NESTING)
    if not isinstance(value, dict):
        return None
    if kind == "local_shell":
        value |= {"type": "exec", "env": {}}
    elif kind == "apply_patch" and value.get("type") != "delete_file":
        value.setdefault("diff", "")
    fields = {"type": f"{kind}_call", ARGUMENT_FIELDS[kind]: orjson.Fragment(json_bytes(value))}
    return fields | {"execution": "client"} if kind == "tool_search" else fields


def past_arguments(kind: str, item: Mapping[str, Any]) -> str:
    """The arguments of a call item in the history, as the model would have written them."""
    value = item.get(ARGUMENT_FIELDS[kind])
    if isinstance(value, dict) and kind != "tool_search":
        known = _FUNCTIONS[kind][1]
        value = {key: each for key, each in value.items() if key in known and each is not None}
    return arguments_text(value)


def result_text(item: Mapping[str, Any]) -> str:
    """The output item of a shell or of apply_patch, as text for the model."""
    output = item.get("output")
    if isinstance(output, list):
        return "\n\n".join(map(_command_text, output))
    if item.get("status") == "failed":
        return f"Error: {arguments_text(output) or 'it failed.'}"
    return arguments_text(output) or "Done."


def _command_text(output: object) -> str:
    match output:
        case {"stdout": str(out), "stderr": str(errors), "outcome": {"exit_code": int(code)}}:
            ending = f"Exit code: {code}"
        case {"stdout": str(out), "stderr": str(errors), "outcome": {"type": "timeout"}}:
            ending = "The command timed out."
        case _:
            return arguments_text(output)
    return "\n".join(filter(None, [out, errors and f"stderr: {errors}", ending]))

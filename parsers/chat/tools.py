"""A request's tools, its `tool_choice` and its `response_format`."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from parsers.chat.fields import Wire, arguments_text, field_path, refusal, validated
from parsers.conversation import PromptError, Requirements, Tool
from parsers.schemas.checks import flaw

NAME_LENGTH = 256  # characters of a tool's name

# Each character that is excluded here ends a name in some format.
_NAME = re.compile(rf'[^\s\x00-\x1f"<>\\]{{1,{NAME_LENGTH}}}')
_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as text."}},
    "required": ["input"],
}


class _Function(Wire):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Kind(Wire):
    type: Literal["function", "custom"] = "function"


class _FunctionTool(Wire):
    function: _Function


class _Grammar(Wire):
    syntax: Literal["lark", "regex"]
    definition: str


class _Format(Wire):
    type: Literal["text", "grammar"]
    grammar: _Grammar | None = None


class _Custom(Wire):
    name: str
    description: str | None = None
    format: _Format | None = None


class _CustomTool(Wire):
    custom: _Custom


class _AllowedTools(Wire):
    mode: Literal["auto", "required"] = "auto"
    tools: list[dict[str, Any]]


class _JsonSchema(Wire):
    description: str | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")


class ResponseFormat(Wire):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")  # where llama.cpp has it

    def answer_schema(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        if self.json_schema is not None and self.json_schema.schema_ is not None:
            return described(self.json_schema.schema_, self.json_schema.description)
        if self.type == "json_schema" and self.schema_ is None:
            raise refusal("response_format.json_schema.schema", "Field required")
        return self.schema_ or {"type": "object"}


def read_tools(given: Iterable[Any]) -> list[Tool]:
    return [_tool(tool, "tools", index) for index, tool in enumerate(given)]


def read_requirements(
    tools: Sequence[Tool],
    tool_choice: object,
    parallel_tool_calls: bool | None,
    response_format: ResponseFormat | None,
) -> Requirements:
    requirements = Requirements(
        tools,
        parallel=parallel_tool_calls is not False,
        answer_schema=response_format.answer_schema() if response_format else None,
    )
    match tool_choice:
        case None:
            return requirements
        case "auto" | "required" | "none" as choice:
            return replace(requirements, choice=choice)
        case {"type": "allowed_tools", "allowed_tools": listed}:
            at = ("tool_choice", "allowed_tools")
            allowed = validated(_AllowedTools, listed, *at)
            chosen = (_tool(tool, *at, "tools", n) for n, tool in enumerate(allowed.tools))
            names = {tool["function"]["name"] for tool in chosen}
            return narrowed(requirements, names, allowed.mode)
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return replace(requirements, choice="required", name=name)
    reason = 'must be "auto", "required", "none", a function, a custom tool or allowed tools'
    raise refusal("tool_choice", reason)


def check_names(tools: Sequence[Tool], requirements: Requirements) -> None:
    seen = set()
    for tool in tools:
        function = tool["function"]
        name = function["name"]
        if not _NAME.fullmatch(name):
            raise PromptError(
                f"The tool name {name[:80]!r} must have 1 to {NAME_LENGTH} characters, and "
                "no spaces, quotes, backslashes or angle brackets.",
                "tools",
            )
        if name in seen:
            raise PromptError(f"Two tools are named {name!r}.", "tools")
        seen.add(name)
    if requirements.choice == "required" and not requirements.tools:
        raise PromptError("tool_choice requires a call, but there are no tools.", "tool_choice")
    if requirements.name not in (None, *seen):
        message = (
            f"tool_choice names {str(requirements.name)[:80]!r}, which is not among the tools."
        )
        raise PromptError(message, "tool_choice")


def check_schemas(tools: Sequence[Tool], requirements: Requirements, strict: bool = False) -> None:
    """Only a schema that is enforced can be refused. Any other is read as far as it can be."""
    for function in (tool["function"] for tool in tools):
        enforced = strict or requirements.strict or function.get("strict")
        if enforced and (why := flaw(function.get("parameters") or {})):
            message = f"The schema of the tool {function['name']!r} is invalid: {why}."
            raise PromptError(message, "tools")
    if requirements.answer_schema is not None and (why := flaw(requirements.answer_schema)):
        raise PromptError(f"The response format's schema is invalid: {why}.", "response_format")


def check_tool(tool: Tool, strict: bool) -> None:
    """Raises `PromptError` if a request with this tool would be refused."""
    check_names([tool], Requirements([tool]))
    check_schemas([tool], Requirements([tool]), strict)


def function_tool(
    name: str, description: str | None, parameters: Mapping[str, Any] | None, strict: bool | None
) -> Tool:
    function = {"name": name, "description": description, "parameters": parameters}
    stated = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": stated | ({"strict": True} if strict else {})}


def narrowed(
    requirements: Requirements, names: Collection[str], mode: Literal["auto", "required"]
) -> Requirements:
    """OpenAI's allowed tools. The prompt still lists all, so only a grammar keeps to these."""
    allowed = [tool for tool in requirements.tools if tool["function"]["name"] in names]
    if unknown := set(names) - {tool["function"]["name"] for tool in allowed}:
        raise refusal(
            "tool_choice", f"it allows {min(unknown)[:80]!r}, which is not among the tools"
        )
    return replace(requirements, tools=allowed, choice=mode)


def described(schema: dict[str, Any], description: str | None) -> dict[str, Any]:
    """A response format's schema with that format's description, for the model to read."""
    if not description:
        return schema
    own = schema.get("description")
    both = f"{description}\n\n{own}" if own and own != description else description
    return {"description": "", **schema} | {"description": both}


def refuse_input_schema(function: Mapping[str, Any], *at: str | int) -> None:
    """An OpenAI tool with its schema under Anthropic's or MCP's name would lose its parameters."""
    for name in ("input_schema", "inputSchema"):
        if function.get(name) and not function.get("parameters"):
            raise refusal(field_path(*at, name), "it belongs to another API, so use parameters")


def custom_tool(name: str, description: str | None, grammar: str | None) -> Tool:
    """A custom tool takes free text. The model sees it as a function of one string."""
    notes = [description, grammar and f"The input follows this grammar:\n{grammar}"]
    return function_tool(name, "\n\n".join(filter(None, notes)) or None, _FREE_TEXT, False)


def custom_arguments(text: str) -> str:
    return arguments_text({"input": text})


def _tool(tool: dict[str, Any], *at: str | int) -> Tool:
    if validated(_Kind, tool, *at).type == "custom":
        custom = validated(_CustomTool, tool, *at).custom
        grammar = custom.format.grammar if custom.format else None
        if custom.format and custom.format.type == "grammar" and grammar is None:
            raise refusal(field_path(*at, "custom", "format", "grammar"), "Field required")
        return custom_tool(custom.name, custom.description, grammar.definition if grammar else None)
    # Keep the client's order of keys, because templates print the tool as JSON.
    function = validated(_FunctionTool, tool, *at).function.model_dump(exclude_none=True)
    refuse_input_schema(tool["function"], *at, "function")
    ordered = {key: function[key] for key in tool["function"] if key in function}
    return {"type": "function", "function": ordered}

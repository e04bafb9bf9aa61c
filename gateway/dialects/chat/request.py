"""A Chat Completions request, and the turn request that it stands for."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from gateway import limits
from gateway.dialects.chat.detailed import Details
from gateway.dialects.chat.history import read_messages
from gateway.dialects.chat.thinking import ThinkingFields
from gateway.dialects.custom_tools import custom_tool
from gateway.dialects.wire import (
    Bias,
    Stops,
    StreamOptions,
    TokenCount,
    Wire,
    described,
    field_path,
    narrowed,
    only_hosted,
    refusal,
    refuse_input_schema,
    validated,
    with_held_calls,
)
from gateway.request.request import TurnRequest
from parsers.conversation import Conversation, Requirements, Tool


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


class _ResponseFormat(Wire):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    def answer_schema(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None or self.json_schema.schema_ is None:
            raise refusal("response_format.json_schema.schema", "Field required")
        return described(self.json_schema.schema_, self.json_schema.description)


class ChatRequest(ThinkingFields):
    messages: list[Any] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = Field(default=None, max_length=limits.TOOLS)
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    response_format: _ResponseFormat | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    n: int | None = Field(default=None, ge=1, le=limits.CHOICES)
    stop: Stops = Field(default_factory=list)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(default=None, ge=0, le=limits.TOP_LOGPROBS)
    logit_bias: Bias | None = None
    stream_options: StreamOptions | None = None
    include_stop_str_in_output: bool | None = None
    return_token_ids: bool | None = None
    return_prompt_text: bool | None = None
    request_id: str | None = Field(default=None, max_length=256)
    web_search_options: Any = None
    modalities: list[str] | None = None
    audio: Any = None
    functions: Any = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    def turn_request(self) -> TurnRequest:
        if self.audio:
            raise refusal("audio", "only text is supported")
        if set(self.modalities or ()) - {"text"}:
            raise refusal("modalities", "only text is supported")
        if self.functions:
            raise refusal("functions", "this old field is not supported; use tools")
        if self.top_logprobs and not self.logprobs:
            raise refusal("top_logprobs", "it needs logprobs to be true")
        sampling = self.sampling()
        if self.logprobs:
            sampling["logprobs"] = self.top_logprobs or 0
        if self.logit_bias:
            sampling["logit_bias"] = self.logit_bias
        tools = [_tool(tool, "tools", index) for index, tool in enumerate(self.tools or ())]
        if self.web_search_options is not None and not tools:
            raise only_hosted("web_search_options", ["web_search"])
        requirements, asked = self._requirements(tools), self.thinking_options()
        conversation = self.conversation(
            read_messages(self.messages),
            tools,
            effort=asked.effort,
            thinking=asked.on,
            options=asked.template_options,
        )
        conversation = replace(conversation, continues=self._continues(conversation))
        request = self.plain_request(conversation, requirements)
        if self.custom_names():  # a chunk has no field for a part of a custom call's input
            request = with_held_calls(request)
        return replace(
            request,
            sampling=sampling,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            thinking_budget=asked.budget,
            stop=self.stop,
            choices=self.n or 1,
        )

    def details(self) -> Details:
        if self.return_token_ids and self.hides_reasoning():
            raise refusal("return_token_ids", "the ids would reveal the reasoning that is left out")
        if self.include_stop_str_in_output and self.stop_token_ids:
            raise refusal("include_stop_str_in_output", "a stop token's text is never sent")
        options = self.stream_options or StreamOptions()
        return Details(
            no_reasoning=self.hides_reasoning(),
            token_ids=bool(self.return_token_ids),
            prompt_text=bool(self.return_prompt_text),
            stop_string=bool(self.include_stop_str_in_output),
            running_usage=bool(options.include_usage and options.continuous_usage_stats),
        )

    def custom_names(self) -> frozenset[str]:
        """The names of the custom tools. Call this only after the tools have been validated."""
        tools = self.tools or ()
        return frozenset(tool["custom"]["name"] for tool in tools if tool.get("type") == "custom")

    def _continues(self, conversation: Conversation) -> bool:
        continues = bool(self.continue_final_message)
        if self.add_generation_prompt is continues:
            reason = "it has to be false with continue_final_message, and true without"
            raise refusal("add_generation_prompt", reason)
        if continues and conversation.messages[-1].role != "assistant":
            raise refusal("continue_final_message", "the last message has to be the assistant's")
        return continues

    def _requirements(self, tools: list[Tool]) -> Requirements:
        requirements = Requirements(
            tools,
            parallel=self.parallel_tool_calls is not False,
            answer_schema=self.response_format.answer_schema() if self.response_format else None,
        )
        match self.tool_choice:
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

"""A Messages request, and the turn request that it stands for."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from gateway import limits
from gateway.dialects.messages.history import Blocks, read_messages, read_system
from gateway.dialects.wire import (
    Effort,
    SharedFields,
    Stops,
    TokenCount,
    Wire,
    function_tool,
    only_hosted,
    refusal,
    validated,
)
from gateway.errors import RequestError
from gateway.request.request import TurnRequest
from parsers.conversation import Requirements, Tool

_LEAST_THINKING = 1024  # tokens: Anthropic's smallest thinking budget


class _Kind(Wire):
    type: str | None = None


class _Tool(Wire):
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None


class _ToolChoice(Wire):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Wire):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0, lt=1 << 63)
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None


class _Format(Wire):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class _OutputConfig(Wire):
    effort: Effort | None = None
    format: _Format | None = None


class _Thread(Wire):
    previous_message_id: str | None = None


class CountRequest(SharedFields):
    """The fields that shape the prompt."""

    messages: list[Any] = Field(min_length=1)
    system: Blocks | None = None
    tools: list[Any] | None = Field(default=None, max_length=limits.TOOLS)
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # where `output_config.format` stood in its beta
    thread: _Thread | None = None
    mcp_servers: Any = None

    def prompt_request(self) -> TurnRequest:
        if self.thread and self.thread.previous_message_id:
            message = "thread: this server stores nothing, so send the whole history in messages."
            raise RequestError(message, "thread", "not_found")
        messages = [*read_system(self.system or ()), *read_messages(self.messages)]
        if not messages:
            raise refusal("messages", "there is no message to answer")
        config = self.output_config or _OutputConfig()
        requirements = self._requirements(config.format or self.output_format)
        conversation = self.conversation(
            messages,
            requirements.tools,
            effort=config.effort,
            thinking=None if self.thinking is None else self.thinking.type != "disabled",
        )
        continues = self.messages[-1]["role"] == messages[-1].role == "assistant"
        return self.plain_request(replace(conversation, continues=continues), requirements)

    def _requirements(self, answer: _Format | None) -> Requirements:
        choice = self.tool_choice or _ToolChoice()
        requirements = Requirements(
            self._tools(),
            parallel=not choice.disable_parallel_tool_use,
            answer_schema=None if answer is None else answer.schema_,
        )
        match choice.type:
            case "any":
                return replace(requirements, choice="required")
            case "tool" if choice.name is None:
                raise refusal("tool_choice.name", "Field required")
            case "tool":
                return replace(requirements, choice="required", name=choice.name)
        return replace(requirements, choice=choice.type)

    def _tools(self) -> list[Tool]:
        """Those with a type of their own are skipped: only Anthropic has their schemas."""
        tools, skipped = [], []
        for index, tool in enumerate(self.tools or ()):
            kind = validated(_Kind, tool, "tools", index).type
            if kind is None or kind in ("custom", "function"):
                tools.append(validated(_Tool, tool, "tools", index))
            else:
                skipped.append(kind)
        if skipped and not tools:
            raise only_hosted("tools", skipped)
        if self.mcp_servers and not tools:
            raise only_hosted("mcp_servers", ["mcp"])
        return [function_tool(t.name, t.description, t.input_schema, t.strict) for t in tools]


class MessagesRequest(CountRequest):
    max_tokens: TokenCount
    stop_sequences: Stops = Field(default_factory=list)

    def turn_request(self) -> TurnRequest:
        request = self.prompt_request()
        if self._has_no_room_to_think(request):
            conversation = replace(request.conversation, thinking=False, only_by_switch=True)
            request = replace(request, conversation=conversation)
        if request.thinking_budget is None and self.thinking and self.thinking.type != "disabled":
            request = replace(request, thinking_budget=self.thinking.budget_tokens)
        return replace(
            request, max_tokens=self.max_tokens, stop=self.stop_sequences, parses_arguments=True
        )

    def _has_no_room_to_think(self, request: TurnRequest) -> bool:
        """At Anthropic a short request never thinks, so its client has left no tokens for that."""
        conversation = request.conversation
        unasked = conversation.thinking is None and request.thinking_budget is None
        return unasked and self.max_tokens < _LEAST_THINKING and not conversation.continues

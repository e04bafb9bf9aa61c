"""A Messages request, and the turn request that it stands for."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from gateway import limits
from gateway.apis.messages.history import Blocks, read_messages, read_system
from gateway.apis.messages.tools import Toolset
from gateway.apis.wire import (
    Effort,
    SharedFields,
    Stops,
    TokenCount,
    keep_reasoning,
    only_hosted,
)
from gateway.errors import RequestError
from gateway.request.request import TurnRequest
from parsers.caches import salted
from parsers.chat.fields import Wire, refusal
from parsers.conversation import Message, Requirements, Tool

_LEAST_THINKING = 1024  # tokens: Anthropic's smallest thinking budget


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


class _Keep(Wire):
    type: str = "thinking_turns"
    value: int = Field(default=1, ge=0)


class _Edit(Wire):
    type: str
    keep: _Keep | Literal["all"] | None = None


class _ContextManagement(Wire):
    edits: list[_Edit] | None = None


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
    context_management: _ContextManagement | None = None
    max_tokens: TokenCount | None = None

    def prompt_request(self, strict_tools: bool) -> TurnRequest:
        if self.thread and self.thread.previous_message_id:
            message = "thread: this server stores nothing, so send the whole history in messages."
            raise RequestError(message, "thread", "not_found")
        toolset = Toolset(self.tools or (), strict_tools)
        with salted(self.cache_salt):
            history, effort = read_messages(self.messages, toolset)
        if toolset.hosted and not toolset.known:
            raise only_hosted("tools", toolset.hosted)
        if self.mcp_servers and not toolset.known:
            raise only_hosted("mcp_servers", ["mcp"])
        messages = self._edited([*read_system(self.system or ()), *history])
        if not messages:
            raise refusal("messages", "there is no message to answer")
        config = self.output_config or _OutputConfig()
        requirements = self._requirements(toolset.tools, config.format or self.output_format)
        conversation = self.conversation(
            messages,
            requirements.tools,
            effort=effort or config.effort,
            thinking=None if self.thinking is None else self.thinking.type != "disabled",
        )
        continues = self.messages[-1]["role"] == messages[-1].role == "assistant"
        # At Anthropic a short request never thinks, so its client has left no tokens for that.
        is_short = self.max_tokens is not None and self.max_tokens < _LEAST_THINKING
        unasked = conversation.thinking is None and self.thinking_token_budget is None
        if is_short and unasked and not continues:
            conversation = replace(conversation, thinking=False, only_by_switch=True)
        return self.plain_request(replace(conversation, continues=continues), requirements)

    def _requirements(self, tools: list[Tool], answer: _Format | None) -> Requirements:
        choice = self.tool_choice or _ToolChoice()
        requirements = Requirements(
            tools,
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

    def _edited(self, messages: list[Message]) -> list[Message]:
        """The history after the edits that `context_management` asks for."""
        edits = self.context_management.edits if self.context_management else None
        turns = len(messages) + 1
        for index, edit in enumerate(edits or ()):
            if not edit.type.startswith("clear_thinking_"):
                reason = f"{edit.type[:80]!r} is not supported; shorten the history in the client"
                raise refusal(f"context_management.edits[{index}]", reason)
            if isinstance(keep := edit.keep or _Keep(), _Keep) and keep.type != "all":
                turns = min(turns, max(keep.value, 1))
        if turns > len(messages):
            return messages
        # An unanswered question begins a turn, but that turn has no thinking to count.
        return keep_reasoning(messages, turns + (messages[-1].role == "user"))


class MessagesRequest(CountRequest):
    max_tokens: TokenCount
    stop_sequences: Stops = Field(default_factory=list)

    def turn_request(self, strict_tools: bool) -> TurnRequest:
        request = self.prompt_request(strict_tools)
        if request.thinking_budget is None and self.thinking and self.thinking.type != "disabled":
            request = replace(request, thinking_budget=self.thinking.budget_tokens)
        return replace(
            request, max_tokens=self.max_tokens, stop=self.stop_sequences, parses_arguments=True
        )

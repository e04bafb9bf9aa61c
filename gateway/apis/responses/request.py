"""A Responses request, and the turn request that it stands for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from gateway import limits
from gateway.apis.responses.builtin_tools import ARGUMENT_FIELDS
from gateway.apis.responses.history import ItemReader, TextFormat, TextOptions
from gateway.apis.responses.tools import Toolbox, ToolReference
from gateway.apis.wire import (
    Effort,
    OpenAIFields,
    TokenCount,
    keep_reasoning,
    only_hosted,
    with_held_calls,
)
from gateway.request.request import TurnRequest
from parsers.caches import salted
from parsers.chat.fields import Wire, arguments_text, refusal, validated
from parsers.chat.tools import narrowed
from parsers.conversation import Message, Requirements

_UNSUPPORTED = {
    "conversation": "use previous_response_id",
    "prompt": "send its text in instructions",
    "background": "stream the response instead",
}


@dataclass(frozen=True, slots=True)
class Recalled:
    """What the store has found for a request."""

    earlier: Sequence[Any] = ()  # the items that `previous_response_id` stands for
    input: Sequence[Any] = ()  # the request's items, references resolved, if the store was read
    size: int = 0  # bytes that were read


class _ReasoningOptions(Wire):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None  # its older name
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    experimental: dict[str, Any] | None = None


class _AllowedTools(Wire):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ToolReference]


def as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesRequest(OpenAIFields):
    input: Annotated[list[Any], BeforeValidator(as_items)] | None = None
    instructions: str | None = None
    tools: list[Any] | None = Field(default=None, max_length=limits.TOOLS)
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: _ReasoningOptions | None = None
    max_output_tokens: TokenCount | None = None
    truncation: Literal["auto", "disabled"] | None = None
    include: list[str] | None = None
    top_logprobs: int | None = Field(default=None, ge=0, le=limits.TOP_LOGPROBS)
    metadata: dict[str, Any] | None = None
    max_tool_calls: int | None = Field(default=None, ge=0)  # limits hosted tools, and none runs
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    store: bool | None = None
    previous_response_id: str | None = None
    conversation_: Any = Field(default=None, alias="conversation")
    prompt: Any = None
    background: Any = None

    def turn_request(self, toolbox: Toolbox, recalled: Recalled | None) -> TurnRequest:
        """`recalled` is None if the gateway has no store."""
        stated = self.model_dump(include={*_UNSUPPORTED, "conversation_"}, by_alias=True)
        for name, advice in _UNSUPPORTED.items():
            if stated[name]:
                raise refusal(name, f"it is not supported, so {advice}")
        if self.previous_response_id and recalled is None:
            reason = "this gateway stores nothing (see --store), so send the whole history in input"
            raise refusal("previous_response_id", reason)
        recalled = recalled or Recalled()
        options = self.reasoning or _ReasoningOptions()
        if options.experimental:
            raise refusal("reasoning.experimental", "it is not supported")
        items = ItemReader(toolbox)
        with salted(self.cache_salt):
            messages = items.read(recalled.earlier, recalled.input or self.input or ())
        if options.context == "current_turn":
            messages = keep_reasoning(messages, 1)
        if self.instructions:
            messages.insert(0, Message("system", self.instructions))
        if not messages:
            raise refusal("input", "there is no message to answer")
        if toolbox.hosted and not toolbox.targets:
            raise only_hosted("tools", toolbox.hosted)
        requirements = self._requirements(toolbox, items.format or self._format())
        effort = items.effort or options.effort
        conversation = self.conversation(messages, toolbox.tools, effort=effort)
        sampling = self.sampling()
        if self.top_logprobs or "message.output_text.logprobs" in (self.include or ()):
            sampling["logprobs"] = self.top_logprobs or 0
        request = self.plain_request(conversation, requirements)
        if any(target.type in ARGUMENT_FIELDS for target in toolbox.targets.values()):
            request = with_held_calls(request)  # their items have no event for a part of a call
        return replace(
            request,
            sampling=sampling,
            max_tokens=self.max_output_tokens,
            stop=self.stop,
            truncates=self.truncation == "auto",
            question=items.question,
        )

    def wants_summary(self) -> bool:
        options = self.reasoning or _ReasoningOptions()
        return (options.summary or options.generate_summary or "none") != "none"

    def echo(self, stored: bool) -> dict[str, Any]:
        """The settings that a response repeats. Open Responses requires each, even as null."""
        text_format = self._format().model_dump(by_alias=True, exclude_none=True)
        if text_format["type"] == "json_schema":
            text_format = {"name": "answer", "description": None, "strict": False} | text_format
        choice = self.tool_choice or "auto"
        if isinstance(choice, dict) and choice["type"] == "allowed_tools":
            choice = {"mode": "auto", **choice}
        return {
            # Whoever knows a stored response's id can read it, so no client may choose that id.
            **({"id": self.request_id} if self.request_id and not stored else {}),
            "instructions": self.instructions,
            "tool_choice": choice,
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "text": {"format": text_format},
            "reasoning": {
                "effort": self.reasoning.effort if self.reasoning else None,
                "summary": "detailed" if self.wants_summary() else None,
            },
            "max_output_tokens": self.max_output_tokens,
            "max_tool_calls": self.max_tool_calls,
            "top_logprobs": self.top_logprobs or 0,
            "prompt_cache_key": self.prompt_cache_key,
            "safety_identifier": self.safety_identifier,
            "metadata": {key: arguments_text(each) for key, each in (self.metadata or {}).items()},
            "previous_response_id": self.previous_response_id or None,
            "store": stored,
            "background": False,
            "service_tier": "default",
            "truncation": self.truncation or "disabled",
        }

    def _format(self) -> TextFormat:
        return (self.text and self.text.format) or TextFormat(type="text")

    def _requirements(self, toolbox: Toolbox, answer: TextFormat) -> Requirements:
        requirements = Requirements(
            toolbox.tools,
            parallel=self.parallel_tool_calls is not False,
            answer_schema=answer.answer_schema(),
        )
        match self.tool_choice:
            case None:
                return requirements
            case "auto" | "required" | "none" as choice:
                return replace(requirements, choice=choice)
            case {"type": "allowed_tools"}:
                allowed = validated(_AllowedTools, self.tool_choice, "tool_choice")
                return narrowed(requirements, _names(allowed.tools, toolbox), allowed.mode)
            case {"type": "function" | "custom", "name": str()}:
                name = validated(ToolReference, self.tool_choice, "tool_choice").flat_name()
                return replace(requirements, choice="required", name=name)
            case {"type": str(kind)} if kind in ARGUMENT_FIELDS:
                return replace(requirements, choice="required", name=kind)
        reason = 'must be "auto", "required", "none", a function, a custom tool or allowed tools'
        raise refusal("tool_choice", f"{reason}; hosted tools are not available")


def _names(listed: list[ToolReference], toolbox: Toolbox) -> set[str]:
    """The names that `allowed_tools` lists, without hosted tools and withdrawn ones."""
    targets = toolbox.targets
    namespaces = {each.name for each in listed if each.type == "namespace"}
    if unknown := namespaces - {target.namespace for target in targets.values()}:
        raise refusal("tool_choice", f"no tool is in the namespace {min(unknown)[:80]!r}")
    members = {name for name, target in targets.items() if target.namespace in namespaces}
    kinds = {"function", "custom", *ARGUMENT_FIELDS} - set(toolbox.hosted)
    withdrawn = targets.keys() - {tool["function"]["name"] for tool in toolbox.tools}
    return (members | {each.flat_name() for each in listed if each.type in kinds}) - withdrawn

"""A Responses request, and the turn request that it stands for."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from gateway import limits
from gateway.dialects.responses.history import read_items
from gateway.dialects.responses.tools import Toolbox, flat_name
from gateway.dialects.wire import (
    Bias,
    Effort,
    SharedFields,
    Stops,
    TokenCount,
    Wire,
    arguments_text,
    narrowed,
    only_hosted,
    refusal,
    validated,
)
from gateway.request.request import TurnRequest
from parsers.conversation import Message, Requirements

_NEEDS_STORAGE = {
    "previous_response_id": "send the whole history in input",
    "conversation": "send the whole history in input",
    "prompt": "send its text in instructions",
    "background": "stream the response instead",
}


class _Format(Wire):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None

    def answer_schema(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.schema_ is None:
            raise refusal("text.format.schema", "Field required")
        return self.schema_


class _TextOptions(Wire):
    format: _Format | None = None


class _ReasoningOptions(Wire):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed", "none"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None  # its older name


class _Named(Wire):
    type: str = "function"
    name: str = ""
    namespace: str | None = None


class _AllowedTools(Wire):
    mode: Literal["auto", "required"] = "auto"
    tools: list[_Named]


def _as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesRequest(SharedFields):
    input: Annotated[list[Any], BeforeValidator(_as_items)] | None = None
    instructions: str | None = None
    tools: list[Any] | None = Field(default=None, max_length=limits.TOOLS)
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    text: _TextOptions | None = None
    reasoning: _ReasoningOptions | None = None
    max_output_tokens: TokenCount | None = None
    include: list[str] | None = None
    top_logprobs: int | None = Field(default=None, ge=0, le=limits.TOP_LOGPROBS)
    metadata: dict[str, Any] | None = None
    max_tool_calls: int | None = Field(default=None, ge=0)  # of hosted tools, so it always holds
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    stop: Stops = Field(default_factory=list)  # vLLM adds this and the next two
    logit_bias: Bias | None = None
    request_id: str | None = Field(default=None, max_length=256)
    previous_response_id: Any = None
    conversation_: Any = Field(default=None, alias="conversation")
    prompt: Any = None
    background: Any = None

    def turn_request(self, toolbox: Toolbox) -> TurnRequest:
        stated = self.model_dump(include={*_NEEDS_STORAGE, "conversation_"}, by_alias=True)
        for name, advice in _NEEDS_STORAGE.items():
            if stated[name]:
                raise refusal(name, f"this server stores nothing, so {advice}")
        messages = read_items(self.input or (), toolbox)
        if self.instructions:
            messages.insert(0, Message("system", self.instructions))
        if not messages:
            raise refusal("input", "there is no message to answer")
        if toolbox.skipped and not toolbox.tools:
            raise only_hosted("tools", toolbox.skipped)
        requirements = self._requirements(toolbox)
        conversation = self.conversation(
            messages,
            toolbox.tools,
            effort=self.reasoning.effort if self.reasoning else None,
        )
        sampling = self.sampling()
        if self.top_logprobs or "message.output_text.logprobs" in (self.include or ()):
            sampling["logprobs"] = self.top_logprobs or 0
        if self.logit_bias:
            sampling["logit_bias"] = self.logit_bias
        request = self.plain_request(conversation, requirements)
        return replace(
            request, sampling=sampling, max_tokens=self.max_output_tokens, stop=self.stop
        )

    def wants_summary(self) -> bool:
        options = self.reasoning or _ReasoningOptions()
        return (options.summary or options.generate_summary or "none") != "none"

    def echo(self) -> dict[str, Any]:
        """The settings that a response repeats. Open Responses requires each, even as null."""
        text_format = self._format().model_dump(by_alias=True, exclude_none=True)
        if text_format["type"] == "json_schema":
            text_format = {"name": "answer", "description": None, "strict": False} | text_format
        choice = self.tool_choice or "auto"
        if isinstance(choice, dict) and choice["type"] == "allowed_tools":
            choice = {"mode": "auto", **choice}
        return {
            **({"id": self.request_id} if self.request_id else {}),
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
            "previous_response_id": None,
            "store": False,
            "background": False,
            "service_tier": "default",
            "truncation": "disabled",
        }

    def _format(self) -> _Format:
        return (self.text and self.text.format) or _Format(type="text")

    def _requirements(self, toolbox: Toolbox) -> Requirements:
        requirements = Requirements(
            toolbox.tools,
            parallel=self.parallel_tool_calls is not False,
            answer_schema=self._format().answer_schema(),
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
                named = validated(_Named, self.tool_choice, "tool_choice")
                name = flat_name(named.name, named.namespace)
                return replace(requirements, choice="required", name=name)
        reason = 'must be "auto", "required", "none", a function, a custom tool or allowed tools'
        raise refusal("tool_choice", f"{reason}; hosted tools are not available")


def _names(listed: list[_Named], toolbox: Toolbox) -> set[str]:
    namespaces = {each.name for each in listed if each.type == "namespace"}
    members = {name for name, target in toolbox.targets.items() if target.namespace in namespaces}
    return members | {flat_name(each.name, each.namespace) for each in listed}

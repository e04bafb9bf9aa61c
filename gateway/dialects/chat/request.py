"""A Chat Completions request, and the turn request that it stands for."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from gateway import limits
from gateway.dialects.wire import (
    Arguments,
    Effort,
    SharedFields,
    Stops,
    Text,
    TokenCount,
    Wire,
    narrowed,
    refusal,
    validated,
)
from gateway.request.request import TurnRequest
from parsers.conversation import Message, PastCall, Requirements, Role, Tool


class _CalledFunction(Wire):
    name: str
    arguments: Arguments = ""


class _Call(Wire):
    id: str | None = None
    function: _CalledFunction


class _Message(Wire):
    role: Role
    content: Text = ""
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    def message(self) -> Message:
        calls = [
            PastCall(call.id or "", call.function.name, call.function.arguments)
            for call in self.tool_calls or ()
        ]
        content = self.content or self.refusal or ""
        reasoning = self.reasoning or self.reasoning_content or ""
        return Message(self.role, content, reasoning, calls, self.tool_call_id or "")


class _Function(Wire):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Wire):
    type: Literal["function"] = "function"
    function: _Function


class _AllowedTools(Wire):
    mode: Literal["auto", "required"] = "auto"
    tools: list[_Tool]


class _JsonSchema(Wire):
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")


class _ResponseFormat(Wire):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    def answer_schema(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None or self.json_schema.schema_ is None:
            raise refusal("response_format.json_schema.schema", "Field required")
        return self.json_schema.schema_


class _StreamOptions(Wire):
    include_usage: bool | None = None


_Bias = dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]]


class ChatRequest(SharedFields):
    messages: list[_Message] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = Field(default=None, max_length=limits.TOOLS)
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    response_format: _ResponseFormat | None = None
    reasoning_effort: Effort | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    n: int | None = Field(default=None, ge=1, le=limits.CHOICES)
    stop: Stops = Field(default_factory=list)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(default=None, ge=0, le=limits.TOP_LOGPROBS)
    logit_bias: _Bias | None = None
    stream_options: _StreamOptions | None = None
    modalities: list[str] | None = None
    audio: Any = None
    functions: Any = None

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
        tools = [_tool(tool, index) for index, tool in enumerate(self.tools or ())]
        requirements = self._requirements(tools)
        conversation = self.conversation(
            [message.message() for message in self.messages],
            tools,
            effort=self.reasoning_effort,
            answer_schema=requirements.answer_schema,
        )
        return replace(
            self.plain_request(conversation, requirements),
            sampling=sampling,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=self.stop,
            choices=self.n or 1,
        )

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
                allowed = validated(_AllowedTools, listed, "tool_choice", "allowed_tools")
                return narrowed(
                    requirements, {t.function.name for t in allowed.tools}, allowed.mode
                )
            case {"function": {"name": str(name)}}:
                return replace(requirements, choice="required", name=name)
        reason = 'must be "auto", "required", "none", a function or allowed tools'
        raise refusal("tool_choice", reason)


def _tool(tool: dict[str, Any], index: int) -> Tool:
    """The tool with its keys as the client ordered them, because templates print it as it is."""
    function = validated(_Tool, tool, "tools", index).function.model_dump(exclude_none=True)
    ordered = {key: function[key] for key in tool["function"] if key in function}
    return {"type": "function", "function": ordered}

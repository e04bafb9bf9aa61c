"""A Chat Completions request, and the turn request that it stands for."""

from dataclasses import replace
from typing import Any

from pydantic import Field

from gateway import limits
from gateway.apis.chat.detailed import Details
from gateway.apis.chat.thinking import ThinkingFields
from gateway.apis.history import check_length
from gateway.apis.wire import StreamOptions, TokenCount, only_hosted, with_held_calls
from gateway.request.request import TurnRequest
from parsers.chat.fields import refusal
from parsers.chat.messages import read_messages
from parsers.chat.tools import ResponseFormat, read_requirements, read_tools
from parsers.conversation import Conversation


class ChatRequest(ThinkingFields):
    messages: list[Any] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = Field(default=None, max_length=limits.TOOLS)
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    n: int | None = Field(default=None, ge=1, le=limits.CHOICES)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(default=None, ge=0, le=limits.TOP_LOGPROBS)
    stream_options: StreamOptions | None = None
    include_stop_str_in_output: bool | None = None
    return_token_ids: bool | None = None
    return_prompt_text: bool | None = None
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
        tools = read_tools(self.tools or ())
        if self.web_search_options is not None and not tools:
            raise only_hosted("web_search_options", ["web_search"])
        requirements = read_requirements(
            tools, self.tool_choice, self.parallel_tool_calls, self.response_format
        )
        asked = self.thinking_options()
        check_length(self.messages)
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
            hides_reasoning=self.hides_reasoning(),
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

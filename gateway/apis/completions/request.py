"""A Completions request, and the turn request that it stands for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field, StrictInt, TypeAdapter, ValidationError

from gateway import limits
from gateway.apis.constraints import ConstraintFields
from gateway.apis.wire import OpenAIFields, StreamOptions
from gateway.request.request import Completion, TurnRequest
from parsers.chat.fields import refusal
from parsers.conversation import Conversation, Requirements

DEFAULT_MAX_TOKENS = 16  # as OpenAI and vLLM have it; null is no limit

TokenId: TypeAlias = Annotated[StrictInt, Field(ge=0)]
_Ids: TypeAlias = Annotated[list[TokenId], Field(fail_fast=True)]
_PROMPTS: TypeAdapter[list[str | list[int]]] = TypeAdapter(list[str | _Ids])

_CHAT_ONLY = "it belongs to Chat Completions, and a completion has no template or format"

# The fields that only Completions refuses, in the form of `other_fields.REFUSED`.
REFUSED: dict[str, tuple[object, str]] = {
    "suffix": (None, "write the model's own fill-in-the-middle markers in the prompt"),
    "prompt_logprobs": (None, "use echo with logprobs"),
    "logprob_token_ids": (None, "use logprobs"),
    "return_tokens_as_token_ids": (False, "use return_token_ids"),
    "prompt_embeds": (None, "a prompt is text or token ids"),
    "response_format": ({"type": "text"}, _CHAT_ONLY),
    **dict.fromkeys((*ConstraintFields.model_fields, "thinking_token_budget"), (None, _CHAT_ONLY)),
}


class CompletionRequest(OpenAIFields):
    prompt: Any
    max_tokens: int | None = Field(default=DEFAULT_MAX_TOKENS, ge=0, lt=1 << 63)
    n: int | None = Field(default=None, ge=1, le=limits.CHOICES)
    echo: bool | None = None
    logprobs: int | None = Field(default=None, ge=0, le=limits.TOP_LOGPROBS)
    stream_options: StreamOptions | None = None
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    return_token_ids: bool | None = None
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)
    truncation_side: Literal["left", "right"] | None = None

    def turn_request(self) -> TurnRequest:
        if self.max_tokens == 0 and not self.echo:
            raise refusal("max_tokens", "it can be 0 only with echo")
        if self.truncate_prompt_tokens == 0:
            raise refusal("truncate_prompt_tokens", "it would leave no prompt")
        if self.include_stop_str_in_output and self.stop_token_ids:
            raise refusal("include_stop_str_in_output", "a stop token's text is never sent")
        sampling = self.sampling()
        if self.logprobs is not None:
            sampling["logprobs"] = self.logprobs
            if self.echo:
                sampling["prompt_logprobs"] = True
        completion = Completion(
            self._prompts(),
            add_special_tokens=self.add_special_tokens is not False,
            skip_special_tokens=self.skip_special_tokens is not False,
            truncate_to=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side or "left",
            echo=bool(self.echo),
            only_echo=self.max_tokens == 0,
        )
        return replace(
            self.plain_request(Conversation(()), Requirements()),
            completion=completion,
            sampling=sampling,
            max_tokens=1 if completion.only_echo else self.max_tokens,
            stop=self.stop,
            choices=self.n or 1,
        )

    def _prompts(self) -> list[str | list[int]]:
        given = self.prompt
        is_batch = isinstance(given, list) and given and not isinstance(given[0], int)
        prompts = given if is_batch else [given]
        if len(prompts) * (self.n or 1) > limits.COMPLETIONS:
            raise refusal("prompt", f"a batch, times n, can have {limits.COMPLETIONS} at most")
        try:
            return _PROMPTS.validate_python(prompts)
        except ValidationError:
            raise refusal("prompt", "it has to be text or token ids, or a list of those") from None


def refuse_the_rest(body: Mapping[str, Any]) -> None:
    for name, (neutral, why) in REFUSED.items():
        if body.get(name) not in (None, "", [], {}, neutral):
            raise refusal(name, f"it is not supported; {why}")

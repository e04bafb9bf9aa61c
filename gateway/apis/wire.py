"""What the APIs' requests have in common."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from engine_adapter.protocol import EXTRAS
from gateway import limits
from gateway.apis.constraints import ConstraintFields
from gateway.apis.other_fields import review
from gateway.request.request import Policy, TurnRequest
from parsers.caches import salted
from parsers.chat.fields import Wire, refusal
from parsers.conversation import Conversation, Message, PromptError, Requirements, Tool
from parsers.prompts.writer import settle_thinking

Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
TokenCount: TypeAlias = Annotated[int, Field(ge=1, lt=1 << 63)]
_Bias: TypeAlias = dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]]

_NO_BUDGET = (1 << 63) - 1
Budget: TypeAlias = Annotated[
    int,
    Field(ge=0, le=_NO_BUDGET),
    BeforeValidator(lambda budget: _NO_BUDGET if budget == -1 else budget),
]


Stops: TypeAlias = Annotated[
    list[Annotated[str, Field(max_length=limits.STOP_STRING)]],
    Field(max_length=limits.STOP_STRINGS),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop or []),
    AfterValidator(lambda stops: [stop for stop in stops if stop]),
]


class StreamOptions(Wire):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class WirePolicy(Policy):
    """A request's `burstgate` object: the turn's policy, and an option for the Chat writer."""

    reasoning_field: Literal["reasoning", "reasoning_content"] | None = None


class _RepetitionDetection(Wire, extra="forbid"):
    max_pattern_size: int = Field(default=0, ge=0, lt=1 << 31)
    min_pattern_size: int = Field(default=0, ge=0, lt=1 << 31)
    min_count: int = Field(default=0, ge=0, lt=1 << 31)


_Tokens: TypeAlias = list[Annotated[int, Field(ge=0, lt=1 << 31)]]
_BadWord: TypeAlias = Annotated[str, Field(pattern=r"\S", max_length=limits.STOP_STRING)]


class SharedFields(Wire, ConstraintFields):
    """The fields that every API takes here, whether or not the original API has them."""

    stream: bool | None = None
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=1 << 31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    repetition_penalty: float | None = Field(default=None, gt=0, le=100)
    seed: int | None = Field(default=None, ge=-(1 << 63), lt=1 << 63)
    ignore_eos: bool | None = None
    cache_salt: str | None = Field(default=None, min_length=1, max_length=1024)
    priority: int | None = Field(default=None, gt=-(1 << 63), lt=1 << 63)
    min_tokens: int | None = Field(default=None, ge=0, lt=1 << 63)
    stop_token_ids: _Tokens | None = Field(default=None, max_length=limits.STOP_TOKENS)
    bad_words: list[_BadWord] | None = Field(default=None, max_length=limits.BAD_WORDS)
    allowed_token_ids: _Tokens | None = Field(default=None, min_length=1)
    repetition_detection: _RepetitionDetection | None = None
    enable_thinking: bool | None = None
    thinking_token_budget: Budget | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    burstgate: WirePolicy | None = None

    @model_validator(mode="before")
    @classmethod
    def _review_the_others(cls, body: object) -> object:
        if isinstance(body, dict):
            review(body, _names(cls))
        return body

    def sampling(self) -> dict[str, Any]:
        """The fields of `Sampling` that the request sets."""
        stated = self.model_dump(include=_SAMPLING, exclude_none=True)
        chosen = {name: tuple(it) if isinstance(it, list) else it for name, it in stated.items()}
        if chosen.get("top_k") == -1:
            chosen["top_k"] = 0
        if chosen.get("top_p") == 0:  # OpenAI takes it as greedy, and engines refuse it
            chosen |= {"top_p": 1.0, "temperature": 0.0}
        return chosen

    def conversation(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        *,
        effort: Effort | None = None,
        thinking: bool | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Conversation:
        """The keywords are the API's own fields, which the shared ones override."""
        conversation = Conversation(
            messages,
            tools,
            thinking=thinking if self.enable_thinking is None else self.enable_thinking,
            effort=effort,
            template_options={**(options or {}), **(self.chat_template_kwargs or {})},
        )
        return settle_thinking(conversation)

    def plain_request(self, conversation: Conversation, requirements: Requirements) -> TurnRequest:
        """The turn request from the shared fields. Each API then adds its own."""
        with salted(self.cache_salt):
            requirements, constraint = self.constrain(requirements)
        return TurnRequest(
            replace(conversation, answer_schema=requirements.answer_schema),
            requirements,
            stream=bool(self.stream),
            sampling=self.sampling(),
            thinking_budget=self.thinking_token_budget,
            constraint=constraint,
            policy=self.burstgate or Policy(),
        )


class OpenAIFields(SharedFields):
    """The further fields that Chat Completions, Responses and Completions all take."""

    stop: Stops = Field(default_factory=list)
    logit_bias: _Bias | None = None
    request_id: str | None = Field(default=None, max_length=256)

    def sampling(self) -> dict[str, Any]:
        return super().sampling() | ({"logit_bias": self.logit_bias} if self.logit_bias else {})


_SAMPLING = {
    *("temperature", "top_p", "top_k", "min_p", "seed", "ignore_eos", "stop_token_ids"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", *EXTRAS),
}


@functools.cache
def _names(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())


def only_hosted(param: str, kinds: Sequence[str]) -> PromptError:
    """The error for a request whose tools are all skipped: the model would make results up."""
    names = ", ".join(repr(kind[:80]) for kind in [*dict.fromkeys(kinds)][:8])
    return refusal(param, f"there are only hosted tools, and none of those runs here: {names}")


def keep_reasoning(messages: Sequence[Message], turns: int) -> list[Message]:
    """The history with reasoning only in its last `turns` turns. A user's message begins one."""
    starts = [0, *(at for at, message in enumerate(messages) if message.role == "user")]
    first = starts[max(len(starts) - turns, 0)]
    return [*(each._replace(reasoning="") for each in messages[:first]), *messages[first:]]


def with_held_calls(request: TurnRequest) -> TurnRequest:
    return replace(request, policy=request.policy.model_copy(update={"tool_deltas": "held"}))

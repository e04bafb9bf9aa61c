"""The many ways in which a Chat request says whether to think, and how much.

Beside OpenAI's `reasoning_effort` there are Qwen's `enable_thinking` and `thinking_budget`, the
`thinking` object of DeepSeek, GLM and Kimi, and OpenRouter's `reasoning`.
"""

from dataclasses import dataclass
from typing import Annotated, Literal, TypeVar

from pydantic import BeforeValidator

from gateway.apis.wire import Budget, Effort, OpenAIFields
from parsers.chat.fields import Wire, refusal

_Value = TypeVar("_Value")


class _Thinking(Wire):
    type: Literal["enabled", "adaptive", "auto", "disabled"] | None = None
    budget_tokens: Budget | None = None
    clear_thinking: bool | None = None  # GLM's, which its template reads


class _Reasoning(Wire):
    enabled: bool | None = None
    effort: Effort | None = None
    max_tokens: Budget | None = None
    exclude: bool | None = None


def _as_thinking(value: object) -> object:
    return {"type": "enabled" if value else "disabled"} if isinstance(value, bool) else value


def _as_reasoning(value: object) -> object:
    return {"enabled": value} if isinstance(value, bool) else value


@dataclass(frozen=True, slots=True)
class ThinkingOptions:
    on: bool | None
    effort: Effort | None
    budget: int | None
    template_options: dict[str, bool]


class ThinkingFields(OpenAIFields):
    reasoning_effort: Effort | None = None
    thinking: Annotated[_Thinking | None, BeforeValidator(_as_thinking)] = None
    reasoning: Annotated[_Reasoning | None, BeforeValidator(_as_reasoning)] = None
    thinking_budget: Budget | None = None
    include_reasoning: bool | None = None

    def thinking_options(self) -> ThinkingOptions:
        thinking, reasoning = self.thinking or _Thinking(), self.reasoning or _Reasoning()
        switches = {
            "enable_thinking": self.enable_thinking,
            "thinking": None if thinking.type is None else thinking.type != "disabled",
            "reasoning.enabled": reasoning.enabled,
        }
        efforts = {"reasoning_effort": self.reasoning_effort, "reasoning.effort": reasoning.effort}
        budgets = {
            "thinking_token_budget": self.thinking_token_budget,
            "thinking_budget": self.thinking_budget,
            "thinking.budget_tokens": thinking.budget_tokens,
            "reasoning.max_tokens": reasoning.max_tokens,
        }
        on = _agreed(switches)
        if on is None and reasoning.max_tokens:  # at OpenRouter a budget turns reasoning on
            on = True
        options = thinking.model_dump(include={"clear_thinking"}, exclude_none=True)
        return ThinkingOptions(on, _agreed(efforts), _agreed(budgets), options)

    def hides_reasoning(self) -> bool:
        return self.include_reasoning is False or bool(self.reasoning and self.reasoning.exclude)


def _agreed(fields: dict[str, _Value | None]) -> _Value | None:
    """The value that the stated fields share, or a `RequestError` if they differ."""
    stated = [(name, value) for name, value in fields.items() if value is not None]
    for name, value in stated:
        if value != stated[0][1]:
            raise refusal(name, f"it disagrees with {stated[0][0]}")
    return stated[0][1] if stated else None

"""From a completion's prompts to plans, for turns in which no format is written or read."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from gateway import limits
from gateway.errors import RequestError
from gateway.models.tokenizer import WholeTokenizer
from gateway.request.request import Completion, TurnRequest
from gateway.settings import Settings
from gateway.turn.plain import Plain
from gateway.turn.plan import Plan
from gateway.turn.planner import Source, plan_turn
from parsers.prompts import PromptTooLong
from parsers.turn.verdict import Rules

_NO_POLICY = Settings.model_construct()  # the flags are about reasoning and calls


def plan_completions(
    request: TurnRequest,
    tokenizer: WholeTokenizer,
    context: int,
    source_for: Callable[[Sequence[int]], Source],
) -> list[Plan]:
    """Raises `PromptTooLong` if a prompt leaves no room."""
    completion = request.completion
    assert completion is not None
    hidden = tokenizer.special_tokens if completion.skip_special_tokens else frozenset()
    plans = []
    for prompt in completion.prompts:
        tokens = _tokens(prompt, completion, tokenizer, context, request.max_tokens or 1)
        source = source_for(tokens)
        if request.sampling.get("prompt_logprobs") and "prompt_logprobs" in source.unsupported:
            raise RequestError(
                "echo: this model's engine has no logprobs for a prompt. vLLM and SGLang do.",
                "echo",
            )
        echo = None
        if completion.echo:
            is_whole = isinstance(prompt, str) and completion.truncate_to is None
            echo = str(prompt) if is_whole else tokenizer.decode(tokens)
        plan = plan_turn(request, source, _NO_POLICY)
        plain = Plain(hidden, echo, completion.only_echo)
        plans.append(replace(plan, plain=plain, rules=Rules(plain=True), thinking_budget=None))
    return plans


def _tokens(
    prompt: str | list[int],
    completion: Completion,
    tokenizer: WholeTokenizer,
    context: int,
    max_tokens: int,
) -> list[int]:
    keep = completion.truncate_to
    if isinstance(prompt, str):
        limit = context if keep is None else limits.TEXT_TOKENS
        tokens = tokenizer.encode(prompt, completion.add_special_tokens, limit)
    else:
        tokenizer.check(tokens := prompt, "prompt")
    if keep is not None:
        keep = max(context - max_tokens, 1) if keep == -1 else keep
        tokens = tokens[-keep:] if completion.truncation_side == "left" else tokens[:keep]
    if not tokens:
        raise RequestError("prompt: it is empty, and a model needs a token to follow.", "prompt")
    if len(tokens) >= context:
        raise PromptTooLong(context - 1)
    return tokens

"""What stands behind the gateway, and how an order becomes a plan there.

`plan` and `prompt` can take a while and touch no event loop, so the gateway runs them in a thread.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from engine_adapter.pool.pool import Pool
from engine_adapter.protocol import Description, Sampling
from gateway import limits
from gateway.errors import RequestError, prompt_too_long
from gateway.models.checkpoint import Checkpoint
from gateway.request.request import TurnRequest
from gateway.request.tools import check_tools, in_json_schema
from gateway.settings import Settings
from gateway.tapes.playback import open_tape, plan_of
from gateway.tapes.replay import DESCRIPTION
from gateway.tapes.tape import TapeError
from gateway.turn.plan import Plan, leg_grammar, needs_grammar
from gateway.turn.verdict import Rules
from parsers.prompts import Prompt, PromptError, PromptTooLong

ASSUMED_CONTEXT = 32768  # when neither the engine nor the checkpoint states one
LONGEST_COUNT = 4 << 20  # tokens; a count may pass the context length, since it tells by how much


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def format(self) -> str: ...

    @property
    def context_length(self) -> int | None: ...

    def plan(self, order: TurnRequest) -> Plan: ...

    def count_tokens(self, order: TurnRequest) -> int: ...

    async def ready(self) -> bool: ...

    def health(self) -> list[bool]:
        """What was last seen of each replica."""

    async def engine_metrics(self) -> dict[int, str]:
        """By replica, those of the hosted engines that it started, which nobody else can reach."""


class ModelBackend:
    """A checkpoint, and the engines that run it."""

    def __init__(self, checkpoint: Checkpoint, pool: Pool, settings: Settings) -> None:
        self.name = settings.served_model_name or checkpoint.name
        self.format = checkpoint.format
        self._checkpoint = checkpoint
        self._pool = pool
        self._settings = settings

    @property
    def context_length(self) -> int:
        stated = self._pool.description.context_length or self._checkpoint.context_length
        return stated or ASSUMED_CONTEXT

    def plan(self, order: TurnRequest) -> Plan:
        checkpoint, settings, policy = self._checkpoint, self._settings, order.policy
        context = self.context_length
        _check_supported(order, self._pool.description)
        sampling = replace(checkpoint.sampling, **order.sampling)
        if any(token >= len(checkpoint.vocabulary) for token in sampling.logit_bias):
            raise RequestError("logit_bias names a token outside the vocabulary.", "logit_bias")
        prompt = self._prompt(order, context - 1)
        room = context - len(prompt.tokens)

        demand = replace(order.demand, strict=order.demand.strict or settings.strict_tools)
        if demand.strict:
            check_tools(demand.tools, strict=True)
        demand = in_json_schema(demand)
        rules = Rules(
            demand,
            policy.on_truncation or settings.on_truncation,
            policy.invalid_calls or settings.invalid_calls,
            probe=order.max_tokens == 1 or sampling.ignore_eos,
        )
        grammar = None
        if needs_grammar(demand):
            grammar = leg_grammar(self.format, checkpoint.vocabulary, demand, prompt.position)
        recoveries = settings.recover if policy.recover is None else policy.recover
        budget = order.thinking_budget
        return Plan(
            engine=self._pool,
            format=self.format,
            vocabulary=checkpoint.vocabulary,
            tools=order.conversation.tools,
            prompt=prompt.tokens,
            position=prompt.position,
            stop_tokens=checkpoint.stop_tokens,
            sampling=sampling,
            max_tokens=min(order.max_tokens or room, room),
            rules=rules,
            stop=order.stop,
            eager=order.stream and (policy.tool_deltas or settings.tool_deltas) == "eager",
            grammar=grammar,
            recoveries=0 if rules.probe else recoveries,
            failovers=limits.FAILOVERS,
            thinking_budget=settings.thinking_budget if budget is None else budget,
        )

    def count_tokens(self, order: TurnRequest) -> int:
        limit = min(4 * self.context_length, LONGEST_COUNT)
        return len(self._prompt(order, limit).tokens)

    async def ready(self) -> bool:
        return await self._pool.healthy()

    def health(self) -> list[bool]:
        return self._pool.health()

    async def engine_metrics(self) -> dict[int, str]:
        children = [at for at, spec in enumerate(self._settings.engine) if spec == "hosted"]
        return {at: await self._pool.exposition(at) for at in children}

    def _prompt(self, order: TurnRequest, limit: int) -> Prompt:
        try:
            return self._checkpoint.prompts.write(order.conversation, limit)
        except PromptTooLong:
            detail = f"this model's maximum context length is {self.context_length} tokens."
            raise prompt_too_long(detail) from None
        except PromptError as error:
            raise RequestError(str(error), error.param) from None


class ReplayBackend:
    """Tapes, played in turn and over again. Each is read and judged as it was when recorded."""

    context_length = None

    def __init__(self, path: Path, settings: Settings) -> None:
        paths: Sequence[Path] = sorted(path.glob("*.jsonl")) if path.is_dir() else [path]
        if not paths:
            raise TapeError(f"{path}: the folder holds no .jsonl tape")
        plans = [plan_of(open_tape(each)) for each in paths]
        self.name = settings.served_model_name or "replay"
        self.format = ", ".join(sorted({plan.format for plan in plans}))
        self._plans = itertools.cycle(plans)
        self._settings = settings

    def plan(self, order: TurnRequest) -> Plan:
        _check_supported(order, DESCRIPTION)
        plan, settings, policy = next(self._plans), self._settings, order.policy
        given = settings.model_dump(exclude_defaults=True) | policy.model_dump(exclude_none=True)
        rules = replace(
            plan.rules,
            on_truncation=given.get("on_truncation", plan.rules.on_truncation),
            invalid_calls=given.get("invalid_calls", plan.rules.invalid_calls),
            probe=plan.rules.probe or order.max_tokens == 1,
        )
        return replace(
            plan,
            rules=rules,
            max_tokens=order.max_tokens or plan.max_tokens,
            stop=order.stop or plan.stop,
            eager=given.get("tool_deltas") == "eager",
        )

    def count_tokens(self, order: TurnRequest) -> int:
        raise RequestError("Tapes hold no tokenizer, so a replay cannot count tokens.", "model")

    async def ready(self) -> bool:
        return True

    def health(self) -> list[bool]:
        return [True]

    async def engine_metrics(self) -> dict[int, str]:
        return {}


def _check_supported(order: TurnRequest, engine: Description) -> None:
    for name, value in order.sampling.items():
        if name in engine.unsupported and value != getattr(Sampling(), name):
            raise RequestError(f"The engine behind this gateway does not support {name}.", name)

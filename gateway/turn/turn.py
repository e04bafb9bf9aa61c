"""One assistant reply, from its first leg to its verdict.

A turn is one run of tokens, however many legs produce it. Recovery, the thinking budget and
failover are one mechanism, `_continue`: rewind to a resume point, perhaps inject the tokens that
close the reasoning, and start another leg from the prompt plus the turn's tokens. A resume point
never unsays text, so the client sees one unbroken stream.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Protocol

from engine_adapter.errors import EngineError, EngineFailed, EngineRefused, EngineStalled
from engine_adapter.protocol import Burst, Leg
from gateway.tapes.tape import TapeLeg
from gateway.turn.logprobs import Scores
from gateway.turn.plan import Plan, leg_grammar
from gateway.turn.release import Part, Release
from gateway.turn.transcript import Transcript
from gateway.turn.verdict import Verdict, checks_schemas, judge
from parsers.conversation import Requirements
from parsers.events import FinishReason, Reasoning
from parsers.position import Position, ResumePoint
from parsers.registry import close_reasoning

ANSWER_RESERVE = 1024  # with recovery on, the most tokens that reasoning must leave to the answer
LAST_WORD = 0.05  # seconds to wait, after a stop token, for a finish that reports cached tokens


class Outbox(Protocol):
    full: bool

    def put(self, choice: int, parts: list[Part]) -> None: ...

    def begin(self) -> None:
        """An engine has taken the request."""

    async def drained(self) -> None: ...


class Turn:
    def __init__(self, plan: Plan, outbox: Outbox, choice: int = 0, record: bool = False) -> None:
        self.plan = plan
        self.choice = choice
        self.legs = [TapeLeg()]  # their bursts are kept only to record them
        self.burst_sizes = Counter[int]()
        self.cached_tokens: int | None = None
        self.scores = None if plan.sampling.logprobs is None else Scores(plan.vocabulary)
        self.started = time.monotonic()
        self.first_token: float | None = None
        self.first_content: float | None = None
        self.parser = plan.parser()
        self._first_leg: TapeLeg | None = None  # later ones find the prompt that it has cached
        self._outbox = outbox
        self._record = record
        self._tokens: list[int] = []
        self._release = Release(plan.stop, plan.eager)
        self._grammar = plan.grammar
        self._grammar_start = 0
        self._demand = plan.rules.demand if plan.grammar else None  # what `_grammar` enforces
        self._recoveries = plan.recoveries
        self._failovers = plan.failovers
        self._reasoning_deadline = self._latest_close() if plan.recoveries else None
        # These three end a leg at an exact token, which must not depend on the bursts.
        self._stepwise = bool(plan.stop or plan.recoveries or plan.thinking_budget is not None)

    @property
    def transcript(self) -> Transcript:
        return self._release.transcript

    async def run(self) -> Verdict:
        """Stream the turn to the outbox. Raises `EngineError` if no engine can finish it."""
        self._close_if_due()
        failed: Verdict | None = None
        while True:
            try:
                finish = await self._run_leg()
            except (EngineFailed, EngineStalled):
                if not self._fail_over():
                    raise
                continue
            except EngineRefused as refusal:
                spare = self._grammar and (self._grammar.already_written or not self.plan.grammar)
                if refusal.fault == "grammar" and spare:
                    # The client's schema is not at fault, and the output is checked without it.
                    self._grammar = self._demand = None
                    continue
                if failed is None:
                    raise
                return failed  # the client is not to blame for a recovery's request
            if finish is None:
                continue
            verdict, recovering = await self._conclude(finish)
            if not recovering:
                return verdict
            failed = verdict

    def held(self, verdict: Verdict) -> list[Part]:
        return self._release.held(verdict.calls)

    async def _run_leg(self) -> FinishReason | None:
        """Read one leg. None means that it was ended early, and the next is set up."""
        plan, outbox, taped = self.plan, self._outbox, self.legs[-1]
        room = plan.max_tokens - len(self._tokens)
        if room <= 0:
            return "length"
        prompt = [*plan.prompt, *self._tokens] if self._tokens else plan.prompt
        leg = Leg(prompt, room, plan.sampling, plan.stop_tokens, self._grammar)
        finish: FinishReason | None = None
        async with contextlib.aclosing(plan.engine.generate(leg)) as stream:
            async for bursts in stream:
                if self.first_token is None:
                    self.first_token, self._first_leg = time.monotonic(), taped
                    outbox.begin()
                for burst in bursts:
                    tokens = burst.tokens if len(burst.tokens) <= room else burst.tokens[:room]
                    room -= len(tokens)
                    self._note(burst, tokens)
                    self._read(tokens)
                    if self.legs[-1] is not taped:
                        return None
                    if self.transcript.stop_string is not None:
                        return "stop"
                    finish = burst.finish if tokens is burst.tokens else None
                if finish is None and (self.parser.stopped or not room):
                    await self._await_last_word(stream)
                    return "stop" if self.parser.stopped else "length"
                if outbox.full:
                    await outbox.drained()
        if finish is None:
            raise EngineFailed("it ended the stream without a finish")
        return finish

    def _note(self, burst: Burst, tokens: list[int]) -> None:
        if tokens:
            self.burst_sizes[len(tokens)] += 1
            if self._record:
                self.legs[-1].bursts.append(((time.monotonic() - self.started) * 1000, tokens))
        if self.scores is not None and burst.logprobs:
            self.scores.add(len(self._tokens), burst.logprobs)
        if burst.cached_tokens is not None and self.legs[-1] is self._first_leg:
            self.cached_tokens = min(burst.cached_tokens, len(self.plan.prompt))

    async def _await_last_word(self, stream: AsyncGenerator[list[Burst], None]) -> None:
        with contextlib.suppress(EngineError, TimeoutError):
            async with asyncio.timeout(LAST_WORD):
                for burst in await anext(stream, []):
                    self._note(burst, [])

    def _read(self, tokens: list[int]) -> None:
        if not self._stepwise:
            self._feed(tokens)
            return
        for token in tokens:
            self._feed([token])
            if self.parser.stopped or self.transcript.stop_string is not None:
                return
            if self._close_if_due():
                return

    def _feed(self, tokens: list[int]) -> None:
        self._tokens += tokens
        if parts := self._release.take(self.parser.feed(tokens)):
            self._send(parts)

    def _send(self, parts: list[Part]) -> None:
        if self.first_content is None and not isinstance(parts[-1], Reasoning):
            self.first_content = time.monotonic()
        self._outbox.put(self.choice, parts if self.scores is None else self.scores.attach(parts))

    async def _conclude(self, finish: FinishReason) -> tuple[Verdict, bool]:
        """Judge the turn, and say whether a recovery is set up instead of sending that verdict."""
        # A recovery has to undo what `finish` flushes, so the judging is done on a copy.
        release = self._release.copy() if self._recoveries else self._release
        point = self.parser.resume_point() if self._recoveries else None
        parts = [] if release.transcript.finish else release.take(self.parser.finish(finish))
        rules = self.plan.rules
        if checks_schemas(rules.demand):
            verdict = await asyncio.to_thread(judge, release.transcript, rules)
        else:
            verdict = judge(release.transcript, rules)
        if point is not None and self._recover(verdict, point):
            return verdict, True
        self._release = release
        if parts:
            self._send(parts)
        return verdict, False

    def _recover(self, verdict: Verdict, point: ResumePoint) -> bool:
        demand = self.plan.rules.demand
        if verdict.bad_call is not None and not self.plan.eager:
            point = self.parser.resume_point(verdict.bad_call)
            if demand.choice == "auto" and demand.tools:
                demand = replace(demand, choice="required")
        elif verdict.code not in ("reasoning_without_output", "empty_output"):
            return False
        self._recoveries -= 1
        return self._continue("recovery", point, demand, close=True)

    def _fail_over(self) -> bool:
        point = self.parser.resume_point()
        sent_arguments = self.plan.eager and len(self.transcript.calls) > point.calls
        if not self._failovers or sent_arguments:
            return False
        self._failovers -= 1
        # No grammar describes the second half of some JSON, so the one that began it goes on.
        in_json = self.plan.rules.demand.answer_schema is not None
        if in_json and self._grammar and point.position is Position.CONTENT:
            written = point.keep - self._grammar_start
            self._grammar = replace(self._grammar, answer=None, already_written=written)
            return self._continue("failover", point, None, close=False)
        return self._continue("failover", point, self._demand, close=False)

    def _close_if_due(self) -> bool:
        """Close the reasoning if it has used its budget, or the answer needs what is left."""
        parser, budget, deadline = self.parser, self.plan.thinking_budget, self._reasoning_deadline
        if not parser.in_reasoning or parser.mid_character:
            return False
        if budget is not None and parser.reasoning_tokens >= budget:
            cause = "budget"
        elif deadline is not None and parser.tokens >= deadline:
            cause = "recovery"
        else:
            return False
        # Only a grammar stops a model that opens its reasoning again. An engine may ignore that
        # too, so after the second closing the model has its way.
        closings = sum(1 for leg in self.legs if leg.cause == cause and leg.injected)
        if closings >= 2:
            return False
        demand = self.plan.rules.demand if closings or cause == "recovery" else self._demand
        return self._continue(cause, parser.resume_point(), demand, close=True)

    def _latest_close(self) -> int:
        plan = self.plan
        closing, _ = close_reasoning(plan.format, plan.vocabulary, Position.REASONING)
        return plan.max_tokens - min(plan.max_tokens // 4, ANSWER_RESERVE) - len(closing)

    def _continue(
        self, cause: str, point: ResumePoint, demand: Requirements | None, close: bool
    ) -> bool:
        """Set up the next leg, under a grammar if there is a demand. False if no room is left."""
        plan = self.plan
        position = plan.position if point.position is Position.START else point.position
        injected: list[int] = []
        if close:
            injected, position = close_reasoning(plan.format, plan.vocabulary, position)
        if point.keep + len(injected) >= plan.max_tokens:
            return False
        del self._tokens[point.keep :]
        self.parser = plan.parser()
        self.parser.feed(self._tokens)  # the client has these events already
        self._release.rewind(point)
        if self.scores is not None:
            self.scores.rewind(point.keep)
        self.legs.append(TapeLeg(cause, point.keep, injected))
        self._feed(injected)
        if demand is not None:
            self._demand = demand
            self._grammar = leg_grammar(plan.format, plan.vocabulary, demand, position)
            self._grammar_start = len(self._tokens)
        return True

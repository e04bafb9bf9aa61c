"""One assistant reply, from its first leg to its verdict.

A turn is one run of tokens, however many legs produce it. The rules in `continuation` say when
another leg is due, and one mechanism, `_continue`, sets it up: rewind to a resume point, perhaps
inject the tokens that close the reasoning, and go on from the prompt plus the turn's tokens.
"""

import asyncio
import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

from engine_adapter.errors import EngineError, EngineFailed, EngineRefused, EngineStalled
from engine_adapter.protocol import Burst, Ending, Failure, Label, Leg
from gateway.turn.continuation import (
    Continue,
    Failover,
    QuotedStop,
    Recovery,
    watchers,
)
from gateway.turn.grammar_state import GrammarState
from gateway.turn.legs import BurstLog, Cause, LegRecord
from gateway.turn.output import Logprobs, OutputBuffer, echo
from gateway.turn.parts import Part
from gateway.turn.plan import Plan
from parsers.events import Content, Reasoning
from parsers.position import Position
from parsers.registry import close_reasoning
from parsers.turn.transcript import MOST_COPIES, Transcript
from parsers.turn.verdict import Verdict, checks_schemas, judge, off_schema

FINISH_WAIT = 0.05  # seconds to wait after a stop token, for the engine's count of cached tokens
BACKLOG = 16  # more bursts than this in one read mean that the gateway is behind


class Outbox(Protocol):
    full: bool

    def put(self, choice: int, parts: list[Part]) -> None: ...

    def take_back_answer(self, choice: int) -> None:
        """Drop the answer so far. Only a response that does not stream can do that."""

    def begin(self) -> None:
        """An engine has taken the request."""

    async def drained(self) -> None: ...

    def label(self, turn: "Turn") -> Label:
        """The label for the leg that the turn is about to send."""


class Turn:
    def __init__(self, plan: Plan, outbox: Outbox, choice: int = 0) -> None:
        self.plan = plan
        self.choice = choice
        self.legs = [LegRecord()]  # their bursts are in `bursts`, until a tape is made
        self.bursts = BurstLog()
        self.loops = 0  # legs that were ended for repeating themselves
        self.off_schema: list[str] = []  # the tools whose delivered calls break their schemas
        self.cached_tokens: int | None = None
        self.logprobs = None if plan.sampling.logprobs is None else Logprobs(plan.vocabulary)
        self.started = time.monotonic()
        self.first_token: float | None = None
        self.first_content: float | None = None
        self.ended: float | None = None  # set by its exchange
        self.parser = plan.parser()
        self._first_leg: LegRecord | None = None  # only this leg's cached tokens are reported
        self._outbox = outbox
        self._tokens: list[int] = []
        self._output = OutputBuffer(plan.stop, plan.eager, plan.sampling.min_tokens)
        self._grammar_state = GrammarState(plan)
        self._watchers = watchers(plan)
        self._recovery = Recovery(plan)
        self._quoted_stop = QuotedStop(plan)
        self._failover = Failover(plan)
        self._unsent: list[Part] = []  # all that one read releases is sent together
        self._ending: Ending | None = None  # of the running leg
        self._awaits_finish = False  # the turn saw the leg's end before the engine said so
        self._next_watch = 0  # the watchers are next asked at this many tokens

    @property
    def transcript(self) -> Transcript:
        return self._output.transcript

    def tokens(self, start: int = 0, end: int | None = None) -> list[int]:
        """A slice of the tokens read. Those after the last text sent may yet be taken back."""
        return self._tokens[start : self.parser.tokens if end is None else end]

    def report(self) -> dict[str, list[str]] | None:
        """The `burstgate` report, if the client has asked for it or the gateway has stepped in."""
        replayed = [leg for leg in self.plan.taped_legs if leg.keep < self.parser.tokens]
        legs = [leg.cause for leg in (*self.legs, *replayed)]
        if not (self.plan.reports or self.off_schema or {*legs} - {Cause.START, Cause.FAILOVER}):
            return None
        report = {"legs": legs, "repairs": [repair.kind for repair in self.transcript.repairs]}
        return report | {"off_schema": self.off_schema} if self.off_schema else report

    async def run(self) -> Verdict:
        """Stream the turn to the outbox. Raises `EngineError` if no engine can finish it."""
        self._watch()
        failed: Verdict | None = None
        while True:
            try:
                with _noting_failure(self.legs[-1]):
                    ending = await self._run_leg()
            except (EngineFailed, EngineStalled):
                if not self._continue(self._failover.after_loss(self.parser, self.transcript)):
                    raise
                continue
            except EngineRefused as refusal:
                if refusal.fault == "grammar" and self._grammar_state.give_up():
                    continue
                if failed is None:
                    raise
                return failed  # the client is not to blame for a recovery's request
            if ending is None:
                continue
            if self._continue(
                self._quoted_stop.after_stop(self.parser, self.transcript, self._tokens)
            ):
                continue
            verdict, recovering = await self._conclude(ending)
            if not recovering:
                return verdict
            failed = verdict

    def held(self, verdict: Verdict) -> list[Part]:
        if self.plan.plain and self.logprobs:  # a completion scores the tokens with no text too
            return self._scored([Content("", 0, self.parser.tokens)])
        return self._scored(self._output.held(verdict.calls))

    async def _run_leg(self) -> Ending | None:
        """Run one leg. None means that it was ended early, and the next is set up."""
        plan, outbox, record = self.plan, self._outbox, self.legs[-1]
        room = plan.max_tokens - len(self._tokens)
        if room <= 0:
            return "length"
        prompt = plan.prompt_with(self._tokens)
        sampling = plan.sampling_after(len(self._tokens))
        grammar = await self._grammar_state.grammar()
        asked = (prompt, room, sampling, plan.stop_tokens, grammar, plan.images, plan.lora)
        leg = Leg(*asked, label=outbox.label(self), trail=record)
        self._ending, self._awaits_finish = None, False
        async with contextlib.aclosing(plan.engine.generate(leg, self._take)) as wakings:
            async for _ in wakings:
                if self._awaits_finish:
                    with contextlib.suppress(EngineError, TimeoutError):
                        async with asyncio.timeout(FINISH_WAIT):
                            await anext(wakings, None)
                if self._ending or self.legs[-1] is not record:
                    return self._ending
                if outbox.full:
                    await outbox.drained()
                else:
                    await asyncio.sleep(0)
        raise EngineFailed("it ended the stream without a finish")

    def _take(self, bursts: list[Burst]) -> bool:
        """Read bursts, and send what they release. Returns whether `_run_leg` has work to do.

        An ordinary token is handled by this call alone, which may come from another task.
        """
        if self._awaits_finish:
            for burst in bursts:
                self._note(burst)
            return True
        now = time.monotonic()
        if self.first_token is None:
            self._begin(now, bursts[0])
        # Reading a backlog never waits, and logprobs are slow, so the task lets others run then.
        wakes = self._read(now, bursts) or len(bursts) > BACKLOG or self.logprobs is not None
        self._send()
        return wakes or self._outbox.full

    def _begin(self, now: float, first: Burst) -> None:
        plan = self.plan
        if plan.plain and plan.plain.echo is not None:
            self._outbox.put(self.choice, [echo(plan, plan.plain.echo, first)])
        self.first_token, self._first_leg = now, self.legs[-1]
        self._outbox.begin()

    def _read(self, now: float, bursts: list[Burst]) -> bool:
        """Returns whether the leg is over: it has an ending, or the next one is set up."""
        record, most = self.legs[-1], self.plan.max_tokens
        for burst in bursts:
            tokens, finish, room = burst.tokens, burst.finish, most - len(self._tokens)
            if len(tokens) > room:
                tokens, finish = tokens[:room], None
            if tokens:
                self.bursts.add(now, tokens)
            if burst.logprobs or burst.cached_tokens is not None:
                self._note(burst)
            if len(self._tokens) + len(tokens) < self._next_watch:
                self._feed(tokens)
            elif (ending := self._feed_watched(tokens)) or self.legs[-1] is not record:
                self._ending = ending
                return True
        if self._repeats_a_call(self._output.transcript):
            finish = "repetition"
        elif finish is None and (self.parser.stopped or len(self._tokens) == most):
            finish, self._awaits_finish = "stop" if self.parser.stopped else "length", True
        self._ending = finish
        return finish is not None

    def _note(self, burst: Burst) -> None:
        if self.logprobs is not None and burst.logprobs:
            self.logprobs.add(len(self._tokens), burst.logprobs)
        if burst.cached_tokens is not None and self.legs[-1] is self._first_leg:
            self.cached_tokens = min(burst.cached_tokens, self.plan.prompt_tokens)

    def _feed_watched(self, tokens: list[int]) -> Ending | None:
        """Feed a burst, up to any token at which a stop string or a watcher ends the leg."""
        record, at = self.legs[-1], 0
        while at < len(tokens) and self.legs[-1] is record:
            step = tokens[at : at + max(self._next_watch - len(self._tokens), 1)]
            at += len(step)
            self._feed(step)
            if self.transcript.stop_string is not None:
                return "stop"
            if self.parser.stopped:
                break
            if len(self._tokens) >= self._next_watch and (ending := self._watch()):
                self.bursts.cut(len(tokens) - at)  # so that a replay stops at the same token
                return ending
        return None

    def _feed(self, tokens: list[int]) -> None:
        self._tokens += tokens
        self._unsent += self._output.take(self.parser.feed(tokens))

    def _send(self) -> None:
        if not (parts := self._unsent):
            return
        self._unsent = []
        if self.first_content is None and not isinstance(parts[-1], Reasoning):
            self.first_content = time.monotonic()
        self._outbox.put(self.choice, self._scored(parts))

    def _scored(self, parts: list[Part]) -> list[Part]:
        return parts if self.logprobs is None else self.logprobs.attach(parts)

    async def _conclude(self, ending: Ending) -> tuple[Verdict, bool]:
        """Judge the turn, and say whether a recovery is set up instead of sending that verdict."""
        # Judge a copy, since a recovery would have to undo what finishing the turn flushes.
        recovery = self._recovery
        output = self._output.copy() if recovery.tries else self._output
        parts, transcript = output.take(output.end(self.parser, ending)), output.transcript
        if self._repeats_a_call(transcript):
            transcript.ending = "repetition"
        self.loops += transcript.ending == "repetition"
        rules = self.plan.rules
        if checks_schemas(rules.requirements):
            verdict = await asyncio.to_thread(judge, transcript, rules)
        else:
            verdict = judge(transcript, rules)
        if first := recovery.first_attempt:
            verdict = await asyncio.to_thread(recovery.review, self.tokens(), verdict)
        if self._continue(recovery.after_verdict(self.parser, transcript, self.tokens(), verdict)):
            return verdict, True
        if first and verdict.cause:
            # The error is the first attempt's, so the turn and its tape have to end as that did.
            self._rewind(first.restore)
            self._output.take(self._output.end(self.parser, first.ending))
            return verdict, False
        if verdict.calls and not rules.requirements.strict:
            self.off_schema = await asyncio.to_thread(off_schema, verdict.calls, rules.requirements)
        self._output = output
        self._unsent += parts
        self._send()
        return verdict, False

    def _repeats_a_call(self, transcript: Transcript) -> bool:
        return transcript.most_copies > MOST_COPIES and self.plan.loop_tokens > 0

    def _watch(self) -> Ending | None:
        """Ask the watchers. One may set up another leg, or return this leg's ending."""
        for watcher in self._watchers:
            step = watcher.after_token(self.parser, self._tokens)
            if isinstance(step, str):
                return step
            if self._continue(step):
                return None
        if not self.plan.stop:  # a stop string can end a leg at any token
            self._next_watch = min(
                [each.due(self.parser) for each in self._watchers], default=sys.maxsize
            )
        return None

    def _continue(self, step: Continue | None) -> bool:
        """Set up the next leg, if a rule asks for one and there is room left for it."""
        if step is None:
            return False
        plan, point = self.plan, step.point
        position = plan.position if point.position is Position.START else point.position
        injected = [*step.inject]
        if step.close:
            injected, position = close_reasoning(plan.format, plan.vocabulary, position)
        if point.keep + len(injected) >= plan.max_tokens:
            return False
        self._rewind(replace(step, inject=injected))
        self._grammar_state.move(step.requirements, position, len(self._tokens))
        return True

    def _rewind(self, step: Continue) -> None:
        """Go back to a resume point, and add the step's tokens there."""
        plan, point, injected = self.plan, step.point, [*step.inject]
        self._send()
        del self._tokens[point.keep :]
        self.parser = plan.parser()
        self.parser.feed(self._tokens)  # the client has these events already
        self._output.rewind(point)
        if step.takes_back_answer:
            self._output.forget_answer()
            self._outbox.take_back_answer(self.choice)
        if self.logprobs is not None:
            self.logprobs.rewind(point.keep, step.takes_back_answer)
        self.legs.append(LegRecord(step.cause, point.keep, injected))
        self.bursts.begin_leg()
        self._feed(injected)
        self._send()
        self._next_watch = 0
        for watcher in self._watchers:
            watcher.rewind()


@contextlib.contextmanager
def _noting_failure(leg: LegRecord) -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        leg.failures.append(Failure(leg.replica, *error.for_operator()))
        raise

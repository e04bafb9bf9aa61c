"""One request's turns, each in a task of its own, and the queue between them and the client.

While the client keeps up, parts skip the queue and are sent by a plain call. Otherwise they pile up
and go out as one event, so nothing is ever delayed to make a batch. A turn waits for the client
only when the queue is full.
"""

import asyncio
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from engine_adapter.protocol import Label
from gateway import limits
from gateway.errors import GatewayError, RequestError, TurnError, for_client
from gateway.turn.parts import Outcome, Part, Usage, merged
from gateway.turn.plan import Plan
from gateway.turn.turn import Turn
from parsers.caches import salted
from parsers.events import Reasoning
from parsers.turn.verdict import Verdict

Sender: TypeAlias = Callable[[int, list[Part]], bool]
"""Sends one choice's parts, and says whether the client can take more at once."""


class Exchange:
    """Once an exchange is `done`, it has either an `error` or an outcome for every choice."""

    def __init__(
        self,
        plans: Sequence[Plan],
        choices: int,
        *,
        stream: bool,
        client_timeout: float,
        label: Callable[[Turn], Label] = lambda _: Label(),
    ) -> None:
        """Each plan gets so many `choices`. Only a batch of completions has several plans."""
        self.begun = False  # an engine has taken the request
        self.done = False
        self.full = False
        self.error: GatewayError | None = None
        self.failed: Turn | None = None  # the turn that the error is about
        self.outcomes: list[Outcome] = []
        self._plans = plans
        self._client_timeout = client_timeout
        self._label = label
        seeded = (_reseeded(plan, n) for plan in plans for n in range(choices))
        # A reference cycle would keep prompts and logprobs alive until a slow garbage collection.
        outbox = weakref.proxy(self)
        self._turns = [Turn(plan, outbox, choice) for choice, plan in enumerate(seeded)]
        self._verdicts: dict[int, Verdict] = {}
        self._waiting: dict[int, list[Part]] = {}
        self._kept: list[list[Part]] = [] if stream else [[] for _ in self._turns]
        self._count = 0
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Future[None] | None = None
        self._sender: Sender | None = None
        self._room = asyncio.Event()
        self._tasks = [asyncio.create_task(self._run(turn)) for turn in self._turns]

    # The client's side.

    @property
    def turns(self) -> Sequence[Turn]:
        return self._turns

    def news(self, sender: Sender | None = None) -> asyncio.Future[None]:
        """Resolves when there are parts to `take`, the state changes, or somebody calls `wake`.

        Until then, parts go straight to `sender`.
        """
        self._news, self._sender = self._loop.create_future(), sender
        if self._waiting or self.done:
            self.wake()
        return self._news

    def wake(self) -> None:
        self._sender = None
        if self._news is not None and not self._news.done():
            self._news.set_result(None)

    def take(self) -> dict[int, list[Part]]:
        """All the parts that wait, by choice."""
        waiting, self._waiting, self._count = self._waiting, {}, 0
        if self.full:
            self.full = False
            self._room.set()
        return waiting

    def usage(self) -> Usage:
        turns = self._turns
        firsts = turns[:: len(turns) // len(self._plans)]  # a prompt's choices count it once
        cached = [turn.cached_tokens for turn in firsts if turn.cached_tokens is not None]
        return Usage(
            prompt_tokens=sum(plan.prompt_tokens for plan in self._plans),
            completion_tokens=sum(turn.parser.tokens for turn in turns),
            reasoning_tokens=sum(turn.parser.reasoning_tokens for turn in turns),
            cached_tokens=sum(cached) if cached else None,
        )

    def verdict(self, turn: Turn) -> str:
        """How a turn ended, once the exchange is over."""
        if verdict := self._verdicts.get(turn.choice):
            return verdict.code
        return self.error.code if self.error else "cancelled"

    def fail(self, error: GatewayError, turn: Turn | None = None) -> None:
        """End every turn with this error, unless the exchange is over already."""
        if not self.done:
            running = (each for each in self._turns if each.choice not in self._verdicts)
            self.error, self.failed = error, turn or next(running, self._turns[0])
            self._end()

    async def aclose(self) -> None:
        """Cancel the turns that still run, and wait for them to end."""
        self._end()
        await asyncio.wait(self._tasks)
        self._tasks.clear()  # a cancelled task refers back to the exchange, which makes a cycle

    # The turns' side.

    def begin(self) -> None:
        if not self.begun:
            self.begun = True
            self.wake()

    def label(self, turn: Turn) -> Label:
        return self._label(turn)

    def put(self, choice: int, parts: list[Part]) -> None:
        if self._sender is None:
            self._queue(choice, parts)
        elif not self._sender(choice, parts):
            self.wake()

    def _queue(self, choice: int, parts: list[Part]) -> None:
        if self._kept:
            self._kept[choice] += parts
            return
        if choice in self._waiting:
            self._waiting[choice] += parts
            self._count += len(parts)
            self.full = self._count >= limits.WAITING_PARTS
        else:
            self._waiting[choice] = parts
        self.wake()

    def take_back_answer(self, choice: int) -> None:
        self._kept[choice] = [part for part in self._kept[choice] if isinstance(part, Reasoning)]

    async def drained(self) -> None:
        self._room.clear()
        try:
            async with asyncio.timeout(self._client_timeout):
                await self._room.wait()
        except TimeoutError:
            raise RequestError("The client stopped reading.", None, "request_timeout") from None

    async def _run(self, turn: Turn) -> None:
        try:
            with salted(turn.plan.sampling.cache_salt):
                verdict = self._verdicts[turn.choice] = await turn.run()
        except Exception as error:
            self.fail(for_client(error, turn.plan.grammar_param), turn)
            return
        self.begun, turn.ended = True, time.monotonic()
        if verdict.cause is not None:
            self.fail(TurnError(verdict.code, verdict.cause), turn)
        elif len(self._verdicts) == len(self._turns) and not self.done:
            self._succeed()

    def _succeed(self) -> None:
        # Only now may a call go out: until every choice has passed, an error could follow it.
        for turn in self._turns:
            verdict = self._verdicts[turn.choice]
            if held := turn.held(verdict):
                self._queue(turn.choice, held)
            logprobs = None if turn.logprobs is None else turn.logprobs.sent
            parts = merged(self._kept[turn.choice]) if self._kept else []
            self.outcomes.append(Outcome(turn.transcript, verdict, logprobs, parts))
        self._end()

    def _end(self) -> None:
        if not self.done:
            self.done = True
            for turn, task in zip(self._turns, self._tasks, strict=True):
                turn.ended = turn.ended or time.monotonic()
                if task is not asyncio.current_task():
                    task.cancel()
            self.wake()


def _reseeded(plan: Plan, choice: int) -> Plan:
    """Give each choice a seed of its own, or all would be the same."""
    if plan.sampling.seed is None or not choice:
        return plan
    seed = (plan.sampling.seed + choice) % (1 << 63)
    return replace(plan, sampling=replace(plan.sampling, seed=seed))

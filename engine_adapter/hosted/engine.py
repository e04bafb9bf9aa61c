"""The engine's step: schedule, draft, run one forward pass, mask, sample and commit.

Between steps, a sequence's tokens, grammar and cache hold committed tokens only, so preemption has
no draft to undo. An error in one sequence fails only that sequence. If a whole pass fails, its
sequences are run one by one to find the cause, and later passes are kept smaller.
docs/reference/hosted-engine.md lists the invariants.
"""

import logging
import queue
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, Protocol

import torch

from engine_adapter.hosted.grammar.constraint import GrammarError
from engine_adapter.hosted.model.batch import MAX_DRAFTS, Piece
from engine_adapter.hosted.model.model import Model
from engine_adapter.hosted.model.sampler import Draw, sample
from engine_adapter.hosted.scheduling.cache import Allocation, Cache
from engine_adapter.hosted.scheduling.scheduler import Scheduler, Work
from engine_adapter.hosted.scheduling.sequence import Sequence
from engine_adapter.protocol import Burst

log = logging.getLogger("burstgate.engine")


class Drafter(Protocol):
    """Proposes draft tokens. The engine validates every one."""

    def propose(self, limits: dict[Sequence, int], load: int) -> dict[Sequence, list[int]]:
        """At most `limits[sequence]` drafts for each, in a step that has `load` other tokens."""

    def observe(self, sequence: Sequence, tokens: list[int]) -> None:
        """Learn from the tokens that were committed after the last proposal."""

    def forget(self, sequence: Sequence) -> None:
        """Drop all that is kept for a sequence, which has ended or been preempted."""


@dataclass(slots=True)
class Totals:
    steps: int = 0
    step_seconds: float = 0.0
    forward_seconds: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    failures: int = 0
    failed_steps: int = 0


class StepLoop:
    """`submit` and `cancel` may be called from any thread. One thread calls `step`."""

    def __init__(
        self, model: Model, cache: Cache, drafter: Drafter | None = None, step_tokens: int = 256
    ) -> None:
        self.model = model
        self.cache = cache
        self.drafter = drafter
        self.scheduler = Scheduler(cache, step_tokens)
        self.totals = Totals()
        self.step_began: float | None = None  # by `time.monotonic`, while a step is running
        self.after_step: Callable[[], None] = lambda: None  # runs after a step's listeners
        self.max_length = min(model.context_length, cache.capacity)
        # (sequence, True) submits and (sequence, False) cancels. One queue keeps them in order.
        self._inbox: queue.SimpleQueue[tuple[Sequence, bool]] = queue.SimpleQueue()

    def submit(self, sequence: Sequence) -> None:
        if not 0 < len(sequence.tokens) < sequence.limit <= self.max_length:
            raise ValueError("a sequence needs a prompt, and room for a token after it")
        self._inbox.put((sequence, True))

    def cancel(self, sequence: Sequence) -> None:
        """Stop a sequence before the next step. It may have ended already."""
        self._inbox.put((sequence, False))

    def step(self, patience: float = 0.0) -> bool:
        """Run one step, or return False if nothing turns up to do in `patience` seconds."""
        self._read_inbox(patience)
        self.step_began = time.monotonic()
        try:
            return self._step()
        finally:
            self.step_began = None
            self.after_step()

    def _step(self) -> bool:
        began = time.perf_counter()
        schedule = self.scheduler.schedule()
        for sequence in schedule.preempted:
            self.totals.preemptions += 1
            self._forget(sequence)
        if not schedule.works:
            return False

        self._draft(schedule.works)
        works = [work for work in schedule.works if self._check_drafts(work)]
        try:
            draws = self._run(works)
        except Exception as error:
            self._recover(works, error.with_traceback(None))  # a traceback would pin GPU memory
        else:
            for work in works:
                draw = next(draws) if work.samples else None
                if work.sequence.allocation.blocks:  # no blocks means that its grammar failed it
                    with self._failing_alone(work.sequence):
                        self._commit(work, draw)
        self.totals.steps += 1
        self.totals.step_seconds += time.perf_counter() - began
        return True

    def fail_all(self, error: Exception) -> None:
        self._read_inbox(0)
        for sequence in [*self.scheduler.running, *self.scheduler.waiting]:
            self.scheduler.remove(sequence)
            sequence.listener(error)
        self.after_step()

    def _read_inbox(self, patience: float) -> None:
        while True:
            idle = not (self.scheduler.running or self.scheduler.waiting)
            try:
                sequence, wanted = self._inbox.get(idle and patience > 0, patience)
            except queue.Empty:
                return
            if wanted:
                self.scheduler.add(sequence)
            else:
                self._retire(sequence)

    def _draft(self, works: list[Work]) -> None:
        limits = {
            work.sequence: min(MAX_DRAFTS, work.sequence.limit - len(work.sequence.tokens) - 1)
            for work in works
            if work.samples and not work.sequence.suspect
        }
        if not (self.drafter and limits):
            return
        # Count prompt tokens as load only if some prompt needs further steps.
        reading = self.scheduler.waiting or not all(work.samples for work in works)
        load = sum(work.count for work in works) if reading else len(works)
        try:
            proposals = self.drafter.propose(limits, load)
        except Exception:
            log.exception("drafting failed, so this step has no drafts")
            return
        ceiling = self.scheduler.ceiling
        room = ceiling - sum(work.count for work in works) if ceiling else MAX_DRAFTS * len(works)
        for work in works:
            most = min(limits.get(work.sequence, 0), room)
            work.drafts = proposals.get(work.sequence, [])[:most]
            room -= len(work.drafts)

    def _check_drafts(self, work: Work) -> bool:
        """Cut the drafts at the first that cannot be committed. False if the sequence failed."""
        if not work.drafts:
            return True
        sequence, length = work.sequence, len(work.sequence.tokens)
        with self._failing_alone(sequence):
            work.drafts = _before_stop(work.drafts, sequence.stops, self.model.vocabulary_size)
            if sequence.constraint:
                work.drafts = sequence.constraint.allowed(work.drafts)
            # Drafts may take free blocks, but never preempt another sequence.
            room = self.cache.grow(sequence.allocation, length + len(work.drafts))
            del work.drafts[room - length :]
            return True
        return False

    def _run(self, works: list[Work]) -> Iterator[Draw]:
        if not works:
            return iter(())
        began = time.perf_counter()
        logits = self.model.forward([_piece(work) for work in works])
        self.totals.forward_seconds += time.perf_counter() - began
        sampling = [work for work in works if work.samples]
        for work in sampling:  # masks are built while a GPU is still running the pass
            if work.sequence.constraint or work.sequence.bans:
                self._mask(work)
        return iter(sample(logits, sampling) if sampling else ())

    def _mask(self, work: Work) -> None:
        sequence = work.sequence
        with self._failing_alone(sequence):
            if sequence.constraint:
                work.masks = sequence.constraint.masks(work.drafts)
            if sequence.bans:
                work.masks = sequence.bans.masks(sequence.tokens, work.drafts, work.masks)

    def _commit(self, work: Work, draw: Draw | None) -> None:
        sequence, allocation = work.sequence, work.sequence.allocation
        settled = allocation.computed + work.count
        if draw is None:
            self.cache.advance(allocation, sequence.tokens, settled)
            self.cache.snapshot(allocation, settled)
            return
        if not draw.tokens and work.drafts:  # NaN logits may come from a draft, so retry without
            self._retry_alone(sequence)
            return
        if not draw.tokens:
            raise FloatingPointError("the model's logits are not finite")

        burst = Burst(draw.tokens, logprobs=draw.logprobs)
        if len(sequence.tokens) == sequence.prompt_length:
            burst.cached_tokens = sequence.cached_tokens
            self.totals.prompt_tokens += sequence.prompt_length
            self.totals.cached_tokens += sequence.cached_tokens or 0
        for token in draw.tokens:
            if sequence.constraint and token in sequence.constraint.stops:
                sequence.constraint = None  # with `ignore_eos`, go on without the grammar
            elif sequence.constraint:
                sequence.constraint.commit(token)
        sequence.tokens += draw.tokens
        sequence.suspect = False
        self.cache.advance(allocation, sequence.tokens, len(sequence.tokens) - 1)
        self.cache.snapshot(allocation, settled)

        self.totals.generated_tokens += len(draw.tokens)
        self.totals.drafted_tokens += len(work.drafts)
        self.totals.accepted_tokens += len(draw.tokens) - 1
        if self.drafter:
            self.drafter.observe(sequence, draw.tokens)
        burst.finish = _finish(sequence)
        if burst.finish:
            self._retire(sequence)
        sequence.listener(burst)

    @contextmanager
    def _failing_alone(self, sequence: Sequence) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(sequence, error)

    def _recover(self, works: list[Work], error: Exception) -> None:
        """Handle a failed forward pass, which leaves its sequences' cache in an unknown state."""
        self.totals.failed_steps += 1
        size = sum(work.count + len(work.drafts) for work in works)
        if len(works) > 1 or (size > 1 and _is_out_of_memory(error)):
            ids = [work.sequence.request_id for work in works]
            log.warning(
                "a step of %d tokens failed, so %r will each run alone: %r", size, ids, error
            )
            self.scheduler.stay_below(size)
            for work in works:
                if work.sequence.allocation.blocks:
                    self._retry_alone(work.sequence)
        elif works[0].sequence.allocation.blocks:
            self.scheduler.ceiling = None  # the request was the cause, and not the size
            self._fail(works[0].sequence, error)
        # Run a one-token pass. If the device itself is broken, this raises and ends the engine.
        allocation = Allocation()
        if self.cache.admit(allocation, [0]):
            assert allocation.state_slot is not None
            piece = Piece([0], 0, 1, allocation.blocks, allocation.state_slot, wanted=1)
            self.model.forward([piece]).cpu()
            self.cache.release(allocation)

    def _retry_alone(self, sequence: Sequence) -> None:
        """Run a sequence again by itself, with a fresh allocation and no drafts."""
        sequence.suspect = True
        self.totals.preemptions += 1
        self.scheduler.preempt(sequence)
        self._forget(sequence)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        if not isinstance(error, GrammarError):
            log.error("the request %r failed: %r", sequence.request_id, error, exc_info=error)
        self.totals.failures += 1
        self._retire(sequence)
        sequence.listener(error)

    def _retire(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self._forget(sequence)

    def _forget(self, sequence: Sequence) -> None:
        sequence.occurrences = None
        if self.drafter:
            self.drafter.forget(sequence)


def _is_out_of_memory(error: Exception) -> bool:
    """The message is searched too, since the CPU and cuBLAS raise a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "alloc" in str(error).lower()


def _before_stop(drafts: list[int], stops: frozenset[int], vocabulary_size: int) -> list[int]:
    """Cut drafts before a stop token, so that a stop is always the last token of a burst.

    Nothing is lost: the token after the last draft is sampled anyway.
    """
    for index, token in enumerate(drafts):
        if token in stops or not 0 <= token < vocabulary_size:
            return drafts[:index]
    return drafts


def _piece(work: Work) -> Piece:
    allocation = work.sequence.allocation
    assert allocation.state_slot is not None
    settled = allocation.computed + work.count
    tokens = work.sequence.tokens[allocation.computed : settled] + work.drafts
    wanted = len(work.drafts) + 1 if work.samples else 0
    return Piece(
        tokens, allocation.computed, settled, allocation.blocks, allocation.state_slot, wanted
    )


def _finish(sequence: Sequence) -> Literal["stop", "length"] | None:
    if sequence.tokens[-1] in sequence.stops:
        return "stop"
    return "length" if len(sequence.tokens) >= sequence.limit else None

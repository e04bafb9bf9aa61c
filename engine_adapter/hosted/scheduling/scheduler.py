"""Which sequences run in a step, and for how many tokens.

Sequences wait in order of priority, and then of arrival. One is admitted when its whole prompt
fits, so only decoding can run out of blocks, and then the youngest sequence gives way. Any one
sequence fits the cache alone, so the oldest that runs always gets on.
"""

from collections import deque
from dataclasses import dataclass, field

from engine_adapter.hosted.grammar.constraint import Mask
from engine_adapter.hosted.scheduling.cache import Cache
from engine_adapter.hosted.scheduling.sequence import Sequence


@dataclass(slots=True)
class Work:
    """One sequence's part in one step. Drafts live here, and end with the step."""

    sequence: Sequence
    count: int  # committed tokens to read
    samples: bool  # whether those reach the sequence's end
    drafts: list[int] = field(default_factory=list)
    masks: list[Mask] | None = None  # one more than the drafts, under a grammar or a ban


@dataclass(slots=True)
class Schedule:
    works: list[Work] = field(default_factory=list)
    preempted: list[Sequence] = field(default_factory=list)


class Scheduler:
    def __init__(self, cache: Cache, step_tokens: int) -> None:
        self.cache = cache
        self.step_tokens = step_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first

    def add(self, sequence: Sequence) -> None:
        """It waits ahead of those whose priority is a higher number, unless they have run."""
        at, priority = len(self.waiting), sequence.sampling.priority
        for ahead in reversed(self.waiting):
            if ahead.sampling.priority <= priority or ahead.cached_tokens is not None:
                break
            at -= 1
        self.waiting.insert(at, sequence)

    def schedule(self) -> Schedule:
        schedule = Schedule()
        for sequence in list(self.running):
            length = len(sequence.tokens)
            while sequence.lease.blocks and self.cache.grow(sequence.lease, length) < length:
                schedule.preempted.append(self.running[-1])
                self.preempt(self.running[-1])

        # Every running sequence gets a token, so that a long prompt never silences a stream.
        budget = self.step_tokens - len(self.running)
        for sequence in self.running:
            schedule.works.append(work := _work(sequence, 1 + max(budget, 0)))
            budget -= work.count - 1
        may_admit = not schedule.preempted
        while may_admit and self.waiting and budget > 0 and self._admit(self.waiting[0]):
            self.running.append(sequence := self.waiting.popleft())
            schedule.works.append(work := _work(sequence, budget))
            budget -= work.count

        if suspects := [work for work in schedule.works if work.sequence.suspect]:
            schedule.works = suspects[:1]
        return schedule

    def preempt(self, sequence: Sequence) -> None:
        """Take a running sequence's memory. Its tokens and its grammar stay as they are."""
        self.remove(sequence)
        self.waiting.appendleft(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence, wherever it is. It may be gone already."""
        if sequence in self.running:
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self.cache.release(sequence.lease)

    def _admit(self, sequence: Sequence) -> bool:
        # Without a block to spare, the newcomer would be preempted before it had paid its way.
        if not self.cache.admit(sequence.lease, sequence.tokens, spare=min(len(self.running), 1)):
            return False
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.lease.computed
        return True


def _work(sequence: Sequence, budget: int) -> Work:
    count, lease = min(sequence.pending, budget), sequence.lease
    for landmark in lease.landmarks:
        if landmark > lease.computed:
            count = min(count, landmark - lease.computed)
    return Work(sequence, count, samples=count == sequence.pending)

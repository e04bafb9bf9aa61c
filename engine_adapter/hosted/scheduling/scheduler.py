"""Which sequences run in a step, and for how many tokens.

Sequences rank by priority, and then by arrival. That order decides which is admitted, whose prompt
is read first, and which is preempted. A sequence is admitted only when its whole prompt fits, so
only decoding can run out of blocks, and then the last in rank is preempted. Any one sequence fits
the cache alone, so the first in rank always makes progress.
"""

from bisect import insort
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from engine_adapter.hosted.grammar.constraint import Mask
from engine_adapter.hosted.scheduling.cache import Cache
from engine_adapter.hosted.scheduling.sequence import Sequence

_RANK = attrgetter("sampling.priority", "arrival")
_FIRST_CAUTION, _LONGEST_CAUTION = 64, 4096  # steps


@dataclass(slots=True)
class Work:
    """One sequence's part in one step. Drafts live here, and end with the step."""

    sequence: Sequence
    count: int  # committed tokens to read
    samples: bool  # whether that reaches the sequence's end, so that a token is sampled
    drafts: list[int] = field(default_factory=list)
    masks: list[Mask] | None = None  # one for each usable position, under a grammar or a ban


@dataclass(slots=True)
class Schedule:
    works: list[Work] = field(default_factory=list)
    preempted: list[Sequence] = field(default_factory=list)


class Scheduler:
    def __init__(self, cache: Cache, step_tokens: int) -> None:
        self.cache = cache
        self.step_tokens = step_tokens
        # The most tokens and drafts in a pass, after one has failed.
        self.ceiling: int | None = None
        self.waiting: list[Sequence] = []  # both are in order of rank
        self.running: list[Sequence] = []
        self._arrivals = count()
        self._caution = _FIRST_CAUTION  # how many steps a ceiling lasts
        self._since_failure = _LONGEST_CAUTION * 2
        self._suspects_turn = False

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        insort(self.waiting, sequence, key=_RANK)

    def schedule(self) -> Schedule:
        schedule = Schedule()
        for sequence in list(self.running):
            allocation, length = sequence.allocation, len(sequence.tokens)
            while allocation.blocks and self.cache.grow(allocation, length) < length:
                self._preempt_last(schedule)
        if self._since_failure >= self._caution:
            self.ceiling = None
        self._share_out(schedule, min(self.ceiling or self.step_tokens, self.step_tokens))
        self._since_failure += bool(schedule.works)

        # A suspect runs alone, in every other step, so that the rest keep moving.
        trusted = [work for work in schedule.works if not work.sequence.suspect]
        self._suspects_turn = not self._suspects_turn
        if len(trusted) < len(schedule.works) and (self._suspects_turn or not trusted):
            suspects = (work for work in schedule.works if work.sequence.suspect)
            schedule.works = [min(suspects, key=lambda work: work.sequence.pending)]
        elif self.ceiling and len(trusted) > self.ceiling:  # too many for a pass, so they rotate
            first = self._since_failure * self.ceiling % len(trusted)
            schedule.works = (trusted * 2)[first : first + self.ceiling]
        else:
            schedule.works = trusted
        return schedule

    def stay_below(self, size: int) -> None:
        """Cap passes below a size that has failed. Repeated failures make the cap last longer."""
        if self._since_failure >= 2 * _LONGEST_CAUTION:
            self._caution = _FIRST_CAUTION
        elif self.ceiling is None:
            self._caution = min(2 * self._caution, _LONGEST_CAUTION)
        self.ceiling, self._since_failure = max(size * 3 // 4, 1), 0

    def preempt(self, sequence: Sequence) -> None:
        """Free a running sequence's cache, and queue it again with its tokens and grammar."""
        self.remove(sequence)
        insort(self.waiting, sequence, key=_RANK)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence, wherever it is. It may be gone already."""
        if sequence in self.running:
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self.cache.release(sequence.allocation)

    def _share_out(self, schedule: Schedule, tokens: int) -> None:
        """Divide a step's tokens. Each running sequence gets one, so a long prompt stalls none."""
        running, waiting, works = self.running, self.waiting, schedule.works
        admitting, spent = not schedule.preempted, 0
        while True:
            at, spare = len(works), tokens - len(running) - spent
            if (
                admitting
                and waiting
                and (spare > 0 or waiting[0].suspect)
                and (at == len(running) or _RANK(waiting[0]) < _RANK(running[at]))
            ):
                admitting = self._admit_first(schedule, at)
                spare = tokens - len(running) - spent
            if at == len(running):
                return
            sequence = running[at]
            works.append(work := _work(sequence, tokens if sequence.suspect else 1 + max(spare, 0)))
            spent += 0 if sequence.suspect else work.count - 1

    def _admit_first(self, schedule: Schedule, at: int) -> bool:
        """Admit the first waiting sequence, preempting less urgent ones if that makes room."""
        sequence, running = self.waiting[0], self.running
        # Keep a block spare, or the new sequence would be preempted almost at once.
        while not self.cache.admit(
            sequence.allocation, sequence.tokens, spare=min(len(running), 1)
        ):
            # Preempt nothing if the sequence would not fit even without the less urgent ones.
            staying = [
                each for each in running if each.sampling.priority <= sequence.sampling.priority
            ]
            blocks = sum(len(each.allocation.blocks) for each in staying) + min(len(staying), 1)
            room = (self.cache.blocks - blocks) * self.cache.block_size
            if len(staying) == len(running) or len(sequence.tokens) > room:
                return False
            self._preempt_last(schedule)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.allocation.computed
        running.insert(at, self.waiting.pop(0))
        return True

    def _preempt_last(self, schedule: Schedule) -> None:
        schedule.preempted.append(self.running[-1])
        self.preempt(self.running[-1])


def _work(sequence: Sequence, budget: int) -> Work:
    count, allocation = min(sequence.pending, budget), sequence.allocation
    for checkpoint in allocation.state_checkpoints:
        if checkpoint > allocation.computed:
            count = min(count, checkpoint - allocation.computed)
    return Work(sequence, count, samples=count == sequence.pending)

"""What a turn remembers of its legs and their bursts, for the log, the metrics and the tape."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum

from engine_adapter.protocol import Trail


class Cause(StrEnum):
    """What began a leg."""

    START = "start"
    BUDGET = "budget"
    RECOVERY = "recovery"
    LOOP = "loop"  # a recovery from reasoning that repeated itself
    REWRITE = "rewrite"  # a call that could not be read is written again
    RESTORE = "restore"  # the rewrites failed, so the first attempt is put back, with no engine
    QUOTED_STOP = "quoted_stop"  # the model wrote a stop token only to quote it
    FAILOVER = "failover"


@dataclass(slots=True)
class LegRecord(Trail):
    cause: str = Cause.START  # a string, since a tape may name a cause that is not listed here
    keep: int = 0  # how many of the turn's earlier tokens the leg keeps
    injected: list[int] = field(default_factory=list)
    bursts: list[tuple[float, list[int]]] = field(default_factory=list)  # ms since the start, ids


class BurstLog:
    """Every burst of a turn, kept because any turn may yet fail and need a tape.

    The lists are flat, so that a burst leaves nothing for the garbage collector to scan.
    """

    def __init__(self) -> None:
        self.times: list[float] = []  # by the monotonic clock; bursts read together share one
        self.sizes: list[int] = []
        self.tokens: list[int] = []  # including those that a later leg took back
        self._starts = [0]  # each leg's first burst

    def add(self, time: float, tokens: list[int]) -> None:
        self.times.append(time)
        self.sizes.append(len(tokens))
        self.tokens += tokens

    def cut(self, unread: int) -> None:
        """Trim the last burst, whose leg ended before its last `unread` tokens."""
        self.sizes[-1] -= unread
        del self.tokens[len(self.tokens) - unread :]

    def begin_leg(self) -> None:
        self._starts.append(len(self.sizes))

    def by_leg(self, since: float) -> Iterator[list[tuple[float, list[int]]]]:
        """Each leg's bursts, with their times in ms after `since`."""
        at = 0
        for start, end in zip(self._starts, [*self._starts[1:], len(self.sizes)], strict=True):
            bursts = []
            for time, size in zip(self.times[start:end], self.sizes[start:end], strict=True):
                bursts.append(((time - since) * 1000, self.tokens[at : at + size]))
                at += size
            yield bursts

    def waits(self) -> Iterator[tuple[float, int]]:
        """For each read after the first: the seconds since the previous one, and its tokens."""
        before, last, count = None, None, 0
        for time, size in zip(self.times, self.sizes, strict=True):
            if time != last:
                if before is not None and last is not None:
                    yield last - before, count
                before, last, count = last, time, 0
            count += size
        if before is not None and last is not None:
            yield last - before, count

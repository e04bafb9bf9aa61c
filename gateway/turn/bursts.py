"""Every burst of a turn, as it came. Any turn may yet fail and need its tape, so all keep theirs.

That takes three appends to flat arrays for each burst: 12 bytes, and 4 for each token.
"""

from array import array
from collections.abc import Iterator


class BurstLog:
    def __init__(self) -> None:
        self.times = array("d")  # by the monotonic clock; bursts that were read together share one
        self.sizes = array("I")
        self.tokens = array("I")  # those that a later leg took back too
        self._starts = [0]  # each leg's first burst

    def add(self, time: float, tokens: list[int]) -> None:
        self.times.append(time)
        self.sizes.append(len(tokens))
        self.tokens.fromlist(tokens)

    def cut(self, unread: int) -> None:
        """The last burst's leg ended so many tokens before the burst did."""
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
                bursts.append(((time - since) * 1000, self.tokens[at : at + size].tolist()))
                at += size
            yield bursts

    def waits(self) -> Iterator[tuple[float, int]]:
        """For each read but the first, the seconds since the one before, and its tokens."""
        before, last, count = None, None, 0
        for time, size in zip(self.times, self.sizes, strict=True):
            if time != last:
                if before is not None and last is not None:
                    yield last - before, count
                before, last, count = last, time, 0
            count += size
        if before is not None and last is not None:
            yield last - before, count

"""Lays out a page's timeline and histogram, in percent. Both have a bounded number of bars."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from gateway.inspector.view import BurstView, Phase, TapeView
from gateway.inspector.words import counted, describe_time

COLUMNS = 200
SIZE_BARS = 12


@dataclass(frozen=True, slots=True)
class Column:
    """The bursts of one slice of time. Its height is their mean size."""

    left: float
    width: float
    size: float
    phases: Counter[Phase]
    row: int  # the row of tokens that holds its first burst
    title: str


@dataclass(frozen=True, slots=True)
class Timeline:
    columns: list[Column]
    top: int  # the burst size at the top of the axis
    ticks: list[tuple[float, str]]
    legs: list[tuple[float, str]]
    repairs: list[tuple[float, int]]  # each one's horizontal position, and its row of tokens


def timeline(view: TapeView, bursts: Iterable[tuple[int, BurstView]]) -> Timeline:
    """`bursts` pairs each of the view's bursts with the number of its row on the page."""
    span = max(view.duration, 1.0)
    # With few bursts, use wider columns, but keep each burst in a column of its own.
    times = sorted(burst.ms for leg in view.legs for burst in leg.bursts if not burst.injected)
    gap = min((b - a for a, b in itertools.pairwise(times)), default=span)
    count = COLUMNS if gap <= span / COLUMNS else max(40, math.ceil(span / gap))

    def place(ms: float) -> float:
        return ms / span * (100 - 100 / count)

    def left(ms: float) -> float:
        """A column's left edge: on a grid if the chart is full, or else at the burst's own time."""
        return place(ms) if count < COLUMNS else round(ms / span * (count - 1)) * 100 / count

    slices: dict[int, list[tuple[int, BurstView]]] = defaultdict(list)
    repairs: dict[int, tuple[float, int]] = {}
    for row, burst in bursts:
        number = round(burst.ms / span * (count - 1))
        if not burst.injected:
            slices[number].append((row, burst))
        if any(token.repaired for token in burst.tokens):
            repairs.setdefault(number, (left(burst.ms) + 50 / count, row))
    columns = [_column(left(members[0][1].ms), 100 / count, members) for members in slices.values()]
    step = _round_step(span / 5)
    return Timeline(
        columns,
        top=math.ceil(max((column.size for column in columns), default=1)),
        ticks=[
            (place(step * n) + 50 / count, describe_time(step * n))
            for n in range(int(span / step) + 1)
        ],
        legs=[
            (place(leg.bursts[0].ms) + (100 / count if leg.bursts[0].injected else 0), leg.cause)
            for leg in view.legs[1:]
            if leg.bursts
        ],
        repairs=list(repairs.values()),
    )


def histogram(sizes: Counter[int]) -> list[tuple[str, int]]:
    """How many bursts had each size, or each range of sizes if there are many."""
    largest = max(sizes, default=1)
    step = math.ceil(largest / SIZE_BARS)
    counts = Counter[int]()
    for size, count in sizes.items():
        counts[(size - 1) // step] += count
    return [
        (f"{'≤' * (step > 1)}{(bar + 1) * step}", counts[bar])
        for bar in range(math.ceil(largest / step))
    ]


def _column(left: float, width: float, members: list[tuple[int, BurstView]]) -> Column:
    phases = Counter(token.phase for _, burst in members for token in burst.tokens)
    row, first = members[0]
    tokens, bursts = counted(phases.total(), "token"), counted(len(members), "burst")
    title = f"{describe_time(first.ms)}: {tokens} in {bursts}"
    markers = [token.text for _, burst in members for token in burst.tokens if token.marker]
    if markers:
        title += f", with {' '.join(markers[:4])}{' …' * (len(markers) > 4)}"
    size = phases.total() / len(members)
    return Column(left, width, size, phases, row, title)


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)

"""Prints a summary. A list that is cut short says how much is left, and how to see it."""

from collections.abc import Iterator, Sequence, Sized

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from gateway.inspector.story import Mark
from gateway.inspector.summary.digest import Digest
from gateway.inspector.summary.groups import (
    FINE,
    Group,
    Summary,
    Turns,
    for_shell,
    in_order,
    ranked,
)
from gateway.inspector.words import counted, visible

SHORT_LIST = 10

_BOLD, _DIM, _RED = Style(bold=True), Style(dim=True), Style(color="red")
_YELLOW = Style(color="yellow")
_INDENT = 15


def print_summary(summary: Summary, console: Console, everything: bool = False) -> None:
    # Print Segments: rich interprets no markup in them, and prints thousands quickly.
    lines = _lines(summary, None if everything else SHORT_LIST, console.width)
    segments = [segment for line in lines for segment in (*line, Segment.line())]
    console.print(Segments(segments), soft_wrap=True, end="")


def _lines(summary: Summary, most: int | None, width: int) -> Iterator[list[Segment]]:
    yield [Segment(visible(str(summary.folder)), _BOLD), Segment(f": {summary.heading()}")]
    if summary.turns:
        yield from _counts(summary.total, width)
        yield [Segment("Each number counts turns. Verdicts are those given at the time.", _DIM)]
        if changed := summary.total.marks.get(Mark.CHANGED):
            turns = counted(len(changed), "turn")
            yield [Segment(f"Today {turns} would get another: see --only changed.", _YELLOW)]
        if edited := summary.total.marks.get(Mark.EDITED):
            tapes = counted(len(edited), "tape")
            yield [Segment(f"The checksum is wrong on {tapes}: see --only edited.", _YELLOW)]
        for title, groups in (("model", summary.models), ("tool", summary.tools)):
            yield from ([], [Segment(f"By {title}", _BOLD)])
            for group in groups[:most]:
                yield from _group(group, width)
            yield from _rest(groups, most, title)
        yield from _turns(summary, most)
    elif not summary.left_out:
        yield [Segment("There are no tapes here. burstgate serve --record FOLDER writes them.")]
    if summary.skipped:
        yield from ([], [Segment(f"Not counted: {summary.describe_skipped()}", _BOLD + _YELLOW)])
        for each in summary.skipped[:most]:
            yield [Segment(f"  {summary.name_of(each.path)}"), Segment(f": {each.reason}", _DIM)]
        yield from _rest(summary.skipped, most, "file")


def _group(group: Group, width: int) -> Iterator[list[Segment]]:
    yield [Segment(f"  {group.name}", _BOLD), Segment(f": {counted(len(group.turns), 'turn')}")]
    yield from _counts(group, width)


def _counts(group: Group, width: int) -> Iterator[list[Segment]]:
    verdicts = [_count(code, turns, _style(code)) for code, turns in ranked(group.verdicts)]
    yield from _wrapped("verdicts", verdicts, width)
    yield from _wrapped("turns", _marks(group), width)
    for label, counts in (("recovered", group.recoveries), ("repairs", group.repairs)):
        yield from _wrapped(label, [_count(*each, _YELLOW) for each in ranked(counts)], width)


def _turns(summary: Summary, most: int | None) -> Iterator[list[Segment]]:
    """List the turns. With neither `--all` nor `--only`, list only the failed ones, if any."""
    failed = summary.total.marks.get(Mark.FAILED) if most and not summary.words else None
    turns = [summary.turns[place] for place in failed] if failed else summary.turns
    noun = "failed turn" if failed else "turn"
    yield from ([], [Segment(f"{noun.capitalize()}s, the latest first", _BOLD)])
    rows = [(turn, _cells(turn)) for turn in turns[:most]]
    widths = [max(map(cell_len, column)) for column in zip(*(row for _, row in rows), strict=True)]
    for turn, cells in rows:
        verdict, *others = (
            f"  {cell}{' ' * (width - cell_len(cell))}" if width else ""
            for cell, width in zip(cells, widths, strict=True)
        )
        path = f"  {for_shell(turn.path)}"
        yield [Segment(verdict, _style(turn.verdict)), Segment("".join(others) + path)]
    yield from _rest(turns, most, noun)
    yield [Segment("Open one with burstgate inspect PATH, or add --request ID.", _DIM)]


def _cells(turn: Digest) -> tuple[str, ...]:
    marks = ", ".join(mark for mark in turn.marks if mark is not Mark.FAILED)
    return turn.verdict, marks, turn.model, turn.request


def _rest(items: Sized, most: int | None, noun: str) -> Iterator[list[Segment]]:
    if most is not None and len(items) > most:
        rest = counted(len(items) - most, f"more {noun}")
        yield [Segment(f"  and {rest}, which --all lists", _DIM)]


def _marks(group: Group) -> list[Segment]:
    return [
        _count(mark, turns, _RED if mark == Mark.FAILED else None)
        for mark, turns in in_order(group.marks)
    ]


def _count(name: str, turns: Turns, style: Style | None) -> Segment:
    return Segment(f"{len(turns):,} {name}", style)


def _style(verdict: str) -> Style | None:
    return None if verdict in FINE else _RED


def _wrapped(label: str, items: Sequence[Segment], width: int) -> Iterator[list[Segment]]:
    """A comma-separated list, wrapped between items. An empty list yields no line."""
    line, cells = [Segment(f"    {label}".ljust(_INDENT), _DIM)], _INDENT
    for place, item in enumerate(items):
        if place and cells + item.cell_length + 3 > width:
            yield [*line, Segment(",")]
            line, cells = [Segment(" " * _INDENT)], _INDENT
        elif place:
            line.append(Segment(", "))
            cells += 2
        line.append(item)
        cells += item.cell_length
    if items:
        yield line

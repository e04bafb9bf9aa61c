"""Prints a tape's view. Phases are named in the margin, so it also reads without colour."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from gateway.inspector.story import Mark
from gateway.inspector.view import FaultView, LegView, Phase, TapeView, TokenView
from gateway.inspector.words import Sentence, describe_sizes, describe_time

_BOUNDARY = Segment("│", Style(dim=True))
_MARGIN = 22  # cells for the time and the phase
_COLOURS = {
    Phase.REASONING: Style(color="magenta"),
    Phase.CONTENT: Style(color="green"),
    Phase.CALL: Style(color="cyan"),
    Phase.MARKUP: Style(),
    Phase.DROPPED: Style(dim=True, strike=True),
    Phase.REWOUND: Style(color="red", strike=True),
}
_INJECTED = Style(color="yellow")
_CARETS = Style(color="yellow", bold=True)
_LOOPED = Style(color="red")
_AT_FAULT = Style(color="red", bold=True, underline=True)
_MARKER = Style(bold=True, reverse=True)
_REPAIRED = Style(color="yellow", underline=True)


@dataclass(slots=True)
class _Line:
    ms: float
    label: str
    colour: Style
    cells: int = 0
    segments: list[Segment] = field(default_factory=list)
    carets: str = ""  # under the tokens that were repaired, or are at fault
    notes: list[int | str] = field(default_factory=list)  # the repairs' numbers, and "fault"


def print_view(view: TapeView, console: Console) -> None:
    # Print only Text objects, since rich interprets markup and emoji codes in a string.
    def say(*parts: str | tuple[str, str]) -> None:
        console.print(Text.assemble(*parts), soft_wrap=True)

    say((view.name, "bold"))
    say(", ".join(f"{key} {value}" for key, value in view.facts.items()))
    if view.note:
        say((view.note, "italic"))
    say(f"{describe_sizes(view.sizes)}, over {describe_time(view.duration)}. │ starts a burst.")
    say()
    print_legs(view, console)
    say()
    for episode, fault in view.story:
        colour = "red" if episode.mark in (Mark.ENGINE_FAULT, Mark.NOT_RECOVERED) else "yellow"
        say((f"Leg {episode.leg:<5}", f"bold {colour}"), episode.mark)
        _explain(episode.told, console)
        _point(fault, console)
    for breach in view.breaches:
        say(("Schema   ", "bold yellow"), Mark.OFF_SCHEMA)
        _explain(breach.told, console)
        _point(breach.where, console)
    for number, repair in enumerate(view.repairs, 1):
        say(("Repair   ", "bold yellow"), f"{repair.kind} [{number}], at token {repair.index}")
        _explain(repair.told, console)
    for loop in view.loops:
        say(("Loop     ", "bold red"), f"{loop.summary}: {loop.excerpt}")
    for call in view.calls:
        remark = f" ({call.remark})" if call.remark else ""
        say(("Call     ", "bold cyan"), f"{call.name} {call.arguments}".rstrip(), (remark, "red"))
    say(("Verdict  ", "bold"), (view.verdict, "bold red" if view.failed else "bold green"))
    for remark in view.remarks:
        say(f"         {remark}")
    if diagnosis := view.diagnosis:
        for at, told in enumerate(diagnosis.why):
            _explain(told, console, "" if at else "Why")
        if diagnosis.where is None:
            say(("Where    ", "bold"), "No token had arrived.")
        _point(diagnosis.where, console, "Where")
        for at, told in enumerate(diagnosis.changes):
            _explain(told, console, "" if at else "Change")


def print_legs(view: TapeView, console: Console) -> None:
    for number, leg in enumerate(view.legs, 1):
        title = Text.assemble((f"Leg {number}: {leg.cause}", "bold"), (f"  {leg.summary}", "dim"))
        title.rstrip()
        console.print(title, soft_wrap=True)
        segments, label = [], None
        for line in _lines(leg, max(console.width - _MARGIN, 20)):
            segments.append(Segment(f"{describe_time(line.ms):>9}  ", Style(dim=True)))
            name = "" if line.label == label else line.label
            segments.append(Segment(f"{name:<11}", line.colour + Style(strike=False)))
            segments += [*line.segments, Segment.line()]
            if line.carets:
                under = " " * _MARGIN + line.carets + "".join(f" [{note}]" for note in line.notes)
                segments += [Segment(under, _CARETS), Segment.line()]
            label = line.label
        console.print(Segments(segments), soft_wrap=True, end="")


def _explain(told: Sentence, console: Console, heading: str = "") -> None:
    """Print a sentence unwrapped, so that what it quotes can be copied and searched for."""
    parts = ((f"`{part}`", "bold") if at % 2 else part for at, part in enumerate(told.parts))
    console.print(Text.assemble((heading.ljust(9), "bold"), *parts), soft_wrap=True)


def _point(fault: FaultView | None, console: Console, heading: str = "") -> None:
    if fault is not None:
        _explain(Sentence((f"At {fault.place}: {fault.what}.",)), console, heading)
        marked = (f"»{fault.text}«", "bold red")
        console.print(Text.assemble(" " * 9, fault.before, marked, fault.after), soft_wrap=True)


def _lines(leg: LegView, width: int) -> Iterator[_Line]:
    """Break a leg into lines at each new phase, and at `width`, between bursts if possible."""
    line = None
    for burst in leg.bursts:
        for place, token in enumerate(burst.tokens):
            label, colour = token.phase.value, _COLOURS[token.phase]
            if burst.injected and token.phase is not Phase.REWOUND:
                label, colour = "injected", _INJECTED
            elif token.looped:
                label, colour = "loop", _LOOPED
            starts = place == 0 and not burst.injected
            cells = cell_len(token.text) + starts
            whole = _cells_in_phase(burst.tokens) + 1 if starts else cells
            needed = whole if whole <= width else cells
            if line is None or line.label != label or line.cells + needed > width:
                if line is not None:
                    yield line
                line = _Line(burst.ms, label, colour)
            if starts:
                line.segments.append(_BOUNDARY)
            line.segments.append(Segment(token.text, _style(token, colour)))
            if token.repaired or token.at_fault:
                line.carets = line.carets.ljust(line.cells + starts) + "^" * max(cells - starts, 1)
                line.notes += [*token.repairs, *["fault"] * token.begins_fault]
            line.cells += cells
    if line is not None:
        yield line


def _cells_in_phase(tokens: list[TokenView]) -> int:
    """The width in cells of the leading tokens that share one phase."""
    _, run = next(itertools.groupby(tokens, lambda token: token.phase))
    return sum(cell_len(token.text) for token in run)


def _style(token: TokenView, colour: Style) -> Style:
    style = colour + _MARKER if token.marker else colour
    if token.at_fault:
        return style + _AT_FAULT
    return style + _REPAIRED if token.repaired else style

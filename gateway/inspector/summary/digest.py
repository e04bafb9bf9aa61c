"""A digest: what a summary keeps of one tape. Its strings have been through `visible`."""

import re
from dataclasses import dataclass
from pathlib import Path

from gateway.inspector.repairs import explain
from gateway.inspector.story import CANCELLED, EDITED, Mark, elsewhere, story_of
from gateway.inspector.words import Sentence, clipped, sentence, visible
from gateway.tapes.outline import GOOD
from gateway.tapes.tape import Outline, Tape
from gateway.turn.legs import Cause

LONGEST_NAME = 100
MOST_NOTES = 8

_OFF_SCHEMA = "A call to `{tool}` was delivered, though it breaks that tool's schema."
_TIME = re.compile(r"(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)\.\d+-")  # as the recorder names a tape


@dataclass(frozen=True, slots=True)
class Digest:
    path: Path
    time: str  # in UTC, if the file's name has it
    request: str
    model: str
    verdict: str  # the recorded one, if the tape has it
    marks: tuple[Mark, ...]
    tools: tuple[str, ...]  # of its calls, and of those that were taken back
    at_fault: tuple[str, ...]  # the tools whose calls were refused
    failed_by: str | None  # the one among them for which the turn failed
    off_schema: tuple[str, ...]  # the tools whose delivered calls break their schemas
    recoveries: tuple[tuple[str, str | None], ...]  # each one's cause, and the tool at fault
    repairs: tuple[tuple[str, str | None], ...]  # each repair's kind, and its call's tool
    tokens: int
    notes: tuple[tuple[str, Sentence], ...]  # what happened, each under a heading
    last_words: str


def digest_of(tape: Tape, path: Path, outline: Outline, judged: str) -> Digest:
    """`judged` is the verdict that `outline` was made under.

    The tape needs its tokens only if it has a recovery.
    """
    header, repairs, verdict = tape.header, outline.repairs, tape.verdict or judged
    story, causes = story_of(tape, verdict), [leg.cause for leg in tape.legs]
    found = {
        Mark.FAILED: verdict not in (*GOOD, CANCELLED),
        Mark.REPAIRED: bool(repairs),
        Mark.OFF_SCHEMA: bool(outline.off_schema),
        Mark.LOOPED: tape.finish == "repetition" or Cause.LOOP in causes,
        Mark.CHANGED: verdict != judged and not tape.bystander,
        Mark.EDITED: tape.edited,
    } | {episode.mark: True for episode in story}
    notes: list[tuple[str, Sentence]] = [(episode.mark, episode.told) for episode in story]
    if found[Mark.CHANGED]:
        notes.insert(0, (Mark.CHANGED, Sentence(("Today it would be ", visible(judged), "."))))
    elif cause := elsewhere(tape) or outline.cause:
        notes.insert(0, ("cause", Sentence((visible(cause),))))
    if tape.edited:
        notes.insert(0, (Mark.EDITED, Sentence((EDITED,))))
    off_schema = tuple(dict.fromkeys(map(_tool, outline.off_schema)))
    notes += [(Mark.OFF_SCHEMA, sentence(_OFF_SCHEMA, tool=tool)) for tool in off_schema]
    notes += [(repair.kind, explain(repair)) for repair in repairs[:MOST_NOTES]]
    if (more := len(notes) + len(repairs[MOST_NOTES:]) - MOST_NOTES) > 0:
        notes[MOST_NOTES:] = [
            ("and more", Sentence((f"{more:,} more are shown with its tokens.",)))
        ]
    spoiled = (*(episode.spoiled for episode in story), outline.at_fault)
    at_fault = [_tool(name) for name in spoiled if name is not None]
    called = [_tool(name) for name in outline.calls]
    repaired = ((each.kind, None if each.tool is None else _tool(each.tool)) for each in repairs)
    recoveries = (
        (f"from {each.cause}", None if each.spoiled is None else _tool(each.spoiled))
        for each in story
        if each.mark is Mark.RECOVERED
    )
    time = _TIME.match(path.name)
    return Digest(
        path,
        time="{}-{}-{} {}:{}:{}".format(*time.groups()) if time else "",
        request=clipped(header.request_id or "", 2 * LONGEST_NAME),
        model=clipped(header.model or f"(unnamed {header.format})", LONGEST_NAME),
        verdict=clipped(verdict, LONGEST_NAME),
        marks=tuple(mark for mark in Mark if found.get(mark)),
        tools=tuple(dict.fromkeys(at_fault + called)),
        at_fault=tuple(at_fault),
        failed_by=None if outline.at_fault is None else _tool(outline.at_fault),
        off_schema=off_schema,
        recoveries=tuple(dict.fromkeys(recoveries)),
        repairs=tuple(dict.fromkeys(repaired)),
        tokens=outline.tokens,
        notes=tuple(notes),
        last_words=visible(outline.tail),
    )


def _tool(name: str) -> str:
    return clipped(name, LONGEST_NAME) or "(unnamed)"

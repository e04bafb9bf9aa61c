"""What a summary keeps of one tape. Every string but its path has been through `visible`."""

import re
from dataclasses import dataclass
from pathlib import Path

from gateway.inspector.repairs import explain
from gateway.inspector.story import CANCELLED, GOOD, Mark, story_of, tool_at_fault
from gateway.inspector.visible import visible
from gateway.inspector.words import Sentence, clipped
from gateway.tapes.playback import Playback, play
from gateway.tapes.tape import Tape
from gateway.turn.legs import Cause
from parsers import Vocabulary
from parsers.events import CallEnd, CallStart, Repair

LONGEST_NAME = 100
MOST_NOTES = 8
LAST_TOKENS, LAST_CHARACTERS = 64, 160

_TIME = re.compile(r"(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)\.\d+-")  # as the recorder names a tape
_AFTER_CALLS = ("spare_markup", "broken_tag", "missing_closer")


@dataclass(frozen=True, slots=True)
class Digest:
    path: Path
    time: str  # in UTC, if the file's name has it
    request: str
    model: str
    verdict: str  # the one given at the time, if the tape has it
    marks: tuple[Mark, ...]
    tools: tuple[str, ...]  # of its calls, and of those that were taken back
    at_fault: tuple[str, ...]  # those whose calls were refused
    repairs: tuple[tuple[str, str | None], ...]  # each kind, with the tool in whose call it was
    tokens: int
    notes: tuple[tuple[str, Sentence], ...]  # what happened, each under a heading
    last_words: str


def digest_of(tape: Tape, path: Path, vocabulary: Vocabulary | None) -> Digest:
    tokens, header = tape.tokens(), tape.header
    playback = play(tape, max(len(tokens), 1), vocabulary)
    today, repairs = playback.verdict, playback.transcript.repairs
    verdict = tape.verdict or today.code
    story, causes = story_of(tape, verdict), [leg.cause for leg in tape.legs]
    found = {
        Mark.FAILED: verdict not in (*GOOD, CANCELLED),
        Mark.REPAIRED: bool(repairs),
        Mark.LOOPED: tape.finish == "repetition" or Cause.LOOP in causes,
        Mark.CHANGED: verdict != today.code,
    } | {episode.mark: True for episode in story}
    notes: list[tuple[str, Sentence]] = [(episode.mark, episode.told) for episode in story]
    if found[Mark.CHANGED]:
        notes.insert(0, (Mark.CHANGED, Sentence(("Today it would be ", visible(today.code), "."))))
    elif today.cause:
        notes.insert(0, ("cause", Sentence((visible(today.cause),))))
    notes += [(repair.kind, explain(repair)) for repair in repairs[:MOST_NOTES]]
    if (more := len(notes) + len(repairs[MOST_NOTES:]) - MOST_NOTES) > 0:
        notes[MOST_NOTES:] = [
            ("and more", Sentence((f"{more:,} more are shown with its tokens.",)))
        ]
    spoiled = (*(episode.spoiled for episode in story), tool_at_fault(playback))
    at_fault = [_tool(name) for name in spoiled if name is not None]
    called = [_tool(call.name) for call in playback.transcript.calls]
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
        repairs=_repairs_by_tool(playback) if repairs else (),
        tokens=len(tokens),
        notes=tuple(notes),
        last_words=_last_words(tape, tokens),
    )


def _tool(name: str) -> str:
    return clipped(name, LONGEST_NAME) or "(unnamed)"


def _repairs_by_tool(playback: Playback) -> tuple[tuple[str, str | None], ...]:
    """A repair is a call's if it lies among that call's tokens, or is in the markup after it."""
    starts = [event for event in playback.events if isinstance(event, CallStart)]
    ends = {event.index: event.end for event in playback.events if isinstance(event, CallEnd)}

    def tool_of(repair: Repair) -> str | None:
        call = next((each for each in reversed(starts) if each.start <= repair.start), None)
        if call is None:
            return None
        is_within = call.index not in ends or repair.start < ends[call.index]
        is_its = is_within or repair.kind in _AFTER_CALLS
        return _tool(call.name) if is_its else None

    return tuple(dict.fromkeys((each.kind, tool_of(each)) for each in playback.transcript.repairs))


def _last_words(tape: Tape, tokens: list[int]) -> str:
    pieces = tape.pieces | {token: text.encode() for text, token in tape.markers.items()}
    text = b"".join(pieces[token] for token in tokens[-LAST_TOKENS:]).decode(errors="replace")
    is_cut = len(tokens) > LAST_TOKENS or len(text) > LAST_CHARACTERS
    return "…" * is_cut + visible(text[-LAST_CHARACTERS:])

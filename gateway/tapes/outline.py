"""A turn's outline: what `inspect` counts. `--record` stores it on the tape's last line."""

from gateway.tapes.playback import Playback, play
from gateway.tapes.tape import Outline, RecordedRepair, Tape
from gateway.turn.turn import Turn
from parsers.events import CallEnd, CallStart, Repair
from parsers.turn.transcript import MOST_COPIES, Transcript
from parsers.turn.verdict import off_schema

GOOD = ("stop", "tool_calls", "length")
LAST_TOKENS, LAST_CHARACTERS = 64, 160

_AFTER_CALLS = ("spare_markup", "broken_tag", "missing_closer")


def outline_of_turn(tape: Tape, turn: Turn) -> Outline | None:
    """A live turn's outline. A turn with an error or repair is parsed again, to find the call."""
    if tape.verdict in GOOD and not turn.transcript.repairs:
        return _plain_outline(tape, turn.transcript, turn.off_schema)
    try:
        return outline_of(tape, play(tape, vocabulary=turn.plan.vocabulary))
    except Exception:  # the tape is still wanted, and `inspect` will show the error
        return None


def outline_of(tape: Tape, playback: Playback) -> Outline:
    breaches = off_schema(playback.verdict.calls, playback.rules.requirements)
    outline = _plain_outline(tape, playback.transcript, breaches)
    outline.repairs = _repairs(playback) if playback.transcript.repairs else []
    outline.cause, outline.at_fault = playback.verdict.cause, tool_at_fault(playback)
    return outline


def tool_at_fault(playback: Playback) -> str | None:
    calls, verdict = playback.transcript.calls, playback.verdict
    repeats = playback.transcript.most_copies
    if verdict.code == "truncated_tool_call":
        return next((call.name for call in calls if call.problem == "truncated"), None)
    if verdict.code == "output_loop" and calls and (calls[-1].problem or repeats > MOST_COPIES):
        return calls[-1].name
    return None if verdict.bad_call is None else calls[verdict.bad_call].name


def _plain_outline(tape: Tape, transcript: Transcript, breaches: list[str]) -> Outline:
    tokens = tape.tokens()
    pieces = tape.pieces | {token: text.encode() for text, token in tape.markers.items()}
    text = b"".join(pieces[token] for token in tokens[-LAST_TOKENS:]).decode(errors="replace")
    is_cut = len(tokens) > LAST_TOKENS or len(text) > LAST_CHARACTERS
    tail = "…" * is_cut + text[-LAST_CHARACTERS:]
    calls = [call.name for call in transcript.calls]
    return Outline(tokens=len(tokens), tail=tail, calls=calls, off_schema=breaches)


def _repairs(playback: Playback) -> list[RecordedRepair]:
    """The repairs, each with the tool whose call contains it or whose closing markup it repairs."""
    starts = [event for event in playback.events if isinstance(event, CallStart)]
    ends = {event.index: event.end for event in playback.events if isinstance(event, CallEnd)}

    def tool_of(repair: Repair) -> str | None:
        call = next((each for each in reversed(starts) if each.start <= repair.start), None)
        if call is None:
            return None
        is_within = call.index not in ends or repair.start < ends[call.index]
        return call.name if is_within or repair.kind in _AFTER_CALLS else None

    return [
        RecordedRepair(
            kind=each.kind,
            tool=tool_of(each),
            written=each.written,
            meant=each.meant,
            parameter=each.parameter,
        )
        for each in playback.transcript.repairs
    ]

"""What the gateway and its engines did to a turn, in plain words."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum

from engine_adapter.protocol import Failure
from gateway.inspector.words import Sentence, counted, sentence, visible
from gateway.tapes.outline import GOOD, tool_at_fault
from gateway.tapes.playback import play
from gateway.tapes.tape import Tape
from gateway.turn.legs import Cause, LegRecord

CANCELLED = "cancelled"
EDITED = "The file has been edited or damaged since it was recorded: its checksum is wrong."


class Mark(StrEnum):
    """A label for a turn, besides its verdict."""

    FAILED = "failed"
    REPAIRED = "repaired"
    LOOPED = "looped"
    RECOVERED = "recovered"
    NOT_RECOVERED = "not recovered"  # a recovery was tried, and the turn has no good verdict
    BUDGET = "cut at budget"
    FAILED_OVER = "failed over"
    ENGINE_FAULT = "engine fault"
    CHANGED = "changed"  # today's verdict differs from the recorded one
    EDITED = "edited"  # its file is no longer what the gateway wrote


@dataclass(frozen=True, slots=True)
class Episode:
    mark: Mark
    leg: int  # counted from 1
    told: Sentence
    spoiled: str | None = None  # the tool whose faulty call was taken back


def story_of(tape: Tape, verdict: str) -> list[Episode]:
    """The turn's recoveries, failovers and engine faults, in order. Most turns have none."""
    return [*_episodes(tape, Mark.RECOVERED if verdict in GOOD else Mark.NOT_RECOVERED)]


def elsewhere(tape: Tape) -> str | None:
    """An explanation, if the turn's error came from another part of its request."""
    if not tape.bystander or tape.verdict in (CANCELLED, "shutting_down"):
        return None
    return f"Its request failed with {tape.verdict}, but not for anything in this choice."


def _episodes(tape: Tape, recovery: Mark) -> Iterator[Episode]:
    for number, leg in enumerate(tape.legs, 1):
        kept = counted(leg.keep, "token")
        match leg.cause:
            case Cause.BUDGET:
                told = sentence(
                    "After {kept} the reasoning had used up its thinking budget, so the gateway "
                    "closed it for the model to answer.",
                    kept=kept,
                )
                yield Episode(Mark.BUDGET, number, told)
            case Cause.FAILOVER:
                where = "with `{replica}`" if leg.replica else "in a new request"
                template = f"The engine was lost, so the gateway kept {{kept}} and went on {where}."
                told = sentence(template, kept=kept, replica=leg.replica)
                yield Episode(Mark.FAILED_OVER, number, told)
            case Cause.LOOP:
                told = sentence(
                    "The reasoning was repeating itself, so after {kept} the gateway closed it for "
                    "the model to answer.",
                    kept=kept,
                )
                yield Episode(recovery, number, told)
            case Cause.QUOTED_STOP:
                told = sentence(
                    "After {kept} the model quoted a stop token, so the gateway wrote it in "
                    "ordinary tokens and had the model go on.",
                    kept=kept,
                )
                yield Episode(recovery, number, told)
            case Cause.RESTORE:
                told = sentence(
                    "That gave no valid call with the same values, so the gateway put the first "
                    "attempt back, and sent its error."
                )
                yield Episode(recovery, number, told)
            case Cause.RECOVERY | Cause.REWRITE if number > 1:
                before = replace(tape, legs=tape.legs[: number - 1], finish="stop")
                yield Episode(recovery, number, *_recovery(before, leg))
        for failure in leg.failures:
            yield Episode(Mark.ENGINE_FAULT, number, _failure(failure))


def _recovery(before: Tape, leg: LegRecord) -> tuple[Sentence, str | None]:
    """Explain a recovery, and name the tool whose call was taken back.

    A tape does not store the reason, so the legs `before` the recovery are judged again.
    """
    playback, limit = play(before), before.header.max_tokens
    verdict, finish = playback.verdict, playback.transcript.finish
    assert finish is not None
    kept = counted(leg.keep, "token")
    is_late = limit is not None and 4 * (finish.end + len(leg.injected)) >= 3 * limit
    has_stopped = finish.start < finish.end
    if is_late and leg.injected and not (has_stopped and verdict.cause):
        template = (
            "After {kept} the reasoning was near the limit of {limit}, so the gateway closed it to "
            "leave room for an answer."
        )
        return sentence(template, kept=kept, limit=f"{limit:,}"), None
    tool = tool_at_fault(playback)
    if verdict.cause is None:  # the parser has since learnt to read this turn
        template = "The turn would have failed, so the gateway kept {kept} and had the model go on."
    elif verdict.bad_answer:
        template = "The answer was refused as `{code}`, so the gateway had it written again."
    elif tool is None:
        deed = "closed the reasoning" if leg.injected else "kept {kept}"
        template = (
            f"The model stopped with no answer, which is `{{code}}`. The gateway {deed} and had "
            "it go on."
        )
    else:
        call = "call to `{tool}`" if tool else "call"
        template = (
            f"The model's {call} was refused as `{{code}}`. The gateway took it back and had the "
            "model write it again."
        )
    return sentence(template, kept=kept, code=verdict.code, tool=tool), tool


def _failure(failure: Failure) -> Sentence:
    """Explain an engine's failure, with its whole reason, which an operator needs."""
    reason = visible(failure.reason)
    if failure.replica is None:
        return Sentence(("No replica took the request: ", reason, ""))
    return Sentence(("The replica ", visible(failure.replica), " failed: ", reason, ""))

"""What the gateway and its engines did to a turn, in plain words."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum

from engine_adapter.protocol import Ending, Failure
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
    OFF_SCHEMA = "off schema"  # a call was delivered that breaks its tool's schema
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
    cause: str = ""  # what a recovery was to save the turn from: mostly an error's code
    spoiled: str | None = None  # the tool whose faulty call was taken back


def story_of(tape: Tape, verdict: str) -> list[Episode]:
    """The turn's recoveries, failovers and engine faults, in order. Most turns have none."""
    return [*_episodes(tape, Mark.RECOVERED if verdict in GOOD else Mark.NOT_RECOVERED)]


def before(tape: Tape, leg: int) -> Tape:
    """The turn as it stood when the gateway decided on this leg, counted from 1."""
    finish: Ending = "repetition" if tape.legs[leg - 1].cause == Cause.LOOP else "stop"
    return replace(tape, legs=tape.legs[: leg - 1], finish=finish)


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
                yield Episode(recovery, number, told, "reasoning_loop")
            case Cause.QUOTED_STOP:
                told = sentence(
                    "After {kept} the model quoted a stop token, so the gateway wrote it in "
                    "ordinary tokens and had the model go on.",
                    kept=kept,
                )
                yield Episode(recovery, number, told, Cause.QUOTED_STOP)
            case Cause.RESTORE if number > 1:
                yield Episode(recovery, number, _restoration(before(tape, number)))
            case Cause.RECOVERY | Cause.REWRITE if number > 1:
                yield Episode(recovery, number, *_recovery(before(tape, number), leg))
        for failure in leg.failures:
            yield Episode(Mark.ENGINE_FAULT, number, told_failure(failure))


def _restoration(earlier: Tape) -> Sentence:
    outcome = "gave no valid call" if play(earlier).verdict.cause else "changed what the call says"
    return sentence(f"That {outcome}, so the gateway put the first attempt back, with its error.")


def _recovery(earlier: Tape, leg: LegRecord) -> tuple[Sentence, str, str | None]:
    """Explain a recovery, with its cause and the tool whose call was taken back.

    A tape does not store the reason, so the `earlier` legs are judged again.
    """
    playback, limit = play(earlier), earlier.header.max_tokens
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
        return sentence(template, kept=kept, limit=f"{limit:,}"), "reasoning_truncated", None
    if verdict.cause is None:  # the parser has since learnt to read this turn
        template = "The turn would have failed, so the gateway kept {kept} and had the model go on."
        return sentence(template, kept=kept), "an earlier release's error", None
    tool = tool_at_fault(playback)
    reason = "" if verdict.bad_call is None else playback.transcript.calls[verdict.bad_call].reason
    if verdict.bad_answer:
        template = "The answer was refused as `{code}`, so the gateway had it written again."
    elif tool is None:
        deed = "closed the reasoning" if leg.injected else "kept {kept}"
        template = (
            f"The model stopped with no answer, which is `{{code}}`. The gateway {deed} and had "
            "it go on."
        )
    else:
        call = "call to `{tool}`" if tool else "call"
        why = ", since {reason}" if reason else ""
        template = (
            f"The model's {call} was refused as `{{code}}`{why}. The gateway took it back and had "
            "the model write it again."
        )
    told = sentence(template, kept=kept, code=verdict.code, tool=tool, reason=reason)
    return told, verdict.code, tool


def told_failure(failure: Failure) -> Sentence:
    """Explain an engine's failure, with its whole reason, which an operator needs."""
    reason = visible(failure.reason)
    if failure.replica is None:
        return Sentence(("No replica took the request: ", reason, ""))
    return Sentence(("The replica ", visible(failure.replica), " failed: ", reason, ""))

"""Why a turn failed, and what to change. Advice is left out where the tape shows it is taken."""

import re
from collections.abc import Iterator
from difflib import get_close_matches

from gateway.inspector.story import told_failure
from gateway.inspector.words import Sentence, counted, sentence, visible
from gateway.tapes.playback import Playback
from gateway.tapes.tape import Tape
from gateway.turn.legs import Cause
from parsers.turn.verdict import MADE_UP_TURN

# For any other code, the verdict's own cause is given.
_WHY = {
    "reasoning_without_output": "The model reasoned, and then stopped with no answer and no call.",
    "empty_output": "The model stopped without writing anything.",
    "reasoning_truncated": "The model reached its limit of {limit} before any answer or call.",
    "truncated_tool_call": "The model reached its limit of {limit} before its calls were whole.",
    "reasoning_loop": "The model was stopped for repeating itself in its reasoning.",
    "engine_failed": "The engine broke off, and no replica could finish the turn.",
    "engine_timeout": "The engine went silent, and no replica could finish the turn.",
    "engine_unavailable": "No engine could be reached.",
    "context_length_exceeded": "The engine has no room for the prompt and an answer.",
    "invalid_request": "The engine refused the request.",
    "request_timeout": "The client stopped reading the stream.",
    "store_unavailable": "The response could not be stored.",
    "overloaded": "The gateway was at one of its limits.",
    "shutting_down": "The gateway was stopped before the turn was finished.",
    "internal_error": "The gateway met a bug of its own.",
}
_DOCTOR = "If most turns fail like this, check the set-up with `burstgate doctor`."
_MORE_TOKENS = "Raise the request's `max_tokens`. If the context is full, shorten the prompt."
_AS_LENGTH = "For an eval, `--on-truncation length` makes this a plain `length` finish."
_PENALTY = "Raise `presence_penalty`, and do not sample at temperature 0."
_ENGINE_LOG = "Look for the cause in the engine's own log."
_FORWARD = "If your agent corrects the model itself, `--invalid-calls forward` passes the call on."
_STRICT = (
    '`--strict-tools`, or `"strict": true` on the tool, holds calls to a grammar. That ensures '
    "their form, but not their values."
)
_REQUIRED = 'Where a call is due, `"tool_choice": "required"` holds the model to its format.'
_UNENFORCED = "The engine was sent a grammar. `burstgate doctor` shows whether it enforces one."
_DESCRIBE = "A grammar cannot enforce every rule of a schema. State this one in a description."
_CHANGES = {
    "reasoning_without_output": (),
    "empty_output": (_DOCTOR,),
    "reasoning_truncated": (
        _MORE_TOKENS,
        "`--thinking-budget` closes the reasoning after so many tokens.",
        _AS_LENGTH,
    ),
    "truncated_tool_call": (_MORE_TOKENS, _AS_LENGTH),
    "malformed_tool_call": ("Have the client retry, at a temperature above 0.", _DOCTOR),
    "reasoning_loop": (_PENALTY,),
    "output_loop": (_PENALTY, "If the repeats are wanted, raise `--loop-tokens`, or set it to 0."),
    "unchecked_output": ("Simplify the schema's unions and patterns.",),
    "engine_failed": (_ENGINE_LOG, "With a second `--engine`, a turn can go on at that replica."),
    "engine_timeout": (
        "If the engine is only slow, as with a long prompt or a queue, raise `--stall-timeout`.",
        "If it hangs, look for the cause in its own log, and give a second `--engine`.",
    ),
    "engine_unavailable": (
        "Start the engine, and wait until the gateway's `/ready` succeeds.",
        "If it is running, `burstgate doctor` says why the gateway cannot use it.",
    ),
    "context_length_exceeded": ("Shorten the history, or give the engine a longer context.",),
    "invalid_request": ("Change the field or the schema that the engine's reason names.",),
    "request_timeout": ("Have the client read as it goes, or raise `--client-timeout`.",),
    "store_unavailable": ("Read the cause in the gateway's log, or send `store: false`.",),
    "overloaded": ("Send fewer requests at once, or raise `--max-concurrency`.",),
    "shutting_down": ("Raise `--drain-timeout`, to give running turns longer.",),
    "internal_error": ("Report the traceback in the gateway's log, with this tape.",),
}
# A schema's complaints about rules that a grammar does enforce.
_ENFORCED_RULE = re.compile(
    r"is not of types? |is not one of |is a required property|the (?:max|min)imum"
)
_RECOVERABLE = ("reasoning_without_output", "empty_output", "reasoning_truncated", "reasoning_loop")


def why_of(tape: Tape, playback: Playback) -> list[Sentence]:
    verdict, limit = playback.verdict, tape.header.max_tokens or len(tape.tokens())
    is_invented = any(each.kind == "invented_message" for each in playback.transcript.repairs)
    if is_invented and verdict.code in ("empty_output", "reasoning_without_output"):
        why = [sentence("The model began to speak for the user or a tool, and gave no answer.")]
    elif verdict.code in _WHY:
        why = [sentence(_WHY[verdict.code], limit=counted(limit, "token"))]
    else:
        why = [Sentence((visible(verdict.cause or ""),))]
    if tape.finish is None:
        why += map(told_failure, [each for leg in tape.legs for each in leg.failures][-1:])
    if verdict.code == "unknown_tool":
        why.append(_tools_on_offer(tape, playback))
    return why


def changes_of(tape: Tape, playback: Playback) -> list[Sentence]:
    """The likeliest remedy comes first."""
    code = playback.verdict.code
    match code:
        case "malformed_tool_call" | "unknown_tool" if playback.verdict.bad_call is not None:
            changes = [*_for_bad_call(tape, playback, playback.verdict.bad_call)]
        case "invalid_output":
            changes = [*_for_invalid_output(tape, playback)]
        case _:
            changes = [*_CHANGES.get(code, ("Read the turn's line in the gateway's log.",))]
    if code in _RECOVERABLE:
        changes.insert(code == "reasoning_truncated", _recovery(tape, "go on to an answer"))
    return [sentence(change) for change in changes]


def _tools_on_offer(tape: Tape, playback: Playback) -> Sentence:
    names = [tool["function"]["name"] for tool in tape.header.tools]
    if not names:
        return sentence("The request had no tools.")
    called = playback.transcript.calls[playback.verdict.bad_call or 0].name
    if len(names) > 5 and (alike := get_close_matches(called[:256], names, 1, cutoff=0)):
        nearest = "Of the request's {count} tools, the nearest is `{name}`."
        return sentence(nearest, count=len(names), name=alike[0])
    return sentence("The request had `{names}`.", names=", ".join(names))


def _for_bad_call(tape: Tape, playback: Playback, index: int) -> Iterator[str]:
    call, header = playback.transcript.calls[index], tape.header
    if not (name := call.name) and not call.arguments:
        # What looks like a call has gone out as the answer, and no recovery can take that back.
        yield "Have the client retry, at a temperature above 0."
        yield _UNENFORCED if header.tool_choice == "required" else _REQUIRED
        yield _DOCTOR
        return
    tool = {each["function"]["name"]: each["function"] for each in header.tools}.get(name, {})
    was_rewritten = any(leg.cause == Cause.REWRITE for leg in tape.legs)
    if playback.verdict.code == "unknown_tool":
        yield "If the prompt or the history speaks of that tool, declare it in `tools`."
    if name and (header.strict_tools or tool.get("strict")):
        yield _UNENFORCED
    elif name and header.tools:
        yield _STRICT if tool else "`--strict-tools` lets the model name only declared tools."
    if header.tool_deltas == "eager":
        yield "A call that has streamed cannot be taken back. Use `--tool-deltas held`."
    elif tool and not was_rewritten:
        yield "`--invalid-calls rewrite`, the default, has a call written again where it can."
    else:
        yield _recovery(tape, "try again")
    yield _FORWARD if name else _DOCTOR


def _for_invalid_output(tape: Tape, playback: Playback) -> Iterator[str]:
    verdict = playback.verdict
    if (verdict.cause or "").startswith(MADE_UP_TURN):
        yield "To end such a turn there, and keep what came before, put that text in `stop`."
        yield _DOCTOR
        return
    if playback.transcript.stop_string is not None:
        yield "Leave out of `stop` any string that the answer may contain."
        return
    cause, advice = verdict.cause or "", [_UNENFORCED]
    if " at $" in cause:
        advice.insert(bool(_ENFORCED_RULE.search(cause)), _DESCRIBE)
    yield from advice
    if verdict.bad_answer:
        yield _recovery(tape, "answer again, if the reply does not stream")
    elif verdict.bad_call is not None and tape.header.tool_deltas == "held":
        yield _recovery(tape, "try again")


def _recovery(tape: Tape, deed: str) -> str:
    tries = sum(leg.cause in (Cause.RECOVERY, Cause.LOOP, Cause.REWRITE) for leg in tape.legs)
    if not tries:
        return f"`--recover 1` has the model {deed}."
    made = "one try" if tries == 1 else f"{tries} tries"
    return f"The gateway made {made} to save the turn. A `--recover` above {tries} allows more."

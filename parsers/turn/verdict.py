"""How a turn ended: in content, in valid calls, or in an error that says why not."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from parsers.conversation import Requirements
from parsers.description import FormatDescription
from parsers.json_text import NESTING, read_json
from parsers.schemas.checks import flaw, violation
from parsers.schemas.validator import Unchecked
from parsers.turn.constraints import mismatch
from parsers.turn.doubts import doubt_about_calls, made_up_header
from parsers.turn.transcript import Call, Transcript

MADE_UP_TURN = "The model went on to speak for the user or a tool."

_GOES_ON_IN_A_NUMBER = re.compile(r"[0-9][0-9.eE]")


@dataclass(frozen=True, slots=True)
class Rules:
    requirements: Requirements = field(default_factory=Requirements)
    on_truncation: Literal["error", "length"] = "error"
    invalid_calls: Literal["error", "forward"] = "error"
    probe: bool = False  # the client set out to reach the token limit, and wants no error for it
    barred: frozenset[str] = frozenset()  # declared tools that tool_choice leaves out
    prefill: str = ""  # the start of the answer, which the prompt ends in
    format: FormatDescription | None = None  # for the checks in `doubts`
    plain: bool = False  # a completion, which may well be empty
    recovery_advice: str = ""  # sentences for the end of a cause, each with a space before it
    length_advice: str = ""


@dataclass(frozen=True, slots=True)
class Verdict:
    code: str  # "stop", "tool_calls", "length", or an error's code
    calls: Sequence[Call] = ()  # those that the client may have
    cause: str | None = None  # on an error, what happened
    bad_call: int | None = None  # the call at fault, if one is
    bad_answer: bool = False  # the answer is at fault


def judge(transcript: Transcript, rules: Rules) -> Verdict:
    """The verdict on a finished turn. Checking a schema takes a while: see `checks_schemas`."""
    try:
        return _judge(transcript, rules)
    except Unchecked as why:
        cause = f"The output could not be checked against its schema: {why}."
        return Verdict("unchecked_output", cause=cause)


def _judge(transcript: Transcript, rules: Rules) -> Verdict:
    finish, calls = transcript.finish, transcript.calls
    assert finish is not None, "only a finished turn can be judged"
    if rules.plain:
        return Verdict(finish.reason)
    cut = finish.reason == "length"
    has_content = bool(transcript.content.strip())
    cut_in_calls = cut and (finish.in_calls or any(call.problem == "truncated" for call in calls))

    is_loop = transcript.ending == "repetition" and not transcript.looped and not rules.probe
    # Whoever takes a cut turn as a plain length finish must still not run calls that loop.
    if is_loop and (rules.on_truncation == "error" or any(not call.problem for call in calls)):
        cause = "The model was stopped for repeating itself in its answer or its calls."
        return Verdict("output_loop", cause=cause)
    if cut and rules.probe:
        return Verdict("length", [call for call in calls if not _faulty_call([call], rules)])
    if rules.format and (fault := _unmeant(transcript, rules, rules.format)):
        return fault
    if cut_in_calls or transcript.looped or (cut and not has_content and not calls):
        if rules.on_truncation == "error":
            return _truncation(rules, cut_in_calls, looped=transcript.ending == "repetition")
        whole = [call for call in calls if call.problem != "truncated"]
        return _faulty_call(whole, rules) or Verdict("length", whole)
    if not has_content and not calls and transcript.stop_string is None:
        return _silence(rules.recovery_advice, reasoned=bool(transcript.reasoning.strip()))
    if fault := _faulty_call(calls, rules):
        return fault
    if rules.requirements.choice == "required" and not calls:
        return _invalid("The model answered without the call that tool_choice requires.")
    if cut:
        return Verdict("length", calls)
    if calls:
        return Verdict("tool_calls", calls)
    if fault := _faulty_answer(transcript, rules):
        if transcript.stop_string is None:
            return replace(fault, bad_answer=True)
        return _invalid(f"{fault.cause} The stop string {transcript.stop_string[:80]!r} cut it.")
    return Verdict("stop")


def off_schema(calls: Sequence[Call], requirements: Requirements) -> list[str]:
    """The tools, among those of sound calls, whose schemas the arguments break. It takes a while.

    Unless a tool is strict its call is delivered all the same, since forcing it into the schema
    would make the model invent a value.
    """
    schemas = {each["function"]["name"]: each["function"] for each in requirements.tools}
    names = []
    for call in calls:
        schema = schemas.get(call.name, {}).get("parameters")
        if schema and not call.problem and not flaw(schema):
            with contextlib.suppress(Unchecked):  # nothing rests on it, so it is left uncounted
                names += [call.name] * bool(_breach(call.arguments, schema))
    return names


def checks_schemas(requirements: Requirements) -> bool:
    return (
        requirements.binds_answer
        or requirements.strict
        or any(tool["function"].get("strict") for tool in requirements.tools)
    )


def _unmeant(transcript: Transcript, rules: Rules, format: FormatDescription) -> Verdict | None:
    # An answer that is bound is checked against its schema or its pattern instead.
    is_free = transcript.calls or not rules.requirements.binds_answer
    if is_free and (header := made_up_header(transcript, format, rules.prefill)):
        return _invalid(f"{MADE_UP_TURN} It wrote {header!r}.")
    if doubt := doubt_about_calls(transcript, format):
        # No call is named as the bad one, since a rewrite would run it.
        return Verdict("malformed_tool_call", cause=f"The model's call is refused: {doubt}.")
    return None


def _truncation(rules: Rules, in_calls: bool, looped: bool) -> Verdict:
    recovery, length = rules.recovery_advice, rules.length_advice
    if looped:
        cause = f"The model was stopped for repeating itself in its reasoning.{recovery}"
        return Verdict("reasoning_loop", cause=cause)
    if in_calls:
        cause = f"The model reached the token limit inside a tool call. Allow more tokens.{length}"
        return Verdict("truncated_tool_call", cause=cause)
    cause = (
        "The model reached the token limit before any content or tool call. Allow more tokens, "
        f"or set a thinking budget.{recovery}{length}"
    )
    return Verdict("reasoning_truncated", cause=cause)


def _silence(recovery: str, reasoned: bool) -> Verdict:
    if reasoned:
        cause = f"The model ended its reasoning without content or tool calls.{recovery}"
        return Verdict("reasoning_without_output", cause=cause)
    return Verdict("empty_output", cause=f"The model stopped without writing anything.{recovery}")


def _invalid(cause: str, call: int | None = None) -> Verdict:
    return Verdict("invalid_output", cause=cause, bad_call=call)


def _faulty_call(calls: Sequence[Call], rules: Rules) -> Verdict | None:
    requirements = rules.requirements
    declared = {tool["function"]["name"]: tool["function"] for tool in requirements.tools}
    if rules.invalid_calls == "error":
        for index, call in enumerate(calls):
            if call.problem and declared:
                subject = f"call to {_quoted(call)}" if call.name else "attempt at a call"
                cause = f"The model's {subject} cannot be read: {call.reason}."
                return Verdict("malformed_tool_call", cause=cause, bad_call=index)
        for index, call in enumerate(calls):
            if call.name not in declared and call.name not in rules.barred:
                cause = f"The model called {_quoted(call)}, which is not among the tools."
                return Verdict("unknown_tool", cause=cause, bad_call=index)
    for index, call in enumerate(calls):
        barred = call.name in rules.barred or requirements.name not in (None, call.name)
        if barred or requirements.choice == "none":
            return _invalid(f"The model called {_quoted(call)} against tool_choice.", index)
        if index and not requirements.parallel:
            return _invalid("The model made several calls against parallel_tool_calls.", index)
        function = declared.get(call.name)
        if function is None or call.problem or not (requirements.strict or function.get("strict")):
            continue
        if reason := _breach(call.arguments, function.get("parameters") or {}):
            return _invalid(f"The arguments of {_quoted(call)} break its schema: {reason}.", index)
    return None


def _faulty_answer(transcript: Transcript, rules: Rules) -> Verdict | None:
    if (pattern := rules.requirements.answer_pattern) is not None:
        reason = mismatch(rules.prefill + transcript.content, pattern, bool(transcript.stop_string))
        return _invalid(f"The answer breaks its constraint: {reason}.") if reason else None
    if (schema := rules.requirements.answer_schema) is None:
        return None
    answer = rules.prefill + transcript.content
    reason = _breach(answer, schema)
    # A number is the one JSON value that is still valid when it is cut.
    if _GOES_ON_IN_A_NUMBER.match(answer[-1:] + (transcript.stop_string or "")):
        reason = reason or "its number may be incomplete"
    return _invalid(f"The answer breaks the response format: {reason}.") if reason else None


def _breach(text: str, schema: object) -> str | None:
    try:
        value = read_json(text, NESTING)
    except ValueError as error:
        return f"it cannot be read as JSON ({getattr(error, 'msg', error)})"
    return violation(value, schema)


def _quoted(call: Call) -> str:
    return repr(call.name[:80]) if call.name else "an unnamed tool"

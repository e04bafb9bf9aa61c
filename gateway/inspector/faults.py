"""Finds the tokens at fault in a turn. The turn must have been played one token at a time."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gateway.tapes.playback import Playback
from gateway.tapes.tape import Tape
from gateway.turn.loops import last_repetition
from parsers.events import CallArguments, CallEnd, Content
from parsers.schemas.checks import violation
from parsers.turn.verdict import off_schema

_DECODER = json.JSONDecoder()
_BETWEEN_VALUES = re.compile(r"[\s,:]*")
_QUOTE_IN_TEXT = re.compile(r'"[^\s\\\]}]')
_OBJECT_IN_STRING = re.compile(r'[^{]*"(\{(?:\\.|[^"\\])*+)', re.DOTALL)
_ESCAPED_OR_NOT = re.compile(r'\\(["\\])|\\u\w{4}|\\.|([^\n\t])|.', re.DOTALL)
_STRING_OR_CONSTANT = re.compile(r'"(?:\\.|[^"\\])*+"|(NaN|-?Infinity)', re.DOTALL)
_SCHEMA_PATH = re.compile(r".* at \$(.*?)\.?", re.DOTALL)  # ends a schema's complaint

Deltas = Sequence[Content | CallArguments]


@dataclass(frozen=True, slots=True)
class Fault:
    start: int
    end: int
    what: str  # a phrase that says what is wrong with those tokens


def fault_of(tape: Tape, playback: Playback) -> Fault | None:
    """Where a failed turn went wrong. None if it has no tokens."""
    verdict, transcript, tokens = playback.verdict, playback.transcript, tape.tokens()
    if not tokens:
        return None
    if transcript.finish is None:
        return Fault(len(tokens) - 1, len(tokens), "the last token that arrived")
    last = min(transcript.finish.end, len(tokens)) - 1
    match verdict.code:
        case "malformed_tool_call" if verdict.bad_call is not None:
            return _unreadable(tape, playback, verdict.bad_call)
        case "unknown_tool" | "invalid_output" if verdict.bad_call is not None:
            arguments = _arguments(tape, playback, verdict.bad_call)
            value = _value(arguments, verdict.cause or "")
            return value or _name(tape, playback, verdict.bad_call)
        case "invalid_output" | "unchecked_output" if answer := _answer(playback):
            whole = Fault(answer[0].start, answer[-1].end, "the answer")
            if tape.header.answer_schema is None or not verdict.bad_answer:
                return whole
            answer = [Content(playback.rules.prefill, whole.start, whole.start), *answer]
            return _broken_json(answer) or _value(answer, verdict.cause or "") or whole
        case "reasoning_loop" | "output_loop" if loop := last_repetition(tokens):
            start = len(tokens) - loop.length
            return Fault(start, start + loop.block, "the tokens that repeat")
        case "output_loop" if transcript.calls:
            return Fault(transcript.calls[-1].start, last + 1, "the last of the calls")
        case "reasoning_truncated" | "truncated_tool_call":
            return Fault(last, last + 1, "the last token within the limit")
    for repair in transcript.repairs:
        if repair.kind == "invented_message":
            return Fault(repair.start, repair.end, "the model begins another speaker's turn")
    return Fault(last, last + 1, "the end of the turn")


def breaches(tape: Tape, playback: Playback) -> Iterator[tuple[int, str, Fault]]:
    """The delivered calls that break their schemas: each one's index, how it does, and where."""
    requirements = playback.rules.requirements
    functions = {tool["function"]["name"]: tool["function"] for tool in requirements.tools}
    delivered = {call.id for call in playback.verdict.calls}
    for index, call in enumerate(playback.transcript.calls):
        if call.id in delivered and off_schema([call], requirements):
            how = violation(json.loads(call.arguments), functions[call.name]["parameters"]) or ""
            value = _value(_arguments(tape, playback, index), how)
            yield index, how, value or _name(tape, playback, index)


def _unreadable(tape: Tape, playback: Playback, index: int) -> Fault:
    """A reader may notice a fault only at the end of the call or the turn, so look before that."""
    call, end = playback.transcript.calls[index], _end_of_call(playback, index)
    noticed = Fault(*call.fault or (call.start, end), "the call cannot be read from here")
    if noticed.end < end:
        return noticed
    if call.name:
        return _broken_json(_arguments(tape, playback, index), may_be_cut=True) or noticed
    if call.arguments:
        return Fault(call.start, end, "the call that has no name")
    if noticed.end >= len(tape.tokens()) - 1:
        return _line_with_a_tool(tape, _answer(playback)) or _stray_marker(playback) or noticed
    return noticed


def _line_with_a_tool(tape: Tape, answer: Deltas) -> Fault | None:
    """The last line of the answer that names a tool."""
    text = _text(answer)
    at = max((text.rfind(tool["function"]["name"]) for tool in tape.header.tools), default=-1)
    if at < 0:
        return None
    start, end = text.rfind("\n", 0, at) + 1, f"{text}\n".find("\n", at)
    return _characters(answer, start, end, "this part of the answer looks like a call")


def _stray_marker(playback: Playback) -> Fault | None:
    """The first marker that was dropped after a call."""
    after = _end_of_call(playback, 0)
    for repair in playback.transcript.repairs:
        if repair.start >= after and repair.written and not repair.meant:
            return Fault(repair.start, repair.end, "a stray marker follows a call")
    return None


def _name(tape: Tape, playback: Playback, index: int) -> Fault:
    call = playback.transcript.calls[index]
    header = _as_written(tape, call.start, call.named)
    name = call.name.encode(errors="replace").decode("latin-1")
    if name and (at := _text(header).rfind(name)) >= 0:
        return _characters(header, at, at + len(name), "the tool's name")
    return Fault(call.start, call.named, "the start of the call")


def _broken_json(deltas: Deltas, may_be_cut: bool = False) -> Fault | None:
    """Where a text stops being JSON. With `may_be_cut`, a text that only ends early is sound."""
    text = _text(deltas)
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        if error.pos >= len(text) or error.msg.startswith("Unterminated"):
            end = len(text)
            return None if may_be_cut else _characters(deltas, end - 1, end, "the JSON breaks off")
        if error.msg.startswith("Expecting ','") and _QUOTE_IN_TEXT.match(text, error.pos - 1):
            what = "a string ends too soon, as if a quotation mark were not escaped, or were lost"
            return _characters(deltas, error.pos - 1, error.pos + 1, what)
        what = f"the JSON goes wrong ({error.msg.removesuffix(' at')})"
        return _characters(deltas, error.pos, error.pos + 1, what)
    except (ValueError, RecursionError):  # too long a number, or too deep a value
        return None
    for each in _STRING_OR_CONSTANT.finditer(text):  # Python's decoder takes these constants
        if each[1]:
            return _characters(deltas, *each.span(), f"JSON has no {each[1]}")
    return None


def _value(deltas: Deltas, complaint: str) -> Fault | None:
    """The value that a schema's complaint names by its path."""
    if not (path := _SCHEMA_PATH.fullmatch(complaint)):
        return None
    try:
        start, end = _follow(_text(deltas), 0, path[1])
    except (ValueError, RecursionError):  # a name only looked like a path
        return None
    what = "the value that breaks the schema" if path[1] else "the whole breaks the schema"
    return _characters(deltas, start, end, what)


def _follow(text: str, at: int, path: str) -> tuple[int, int]:
    """The offsets of what a path such as `.rows[2]` leads to, in the JSON value after `at`."""
    start = _next_value(text, at)
    end = _DECODER.raw_decode(text, start)[1]
    at, numbers = start + 1, itertools.count()
    while path and text[start] in "{[" and (at := _next_value(text, at)) < end - 1:
        step = f"[{next(numbers)}]"
        if text[start] == "{":
            key, at = _DECODER.raw_decode(text, at)
            step = f".{key}"
        if path == step or path.startswith((f"{step}.", f"{step}[")):
            return _follow(text, at, path.removeprefix(step))
        at = _DECODER.raw_decode(text, _next_value(text, at))[1]
    return start, end


def _next_value(text: str, at: int) -> int:
    found = _BETWEEN_VALUES.match(text, at)
    return found.end() if found else at


def _characters(deltas: Deltas, start: int, end: int, what: str) -> Fault:
    """The tokens that hold these characters of the deltas' text."""
    ends = itertools.accumulate(len(delta.text) for delta in deltas)
    within = [d for d, to in zip(deltas, ends, strict=True) if start < to < end + len(d.text)]
    return Fault((within or deltas)[0].start, (within or deltas)[-1].end, what)


def _answer(playback: Playback) -> Deltas:
    return [event for event in playback.events if isinstance(event, Content)]


def _arguments(tape: Tape, playback: Playback, index: int) -> Deltas:
    deltas = [e for e in playback.events if isinstance(e, CallArguments) and e.index == index]
    if len(deltas) != 1:
        return deltas
    # Arguments that were written as a string are reported in one piece, at that string's end.
    named = playback.transcript.calls[index].named
    return _inside_string(_as_written(tape, named, _end_of_call(playback, index))) or deltas


def _inside_string(written: Deltas) -> Deltas:
    """The JSON in a string, a character to a delta. Escapes that shape no JSON become spaces."""
    if not (string := _OBJECT_IN_STRING.match(text := _text(written))):
        return ()
    owners = [delta for delta in written for _ in delta.text]
    return [
        Content(each[1] or each[2] or " ", owners[each.start()].start, owners[each.end() - 1].end)
        for each in _ESCAPED_OR_NOT.finditer(text, *string.span(1))
    ]


def _as_written(tape: Tape, start: int, end: int) -> Deltas:
    """The tokens' bytes in Latin-1, so that a character that is split over tokens is found too."""
    return [
        Content(tape.pieces.get(token, b"").decode("latin-1"), at, at + 1)
        for at, token in enumerate(tape.tokens()[start:end], start)
    ]


def _end_of_call(playback: Playback, index: int) -> int:
    return next(e.end for e in playback.events if isinstance(e, CallEnd) and e.index == index)


def _text(deltas: Deltas) -> str:
    return "".join(delta.text for delta in deltas)

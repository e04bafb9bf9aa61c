"""Reads calls as a description spells them. Markup that differs from that makes no call.

Only a family whose models were seen to slip has a reader of its own, which repairs their markup.
"""

import re
from collections.abc import Callable

from parsers.description import HOLE, OPTIONAL_ID, Calls
from parsers.markers import CONTROLS, as_text
from parsers.position import Position
from parsers.reading.arguments.in_json import object_mode, read_arguments
from parsers.reading.arguments.in_python import read_python_arguments
from parsers.reading.arguments.parameters import ElementParameters, TaggedParameters
from parsers.reading.call import CallReader, refuse
from parsers.reading.lexer import SPACE, Lexer, Step
from parsers.reading.lookalikes import refuse_calls_in_content
from parsers.reading.markup import (
    MARKER,
    accept_markup,
    head,
    is_over,
    peek_markup,
    pieces,
    shortest,
)
from parsers.reading.quoting import unquoted
from parsers.reading.state import NoCall, ReadState

_LONGEST_WORD = 256


class DescribedCalls:
    """A `CallSyntax`. It reads all the calls of a turn at once."""

    results = ()

    def __init__(self, calls: Calls) -> None:
        """The description has to be `marked`."""
        self._calls = calls
        self._header, _, self._closer = calls.call.partition("{arguments}")
        self._start = HOLE.split(calls.call)[0]
        self.opener = calls.open + self._start  # all that comes before the first hole
        self._ends_in_tag = as_text(self._closer + calls.close).rstrip().endswith(">")

        first = head(self.opener)
        is_bare = not as_text(first).startswith("<") and not MARKER.search(first)
        self.openers = () if is_bare else (first,)
        self.bare_openers = (f"\n{first}",) if is_bare else ()
        self.inner_markers = tuple(each for each in shortest(calls.tags()) if each != first)

        self._read_arguments: Callable[[CallReader], Step[bool]]
        self._object = object_mode(*filter(MARKER.match, calls.tags()))
        if calls.body == "json":
            self._read_arguments = self._read_json
        elif calls.body == "python":
            self._read_arguments = lambda call: read_python_arguments(call, self._object)
        else:
            kind = TaggedParameters if calls.body == "tagged" else ElementParameters
            end = HOLE.split(self._closer)[0]
            self._read_arguments = kind(
                calls.parameter, end, (*self.openers, *self.inner_markers)
            ).read

    def read_call(self, state: ReadState, opener: str) -> Step[bool]:
        lexer, calls, start = state.lexer, self._calls, state.lexer.offset
        if not (yield from accept_markup(lexer, self.opener)):
            raise NoCall
        while (yield from self._read_one(CallReader(state, start))):
            # Another leg can start here only if these tokens alone show that the call is over.
            if state.held_events is None and not lexer.unread.strip():
                state.settle(Position.AFTER_CALL)
            start = lexer.offset
            if (yield from self._begins_another(lexer)):
                continue
            if not (yield from accept_markup(lexer, calls.close)):
                if (yield from is_over(lexer)):
                    state.repair("missing_closer", lexer.offset, meant=calls.close)
                else:
                    yield from CallReader(state, start, with_previous=True).abandon()
            break
        return False

    def read_after_call(self, state: ReadState) -> Step[bool]:
        """Refuse text after the calls, since it may be the rest of one. Prose may follow a tag."""
        lexer = state.lexer
        first = yield from lexer.next_character()
        if not first or first in CONTROLS or (self._ends_in_tag and first.isalpha()):
            return False
        if (yield from peek_markup(lexer, self.opener)):
            return False
        yield from CallReader(state, lexer.offset, with_previous=True).abandon()
        return True

    def read_tag_end(self, lexer: Lexer, marker: str) -> Step[None]:
        yield from ()

    def _has_header(self, text: str, state: ReadState) -> bool:
        """Whether text holds the whole header of a call whose opener counts only on a new line."""
        before, _, after = as_text(self._header).partition("{name}")
        if not (self.bare_openers and before.strip()):
            return False
        names = "|".join(map(re.escape, state.tools))
        found = re.finditer(f"{re.escape(before)}(?:{names}){re.escape(after)}", text)
        return any(unquoted(text, (each.span() for each in found)))

    def check_content(self, state: ReadState) -> None:
        """Refuse a finished turn whose content holds what is left of a call."""
        parts, spelling = state.prose.parts(), state.lexer.spelling
        starts = (
            spelling.of(each)[:size]
            for each in self.openers
            for size in range(1, len(spelling.of(each)))
        )
        if parts[-1].endswith(tuple(starts)):
            refuse(state, "the turn stops in the middle of a call's opener")
        elif state.reads_bare_calls and any(self._has_header(part, state) for part in parts):
            refuse(state, "a call does not begin its line")
        elif state.reads_bare_calls and any(self._has_lost_call(part, state) for part in parts):
            refuse(state, "a call without its opener is left in the answer")
        else:
            refuse_calls_in_content(state)

    def _has_lost_call(self, text: str, state: ReadState) -> bool:
        """Whether a tool's name is followed as it is in a call, and is not quoted."""
        after_name, ends = _lost_call(self._calls)
        if ends:  # honest prose may name a tool in this way too, but seldom ends so
            text = text.rstrip() if text.rstrip().endswith(ends) else ""
        start = text.rfind("\n") + 1 if ends else 0
        names = "|".join(map(re.escape, state.tools))
        found = re.compile(f'"{{0,3}}(?:{names})(?:{after_name})').finditer(text, start)
        return any(unquoted(text, (each.span() for each in found)))

    def _begins_another(self, lexer: Lexer) -> Step[bool]:
        """Read up to the first hole of a further call, if one follows."""
        start = lexer.offset
        if (yield from accept_markup(lexer, self._calls.between + self._start)):
            if pieces(self._calls.between + self._start):
                return True
            yield from lexer.take(SPACE)
            if re.match(r"\w", lexer.unread):
                return True
        lexer.rewind(start)
        return False

    def _read_one(self, call: CallReader) -> Step[bool]:
        """Read a call from its first hole on, and end it. False if it breaks off."""
        has_header = yield from self._read_pattern(call, self._header.removeprefix(self._start))
        if has_header or call.name in call.state.tools:
            call.state.recognise_call()  # even with no opener, nothing but a call begins like that
        if (
            has_header
            and (yield from self._read_arguments(call))
            and (yield from self._read_pattern(call, self._closer))
        ):
            call.finish()
            return True
        yield from call.abandon()
        return False

    def _read_json(self, call: CallReader) -> Step[bool]:
        if not (yield from peek_markup(call.lexer, "{")):
            return False
        return (yield from read_arguments(call, self._object))

    def _read_pattern(self, call: CallReader, pattern: str) -> Step[bool]:
        for at, part in enumerate(OPTIONAL_ID.split(pattern)):
            start = call.lexer.offset
            if not (yield from self._read_holes(call, part)):
                if at % 2 == 0:
                    return False
                call.lexer.rewind(start)
        return True

    def _read_holes(self, call: CallReader, pattern: str) -> Step[bool]:
        lexer, (first, *rest) = call.lexer, HOLE.split(pattern)
        if not (yield from accept_markup(lexer, first)):
            return False
        for hole, literal in zip(rest[::2], rest[1::2], strict=True):
            yield from lexer.take(SPACE)
            start = lexer.offset
            run = re.compile(rf"""[^\s"'<>(){{}}\[\],{re.escape(literal[:1])}\ud800-\udfff]*""")
            if not (word := (yield from lexer.take(run, _LONGEST_WORD))):
                return False
            if hole == "{name}" and call.name is None:
                call.identify(word, start)
            elif hole == "{name}" and (call.state.tool_meant(word) or word) != call.name:
                call.reject("it names two tools", start)
            if not (yield from accept_markup(lexer, literal)):
                return False
        return True


def _lost_call(calls: Calls) -> tuple[str, tuple[str, ...]]:
    """For a call that has lost some of its markup: a pattern for what follows its name, and what
    its line has to end in, if anything."""
    if calls.body == "python":
        return r"\((?:\)|[\w-]{1,64}=)", (")", "]")
    if calls.body != "json":
        return "(?!)", ()  # the tags around values show such a call
    between = calls.call.partition("{arguments}")[0].rpartition("{name}")[2]
    if key := re.search(r'"(\w+)":', between):  # the name is inside the JSON
        return rf'[",:\s]{{0,8}}(?:{key[1]}[":]|(?:,|{key[1]})(?:[",:\s]|{key[1]}){{0,8}}\{{)', ()
    if '"' in between:  # the name is the JSON's key
        return r'":? ?\{', ("]",)
    separator = re.escape(as_text(between).strip()) if MARKER.search(between) else r">\{"
    return rf'{separator}|\{{["}}]', ()

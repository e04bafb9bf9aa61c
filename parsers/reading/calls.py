"""Reads calls as a description spells them, whatever the format.

    calls = open call (between call)* close
    call  = header arguments closer

Each part may also be one of its `misspellings`. A closer may be missing if the rest shows that the
call is whole, and spare closers close nothing. Any other markup makes no call.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from parsers.description import BRACES_QUOTE, HOLE, Calls
from parsers.markers import CONTROLS, as_text, marker
from parsers.position import Position
from parsers.reading.arguments.in_braces import read_braces
from parsers.reading.arguments.in_elements import ElementParameters
from parsers.reading.arguments.in_json import OBJECT, read_arguments, skip_braces
from parsers.reading.arguments.in_python import read_python_arguments
from parsers.reading.arguments.in_tags import TaggedParameters
from parsers.reading.call import CallReader, refuse
from parsers.reading.json_call import read_members
from parsers.reading.lexer import LONGEST_WORD, SPACE, Lexer, Mode, Step
from parsers.reading.lookalikes import refuse_calls_in_content
from parsers.reading.markup import (
    MARKER,
    Found,
    accept_markup,
    ends_in_remains,
    head,
    is_over,
    peek_markup,
    read_closer,
    read_pattern,
    shortest,
)
from parsers.reading.misspellings import JSON_CALL, Match, Variant, read_variant, variants
from parsers.reading.quoting import unquoted
from parsers.reading.state import NoCall, ReadState

_REST_OF_TAG = re.compile(r'[\w ="/.-]*')
_MOST_CLOSERS = 8  # bounds the cost of looking ahead
_ID = r"(?:functions?|[._:])*{}[0-9_:]*"  # what may be left of Kimi's `functions.NAME:INDEX`


class _Rest(NamedTuple):
    """What follows one spelling of a header."""

    closer: str
    is_object: bool  # the call is one JSON object, whose first brace ends the header


class DescribedCalls:
    """The calls of one format, and the markup by which the reader of a turn finds them."""

    openers: tuple[str, ...]  # markers with which calls may begin
    bare_openers: tuple[str, ...]  # plain text that begins them when the opener is left out
    inner_markers: tuple[str, ...]  # these belong only inside a call, and show a broken one
    results: tuple[str, ...]  # what a tool's result begins with

    def __init__(
        self, calls: Calls, results: tuple[str, ...] = (), strays: Iterable[str] = ()
    ) -> None:
        """The description has to be `marked`. `strays` are its markers that it never spells."""
        self._calls, self.results = calls, results
        self._opens, self._closes = variants(calls.open, calls), variants(calls.close, calls)
        self._rests = dict(map(_split, variants(calls.call, calls)))
        self._headers = [*self._rests]
        self._closer = closer = self._rests[self._headers[0]].closer
        self._markers = (*filter(MARKER.match, calls.tags()),)
        self._object = OBJECT.with_markers(*self._markers)

        starts = [HOLE.split(each.pattern)[0] for each in variants(calls.call, calls)]
        self.opener = calls.open + starts[0]  # all that comes before the first hole
        self.openers, self.bare_openers = _openers(
            each.pattern + start for each in self._opens for start in starts
        )
        self.inner_markers = self._inner_markers(strays)
        end = _lines(f"{closer}\n{calls.close}")[-1]
        self._last_tag = end if as_text(end).endswith(">") else ""

        # What shows that a call is over, though its closer is missing or its markup is broken.
        closes = (each.pattern for each in self._closes)
        ends = (*closes, *(calls.between + start for start in starts), *self.openers, *results)
        self._boundaries = tuple(each for each in dict.fromkeys(ends) if each.strip(" \n,"))
        ends = (_lines(closer)[-1], _lines(starts[0])[0], calls.close.strip())
        self._rest_of_call = Mode(shortest(filter(MARKER.search, ends)), trims=True)

        kind = TaggedParameters if calls.body == "tagged" else ElementParameters
        boundaries = (*filter(MARKER.search, self._boundaries),)
        self._tagged = kind(calls, boundaries) if calls.parameter else None

    def _inner_markers(self, strays: Iterable[str]) -> tuple[str, ...]:
        """The call's closer comes first."""
        closer = _lines(self._closer)[-1]
        tags = [head(closer)] * as_text(closer).startswith("<")
        # Ordinary XML has the same plain tags, so those count only if no bare opener shows a call.
        tags += self._markers if self._markers and self.bare_openers else self._calls.tags()
        tags += [marker(BRACES_QUOTE)] * (self._calls.body == "braces")
        return shortest(each for each in (*tags, *strays) if each not in self.openers)

    def read_calls(self, state: ReadState) -> Step[None]:
        """Read a whole run of calls. Raises `NoCall` if none begins at the cursor."""
        lexer, start = state.lexer, state.lexer.offset
        if not (opening := (yield from read_variant(lexer, self._opens))):
            raise NoCall
        while (yield from self._read_one(state, start, opening)):
            start, opening = lexer.offset, None
            if not (yield from self._begins_another(lexer)):
                yield from self._read_close(state)
                break

    def read_after_call(self, state: ReadState) -> Step[bool]:
        """Read a doubled closer. Text may be the rest of a call, unless a tag has ended that."""
        lexer, start = state.lexer, state.lexer.offset
        if MARKER.search(self._last_tag) and (yield from lexer.accept(self._last_tag)):
            state.repair("spare_markup", start)
            return True
        first = yield from lexer.next_character()
        if not first or first in CONTROLS or (yield from peek_markup(lexer, self.opener)):
            return False
        if self._last_tag and (first.isalpha() or MARKER.search(self._last_tag)):
            return False
        yield from CallReader(state, start, with_previous=True).abandon()
        return True

    def read_tag_end(self, lexer: Lexer, marker: str) -> Step[None]:
        """Read the rest of the tag that a marker begins, if it begins one."""
        if (marker[0] == "<" or MARKER.match(marker)) and as_text(marker)[-1] not in "<>]":
            start = lexer.offset
            yield from lexer.take(_REST_OF_TAG, LONGEST_WORD)
            if lexer.unread and not (yield from lexer.accept(">")):
                lexer.rewind(start)

    def check_content(self, state: ReadState) -> None:
        """Refuse a finished turn whose content holds what is left of a call."""
        parts, spelling = state.prose.parts(), state.lexer.spelling
        openers = (each for each in map(spelling.of, self.openers) if not MARKER.search(each))
        starts = tuple(each[:size] for each in openers for size in range(1, len(each)))
        is_plain = self._last_tag and not MARKER.search(self._last_tag)
        ends = (self._last_tag.lstrip("</"), "</>") if is_plain else ()
        if parts[-1].endswith(starts):
            refuse(state, "the turn stops in the middle of a call's opener")
        elif any(part.rstrip().endswith(ends) for part in parts):
            refuse(state, "its text ends in what is left of a call's closer")
        elif state.reads_bare_calls and any(self._has_lost_call(part, state) for part in parts):
            refuse(state, "a call without its opener is left in the answer")
        else:
            refuse_calls_in_content(state)

    def _has_lost_call(self, text: str, state: ReadState) -> bool:
        """Whether a tool's name is followed as it is in a call, and is not quoted."""
        if MARKER.search(self._closer):
            return False  # that closer shows such a call
        after_name, ends = _lost_call(self._calls)
        if ends:  # honest prose may name a tool in this way too, but seldom ends so
            text = text.rstrip() if text.rstrip().endswith(ends) else ""
        start = text.rfind("\n") + 1 if ends else 0
        names = "|".join(map(re.escape, state.tools))
        pattern = f'"{{0,3}}(?:{names})(?:{after_name})'
        if not (self._closer + self._calls.close).strip() and not MARKER.search(self.opener):
            # Nothing closes a call, so its opener has to show it, though that may lack a piece.
            pieces = re.findall(r"\w+|\S", self.opener)
            remains = (pieces[:at] + pieces[at + 1 :] for at in range(len(pieces) + 1))
            openers = "|".join(" ?".join(map(re.escape, each)) for each in remains if each)
            pattern += f"|(?:{openers}) ?(?:{names})"
        found = re.compile(pattern).finditer(text, start)
        return any(unquoted(text, (each.span() for each in found)))

    def _begins_another(self, lexer: Lexer) -> Step[bool]:
        """Read what stands between two calls, if a further one follows."""
        start, (first, *_) = lexer.offset, HOLE.split(self._calls.call)
        if (yield from accept_markup(lexer, self._calls.between)):
            cursor = lexer.offset
            if first.strip() or self._calls.between.strip():
                follows = yield from peek_markup(lexer, first)
            else:
                yield from lexer.take(SPACE)
                follows = bool(re.match(r"\w", lexer.unread))
            if not follows and self._calls.close:  # with no section, it is an opener of its own
                follows = bool((yield from read_variant(lexer, self._headers[1:])))
            if follows:
                lexer.rewind(cursor)
                return True
        lexer.rewind(start)
        return False

    def _read_close(self, state: ReadState) -> Step[None]:
        lexer, start = state.lexer, state.lexer.offset
        if closing := (yield from read_variant(lexer, self._closes)):
            closing.report(state)
        elif (yield from is_over(lexer)) or (yield from peek_markup(lexer, *self.results)):
            state.repair("missing_closer", lexer.offset, meant=self._calls.close)
        else:
            yield from CallReader(state, start, with_previous=True).abandon()

    def _read_one(self, state: ReadState, start: int, opening: Match | None) -> Step[bool]:
        """Read a call, and end it. False if nothing can follow. Only the first has an `opening`."""
        lexer, prose = state.lexer, state.phase_prose
        if not (header := (yield from read_variant(lexer, self._headers))):
            return (yield from self._abandon_header(state, start, is_first=bool(opening)))
        call, (closer, is_object) = CallReader(state, start), self._rests[header.variant]
        for part in filter(None, (opening, header)):
            if part.variant.repair != "tool_name":
                part.report(state)
        first = (opening if opening and self._calls.open else header).variant
        if first.repair and not first.pattern and ends_in_remains(prose.last_line, self.opener):
            call.reject("a part of its opener has gone out as content")
        if not is_object:
            yield from self._identify(call, header)

        # A call that has lost its opener may be an example, until its closer shows otherwise.
        is_bare = bool(first.repair) and not MARKER.search(lexer.text(start))
        is_spelled = prose.last_line.endswith(as_text(head(self.opener)))
        may_be_example = is_bare and bool(is_object or prose.line.strip() or is_spelled)
        is_meant = call.name in state.tools or bool(self.openers and not is_bare)
        if is_meant and not may_be_example:
            state.recognise_call()
        is_whole = yield from self._read_arguments(call, closer, is_object)
        closed = (yield from self._close(call, closer, is_object)) if is_whole else None
        if may_be_example and is_whole and not closed:
            raise NoCall
        if closed is None:
            if is_meant:
                state.recognise_call()
            return (yield from self._abandon(call))
        call.finish()
        state.recognise_call()
        # Another leg can start here only if these tokens alone show that the call is over.
        if closed and state.held_events is None and not lexer.unread.strip():
            state.settle(Position.AFTER_CALL)
        return True

    def _abandon_header(self, state: ReadState, start: int, is_first: bool) -> Step[bool]:
        """Refuse a call whose header is broken. With a name, it can be written again."""
        lexer, words = state.lexer, dict[str, Found]()
        yield from read_pattern(lexer, self._headers[0].pattern, words)
        name = words.get("{name}")
        if is_first and not name:
            raise NoCall
        call = CallReader(state, start)
        if name and (name.end < lexer.offset or lexer.unread):  # a stop may have cut it short
            call.identify(*name)
            return (yield from self._abandon(call))
        # Nothing of this call may have been read, so a search for the next could find it again.
        yield from call.abandon()
        return False

    def _abandon(self, call: CallReader) -> Step[bool]:
        """Refuse a call, and pass over the rest of it. False if that is the rest of the turn."""
        tag = yield from call.abandon(self._rest_of_call)
        if tag and tag != _lines(self._closer)[-1]:
            call.lexer.rewind(call.lexer.text_end)
        return bool(tag)

    def _identify(self, call: CallReader, header: Match) -> Step[None]:
        lexer, tools = call.lexer, call.state.tools
        word, start, end = header.words["{name}"]
        after_key = head("".join(HOLE.split(self._calls.parameter)[2:3]))
        names = []
        if header.variant.repair == "tool_name":  # an id of Kimi's, such as `functionsNAME5`
            names = [name for name in tools if re.fullmatch(_ID.format(re.escape(name)), word)]
            if names:
                call.state.repair("tool_name", start, end, names[0])
        elif end == lexer.offset and after_key and (yield from lexer.peek(after_key)):
            # With GLM's first `<arg_key>` lost, the name runs into the key.
            joined = (name for name in tools if word.startswith(name))
            names = [name for name in joined if word.removeprefix(name) in tools[name].properties]
            lexer.rewind(end := start + len(names[0] if names else word))
        if len(names) > 1:
            call.reject("its name fits more than one tool")
        call.identify(names[0] if len(names) == 1 else word, start, end)

    def _read_arguments(self, call: CallReader, closer: str, is_object: bool) -> Step[bool]:
        lexer, body = call.lexer, self._calls.body
        if is_object:
            return (yield from read_members(call, self._object))
        if body == "python":
            return (yield from read_python_arguments(call, self._object))
        if body == "braces":
            return (yield from read_braces(call, self._markers))
        if not (yield from peek_markup(lexer, "{")):
            if self._tagged:
                return (yield from self._tagged.read(call))
            if not as_text(closer).lstrip().startswith(("<", "`")):
                return False  # no tag would show that the call was meant to end there
        elif self._tagged:
            call.state.repair("other_syntax", lexer.offset)
        return (yield from read_arguments(call, self._object))

    def _close(self, call: CallReader, closer: str, is_object: bool) -> Step[bool | None]:
        """Read a call's closer. False if it is missing, and None if the call may not be whole."""
        lexer, state, start = call.lexer, call.state, call.lexer.offset
        if (yield from read_pattern(lexer, closer, {})):
            return True
        lexer.rewind(start)
        due = _lines(closer)
        if not as_text(due[0]).endswith(">") or due[0][0] in ")},":
            return None  # only a tag can be missing
        if not call.has_tags and (yield from skip_braces(lexer)):
            state.repair("unbalanced_braces", start)
        if (seen := (yield from self._read_closers(state, due))) is None:
            return None
        if due[-1] not in seen and not (yield from self._is_followed(lexer, is_object)):
            return None
        if missing := [each for each in due if each not in seen]:
            at = lexer.offset - (due[-1] in seen)
            state.repair("missing_closer", at, at, "".join(missing))
            is_plain = not MARKER.search(missing[0])
            if "".join(call.pieces).rstrip('"]} \n').endswith(as_text(due[-1])) or (
                is_plain and ends_in_remains(call.last_raw, missing[0])
            ):
                call.reject("its closer may be inside its last value")
        # With none of its closers, only its JSON or its schema can tell that a call is whole.
        has_all = call.keys and call.tool.properties.keys() <= call.keys
        is_whole = missing != due or (has_all if call.has_tags else call.pieces)
        return due[-1] in seen if is_whole else None

    def _read_closers(self, state: ReadState, due: list[str]) -> Step[list[str] | None]:
        """Read closing tags, up to the last that is `due`. None if they leave the call in doubt."""
        seen: list[str] = []
        while due[-1] not in seen and not (yield from peek_markup(state.lexer, *self._boundaries)):
            if not (tag := (yield from read_closer(state.lexer, due))):
                break
            # After a second closer of a value, the first may have been that value's text.
            is_of_value = tag.text not in due and tag.text in self._calls.parameter
            if is_of_value or len(seen) == _MOST_CLOSERS:
                return None
            if tag.text in seen or tag.text not in due:
                state.repair("spare_markup", tag.start)
            seen.append(tag.text)
        return seen

    def _is_followed(self, lexer: Lexer, is_object: bool) -> Step[bool]:
        """Whether what comes next is clearly no part of a call that lacks its closer."""
        if (yield from peek_markup(lexer, *self._boundaries)) or (yield from is_over(lexer)):
            return True
        # SmolLM3 goes on in prose. Only an object's own brace shows that it had ended.
        return is_object and lexer.unread.lstrip()[0].isalpha()


def _openers(starts: Iterable[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The openers and the bare openers, from each way to begin calls. The first is the format's."""
    own, *others = dict.fromkeys(head(start).removesuffix('="') for start in starts)
    others = [each for each in others if each and not each.startswith("</")]
    openers = [own] * bool(re.match(r"<|\[\w+\]", own) or MARKER.search(own))
    openers += filter(MARKER.search, others)
    # Plain text that is not a tag counts only at the start of a line.
    bare = (each for each in (own, *others) if each not in openers)
    return (*openers,), tuple(each if each[:1] == "<" else f"\n{each}" for each in bare)


def _lines(markup: str) -> list[str]:
    return markup.strip().split("\n")


def _split(call: Variant) -> tuple[Variant, _Rest]:
    """A call's header, and what follows that."""
    header, found, closer = call.pattern.partition(JSON_CALL)
    if found and closer.strip():
        return call._replace(pattern=header + "{"), _Rest(closer, is_object=True)
    header, _, closer = call.pattern.partition("{arguments}")
    return call._replace(pattern=header), _Rest(closer, is_object=False)


def _lost_call(calls: Calls) -> tuple[str, tuple[str, ...]]:
    """For a call that has lost some of its markup: a pattern for what follows its name, and what
    its line has to end in, if anything."""
    if calls.body == "python":
        return r"\((?:\)|[\w-]{1,64}=)", (")", "]")
    if calls.body != "json":
        return "(?!)", ()  # the tags around values show such a call
    between = calls.call.partition("{arguments}")[0].rpartition("{name}")[2]
    if key := re.search(r'"(\w+)":', between):  # the name is inside the JSON
        as_key = rf'(?<!\w ){key[1]}[":]'  # but not the words in "the search parameters:"
        return rf'[",:\s]{{0,8}}(?:{as_key}|(?:,|{key[1]})(?:[",:\s]|{key[1]}){{0,8}}\{{)', ()
    if '"' in between:  # the name is the JSON's key
        return r'":? ?\{', ("]",)
    separator = re.escape(as_text(between).strip()) + r"\s*\{" * (not MARKER.search(between))
    return rf'{separator}|\{{["}}]', ()

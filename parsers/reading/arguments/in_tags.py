"""Arguments that the model writes as tagged parameters, turned into JSON as they arrive.

Qwen's XML and DSML spell their tags differently and share these rules. Values are not escaped, so a
tag inside one ends it only if what follows makes sense as the rest of the call. Any other tag is
text if it is within a line, or in an element that the value has opened. Otherwise the call is
refused. Closers carry no name or value, so a spare one between two values is harmless.

Each tag in a value costs one look past the closers after it, of which there is a bounded number,
and a string is checked once more when it is whole. So cost is linear.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from parsers.markers import as_text
from parsers.reading.arguments.in_json import object_mode, read_arguments
from parsers.reading.arguments.tagged_value import TaggedValue
from parsers.reading.call import CallReader
from parsers.reading.lexer import SPACE, Lexer, Mode, Step
from parsers.reading.quoting import ends_in_quotation
from parsers.reading.repairs import escape
from parsers.reading.state import ReadState
from parsers.schemas.tool import ToolSchema

_TAG_IN_KEY = re.compile(r"""[="]|\A/|\A\s|\s\Z| string\Z""")
# Pieces of a broken tag, which may have ended up at the start or the end of a value.
_BROKEN_START = re.compile(r"""\s*(?:["=]?>|(?:true|false)?">)""")
_BROKEN_END = re.compile(r"(?:[<>]|</[\w ]*|(?:parameter|function|DSML).{0,16})\s*\Z")
_BROKEN_LINE = re.compile(r"(?:</|\nparameter>?|</(?:parameter)?>?|\n[ \t]+)\Z")
_IN_VALUE = "a tag in a value may be text, or may end that value"

_MOST_CLOSERS = 16  # bounds the cost of looking past a run of closers


class Kind(Enum):
    CALL = auto()
    PARAMETER = auto()
    SECTION = auto()  # the element around calls
    PARAMETER_END = auto()
    CALL_END = auto()
    SECTION_END = auto()
    OTHER_END = auto()  # closes an element that the format does not have
    NAMESAKE = auto()  # a document's own `<parameter>` element, inside a value
    STOP = auto()  # the end of the turn
    TEXT = auto()  # no tag at all


_CLOSING_KINDS = (Kind.PARAMETER_END, Kind.CALL_END, Kind.OTHER_END)
_CALL_OVER = (Kind.SECTION_END, Kind.SECTION, Kind.CALL, Kind.STOP)


@dataclass(slots=True)
class Tag:
    kind: Kind
    name: str = ""
    string: bool | None = None  # whether a parameter says that its value is a string
    empty: bool = False  # the tag closes itself, as `<function=f/>` does
    token: bool = False  # the tag holds a special token, and so is not ordinary text
    repair: str = ""  # the kind of repair, if the tag is misspelt
    meant: str = ""  # the right spelling, if the tag is misspelt
    stands_alone: bool = False  # within a value, the tag is on its own line or is a special token
    start: int = 0
    end: int = 0


class Markup:
    """How one family spells its tags.

    `read_tag` may leave the cursor anywhere in a line if it finds only text. `tag_starts` begin the
    tags that can end a value. If `padded`, tags are plain text and stand on lines of their own.
    `has_broken_tags` says whether a string holds pieces of the tags between two values, and so has
    run over the next one. `token` is the text of the special token that every tag holds, if any.
    """

    def __init__(
        self,
        read_tag: Callable[[Lexer], Step[Tag]],
        tag_starts: tuple[str, ...],
        padded: bool,
        has_broken_tags: Callable[[str, ToolSchema], bool],
        token: str = "",
    ) -> None:
        self._read_tag = read_tag
        self.closing_starts = tuple(
            start for start in tag_starts if as_text(start).startswith("</")
        )
        self.padded, self.has_broken_tags, self.token = padded, has_broken_tags, token
        self.value = Mode((*(f"\n{start}" for start in tag_starts), *tag_starts), render=escape)
        self.object = object_mode(*tag_starts)

    def read_tag(self, lexer: Lexer) -> Step[Tag]:
        start = lexer.offset
        more = yield from lexer.next_character()
        tag = (yield from self._read_tag(lexer)) if more else Tag(Kind.STOP)
        tag.start, tag.end = start, lexer.offset
        return tag


@dataclass(slots=True)
class Closers:
    """A run of closing tags, and the tag that comes after them."""

    next: Tag  # still unread
    tags: list[Tag] = field(default_factory=list)

    def count(self, *kinds: Kind) -> int:
        return sum(tag.kind in kinds for tag in self.tags)

    @property
    def ends_twice(self) -> bool:
        """Whether the call is closed twice, so that the first closers may be a value's text."""
        order = [tag.kind for tag in self.tags]
        while order[:1] == [Kind.PARAMETER_END]:
            del order[0]
        if Kind.PARAMETER_END not in order:
            return False
        return Kind.CALL_END in order[order.index(Kind.PARAMETER_END) :]

    def report_repairs(self, state: ReadState, due: Kind | None = None) -> None:
        """Report each tag as spare markup, except the first of the kind that is `due`."""
        for tag in self.tags:
            if tag.kind is not due:
                state.repair("spare_markup", tag.start, tag.end)
                continue
            due = None
            if tag.repair:
                state.repair(tag.repair, tag.start, tag.end, tag.meant)


def read_closers(lexer: Lexer, markup: Markup, *also: Kind) -> Step[Closers]:
    """Read closers and tags of the kinds `also`, but no whitespace after the last."""
    tags: list[Tag] = []
    start = lexer.offset
    while True:
        yield from lexer.take(SPACE)
        tag = yield from markup.read_tag(lexer)
        if tag.kind not in (*_CLOSING_KINDS, *also):
            break
        if len(tags) == _MOST_CLOSERS:
            tag.kind = Kind.TEXT
            break
        tags.append(tag)
        if tag.kind is Kind.CALL_END and tag.token and not also:
            return Closers(Tag(Kind.TEXT), tags)  # this token is never text, so do not wait
    lexer.rewind(tags[-1].end if tags else start)
    return Closers(tag, tags)


def read_next(lexer: Lexer, closers: Closers) -> None:
    lexer.advance(closers.next.end - lexer.offset)


class Parameters:
    """Reads the parameters of one call, and the tag that ends them."""

    def __init__(self, call: CallReader, markup: Markup) -> None:
        self._call, self._lexer, self._markup = call, call.lexer, markup
        self._tool = call.tool
        self._seen: set[str] = set()
        # Parameters whose opening tags were read as text in another value.
        self._quoted: set[str] = set()
        self._closer_errors: set[str] = set()  # holds "missing", "spare" or both
        self._was_free = False  # the latest value is a string that may hold anything
        self.closed = False  # the call's own closer was there

    def read(self, opener: Tag) -> Step[bool]:
        """Read what follows the call's own tag. False if the markup breaks off."""
        call, lexer, markup = self._call, self._lexer, self._markup
        if opener.empty:
            call.state.repair("self_closed_call", opener.start)
            call.write("{}")
            self.closed = True
            return True
        start = lexer.offset
        yield from lexer.take(SPACE)
        if (yield from lexer.peek("{")):
            call.state.repair("other_syntax", lexer.offset, written="{")
            whole = yield from read_arguments(call, markup.object)
            return whole and self._close((yield from read_closers(lexer, markup)), complete=True)

        lexer.rewind(start)
        closers = yield from read_closers(lexer, markup)
        if self._tool.takes_text and not closers.tags and closers.next.kind is Kind.TEXT:
            whole = yield from self._read_text()
            return whole and self._close((yield from read_closers(lexer, markup)), complete=False)
        while closers.next.kind is Kind.PARAMETER and not closers.count(Kind.CALL_END):
            self._report_closers(closers)
            read_next(lexer, closers)
            if not (yield from self._read_value(closers.next)):
                return False
            closers = yield from read_closers(lexer, markup)
            if markup.padded and self._was_free and self._has_spare_closer(closers):
                call.reject(_IN_VALUE)  # the first closer may have been the value's last line
        # With none of its closers, only the schema can tell that the model had finished.
        is_ended = closers.next.kind is Kind.SECTION_END
        due = self._tool.required if is_ended else self._tool.properties.keys()
        if not self._close(closers, (is_ended or bool(self._seen)) and due <= self._seen):
            return False
        # A parameter that appears only as text in another value may have been swallowed by it.
        if self._quoted & (self._tool.properties.keys() - self._seen):
            call.reject(_IN_VALUE)
        call.write("}" if self._seen else "{}")
        return True

    def _close(self, closers: Closers, complete: bool) -> bool:
        """Whether the call ends with these closers. If not `complete`, it needs its own closer."""
        self.closed = bool(closers.count(Kind.CALL_END))
        if closers.next.kind is Kind.PARAMETER or closers.ends_twice:
            return False
        if not self.closed and not (complete and closers.next.kind in _CALL_OVER):
            return False
        self._report_closers(closers, Kind.CALL_END)
        if not self.closed:
            self._call.state.repair("missing_closer", closers.next.start, written="")
        return True

    def _has_spare_closer(self, closers: Closers) -> bool:
        ends = [tag.kind for tag in closers.tags if tag.kind is not Kind.OTHER_END]
        return ends[:1] == [Kind.PARAMETER_END]

    def _report_closers(self, closers: Closers, due: Kind | None = None) -> None:
        closers.report_repairs(self._call.state, due)
        if closers.count(Kind.PARAMETER_END) or closers.count(Kind.CALL_END) > 1:
            self._note_closer("spare")

    def _note_closer(self, error: str) -> None:
        """Refuse a call with both a missing and a spare closer: a value may have quoted them."""
        self._closer_errors.add(error)
        if len(self._closer_errors) > 1:
            self._call.reject(_IN_VALUE)

    def _read_text(self) -> Step[bool]:
        """Read raw text that has the call's closer after it, and no other tag in it."""
        lexer = self._lexer
        yield from lexer.accept("\n")
        start = lexer.offset
        yield from lexer.scan(self._markup.value)
        lexer.rewind(lexer.text_end)
        return self._call.write_text(as_text(lexer.text(start)), start, lexer.offset)

    def _read_value(self, tag: Tag) -> Step[bool]:
        call, lexer, tool, key = self._call, self._lexer, self._tool, tag.name
        if tag.repair:
            call.state.repair(tag.repair, tag.start, meant=tag.meant)
        if not self._seen:
            call.write("{")
        self._seen.add(key)
        padded = self._markup.padded and bool((yield from lexer.accept("\n")))
        is_empty = padded and bool((yield from lexer.peek(*self._markup.closing_starts)))
        # A misspelt tag may have lost the end of its key.
        loose = bool(tag.repair) or (not padded if self._markup.padded else tag.string is None)
        is_longer = (loose or is_empty) and key.startswith((*tool.properties,))
        if key not in tool.properties and (
            _TAG_IN_KEY.search(key) or (tool.properties and (tag.repair or is_longer))
        ):
            call.reject("a parameter's tag is broken")

        value = TaggedValue(call, key, tag.string, constants=self._markup.padded)
        start = lexer.offset
        is_string = yield from value.begin(self._markup.value)
        first_piece = len(call.pieces) - is_string
        end, broken_end = yield from self._find_end(tool.types(key), is_string, padded, is_empty)
        if end is None:
            if not is_string and (raw := as_text(lexer.text(start))):
                call.write(raw)
            return False
        if is_string:
            call.write('"')
        else:
            value.write(start, end)
        self._was_free = call.is_plain_string(key) and call.pieces[first_piece].startswith('"')
        if call.pieces[first_piece].startswith('"'):
            text = json.loads("".join(call.pieces[first_piece:]))
            is_lined = lexer.text(end, end + 1) == "\n"
            if (
                (loose and _BROKEN_START.match(text))
                or (broken_end and broken_end.search(text[-64:]))
                or (broken_end is _BROKEN_END and ends_in_quotation(text))
                or self._has_unclear_ends(text, tag, padded, is_lined)
                or self._markup.has_broken_tags(text, tool)
            ):
                call.reject("a value holds what is left of a tag", start)
        call.end_member()
        return True

    def _has_unclear_ends(self, text: str, tag: Tag, padded: bool, is_lined: bool) -> bool:
        """Whether a string lacks a newline of its layout, so that its start or end is unclear."""
        if not self._markup.padded:
            return bool(tag.repair) and text.startswith("\n")
        return text[-1:].isspace() and not is_lined if padded else is_lined

    def _find_end(
        self, types: frozenset[str], streams: bool, padded: bool, own_line: bool
    ) -> Step[tuple[int | None, re.Pattern[str] | None]]:
        """Read a value and its closer, and send its text on as it comes if it `streams`.

        `padded` says that a newline came before the value, and `own_line` that a closer comes
        straight after that newline. Returns the offset at which the value ends, or None if it never
        does, and a pattern for pieces of a broken closer, which the value must not end in.
        """
        call, lexer, markup, mode = self._call, self._lexer, self._markup, self._markup.value
        opened: list[Tag] = []  # elements that the value has opened, and not yet closed
        while (yield from call.relay(mode) if streams else lexer.scan(mode)):
            end, past_marker = lexer.text_end, lexer.offset
            lexer.rewind(end)
            newline = bool((yield from lexer.accept("\n")))
            own_line |= newline
            tag = yield from markup.read_tag(lexer)
            tag.stands_alone = (own_line or "string" not in types) if markup.padded else tag.token
            if tag.kind is Kind.PARAMETER_END:
                tag.stands_alone |= markup.padded and not padded
                if (yield from self._is_closer(tag, opened)):
                    if newline and not markup.padded:
                        if streams:
                            call.copy(mode, end, end + 1)
                        end += 1
                    lexer.rewind(tag.end)
                    if tag.repair:
                        call.state.repair(tag.repair, tag.start, meant=tag.meant)
                        return end, _BROKEN_END
                    return end, _BROKEN_LINE if markup.padded and not own_line else None
            elif (yield from self._replaces_closer(tag, opened)):
                call.state.repair("missing_closer", tag.start, tag.start)
                self._note_closer("missing")
                if streams and tag.kind is Kind.PARAMETER and not tag.token:
                    call.reject(_IN_VALUE, tag.start)
                lexer.rewind(end)
                return end, _BROKEN_END
            lexer.rewind(tag.end)
            tag.stands_alone &= newline or not own_line  # a value may begin with a closer
            if not (yield from self._is_text(tag, opened)):
                call.reject(_IN_VALUE, tag.start)
            lexer.rewind(end)
            lexer.advance(past_marker - end)
            own_line = False
            if streams:
                call.copy(mode, end)
        return None, None

    def _is_closer(self, tag: Tag, opened: list[Tag]) -> Step[bool]:
        """Whether the rest of a call follows a parameter's closing tag."""
        if opened and not tag.token and (opened[-1].stands_alone or not tag.stands_alone):
            return False
        closers = yield from read_closers(self._lexer, self._markup)
        after, ends_call = closers.next, bool(closers.count(Kind.CALL_END))
        if tag.token or (tag.stands_alone and not opened):
            if after.kind is Kind.PARAMETER and not ends_call:
                return tag.token or not after.repair or not self._tool.is_undeclared(after.name)
            return ends_call or after.kind in _CALL_OVER
        # This closer could be text, so it counts only if well-formed markup follows it.
        if len(closers.tags) > ends_call:
            return False
        if after.kind is not Kind.PARAMETER:
            return after.kind in _CALL_OVER or (ends_call and closers.tags[0].token)
        if tag.stands_alone or not self._markup.padded:
            return not after.repair
        return not after.repair and self._is_due(after) and "\n" in self._between(tag, after)

    def _replaces_closer(self, tag: Tag, opened: list[Tag]) -> Step[bool]:
        """Whether a tag ends a value that was left open, rather than being quoted in it."""
        if tag.kind is Kind.PARAMETER:
            return (
                tag.stands_alone and (tag.token or not (tag.repair or opened)) and self._is_due(tag)
            )
        if tag.kind not in (Kind.CALL_END, Kind.SECTION_END):
            return False
        closers = yield from read_closers(self._lexer, self._markup, Kind.SECTION_END)
        if not (tag.token or tag.stands_alone or closers.next.token):
            return False
        return closers.next.kind in _CALL_OVER and not closers.count(Kind.PARAMETER_END)

    def _is_text(self, tag: Tag, opened: list[Tag]) -> Step[bool]:
        """Whether a tag that does not end a value can be part of it."""
        if tag.token and self._markup.token:
            self._call.text_markers.add(self._markup.token)
            self._quoted.update([tag.name] if tag.kind is Kind.PARAMETER else [])
            return tag.kind is not Kind.CALL or tag.name not in self._call.state.tools
        if tag.token:
            return not tag.stands_alone
        after = yield from self._lexer.next_character()
        if tag.kind is Kind.PARAMETER_END:
            return bool(opened and opened.pop()) or not tag.stands_alone or after == " "
        if tag.kind in (Kind.PARAMETER, Kind.NAMESAKE) and not tag.empty:
            is_own = tag.kind is Kind.PARAMETER and tag.repair != "name_attribute"
            if is_own and self._markup.padded:
                self._quoted.add(tag.name)
            lost_line = is_own and not tag.stands_alone and after == "\n" and self._is_due(tag)
            # If this tag is spelled as the format's own, the next closer always belongs to it.
            tag.stands_alone = is_own and (tag.stands_alone or not self._markup.padded)
            opened.append(tag)
            return not (lost_line and self._markup.padded)
        return True

    def _is_due(self, tag: Tag) -> bool:
        return tag.name not in self._seen and not self._tool.is_undeclared(tag.name)

    def _between(self, tag: Tag, later: Tag) -> str:
        return self._lexer.text(tag.end, later.start)

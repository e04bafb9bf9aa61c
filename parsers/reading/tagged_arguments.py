"""Arguments that the model writes as tagged parameters, turned into JSON as they arrive.

Qwen's XML and DSML spell their tags differently and share these rules. Values are not escaped, so
a tag inside one ends it only if what follows makes sense as the rest of the call. A tag that does
not end it is text if it could be: within a line, or in an element that the value has opened.
Anything else puts the call in doubt.

Each such tag costs one look across the gap after it, which holds a bounded number of tags, and a
string is checked once more when it is whole. So cost is linear.
"""

import json
import re

from parsers.markers import spell
from parsers.reading.call import CallReader
from parsers.reading.json_arguments import read_arguments
from parsers.reading.lexer import SPACE, Step
from parsers.reading.quoting import ends_in_quotation
from parsers.reading.tagged_value import TaggedValue
from parsers.reading.tags import Gap, Kind, Markup, Tag, read_gap, read_next

_CALL_OVER = (Kind.SECTION_END, Kind.SECTION, Kind.CALL, Kind.STOP)

_TAG_IN_KEY = re.compile(r"""[="]|\A/|\A\s|\s\Z| string\Z""")
# Where a tag is not whole, part of it may have gone into the edge of the value beside it.
_BROKEN_START = re.compile(r"""\s*(?:["=]?>|(?:true|false)?">)""")
_BROKEN_END = re.compile(r"(?:[<>]|</[\w ]*|(?:parameter|function|DSML).{0,16})\s*\Z")
_BROKEN_LINE = re.compile(r"(?:</|\nparameter>?|</(?:parameter)?>?|\n[ \t]+)\Z")
_IN_VALUE = "a tag in a value may be text, or may end that value"


class Parameters:
    """Reads the parameters of one call, and the tag that ends them."""

    def __init__(self, call: CallReader, markup: Markup) -> None:
        self._call, self._lexer, self._markup = call, call.lexer, markup
        self._tool = call.tool
        self._seen: set[str] = set()
        self._quoted: set[str] = set()  # keys whose own tags were taken for text in a value
        self._slips: set[str] = set()  # "missing" and "spare", of closers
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
            return whole and self._close((yield from read_gap(lexer, markup)), complete=True)

        lexer.rewind(start)
        gap = yield from read_gap(lexer, markup)
        if self._tool.takes_text and not gap.tags and gap.next.kind is Kind.TEXT:
            whole = yield from self._read_text()
            return whole and self._close((yield from read_gap(lexer, markup)), complete=False)
        while gap.next.kind is Kind.PARAMETER and not gap.count(Kind.CALL_END):
            self._account(gap)
            read_next(lexer, gap)
            if not (yield from self._read_value(gap.next)):
                return False
            gap = yield from read_gap(lexer, markup)
            if markup.padded and self._was_free and self._has_spare_closer(gap):
                call.doubt(_IN_VALUE)  # the first closer may have been the value's last line
        # With none of its closers, only the schema can tell that the model had finished.
        is_ended = gap.next.kind is Kind.SECTION_END
        due = self._tool.required if is_ended else self._tool.properties.keys()
        if not self._close(gap, (is_ended or bool(self._seen)) and due <= self._seen):
            return False
        # If one of those has no value of its own, the value that quoted it may have run over it.
        if self._quoted & (self._tool.properties.keys() - self._seen):
            call.doubt(_IN_VALUE)
        call.write("}" if self._seen else "{}")
        return True

    def _close(self, gap: Gap, complete: bool) -> bool:
        """Whether the call ends with this gap."""
        self.closed = bool(gap.count(Kind.CALL_END))
        if gap.next.kind is Kind.PARAMETER or gap.ends_twice:
            return False
        if not self.closed and not (complete and gap.next.kind in _CALL_OVER):
            return False
        self._account(gap, Kind.CALL_END)
        if not self.closed:
            self._call.state.repair("missing_closer", gap.next.start, written="")
        return True

    def _has_spare_closer(self, gap: Gap) -> bool:
        ends = [tag.kind for tag in gap.tags if tag.kind is not Kind.OTHER_END]
        return ends[:1] == [Kind.PARAMETER_END]

    def _account(self, gap: Gap, due: Kind | None = None) -> None:
        gap.account(self._call.state, due)
        if gap.count(Kind.PARAMETER_END) or gap.count(Kind.CALL_END) > 1:
            self._note("spare")

    def _note(self, slip: str) -> None:
        """A closer too few and then one too many is also what a value that quotes them gives."""
        self._slips.add(slip)
        if len(self._slips) > 1:
            self._call.doubt(_IN_VALUE)

    def _read_text(self) -> Step[bool]:
        """Read raw text that has the call's closer after it, and no other tag in it."""
        lexer = self._lexer
        yield from lexer.accept("\n")
        start = lexer.offset
        yield from lexer.scan(self._markup.value)
        lexer.rewind(lexer.edge)
        return self._call.write_text(spell(lexer.text(start)), start, lexer.offset)

    def _read_value(self, tag: Tag) -> Step[bool]:
        call, lexer, tool, key = self._call, self._lexer, self._tool, tag.name
        if tag.slip:
            call.state.repair(tag.slip, tag.start, meant=tag.meant)
        if not self._seen:
            call.write("{")
        self._seen.add(key)
        padded = self._markup.padded and bool((yield from lexer.accept("\n")))
        is_empty = padded and bool((yield from lexer.peek(*self._markup.closers)))
        # A tag that is not quite the format's may have lost the end of its key.
        loose = bool(tag.slip) or (not padded if self._markup.padded else tag.string is None)
        is_longer = (loose or is_empty) and key.startswith((*tool.properties,))
        if key not in tool.properties and (
            _TAG_IN_KEY.search(key) or (tool.properties and (tag.slip or is_longer))
        ):
            call.doubt("a parameter's tag is broken")

        value = TaggedValue(call, key, tag.string, constants=self._markup.padded)
        start = lexer.offset
        is_string = yield from value.begin(self._markup.value)
        first_piece = len(call.pieces) - is_string
        end, edge = yield from self._find_end(tool.types(key), is_string, padded, is_empty)
        if end is None:
            if not is_string and (raw := spell(lexer.text(start))):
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
                or (edge and edge.search(text[-64:]))
                or (edge is _BROKEN_END and ends_in_quotation(text))
                or self._has_loose_edge(text, tag, padded, is_lined)
                or self._markup.has_remains(text, tool)
            ):
                call.doubt("a value holds what is left of a tag", start)
        call.end_member()
        return True

    def _has_loose_edge(self, text: str, tag: Tag, padded: bool, is_lined: bool) -> bool:
        """Whether the layout has slipped at one end of a string, so that its edge is in doubt."""
        if not self._markup.padded:
            return bool(tag.slip) and text.startswith("\n")
        return text[-1:].isspace() and not is_lined if padded else is_lined

    def _find_end(
        self, types: frozenset[str], streams: bool, padded: bool, own_line: bool
    ) -> Step[tuple[int | None, re.Pattern[str] | None]]:
        """Read a value and its closer, and send its text on as it comes if it `streams`.

        `padded` says that a newline came before the value, and `own_line` that a closer comes
        straight after that. Returns the offset at which the value ends, or None if it never does,
        and what the value must not end in.
        """
        call, lexer, markup, mode = self._call, self._lexer, self._markup, self._markup.value
        opened: list[Tag] = []  # the elements within the value that a closer would belong to
        while (yield from call.relay(mode) if streams else lexer.scan(mode)):
            end, past_marker = lexer.edge, lexer.offset
            lexer.rewind(end)
            newline = bool((yield from lexer.accept("\n")))
            own_line |= newline
            tag = yield from markup.read_tag(lexer)
            tag.apart = (own_line or "string" not in types) if markup.padded else tag.token
            if tag.kind is Kind.PARAMETER_END:
                tag.apart |= markup.padded and not padded
                if (yield from self._is_closer(tag, opened)):
                    if newline and not markup.padded:
                        if streams:
                            call.copy(mode, end, end + 1)
                        end += 1
                    lexer.rewind(tag.end)
                    if tag.slip:
                        call.state.repair(tag.slip, tag.start, meant=tag.meant)
                        return end, _BROKEN_END
                    return end, _BROKEN_LINE if markup.padded and not own_line else None
            elif (yield from self._replaces_closer(tag, opened)):
                call.state.repair("missing_closer", tag.start, tag.start)
                self._note("missing")
                if streams and tag.kind is Kind.PARAMETER and not tag.token:
                    call.doubt(_IN_VALUE, tag.start)
                lexer.rewind(end)
                return end, _BROKEN_END
            lexer.rewind(tag.end)
            tag.apart &= newline or not own_line  # a value may begin with a closer
            if not (yield from self._is_text(tag, opened)):
                call.doubt(_IN_VALUE, tag.start)
            lexer.rewind(end)
            lexer.advance(past_marker - end)
            own_line = False
            if streams:
                call.copy(mode, end)
        return None, None

    def _is_closer(self, tag: Tag, opened: list[Tag]) -> Step[bool]:
        """Whether the rest of a call follows a parameter's closing tag."""
        if opened and not tag.token and (opened[-1].apart or not tag.apart):
            return False
        gap = yield from read_gap(self._lexer, self._markup)
        after, ends_call = gap.next, bool(gap.count(Kind.CALL_END))
        if tag.token or (tag.apart and not opened):
            if after.kind is Kind.PARAMETER and not ends_call:
                return tag.token or not after.slip or not self._tool.is_foreign(after.name)
            return ends_call or after.kind in _CALL_OVER
        # It could be text, so only the format's own way to go on counts.
        if len(gap.tags) > ends_call:
            return False
        if after.kind is not Kind.PARAMETER:
            return after.kind in _CALL_OVER or (ends_call and gap.tags[0].token)
        if tag.apart or not self._markup.padded:
            return not after.slip
        return not after.slip and self._is_due(after) and "\n" in self._between(tag, after)

    def _replaces_closer(self, tag: Tag, opened: list[Tag]) -> Step[bool]:
        """Whether a tag ends a value that was left open, rather than being quoted in it."""
        if tag.kind is Kind.PARAMETER:
            return tag.apart and (tag.token or not (tag.slip or opened)) and self._is_due(tag)
        if tag.kind not in (Kind.CALL_END, Kind.SECTION_END):
            return False
        gap = yield from read_gap(self._lexer, self._markup, Kind.SECTION_END)
        if not (tag.token or tag.apart or gap.next.token):
            return False
        return gap.next.kind in _CALL_OVER and not gap.count(Kind.PARAMETER_END)

    def _is_text(self, tag: Tag, opened: list[Tag]) -> Step[bool]:
        """Whether a tag that does not end a value can be part of it."""
        if tag.token and self._markup.token:
            self._call.mentions.add(self._markup.token)
            self._quoted.update([tag.name] if tag.kind is Kind.PARAMETER else [])
            return tag.kind is not Kind.CALL or tag.name not in self._call.state.tools
        if tag.token:
            return not tag.apart
        after = yield from self._lexer.next_character()
        if tag.kind is Kind.PARAMETER_END:
            return bool(opened and opened.pop()) or not tag.apart or after == " "
        if tag.kind in (Kind.PARAMETER, Kind.NAMESAKE) and not tag.empty:
            is_own = tag.kind is Kind.PARAMETER and tag.slip != "name_attribute"
            if is_own and self._markup.padded:
                self._quoted.add(tag.name)
            lost_line = is_own and not tag.apart and after == "\n" and self._is_due(tag)
            # The next closer is this tag's, come what may, if the format itself spells it so.
            tag.apart = is_own and (tag.apart or not self._markup.padded)
            opened.append(tag)
            return not (lost_line and self._markup.padded)
        return True

    def _is_due(self, tag: Tag) -> bool:
        return tag.name not in self._seen and not self._tool.is_foreign(tag.name)

    def _between(self, tag: Tag, later: Tag) -> str:
        return self._lexer.text(tag.end, later.start)

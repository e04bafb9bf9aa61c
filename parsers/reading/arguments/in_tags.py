"""Arguments that are written one parameter at a time, turned into JSON as they arrive.

    <parameter=KEY>VALUE</parameter>

Values are not escaped. So a string ends at the closer that the rest of a call follows, and any tag
before that closer has to be quoted. Where a format puts each value on lines of its own, as Qwen's
does, a tag is also text within a line, or in an element that the value itself has opened.

Each tag in a value costs one look at a bounded number of tags after it, and a string is checked
once more when it is whole. So cost is linear.
"""

import html
import json
import re
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from parsers.description import CDATA_END, CDATA_START, HOLE, TYPES, Calls
from parsers.markers import as_text
from parsers.reading.arguments.tagged_value import TaggedValue
from parsers.reading.call import CallReader
from parsers.reading.lexer import LONGEST_WORD, Lexer, Mode, Step
from parsers.reading.markup import (
    MARKER,
    accept_markup,
    ends_in_remains,
    head,
    is_over,
    peek_markup,
    read_closer,
    shortest,
)
from parsers.reading.misspellings import Match, read_variant, variants
from parsers.reading.quoting import ends_in_quotation
from parsers.reading.repairs import escape

_IS_STRING = {name: name == "string" for name in TYPES} | {"true": True, "false": False}
_CDATA = Mode((CDATA_END, CDATA_START), render=escape)
_BROKEN_CDATA = re.compile(r"\A.{0,3}CDATA|\A\s*<!\[|\]\]>\Z")
_REST_OF_TAG = re.compile(r"[^<>]*")
_LIKE_OPENER = re.compile(r"[\s:=<]|\S{0,12}(?:>|arg|value)|\Z")  # what is left of `<arg_value>`
_KEYS_AS_TAGS = re.compile(r"</([\w-]+)>\s*<([\w-]+)>")  # such as `</path><content>`
_IN_VALUE = "a tag in a value may be text, or may end that value"


class ValueLabel(NamedTuple):
    """All that comes before a value."""

    key: str
    is_string: bool | None  # what the label says, if it says that
    match: Match
    begins_line: bool


@dataclass(slots=True)
class _Value:
    """What is known of a value while its end is sought."""

    key: str
    is_free: bool  # it may be any string, and so may hold tags
    is_padded: bool  # the newline that the format puts before a value is there
    start: int
    begins_with_tag: bool
    ends_line: bool = False  # a newline comes between the value and its closer
    is_closed: bool = True
    # For each element that the value has opened: whether it is the format's own, on a new line.
    opened: list[bool] = field(default_factory=list)


class TaggedParameters:
    """Strings are raw, and all other values are JSON."""

    def __init__(self, calls: Calls, boundaries: tuple[str, ...]) -> None:
        """The description has to be `marked`. The `boundaries` may come after a call."""
        label, _, closer = calls.parameter.partition("{value}")
        self._labels = variants(label.rstrip(), calls)
        self._opener, _, self._after_key, *_ = HOLE.split(label.rstrip())
        self._padding, self._closer = label[len(label.rstrip()) :], closer.strip()
        self._call_start = HOLE.split(calls.call)[0]
        self._call_end = HOLE.split(calls.call.partition("{arguments}")[2])[0].strip()
        self._after_last = (*self._call_end.split("\n"), *boundaries)
        self._has_markers, self._has_cdata = bool(MARKER.search(self._closer)), calls.cdata

        self._closing = head(HOLE.split(self._closer)[0])
        self._element = re.split(r"[\s=]", head(self._opener))[0]  # such as `<parameter`
        if self._padding:
            inline = [self._closing, self._element]
            markers = filter(MARKER.match, calls.tags())
            tags = [*(f"\n{tag}" for tag in (*inline, *markers, self._after_last[0])), *inline]
        else:
            tags = [
                closer[: -len(closer.lstrip())] + self._closing,
                head(self._opener),
                *calls.tags(),
            ]
        self._text = Mode(shortest(tags), render=escape)
        # What stands between two values, as a run of its own words and characters in any order.
        parts = re.findall(r"[A-Za-z]+|.", MARKER.sub("", closer + self._opener), re.DOTALL)
        run = f"(?:{'|'.join(map(re.escape, {*parts}))}){{{(len(parts) + 1) // 2},}}"
        self._remains = re.compile(rf"(?![<>/\s]*\Z){run}\Z")

    def read(self, call: CallReader) -> Step[bool]:
        """Read up to the call's closer, and leave that unread. False if a value has no end."""
        call.has_tags = True
        while not (yield from peek_markup(call.lexer, self._after_last[0])):
            if label := (yield from self._read_label(call)):
                label.match.report(call.state)
                if not (yield from self._read_value(call, self._with_key_meant(call, label))):
                    return False
                call.end_member()
            elif (yield from peek_markup(call.lexer, self._closer)):
                spare = yield from read_closer(call.lexer, [self._closer])
                assert spare
                call.state.repair("spare_markup", spare.start)
            else:
                break
        if self._has_run_over(call):
            call.reject("a value may have run over the next parameter or call")
        return True

    def _read_label(self, call: CallReader) -> Step[ValueLabel | None]:
        """If there is none, read nothing. Only the schema can tell that a misspelt one is one."""
        lexer, start = call.lexer, call.lexer.offset
        if match := (yield from read_variant(lexer, self._labels)):
            key, *types = (word.text for word in match.words.values())
            is_closer = self._opener.endswith("<") and key[0] == "/"
            is_key = key in call.tool.properties or not (match.variant.repair or is_closer)
            if is_key and all(each in _IS_STRING for each in types):
                is_string = _IS_STRING[types[0]] if types else None
                return ValueLabel(key, is_string, match, "\n" in lexer.text(start, match.start))
        lexer.rewind(start)
        return None

    def _with_key_meant(self, call: CallReader, label: ValueLabel) -> ValueLabel:
        """Some formats escape keys as XML does its attributes. Any other odd key is refused."""
        key, declared = label.key, (*call.tool.properties,)
        if key in declared:
            return label
        if html.unescape(key) in declared:
            return label._replace(key=html.unescape(key))
        has_clear_end = self._padding or self._has_markers
        is_longer = not has_clear_end and (key.startswith(declared) or key.endswith(declared))
        if is_longer or "=" in key or (declared and ends_in_quotation(call.last_raw)):
            call.reject("a key may have run into the markup or the value beside it")
        return label

    def _read_value(self, call: CallReader, label: ValueLabel) -> Step[bool]:
        lexer, tool, key, variant = call.lexer, call.tool, label.key, label.match.variant
        # GLM 4.5 puts a newline before each tag, and that stays when a value's opener is lost.
        is_unopened = variant.repair == "missing_opener"
        padding = "\n" if is_unopened and label.begins_line else self._padding
        if self._padding and lexer.text(label.match.start).endswith(self._padding + ">"):
            call.reject("a > may end a parameter's tag, or begin its value")
        is_padded = bool(padding and (yield from lexer.accept(padding)))
        is_free = label.is_string or call.is_plain_string(key)
        begins_with_tag = is_padded and bool((yield from lexer.peek(self._closing)))
        value = _Value(key, is_free, is_padded, lexer.offset, begins_with_tag)
        if self._has_cdata and (yield from lexer.accept(CDATA_START)):
            yield from TaggedValue(call, key, string=True).begin(_CDATA)
            return (yield from call.relay_raw(_CDATA, partial(self._ends_cdata, call, value)))

        typed = TaggedValue(call, key, label.is_string, constants=not self._has_markers)
        is_string = yield from typed.begin(self._text)
        first_piece, ends = len(call.pieces), partial(self._ends, call, value)
        if is_string and not (yield from call.relay_raw(self._text, ends)):
            return False
        if not is_string:
            if (end := (yield from call.find_end(self._text, ends))) is None:
                call.write(as_text(lexer.text(value.start)))
                return False
            typed.write(value.start, end)

        if call.pieces[first_piece].startswith('"'):
            text = json.loads("".join(call.pieces[first_piece:]))
            if is_unopened and (is_padded != label.begins_line or _LIKE_OPENER.match(text)):
                call.reject("no opener shows where a value begins", value.start)
            if self._has_remains(text, value) or (not text and tool.is_undeclared(key)):
                call.reject("a value may hold what is left of a tag", value.start)
        return True

    def _has_remains(self, text: str, value: _Value) -> bool:
        """Whether some markup around a string is missing, and a part of it may be in the string."""
        if self._has_cdata and _BROKEN_CDATA.search(text):
            return True
        if not value.is_closed:
            has_closer = text.count(self._closer) > text.count(self._element)
            return has_closer or ends_in_remains(text, self._closer) or ends_in_quotation(text)
        if not self._padding or (value.is_padded and value.ends_line):
            return False
        if not value.is_padded and not value.ends_line:
            return "\n" in text and text.rpartition("\n")[2] in self._closer
        return value.ends_line or text[-1:].isspace() or ends_in_remains(text, self._closer)

    def _ends(self, call: CallReader, value: _Value, tag: str) -> Step[bool]:
        """Whether the value ends at this tag. If so, its closer is read."""
        lexer, at = call.lexer, call.lexer.offset
        value.ends_line = tag[0] == "\n" or value.begins_with_tag
        value.begins_with_tag = False
        if tag.lstrip() == self._closing:
            if (yield from self._read_closer(call, value)):
                return True
        elif (yield from self._replaces_closer(call, value)):
            lexer.rewind(at)
            call.state.repair("missing_closer", at, at, self._closer_for(value.key))
            value.is_closed = False
            return True
        lexer.rewind(at)
        yield from lexer.accept(tag)
        if not self._padding or MARKER.search(tag):
            call.text_markers.update(map(as_text, MARKER.findall(tag) or [tag.strip()]))
        elif not (yield from self._is_text_in_lines(lexer, value, tag.lstrip())):
            call.reject(_IN_VALUE, at)
        return False

    def _ends_cdata(self, call: CallReader, value: _Value, tag: str) -> Step[bool]:
        if (yield from call.lexer.accept(CDATA_END)):
            return (yield from self._read_closer(call, value))
        call.text_markers.add(tag)  # the section's own end may be lost
        return False

    def _read_closer(self, call: CallReader, value: _Value) -> Step[bool]:
        if not (yield from accept_markup(call.lexer, self._closer_for(value.key))):
            return False
        end = call.lexer.offset
        goes_on = yield from self._call_goes_on(call, value)
        call.lexer.rewind(end)
        return goes_on

    def _call_goes_on(self, call: CallReader, value: _Value) -> Step[bool]:
        """Whether the rest of a call follows a closer."""
        lexer = call.lexer
        in_line = value.is_free and value.is_padded and not value.ends_line
        if value.opened and (value.opened[-1] or not value.ends_line):
            return False
        if value.opened or in_line:
            # This closer could well be text, so only flawless markup after it counts.
            if label := (yield from self._read_label(call)):
                return label.begins_line and not label.match.variant.repair
            return (yield from peek_markup(lexer, self._call_end))
        # A free string could hold a closer of plain text, so there a second one is not spare.
        spare = (self._closer,) if self._has_markers or not value.is_free else ()
        return (
            (yield from peek_markup(lexer, *self._after_last, *spare))
            or bool((yield from self._read_label(call)))
            or (yield from is_over(lexer))
        )

    def _replaces_closer(self, call: CallReader, value: _Value) -> Step[bool]:
        """Whether a tag ends a value that was left open.

        A string ends so only at the call's whole closer, and only if the format has a newline after
        each value. Otherwise a newline there might be the string's own.
        """
        if "string" not in call.tool.types(value.key):
            is_last = yield from peek_markup(call.lexer, self._after_last[0])
            return is_last or bool((yield from self._read_label(call)))
        is_clear = bool(self._padding and MARKER.search(self._call_end))
        return is_clear and (yield from peek_markup(call.lexer, self._call_end))

    def _is_text_in_lines(self, lexer: Lexer, value: _Value, tag: str) -> Step[bool]:
        """Whether a plain tag that has been read can be text, in a value on lines of its own."""
        after = yield from lexer.next_character()
        if tag == self._closing and value.opened:
            value.opened.pop()
        elif tag == self._closing:
            return not value.ends_line or after == " "
        elif tag == self._element and not after.isalnum():
            is_own = value.ends_line and self._opener == tag + after
            if not (yield from lexer.take(_REST_OF_TAG, LONGEST_WORD)).endswith("/"):
                value.opened.append(is_own)
        return True

    def _closer_for(self, key: str) -> str:
        return self._closer.replace("{key}", key)

    def _has_run_over(self, call: CallReader) -> bool:
        """Whether a value holds what may be left of a parameter that is missing, or of a call."""
        text = "".join(call.pieces).replace('\\"', '"').replace("\\n", "\n")
        opener, after = as_text(self._opener), as_text(self._after_key)
        is_telling = len(after) > 2 or call.text_markers  # any document may hold `title">`
        if call.text_markers:
            start = as_text(self._call_start)
            if any(start + name in text for name in call.state.tools):
                return True
        missing = call.tool.properties.keys() - call.keys
        unopened = {key for key in call.tool.properties.keys() - missing if f"<{key}" not in text}
        if any(one in unopened and other in missing for one, other in _KEYS_AS_TAGS.findall(text)):
            return True
        for key in missing:
            has_label = opener + key in text or (is_telling and key + after in text)
            if has_label and (call.text_markers or not self._has_markers):
                return True
            for found in re.finditer(re.escape(key), text):
                remains = self._remains.search(text, max(0, found.start() - 80), found.start())
                has_end = text.startswith(after[:1], found.end())
                if remains and (has_end or re.search("[a-z]", remains[0])):
                    return True
        return False

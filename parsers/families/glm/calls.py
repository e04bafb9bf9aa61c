"""GLM's calls: a name, and then keys and values, each between markers.

    <tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>

4.5 puts a newline after the name and after each closer, and later versions put none. Every tag is
a token. A string ends at the closer that the rest of a call follows, and any tag before that has to
be quoted.
"""

import re

from parsers.families.glm.markers import CALL, CALL_END, KEY, KEY_END, RESULT, VALUE, VALUE_END
from parsers.markers import as_text
from parsers.reading.arguments.in_json import object_mode, read_arguments
from parsers.reading.arguments.tagged_value import TaggedValue
from parsers.reading.call import CallReader
from parsers.reading.lexer import SPACE, Lexer, Mode, Step
from parsers.reading.quoting import ends_in_quotation
from parsers.reading.repairs import escape
from parsers.reading.state import NoCall, ReadState

_TAGS = (VALUE_END, KEY, KEY_END, VALUE, CALL, CALL_END)
_TEXT = Mode(_TAGS, render=escape)
_OBJECT = object_mode(*_TAGS)
_NAME = re.compile(r"[^\s<{\ud800-\udfff]*")
_KEY = re.compile(r"[^<\n\ud800-\udfff]*")
# Text that may be a misspelt `<arg_value>`.
_LIKE_OPENER = (*" \t:=>", VALUE_END, "<arg", "</arg", "arg_", "_value", "<value", "value>")
_LONGEST = 256


class GlmCalls:
    openers = (CALL,)
    bare_openers = ()
    inner_markers = (CALL_END, KEY, KEY_END, VALUE, VALUE_END)
    results = (RESULT,)

    def read_call(self, state: ReadState, opener: str) -> Step[bool]:
        lexer, start = state.lexer, state.lexer.offset
        if not (yield from lexer.accept(CALL)):
            raise NoCall
        yield from _skip_all(state, CALL, "repeated_marker")
        name_start = lexer.offset
        name = yield from lexer.take(_NAME, _LONGEST)
        if (yield from lexer.peek(KEY_END)) and (split := _tool_before_key(name, state)):
            lexer.rewind(name_start + len(name := split))
        name_end = lexer.offset
        lined = bool((yield from lexer.accept("\n")))
        if not name or not (state.tool_meant(name) or (yield from _next_is(lexer, KEY, CALL_END))):
            raise NoCall

        call = CallReader(state, start)
        call.identify(name, name_start, name_end)
        # Raw text has no opener, so its start is known only if the name ends cleanly.
        is_clean = name.lower().endswith((call.name or "").lower())
        is_clean &= lined or not (yield from lexer.peek(" ", "\t"))
        if not (yield from _Arguments(call, lined).read(call.tool.takes_text and is_clean)):
            yield from call.abandon_until(CALL)  # a closer on the way may be part of a value
            return False
        if closed := (yield from lexer.accept(CALL_END)):
            call.finish()
        else:
            call.finish_unclosed(CALL_END)
        return bool(closed)

    def read_after_call(self, state: ReadState) -> Step[bool]:
        if spare := (yield from state.lexer.accept(CALL_END)):
            state.repair("spare_markup", state.lexer.start_of(spare))
        return bool(spare)

    def read_tag_end(self, lexer: Lexer, marker: str) -> Step[None]:
        yield from ()


class _Arguments:
    def __init__(self, call: CallReader, lined: bool) -> None:
        """`lined` says that this call has 4.5's newlines."""
        self._call, self._lexer, self._state, self._lined = call, call.lexer, call.state, lined
        self._seen: set[str] = set()

    def read(self, may_be_text: bool) -> Step[bool]:
        """Read up to the call's closer, or to where that belongs. False if they break off."""
        call, lexer = self._call, self._lexer
        if (yield from _next_is(lexer, "{")):
            self._state.repair("other_syntax", lexer.offset, written="{")
            whole = yield from read_arguments(call, _OBJECT)
            yield from lexer.take(SPACE)
            return whole and bool((yield from lexer.peek(CALL_END)))
        if may_be_text and (yield from self._read_text()):
            return True
        while True:
            yield from _skip_all(self._state, VALUE_END, "spare_markup")
            if not (key := (yield from self._read_key())):
                break
            if not (yield from self._read_value(key)):
                return False
        if not (yield from lexer.peek(CALL_END)):
            # With no closer, only the schema can tell that the model had finished.
            is_over = not lexer.unread or (yield from lexer.peek(CALL))
            if not (is_over and self._seen and call.tool.properties.keys() <= self._seen):
                return False
        if call.text_markers and self._has_run_over("".join(call.pieces)):
            call.reject("a value may have run over the next parameter or call")
        call.write("}" if self._seen else "{}")
        return True

    def _has_run_over(self, arguments: str) -> bool:
        due = self._call.tool.properties.keys() - self._seen
        boundaries = [boundary for key in due for boundary in (KEY + key, key + KEY_END)]
        boundaries += (CALL + name for name in self._state.tools)
        return any(as_text(boundary) in arguments for boundary in boundaries)

    def _read_text(self) -> Step[bool]:
        """Read raw text in place of the arguments, if only the call's closer comes after it."""
        lexer, start = self._lexer, self._lexer.offset
        if (yield from lexer.scan(_TEXT)) == CALL_END:
            text = as_text(lexer.text(start, end := lexer.text_end))
            if self._call.write_text(text.removesuffix("\n" * self._lined), start, end):
                lexer.rewind(end)
                return True
        lexer.rewind(start)
        return False

    def _read_key(self) -> Step[str]:
        """Read a key and the tags up to its value. If there is none, read nothing."""
        lexer, state, start = self._lexer, self._state, self._lexer.offset
        if (yield from lexer.peek(CALL_END)):
            return ""
        opener = yield from lexer.accept(KEY, *([] if self._seen else [CALL]))
        yield from _skip_all(state, KEY, "repeated_marker")
        key = (yield from lexer.take(_KEY, _LONGEST)).rstrip()
        closer = yield from lexer.peek(KEY_END, VALUE)
        # With a tag missing, only the schema can tell that this is a key.
        is_whole = opener == KEY and closer == KEY_END
        if not (key and closer and (is_whole or key in self._call.tool.properties)):
            lexer.rewind(start)
            return ""
        if opener != KEY:
            state.repair("broken_tag", start, start + bool(opener), KEY)
        if not (yield from lexer.accept(KEY_END)):
            state.repair("broken_tag", lexer.offset, meant=KEY_END)
        while (yield from _next_is(lexer, KEY_END, KEY + key + KEY_END)):
            at = lexer.offset
            yield from lexer.take(SPACE)
            yield from lexer.accept(KEY_END, KEY + key + KEY_END)
            state.repair("repeated_marker", at)
        if (yield from _next_is(lexer, VALUE)):
            yield from lexer.take(SPACE)
            yield from lexer.accept(VALUE)
            return key
        state.repair("missing_opener", lexer.offset, meant=VALUE)
        # A newline here is layout only if the call has 4.5's newlines elsewhere.
        has_newline = bool((yield from lexer.accept("\n")))
        if has_newline != self._lined or not is_whole or (yield from lexer.peek(*_LIKE_OPENER)):
            self._call.reject("no opener shows where a value begins")
        return key

    def _read_value(self, key: str) -> Step[bool]:
        call, lexer = self._call, self._lexer
        if not self._seen:
            call.write("{")
        self._seen.add(key)
        if call.tool.is_undeclared(key) and ends_in_quotation(call.last_raw):
            call.reject("the tags before a key may be quoted in the value before it")
        value, start = TaggedValue(call, key), lexer.offset
        is_string = yield from value.begin(_TEXT)
        marker = (
            yield from call.relay_raw(_TEXT, self._ends_string) if is_string else lexer.scan(_TEXT)
        )
        if marker != VALUE_END:
            lexer.rewind(lexer.text_end if is_string else start)
            return False
        if is_string:
            call.write('"')
        else:
            value.write(start, lexer.text_end)
        call.end_member()
        return True

    def _ends_string(self, marker: str) -> Step[bool]:
        if marker != VALUE_END:
            return False
        lexer = self._lexer
        yield from lexer.take(SPACE)
        if not lexer.unread or (yield from lexer.peek(KEY, CALL_END, CALL, VALUE_END)):
            return True
        key = yield from lexer.take(_NAME, _LONGEST)
        return key in self._call.tool.properties and bool((yield from lexer.peek(KEY_END)))


def _next_is(lexer: Lexer, *literals: str) -> Step[bool]:
    """Whether one of these comes after any whitespace. Nothing is read."""
    start = lexer.offset
    yield from lexer.take(SPACE)
    found = yield from lexer.peek(*literals)
    lexer.rewind(start)
    return bool(found)


def _skip_all(state: ReadState, marker: str, repair: str) -> Step[None]:
    """Read whitespace, and any copies of a marker that has no place here."""
    lexer = state.lexer
    yield from lexer.take(SPACE)
    while (yield from lexer.accept(marker)):
        state.repair(repair, lexer.start_of(marker))
        yield from lexer.take(SPACE)


def _tool_before_key(word: str, state: ReadState) -> str | None:
    """The tool's name in a word that joins a name and a key, if it can be split in only one way."""
    names = [
        name
        for name, tool in state.tools.items()
        if word.startswith(name) and word.removeprefix(name) in tool.properties
    ]
    return names[0] if len(names) == 1 else None

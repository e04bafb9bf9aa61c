"""Arguments in Gemma's braces, turned into JSON as they arrive.

    {path:<|"|>a "raw" string<|"|>,lines:[1,2],mode:{append:true}}

It is JSON with bare keys, whose strings stand between two of one token and have no escapes.
Nesting is kept in a list and not in calls, so that a token costs the same at any depth.
"""

import re

from parsers.description import BRACES_QUOTE
from parsers.markers import as_text, marker
from parsers.reading.arguments.in_json import QUOTES, read_string
from parsers.reading.call import CallReader
from parsers.reading.lexer import SPACE, Mode, Step
from parsers.reading.repairs import CONSTANTS, escape, is_json, quoted

_QUOTE = marker(BRACES_QUOTE)
_STRING = Mode((_QUOTE,), render=escape)
_BARE_KEY = re.compile(r'[^:,{}\[\]"\n\ud800-\udfff]*')
_SCALAR = re.compile(r"[\w.+-]*", re.ASCII)
_KEYWORD = re.compile(r"[\w.-]*")
# A string with no opening quote has to begin like a word or a path, and hold no other key.
_UNOPENED = re.compile(r"[\w/](?!.*,\s*[\w.-]+[:=]).*", re.DOTALL)
# In the JSON: Gemma's quote token, where a string would begin.
_QUOTE_TOKEN_AS_OPENER = re.compile(r'[:=,\[]<\|\\"\|>')
# In the JSON: a string that holds `",key:"`, because the model mixed two kinds of quote.
_MIXED_QUOTES = re.compile(r'(?<!\\)"(?:[^"\\]|\\[^"])*+\\",\w+:\\"')
_CLOSERS = {"{": "}", "[": "]"}
_LONGEST_KEY = 1024


def read_braces(call: CallReader, markers: tuple[str, ...]) -> Step[bool]:
    """False if the arguments break off. The `markers` are text in a string only if quoted."""
    return _Arguments(call, _STRING.with_markers(*markers)).read()


class _Arguments:
    def __init__(self, call: CallReader, string: Mode) -> None:
        self._call, self._lexer, self._state, self._string = call, call.lexer, call.state, string
        self._closers = ["}"]  # one for each object or list that is open
        self._is_spaced = False  # whitespace came before the value of the latest parameter

    def read(self) -> Step[bool]:
        call, lexer, closers = self._call, self._lexer, self._closers
        yield from lexer.take(SPACE)
        if not (bracket := (yield from lexer.accept("{", "("))):
            return False
        if bracket == "(":
            self._state.repair("round_brackets", lexer.offset - 1, meant="{")
            closers[0] = ")"
        call.write("{")
        is_first = True
        while closers:
            yield from lexer.take(SPACE)
            start = lexer.offset
            comma = not is_first and (yield from lexer.accept(","))
            yield from lexer.take(SPACE)
            if (yield from lexer.accept(closers[-1])):
                if comma:
                    self._state.repair("trailing_comma", start, start + 1)
                call.write(closers.pop().replace(")", "}"))
                is_first = False
            elif not (comma or is_first) or not (yield from self._read_label(is_first)):
                return False
            elif opener := (yield from lexer.accept(*_CLOSERS)):
                call.write(opener)
                closers.append(_CLOSERS[opener])
                is_first = True
            elif (yield from self._read_leaf()):
                is_first = False
            else:
                return False
            if len(closers) == 1:
                call.end_member()
        # A string that holds the key of a missing parameter may have lost quotes, and run over it.
        text = "".join(call.pieces)
        is_overrun = any(f",{key}:" in text for key in call.tool.required - call.keys)
        unseen = call.tool.properties.keys() - call.keys
        is_overrun |= any(f',{key}:"' in text or f': ",{key}:' in text for key in unseen)
        if (
            is_overrun
            or _MIXED_QUOTES.search(text)
            or (call.text_markers and _QUOTE_TOKEN_AS_OPENER.search(text))
        ):
            call.reject("a string may have run over the next value")
        return True

    def _read_label(self, is_first: bool) -> Step[bool]:
        """Read what comes before a value: in an object, its key and a colon."""
        call, lexer, tool = self._call, self._lexer, self._call.tool
        if self._closers[-1] == "]":
            if not is_first:
                call.write(", ")
            return True
        key = yield from self._read_key()
        yield from lexer.take(SPACE)
        separators = (":", "=") if self._closers == [")"] else (":",)
        if key is None or not (yield from lexer.accept(*separators)):
            return False
        start = lexer.offset
        yield from lexer.take(SPACE)
        if len(self._closers) > 1:
            call.write(f"{'' if is_first else ', '}{quoted(key)}: ")
            return True
        # This may be two keys and a value that have lost their punctuation.
        if tool.is_undeclared(key):
            keys = (*tool.properties,)
            rests = (key.removeprefix(each) for each in keys if key.startswith(each))
            if any(rest[1:].endswith(keys) for rest in rests):
                call.reject("two keys have run together")
        first = yield from lexer.peek(_QUOTE, *_CLOSERS)
        plain = first in _CLOSERS
        if first == _QUOTE:
            plain = call.is_plain_string(key)
        elif "string" in tool.types(key):
            # If the value is a string with no opening quote, this whitespace may be a part of it.
            self._is_spaced = start < lexer.offset
            is_bare = tool.types(key) == {"string"} and not (yield from lexer.peek(*QUOTES))
            if self._is_spaced and is_bare:
                call.reject("no quote shows where a string begins")
        call.begin_member(key, plain)
        return True

    def _read_key(self) -> Step[str | None]:
        lexer, start = self._lexer, self._lexer.offset
        if (yield from lexer.accept(_QUOTE)):
            start = lexer.offset
            closed = (yield from lexer.scan(self._string)) == _QUOTE
            return as_text(lexer.text(start, lexer.text_end)) if closed else None
        if quote := (yield from lexer.accept(*QUOTES)):
            key = yield from read_string(lexer, quote)
            self._state.repair("value_spelling", start, meant=key or "")
            return key
        run = _KEYWORD if self._closers == [")"] else _BARE_KEY
        key = (yield from lexer.take(run, _LONGEST_KEY)).rstrip()
        return None if not key or key[0] == "`" else key

    def _read_leaf(self) -> Step[bool]:
        call, lexer, start = self._call, self._lexer, self._lexer.offset
        if (yield from lexer.accept(_QUOTE)):
            return (yield from call.relay_raw(self._string, self._ends_string))
        if quote := (yield from lexer.accept(*QUOTES)):
            text = yield from read_string(lexer, quote)
            if text is None or any(each in lexer.text(start) for each in self._string.markers):
                lexer.rewind(start)
                return False
            self._state.repair("value_spelling", start, meant=_QUOTE + text + _QUOTE)
            call.write(quoted(text), lexer.span(start))
            return True
        word = yield from lexer.take(_SCALAR)
        if not is_json(value := CONSTANTS.get(word, word)) or not (yield from self._is_at_end()):
            lexer.rewind(start)
            return (yield from self._read_unopened_string())
        # Gemma's first template writes `None` too, so that is no repair.
        if word in ("True", "False"):
            self._state.repair("value_spelling", start, meant=value)
        call.write(value, lexer.span(start))
        return True

    def _read_unopened_string(self) -> Step[bool]:
        """Read a parameter's string that has lost its first quote, if the rest shows its extent."""
        call, lexer, start = self._call, self._lexer, self._lexer.offset
        may_be_string = len(self._closers) == 1 and "string" in call.tool.types(call.parameter)
        if (
            may_be_string
            and not self._is_spaced
            and (yield from lexer.scan(self._string)) == _QUOTE
        ):
            text = lexer.text(start, lexer.text_end)
            if _UNOPENED.fullmatch(text) and (yield from self._is_at_end()):
                self._state.repair("missing_opener", start, start, _QUOTE)
                call.write(quoted(as_text(text)), lexer.span(start))
                return True
        lexer.rewind(start)
        return False

    def _ends_string(self, tag: str) -> Step[bool]:
        if (yield from self._lexer.accept(_QUOTE)) and (yield from self._is_at_end()):
            return True
        self._call.text_markers.add(as_text(tag))
        return False

    def _is_at_end(self) -> Step[bool]:
        """Whether a comma, a closing bracket or the turn's end is next. Nothing is read."""
        start = self._lexer.offset
        yield from self._lexer.take(SPACE)
        is_at_end = not self._lexer.unread or (yield from self._lexer.peek(*",}])"))
        self._lexer.rewind(start)
        return bool(is_at_end)

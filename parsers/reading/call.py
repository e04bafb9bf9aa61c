"""The call being read: its name, its arguments as JSON, and whether it is valid when it ends.

Arguments go out as they arrive. A value that may need a repair is withheld until it is whole. All
the arguments are withheld if they may be wrapped in another object, or come before the name.
"""

import json
import re
from collections.abc import Callable
from functools import partial

from parsers.events import CallArguments, CallEnd, CallStart, Problem, Repair
from parsers.markers import as_text
from parsers.reading.lexer import ANYTHING, Mode, Span, Step
from parsers.reading.quoting import has_unquoted, is_one_span
from parsers.reading.repairs import is_json, keys, quoted, repaired_object, repaired_value, strings
from parsers.reading.state import NoCall, ReadState
from parsers.schemas.tool import ToolSchema

_MARKUP_IN_KEY = re.compile(r"""[<>{}",\n]|\A[\s:=]|[\s:=]\Z""")
# Raw text that matches is a broken spelling of `{"input": ...}`, and not the input itself.
_SPELLS_INPUT = re.compile(r"""\A.{0,48}?input["'>]|"\s*\}\s*\Z""", re.DOTALL)
NO_CALL_TO_AWAIT = "the model waits for a result, and has written no call"
_REPEATED_KEY = "a key is repeated"
_BREAKS_OFF, _UNFINISHED = "its markup breaks off", "the turn stops before the call is whole"


def refuse(
    state: ReadState, reason: str, at: int | None = None, with_previous: bool = False
) -> None:
    """Report a call of which nothing can be read, at an offset or at the cursor."""
    at = state.lexer.offset if at is None else at
    call = CallReader(state, at, with_previous)
    call.reject(reason, at)
    call.end("malformed")


def refuse_rest(
    state: ReadState, reason: str, at: int | None = None, with_previous: bool = False
) -> Step[str | None]:
    """`refuse`, and take the rest of the turn as that call's text."""
    state.enter_calls()
    call = CallReader(state, state.lexer.offset if at is None else at, with_previous)
    return call.abandon(reason=reason)


class CallReader:
    def __init__(self, state: ReadState, start: int, with_previous: bool = False) -> None:
        """With `with_previous`, a rewrite of this call goes back to the call before it."""
        self.state, self.lexer = state, state.lexer
        self.name: str | None = None
        self.tool = ToolSchema({})
        self.index = state.begin_call(self, with_previous)
        self.pieces: list[str] = []  # the arguments' JSON so far
        self.parameter = ""  # the parameter whose value is being read
        self.keys: set[str] = set()  # as written, even those whose empty value is left out
        self.has_tags = False  # the members come in tags, so their braces are written here
        self.text_markers: set[str] = set()  # those that were read as text, and have to be quoted
        # The first reason to refuse the call, and its tokens.
        self._fault: tuple[str, Span] | None = None
        self.last_raw = ""  # the latest string that had no escapes
        self._start = start
        self._first_token = state.lexer.span_at(start)[0]
        self._withheld: int | None = 0  # the index of the first withheld piece
        self._withheld_span: Span | None = None
        self._whole = True  # whether the arguments are withheld until the call ends
        self._key: str | None = None  # the parameter whose value alone is withheld
        self._has_members = False

    def identify(self, name: str, start: int, end: int | None = None) -> None:
        """Name the call. The name was written from `start` to `end`, or to the cursor."""
        written = as_text(name)
        name = self.name = self.state.tool_meant(written) or written
        self.tool = self.state.tools.get(name, self.tool)
        if name != written:
            self.state.repair("tool_name", start, end, name, written)
        self.state.emit(CallStart(self.index, name, self._first_token, self.lexer.last_span()[1]))
        if not self.pieces:
            self._withheld, self._whole = None, False

    def write(self, text: str, span: Span | None = None) -> None:
        span = span or self.lexer.last_span()
        if self._withheld is None:
            self.state.emit(self._delta(text, *span))
        else:
            self.pieces.append(text)
            self._withheld_span = (self._withheld_span or span)[0], span[1]

    def copy(self, mode: Mode, start: int, end: int | None = None) -> None:
        """Add characters to the arguments."""
        self.write(mode.render(self.lexer.text(start, end)), self.lexer.span(start, end))

    def relay(self, mode: Mode) -> Step[str | None]:
        """Add running text to the arguments as it arrives, and return the marker that ends it."""
        delta = self._delta if self._withheld is None else None
        return self.state.relay_arguments(mode, partial(self.copy, mode), delta)

    def find_end(
        self, mode: Mode, ends: Callable[[str], Step[bool]], streams: bool = False
    ) -> Step[int | None]:
        """Read a value that has no escapes. Returns the offset of its end, if it has one.

        `ends` is asked at the start of each tag, and reads the value's closer if that is there.
        Any other tag is text.
        """
        lexer = self.lexer
        while tag := (yield from self.relay(mode) if streams else lexer.scan(mode)):
            end, length = lexer.text_end, lexer.offset - lexer.text_end
            lexer.rewind(end)
            if (yield from ends(tag)):
                return end
            lexer.rewind(end)
            lexer.advance(length)
            if streams:
                self.copy(mode, end)
        return None

    def relay_raw(self, mode: Mode, ends: Callable[[str], Step[bool]]) -> Step[bool]:
        """`find_end` of a string, and add that string to the arguments as it arrives."""
        first_piece = len(self.pieces)
        self.write('"')
        if (yield from self.find_end(mode, ends, streams=True)) is None:
            return False
        self.write('"')
        text = json.loads("".join(self.pieces[first_piece:]))
        if is_one_span(self.last_raw, text):
            self.reject("the markup between two values stands in a code span")
        self.last_raw = text
        return True

    def is_plain_string(self, key: str) -> bool:
        """Whether any string is valid for this parameter, so that none needs a repair."""
        return "string" in self.tool.types(key) and self.tool.choices(key) is None

    def begin_member(self, key: str, plain: bool, label: str = "") -> None:
        """Write a member's comma, key and colon: the `label`, if the model wrote those in JSON.

        A `plain` value needs no repair.
        """
        label = label or f", {quoted(key)}: "
        if self.has_tags and not self.keys:
            self.write("{")
        if key in self.keys:
            self.reject(_REPEATED_KEY)
        self.keys.add(key)
        self.parameter = key
        if not self._has_members and self.tool.is_undeclared(key):
            self.withhold_all()
        if not self._has_members and label.startswith(","):
            label = label[1:].lstrip()
        if not plain and not self._whole:
            self._withheld, self._key = len(self.pieces), key
        self.write(label)
        self._has_members |= self._key is None
        if self._key is not None:
            self._withheld_span = None  # a repair's span covers only the value

    def end_member(self) -> None:
        self.parameter = ""
        if self._key is not None and self._withheld is not None:
            label, *value = self.pieces[self._withheld :]
            meant = repaired_value(self.tool, self._key, "".join(value), self._report)
            self._has_members |= meant is not None
            self._release("" if meant is None else label + meant)

    def withhold_all(self) -> None:
        """Withhold the arguments until they end. Only their first brace may have been sent."""
        self._whole = True
        if self._withheld is None:
            self._withheld = len(self.pieces)

    def write_text(self, text: str, start: int, end: int) -> bool:
        """Take raw text as the arguments, if the tool is one that takes text."""
        if not self.tool.takes_text or not text.strip() or _SPELLS_INPUT.search(text):
            return False
        meant = f'{{"input": {quoted(text)}}}'
        self.state.repair("raw_input", start, end, meant, text)
        self.write(meant)
        return True

    def finish(self) -> None:
        """End a call whose markup is whole. The call is valid if its name and arguments are."""
        if self.has_tags:
            self.write("}" if self.keys else "{}")
        if self.name and not self.pieces and not self.tool.required:
            self.state.repair("missing_arguments", self.lexer.offset - 1, meant="{}", written="")
            self.write("{}")
        if self.name and self._whole:
            sent = len("".join(self.pieces[: self._withheld]))
            meant = repaired_object(self.tool, self.name, "".join(self.pieces), self._report)
            self._release(meant[sent:])
        if flaw := self._flaw("".join(self.pieces)):
            self.reject(flaw)
        self.end("malformed" if self._fault else None)

    def reject(self, reason: str, at: int | None = None) -> None:
        """Note why the call will be refused. The fault is at `at`, or just before the cursor."""
        if self._fault is None:
            self._fault = reason, self.lexer.last_span() if at is None else self.lexer.span_at(at)

    def abandon(self, rest: Mode = ANYTHING, reason: str = _BREAKS_OFF) -> Step[str | None]:
        """End a call whose markup is broken, and keep its raw text up to the marker returned."""
        if self.state.held_events is not None:
            raise NoCall
        is_over = self.lexer.ended and not self.lexer.unread
        self.reject(_UNFINISHED if is_over and reason == _BREAKS_OFF else reason, self.lexer.offset)
        marker = yield from self.relay(rest)
        self.end("malformed")
        return marker

    def end(self, problem: Problem | None) -> None:
        if self.name is None:
            self.identify("", self.lexer.offset)
        if self._withheld is not None:
            self._release("".join(self.pieces[self._withheld :]))
        reason, fault = self._fault if self._fault and problem == "malformed" else ("", None)
        span = self.lexer.last_span()
        self.state.emit(CallEnd(self.index, problem, *span, reason=reason, fault=fault))
        self.state.end_call()

    def _flaw(self, arguments: str) -> str | None:
        if not self.name:
            return "it has no name"
        if (found := keys(arguments)) is None:
            is_object = arguments.startswith("{") and is_json(arguments)
            return _REPEATED_KEY if is_object else "its arguments are not a JSON object"
        if any(self._is_markup(key) for key in found):
            return "a key is empty, or is made of markup"
        markers = self.text_markers | self.lexer.control_tokens(self._start)
        if markers and any(has_unquoted(text, markers) for text in strings(arguments)):
            return "a value holds a marker or a control token that is not quoted"
        return None

    def _is_markup(self, key: str) -> bool:
        if key in self.tool.properties:
            return False
        return not key or bool(self.tool.properties and _MARKUP_IN_KEY.search(key))

    def _release(self, text: str) -> None:
        """Send this in place of what is withheld."""
        del self.pieces[self._withheld :]
        span = self._withheld_span
        self._withheld = self._withheld_span = self._key = None
        if text:
            self.write(text, span)

    def _report(self, kind: str, key: str, written: str, meant: str) -> None:
        span = self._withheld_span or self.lexer.last_span()
        self.state.emit(Repair(kind, *span, written=written.strip(), meant=meant, parameter=key))

    def _delta(self, text: str, start: int, end: int) -> CallArguments:
        self.pieces.append(text)
        return CallArguments(self.index, text, start, end)

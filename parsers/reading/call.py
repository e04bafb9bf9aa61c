"""The call being read: its name, its arguments as JSON, and the judgement when it ends.

Arguments go out as they arrive. A value that the schema may yet have to mend is withheld until it
is whole, and so are all the arguments if they may be wrapped, or come before the name.
"""

import re
from collections.abc import Iterable

from parsers.events import CallArguments, CallEnd, CallStart, Problem, Repair
from parsers.markers import spell
from parsers.reading.lexer import ANYTHING, Mode, Span, Step, up_to
from parsers.reading.mending import keys, mended_object, mended_value, quoted
from parsers.reading.state import NoCall, ReadState
from parsers.tool_schema import ToolSchema

_MARKUP_IN_KEY = re.compile(r"""[<>{}",\n]|\A[\s:=]|[\s:=]\Z""")
# Text that has this is a broken spelling of `{"input": ...}`, and not the input itself.
_SPELLS_INPUT = re.compile(r"""\A.{0,48}?input["'>]|"\s*\}\s*\Z""", re.DOTALL)
_BREAKS_OFF, _UNFINISHED = "its markup breaks off", "the turn stops before the call is whole"


def refuse(state: ReadState, reason: str, at: int | None = None) -> None:
    """Report a call of which nothing can be read, at an offset or at the cursor."""
    at = state.lexer.offset if at is None else at
    call = CallReader(state, at)
    call.doubt(reason, at)
    call.end("malformed")


class CallReader:
    def __init__(self, state: ReadState, start: int, with_previous: bool = False) -> None:
        """`with_previous` puts the call before this one in doubt too."""
        self.state, self.lexer = state, state.lexer
        self.name: str | None = None
        self.tool = ToolSchema({})
        self.index = state.begin(self, with_previous)
        self.pieces: list[str] = []  # of the arguments
        self.parameter = ""  # whose value is being read
        self.doubtful = False  # something in it has no reading, or more than one
        self._fault: tuple[str, Span] | None = None  # the first reason to refuse it, and where
        self._first_token = state.lexer.span_at(start)[0]
        self._withheld: int | None = 0  # from this piece on
        self._withheld_span: Span | None = None
        self._whole = True  # they are withheld to the end
        self._key: str | None = None  # of the value that is withheld by itself
        self._has_members = False
        self._keys: set[str] = set()  # as written, with those that are left out as empty

    def identify(self, name: str, start: int, end: int | None = None) -> None:
        """Name the call. The name was written from `start` to `end`, or to the cursor."""
        written = spell(name)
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
        if self._withheld is None and self.state.held is None:
            self.state.running = mode, self._delta
        marker = yield from self.lexer.scan(mode, lambda start, end: self.copy(mode, start, end))
        self.state.running = None
        return marker

    def is_plain_string(self, key: str, empty: str) -> Step[bool]:
        """Whether the string at the cursor can need no mending. `empty` spells an empty one."""
        tool = self.tool
        if "string" not in tool.types(key) or tool.choices(key) is not None:
            return False
        return not (tool.spares(key, "") and (yield from self.lexer.peek(empty)))

    def begin_member(self, key: str, label: str, plain: bool) -> None:
        """Write the `label` before a value, from its comma on. A `plain` value needs no mending."""
        self.doubtful |= key in self._keys
        self._keys.add(key)
        self.parameter = key
        if not self._has_members and self.tool.is_foreign(key):
            self.withhold_all()
        if not self._has_members and label.startswith(","):
            label = label[1:].lstrip()
        if not plain and not self._whole:
            self._withheld, self._key = len(self.pieces), key
        self.write(label)
        self._has_members |= self._key is None
        if self._key is not None:
            self._withheld_span = None  # only the value can have slipped

    def end_member(self) -> None:
        self.parameter = ""
        if self._key is not None and self._withheld is not None:
            label, *value = self.pieces[self._withheld :]
            meant = mended_value(self.tool, self._key, "".join(value), self._report)
            self._has_members |= meant is not None
            self._release("" if meant is None else label + meant)

    def withhold_all(self) -> None:
        """Keep the arguments back to their end. No more than their first brace may have gone."""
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
        """End a call whose markup is whole. It is sound if it has a name and sound arguments."""
        if self.name and not self.pieces and not self.tool.required:
            self.state.repair("missing_arguments", self.lexer.offset - 1, meant="{}", written="")
            self.write("{}")
        if self.name and self._whole:
            sent = len("".join(self.pieces[: self._withheld]))
            meant = mended_object(self.tool, self.name, "".join(self.pieces), self._report)
            self._release(meant[sent:])
        found = keys("".join(self.pieces))
        sound = self.name and found is not None and self._are_sound(found) and not self.doubtful
        self.end(None if sound else "malformed")

    def finish_unclosed(self, closer: str) -> None:
        """End a call that lacks its closer."""
        self.state.repair("missing_closer", self.lexer.offset, meant=closer)
        self.miss(closer)
        self.finish()

    def miss(self, closer: str) -> None:
        """A closer is missing. That is doubt if it may have strayed into the last string."""
        self.doubtful |= "".join(self.pieces).rstrip('"]} \n').endswith(spell(closer))

    def doubt(self, reason: str, at: int | None = None) -> None:
        """Something has no reading, or two. It is the character `at`, or the latest one read."""
        if self._fault is None:
            self._fault = reason, self.lexer.last_span() if at is None else self.lexer.span_at(at)

    def abandon(self, rest: Mode = ANYTHING, reason: str = _BREAKS_OFF) -> Step[str | None]:
        """End a call whose markup is broken, at the marker returned, keeping its raw text."""
        if self.state.held is not None:
            raise NoCall
        is_over = self.lexer.ended and not self.lexer.unread
        self.doubt(_UNFINISHED if is_over and reason == _BREAKS_OFF else reason, self.lexer.offset)
        marker = yield from self.relay(rest)
        self.end("malformed")
        return marker

    def abandon_until(self, opener: str) -> Step[None]:
        """`abandon`, and leave the next call's opener unread."""
        if (yield from self.abandon(up_to(opener))):
            self.lexer.rewind(self.lexer.edge)

    def end(self, problem: Problem | None) -> None:
        if self.name is None:
            self.identify("", self.lexer.offset)
        if self._withheld is not None:
            self._release("".join(self.pieces[self._withheld :]))
        reason, fault = (
            (self._fault or ("it is in doubt", None)) if problem == "malformed" else ("", None)
        )
        span = self.lexer.last_span()
        self.state.emit(CallEnd(self.index, problem, *span, reason=reason, fault=fault))
        self.state.call = None

    def _are_sound(self, found: Iterable[str]) -> bool:
        return not any(
            (not key and key not in self.tool.properties)
            or (self.tool.is_foreign(key) and _MARKUP_IN_KEY.search(key))
            for key in found
        )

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

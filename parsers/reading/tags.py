"""The tags of a call whose arguments are tagged, and the gaps between its values.

Only a tag that bears a name carries anything of the call. So between two values, closers
can come in any number, and the call still has one reading.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from parsers.markers import spell
from parsers.reading.json_arguments import object_mode
from parsers.reading.lexer import SPACE, Lexer, Mode, Step
from parsers.reading.state import ReadState
from parsers.schemas.tool import ToolSchema

_WIDEST_GAP = 16  # tags, so that looking across one has a bounded cost


class Kind(Enum):
    CALL = auto()
    PARAMETER = auto()
    SECTION = auto()  # the element around calls
    PARAMETER_END = auto()
    CALL_END = auto()
    SECTION_END = auto()
    OTHER_END = auto()  # it closes an element that the format does not have
    NAMESAKE = auto()  # an element of some document, which a parameter's closer would close
    STOP = auto()  # the end of the turn
    TEXT = auto()  # no tag at all


_IN_GAP = (Kind.PARAMETER_END, Kind.CALL_END, Kind.OTHER_END)


@dataclass(slots=True)
class Tag:
    kind: Kind
    name: str = ""
    string: bool | None = None  # whether a parameter says that its value is a string
    empty: bool = False  # it closes itself
    token: bool = False  # it holds a marker's own token
    slip: str = ""  # the repair that it takes, if the format would not spell it so
    meant: str = ""  # how the format would, if it has slipped
    apart: bool = False  # within a value, it stands as only the format's own tags do
    start: int = 0
    end: int = 0


class Markup:
    """How one family spells its tags.

    `read_tag` may leave the cursor anywhere in a line if it finds only text. `tag_starts` begin
    the tags that can end a value. If `padded`, tags are plain text and stand on lines of their own.
    `has_remains` says whether a string holds what is left of two broken tags, where it should have
    ended and the next begun. `token` is the text of the one token that is in every tag, if any is.
    """

    def __init__(
        self,
        read_tag: Callable[[Lexer], Step[Tag]],
        tag_starts: tuple[str, ...],
        padded: bool,
        has_remains: Callable[[str, ToolSchema], bool],
        token: str = "",
    ) -> None:
        self._read_tag = read_tag
        self.closers = tuple(start for start in tag_starts if spell(start).startswith("</"))
        self.padded, self.has_remains, self.token = padded, has_remains, token
        self.value = Mode((*(f"\n{start}" for start in tag_starts), *tag_starts), render=escape)
        self.object = object_mode(*tag_starts)

    def read_tag(self, lexer: Lexer) -> Step[Tag]:
        start = lexer.offset
        more = yield from lexer.next_character()
        tag = (yield from self._read_tag(lexer)) if more else Tag(Kind.STOP)
        tag.start, tag.end = start, lexer.offset
        return tag


def escape(text: str) -> str:
    return json.dumps(spell(text), ensure_ascii=False)[1:-1]


@dataclass(slots=True)
class Gap:
    """Closers, and what comes after them."""

    next: Tag  # it is unread
    tags: list[Tag] = field(default_factory=list)

    def count(self, *kinds: Kind) -> int:
        return sum(tag.kind in kinds for tag in self.tags)

    @property
    def ends_twice(self) -> bool:
        """Whether a call ends here a second time, so that the first may have been in a value."""
        order = [tag.kind for tag in self.tags]
        while order[:1] == [Kind.PARAMETER_END]:
            del order[0]
        if Kind.PARAMETER_END not in order:
            return False
        return Kind.CALL_END in order[order.index(Kind.PARAMETER_END) :]

    def account(self, state: ReadState, due: Kind | None = None) -> None:
        """Report the repairs, where one tag of the kind `due` belongs."""
        for tag in self.tags:
            if tag.kind is not due:
                state.repair("spare_markup", tag.start, tag.end)
                continue
            due = None
            if tag.slip:
                state.repair(tag.slip, tag.start, tag.end, tag.meant)


def read_gap(lexer: Lexer, markup: Markup, *also: Kind) -> Step[Gap]:
    """Read closers and tags of the kinds `also`, but no whitespace after the last."""
    tags: list[Tag] = []
    start = lexer.offset
    while True:
        yield from lexer.take(SPACE)
        tag = yield from markup.read_tag(lexer)
        if tag.kind not in (*_IN_GAP, *also):
            break
        if len(tags) == _WIDEST_GAP:
            tag.kind = Kind.TEXT
            break
        tags.append(tag)
        if tag.kind is Kind.CALL_END and tag.token and not also:
            return Gap(Tag(Kind.TEXT), tags)  # nothing can undo it, so there is no need to wait
    lexer.rewind(tags[-1].end if tags else start)
    return Gap(tag, tags)


def read_next(lexer: Lexer, gap: Gap) -> None:
    lexer.advance(gap.next.end - lexer.offset)

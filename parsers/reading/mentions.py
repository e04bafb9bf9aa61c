"""Tells a marker that an answer talks about from one that is syntax.

A marker is syntax unless it stands in code that the answer closes again, or within a sentence.
Both show in what follows it, so the marker is held until they do. The look ahead ends with the
line, or with the code. A fence that is never closed costs one more reading of what follows.
"""

import re
from collections.abc import Callable

from parsers.reading.lexer import SPACE, Lexer, Mode, Step
from parsers.reading.prose import TICKS, closes_fence
from parsers.reading.state import ReadState

_LINE, _SPAN, _LONG_SPAN = Mode(("\n",)), Mode(("`", "\n")), Mode(("`", "\n\n"))
_QUOTE = re.compile(r'(?<!\\)(?:\\\\)*"')
_MARKERS_THEN_TEXT = re.compile(r"[\ud800-\udfff].*[\ud800-\udfff][^\ud800-\udfff]++")
_WORD = re.compile(r"[\w.-]*")
_REST_OF_LINE = re.compile(r"[^\n]*")
_LONGEST_WORD, _LONGEST_SENTENCE, _MOST_MARKERS = 256, 512, 2

# What comes before a marker: a word of the same sentence, or anything that leaves room for one.
_MID_SENTENCE = re.compile(r"(?:[^\W\d_]|,) \Z")
_ROOM = re.compile(r"""(?:\A|[\s(\[*|]|(?<![^\s(\[])["']|[^\x00-\x7f\u3002])\Z""")
# What comes after it, if the sentence goes on.
_PUNCTUATION = ".,;:!?)]*|\"'"
_SENTENCE_END = re.compile(r"(?:[.,;:)]| [a-z])[^\ud800-\udfff]*(?<=[\w.!?:)])\s*\Z")
# A name, and then arguments in which the line ends. Their commas and words are no sentence's.
_IN_ARGUMENTS = re.compile(
    r"[\w.:-]++(?=[\ud800-\udfff{])(?:\{[^}]*|.*[\ud800-\udfff](?![\s.,;:)}])[^\ud800-\udfff]*)"
)
_LOST_CALL = re.compile(r", \s*|..\n\s*")


def read_mention(
    state: ReadState, read_markup: Callable[[Lexer], Step[bool]], is_call: bool
) -> Step[bool]:
    """Read the marker at the cursor, and any code after it, if it is text. Otherwise read nothing.

    `read_markup` reads one marker or tag. The state's prose has to reach up to the cursor.
    `is_call` says that the marker would begin a call.
    """
    lexer, prose = state.lexer, state.prose
    start = lexer.offset
    if prose.fence and closes_fence(prose.line, prose.fence):
        prose.fence = prose.ticks = ""
    if prose.fence or prose.ticks:
        if (yield from _read_fenced(state) if prose.fence else _read_span(state)):
            return True
        prose.fence = prose.ticks = ""
        lexer.rewind(start)

    before, markers = prose.line, 0
    mid_sentence = prose.explains or bool(_MID_SENTENCE.search(before))
    # If the token limit falls here, it cuts a call short, unless a sentence has led up to it.
    was_in_calls = state.in_calls
    state.in_calls |= is_call and not mid_sentence
    while markers < _MOST_MARKERS and (yield from read_markup(lexer)):
        markers += 1
    end = lexer.offset
    is_text = (mid_sentence or bool(_ROOM.search(before))) and (yield from _goes_on(state, before))
    if mid_sentence and not is_text:
        lexer.rewind(end)
        is_text = yield from _ends_as_prose(state, alone=markers == 1)
        if is_call and not (prose.explains or lexer.unread):
            # The turn stops here. After a comma, or on the call's next line, that call is lost.
            is_text &= not _LOST_CALL.fullmatch(before[-2:] + lexer.text(end))
    state.in_calls = was_in_calls and not is_text
    prose.explains = is_text and bool(before.strip())
    lexer.rewind(end if is_text else start)
    return is_text


def _read_fenced(state: ReadState) -> Step[bool]:
    """Read to the end of a block of code. False if the turn stops inside it."""
    lexer = state.lexer
    more = not lexer.ended and (yield from lexer.scan(_LINE))
    while more:
        start = lexer.offset
        more = yield from lexer.scan(_LINE)
        if closes_fence(lexer.text(start, lexer.edge), state.prose.fence):
            lexer.rewind(lexer.edge)
            return True
    return False


def _read_span(state: ReadState) -> Step[bool]:
    """Read to the end of a span of code. Only one that the marker begins may leave its line."""
    lexer, prose = state.lexer, state.prose
    start, begins_span = lexer.offset, prose.line.endswith("`")
    mode = _LONG_SPAN if begins_span and prose.ticks == "`" else _SPAN
    while (yield from lexer.scan(mode)) == "`":
        lexer.rewind(lexer.edge)
        if (yield from lexer.take(TICKS)) == prose.ticks:
            # The ticks may stand in a call's string, or in a value that has markers for quotes.
            code = lexer.text(start).rstrip("`")
            in_value = not begins_span and _MARKERS_THEN_TEXT.fullmatch(code)
            return len(_QUOTE.findall(code)) % 2 == 0 and not in_value
    return False


def _goes_on(state: ReadState, before: str) -> Step[bool]:
    """Whether a word or a punctuation mark follows, and not what a call would begin with."""
    lexer = state.lexer
    first = yield from lexer.next_character()
    if not first or "\ud800" <= first <= "\udfff":
        return False
    if not first.isascii():
        return bool(before.strip()) and not first.isspace()
    lexer.advance(1)
    if first in _PUNCTUATION:
        return bool(before.strip()) and not (yield from lexer.next_character()).isalnum()
    word = (yield from lexer.take(_WORD, _LONGEST_WORD)) if first == " " else ""
    if first == " " and word in ("", "-") and before.strip():  # a table's cell, or a definition
        return bool((yield from lexer.peek(" " if word else "|")))
    if not word[:1].isalpha() or word[0].isupper() or state.tool_meant(word):
        return False
    return (yield from lexer.next_character()) in ("", " ", "\n", *",;:!?'")


def _ends_as_prose(state: ReadState, alone: bool) -> Step[bool]:
    """Whether a sentence that has led to a marker ends with it, or picks up later in the line."""
    lexer = state.lexer
    start = lexer.offset
    yield from lexer.take(SPACE)
    word = yield from lexer.take(_WORD, _LONGEST_WORD)
    if state.tool_meant(word) if word else (yield from lexer.peek("[{")):
        return False  # a call in some other syntax
    lexer.rewind(start)
    rest = yield from lexer.take(_REST_OF_LINE, _LONGEST_SENTENCE)
    if rest.strip():
        whole = len(rest) < _LONGEST_SENTENCE and rest.count('"') % 2 == 0
        return whole and bool(_SENTENCE_END.search(rest)) and not _IN_ARGUMENTS.fullmatch(rest)
    yield from lexer.take(SPACE)
    after = yield from lexer.next_character()
    return alone and after not in ('"', "{", "<", "`") and not "\ud800" <= after <= "\udfff"

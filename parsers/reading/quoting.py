"""The one rule for quoting, in reasoning, answers and values: a quoted marker is text.

A marker is quoted if it has the same quotation mark directly on both sides, or if it stands in code
that is closed again: a span between backticks, or a fenced block.

`Prose` knows which code is open before a marker, and the functions look ahead for what closes it.
Outgoing text is only stored. It is scanned once, when a marker turns up, so cost is linear.
"""

import re
from collections.abc import Collection, Iterable, Iterator

from parsers.reading.lexer import Lexer, Mode, Spelling, Step, up_to

_MARKS = {mark: mark for mark in "\"'`"} | dict(zip("“‘«「", "”’»」", strict=True))  # noqa: RUF001
_TICKS = re.compile("`+")
_FENCE = re.compile(r"[\s>]*(?:[-*] +|\d+\. +)?(`{3,}|~{3,})([^`]*)")
_LINE, _SPAN, _LONG_SPAN = Mode(("\n",)), Mode(("`", "\n")), Mode(("`", "\n\n"))
_PLAIN_TEXT = Spelling(())
_OPENING_TICKS = re.compile(r"""(?:\A|[\s(\[{"'*>]|[^\x00-\x7f]|\\n)``?\Z""")
_BEFORE_WORD = re.compile(r"(?:\A|[\s(\[*|]|[^\x00-\x7f\u3002\uff1a])\Z")
_WORD, _CALL_GOES_ON = re.compile(r"[\w.-]*"), re.compile("[{(<>=\ud800-\udfff]")
_PUNCTUATION = ".,;:!?)]*|\u3001\u3002\uff0c"
_OPEN_LITERAL = re.compile(r"""(?:[^"']|"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')*+(?P<mark>["']).*""")
_INDENTED = re.compile(r"(?: {4}| {0,3}\t)(?!\s*(?:[-*]|\d+\.) )")  # but not an item of a list
_INDENTED_ITEM = re.compile(r"(?: {4}|\t)\s*(?:[-*]|\d+\.) +\Z")  # which may be code all the same
_BLOCK_QUOTATION = re.compile(r"\s*(?:(?:[-*]|\d+\.) +)?>")
_OPENING_MARK = re.compile(r"""(?:\A|[\s(])["'“]\Z""")
_OPEN_QUOTATION = re.compile(
    r"""(?:(?<![^\s(])"(?!\s)[^"]*|[“„«「][^“”»」]*|\u2018[^\u2019]*|[^\s>] `{3}\w*"""
    r"""|(?<![^\s(])'\w(?:[^']|\b'\b)*+|[=(] ?["']{3})\Z"""
)
_HTML_TAG = re.compile(r"<(?<!`<)/?(?:code|pre|blockquote)(?: [^<>]*)?>|<(?<!`<)!--|-->")
_ENDS_IN_HTML = re.compile(r"</(?:code|pre|blockquote)>\s*\Z")
_LINE_OR_MARKER = re.compile("[\n\ud800-\udfff]")
_LEAVES_SPAN = re.compile(r"(?:\A|\s)`[^`\n]*\Z")
_ENDS_SPAN = re.compile(r"[^`\n]*[^`\s]`(?!\w)|`(?![^\s.,;:)])")
_REACH_IN_REASONING = 400  # characters
_LINE_ENDS = 200  # characters that are kept from each end of a line


class Prose:
    """The reasoning or the answer so far."""

    def __init__(self) -> None:
        self.needs_break = False  # a newline has to part the next text from that before a call
        self.unclosed: set[str] = set()  # fences that the rest of the turn does not close
        self._parts: list[list[str]] = []
        self._previewed = 0  # how many characters of held whitespace have been scanned
        self._begin_part()

    def _begin_part(self) -> None:
        self.line = ""  # the line being written, without its middle if it is long
        self.last_line = ""  # the latest line that is not blank
        self.fences: list[str] = []  # the fences of the code blocks that are open
        self.ticks = ""  # the backticks of the code span that is open on this line
        self.elements = 0  # how many of HTML's code elements, quotations and comments are open
        self.in_example = False  # this paragraph has shown a marker in a quotation or indented
        self.in_quotation = False  # an earlier line of this paragraph was a block quotation
        self._parts.append([])
        self._scanned = 0  # how many pieces of this part the fields account for

    def add(self, text: str) -> None:
        self._parts[-1].append(text)

    def text(self) -> str:
        return "".join(self.parts())

    def parts(self) -> list[str]:
        """The text before, between and after the interruptions."""
        return [*map("".join, self._parts)]

    def interrupt(self) -> None:
        """Note a break in the text, such as a call. Any open code ends there."""
        if text := "".join(self._parts[-1]):
            self.needs_break = not text[-1].isspace()
        self._previewed = 0
        self._begin_part()

    def catch_up(self, held: str = "") -> None:
        """Scan the new text, to update the fields. `held` is the whitespace before a marker."""
        pieces = self._parts[-1]
        text = ("".join(pieces[self._scanned :]) + held)[self._previewed :]
        self._scanned, self._previewed = len(pieces), len(held)
        for tag in _HTML_TAG.findall(text) if self.elements or "<" in text else ():
            self.elements = max(self.elements + (-1 if tag.startswith(("</", "-")) else 1), 0)
        *lines, rest = (self.line + text).split("\n")
        for line in lines:
            if "```" in line or "~~~" in line:
                self._note_fence(line)
            elif not line.strip():
                self.in_example = self.in_quotation = False
            elif ">" in line and not self.fences and _BLOCK_QUOTATION.match(line):
                self.in_quotation = True
        self.line = _shortened(rest)
        self.last_line = _shortened(next(filter(str.strip, [rest, *lines[::-1]]), self.last_line))
        self.ticks = "" if lines else self.ticks
        for ticks in _TICKS.findall(rest if lines else text):
            self.ticks = "" if ticks == self.ticks else self.ticks or ticks

    def _note_fence(self, line: str) -> None:
        if self.fences and _closes(line, self.fences[-1]):
            self.fences.pop()
        elif (found := _FENCE.fullmatch(line)) and self.fences[-1:] in ([], [found[1]]):
            self.fences.append(found[1])  # models nest blocks, and do not lengthen the outer fence


def _shortened(line: str) -> str:
    return line if len(line) <= 2 * _LINE_ENDS else line[:_LINE_ENDS] + line[-_LINE_ENDS:]


def is_between_marks(prose: Prose, lexer: Lexer) -> Step[bool]:
    """Whether the marker that was just read has the same quotation mark on both sides."""
    mark = _MARKS.get(prose.line[-1:])
    if mark == "`" and not prose.ticks and prose.line.lstrip().startswith("```"):
        return False  # those backticks are a fence
    return mark is not None and (yield from lexer.next_character()) == mark


def read_code(prose: Prose, lexer: Lexer, reach: int | None = None) -> Step[bool]:
    """Read to the end of the code that the cursor is in. False, and nothing read, if it is in none.

    A fence has to close within `reach` characters.
    """
    start = lexer.offset
    if prose.fences and _closes(prose.line, prose.fences[-1]):
        prose.fences.pop()  # the marker has come straight after the closing fence
        prose.line = prose.ticks = ""
    if prose.ticks and (yield from _read_span(prose, lexer)):
        return True
    lexer.rewind(start)
    if prose.fences and (yield from _read_block(prose, lexer, reach)):
        return True
    lexer.rewind(start)
    prose.fences, prose.ticks = [], ""  # code that is left open is no code
    return False


def read_quotation(prose: Prose, lexer: Lexer) -> Step[bool]:
    """Whether the marker that was just read is quoted. The rest of any code around it is read."""
    return (yield from is_between_marks(prose, lexer)) or (yield from read_code(prose, lexer))


def quotes_closer(prose: Prose, lexer: Lexer, closer: str) -> Step[bool]:
    """`read_quotation`, for a marker that would end the reasoning.

    The reasoning often leaves code open, as when a budget cuts it short, and the answer's own code
    may seem to close that. So code that goes on past this line or past another marker has to close
    soon, and another closer has to follow it.
    """
    start = lexer.offset
    if (yield from is_between_marks(prose, lexer)):
        return True
    if not (yield from read_code(prose, lexer, _REACH_IN_REASONING)):
        return False
    end = lexer.offset
    is_short = not _LINE_OR_MARKER.search(lexer.text(start))
    is_quoted = is_short or bool((yield from lexer.scan(up_to(closer))))
    lexer.rewind(end if is_quoted else start)
    return is_quoted


def stands_as_word(prose: Prose, lexer: Lexer, names: Collection[str]) -> Step[bool]:
    """Whether the marker that was just read stands as a word in a sentence. Nothing is read.

    A marker that is followed by one of the tools' `names` begins a call instead.
    """
    if not _BEFORE_WORD.search(prose.line):
        return False
    start, first = lexer.offset, (yield from lexer.next_character())
    is_word = False
    if first and first in _PUNCTUATION:
        lexer.advance(1)
        is_word = bool(prose.line.strip()) and not (yield from lexer.next_character()).isalnum()
    elif (yield from lexer.accept(" |", " - ")):  # a table's cell, or a definition
        is_word = True
    elif (yield from lexer.accept(" ")) or not (first.isascii() or prose.line[-1:].isascii()):
        written = yield from lexer.take(_WORD, _LINE_ENDS)
        word, after = written.rstrip("."), (yield from lexer.next_character())
        is_cut = any(name.startswith(word + after.strip("\ufffd")) for name in names)
        # In a script with no spaces, a name may run into what follows it.
        is_name = word in names or (not word.isascii() and word.startswith((*names,)))
        begins_sentence = word[:1].isupper() and not word[1:].isupper()  # unlike `XML`
        is_word = word[:1].isalpha() and not (begins_sentence or is_name or is_cut)
        is_word &= written.endswith(".") or not _CALL_GOES_ON.match(after)
    lexer.rewind(start)
    return is_word


def is_set_off(prose: Prose) -> bool:
    """Whether the next marker is in a block quotation, is indented, or follows an opening quote."""
    line = prose.line
    is_indented = _INDENTED.match(line) and line[-1].isspace()
    return bool(
        prose.in_example
        or is_indented
        or _BLOCK_QUOTATION.match(line)
        or _OPENING_MARK.search(line)
    )


def leaves_quotation_open(prose: Prose) -> bool:
    """Whether code is open, or a quotation that began on the last line."""
    in_code, line = prose.fences or prose.ticks or prose.elements, prose.last_line
    in_block = prose.in_quotation or _BLOCK_QUOTATION.match(prose.line)
    return bool(in_code or in_block or _OPEN_QUOTATION.search(line) or _INDENTED_ITEM.match(line))


def closes_element(prose: Prose, text: str) -> bool:
    """Whether text ends by closing an element such as `<code>` that the prose has left open."""
    return bool(prose.elements and _ENDS_IN_HTML.search(text))


def ends_in_opening_backtick(text: str) -> bool:
    prose = Prose()
    prose.add(text.rpartition("\n")[2])
    prose.catch_up()
    return bool(prose.ticks and _OPENING_TICKS.search(prose.line))


def with_code_closed(text: str) -> str:
    """Text that has been cut short, with the backticks that its open code still needs."""
    prose = Prose()
    prose.add(text)
    prose.catch_up()
    return text + prose.ticks + "".join(f"\n{fence}" for fence in reversed(prose.fences))


def unquoted(text: str, spans: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Of the markers at these places in a whole text, those that are not quoted."""
    prose, done, code_end = Prose(), 0, 0
    for start, end in spans:
        if start < code_end:
            continue
        prose.add(text[done:start])
        prose.catch_up()
        done = start
        # Run the stream's own look-ahead, and feed it a line at a time.
        lexer, at = Lexer(_PLAIN_TEXT), end
        looking = read_quotation(prose, lexer)
        try:
            while True:
                next(looking)
                line = text[at : text.find("\n", at, at + _LINE_ENDS) + 1 or at + _LINE_ENDS]
                lexer.push(line, (0, 0))
                lexer.ended, at = not line, at + len(line)
        except StopIteration as stop:
            code_end = end + lexer.offset
            if not stop.value:
                yield start, end


def has_unquoted(value: str, markers: Collection[str]) -> bool:
    """Whether one of these markers stands unquoted in an argument's value.

    Values are often source code, so here a string literal that holds the marker quotes it too.
    """
    spans = (found.span() for found in re.finditer("|".join(map(re.escape, markers)), value))
    return any(not _is_in_literal(value, *span) for span in unquoted(value, spans))


def is_one_span(first: str, second: str) -> bool:
    """Whether a code span opens in one value and closes in the next, and so quotes the markup."""
    return bool(_LEAVES_SPAN.search(first[-_LINE_ENDS:]) and _ENDS_SPAN.match(second[:_LINE_ENDS]))


def ends_in_quotation(value: str) -> bool:
    line = value[-2 * _LINE_ENDS :].rpartition("\n")[2]
    return any(line.count(mark) % 2 for mark in '"`')


def _is_in_literal(text: str, start: int, end: int) -> bool:
    before = text[max(start - 2 * _LINE_ENDS, 0) : start].rpartition("\n")[2]
    after = text[end : end + 2 * _LINE_ENDS].partition("\n")[0]
    opened = _OPEN_LITERAL.fullmatch(before)
    return opened is not None and opened["mark"] in after


def _closes(line: str, fence: str) -> bool:
    found = _FENCE.fullmatch(line.rstrip())
    return bool(found and found[1].startswith(fence) and not found[2])


def _read_block(prose: Prose, lexer: Lexer, reach: int | None) -> Step[bool]:
    first, fence = lexer.offset, prose.fences[-1]
    more = fence not in prose.unclosed and (yield from lexer.scan(_LINE))
    while more and (reach is None or lexer.offset - first < reach):
        start = lexer.offset
        more = yield from lexer.scan(_LINE)
        # A call may follow the closing fence on its line.
        line = re.split("[\ud800-\udfff]", lexer.text(start, lexer.text_end), maxsplit=1)[0]
        if _closes(line, fence):
            lexer.rewind(start + len(line))
            return True
    if not more:
        prose.unclosed.add(fence)
    return False


def _read_span(prose: Prose, lexer: Lexer) -> Step[bool]:
    """Read to the end of a code span. It may cross lines only if it begins with the marker."""
    mode = _LONG_SPAN if prose.ticks == "`" and prose.line.endswith("`") else _SPAN
    while (yield from lexer.scan(mode)) == "`":
        before = lexer.text(max(lexer.text_end - 1, 0), lexer.text_end)
        lexer.rewind(lexer.text_end)
        if (yield from lexer.take(_TICKS)) == prose.ticks:
            # A backtick between a space and a word opens a new span, so ours was never closed.
            after = yield from lexer.next_character()
            is_padded = before.isspace() and prose.ticks == "`"
            return not is_padded and not (after.isascii() and after.isalnum())
    return False

"""The content so far, as far as it shows whether a marker that comes next is being talked about.

Content is only put aside as it goes out. It is read when a marker turns up, and then once.
"""

import re
from collections.abc import Iterable

from parsers.events import Content

TICKS = re.compile("`+")
_FENCE = re.compile(r"[\s>]*(?:[-*] +|\d+\. +)?(`{3,}|~{3,})([^`]*)")
_CALLED = re.compile(r"(?<![\w.-])([\w.-]++)\s*+(?:[({]|\Z)")
_LONGEST_LINE = 200


def closes_fence(line: str, fence: str) -> bool:
    found = _FENCE.fullmatch(line.rstrip())
    return bool(found and found[1].startswith(fence) and not found[2])


class Prose:
    def __init__(self) -> None:
        self.line = ""  # the end of the line being written
        self.last_line = ""  # the same for the latest line that is not blank
        self.fence = ""  # what opened the block of code, if one is open
        self.ticks = ""  # what opened the span of code, if one is open on this line
        self.explains = False  # a sentence on this line has named a marker
        self._unread: list[str] = []
        self._read: list[str] = []  # since the latest break
        self._last = " "  # character
        self._needs_break = False

    def delta(self, text: str, start: int, end: int) -> Content:
        self._unread.append(text)
        return Content(text, start, end)

    def joined(self, text: str) -> str:
        """The text, with a newline before it if it would run into what came before a break."""
        needs_break, self._needs_break = self._needs_break, False
        return "\n" + text if needs_break and not text[0].isspace() else text

    def interrupt(self) -> None:
        """Something else than content has come, such as a call."""
        self.catch_up()
        self._needs_break = not self._last.isspace()
        self.end_line()
        self.last_line = self.fence = ""
        self._read.clear()

    def calls_any(self, names: Iterable[str]) -> bool:
        """Whether, since the latest break, one of these comes before a bracket or comes last.

        A name that has lost its marker may have run into the word before it.
        """
        words, endings = _CALLED.findall("".join(self._read + self._unread)), (*names,)
        return any(word.endswith(endings) for word in words)

    def catch_up(self) -> None:
        text = "".join(self._unread)
        self._unread.clear()
        self._read.append(text)
        self._last = text[-1:] or self._last
        *lines, rest = text.split("\n")
        for line in lines:
            self._lengthen(line)
            self.end_line()
        self._lengthen(rest)
        for ticks in TICKS.findall(rest):
            self.ticks = "" if ticks == self.ticks else self.ticks or ticks

    def end_line(self) -> None:
        if self.fence:
            self.fence = "" if closes_fence(self.line, self.fence) else self.fence
        elif found := _FENCE.fullmatch(self.line):
            self.fence = found[1]
        self.line, self.ticks, self.explains = "", "", False

    def _lengthen(self, text: str) -> None:
        self.line = (self.line + text)[-_LONGEST_LINE:]
        if text.strip():
            self.last_line = self.line

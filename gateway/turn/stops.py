"""Stop strings, matched across deltas.

Text is held only while it could still become a stop string, so the work per delta is bounded by
the strings' length. Of two matches the one that ends first wins, however the text was split.
"""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._held = ""
        self.matched: str | None = None

    def feed(self, text: str, may_end: bool = True) -> str:
        """The text that can go out now. After a match, `matched` is set and the rest is dropped."""
        text = self._held + text
        matches = [
            (at + len(string), at, string)
            for string in self._strings
            if (at := text.find(string)) >= 0
        ]
        if matches and may_end:
            _, at, self.matched = min(matches)
            self._held = ""
            return text[:at]
        at = min(_start_of_prefix(text, string) for string in self._strings)
        self._held = text[at:]
        return text[:at]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_prefix(text: str, string: str) -> int:
    """Where the longest end of `text` starts that `string` begins with."""
    at = text.find(string[0], max(0, len(text) - len(string) + 1))
    while at >= 0 and not string.startswith(text[at:]):
        at = text.find(string[0], at + 1)
    return len(text) if at < 0 else at

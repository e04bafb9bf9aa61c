"""The other ways in which real models spell the markup of calls.

Each row rewrites a part of a description into a further pattern, which is read like the format's
own. A row applies to every format that has the markup in question, built in or derived. Add one
only for a spelling that a model was seen to write, and that can mean nothing else.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from parsers.description import HOLE, Calls
from parsers.markers import as_text
from parsers.reading.lexer import SPACE, Lexer, Step
from parsers.reading.markup import MARKER, Found, read_pattern
from parsers.reading.state import ReadState

JSON_CALL = '{"name": "{name}", "arguments": {arguments}}'
_DSML_SECTION = r"(?<=｜DSML｜) ?\w*calls"

# The kind of repair, a regular expression for the format's own spelling, and what replaces that.
# Rows are tried in order, so a spelling comes before any that is only a start of it.
_MISSPELLINGS = (
    # Qwen
    ("name_attribute", r"<(function|parameter)=({name}|{key})>", r'<\1 name="\2">'),
    ("broken_tag", r"(?<==)({name}|{key})>(?=\n|\Z)", r"\1\n"),
    ("other_syntax", r"(?<=>\n)<function={name}>\s*{arguments}</function>", JSON_CALL),
    ("repeated_marker", r"\A<tool_call>\n?(?=.*{name})", r"\g<0>\g<0>"),
    ("missing_opener", r'\A<tool_call>\n?(?=<function=|\{")', ""),
    # DeepSeek. Its versions take each other's markup, and `<` may merge into the text before it.
    ("self_closed_call", r'(?<=")>\s*{arguments}</｜DSML｜ ?invoke>', "/>{arguments}"),
    ("broken_tag", _DSML_SECTION, "function_calls"),
    ("broken_tag", _DSML_SECTION, "tool_calls"),
    ("broken_tag", _DSML_SECTION, " calls"),
    ("broken_tag", r"\A<(?=｜DSML｜ ?\w*calls)", ""),
    ("broken_tag", r"\A<(?=｜DSML｜ ?\w*calls)", "</"),
    ("broken_tag", r"\A<｜DSML｜ ?(?=\w*calls|invoke)", "<"),
    ("broken_tag", ' string="{is_string}"', ""),
    # GLM
    ("repeated_marker", "<arg_key>", r"\g<0>\g<0>"),
    ("repeated_marker", "</arg_key>", r"\g<0>\g<0>"),
    ("repeated_marker", "<arg_key>{key}</arg_key>", r"\g<0>\g<0>"),
    ("broken_tag", "<arg_key>", "<tool_call>"),
    ("broken_tag", "<arg_key>", ""),
    ("missing_opener", r"\n?<arg_value>", ""),
    # Gemma
    ("missing_opener", r"\A<\|tool_call>", ""),
    # Kimi K2. An id that has lost its prefix or its punctuation may still name one tool.
    ("broken_tag", "tool_calls_section", "tool_call_section"),
    ("tool_name", r"functions\.{name}:{index}", "{name}"),
    # DeepSeek and Kimi K2 leave out what opens a section of calls.
    ("missing_opener", r"\A<[｜|][^>]*(?:DSML｜ ?\w*calls|(?:calls|section).begin.)>\n?\Z", ""),
    # Inkling names the tool twice, or only the second time.
    ("missing_opener", r"\A{name}(?=.*{name})", ""),
)


class Variant(NamedTuple):
    """One spelling of some markup. The format's own needs no repair."""

    pattern: str
    repair: str = ""
    meant: str = ""  # the markup that is missing, or else the format's own spelling
    other: str = ""  # what is written in place of some markup
    is_first: bool = True  # whether that markup begins the pattern


class Match(NamedTuple):
    """A variant that has been read, its offsets, and the word in each of its holes."""

    variant: Variant
    start: int
    end: int
    words: dict[str, Found]

    def report(self, state: ReadState) -> None:
        """Report the variant's repair, if it has one."""
        _, repair, meant, other, is_first = self.variant
        if repair:
            words = {hole: word.text for hole, word in self.words.items()}
            meant = HOLE.sub(lambda hole: words.get(hole[0], "…"), meant).strip()
            at = self.start if is_first else self.end  # of markup that is missing
            start, end = (self.start, self.end) if other else (at, at)
            state.repair(repair, start, end, meant)


def variants(pattern: str, calls: Calls) -> list[Variant]:
    """A pattern of some `marked` calls, and then its misspellings."""
    markers, own_text = MARKER.findall("".join(calls.literals())), as_text(pattern)
    known = {pattern: Variant(pattern)}
    for repair, own, replacement in _MISSPELLINGS:
        if found := re.search(own, own_text, re.DOTALL):
            other = found.expand(replacement)
            text = own_text[: found.start()] + other + own_text[found.end() :]
            for marker in markers:
                text = text.replace(as_text(marker), marker)
            meant = own_text.partition("{arguments}")[0] if other else found[0]
            known.setdefault(text, Variant(text, repair, meant, other, found.start() == 0))
    return [*known.values()]


def read_variant(lexer: Lexer, known: Iterable[Variant]) -> Step[Match | None]:
    """Read the first of these that comes after any whitespace. If none does, read nothing."""
    cursor = lexer.offset
    for variant in known:
        if variant.pattern:
            yield from lexer.take(SPACE)
        start, words = lexer.offset, dict[str, Found]()
        is_read = yield from read_pattern(lexer, variant.pattern, words)
        # With a tag's last bracket lost, only the end of the line shows where its word ends.
        if is_read and (not variant.other.endswith("}\n") or (yield from lexer.peek("\n"))):
            return Match(variant, start, lexer.offset, words)
        lexer.rewind(cursor)
    return None

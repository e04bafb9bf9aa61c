"""Answers that are really a call, in a syntax that the model's format does not have."""

import re
from collections.abc import Collection

from parsers.reading.call import refuse
from parsers.reading.quoting import unquoted
from parsers.reading.state import ReadState

_FENCED = re.compile(r"(`{3,}|~{3,})[\w-]*\n(.*)\n\1", re.DOTALL)
# A tag that opens calls in some format, however it is spelled.
_OPENER = re.compile(
    r"[<\[][^<>\[\n]{0,12}(?:tool.?(?:call|use)|function|invoke|channel|python_tag)", re.IGNORECASE
)
_TAG = re.compile(r"<[^<>]*>")
_WORD = re.compile(r"[^\W_]+")
_SYNTAX_WORDS = frozenset(
    "tool tools call calls function functions invoke name type id json to commentary dsml".split()  # noqa: SIM905
)
_ARGUMENTS = re.compile(r"""["'](?:arg\w*|param\w*|input)["']\s*:""")
_LONGEST_HEADER = 200


def refuse_foreign_call(state: ReadState) -> None:
    """At the end of a turn, refuse an answer that is such a call."""
    if state.reads_bare_calls and _is_foreign_call(state.prose.text(), state.tools):
        refuse(state, "it is not written in the model's format")


def _is_foreign_call(answer: str, names: Collection[str]) -> bool:
    """Whether an answer is nothing but a call to one of these tools, or ends in one with tags."""
    text = answer.strip()
    if fenced := _FENCED.fullmatch(text):
        text = fenced[2].strip()
    if not text.endswith(("}", "]", ")", ">", "```")):
        return False
    if text.startswith(("{", "[")) and (after := _after_name(text, 0, names)) is not None:
        is_definition = '"description"' in text and '"properties"' in text
        if text.startswith("(", after) or (_ARGUMENTS.search(text) and not is_definition):
            return True
    if not fenced and text.partition("(")[0] in names and text.endswith(")") and "\n" not in text:
        return True
    openers = unquoted(text, (found.span() for found in _OPENER.finditer(text)))
    return any(_after_name(text, start, names) is not None for start, _ in openers)


def _after_name(text: str, start: int, names: Collection[str]) -> int | None:
    """Where a tool's name ends, if nothing but syntax leads up to it from `start`."""
    header = text[start : start + _LONGEST_HEADER]
    for name in names:
        found = re.search(rf"(?<![A-Za-z0-9_]){re.escape(name)}(?![A-Za-z0-9_])", header)
        if found and _SYNTAX_WORDS.issuperset(
            _WORD.findall(_TAG.sub(" ", header[: found.start()]).lower())
        ):
            return start + found.end()
    return None

"""Clients' regular expressions: how Rust spells them, and which are too dear to run."""

import re
from dataclasses import dataclass

# What JavaScript or Python reads in one way, and Rust refuses or reads in another.
_LAX_SPELLING = re.compile(
    r"\\[dDwWsS]-(?=[^]])|-(?=\\[dDwWsS])|\\[pPux]\{\w[^}]*\}|\\.|\{(?!\d+(?:,\d*)?\}|,\d)|\{,"
    r"|\[\^\](?![^[\]]*\])"
)
_RESPELLED = {
    **{r"\Z": "$", r"\A": "^", r"\<": "<", r"\>": ">"},
    **{"{": r"\{", "{,": "{0,", "-": r"\-", "[^]": r"[\s\S]"},
}
_TERM = re.compile(
    r"(\((?:\?:)?|\[(?:\\.|[^\]\\])*\]|\\[pPux]\{[^}]*\}|\\.|.)"
    r"([*+?]|\{(?:\d*,)?(\d{0,9})\})?\??",
    re.DOTALL,
)
_MOST_PLACES = 2500


def respelled(pattern: str) -> str:
    return _LAX_SPELLING.sub(_respelled, pattern)


def _respelled(match: re.Match[str]) -> str:
    text = match[0]
    if len(text) == 3 and text[2] == "-":
        return text[:2] + r"\-"
    return text[1] if len(text) == 2 and not text.isascii() else _RESPELLED.get(text, text)


@dataclass(slots=True)
class _Group:
    places: int = 1  # at which a match may stand within it, at once
    delimited: bool = False  # something in it is there exactly once, and tells its copies apart


def repeats_too_much(pattern: str) -> bool:
    """Whether counted repeats nest with nothing between their copies.

    A match of `(a{1,100} ?){1,100}` may stand at any of 10,000 places, and every character is
    tried at each. That takes seconds, and a running match cannot be interrupted.
    """
    groups = [_Group()]
    for atom, repeat, most in _TERM.findall(pattern):
        if atom.startswith("("):
            groups.append(_Group())
            continue
        is_group = atom == ")" and len(groups) > 1
        inner = groups.pop() if is_group else _Group()
        places = (1 if inner.delimited else inner.places) * int(most or 1)
        if inner.places > 1 and not inner.delimited and most and places > _MOST_PLACES:
            return True
        groups[-1].places = max(groups[-1].places, places)
        groups[-1].delimited |= not repeat and (inner.delimited if is_group else atom != "|")
    return False

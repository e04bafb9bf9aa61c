"""A client's regular expression, as tokens and as a tree.

Clients write JavaScript's syntax or Python's. The tokens are in the syntax of Rust's engine, which
runs the pattern. Any text is read without raising: whether it is valid is for that engine to say.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

_REPEAT = re.compile(r"(?:([*+?])|\{(?=,?\d)(\d*)(,?)(\d*)\})[?+]?")
_TOKEN = re.compile(
    "|".join(
        [
            r"\[\^\](?![^[\]]*\])",  # JavaScript's class of every character
            r"\[\^?\]?(?:\\.|[^]\\])*+\]?",
            r"\\[pPuxk][{<][^}>]{0,64}[}>]|\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\.",
            r"\((?:\?(?::|P?<\w+>)?)?",
            r"(?:[*+?]|\{\d++(?:,\d*+)?\}|\{,\d++\})[?+]?",
            ".",
        ]
    ),
    re.DOTALL,
)
_IN_RUST = {r"\Z": "$", r"\A": "^", "{": r"\{", "[^]": r"[\s\S]"}
# In a class: a hyphen beside a class such as `\w`, which Rust takes for a range, or any escape.
_IN_CLASS = re.compile(r"(\\[dDwWsS])-(?=[^]])|-(?=\\[dDwWsS])|(\\.)", re.DOTALL)
_MOST_STATES = 2500

Branches: TypeAlias = list[list["Term"]]


@dataclass(slots=True)
class Term:
    atom: str | Branches  # a token, or a group
    least: int = 1
    most: int | None = 1
    is_plain: bool = True  # false for a lookaround, a group with flags, and a repeat of a repeat


def tokens(pattern: str) -> list[str]:
    return [*map(_in_rust, _TOKEN.findall(pattern))]


def parse(pattern: str) -> Branches:
    return tree(iter(tokens(pattern)))


def repeats_too_much(pattern: str) -> bool:
    """Whether counted repeats nest with nothing between their copies.

    A match of `(a{1,100} ?){1,100}` may be in any of 10,000 states, and every character is tried
    in each. Even a linear-time engine then takes seconds, and a match cannot be interrupted.
    """
    return _states(parse(pattern)) is None


def _states(branches: Branches) -> tuple[int, bool] | None:
    """How many states a match can be in at once, and whether a term that occurs exactly once keeps
    the copies of these branches apart. None if there are too many states."""
    widest, is_delimited = 1, False
    for term in (term for terms in branches for term in terms):
        if (inner := _states(term.atom) if isinstance(term.atom, list) else (1, True)) is None:
            return None
        each, copies = 1 if inner[1] else inner[0], term.most or 1
        if each > 1 and copies > 1 and each * copies > _MOST_STATES:
            return None
        widest = max(widest, each * copies)
        is_delimited |= inner[1] and term.least == term.most == 1
    return widest, is_delimited


def without_empty(atom: str | Branches) -> str | Branches:
    """An atom that means the same under a star, and cannot be empty unless it always is.

    `(a* b?)*` becomes `(a|b)*`. llama.cpp cannot repeat something empty without limit.
    """
    return atom if isinstance(atom, str) else _nonempty_branches(atom) or atom


def _nonempty_branches(branches: Branches) -> Branches:
    kept = []
    for terms in branches:
        if not all(map(_can_be_empty, terms)):
            kept.append(terms)
            continue
        for atom in (term.atom for term in terms if term.most != 0):
            kept += [[Term(atom)]] if isinstance(atom, str) else _nonempty_branches(atom)
    return kept


def _can_be_empty(term: Term) -> bool:
    if not term.is_plain or (term.most is not None and term.most < term.least):
        return False  # the caller has to see such a term
    inner = term.atom if isinstance(term.atom, list) else []
    return term.least == 0 or any(all(map(_can_be_empty, terms)) for terms in inner)


def _in_rust(token: str) -> str:
    if token in _IN_RUST:
        return _IN_RUST[token]
    if token.startswith("["):
        return _IN_CLASS.sub(lambda at: _escape(at[2]) if at[2] else rf"{at[1] or ''}\-", token)
    return _escape(token) if token.startswith("\\") else token.replace("{,", "{0,")


def _escape(token: str) -> str:
    """Rust refuses a backslash before a character outside ASCII, and gives `\\<` a meaning."""
    is_needless = len(token) == 2 and (token[1] in "<>" or not token.isascii())
    return token[1] if is_needless else token


def tree(tokens: Iterator[str]) -> Branches:
    """Also serves EBNF, which has the same groups, alternatives and repeats."""
    branches: Branches = [[]]
    for token in tokens:
        terms = branches[-1]
        if token == ")":
            break
        if token == "|":
            branches.append([])
        elif token.startswith("("):
            terms.append(Term(tree(tokens), is_plain=token != "(?"))
        elif terms and (repeat := _REPEAT.fullmatch(token)):
            if (terms[-1].least, terms[-1].most) != (1, 1):
                terms[-1] = Term([[terms[-1]]], is_plain=False)
            terms[-1].least, terms[-1].most = _counts(*repeat.groups())
        else:
            terms.append(Term(token))
    return branches


def _counts(sign: str | None, least: str, comma: str, most: str) -> tuple[int, int | None]:
    if sign:
        return int(sign == "+"), 1 if sign == "?" else None
    return int(least), int(most) if most else None if comma else int(least)

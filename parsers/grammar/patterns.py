"""A string's `pattern`, as far as xgrammar can follow it faithfully and quickly.

That is a pattern with `^`, for as long as it asks for printable ASCII. From anything else on, such
as `.`, `\\s`, `\\p{L}` or a lookahead, the rest of the string is free and the verdict checks it.
"""

import re
import string
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from parsers.grammar.ebnf import Ebnf, one_of

_TOKEN = re.compile(
    r"\[\^?\]?(?:\\.|[^\]\\])*\]|\\[pPuxk][{<][^}>]*[}>]|\\.|\((?:\?(?::|P?<\w+>)?)?"
    r"|(?:[*+?]|\{\d{1,9}(?:,\d{0,9})?\})[?+]?|.",
    re.DOTALL,
)
_FLAGS = re.compile(r"\(\?(?!P)[a-zA-Z-]")
_REPEAT = re.compile(r"([*+?])[?+]?|\{(\d+)(,?)(\d*)\}[?+]?")
_ESCAPE = r"\\[dw!-/:-;=?@\[-`{-~]"
_NARROW = re.compile(rf"{_ESCAPE}|(?![.{{\[])[ -~]|\[(?!\^)(?:{_ESCAPE}|[ -Z^-~])+\]")
_SET_OPERATION = re.compile(r"&&|--|~~|\|\|")
_PRINTABLE = string.printable[:95]
_LONGEST_PATTERN, _MOST_GROUPS, _MOST_STEPS = 1000, 40, 2000
_MOST_COUNTED, _WIDEST_SPAN = 64, 8  # beyond these, a repeat has no upper bound

_Branches: TypeAlias = list[list["_Term"]]


@dataclass(slots=True)
class _Term:
    atom: str | _Branches
    least: int = 1
    most: int | None = 1


def following(ebnf: Ebnf, pattern: str, end: str, free: str) -> str:
    """The rest of a string. `end` ends it, and `free` is any text and then that end."""
    if len(pattern) > _LONGEST_PATTERN or pattern.count("(") > _MOST_GROUPS:
        return free
    branches = _branches(iter(_TOKEN.findall(pattern)))
    if _FLAGS.search(pattern) or not all(terms[:1] == [_Term("^")] for terms in branches):
        return free
    return _Automaton(ebnf, end, free).before([terms[1:] for terms in branches], free)


def _branches(tokens: Iterator[str]) -> _Branches:
    branches: _Branches = [[]]
    for token in tokens:
        terms = branches[-1]
        if token == ")":
            break
        if token == "|":
            branches.append([])
        elif token.startswith("("):
            inner = _branches(tokens)
            terms.append(_Term("." if token == "(?" else inner))  # a lookaround
        elif terms and (repeat := _REPEAT.fullmatch(token)):
            if (terms[-1].least, terms[-1].most) != (1, 1):
                terms[-1] = _Term(".")  # JavaScript has no repeat of a repeat
            else:
                terms[-1].least, terms[-1].most = _counts(*repeat.groups())
        else:
            if token == "{" and terms:  # a repeat that is not understood
                terms.pop()
            terms.append(_Term(token))
    return branches


def _counts(sign: str | None, least: str, comma: str, most: str) -> tuple[int, int | None]:
    if sign:
        return int(sign == "+"), 1 if sign == "?" else None
    low, high = int(least), int(most) if most else None if comma else int(least)
    if high is None or low > _MOST_COUNTED or high - low > _WIDEST_SPAN:
        return min(low, _MOST_COUNTED), None
    return low, high


class _Automaton:
    """Each state is a rule that ends in the next, which is the form that xgrammar runs fastest."""

    def __init__(self, ebnf: Ebnf, end: str, free: str) -> None:
        self._ebnf, self._end, self._free = ebnf, end, free
        self._steps = 0

    def before(self, atom: str | _Branches, rest: str) -> str:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            return self._free
        if isinstance(atom, list):
            return self._ebnf.rule(*(self._terms(terms, rest) for terms in atom))
        if atom == "$":
            return self._end
        characters = _characters(atom)
        step = f"{one_of(characters)} {rest}"
        if characters and self._ebnf.afford(0.3 * len(characters), step):
            return self._ebnf.rule(step)
        return self._free

    def _terms(self, terms: list[_Term], rest: str) -> str:
        for term in reversed(terms):
            rest = self._repeated(term, rest)
        return rest

    def _repeated(self, term: _Term, rest: str) -> str:
        ebnf, after = self._ebnf, rest
        if term.most is None:
            key = (repr(term.atom), after)
            rest = ebnf.recursive(key, lambda loop: [self.before(term.atom, loop), after])
        for _ in range((term.most or 0) - term.least):
            rest = ebnf.rule(self.before(term.atom, rest), after)
        for _ in range(term.least):
            rest = self.before(term.atom, rest)
        return rest


def _characters(atom: str) -> list[str]:
    """Those that an atom matches, if they are all printable ASCII that JSON does not escape."""
    if atom == "^" or not _NARROW.fullmatch(atom) or _SET_OPERATION.search(atom):
        return []
    try:
        characters = re.findall(atom, _PRINTABLE, re.ASCII)
    except re.error:
        return []
    return [] if {'"', "\\"} & {*characters} else characters

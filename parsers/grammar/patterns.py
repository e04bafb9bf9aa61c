"""A string's `pattern`, as far as xgrammar can follow it faithfully and quickly.

The grammar follows a pattern that begins with `^`, while it asks for printable ASCII. From anything
else on, such as `.`, `\\s`, `\\p{L}` or a lookahead, the rest of the string is free and the verdict
checks it.
"""

import re
import string

from parsers.grammar.ebnf import Ebnf, one_of
from parsers.schemas.regex import Branches, Term, parse, without_empty

_FLAGS = re.compile(r"\(\?(?!P)[a-zA-Z-]")
_ESCAPE = r"\\[dw!-/:-;=?@\[-`{-~]"
_NARROW = re.compile(rf"{_ESCAPE}|(?![.{{\[])[ -~]|\[(?!\^)(?:{_ESCAPE}|[ -Z^-~])+\]")
_SET_OPERATION = re.compile(r"&&|--|~~|\|\|")
_PRINTABLE = string.printable[:95]
_LONGEST_PATTERN, _MOST_GROUPS, _MOST_STEPS = 1000, 40, 2000
_MOST_COUNTED, _WIDEST_SPAN = 64, 8  # beyond these, a repeat has no upper bound


def following(ebnf: Ebnf, pattern: str, end: str, free: str) -> str:
    """A rule for a string's text. `end` is its closing quote, and `free` is any text and `end`."""
    if len(pattern) > _LONGEST_PATTERN or pattern.count("(") > _MOST_GROUPS:
        return free
    branches = parse(pattern)
    if _FLAGS.search(pattern) or not all(terms[:1] == [Term("^")] for terms in branches):
        return free
    return _Automaton(ebnf, end, free).before([terms[1:] for terms in branches], free)


def _counts(term: Term) -> tuple[int, int | None]:
    least, most = term.least, term.most
    if most is None or least > _MOST_COUNTED or most - least > _WIDEST_SPAN:
        return min(least, _MOST_COUNTED), None
    return least, most


class _Automaton:
    """Each state is a rule that ends in the next, which is the form that xgrammar runs fastest."""

    def __init__(self, ebnf: Ebnf, end: str, free: str) -> None:
        self._ebnf, self._end, self._free = ebnf, end, free
        self._steps = 0

    def before(self, atom: str | Branches, rest: str) -> str:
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

    def _terms(self, terms: list[Term], rest: str) -> str:
        for term in reversed(terms):
            rest = self._repeated(term, rest)
        return rest

    def _repeated(self, term: Term, rest: str) -> str:
        if not term.is_plain:
            return self._free
        ebnf, after, (least, most) = self._ebnf, rest, _counts(term)
        if most is None:
            atom = without_empty(term.atom)
            key = (repr(atom), after)
            rest = ebnf.recursive(key, lambda loop: [self.before(atom, loop), after])
        for _ in range((most or 0) - least):
            rest = ebnf.rule(self.before(term.atom, rest), after)
        for _ in range(least):
            rest = self.before(term.atom, rest)
        return rest


def _characters(atom: str) -> list[str]:
    """The characters that an atom matches, if all are printable ASCII that JSON does not escape."""
    if atom == "^" or not _NARROW.fullmatch(atom) or _SET_OPERATION.search(atom):
        return []
    try:
        characters = re.findall(atom, _PRINTABLE, re.ASCII)
    except re.error:
        return []
    return [] if {'"', "\\"} & {*characters} else characters

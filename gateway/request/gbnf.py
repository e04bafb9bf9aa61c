"""A client's GBNF grammar: whether it is sound, and whether a text is one of its sentences.

xgrammar would bring torch into the gateway, and llguidance a newer glibc. So the rules become a
graph, and all its paths are followed at once, as in Earley's algorithm. A rule that ends in another
only jumps to it, so the cost is linear in the text unless the grammar is ambiguous.
"""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from gateway import limits
from gateway.request.bounded_validator import Unchecked

_TOKEN = re.compile(
    r"""\s+ | \#[^\n]*
    | (?P<defined>[A-Za-z_][\w.-]*) \s* ::=
    | (?P<used>[A-Za-z_][\w.-]*)
    | " (?P<literal>(?:\\.|[^"\\\n])*+) "
    | \[ (?P<set>(?:\\.|[^]\\\n])*+) \]
    | (?P<repeat>[*+?] | \{ \s*\d{1,9}\s* (?:,\s*(?:\d{1,9}\s*)?)? \})
    | (?P<sign>[|()])""",
    re.VERBOSE | re.ASCII,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?."
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?")
_ESCAPED = dict(zip("abefnrtv0", b"\a\b\x1b\f\n\r\t\v\0", strict=True))
_SIGNS = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}
_MOST_NODES = 150_000

_Token: TypeAlias = tuple[str, str]  # its kind and its text
_Branches: TypeAlias = list[list["_Term"]]


@dataclass(frozen=True, slots=True)
class _Set:
    ranges: list[tuple[int, int]]
    negated: bool = False

    def __contains__(self, code: int) -> bool:
        return any(low <= code <= high for low, high in self.ranges) != self.negated


@dataclass(frozen=True, slots=True)
class _Term:
    atom: "_Set | str | _Branches"  # a `str` names a rule
    least: int = 1
    most: int | None = 1


@dataclass(eq=False, slots=True)
class _Node:
    """It takes a character, or calls a rule, or does neither. Then any of `then` follows."""

    then: list["_Node"]
    takes: _Set | None = None
    calls: "_Node | None" = None


@dataclass(eq=False, slots=True)
class _Frame:
    """All the calls of one rule at one place in the text."""

    returns: list[tuple[_Node, "_Frame"]] = field(default_factory=list)


_END = _Node([])


class Gbnf:
    def __init__(self, grammar: str) -> None:
        """Raises `Unchecked` if the grammar is invalid."""
        self._nodes = 0
        try:
            rules = _rules(grammar)
            self._starts = {name: _Node([]) for name in rules}
            for name, branches in rules.items():
                self._starts[name].then = [self._before(branches, _END)]
        except RecursionError:
            raise Unchecked("it is nested too deeply") from None
        self._root = self._before("root", _END)

    def accepts(self, text: str) -> bool:
        """Raises `Unchecked` if that takes too long."""
        deadline, top = time.thread_time() + limits.SCHEMA_CHECK_SECONDS, _Frame()
        states = {(self._root, top)}
        for code in map(ord, text):
            reached = _spread(states, deadline)
            states = {(at.then[0], frame) for at, frame in reached if at.takes and code in at.takes}
            if not states:
                return False
        return (_END, top) in _spread(states, deadline)

    def _before(self, atom: _Set | str | _Branches, rest: _Node) -> _Node:
        self._nodes += 1
        if self._nodes > _MOST_NODES:
            raise Unchecked("it is too large, or repeats too much")
        if isinstance(atom, _Set):
            return _Node([rest], takes=atom)
        if isinstance(atom, list):
            return _Node([self._sequence(terms, rest) for terms in atom])
        if atom not in self._starts:
            raise Unchecked(f"it has no rule named {atom[:80]!r}")
        return self._starts[atom] if rest is _END else _Node([rest], calls=self._starts[atom])

    def _sequence(self, terms: list[_Term], rest: _Node) -> _Node:
        for term in reversed(terms):
            after = rest
            if term.most is None:
                rest = _Node([after])
                rest.then.append(self._before(term.atom, rest))
            for _ in range((term.most or 0) - term.least):
                rest = _Node([self._before(term.atom, rest), after])
            for _ in range(term.least):
                rest = self._before(term.atom, rest)
        return rest


def _spread(states: set[tuple[_Node, _Frame]], deadline: float) -> set[tuple[_Node, _Frame]]:
    """Add every state that these lead to with no character taken."""
    unread, frames = [*states], dict[_Node, _Frame]()
    while unread:
        node, frame = unread.pop()
        if node.takes:
            continue
        if node is _END:
            if time.thread_time() > deadline:
                break
            following = frame.returns
        elif node.calls:
            called = frames.setdefault(node.calls, _Frame())
            called.returns.append(back := (node.then[0], frame))
            # It may have matched the empty text already, before this caller came.
            following = [(node.calls, called), *[back] * ((_END, called) in states)]
        else:
            following = [(each, frame) for each in node.then]
        for state in following:
            if state not in states:
                states.add(state)
                unread.append(state)
    if time.thread_time() > deadline:
        raise Unchecked(f"checking it took more than {limits.SCHEMA_CHECK_SECONDS} s")
    return states


def _rules(grammar: str) -> dict[str, _Branches]:
    if "::=" not in grammar:
        raise Unchecked("it has to be GBNF, with rules such as root ::= ..., and not Lark")
    bodies, body = dict[str, list[_Token]](), None
    for kind, text in _tokens(grammar):
        if kind == "defined":
            if text in bodies:
                raise Unchecked(f"it has two rules named {text[:80]!r}")
            body = bodies[text] = []
        elif body is None:
            raise Unchecked("it does not begin with a rule")
        else:
            body.append((kind, text))
    return {name: _branches(iter(body), nested=False) for name, body in bodies.items()}


def _tokens(grammar: str) -> Iterator[_Token]:
    at = 0
    while at < len(grammar):
        if not (token := _TOKEN.match(grammar, at)):
            line = grammar.count("\n", 0, at) + 1
            raise Unchecked(f"line {line} cannot be read from {grammar[at : at + 20]!r} on")
        at = token.end()
        if token.lastgroup:
            yield token.lastgroup, token[token.lastgroup]


def _branches(tokens: Iterator[_Token], nested: bool) -> _Branches:
    branches: _Branches = [[]]
    for token in tokens:
        terms = branches[-1]
        match token:
            case "sign", ")" if nested:
                return branches
            case "sign", "(":
                terms.append(_Term(_branches(tokens, nested=True)))
            case "sign", "|":
                branches.append([])
            case "used", name:
                terms.append(_Term(name))
            case "literal", text:
                codes = map(_code, re.findall(_CHARACTER, text))
                terms.append(_Term([[_Term(_Set([(code, code)])) for code in codes]]))
            case "set", text:
                pairs = _RANGE.findall(text.removeprefix("^"))
                ranges = [(_code(low), _code(high or low)) for low, high in pairs]
                terms.append(_Term(_Set(ranges, text.startswith("^"))))
            case "repeat", text if terms:
                terms.append(_Term([[terms.pop()]], *_counts(text)))
            case _, text:
                raise Unchecked(f"it has a stray {text}")
    if nested:
        raise Unchecked("a bracket is not closed")
    return branches


def _counts(repeat: str) -> tuple[int, int | None]:
    bounds = _SIGNS.get(repeat, repeat).strip("{}").split(",")
    least, most = int(bounds[0]), int(bounds[-1]) if bounds[-1].strip() else None
    if most is not None and most < least:
        raise Unchecked(f"the repeat {repeat} is the wrong way round")
    return least, most


def _code(character: str) -> int:
    if len(character) > 2:
        return int(character[2:], 16)
    return _ESCAPED.get(character[1:], ord(character[-1]))

"""Reads a regular expression, or rules in EBNF, into a `Bnf`. Both mean what they do to xgrammar.

The text may be a client's. Whatever is not understood raises `GbnfError`.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable

from parsers.grammar.bnf import (
    ANY,
    Bnf,
    Characters,
    GbnfError,
    Row,
    Token,
    among,
    outside,
    spelling,
)
from parsers.schemas import regex

_STRING = r'"(?:\\.|[^"\\\n])*+"'
_CLASS = r"\[(?:\\.|[^]\\])*+\]"
_NAME = r"[A-Za-z_][\w.-]*+"
# A string or class that is not closed is one token too, so that no text is scanned twice.
_EBNF_TOKEN = re.compile(
    rf"""(?:\s|\#.*)*+(
        TagDispatch\(loop_after_dispatch=false,\ excludes=\((?:{_STRING}(?:,\ )?)*\)\)
        | ExcludeToken\([\d,\ ]*\)\* | Token\(\d{{1,9}}\)
        | {_NAME}(?:\s*::=)? | {_STRING}? | {_CLASS}? | \{{[\d,\ ]{{1,24}}\}} | \S | \Z
    )""",
    re.VERBOSE,
)
_CHARACTER = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|U0010[0-9a-fA-F]{4}|.)|[^\\]"
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?")
_CONTROLS = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))
_CLASSES = {r"\d": "0-9", r"\w": "0-9A-Za-z_", r"\s": "\t-\r \xa0"}


def read_regex(bnf: Bnf, pattern: str) -> Row:
    def atom(text: str) -> Row:
        if text in ("^", "$"):  # a pattern always covers the whole text
            return ()
        if text == r"\b":
            raise GbnfError(r"it has \b, which is not supported")
        return (ANY if text == "." else _class(text[1:-1] if text[0] == "[" else text),)

    def check(branches: regex.Branches) -> regex.Branches:
        for term in (term for terms in branches for term in terms):
            if not term.is_plain:
                raise GbnfError("it has a lookaround, flags, or a repeat of a repeat")
            if isinstance(term.atom, list):
                check(term.atom)
        return branches

    return bnf.either(_rows(bnf, check(regex.parse(pattern)), atom))


def read_ebnf(
    bnf: Bnf, source: str, text_without: Callable[[Iterable[str]], Row], markers: Collection[int]
) -> Row:
    """`text_without` gives the free text of two macros, and `markers` are what `Token` may name."""
    bodies = _bodies(source)
    rules = {name: bnf.reserve() for name in bodies}

    def atom(text: str) -> Row:
        if text in rules:
            return (rules[text],)
        if re.fullmatch(_STRING, text):
            return spelling(_unquoted(text))
        if re.fullmatch(_CLASS, text):
            return (_class(text[1:-1]),)
        if text == ".":
            return (ANY,)
        if text.startswith("Token(") and int(text[6:-1]) in markers:
            return (Token(int(text[6:-1])),)
        if text.startswith(("TagDispatch(", "ExcludeToken(")):
            return text_without(map(_unquoted, re.findall(_STRING, text)))
        raise GbnfError(f"it has {json.dumps(text[:40])}, which is neither a rule nor syntax")

    for name, tokens in bodies.items():
        bnf.define(rules[name], _rows(bnf, regex.tree(iter(tokens)), atom))
    if "root" not in rules:
        raise GbnfError("it has no rule named root")
    return (rules["root"],)


def _bodies(source: str) -> dict[str, list[str]]:
    """The tokens of each rule, by its name."""
    bodies: dict[str, list[str]] = {}
    body: list[str] | None = None
    depth = 0
    for token in filter(None, _EBNF_TOKEN.findall(source)):
        depth += (token == "(") - (token == ")")
        if token.endswith("::="):
            if (name := token[:-3].rstrip()) in bodies:
                raise GbnfError(f"it defines {name[:40]} twice")
            if depth:
                break
            body = bodies[name] = []
        elif body is None:
            raise GbnfError("it does not begin with a rule")
        elif depth < 0:
            break
        else:
            body.append(token.replace(" ", "") if token[0] == "{" else token)
    if depth:
        raise GbnfError("its brackets do not match")
    return bodies


def _rows(bnf: Bnf, branches: regex.Branches, atom: Callable[[str], Row]) -> list[Row]:
    def repeated(term: regex.Term) -> Row:
        inner, least = term.atom, term.least
        if term.most is None and (loop := regex.without_empty(inner)) != inner:
            inner, least = loop, 0  # the required copies could all be empty
        row = atom(inner) if isinstance(inner, str) else bnf.either(_rows(bnf, inner, atom))
        return bnf.repeat(row, least, term.most)

    return [tuple(symbol for term in terms for symbol in repeated(term)) for terms in branches]


def _class(inside: str) -> Characters:
    """What stands between the square brackets of a character class."""
    ranges: list[tuple[int, int]] = []
    for first, last in _RANGE.findall(inside.removeprefix("^")):
        if listed := _CLASSES.get(first.lower()):
            ranges += _class("^" * first.isupper() + listed)
        else:
            ranges.append((ord(_unescaped(first)), ord(_unescaped(last or first))))
    if any(low > high for low, high in ranges):
        raise GbnfError("it has a range of characters that runs backwards")
    return outside(ranges) if inside.startswith("^") else among(ranges)


def _unquoted(string: str) -> str:
    return "".join(map(_unescaped, re.findall(_CHARACTER, string[1:-1])))


def _unescaped(text: str) -> str:
    if len(text) > 2:
        return chr(int(text[2:], 16))
    if len(text) == 2 and text[1].isalnum():
        if text[1] not in _CONTROLS:
            raise GbnfError(f"it has {text}, which is not supported")
        return _CONTROLS[text[1]]
    return text[-1]

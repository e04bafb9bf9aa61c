"""Strings, whether JSON quotes them or tags enclose them.

A rule here begins after the opening quote, and includes the closing one. Lengths count only plain
characters: after the first special one, such as an escape, the length is left to the verdict.
"""

import string
from collections.abc import Collection
from dataclasses import dataclass

from parsers.grammar.ebnf import OPEN_STATE, Ebnf, literal, one_of
from parsers.grammar.patterns import following
from parsers.schemas.shapes import Shape

_LONGEST_COUNTED = 1000
_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-6]\d(\.\d+)?([Zz]|[+-][0-2]\d:[0-5]\d)"
_FORMATS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}[Tt]{_TIME}$",
    "duration": r"^[+-]?P[0-9YMWDTHS.,]+$",
    "ipv4": r"^\d{1,3}(\.\d{1,3}){3}$",
    "ipv6": r"^[0-9a-fA-F:.]+$",
    "uuid": r"^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
}
_OF_NAMES = frozenset(string.ascii_letters + string.digits + "_-.$")


@dataclass(frozen=True, slots=True)
class Quoting:
    """How the text of a string is written."""

    special: frozenset[str]  # the characters that are not plain
    end: str
    free: str  # any text, and the end
    escaped: tuple[str, ...]  # a special character, any text, and the end
    whole: str | None = None  # a wider rule than `free`, for a string that has no limits at all


def json_quoting(ebnf: Ebnf, quote: str = '"') -> Quoting:
    """With the `quote` "'", this is Python's quoting."""
    special, end = frozenset(quote + "\\" + "".join(map(chr, range(32)))), literal(quote)
    escapes = r'["\\/bfnrt]' if quote == '"' else r"""["'\\bfnrt]"""
    escape = ebnf.rule(escapes, '"u"' + " [0-9a-fA-F]" * 4)
    plain = one_of(special, negated=True)
    escaped = rf'"\\" {escape}'
    free = ebnf.recursive(
        ("string", quote), lambda free: [end, f"{plain} {free}", f"{escaped} {free}"]
    )
    return Quoting(special, end, free, (f"{escaped} {free}",))


def tag_quoting(ebnf: Ebnf, closer: str, start: str, excluded: tuple[str, ...]) -> Quoting:
    """For text with no escapes, which cannot hold any of `excluded`.

    `start` is the closer's first character, and the only special one. If it is not ASCII, xgrammar
    takes 20 s to compile a length.
    """
    rest = ebnf.text_without(*dict.fromkeys([*excluded, excluded[0].removeprefix(start)]))
    free = ebnf.rule(f"{ebnf.text_without(*excluded)} {closer}")
    return Quoting(frozenset(start), closer, free, (f"{literal(start)} {rest} {closer}",))


def name_quoting(ebnf: Ebnf, closer: str, special: str) -> Quoting:
    """For a name in a tag, which can hold no `special` character."""
    plain = one_of(special, negated=True)
    free = ebnf.recursive((closer, special), lambda free: [closer, f"{plain} {free}"])
    return Quoting(frozenset(special), closer, free, ())


def text(ebnf: Ebnf, shape: Shape, quoting: Quoting) -> str:
    formats = (_FORMATS.get(name) for name in shape.stated("format", str))
    for pattern in shape.stated("pattern", str) or filter(None, formats):
        if (rule := following(ebnf, pattern, quoting.end, quoting.free)) != quoting.free:
            return rule
    shortest, longest = shape.counts("Length")
    plain = one_of(quoting.special, negated=True)
    if shortest <= longest <= _LONGEST_COUNTED:
        counted = f"{plain}{{{shortest},{longest}}} {quoting.end}"
        if ebnf.afford(2 * OPEN_STATE, counted):
            escaped = (f"{plain}{{0,{longest}}} {each}" for each in quoting.escaped if longest)
            return ebnf.rule(counted, *escaped)
    return (
        ebnf.rule(f"{plain} {quoting.free}", *quoting.escaped)
        if shortest
        else quoting.whole or quoting.free
    )


def name_other_than(ebnf: Ebnf, names: Collection[str], quoting: Quoting) -> str:
    """A rule for any name but these, or for any name at all if the budget does not allow that."""
    stems = {name[:length] for name in names for length in range(len(name) + 1)}
    if not (
        names
        and all(_OF_NAMES.issuperset(name) for name in names)
        and ebnf.afford(1.5 * len(stems), (frozenset(names), quoting))
    ):
        return ebnf.rule(
            f"{one_of(quoting.special, negated=True)} {quoting.free}", *quoting.escaped
        )
    # One rule for each first character, which all stems share: together they cost one open state.
    begins = {each: ebnf.rule(f"{literal(each)} {quoting.free}") for each in sorted(_OF_NAMES)}
    rare = one_of(quoting.special | _OF_NAMES, negated=True)
    rarely = ebnf.rule(f"{rare} {quoting.free}", *quoting.escaped)
    after: dict[str, str] = {}
    for stem in sorted(stems, reverse=True):
        on = [f"{literal(each)} {after[stem + each]}" for each in begins if stem + each in stems]
        off = ebnf.rule(
            rarely, *(rule for each, rule in begins.items() if stem + each not in stems)
        )
        after[stem] = ebnf.rule(off, *on, *([quoting.end] if stem and stem not in names else ()))
    return after[""]

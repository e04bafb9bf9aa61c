"""Strings, whether JSON quotes them or tags enclose them.

A rule here begins after the opening quote, and includes the closing one. Lengths count only plain
characters: after the first special one, such as an escape, the length is left to the verdict.
"""

import string
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from parsers.grammar.ebnf import OPEN_STATE, Ebnf, literal, one_of
from parsers.grammar.elements import Alphabet
from parsers.grammar.patterns import following
from parsers.markers import as_text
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
_MARKS, _FENCE = "\"'`", "```"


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


class RawText:
    """Text with no escapes, which `closer` ends. `start` is the closer's first character.

    The text cannot simply hold one of its format's `tags`, of which the first is in the closer. It
    may spell a marker in ordinary tokens, and quote a tag that has no token, as the reader allows.
    """

    def __init__(
        self, ebnf: Ebnf, alphabet: Alphabet, closer: str, start: str, tags: Sequence[str]
    ) -> None:
        self._ebnf, self._closer, self._start = ebnf, closer, start
        self._plain = [as_text(tag) for tag in tags if not alphabet.has_token(tag[-1])]
        self._plain_closer = as_text(tags[0]) if as_text(tags[0]) in self._plain else ""
        # xgrammar loses its place when a token fits both by its id and by its bytes, so no marker
        # may pass as text. Its first character is left out, since another rule may match that.
        markers = [as_text(tag)[len(tag) == 1 :] for tag in tags if alphabet.has_token(tag[-1])]
        self._barred = [*self._plain, *markers]
        # A token that also began a plain closer would hide that closer from the rules after it.
        last_tokens = alphabet.last_tokens(
            tuple(markers), f"{start}<" if self._plain_closer else ""
        )
        self._spellings = [
            f"{literal(stem)} Token({', '.join(map(str, tokens))})"
            for stem, tokens in last_tokens.items()
        ]

    def quoting(self, may_quote: bool = True) -> Quoting:
        """`start` is the only special character. If it is not ASCII, a length compiles in 20 s."""
        ebnf, start, run = self._ebnf, self._start, self.run()
        end = self._closer
        if self._plain and may_quote:
            in_line = self._quotation(one_of(_MARKS), self.run(*_MARKS, "\n"), " \t")
            in_fence = self._quotation(literal(_FENCE), self.run(_FENCE), " \t\r\n")
            end = ebnf.rule(f"({ebnf.rule(in_line, in_fence)} {run})* {end}")
        rest = self.run(*filter(None, [self._plain_closer.removeprefix(start)]))
        escaped = f"{literal(start)} {rest} {end}"
        return Quoting(frozenset(start), self._closer, ebnf.rule(f"{run} {end}"), (escaped,))

    def run(self, *also_barred: str) -> str:
        """Text with no tag, but for the markers that it spells in ordinary tokens."""
        ebnf = self._ebnf
        text = ebnf.text_without(*dict.fromkeys([*self._barred, *also_barred]))
        if not self._spellings:
            return text
        return ebnf.rule(f"{text} ({ebnf.rule(*self._spellings)} {text})*")

    def _quotation(self, mark: str, run: str, spaces: str) -> str:
        """Plain tags, from the last mark before them to the first mark after them.

        A closer that any tag follows always ends the value. Otherwise a model that left out a
        parameter would find itself still in the string, and not be led to that parameter.
        """
        tags = [literal(tag) for tag in self._plain if tag != self._plain_closer]
        ends = []
        if self._plain_closer:
            closer = self._ebnf.rule(f"{literal(self._plain_closer)} {one_of(spaces)}{{0,16}}")
            tags.append(closer + " " + one_of({*"< \t\r\n", *_MARKS}, negated=True))
            ends.append(f"{closer} {mark}")
        tagged = self._ebnf.rule(f"{self._ebnf.rule(*tags)} {run}")
        return f"{mark} ({run} {tagged}* {self._ebnf.rule(f'{tagged} {mark}', *ends)})+"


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

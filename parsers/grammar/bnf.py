"""A grammar as plain rules: each is some alternatives, and each alternative is a row of symbols.

Groups, repeats and free text are all written out as rules. What is printed for llama.cpp therefore
uses little of its syntax, and can be checked before it is sent.
"""

import codecs
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import TypeAlias

_MOST_SYMBOLS = 2_000_000  # several times what 500 real tools take
_MOST_WAYS = 10_000  # to go on from the tokens that are already written
_LIKE_A_LOOP = range(16, 1001)  # the lengths of a repeat that `without_counts` does not count
# llama.cpp cannot write a NUL, a surrogate has no UTF-8, and Unicode ends at 0x10FFFF.
_UNWRITABLE = ((0, 0), (0xD800, 0xDFFF), (0x110000, 0x110000))


class GbnfError(ValueError):
    """llama.cpp cannot be given this grammar. The message is a clause that says why."""


class Characters(tuple[tuple[int, int], ...]):
    """One character out of some ranges of code points, which are sorted and inclusive."""

    def has(self, character: str) -> bool:
        return any(low <= ord(character) <= high for low, high in self)

    def but(self, characters: Iterable[str]) -> "Characters":
        return outside([*outside(self), *((ord(each), ord(each)) for each in characters)])


@dataclass(frozen=True, slots=True)
class Token:
    id: int


Symbol: TypeAlias = Characters | Token | int  # an int is the index of a rule
Row: TypeAlias = tuple[Symbol, ...]
Place: TypeAlias = tuple[int, int, int]  # a rule, one of its rows, and an index in that row
Places: TypeAlias = Mapping[Symbol, list[Place]]


def outside(ranges: Iterable[tuple[int, int]]) -> Characters:
    gaps, low = [], 0
    for first, last in sorted([*ranges, *_UNWRITABLE]):
        if low < first:
            gaps.append((low, first - 1))
        low = max(low, last + 1)
    return Characters(gaps)


def among(ranges: Iterable[tuple[int, int]]) -> Characters:
    return outside(outside(ranges))


ANY = outside([])


@lru_cache(4096)
def _only(character: str) -> Characters:
    return among([(ord(character), ord(character))])


def spelling(text: str) -> Row:
    return tuple(map(_only, text))


class Bnf:
    def __init__(self) -> None:
        self.rules: list[list[Row]] = []
        self._known: dict[Hashable, int] = {}
        self._free_text: set[int] = set()  # the rules of the automata
        self._counted: dict[int, Characters] = {}  # rules for up to so many of these characters
        self._size = 0

    def reserve(self) -> int:
        self.rules.append([])
        return len(self.rules) - 1

    def define(self, rule: int, rows: Iterable[Row]) -> None:
        """Rows that begin alike are joined, or llama.cpp would keep a stack for each."""
        alike: dict[Row, list[Row]] = defaultdict(list)
        for row in dict.fromkeys(rows):
            alike[row[:1]].append(row)
        joined = [self._joined(each) for each in alike.values()]
        classes = {row: row[0] for row in joined if len(row) == 1 and type(row[0]) is Characters}
        if len(classes) > 1:  # as in (.|\n)
            merged = among(each for characters in classes.values() for each in characters)
            joined = [(merged,), *(row for row in joined if row not in classes)]
        self.rules[rule] = joined
        self._spend(sum(len(row) + 1 for row in self.rules[rule]))

    def rule(self, *rows: Row) -> int:
        """Equal rules are written once."""
        return self._once(rows, lambda _: rows)

    def either(self, rows: Sequence[Row]) -> Row:
        return rows[0] if len(rows) == 1 else (self.rule(*rows),)

    def repeat(self, row: Row, least: int, most: int | None) -> Row:
        if most is not None and most < least:
            raise GbnfError(f"it has a repeat from {least} down to {most}")
        if least == most == 1:
            return row
        self._spend(most or least)
        item = row[0] if len(row) == 1 else self.rule(row)
        rest: Row = ()
        if most is None:
            rest = (self._once(("star", item), lambda loop: [(item, loop), ()]),)
        for _ in range((most or 0) - least):
            rest = (longest := self.rule((item, *rest), ()),)
        if (most or 0) - least in _LIKE_A_LOOP and isinstance(item, Characters):
            self._counted[longest] = item
        return (item,) * least + rest

    def text_without(self, excluded: Mapping[str, Token | None]) -> Row:
        """Free text that holds no `excluded` string, as an automaton.

        A state stands for the beginning of such a string that the text ends in. A string that is
        given a token is allowed after all, if that token is its last character.
        """
        self._spend(sum(len(each) ** 2 for each in excluded))
        stems = {each[:length] for each in ("", *excluded) for length in range(len(each) + 1)}
        following: dict[str, set[str]] = {stem: set() for stem in stems}
        for stem in stems - {""}:
            following[stem[:-1]].add(stem[-1])
        states = {stem: self.reserve() for stem in sorted(stems)}
        for stem, state in states.items():
            special = sorted({each for end in _ends(stem) for each in following.get(end, ())})
            self._spend(len(stem) * len(special))
            rows: list[Row] = [(), (ANY.but(special), states[""])]
            for character in special:
                ends = [end for end in _ends(stem + character) if end in stems]
                tokens = [excluded[end] for end in ends if end in excluded]
                if None not in tokens:
                    rows.append((next(filter(None, tokens), _only(character)), states[ends[0]]))
            self.define(state, rows)
        self._free_text.update(states.values())
        return (states[""],)

    def check_recursion(self) -> None:
        """Refuse left recursion. llama.cpp's own check misses some cycles, and fills the memory."""
        known: dict[int, bool | None] = {}

        def can_be_empty(symbol: Symbol) -> bool:
            if not isinstance(symbol, int):
                return False
            if symbol not in known:
                known[symbol] = None
                known[symbol] = True in [all(map(can_be_empty, row)) for row in self.rules[symbol]]
            if (found := known[symbol]) is None:
                raise GbnfError("it is left-recursive, or repeats something that can be empty")
            return found

        for rule in range(len(self.rules)):
            can_be_empty(rule)

    def without_counts(self) -> list[list[Row]]:
        """The rules, with a loop for each bounded run of characters. They are quicker to search."""
        rules = [*self.rules]
        for rule, item in self._counted.items():
            rules[rule] = [(item, rule), ()]
        return rules

    def places(self) -> Places:
        """Where each rule and each token is used."""
        places: dict[Symbol, list[Place]] = defaultdict(list)
        for rule, rows in enumerate(self.rules):
            for index, row in enumerate(rows):
                for at, symbol in enumerate(row):
                    if not isinstance(symbol, Characters):
                        places[symbol].append((rule, index, at))
        return dict(places)

    def straddles(
        self, text: str, token: Token, places: Places
    ) -> Iterator[tuple[Place, Characters]]:
        """The places from which a beginning of `text` can lead straight to `token`.

        The search goes backwards from the token, with the number of characters left to match. A
        way that lies wholly in free text is left out, since the token can follow its start too.
        """
        waiting = [(place, left, True) for place in places[token] for left in range(1, len(text))]
        seen = set()
        while waiting:
            (rule, index, at), left, is_free = state = waiting.pop()
            if state in seen:
                continue
            seen.add(state)
            if at == 0:
                waiting += [(place, left, is_free) for place in places.get(rule, ())]
            elif type(before := self.rules[rule][index][at - 1]) is int:
                ends = ((before, number, len(row)) for number, row in enumerate(self.rules[before]))
                waiting += [(place, left, is_free) for place in ends]
            elif isinstance(before, Characters) and before.has(text[left - 1]):
                is_free &= rule in self._free_text
                if left > 1:
                    waiting.append(((rule, index, at - 1), left - 1, is_free))
                elif not is_free:
                    yield (rule, index, at - 1), before

    def after(self, rows: list[Row], tokens: Iterable[tuple[int, bytes]]) -> list[Row]:
        """What is left of some rows after these tokens, which are given with their bytes."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for token, piece in tokens:
            by_id = [row[1:] for row in self._expand(rows) if row[:1] == (Token(token),)]
            for character in decoder.decode(piece):
                rows = [row[1:] for row in self._expand(rows) if _begins_with(row, character)]
            rows = rows + by_id
        if decoder.getstate()[0]:
            raise GbnfError("it cannot be taken up in the middle of a character")
        return rows

    def _expand(self, rows: Iterable[Row]) -> list[Row]:
        """The same rows, rewritten so that none begins with a rule."""
        seen: dict[Row, None] = {}
        waiting = list(rows)
        while waiting:
            if (row := waiting.pop()) not in seen:
                seen[row] = None
                if row and type(first := row[0]) is int:
                    waiting += [each + row[1:] for each in self.rules[first]]
            if len(seen) > 2 * _MOST_WAYS:
                raise GbnfError("it is too ambiguous")
        return [row for row in seen if not (row and type(row[0]) is int)]

    def _joined(self, rows: list[Row]) -> Row:
        if len(rows) == 1:
            return rows[0]
        columns = zip(*rows, strict=False)
        shared = len([*takewhile(lambda column: len({*column}) == 1, columns)])
        return (*rows[0][:shared], self.rule(*(row[shared:] for row in rows)))

    def _once(self, key: Hashable, rows: Callable[[int], Iterable[Row]]) -> int:
        if key not in self._known:
            rule = self._known[key] = self.reserve()
            self.define(rule, rows(rule))
        return self._known[key]

    def _spend(self, symbols: int) -> None:
        self._size += symbols
        if self._size > _MOST_SYMBOLS:
            raise GbnfError("it is too large")


def _ends(text: str) -> Iterator[str]:
    """The longest first."""
    return (text[start:] for start in range(len(text) + 1))


def _begins_with(row: Row, character: str) -> bool:
    return bool(row) and isinstance(row[0], Characters) and row[0].has(character)

"""Refuses a grammar that has so many readings of one text that llama.cpp would hang on it.

llama.cpp keeps a stack for each way in which the text so far can go on, and all its clients wait
while it works through them. That goes wrong in two ways:

- The stacks multiply, as when two alternatives begin alike and then nest. So every set of stacks
  that some text leads to is visited. Where all stacks are in the same row, that row is searched
  once for all its uses.
- To test a token it follows each path by itself, even where paths join again, as in `(a+)+`. The
  longest tokens are runs of one character, so the paths through such runs are counted.

The work is bounded, and a grammar that is not cleared within the bound is refused too.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain
from typing import TypeAlias

from parsers.grammar.bnf import ANY, Bnf, Characters, GbnfError, Row, Symbol, Token

_MOST_STACKS = 5_000
_LONGEST_TOKEN, _MOST_PATHS = 128, 1_000_000
_STEPS_FOR_ONE, _STEPS_IN_ALL = 2_000_000, 10_000_000  # a step takes about a microsecond
_FIRST_TOKEN = 0x110000  # tokens are numbered on from the last character

Stack: TypeAlias = tuple[int, ...]  # positions in rows, the innermost first
Stacks: TypeAlias = frozenset[Stack]
Search: TypeAlias = tuple[int, int]  # from a position to the end of its row, under so many stacks


class AmbiguityCheck:
    """Checks the parts of one request's grammar, within one bound for each and one for them all."""

    def __init__(self) -> None:
        self._steps_left = _STEPS_IN_ALL

    def check(self, bnf: Bnf, root: int) -> None:
        """The rules have no left recursion. Raises `GbnfError`."""
        machine = _Machine(bnf.without_counts(), root, min(self._steps_left, _STEPS_FOR_ONE))
        try:
            for character in sorted(machine.count_stacks()):
                machine.count_paths(character)
        finally:
            self._steps_left -= machine.steps


def can_be_ambiguous(schema: object) -> bool:
    """Whether a schema has a pattern, or a union that does more than to allow null."""
    waiting = [schema]
    while waiting:
        if isinstance(part := waiting.pop(), list):
            waiting += part
        elif isinstance(part, Mapping):
            unions = (part[key] for key in ("anyOf", "oneOf") if isinstance(part.get(key), list))
            has_choice = any(len(union) - union.count({"type": "null"}) > 1 for union in unions)
            if has_choice or isinstance(part.get("pattern"), str):
                return True
            waiting += part.values()
    return False


def _too_ambiguous(why: str) -> GbnfError:
    return GbnfError(
        f"it is too ambiguous: {why}. Look for alternatives that begin alike and then nest, or for "
        "repeats that can share a text between them, as in (a+)+"
    )


class _Machine:
    """llama.cpp's pushdown automaton. A position is an index into all the rows, laid end to end."""

    def __init__(self, rules: Sequence[Sequence[Row]], root: int, most_steps: int) -> None:
        self._symbols: list[Symbol | None] = [root, Characters(), None]  # None ends a row
        self._starts: list[list[int]] = []
        for rows in rules:
            self._starts.append([])
            for row in rows:
                self._starts[-1].append(len(self._symbols))
                self._symbols += (*row, None)
        self.steps, self._most_steps = len(self._symbols), most_steps
        self._ways: dict[int, tuple[Collection[Stack], bool]] = {}

    def count_stacks(self) -> set[int]:
        """Check each set of stacks. Returns the characters on which two paths join."""
        users: dict[Search, list[tuple[Search, Stacks]]] = defaultdict(list)
        ends: dict[Search, list[Stacks]] = defaultdict(list)
        waiting: list[tuple[Search, Stacks]] = [((0, 1), frozenset({(0,)}))]
        seen, joining = set(), set()
        while waiting:
            search, stacks = waiting.pop()
            self._spend(sum(map(len, stacks)) + 1)
            # Recursion that adds no position and no stack is not followed any deeper.
            if (key := (search, frozenset(chain(*stacks)), len(stacks))) in seen:
                continue
            seen.add(key)
            ways = [way for stack in stacks for way in self._ways_on(stack)]
            if search[1] * len(ways) > _MOST_STACKS:
                raise _too_ambiguous(f"one text can go on in more than {_MOST_STACKS:,} ways")
            if () in ways:
                ends[search].append(stacks)
                waiting += [(user, _stacked(stacks, below)) for user, below in users[search]]
                continue
            for character, following in self._after_each_character(ways):
                stacks = frozenset(following)
                if len(stacks) < len(following):
                    joining.add(character)
                tops, below = {each[:1] for each in stacks}, frozenset(each[1:] for each in stacks)
                if len(tops) > 1 or below == {()}:
                    waiting.append((search, stacks))
                    continue
                inner = following[0][0], search[1] * len(below)
                users[inner].append((search, below))
                waiting.append((inner, frozenset(tops)))
                waiting += [(search, _stacked(end, below)) for end in ends[inner]]
        return joining

    def count_paths(self, character: int) -> None:
        @cache
        def after(stack: Stack) -> list[Stack]:
            ways = [*filter(None, self._ways_on(stack))]
            if any(map(self._takes_any_text, ways)):  # the first path then accepts the token
                return []
            return [self._past(way) for way in ways if fits(way[0])]

        @cache
        def fits(position: int) -> bool:
            return any(low <= character <= high for low, high in self._ranges(position))

        for position in [at for at, symbol in enumerate(self._symbols) if type(symbol) is int]:
            paths: dict[Stack, int] = {(position,): 1}
            for _ in range(_LONGEST_TOKEN):
                before, paths = paths, Counter()
                for stack, count in before.items():
                    self._spend(len(after(stack)))
                    for each in after(stack):
                        paths[each] += count
                if sum(paths.values()) > _MOST_PATHS:
                    raise _too_ambiguous(f"one token can be read in more than {_MOST_PATHS:,} ways")
                if not paths or paths == before:
                    break

    def _takes_any_text(self, way: Stack) -> bool:
        return self._symbols[way[0]] == ANY and way in self._ways_on(self._past(way))

    def _ways_on(self, stack: Stack) -> list[Stack]:
        """The stack with its rules opened, down to a character or a token. () is the row's end."""
        ways: list[Stack] = []
        for depth, position in enumerate(stack, 1):
            tops, can_end = self._ways.get(position) or self._open(position)
            below = stack[depth:]
            ways += [top + below for top in tops]
            if not can_end:
                break
        else:
            ways.append(())
        self._spend(len(ways))
        return ways

    def _open(self, start: int) -> tuple[Collection[Stack], bool]:
        """The ways to begin the rest of a row, and whether that rest can be empty."""
        ways: set[Stack] = set()
        position, can_end = start, True
        while can_end and (symbol := self._symbols[position]) is not None:
            if isinstance(symbol, int):
                rows = [self._ways.get(row) or self._open(row) for row in self._starts[symbol]]
                rest = self._past((position,))
                ways.update(top + rest for tops, _ in rows for top in tops)
                can_end = any(is_empty for _, is_empty in rows)
            else:
                ways.add((position,))
                can_end = False
            position += 1
        self._spend(len(ways))
        self._ways[start] = ways, can_end
        return ways, can_end

    def _past(self, stack: Stack) -> Stack:
        """The stack after its first symbol. As in llama.cpp, a finished row is left at once."""
        position = stack[0] + 1
        return stack[1:] if self._symbols[position] is None else (position, *stack[1:])

    def _after_each_character(self, ways: Iterable[Stack]) -> Iterator[tuple[int, list[Stack]]]:
        """A range's first character fits all the stacks that any later one does, or more."""
        ranges = [(each, self._past(way)) for way in ways for each in self._ranges(way[0])]
        firsts = sorted({low for (low, _), _ in ranges})
        following: list[list[Stack]] = [[] for _ in firsts]
        for (low, high), stack in ranges:
            fitting = following[bisect_left(firsts, low) : bisect_right(firsts, high)]
            self._spend(len(fitting))
            for stacks in fitting:
                stacks.append(stack)
        distinct = {tuple(stacks): first for first, stacks in zip(firsts, following, strict=True)}
        return ((first, list(stacks)) for stacks, first in distinct.items())

    def _ranges(self, position: int) -> Iterable[tuple[int, int]]:
        if isinstance(symbol := self._symbols[position], Token):
            return [(_FIRST_TOKEN + symbol.id,) * 2]
        assert isinstance(symbol, Characters)
        return symbol

    def _spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > self._most_steps:
            raise _too_ambiguous("its readings are too many to check")


def _stacked(tops: Stacks, below: Stacks) -> Stacks:
    return frozenset(top + rest for top in tops for rest in below)

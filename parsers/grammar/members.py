"""The members of an object, or the parameters of a call, in whatever order the model likes.

There is a rule for each set of keys that may still come. With up to five keys the grammar is exact.
With more, an optional key may come twice, and more than five required keys keep their order.
"""

from collections.abc import Iterator, Mapping, Sequence

from parsers.grammar.ebnf import Ebnf

_MOST_TRACKED = 5  # keys, since each subset of them takes two rules


def members(
    ebnf: Ebnf,
    declared: Mapping[str, str],
    required: Sequence[str],
    undeclared: str | None,
    separator: str,
    closer: str,
) -> str:
    """`declared` maps keys to their rules. An `undeclared` member may follow the required ones."""
    needed = frozenset(declared[key] for key in required)
    few = len(declared) <= _MOST_TRACKED
    tracked = tuple(member for member in declared.values() if few or member in needed)
    untracked = [member for member in declared.values() if member not in tracked]
    loose = ebnf.rule(*untracked) if untracked else None
    whole = (
        ebnf.rule(*declared.values()) if declared else None,
        needed,
        undeclared,
        separator,
        closer,
    )

    def next_member(left: tuple[str, ...]) -> Iterator[str]:
        for member in left if len(tracked) <= _MOST_TRACKED else left[:1]:
            yield f"{member} {after(tuple(each for each in left if each != member))}"
        for member in filter(None, (loose, undeclared if needed.isdisjoint(left) else None)):
            yield f"{member} {after(left)}"

    def choices(left: tuple[str, ...], joint: str) -> Iterator[str]:
        if following := [*next_member(left)]:
            yield f"{joint} {ebnf.rule(*following)}"
        if needed.isdisjoint(left):
            yield closer

    def after(left: tuple[str, ...]) -> str:
        return ebnf.recursive((whole, left), lambda _: choices(left, separator))

    for count in range(len(tracked) - _MOST_TRACKED):  # from the end, so as not to recurse deeply
        after(tracked[len(tracked) - count :])
    return ebnf.rule(*choices(tracked, ""))

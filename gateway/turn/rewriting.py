"""Whether calls that were written again say what the model first wrote.

A rewrite is a fresh sample, and its grammar makes it well formed whatever the model means, so real
rewrites often come back with half a value, or an invented one. A rewrite therefore stands only if
it goes on from exactly the text at which the first attempt stopped, or corrects the markup alone.

To tell which part is markup, both attempts are cut at the rewrite's names, keys and strings, which
the first attempt has to hold in the same order. The gaps that are left are then compared in pairs:

    first     {"name": "|bash|", "arguments": {"|command|": "|ls|}}
    rewrite   {"name": "|bash|", "arguments": {"|command|": "|ls|"}}
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence

_SEPARATORS = "{}[]()\"'`,:= \t\n"  # the only characters that a rewrite may take out
_SCALAR = r"-?\d[\w.+-]*|true|false|null"
_ESCAPE = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\.", re.DOTALL)
_ARGUMENTS_AS_STRING = re.compile(r'("arguments": ?)"(\{.*\})"', re.DOTALL)
_NEXT_MEMBER = re.compile(r'"[\s,]*"[\w-]+"\s*:')


class _Key(str):
    """A tool's name or a key. Unlike a value's, its ends are not in doubt."""


def says_the_same(first: str, second: str, calls: Sequence[tuple[str, str]], quotes: bool) -> bool:
    """`first` and `second` are the attempts' texts, and `calls` the second's names and JSON.

    `quotes` says that the format writes its strings in quotes and with escapes, and not in tags.
    """
    first = first.strip()
    arguments = [(_Key(name), json.loads(text)) for name, text in calls]
    strings = [*_strings(arguments)]
    if "" in strings:
        return False  # the grammar's cheapest way to fill a parameter
    # A bracket with which the first attempt closed its call must not end up inside a string.
    is_swallowed = first.endswith(("}", "]", ">")) and any(first[-1] in each for each in strings)
    if first in second and not is_swallowed:
        return True
    if not all(each.strip(_SEPARATORS) for each in strings):
        return False  # such a string cannot be told from the markup
    if quotes:
        if any(_NEXT_MEMBER.search(each) and each in first for each in strings):
            return False  # its quotes were not escaped, so they may have been the object's own
        first = _ARGUMENTS_AS_STRING.sub(lambda found: found[1] + _unescaped(found[2]), first)
        first, second = _unescaped(first), _unescaped(second)
    old, new = _gaps(first, strings), _gaps(second, strings)
    if not (old and new):
        return False
    is_nested = any(isinstance(v, dict | list) for _, each in arguments for v in each.values())
    is_nested |= first.count("[") > second.count("[")  # the rewrite may have flattened a list
    return (
        _outline(old, is_nested) == _outline(new, is_nested)
        and all(map(_drops_only_separators, old, new))
        and all(
            _ends_alike(string, old[at + 1], new[at + 1])
            and _ends_alike(string[::-1], old[at][::-1], new[at][::-1])  # and it begins alike
            for at, string in enumerate(strings)
            if not isinstance(string, _Key)
        )
    )


def _outline(gaps: Sequence[str], is_nested: bool) -> str:
    """The numbers and constants of each gap, and its brackets if those could move a value."""
    kept = re.compile(rf"{_SCALAR}|[][{{}}]" if is_nested else _SCALAR)
    return "|".join(" ".join(kept.findall(gap)) for gap in gaps).rstrip("]} ")


def _drops_only_separators(old: str, new: str) -> bool:
    """A quote too many is no spare separator, since it shows a string that the rewrite has cut."""
    has_spare_quote = sum(map(old.count, "\"'")) > sum(map(new.count, "\"'"))
    return not has_spare_quote and _is_within((c for c in old if c not in _SEPARATORS), new)


def _ends_alike(string: str, old: str, new: str) -> bool:
    """Whether a string ends at the same place in both attempts, given the gaps that follow it."""
    if _gaps(new, [string]):
        return old == new  # the copy that was cut out may be a word of the markup
    delimiter = new[:5] if new.lstrip().startswith(("<", ">")) else new[:1]
    if old.startswith(delimiter) and old.count('"') == new.count('"'):
        return True
    # The first attempt has lost markup here, so the string's last sign may be a piece of that.
    is_clear = string[-1].isalnum() or string[-1] not in new + "[]{}"
    if not is_clear or re.fullmatch(_SCALAR, _in_one_spelling(string)):
        return False
    return old.startswith(delimiter) or _is_within(old, new.removeprefix(delimiter))


def _gaps(text: str, strings: Iterable[str]) -> list[str] | None:
    """What lies before, between and after the strings. None if one of them is missing."""
    gaps, done = [], 0
    for string in strings:
        start = text.find(string, done)
        while start >= 0 and _touches_word(text, start, start + len(string)):
            start = text.find(string, start + 1)
        if start < 0:
            return None
        gaps.append(text[done:start])
        done = start + len(string)
    return [*map(_in_one_spelling, [*gaps, text[done:]])]


def _in_one_spelling(markup: str) -> str:
    """Python's constants as JSON's."""
    return markup.lower().replace("none", "null")


def _touches_word(text: str, start: int, end: int) -> bool:
    return text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()


def _is_within(part: Iterable[str], whole: str) -> bool:
    """Whether `whole` has all the characters of `part`, in the same order."""
    remaining = iter(whole)
    return all(character in remaining for character in part)


def _strings(value: object) -> Iterator[str]:
    """The keys and strings of a JSON value, in the order in which they are written."""
    waiting = [value]
    while waiting:
        match waiting.pop():
            case str() as text:
                yield text
            case dict(members):
                waiting += [(_Key(key), members[key]) for key in reversed(members)]
            case [*items]:
                waiting += reversed(items)


def _unescaped(text: str) -> str:
    """The text with its escapes decoded. One that is invalid shows that nothing was escaped."""
    try:
        return _ESCAPE.sub(lambda at: "'" if at[0] == "\\'" else json.loads(f'"{at[0]}"'), text)
    except ValueError:
        return text

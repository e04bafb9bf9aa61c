"""Whether calls that were written again say what the model first wrote.

A rewrite is a fresh sample, and its grammar forces it to be well formed whatever the model means.
A model that repeats its mistake is pushed into a valid call with half a value, or an invented one.
So a rewrite may correct the markup and nothing else, unless the first attempt stopped early and
the rewrite goes on from exactly that text. The two attempts are compared as text, in any format.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

_PIECE = re.compile(r"\w+|\[\s*\]|\{\s*\}|\S")
_SEPARATORS = frozenset("{}[]()\\\"'`,:=")  # these may be lost or spare
_MARKUP = _SEPARATORS | frozenset("<>/|")  # every other piece is a word
_CONSTANTS = {"none": "null", "null": "null", "true": "true", "false": "false"}
_SCALAR = re.compile(r"-|\d\w*|true|false|null")
_ENDS_IN_QUOTE = re.compile(r"""["'](?:\|>)?\Z""")
_ESCAPED_SPACE = re.compile(r"\\+[nrtbf]")
_UNICODE_ESCAPES = re.compile(r"(?:\\+u[0-9a-fA-F]{4})+")
_WRAPPERS = frozenset({"json", "arguments", "args", "parameters", "params", "input"})

_ESCAPE = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\.", re.DOTALL)
_INVALID_ESCAPE = "\0"
_ARGUMENTS_AS_STRING = re.compile(r'"\{(?:\s|\\n)*\\"')
_END_OF_THAT_STRING = re.compile(r'(?<=\})"(?=\s*(?:[}<]|\Z))')

_EMPTY_STRING = re.compile(
    r'[:,\[]\s*\\?"\\?"(?=[\s,}\]])|<[^<>/][^<>]*>\n{0,2}</|<\|"\|><\|"\|>',
)
_OPENING_QUOTE = re.compile(r"""[:,\[\s]["'].\Z|": [^\s"']\Z""", re.DOTALL)
# A second quote before the next word would show that the first one was a part of the string.
_CLOSING_QUOTE = re.compile(r"""["'](?:,\s*"|[^\w"]+"?\w|[^\w"]*\Z)""")
_LOST_QUOTE = re.compile(r""",\s*"\w+":|[}\]]+\s*(?:<[/|｜]|\Z)""")
_OPENING_TAG = re.compile(r"[^<>]*>\n?\Z")
_CLOSING_TAG = re.compile(r"\n?<[/|][^<>]{0,4}")
_CLOSING_BRACKETS = ("}", "]", ">")


class _Gap(NamedTuple):
    """What an attempt has before a word of the arguments, or after the last."""

    pieces: Counter[str]
    nesting: str = ""  # the brackets that open or close a value
    quotes_scalar: bool = False  # a quote makes a string of the number or constant that follows


def says_the_same(first: str, second: str, calls: Sequence[tuple[str, str]]) -> bool:
    """`first` and `second` are the attempts' texts. `calls` are the second's names and JSON."""
    strings = [text for _, arguments in calls for text in _strings(json.loads(arguments))]
    if strings.count("") > len(_EMPTY_STRING.findall(first)):
        return False  # the grammar's cheapest way to fill a parameter
    if _goes_on_from(first.strip(), second, strings):
        return True
    remaining = iter(_words(first))
    delivered = _words(" ".join(f"{name} {arguments}" for name, arguments in calls))
    is_nothing_added = all(word in remaining for word in delivered)
    has_same_layout = all(
        old.pieces <= new.pieces and old[1:] == new[1:]
        for old, new in zip(_gaps(first, calls), _gaps(second, calls), strict=True)
    )
    return is_nothing_added and has_same_layout and _has_strings(first, second, strings)


def _goes_on_from(first: str, second: str, strings: list[str]) -> bool:
    """A bracket with which the first attempt closed its call must not end up inside a string."""
    is_swallowed = first.endswith(_CLOSING_BRACKETS) and any(first[-1] in each for each in strings)
    return first in second and not is_swallowed


def _gaps(text: str, calls: Sequence[tuple[str, str]]) -> Iterator[_Gap]:
    """Find the words of the calls' arguments in an attempt, and describe what lies between them."""
    pieces = iter(_pieces(text))
    for _, arguments in calls:
        due: list[str] = []  # the closing brackets of the values that are open
        for at, word in enumerate(_words(arguments.strip()[1:-1])):
            gap = [*takewhile(word.__ne__, pieces)]
            kept = Counter(each for each in gap if each not in _SEPARATORS)
            if at:
                is_quoted = _SCALAR.fullmatch(word) and _ENDS_IN_QUOTE.search("".join(gap))
                yield _Gap(kept, "".join(_nesting(gap, due)), bool(is_quoted))
            else:  # the call's header
                yield _Gap(Counter(each for each in kept.elements() if each not in _WRAPPERS))
    yield _Gap(Counter(each for each in pieces if each not in _SEPARATORS))


def _nesting(pieces: list[str], due: list[str]) -> Iterator[str]:
    """The brackets among the pieces, but for those that close nothing. Updates `due`."""
    for piece in pieces:
        if piece in ("{", "["):
            due.append("}" if piece == "{" else "]")
            yield piece
        elif due and piece == due[-1]:
            yield due.pop()


def _words(text: str) -> list[str]:
    return [piece for piece in _pieces(text) if piece not in _MARKUP]


def _pieces(text: str) -> list[str]:
    """The words and signs of a text, however it is escaped or spells its constants."""
    text = _UNICODE_ESCAPES.sub(lambda found: _unescaped(re.sub(r"\\+", r"\\", found[0])), text)
    pieces = _PIECE.findall(_ESCAPED_SPACE.sub(" ", text))
    return [_CONSTANTS.get(piece.lower()) or "".join(piece.split()) for piece in pieces]


def _strings(value: object) -> Iterator[str]:
    """The strings among some arguments' values, in order."""
    waiting = [value]
    while waiting:
        match waiting.pop():
            case str(text):
                yield text
            case dict(members):
                waiting += reversed(members.values())
            case list(items):
                waiting += reversed(items)


def _has_strings(first: str, second: str, strings: list[str]) -> bool:
    """Whether each string stands in the first attempt, whole and character for character."""
    if _ARGUMENTS_AS_STRING.search(first):
        first = _unescaped(_END_OF_THAT_STRING.sub("", first))
    decoded = _unescaped(first)

    def has(string: str, times: int) -> bool:
        if not any(json.dumps(string, ensure_ascii=each) in second for each in (False, True)):
            tagged = [*_with_tags(string, second)]
            return bool(tagged) and all(each in first for each in tagged)
        # A backslash that begins no escape shows that the model has escaped none of them.
        is_literal = _INVALID_ESCAPE in _unescaped(string)
        texts = (decoded, first) if is_literal else (decoded,)
        return any(_times_in_quotes(string, text) >= times for text in texts)

    return all(has(string, times) for string, times in Counter(strings).items() if string)


def _with_tags(string: str, text: str) -> Iterator[str]:
    """A string that has no escapes, with the tag before it and the start of the tag after it."""
    for start, end in _copies(string, text):
        opener = _OPENING_TAG.search(text[max(start - 16, 0) : start])
        if opener and (closer := _CLOSING_TAG.match(text, end)):
            yield opener[0] + string + closer[0]


def _times_in_quotes(string: str, text: str) -> int:
    # Where the closing quote is lost, a bracket at the string's end may be a piece of the markup.
    is_clear = not string.rstrip().endswith((*_CLOSING_BRACKETS, '"', "'"))
    return sum(
        bool(_CLOSING_QUOTE.match(text, end) or (is_clear and _LOST_QUOTE.match(text, end)))
        for start, end in _copies(string, text)
        if _OPENING_QUOTE.search(text[max(start - 3, 0) : start + 1])
    )


def _copies(string: str, text: str) -> Iterator[tuple[int, int]]:
    start = text.find(string)
    while start >= 0:
        yield start, start + len(string)
        start = text.find(string, start + 1)


def _unescaped(text: str) -> str:
    """The text with JSON's escapes decoded. A backslash that begins none matches no string."""

    def decode(found: re.Match[str]) -> str:
        try:
            return "'" if found[0] == "\\'" else str(json.loads(f'"{found[0]}"'))
        except ValueError:
            return _INVALID_ESCAPE

    return _ESCAPE.sub(decode, text)

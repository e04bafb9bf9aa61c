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

# Characters that some format uses as markup are no words. Any other punctuation is one.
_WORD = re.compile(r"""\w+|[^\w\s{}\[\]()<>/\\|"'`,:=]""")
_ESCAPED_SPACE = re.compile(r"\\+[nrtbf]")
_UNICODE_ESCAPES = re.compile(r"(?:\\+u[0-9a-fA-F]{4})+")
_WRAPPERS = frozenset({"json", "arguments", "args", "parameters", "params", "input"})

_ESCAPE = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\.", re.DOTALL)
_INVALID_ESCAPE = "\0"
_ARGUMENTS_AS_STRING = re.compile(r'"\{(?:\s|\\n)*\\"')
_END_OF_THAT_STRING = re.compile(r'(?<=\})"(?=\s*(?:[}<]|\Z))')

_EMPTY_STRING = re.compile(r'[:,\[]\s*\\?"\\?"[\s,}\]]')
_OPENING_QUOTE = re.compile(r"""[:,\[\s]["'].\Z|": [^\s"']\Z""", re.DOTALL)
# A second quote before the next word would show that the first one was a part of the string.
_CLOSING_QUOTE = re.compile(r"""["'](?:,\s*"|[^\w"]+"?\w|[^\w"]*\Z)""")
_LOST_QUOTE = re.compile(r""",\s*"\w+":|[}\]]+\s*(?:<[/|｜]|\Z)""")
_OPENING_TAG = re.compile(r"[^<>]*>\n?\Z")
_CLOSING_TAG = re.compile(r"\n?<[/|][^<>]{0,4}")
_CLOSING_BRACKETS = ("}", "]", ">")


def says_the_same(first: str, second: str, calls: Sequence[tuple[str, str]]) -> bool:
    """`first` and `second` are the attempts' texts. `calls` are the second's names and JSON."""
    strings = [text for _, arguments in calls for text in _strings(json.loads(arguments))]
    if "" in strings and not _EMPTY_STRING.search(first):
        return False  # the grammar's cheapest way to fill a parameter
    if _goes_on_from(first.strip(), second, strings):
        return True
    written = _words(first)
    delivered = _words(" ".join(f"{name} {arguments}" for name, arguments in calls))
    remaining = iter(written)
    is_nothing_added = all(word in remaining for word in delivered)
    is_nothing_lost = _WRAPPERS.issuperset(Counter(written) - Counter(_words(second)))
    return is_nothing_added and is_nothing_lost and _has_strings(first, second, strings)


def _goes_on_from(first: str, second: str, strings: list[str]) -> bool:
    """A bracket with which the first attempt closed its call must not end up inside a string."""
    is_swallowed = first.endswith(_CLOSING_BRACKETS) and any(first[-1] in each for each in strings)
    return first in second and not is_swallowed


def _words(text: str) -> list[str]:
    """The words of a text, however it is escaped, and however it spells its constants."""
    text = _UNICODE_ESCAPES.sub(lambda found: _unescaped(re.sub(r"\\+", r"\\", found[0])), text)
    words = _WORD.findall(_ESCAPED_SPACE.sub(" ", text).lower())
    return ["null" if word == "none" else word for word in words]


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

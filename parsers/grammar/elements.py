"""The pieces of xgrammar's structural tags that turns are built from, as plain JSON."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from parsers.conversation import AnswerPattern
from parsers.markers import as_text
from parsers.vocabulary import Vocabulary

Element: TypeAlias = dict[str, Any]

# Every run of whitespace has a bound, because a small model that may write spaces for ever does.
NEWLINES: Element = {"type": "regex", "pattern": r"\n{0,2}"}
WHITESPACE: Element = {"type": "regex", "pattern": r"[ \t\r\n]{0,8}"}

_MARKER = re.compile("([\ud800-\udfff])")
_FOUND: WeakKeyDictionary[Vocabulary, dict[str, list[int]]] = WeakKeyDictionary()
_LAST_TOKENS: WeakKeyDictionary[Vocabulary, dict[object, dict[str, list[int]]]] = (
    WeakKeyDictionary()
)


def const(text: str) -> Element:
    return {"type": "const_string", "value": text}


def token(id: int) -> Element:
    return {"type": "token", "token": id}


def regex(pattern: str) -> Element:
    return {"type": "regex", "pattern": pattern}


def sequence(*elements: Element | None) -> Element:
    """The elements in order, leaving out any None."""
    present = [element for element in elements if element]
    if len(present) <= 1:
        return present[0] if present else const("")
    return {"type": "sequence", "elements": present}


def either(*elements: Element | None) -> Element:
    """One of the elements, leaving out any None."""
    present = [element for element in elements if element]
    return present[0] if len(present) == 1 else {"type": "or", "elements": present}


def optional(element: Element | None) -> Element | None:
    return element and {"type": "optional", "content": element}


def star(element: Element) -> Element:
    return {"type": "star", "content": element}


def plus(element: Element) -> Element:
    return {"type": "plus", "content": element}


def text_without(*excluded: str) -> Element:
    return {"type": "any_text", "excludes": excluded}


def matching(pattern: AnswerPattern) -> Element:
    match pattern:
        case {"regex": source}:
            return regex(source)
        case {"grammar": source}:
            return {"type": "grammar", "grammar": source}
    return either(*map(const, pattern["choice"]))


def _one_of(tokens: list[int]) -> Element:
    return either(*map(token, tokens))


class Alphabet:
    """The elements that depend on a vocabulary's token ids."""

    def __init__(self, vocabulary: Vocabulary, markers: Iterable[int]) -> None:
        """`markers` are the format's own tokens. A word that was added is an ordinary token."""
        self.vocabulary = vocabulary
        self.markers = frozenset(markers)
        self.added = sorted(self.markers | vocabulary.controls)

    def has_token(self, marker: str) -> bool:
        return as_text(marker) in self.vocabulary.markers

    def markup(self, text: str) -> Element | None:
        """A format's own markup. Its markers are named by id, if they have one."""
        ids = self.vocabulary.markers
        parts = [as_text(part) for part in _MARKER.split(text) if part]
        elements = [token(ids[p]) if p in ids else const(p) for p in parts]
        return sequence(*elements) if elements else None

    def prose(self) -> Element:
        """Any ordinary tokens: none of the format's markers, and no control token."""
        return {"type": "any_tokens", "exclude_tokens": self.added}

    def prose_without_tag(self, name: str) -> Element:
        """Ordinary tokens, but not `<`, the name and `=` in a row."""
        if not (words := self.tokens_like(name)):
            return self.prose()
        no_bracket = self.token_but(*self.tokens_like(".*<"))
        no_equals = self.token_but(*self.tokens_like("=.*"))
        harmless = either(sequence(no_bracket, _one_of(words)), sequence(_one_of(words), no_equals))
        return star(either(self.token_but(*words), harmless))

    def token_but(self, *excluded: int) -> Element:
        """One ordinary token."""
        return {"type": "exclude_token", "exclude_tokens": [*self.added, *excluded]}

    def visible_token(self) -> Element:
        """One ordinary token that is not all whitespace."""
        return self.token_but(*self.tokens_like(r"\s+"))

    def start_of_answer(self, has_tools: bool) -> Element:
        """The first visible token of an answer. With tools, enough tokens to rule out a call.

        The reader takes `{"name": "x", "arguments"` for a call that has lost its opener.
        """
        if not has_tools:
            return self.visible_token()
        patterns = (r"\s?\{\s{0,2}[\"']?", r"\s{1,4}|\s?[\"']", "name", r"[\"'],\s?[\"']?")
        braces, spaces, name, commas = map(self.tokens_like, patterns)
        arguments = self.tokens_like("arguments|parameters")
        space = star(_one_of(spaces))
        no_comma = {"type": "any_tokens", "exclude_tokens": [*self.added, *commas]}
        second_key = sequence(_one_of(commas), space, self.token_but(*spaces, *arguments))
        after_name = either(second_key, _one_of(self.tokens_like(r".{0,2}\}\s?")))
        named = sequence(_one_of(name), no_comma, after_name) if name and commas else None
        members = either(self.token_but(*spaces, *name), named)
        other_start = self.token_but(*self.tokens_like(r"\s+"), *braces)
        return either(other_start, sequence(_one_of(braces), space, members))

    def last_tokens(self, texts: tuple[str, ...], barred: str) -> dict[str, list[int]]:
        """The ordinary tokens that finish spelling one of these texts, by the part before them.

        After that text, such a token holds none of the `barred` characters.
        """
        known = _LAST_TOKENS.setdefault(self.vocabulary, {})
        if (texts, barred) not in known:
            cuts = [(text[:at], text[at:]) for text in texts for at in range(1, len(text))]
            ends = "|".join(re.escape(end) for _, end in cuts)
            tokens = self.tokens_like(f"(?:{ends}).*") if cuts else ()
            found = defaultdict(list)
            for token in sorted({*tokens} - {*self.vocabulary.markers.values()}):
                piece = self.vocabulary.piece(token).decode(errors="replace")
                for stem, end in cuts:
                    if piece.startswith(end) and {*barred}.isdisjoint(piece[len(end) :]):
                        found[stem].append(token)
            known[texts, barred] = found
        return known[texts, barred]

    def tokens_like(self, pattern: str) -> list[int]:
        """The tokens whose whole text matches. The vocabulary is searched once for each pattern."""
        known = _FOUND.setdefault(self.vocabulary, {})
        if pattern not in known:
            matches, piece = re.compile(pattern, re.DOTALL).fullmatch, self.vocabulary.piece
            tokens = range(len(self.vocabulary))
            known[pattern] = [t for t in tokens if matches(piece(t).decode(errors="replace"))]
        return known[pattern]

"""Prints a grammar's elements as GBNF, for llama.cpp.

GBNF has no sets of tokens, and its character rules match a marker by its spelling. So free text
becomes an automaton that avoids the markers' spellings, and other control tokens are banned.

llama.cpp fails a request, and older builds exit, if a grammar allows no token or allows one that it
then cannot accept. Every grammar is checked for both, and a client's part of it for ambiguity.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

from parsers.conversation import Requirements, Tool
from parsers.grammar.ambiguity import AmbiguityCheck, can_be_ambiguous
from parsers.grammar.arguments import callable_tools
from parsers.grammar.bnf import (
    Bnf,
    Characters,
    GbnfError,
    Place,
    Places,
    Row,
    Symbol,
    Token,
    spelling,
)
from parsers.grammar.ebnf import Ebnf
from parsers.grammar.elements import Alphabet, Element, matching, regex, text_without
from parsers.grammar.notation import read_ebnf, read_regex
from parsers.grammar.values import JsonValues
from parsers.schemas.tool import ToolSchema
from parsers.vocabulary import Vocabulary

_BLANK = r"\s\x1c-\x1f\x85\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
_GAP = r"""\s"'"""
_BYTE_TOKENS: WeakKeyDictionary[Vocabulary, dict[int, int]] = WeakKeyDictionary()


class Gbnf(NamedTuple):
    text: str
    banned: list[int]  # tokens that the text would let through, and that a request has to rule out


class TextAlphabet(Alphabet):
    """Says in characters what `Alphabet` says in sets of ordinary tokens."""

    def prose_without_tag(self, name: str) -> Element:
        return text_without(f"<{name}=")

    def last_tokens(self, texts: tuple[str, ...], barred: str) -> dict[str, list[int]]:
        return {}  # the automaton for free text lets a marker be spelled

    def start_of_answer(self, has_tools: bool) -> Element:
        if not has_tools:
            return regex(f"[^{_BLANK}]")
        gap, name, arguments = f"[{_GAP}]{{0,8}}", _other_than("name"), _other_than("arg", "param")
        named = rf"""name(?:[^"']|["'][^,}}<\[]*(?:[}}<\[]|,{gap}(?:{arguments})))"""
        return regex(rf"[^{_BLANK}{{]|\{{{gap}(?:{name}|{named})")


def _other_than(*words: str) -> str:
    """A pattern for the start of a key, as far as it takes to differ from these words."""
    first = f"[^{_GAP}{''.join(word[0] for word in words)}]"
    later = (f"{word[:at]}[^{word[at]}]" for word in words for at in range(1, len(word)))
    return "|".join([first, *later])


def to_gbnf(
    element: Element, alphabet: TextAlphabet, stops: Collection[int], written: Sequence[int]
) -> Gbnf:
    """The grammar of what can follow the tokens already `written`. Raises `GbnfError`."""
    with _within_the_stack():
        return _Printer(alphabet, stops).print(element, written)


def without_ambiguity(requirements: Requirements, alphabet: TextAlphabet) -> Requirements:
    """Raises `GbnfError` for a constraint or a strict schema that would hang llama.cpp.

    A tool that is not strict was promised no schema. If its own is such, it takes any object.
    """
    ambiguity = AmbiguityCheck()

    def check(element: Element) -> None:
        with _within_the_stack():
            ambiguity.check(*_Printer(alphabet, ()).rules(element))

    def checked(tool: Tool) -> Tool:
        function = tool["function"]
        try:
            if can_be_ambiguous(schema := function.get("parameters")):
                check(_outline(schema))
        except GbnfError as why:
            if requirements.strict or function.get("strict"):
                raise GbnfError(f"in the tool {function['name']}, {why}") from None
            return {**tool, "function": {**function, "parameters": {"type": "object"}}}
        return tool

    if requirements.answer_pattern is not None:
        check(matching(requirements.answer_pattern))
    elif can_be_ambiguous(requirements.answer_schema):
        check(_outline(requirements.answer_schema))
    names = callable_tools(requirements)
    tools = [checked(t) if t["function"]["name"] in names else t for t in requirements.tools]
    return replace(requirements, tools=tools)


def _outline(schema: object) -> Element:
    """A schema's JSON, with keys in any number. That is no less ambiguous, and far smaller."""
    values = JsonValues(ebnf := Ebnf(tracks_keys=False), root := ToolSchema(schema))
    return ebnf.element(values.of([root.schema]) or values.anything())


@contextmanager
def _within_the_stack() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise GbnfError("it is nested too deeply") from None


class _Printer:
    def __init__(self, alphabet: TextAlphabet, stops: Collection[int]) -> None:
        self._vocabulary, self._bnf = alphabet.vocabulary, Bnf()
        self._added = alphabet.added
        self._stops = sorted({*stops} & {*self._vocabulary.markers.values()})
        self._markers = sorted(alphabet.markers - {*stops})
        self._byte_tokens = _byte_tokens(self._vocabulary)
        self._known: dict[str | frozenset[str], Row] = {}
        self._alone: dict[str, Token] = {}  # the characters whose own tokens the grammar names

    def rules(self, element: Element) -> tuple[Bnf, int]:
        """The rules, and the one that they start from."""
        # llama.cpp allows its own end tokens wherever a grammar may end. Ours may be others.
        end = self._bnf.rule((), *((Token(stop),) for stop in self._stops))
        root = self._bnf.rule((*self._row(element), end))
        self._bnf.check_recursion()
        return self._bnf, root

    def print(self, element: Element, written: Sequence[int]) -> Gbnf:
        bnf, root = self.rules(element)
        if written:
            tokens = ((token, self._vocabulary.piece(token)) for token in written)
            if not (rows := bnf.after([(root,)], tokens)):
                raise GbnfError("the start of the answer does not fit it")
            root = bnf.rule(*rows)
        places = bnf.places()
        named = [token for token in (*self._markers, *self._stops) if Token(token) in places]
        self._prevent_straddling(named, places)
        spell = cache(self._spell)
        bodies = (" | ".join(" ".join(map(spell, row)) or '""' for row in r) for r in bnf.rules)
        rules = "".join(f"r{number} ::= {body}\n" for number, body in enumerate(bodies))
        text = f"root ::= r{root}\n" + rules.replace('" "', "")  # joins characters into strings
        return Gbnf(text, [token for token in self._added if token not in named])

    def _row(self, element: Element) -> Row:
        bnf = self._bnf
        match element:
            case {"type": "const_string", "value": text}:
                return spelling(text)
            case {"type": "token", "token": token}:
                return (Token(token),)
            case {"type": "regex", "pattern": pattern}:
                return read_regex(bnf, pattern)
            case {"type": "grammar", "grammar": source}:
                if source not in self._known:
                    self._known[source] = read_ebnf(bnf, source, self._text, self._markers)
                return self._known[source]
            case {"type": "any_text" | "any_tokens"}:
                return self._text(element.get("excludes", ()))
            case {"type": "sequence", "elements": elements}:
                return tuple(symbol for each in elements for symbol in self._row(each))
            case {"type": "or", "elements": elements}:
                return bnf.either([*map(self._row, elements)])
        least, most = {"optional": (0, 1), "star": (0, None), "plus": (1, None)}[element["type"]]
        return bnf.repeat(self._row(element["content"]), least, most)

    def _text(self, excluded: Iterable[str]) -> Row:
        """Free text. It may spell a marker only if the last character is a token by itself.

        A marker's first character is left out of what is avoided, since another rule may match it.
        """
        known = [self._vocabulary.decode([each]) for each in (*self._markers, *self._stops)]
        added = self._vocabulary.markers  # the others are banned, and may be thousands
        key = frozenset(each for each in excluded if each in known or each not in added)
        if key not in self._known:
            tails = [marker[1:] for marker in known]
            endings = {tail: self._token_of(tail[-1]) for tail in tails if tail}
            self._known[key] = self._bnf.text_without(dict.fromkeys(key) | endings)
        return self._known[key]

    def _token_of(self, character: str) -> Token | None:
        if character.isascii() and ord(character) in self._byte_tokens:
            return self._alone.setdefault(character, Token(self._byte_tokens[ord(character)]))
        return None

    def _prevent_straddling(self, markers: list[int], places: Places) -> None:
        """Keep llama.cpp from matching one token against two rules.

        Given `"<" <[id]>`, it lets the token `<tool_call>` through, by its first character and then
        by its id, and fails to accept it. There the `<` has to be a token by itself.
        """
        bnf = self._bnf
        firsts: dict[tuple[Place, Characters], set[str]] = defaultdict(set)
        for marker in markers:
            text = self._vocabulary.decode([marker])
            for place, characters in bnf.straddles(text, Token(marker), places):
                firsts[place, characters].add(text[0])
        for ((rule, index, at), characters), alone in firsts.items():
            others = characters.but(alone)
            rows: list[Row] = [(each,) for each in map(self._token_of, sorted(alone)) if each]
            split = bnf.rule(*rows, (others,)) if others or not rows else bnf.rule(*rows)
            row = bnf.rules[rule][index]
            bnf.rules[rule][index] = (*row[:at], split, *row[at + 1 :])

    def _spell(self, symbol: Symbol) -> str:
        if isinstance(symbol, int):
            return f"r{symbol}"
        if isinstance(symbol, Token):
            return f"<[{symbol.id}]>"
        ends = (chr(end).encode() for each in symbol for end in each)
        if not any(self._byte_tokens.keys() >= {*end} for end in ends):
            raise GbnfError("it asks for a character that the model cannot write")
        ranges = ["-".join(map(_escaped, dict.fromkeys(each))) for each in symbol]
        is_one = len(symbol) == 1 and symbol[0][0] == symbol[0][1]
        spelt = f'"{ranges[0]}"' if is_one else f"[{''.join(ranges)}]"
        # Newer builds match a token that the grammar names by its id alone.
        tokens = [self._spell(token) for each, token in self._alone.items() if symbol.has(each)]
        return f"({' | '.join([spelt, *tokens])})" if tokens else spelt


def _escaped(code: int) -> str:
    if code < 128:
        return chr(code) if chr(code).isalnum() else f"\\x{code:02x}"
    return f"\\U{code:08x}"


def _byte_tokens(vocabulary: Vocabulary) -> dict[int, int]:
    """The token of each byte. Of two, the later is the one that a model writes."""
    if vocabulary not in _BYTE_TOKENS:
        pieces = enumerate(map(vocabulary.piece, range(len(vocabulary))))
        _BYTE_TOKENS[vocabulary] = {piece[0]: token for token, piece in pieces if len(piece) == 1}
    return _BYTE_TOKENS[vocabulary]

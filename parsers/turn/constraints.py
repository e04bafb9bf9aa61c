"""Whether a finished answer fits the client's choices, regex or GBNF grammar.

An engine's grammar is not enough. llama.cpp takes bytes that are not UTF-8 for the characters that
they resemble, and a stop string or a dropped marker changes the text that an engine has passed.
"""

from collections.abc import Iterable, Sequence
from typing import NoReturn, TypeAlias

from parsers.conversation import AnswerPattern
from parsers.grammar.bnf import Bnf, Characters, GbnfError, Row
from parsers.grammar.notation import read_ebnf
from parsers.schemas.checks import anchored, violation
from parsers.schemas.validator import Unchecked

_STEPS = 1_000_000  # to check one answer against a grammar
_STEPS_PER_CHARACTER = 200  # on top of those; JSON's grammar takes about 10

_Item: TypeAlias = tuple[int, int, int, int]  # a rule, one of its rows, an index in it, and a frame


def mismatch(answer: str, pattern: AnswerPattern, is_cut: bool = False) -> str | None:
    """How an answer fails a pattern, or None if it matches. Raises `Unchecked`."""
    match pattern:
        case {"regex": str(source)}:
            return violation(answer, anchored(source)) and "it does not match the regex"
        case {"grammar": str(source)}:
            return _grammar_mismatch(answer, source, is_cut)
    return None if answer in pattern["choice"] else "it is not one of the choices"


def _grammar_mismatch(answer: str, source: str, is_cut: bool) -> str | None:
    try:
        root = read_ebnf(bnf := Bnf(), source, _no_macros, ())
    except (GbnfError, RecursionError):  # as for xgrammar's extensions, which only it can enforce
        if "\ufffd" in answer:
            return "it has bytes that are not UTF-8"
        return "it may be incomplete" if is_cut else None
    fits = _derives(bnf.rules, bnf.rule(root), answer)
    return None if fits else "it does not match the grammar"


def _no_macros(_: Iterable[str]) -> NoReturn:
    raise GbnfError("it has a macro")


def _derives(rules: Sequence[Sequence[Row]], root: int, text: str) -> bool:
    """Earley's recogniser, which takes left recursion and ambiguity as xgrammar does.

    A *frame* holds the items that wait for one rule, begun at one place in the text. A rule at the
    end of a row shares that row's frame, so that a repeat costs the same for each character.
    """
    frames: list[set[_Item]] = [set()]
    items = [(root, 0, 0, 0)]
    steps = _STEPS + _STEPS_PER_CHARACTER * len(text)
    for character in (*text, ""):
        waiting, items, seen = items, [], set[_Item]()
        begun: dict[int, int] = {}  # the frame of each rule that begins here
        ended: set[int] = set()  # the frames whose rules end here
        while waiting:
            if (steps := steps - 1) < 0:
                raise Unchecked("the grammar has too many ways to read it")
            if (item := waiting.pop()) in seen:
                continue
            seen.add(item)
            rule, index, at, frame = item
            row, after = rules[rule][index], (rule, index, at + 1, frame)
            if at == len(row):
                if frame not in ended:
                    ended.add(frame)
                    waiting += frames[frame]
            elif isinstance(symbol := row[at], Characters):
                if character and symbol.has(character):
                    items.append(after)
            elif isinstance(symbol, int):
                if at + 1 < len(row):
                    if (frame := begun.setdefault(symbol, len(frames))) == len(frames):
                        frames.append(set())
                    frames[frame].add(after)
                    if frame in ended:  # the rule has already matched the empty text
                        waiting.append(after)
                waiting += [(symbol, each, 0, frame) for each in range(len(rules[symbol]))]
    return 0 in ended

"""A choice, a regex or a grammar is checked as xgrammar enforces it, and at a bounded cost."""

import itertools
import json
import random

import pytest
import xgrammar

from parsers.grammar.elements import matching
from parsers.schemas.checks import pattern_flaw
from parsers.schemas.validator import Unchecked
from parsers.turn.constraints import mismatch

LETTERS = 'ab1-"é\n'
GRAMMARS = [
    'root ::= ("- " | "a") [^\\n]+ "\\n"',
    'root ::= root "-" term | term\nterm ::= [ab1]{1,2}',
    'root ::= "a" root* "b" | [^ab]',
    'root ::= gap gap "é" gap\ngap ::= "\\n"? | "" # a comment',
    'root ::= ([a-z]+ "-"?)+',
]
TEXTS = ["".join(each) for n in range(5) for each in itertools.product(LETTERS, repeat=n)]


def enforced(pattern, texts):
    """Those of the texts that the engine's grammar would let a model write."""
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]), max_threads=1)
    tag = json.dumps({"type": "structural_tag", "format": matching(pattern)})
    matcher = xgrammar.GrammarMatcher(compiler.compile_structural_tag(tag))

    def allows(text):
        matcher.reset()
        return matcher.accept_string(text) and matcher.is_completed()

    return [*filter(allows, texts)]


def checked(pattern, texts):
    assert pattern_flaw(pattern) is None
    return [text for text in texts if not mismatch(text, pattern)]


@pytest.mark.parametrize(
    "pattern",
    [
        {"choice": ["a", "ab", 'é"\n', "-1"]},
        *({"regex": each} for each in (r"a|b1", r"^\d+$", r"\w+-\W", ".b.", r"[^a-]{2}\s?")),
        *({"grammar": each} for each in GRAMMARS),
    ],
    ids=str,
)
def test_the_check_and_the_engine_agree_on_every_short_text(pattern):
    assert checked(pattern, TEXTS) == enforced(pattern, TEXTS) != []


@pytest.mark.parametrize("seed", range(40))
def test_they_agree_on_random_grammars(seed):
    chance, names = random.Random(seed), ["root", "x", "y"]

    def row():
        symbols = chance.choices([*names, '"a"', '"b"', '"ab"', "[ab]"], k=chance.randint(1, 3))
        return " ".join(each + chance.choice(["", "", "", "?", "*", "+"]) for each in symbols)

    ends = ['"a"', '"b"', '""']
    source = "\n".join(f"{name} ::= {row()} | {chance.choice(ends)}" for name in names)
    texts = ["".join(each) for n in range(6) for each in itertools.product("ab", repeat=n)]
    assert checked({"grammar": source}, texts) == enforced({"grammar": source}, texts), source


def test_bytes_that_only_resemble_a_character_break_a_grammar():
    overlong = b"caf\xe0\x83\xa9".decode(errors="replace")
    assert mismatch(overlong, {"grammar": 'root ::= "café"'}) == "it does not match the grammar"
    assert mismatch("café", {"grammar": 'root ::= "café"'}) is None


def test_a_grammar_that_only_xgrammar_reads_is_trusted_for_a_whole_and_readable_answer():
    pattern = {"grammar": 'root ::= word "!"\nword ::= [a-zé]+ (= "!")'}
    assert mismatch("café!", pattern) is None
    assert "UTF-8" in mismatch("caf\ufffd!", pattern)
    assert "incomplete" in mismatch("café", pattern, is_cut=True)


def test_a_long_answer_is_checked_unless_its_readings_multiply():
    lines = "- a line\n" * 3_000
    assert mismatch(lines, {"grammar": 'root ::= ("- " [^\\n]+ "\\n")+'}) is None
    with pytest.raises(Unchecked, match="too many ways"):
        mismatch("a" * 400, {"grammar": 'root ::= root root "a" | "a" | ""'})


@pytest.mark.parametrize(
    ("kind", "value", "words"),
    [
        ("choice", ["wet", " "], "blank"),
        ("choice", ["\nwet"], "newline"),
        ("choice", ["wet"] * 50_000, "limit"),
        ("regex", "a)(b", "invalid"),
        ("regex", "a\0", "NUL"),
        ("grammar", 'start: "a"', "not Lark"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_pattern_that_cannot_be_used_says_why(kind, value, words):
    assert words in pattern_flaw({kind: value})

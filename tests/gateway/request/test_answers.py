"""A choice, regex or grammar is checked as xgrammar enforces it, and at a bounded cost."""

import itertools
import json
import random

import pytest
import xgrammar

from gateway import limits
from gateway.request.answers import mismatch, pattern_flaw
from gateway.request.bounded_validator import Unchecked
from parsers.grammar.elements import matching

LETTERS = 'ab1-"é\n'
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
        {"grammar": 'root ::= word "a"\nword ::= [a-z]+'},
        {"grammar": 'root ::= root "-" root | "1"'},
        {"grammar": '# A comment.\nroot ::= "" | "a" root # Another.\n  | "\\u00e9\\n" [^a\\-]?'},
        {"grammar": 'root ::= gap gap "\\"" [-1]{1, 2} gap\ngap ::= ("\\x61" | "") [\\n]*'},
    ],
    ids=str,
)
def test_the_check_and_the_engine_agree_on_every_short_text(pattern):
    assert checked(pattern, TEXTS) == enforced(pattern, TEXTS) != []


def test_they_agree_on_random_grammars():
    chance, texts = random.Random(0), [text for text in TEXTS if {*text} <= {*"ab1"}]

    def expression(depth):
        def term():
            nested = [f"({expression(depth - 1)})"] if depth else []
            atom = chance.choice(['"a"', '"b1"', '""', "[ab]", "[^a]", "root", "other", *nested])
            return atom + chance.choice(["", "", "", "?", "*", "+", "{2}", "{0,2}"])

        branches = range(chance.randint(1, 2))
        return " | ".join(" ".join(term() for _ in range(chance.randint(1, 3))) for _ in branches)

    for _ in range(20):
        pattern = {"grammar": f'root ::= "1" | {expression(1)}\nother ::= "b" | {expression(1)}'}
        assert checked(pattern, texts) == enforced(pattern, texts), pattern


@pytest.mark.parametrize("rule", ["[a-z]*", '[a-z] root | ""', 'root [a-z] | ""'])
def test_a_long_answer_is_checked_however_the_grammar_repeats(rule):
    assert not mismatch("x" * 20_000, {"grammar": f"root ::= {rule}"})


def test_an_answer_with_too_many_readings_is_unchecked(monkeypatch):
    monkeypatch.setattr(limits, "SCHEMA_CHECK_SECONDS", 0.05)
    with pytest.raises(Unchecked, match="took more than"):
        mismatch("x" * 5000, {"grammar": 'root ::= root root root | "x" | ""'})


@pytest.mark.parametrize(
    ("kind", "value", "words"),
    [
        ("choice", ["wet", " "], "blank"),
        ("choice", ["\nwet"], "newline"),
        ("choice", ["wet"] * 50_000, "limit"),
        ("regex", "a)(b", "invalid"),
        ("regex", "a\0", "NUL"),
        ("grammar", 'start: "a"', "not Lark"),
        ("grammar", 'main ::= "a"', "no rule named 'root'"),
        ("grammar", "root ::= word", "no rule named 'word'"),
        ("grammar", 'root ::= "a"\nroot ::= "b"', "two rules"),
        ("grammar", '"a" root ::= "b"', "begin with a rule"),
        ("grammar", 'root ::= "a"\nnext ::= Token(5)', "line 2"),
        ("grammar", 'root ::= ("a"', "not closed"),
        ("grammar", 'root ::= "a")', "stray )"),
        ("grammar", "root ::= *", "stray *"),
        ("grammar", 'root ::= "a"{3,2}', "wrong way"),
        ("grammar", 'root ::= ("a"{9999}){9999}', "repeats too much"),
        ("grammar", "root ::= " + "(" * 9999, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_pattern_that_cannot_be_used_says_why(kind, value, words):
    assert words in pattern_flaw({kind: value})

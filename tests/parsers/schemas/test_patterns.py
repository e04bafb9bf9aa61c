"""A choice or a regex is checked as xgrammar enforces it, and at a bounded cost."""

import itertools
import json

import pytest
import xgrammar

from parsers.grammar.elements import matching
from parsers.schemas.checks import mismatch, pattern_flaw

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
    ],
    ids=str,
)
def test_the_check_and_the_engine_agree_on_every_short_text(pattern):
    assert checked(pattern, TEXTS) == enforced(pattern, TEXTS) != []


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

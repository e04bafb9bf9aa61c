"""What the reader takes as a string between tags, the grammar lets a model write."""

import functools
import random
from functools import partial

import pytest
import xgrammar

from parsers.conversation import Requirements
from parsers.markers import as_text
from parsers.position import Position
from parsers.registry import FORMATS, stop_tokens, turn_gbnf, turn_grammar
from tests.parsers.fitting.families import Family, family
from tests.parsers.folding import vocabulary
from tests.parsers.grammar.matching import compiler_for
from tests.support.turns import tool

# With `anyOf` in its schema, a tool's strings are matched by their bytes in every format.
TOOLS = [tool("note", text={"type": "string"}, rank={"anyOf": [{"type": "integer"}]})]
TOOLS[0]["function"]["parameters"]["required"] = ["text", "rank"]
REQUIRED = Requirements(TOOLS, "required")
PLAIN_TAGS = ["minimax_m2", "laguna", "muse", "mimo"]
MARKERS = ["deepseek_v4", "glm", "gemma4", "kimi_k3", "minimax_m3", "minimax_m2", "hunyuan"]


@functools.cache
def served(name):
    if name in FORMATS:
        return Family(FORMATS[name].description, vocabulary(name), None)
    return family(name)


@functools.cache
def compiled(name):
    format, words = served(name).format, served(name).words
    tag = turn_grammar(format, words, REQUIRED, Position.ANSWER)
    return compiler_for(words, stop_tokens(format, words)).compile_structural_tag(tag)


def call_with(name, value):
    """The tokens of a call whose string has these tokens."""
    text = served(name).text(calls=[("note", {"text": "@", "rank": 1})])
    before, after = map(served(name).words.encode, text.split("@"))
    return [*before, *value, *after]


def allowed_part(name, tokens):
    matcher = xgrammar.GrammarMatcher(compiled(name))
    return next((tokens[:at] for at, t in enumerate(tokens) if not matcher.accept_token(t)), tokens)


def assert_can_be_written(name, text, value=None):
    tokens = call_with(name, value or served(name).words.encode_text(text))
    assert served(name).read(tokens, TOOLS).calls == [("note", {"text": text, "rank": 1})]
    assert allowed_part(name, tokens) == tokens, text


def tags_of(name):
    return [*map(as_text, served(name).format.marked().calls.tags())]


@pytest.mark.parametrize("name", MARKERS)
def test_a_marker_can_be_spelled_in_ordinary_tokens_and_not_written_as_its_own(name):
    words = served(name).words
    for marker in (tag for tag in tags_of(name) if tag in words.markers):
        for text in (marker, f"a{marker}\n{marker}b", f'"{marker}", {marker}'):
            assert_can_be_written(name, text)
        tokens = call_with(name, words.encode(f"a{marker}b"))
        assert allowed_part(name, tokens) != tokens


def test_qwen_s_markers_can_begin_a_line():
    pieces = ("a\n<tool_call>", "\nb\n</tool_call>")
    value = [token for each in pieces for token in vocabulary("qwen3_xml").encode_text(each)]
    assert_can_be_written("qwen3_xml", "".join(pieces), value)


@pytest.mark.parametrize("name", PLAIN_TAGS)
def test_a_plain_tag_can_be_quoted(name):
    chance, tags = random.Random(name), tags_of(name)
    forms = ("`{}`", "'{}'", 'x = "{}"', "`a {} b {} c`", "'{} \" {}'", "\n```\n{}\nb\n{}\n```\n")
    for _ in range(40):
        parts = (
            chance.choice(forms).format(*chance.choices(tags, k=2))
            for _ in range(chance.randint(1, 3))
        )
        text = "See " + " and\n".join(parts)
        if served(name).read(call_with(name, served(name).words.encode_text(text)), TOOLS).calls:
            assert_can_be_written(name, text)
    for tag in tags:
        assert_can_be_written(name, f"End with `{tag}`.")


@pytest.mark.parametrize("name", PLAIN_TAGS)
@pytest.mark.parametrize("text", ["plain", "it's", 'say "hi"', "```\ncode\n```", "```"])
def test_a_closer_that_a_tag_follows_ends_the_value_whatever_quotes_came_before(name, text):
    words, closer = served(name).words, served(name).format.calls.parameter.split("{value}")[1]
    opener = served(name).format.calls.parameter.split("{key}")[0]
    # The model goes on with a key that does not exist, or leaves a required one out.
    for others in ({"other": 1}, {}):
        whole = served(name).text(calls=[("note", {"text": text, **others})])
        allowed = words.decode(allowed_part(name, words.encode(whole)))
        assert text in allowed
        assert (whole[: whole.index(text + closer)] + text + closer + opener).startswith(allowed)


@pytest.mark.parametrize("text", ["plain", "a < b\n", "</param></function>", "a[b[0]]>1 & 2"])
def test_a_cdata_section_can_hold_any_tag(text):
    turn = served("minicpm5").text(calls=[("note", {"text": text, "rank": 1})])
    tokens = served("minicpm5").words.encode(turn)
    assert served("minicpm5").read(tokens, TOOLS).calls == [("note", {"text": text, "rank": 1})]
    assert allowed_part("minicpm5", tokens) == tokens


@pytest.mark.parametrize("name", ["minimax_m2", "kimi_k3"])
def test_llama_cpp_s_grammar_allows_them_too(name):
    format, words = served(name).format, served(name).words
    spelled = [(tag[:-1], tag[-1]) for tag in tags_of(name)]
    value = [t for a, b in spelled for each in (f"`{a}", b, "` ") for t in words.encode_text(each)]
    after = partial(turn_gbnf, format, words, REQUIRED, Position.ANSWER, ())
    assert after(call_with(name, value)[:-1]).text

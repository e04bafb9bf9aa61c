"""What is printed for llama.cpp. `test_real_gbnf.py` runs it on a real server."""

from functools import partial

import pytest

from parsers.conversation import Requirements
from parsers.grammar.bnf import GbnfError
from parsers.position import Position
from parsers.registry import turn_gbnf
from tests.parsers.fitting.families import TEMPLATES, family
from tests.parsers.folding import syntax, vocabulary
from tests.parsers.grammar.matching import start
from tests.support import turns
from tests.support.checkpoints import FORMATS


def fits(format, requirements, position, tokens):
    """Whether the GBNF lets a turn begin with these tokens."""
    after = partial(turn_gbnf, syntax(format), vocabulary(format), requirements, position, ())
    try:
        after(tokens)
    except GbnfError as error:
        assert "does not fit" in str(error)
        return False
    return not {*tokens} & {*after().banned}


def answers(text, requirements=None, **pattern):
    words = vocabulary("qwen3")
    requirements = requirements or Requirements(answer_pattern=pattern)
    return fits("qwen3", requirements, Position.ANSWER, words.encode(f"{text}<|im_end|>"))


@pytest.mark.parametrize("format", FORMATS)
def test_a_sound_turn_fits(format):
    calls = [("get_weather", {"city": "Tromsø <🦦>"})] * (1 if format == "harmony" else 2)
    tokens = turns.turn(format, "a < b", "", calls)
    assert fits(format, Requirements(turns.TOOLS, "required"), start(format), tokens)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_sound_turn_fits_in_a_format_that_comes_from_a_template(name):
    served, requirements = family(name), Requirements(turns.TOOLS, "required")
    tokens = served.turn("a < b", calls=[turns.WEATHER])
    assert turn_gbnf(served.format, served.words, requirements, Position.START, (), tokens).text


@pytest.mark.parametrize(
    ("text", "is_allowed"),
    [
        ("a < b, and <b>bold</b>", True),
        ('{"name": "Oslo", "area": 454}', True),
        ('{"note": 1}', True),
        ('{"name": "get_weather", "arguments": {}}', False),
        (" \n", False),
        ("Hello</think>", False),
        ("<tool_call>Hello", False),
        ("Hello<|im_start|>", False),
    ],
)
def test_an_answer_is_visible_and_holds_no_marker_and_no_bare_call(text, is_allowed):
    assert answers(text, Requirements(turns.TOOLS, strict=True)) is is_allowed


def test_free_text_can_spell_a_marker_in_ordinary_tokens():
    words = vocabulary("qwen3")
    spelt = words.encode_text("It ends in </think>")
    assert fits("qwen3", Requirements(), Position.REASONING, [*spelt, words.markers["</think>"]])


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        ({"choice": ["a b", 'é"\\']}, 'é"\\', "ab"),
        ({"regex": r"^\d{2,3}-[^\W\d]+?\.(x|)$"}, "12-ab.", "1234-ab."),
        ({"regex": "x(a*(bc|d?){2}e{0})+"}, "xdabca", "xae"),
        ({"grammar": 'root ::= "x" ("a"? "b"* | "cd"){3,}'}, "x", "xc"),
        ({"regex": r"\x41\u00e9[\]a-c-].\s"}, "Aé-🦦\t", "Aéd🦦\t"),
        (
            {"grammar": 'root ::= "(" in_ner{ 1, 2 } ")" # two\nin_ner ::= [^()]\n | root'},
            "(a(b))",
            "()",
        ),
        ({"grammar": r'root ::= ("\"#" | "\U0001F9A6" | )  . "\n"?'}, '"#!', '"!'),
    ],
)
def test_a_clients_pattern_keeps_its_meaning(pattern, good, bad):
    assert answers(good, **pattern) and not answers(bad, **pattern)


def test_a_schemas_pattern_may_repeat_something_that_can_be_empty():
    requirements = Requirements(answer_schema={"type": "string", "pattern": r"^([/\w.]*)*-?$"})
    assert answers('"/a.b-"', requirements) and not answers('"a-b"', requirements)


@pytest.mark.parametrize(
    ("pattern", "why"),
    [
        ({"grammar": 'root ::= root "a" | "a"'}, "left-recursive"),
        ({"grammar": 'root ::= a root "x" | "x"\na ::= b\nb ::= ""'}, "left-recursive"),
        ({"regex": "a(|)*"}, "can be empty"),
        ({"grammar": 'root ::= a*\na ::= "a"?'}, "can be empty"),
        ({"grammar": 'root ::= "H" !<[5]>'}, '"!"'),
        ({"grammar": "root ::= <[999999]>"}, '"<"'),
        ({"grammar": "root ::= Token(151645)"}, "Token"),  # an end token
        ({"grammar": '%llguidance {}\nroot ::= "a"'}, "does not begin with a rule"),
        ({"grammar": r'root ::= "a\x00"'}, "cannot write"),
        ({"grammar": "root ::= []"}, "cannot write"),
        ({"choice": ["\ud800"]}, "cannot write"),
        ({"grammar": "root ::= [z-a]"}, "backwards"),
        ({"grammar": 'root ::= "a"{3,2}'}, "from 3 down to 2"),
        ({"grammar": 'root ::= "a"{999999999}'}, "too large"),
        ({"grammar": "root ::= " + "(" * 5000 + ")" * 5000}, "too deeply"),
        ({"grammar": 'root ::= ("a"\nother ::= "b")'}, "brackets"),
        ({"grammar": "root ::= " + "[" * 200_000}, "neither a rule nor syntax"),
        ({"grammar": 'root ::= "a"\nroot ::= "b"'}, "twice"),
        ({"grammar": 'start ::= "a"'}, "no rule named root"),
        ({"regex": r"\p{L}"}, r"\\p"),
        ({"regex": "(?=a)a"}, "lookaround"),
    ],
)
def test_what_llama_cpp_would_ignore_or_die_of_is_refused(pattern, why):
    requirements = Requirements(answer_pattern=pattern)
    with pytest.raises(GbnfError, match=why):
        turn_gbnf("qwen3", vocabulary("qwen3"), requirements, Position.ANSWER, ())


def test_the_start_of_a_marker_has_to_be_a_token_by_itself_if_the_marker_comes_next():
    words, requirements = vocabulary("qwen3"), Requirements(answer_pattern={"choice": ["a<|"]})
    text = turn_gbnf("qwen3", words, requirements, Position.ANSWER, ()).text
    assert f"<[{words.encode('<')[0]}]>" in text and r"\x3c" not in text


@pytest.mark.parametrize(("between", "is_straddled"), [("", False), ('"/"', True)])
def test_free_text_gives_up_its_bracket_only_if_a_marker_could_begin_in_it(between, is_straddled):
    words = vocabulary("qwen3")
    source = f"root ::= ExcludeToken()* {between} Token({words.markers['</think>']})"
    requirements = Requirements(answer_pattern={"grammar": source})
    text = turn_gbnf("qwen3", words, requirements, Position.ANSWER, ()).text
    assert (f"<[{words.encode('<')[0]}]>" in text) is is_straddled


def test_only_the_tokens_that_the_grammar_does_not_name_are_banned():
    words = vocabulary("qwen3")
    stop = words.markers["<|im_start|>"]
    gbnf = turn_gbnf("qwen3", words, Requirements(), Position.REASONING, [stop])
    banned = {words.decode([token]) for token in gbnf.banned}
    assert banned > {"<tool_call>", "<|fim_pad|>"}
    assert not banned & {"</think>", "<|im_end|>", "<|im_start|>"}

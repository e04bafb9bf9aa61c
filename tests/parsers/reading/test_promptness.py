"""Text is held only while it is ambiguous. Each step is some output, and all that it releases."""

import random
import re

import pytest

from parsers import CallArguments, CallEnd, CallStart, Content, Reasoning
from tests.parsers.chance import CHANCE_TOOLS, random_turn
from tests.parsers.folding import PLAIN, encode, merged, parser_for, syntax, vocabulary
from tests.support.checkpoints import FORMATS
from tests.support.turns import TOOLS, answer, opens_reasoning


def shown(events):
    """Reasoning as (text), a call as [name|arguments], and content as it is."""
    parts = []
    for event in merged(events):
        match event:
            case Reasoning():
                parts.append(f"({event.text})")
            case Content() | CallArguments():
                parts.append(event.text)
            case CallStart():
                parts.append(f"[{event.name}|")
            case CallEnd():
                parts.append("]")
    return "".join(parts)


def dsml_steps(section, space=""):
    tag = f"｜DSML｜{space}"
    return [
        ("<think>a <", "(a )"),
        (" b", "(< b)"),
        ("</think>So.", "So."),
        ("\n\n<", ""),
        ("b>", "\n\n<b>"),
        (f"\n\n<{tag}{section}>\n", ""),
        (f'<{tag}invoke name="write_file"', ""),
        (">", "[write_file|"),
        (f'\n<{tag}parameter name="path" string="true">', '{"path": "'),
        ("a.</", "a."),
        ("p>", "</p>"),
        (f"</{tag}parameter>\n", ""),
        (f"</{tag}invoke>", '"}]'),
        (f"\n</{tag}{section}>", ""),
    ]


STEPS = {
    "harmony": [
        ("<|channel|>analysis", ""),
        ("<|message|>a <", "(a <)"),
        ("\n", "(\n)"),
        ("<|end|><|start|>assistant<|channel|>commentary<|message|>So", "So"),
        ("<|end|><|start|>assistant<|channel|>commentary to=functions.get_weather", ""),
        ("<|message|>", "[get_weather|"),
        ('{"city": "Os', '{"city": "Os'),
        ('lo"}', 'lo"}'),
        ("<|end|>", "]"),
    ],
    "qwen3": [
        ("<think>\n", ""),
        ("a </", "(a </)"),
        ("\n\n", ""),
        ("b", "(\n\nb)"),
        ("\n</think>\n\n", ""),
        ("So <tool_", "So <tool_"),
        ("\n<tool_call>", ""),
        (" is a tag", "\n<tool_call> is a tag"),
        ('\n<tool_call>\n{"name": "get_weather', ""),
        ('"', "[get_weather|"),
        (', "arguments": {"city": "Os', '{"city": "Os'),
        ("\\", ""),
        ('n"}', '\\n"}'),
        ("}\n", ""),
        ("</tool_call>", "]"),
    ],
    "qwen3_xml": [
        ("<think>\nHm", "(Hm)"),
        ("\n<tool_call>\n<function=get_weather>\n</function>\n</tool_call>", ""),
        (" no", "(\n<tool_call>\n<function=get_weather>\n</function>\n</tool_call> no)"),
        ("</think>a <fun", "a "),
        ("k>", "<funk>"),
        ("\n\n<tool_call>\n<function=write_file>\n", "[write_file|"),
        ("<parameter=path>\n", ""),
        ("a\n", '{"path": "a'),
        ("b</parameter>", "\\nb"),
        (" c", "</parameter> c"),
        ("\n</parameter>\n", ""),
        ("</function>", '"'),
        ("\n</tool_call>", "}]"),
    ],
    "deepseek_r1": [
        ("<think>\na <", "(a <)"),
        ("\n</think>\n\nSo", "So"),
        ("<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get_weather", ""),
        ("\n```json\n", "[get_weather|"),
        ('{"city": "```', '{"city": "```'),
        ('"}\n```', '"}'),
        ("<｜tool▁call▁end｜>", "]"),
        ("<｜tool▁calls▁end｜>", ""),
    ],
    "deepseek_v3_1": [
        ("So <", "So <"),
        ("<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get_weather<｜tool▁sep｜>", "[get_weather|"),
        ('{"city": "Oslo",', '{"city": "Oslo"'),
        (' "unit": "c', ""),  # one of a few choices, which the schema may have to mend
        ('"}<｜tool▁call▁end｜>', ', "unit": "c"}]'),
    ],
    "deepseek_v3_2": dsml_steps("function_calls"),
    "deepseek_v4": dsml_steps("tool_calls"),
    "deepseek_v4_1": dsml_steps("calls", " "),
    PLAIN: [
        ("<thi", ""),
        ("nk>a </thin", "(a )"),
        ("g", "(</thing)"),
        ("</think>So </think", "So "),
        (" <tool_", "</think "),
        ("box", "<tool_box"),
        ('<tool_call>{"name": "get_weather", "arguments": {}}</tool_call', "[get_weather|{}"),
        (">", "]"),
    ],
}


@pytest.mark.parametrize("format", STEPS)
def test_each_step_releases_all_that_it_makes_certain(format):
    parser = parser_for(format)
    for output, released in STEPS[format]:
        assert shown(parser.feed(encode(format, output))) == released, output


@pytest.mark.parametrize("format", [*FORMATS, PLAIN])
def test_plain_words_are_released_with_the_token_that_brings_them(format):
    words = " the tide turns at six"
    for tools, calls in [((), ()), (TOOLS, ()), (TOOLS, [("write_file", {"path": "@"})])]:
        before = answer(syntax(format), "" if calls else "@", calls).partition("@")[0]
        parser = parser_for(format, tools)
        parser.feed(encode(format, before, "So"))
        for token in encode(format, words):
            [event] = parser.feed([token])
            assert event.text == vocabulary(format).decode([token])
            assert (event.start, event.end) == (parser.tokens - 1, parser.tokens)


@pytest.mark.parametrize("format", [*FORMATS, PLAIN])
def test_no_text_of_a_random_turn_waits_for_more_than_a_few_tokens(format):
    for seed in range(40):
        tokens, written = random_turn(format, random.Random(seed))
        if format == "harmony" and re.match(r'\{( ?"|\n|\})', written.content):
            continue  # it may be a call that has lost its recipient
        if "`" in written.reasoning + written.content:
            continue  # a marker in code waits for the end of that code
        parser = parser_for(format, CHANCE_TOOLS, in_reasoning=opens_reasoning(syntax(format)))
        for token in tokens[:-1]:
            for event in parser.feed([token]):
                if isinstance(event, Reasoning | Content):
                    earlier = vocabulary(format).decode(tokens[event.start + 1 : parser.tokens - 1])
                    assert len(earlier.strip("\n\ufffd")) < len("<tool_call>"), seed

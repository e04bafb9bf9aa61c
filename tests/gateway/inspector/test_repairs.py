"""Every repair is told in a sentence, which says what was written and how it was read."""

import ast
import random
import re
from dataclasses import astuple
from pathlib import Path

import pytest

from gateway.inspector.page import page_of
from gateway.inspector.repairs import SENTENCES, explain
from gateway.inspector.view import view_of
from parsers import Repair
from tests.gateway.commands.tapes import construct
from tests.parsers.chance import CHANCE_TOOLS, SCALE, damaged
from tests.parsers.folding import encode, events_of
from tests.parsers.slips import damaged_turns
from tests.support.checkpoints import FORMATS
from tests.support.turns import TOOLS, opens_reasoning, stop, tool

ROOT = Path(__file__).parents[3]
OWN_TOOLS = [
    *TOOLS,
    tool("ring"),
    tool("patch", input={"type": "string"}),
    tool("put", n={"type": "integer"}, on={"type": "boolean"}, at={"type": "array"}),
]
FINAL = "<|channel|>final<|message|>Hi"
DSML_RING = '<｜DSML｜invoke name="ring">\n</｜DSML｜invoke>'


def qwen(arguments, name="put"):
    return "qwen3", f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def xml(body):
    return "qwen3_xml", f"<tool_call>\n{body}\n</tool_call>"


def kimi(call):
    ends = "<|tool_call_end|><|tool_calls_section_end|>"
    return "kimi_k2", f"<|tool_calls_section_begin|><|tool_call_begin|>{call}{ends}"


# The kind, a turn with that one slip, and what its sentence has to say, in order.
CASES = [
    (
        "unclosed_reasoning",
        ("qwen3", "<think>So\n" + qwen('{"n": 1}')[1]),
        "`<tool_call>`…`</think>`",
    ),
    ("repeated_marker", ("qwen3", "<think>A</think></think>B"), "`</think>` once too often"),
    (
        "repeated_marker",
        ("glm", "<tool_call><tool_call>ring</tool_call>"),
        "`<tool_call><tool_call>ring`…as `<tool_call>ring`",
    ),
    (
        "reopened_reasoning",
        ("qwen3", qwen('{"n": 1}')[1] + "<think>Hm</think>"),
        "`<think>`…reasoning",
    ),
    ("missing_opener", ("gemma4", "call:ring{}<tool_call|>"), "left out `<|tool_call>`"),
    ("missing_opener", ("gemma4", "thought\nA<channel|>B"), "left out `<|channel>`"),
    (
        "missing_opener",
        ("glm", '{"name": "ring", "arguments": {}}'),
        "without the markup around it",
    ),
    (
        "missing_opener",
        ("deepseek_v4", f"{DSML_RING}\n</｜DSML｜tool_calls>"),
        "left out `<｜DSML｜tool_calls>`",
    ),
    (
        "missing_opener",
        ("glm", "<tool_call>put<arg_key>n</arg_key>1</arg_value></tool_call>"),
        "left out `<arg_value>`",
    ),
    ("missing_closer", ("gemma4", "<|tool_call>call:ring{}"), "left out `<tool_call|>`"),
    ("missing_closer", xml("<function=put>\n<parameter=n>\n1\n</function>"), "value of `n`"),
    ("missing_closer", xml("<function=put>\n<parameter=n>\n1\n</parameter>"), "out `</function>`"),
    (
        "missing_closer",
        ("harmony", f"<|channel|>analysis<|message|>A<|start|>assistant{FINAL}"),
        "`<|end|>`",
    ),
    ("spare_markup", xml("<function=ring>\n</function>\n</function>"), "`</function>`…dropped"),
    ("broken_tag", xml("<function=ring\n</function>"), "<function=ring`…<function=ring>`"),
    (
        "broken_tag",
        ("glm", "<tool_call>putn</arg_key><arg_value>1</arg_value></tool_call>"),
        "left out `<arg_key>`",
    ),
    (
        "broken_tag",
        ("deepseek_v4", f"<｜DSML｜function_calls>\n{DSML_RING}\n</｜DSML｜tool_calls>"),
        "`<｜DSML｜function_calls>`…`<｜DSML｜tool_calls>`",
    ),
    (
        "name_attribute",
        xml('<function name="ring">\n</function>'),
        '<function name="ring">`…<function=ring>`',
    ),
    (
        "missing_arguments",
        ("qwen3", '<tool_call>\n{"name": "ring"}\n</tool_call>'),
        "no arguments…`{}`",
    ),
    ("round_brackets", ("gemma4", "<|tool_call>call:put(n=1)<tool_call|>"), "round brackets…`{`"),
    (
        "self_closed_call",
        ("deepseek_v4", '<｜DSML｜tool_calls><｜DSML｜invoke name="ring"/></｜DSML｜tool_calls>'),
        '"ring"/>`…no arguments',
    ),
    ("other_syntax", ("qwen3_xml", qwen("{}", "ring")[1]), "in JSON…has tags"),
    ("other_syntax", ("glm", '<tool_call>put{"n": 1}</tool_call>'), "in JSON…has tags"),
    ("quoted_arguments", qwen(r'"{\"n\": 1}"'), r'`"{\"n\": 1}"`…`{"n": 1}`'),
    ("wrapped_arguments", qwen('{"args": {"n": 1}}'), '`{"args": {"n": 1}}`…`{"n": 1}`'),
    ("value_type", qwen('{"n": "3"}'), '`"3"` for `n`…as `3`'),
    ("value_type", qwen('{"city": 7}', "get_weather"), '`7` for `city`…as `"7"`'),
    ("empty_value", qwen('{"n": 1, "on": null}'), "`on`…`null`…left out"),
    ("raw_input", qwen('"fix it"', "patch"), '`fix it`…`{"input": "fix it"}`'),
    ("backslash", qwen(r'{"path": "\d+"}', "write_file"), r"`\d` in the value of `path`…`\\d`"),
    ("trailing_comma", qwen('{"n": 1, "at": [2,]}'), "comma…in the value of `at`…dropped"),
    ("trailing_comma", qwen('{"n": 1,}'), "closing bracket, and the comma was dropped"),
    ("unbalanced_braces", qwen('{"n": 1}}'), "`}}`…as `}`"),
    ("unbalanced_braces", qwen('{"n": 1'), "left out `}`"),
    ("unbalanced_braces", ("gemma4", "<|tool_call>call:ring{}}<tool_call|>"), "`}` after…dropped"),
    (
        "control_character",
        qwen('{"path": "a\nb"}', "write_file"),
        r"raw `↵` in the value of `path`…`\n`",
    ),
    ("value_spelling", qwen('{"n": 1, "on": True}'), "`True` in the value of `on`…`true`"),
    ("value_spelling", qwen("{'n': 1}"), "`'n'`…`\"n\"`"),
    (
        "value_spelling",
        xml("<function=put>\n<parameter=n>\n+7\n</parameter>\n</function>"),
        "`+7`…`n`…`7`",
    ),
    (
        "value_spelling",
        ("gemma4", '<|tool_call>call:get_weather{city:"Oban"}<tool_call|>'),
        '`"Oban"` in the value of `city`…`<|"|>Oban<|"|>`',
    ),
    ("tool_name", qwen("{}", "Ring"), "`Ring`…`ring`"),
    ("tool_name", kimi("ring:0<|tool_call_argument_begin|>{}"), "`ring:0`…`ring`"),
    (
        "broken_header",
        ("harmony", "<|channel|>analysis to=functions.ring<|message|>{}"),
        "analysis to=functions.ring<|message|>`…as `<|channel|>commentary to=functions.ring",
    ),
    (
        "missing_header",
        ("harmony", "<|channel|>analysis<|message|>A<|end|>It is so."),
        "no header…answer",
    ),
    (
        "stray_text",
        ("harmony", f"<|channel|>analysis<|message|>A<|end|>oops<|start|>assistant{FINAL}"),
        "`oops` between…dropped",
    ),
    (
        "invented_message",
        ("qwen3", qwen('{"n": 1}')[1] + "<tool_response>2"),
        "`<tool_response>`…ended its turn",
    ),
    ("control_token", ("qwen3", "Dry.<|vision_pad|>"), "`<|vision_pad|>`…dropped"),
]


def repairs_in(format, tokens, size=1, **options):
    events = events_of(format, tokens, size, **options)
    return [event for event in events if isinstance(event, Repair)]


def kinds_in_the_source():
    for path in (ROOT / "parsers").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.Call(ast.Attribute(attr="repair") | ast.Name("report"), [kind, *_]):
                    constants = (each for each in ast.walk(kind) if isinstance(each, ast.Constant))
                    yield from (each.value for each in constants)


def test_no_kind_of_repair_lacks_its_sentence_or_its_case():
    manual = (ROOT / "docs/reference/formats.md").read_text(encoding="utf-8")
    table = manual.partition("| Kind |")[2].partition("\n\n")[0]
    listed = re.findall(r"`(\w+)`", "".join(re.findall(r"^\| [^|]*", table, re.MULTILINE)))
    assert {*listed, *kinds_in_the_source()} == {*SENTENCES} == {kind for kind, *_ in CASES}


@pytest.mark.parametrize(("kind", "turn", "said"), CASES, ids=[kind for kind, *_ in CASES])
def test_a_sentence_says_what_was_written_and_how_it_was_read(kind, turn, said):
    format, output = turn
    [repair] = repairs_in(format, encode(format, output + stop(format)), tools=OWN_TOOLS)
    assert repair.kind == kind
    assert re.search(".*".join(map(re.escape, said.split("…"))), str(explain(repair)))


@pytest.mark.parametrize("format", FORMATS)
def test_any_slip_is_told_with_no_gap_and_alike_in_any_bursts(format):
    seeds = range(12 * SCALE)
    slipped = [
        (each.tokens, each.tools) for seed in seeds for each in damaged_turns(format, seed, 3)
    ]
    slipped += [(damaged(format, random.Random(seed)), CHANCE_TOOLS) for seed in seeds]
    count = 0
    for tokens, tools in slipped:
        options = {"tools": tools, "in_reasoning": opens_reasoning(format)}
        repairs = repairs_in(format, tokens, **options)
        again = repairs_in(format, tokens, "mixed", **options)
        assert [*map(astuple, repairs)] == [*map(astuple, again)]
        for repair in repairs:
            parts = explain(repair).parts
            assert all(parts) and (len(parts) < 5 or parts[1] != parts[-2]), repair
        count += len(repairs)
    assert count > 5


def test_what_a_repair_quotes_is_short_and_stays_one_quotation():
    written = "`{meant}`\x1b[2J" + "x" * 500 + "end"
    told = explain(Repair("stray_text", 0, 1, written=written))
    _, quoted, _ = told.parts
    assert re.fullmatch(r"`{meant}`\\x1b\[2Jx+…x+end", quoted) and len(quoted) < 90


def test_the_page_says_what_a_harmony_header_lacks_and_not_that_it_was_read_as_itself(page):
    output = f"<|channel|>analysis<|message|>Hm<|end|>{FINAL}<|return|>"
    page.set_content(page_of(view_of(construct("harmony", encode("harmony", output)), "")))
    assert page.locator("#repairs code").all_inner_texts() == [
        "<|channel|>final<|message|>",
        "<|start|>assistant",
    ]


def test_two_long_texts_are_quoted_where_they_differ():
    written, meant = (f"{'a' * 99}{middle}{'z' * 99}" for middle in ("True", "true"))
    told = explain(Repair("value_spelling", 0, 1, written=written, meant=meant))
    assert "aTruez" in told.parts[1] and "atruez" in told.parts[3]


def test_a_repair_is_built_matched_and_compared_as_it_was_released():
    [repair] = repairs_in("qwen3", encode(*qwen("{}", "Ring")), tools=OWN_TOOLS)
    assert repair.meant == "ring" and repair == Repair("tool_name", repair.start, repair.end)
    assert Repair.__match_args__ == ("kind", "start", "end")


def test_a_name_that_slipped_by_a_space_is_quoted_with_it():
    [repair] = repairs_in("qwen3", encode(*qwen("{}", "ring ")), tools=OWN_TOOLS)
    assert "`ring `. It was read as `ring`" in str(explain(repair))

"""What is particular to GLM: its two layouts, its reported slips, and its templates' traps."""

import re

import pytest

from parsers.conversation import Conversation, Requirements
from parsers.position import Position
from tests.parsers.folding import Result, Spelled, encode, read
from tests.parsers.grammar.matching import allows
from tests.parsers.prompts import samples
from tests.support.turns import TOOLS, WEATHER, WRITE, answer, calls_text, tool

ALL = [*TOOLS, tool("ring"), tool("sum", n={"type": "integer"}, of={"type": "array"})]
OSLO = ("get_weather", {"city": "Oslo"})
MALFORMED = "malformed_tool_call"


def lined(output):
    """A turn as 4.5 lays it out."""
    output = re.sub(r"(<tool_call>\w+|</arg_key>|</arg_value>)", "\\1\n", output)
    return output.replace("<tool_call>", "\n<tool_call>")


@pytest.mark.parametrize("layout", [str, lined])
def test_both_layouts_are_read_with_no_repair_and_allowed_by_the_grammar(layout):
    edges = ("write_file", {"path": "\na ", "text": "\n"})
    calls = [WEATHER, WRITE, edges, ("ring", {}), ("sum", {"n": 3, "of": [1, "2"]})]
    output = layout(answer("glm", "So.", calls))
    result = read("glm", output, tools=ALL)
    assert (result, result.repairs) == (Result("", "So.", calls), [])
    assert allows("glm", Requirements(ALL), Position.ANSWER, encode("glm", output))


@pytest.mark.parametrize("layout", [str, lined])
@pytest.mark.parametrize(
    ("whole", "slipped", "repair"),
    [
        ("<arg_value>", "", "missing_opener"),
        ("<arg_key>", "", "broken_tag"),
        ("<arg_key>", "<tool_call>", "broken_tag"),
        ("<arg_key>", "<arg_key><arg_key>", "repeated_marker"),
        ("</arg_key>", "</arg_key></arg_key>", "repeated_marker"),
        ("</arg_key>", "</arg_key><arg_key>city</arg_key>", "repeated_marker"),
        ("</arg_value>", "</arg_value></arg_value>", "spare_markup"),
    ],
)
def test_a_reported_slip_is_repaired(layout, whole, slipped, repair):
    output = layout(answer("glm", calls=[OSLO])).replace(whole, slipped)
    result = read("glm", output)
    assert (result, result.repairs) == (Result(calls=[OSLO]), [repair])


def test_a_call_with_no_arguments_may_have_a_stray_closer_and_json_may_stand_for_tags():
    assert read("glm", "<tool_call>ring</arg_value></tool_call>", tools=ALL).calls == [("ring", {})]
    assert read("glm", '<tool_call>get_weather{"city": "Oslo"}</tool_call>').calls == [OSLO]


@pytest.mark.parametrize(
    "body",
    [
        "<arg_key>city</arg_key><arg_value>Oslo",
        "<arg_key>city</arg_key><arg_value>Oslo<arg_key>unit</arg_key><arg_value>c</arg_value>",
        "<arg_key>city</arg_key><arg_key>unit</arg_key><arg_value>Oslo</arg_value>",
        "<arg_key>city</arg_key>\nOslo</arg_value>",
        "<arg_key>city</arg_key><arg_value>Os</arg_value>lo</arg_value>",
        "<arg_key>city</arg_key><arg_value>Os</arg_value></tool_call></arg_value>",
        "<arg_key>cityOslo</arg_value>",
        "<arg_key>city</arg_key>",
        "<arg_value>Oslo</arg_value>",
        "town</arg_key><arg_value>Oslo</arg_value>",
        '(city="Oslo")',
    ],
)
def test_a_call_with_two_readings_or_none_is_an_error(body):
    result = read("glm", f"<tool_call>get_weather{body}</tool_call>")
    assert result.verdict in (MALFORMED, "unknown_tool") and not result.content


@pytest.mark.parametrize("opener", ["<arg_value>", "<arg_val>", "arg_value>", ">", ": ", "=", " "])
def test_what_stands_in_place_of_a_values_opener_is_no_part_of_it(opener):
    before, after = answer("glm", calls=[OSLO]).split("<arg_value>")
    assert read("glm", before, Spelled(opener), after) == Result(verdict=MALFORMED)


@pytest.mark.parametrize("text", ["*** Begin", "#!\nls", ": ls", " ls", "\nls\n"])
def test_raw_text_in_place_of_the_arguments_is_refused(text):
    tools = [tool("run", input={"type": "string"})]
    assert read("glm", f"<tool_call>run{text}</tool_call>", tools=tools).verdict == MALFORMED


def test_a_name_that_has_run_into_its_key_is_cut_only_if_there_is_one_way():
    tools = [tool("get", _all={"type": "string"}), tool("get_", all={"type": "string"})]
    output = "<tool_call>get_all</arg_key><arg_value>a</arg_value></tool_call>"
    assert read("glm", output, tools=tools[:1]).calls == [("get", {"_all": "a"})]
    assert read("glm", output, tools=tools).verdict == MALFORMED


@pytest.mark.parametrize(
    ("template", "levels"),
    [
        ("glm5_2", {"minimal": "High", "medium": "High", "xhigh": "Max"}),
        ("glm5_3", {"minimal": "Low", "medium": "High", "xhigh": "Max"}),
    ],
)
def test_an_effort_that_the_template_does_not_know_is_not_taken_for_the_highest(template, levels):
    for effort, level in levels.items():
        text = samples.text(template, Conversation(samples.QUESTION, effort=effort))
        assert f"Reasoning Effort: {level}" in text


@pytest.mark.parametrize("lead", ["", "One moment.", "So:\n", calls_text("glm", [OSLO])])
@pytest.mark.parametrize("layout", [str, lined])
def test_a_call_that_lost_both_markers_before_another_is_an_error(layout, lead):
    assert read("glm", layout(lead + answer("glm", "ring", [OSLO])), tools=ALL).verdict == MALFORMED


@pytest.mark.parametrize(
    ("content", "call"),
    [("Then I will ring", OSLO), ("A string", OSLO), ("sum", OSLO)],
)
def test_content_before_a_call_may_end_in_the_name_of_a_tool(content, call):
    assert read("glm", answer("glm", content, [call]), tools=ALL) == Result("", content, [call])

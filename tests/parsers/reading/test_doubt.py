"""Markup is never an answer and never part of a value, and text that only looks like it stays."""

import pytest

from parsers import Repair
from tests.parsers.folding import (
    DSML_FORMATS,
    JSON_FORMATS,
    PLAIN,
    TAGGED_FORMATS,
    THINK_FORMATS,
    Result,
    Spelled,
    encode,
    events_of,
    parser_for,
    read,
    syntax,
    vocabulary,
)
from tests.support.checkpoints import FORMATS
from tests.support.turns import WEATHER, WRITE, answer, calls_text, closer, opener, tool

FAMILIES = ["qwen3", "qwen3_xml", "deepseek_r1", "deepseek_v4", "glm", "gemma4", "kimi_k2", PLAIN]
families = pytest.mark.parametrize("format", FAMILIES)
MALFORMED = Result(verdict="malformed_tool_call")


def markup(format, *calls):
    return calls_text(syntax(format), calls).lstrip("\n")


def ends(format):
    """The first and the last marker of some calls."""
    text = markup(format, WEATHER)
    return text.partition(">")[0] + ">", "<" + text.rpartition("<")[2]


def writing(format, text):
    return read(format, answer(format, calls=[("write_file", {"path": "a", "text": text})]))


@pytest.mark.parametrize("format", [*THINK_FORMATS, PLAIN])
def test_a_marker_that_makes_no_call_fails_the_turn_and_is_not_sent(format):
    first, last = ends(format)
    for dead in [first, first * 2, first + last, f"{first}\nweather, please\n{last}", last]:
        assert read(format, dead) == MALFORMED, dead
        for lead in ("On it.\n", "On it.", "On it: "):
            expected = Result(content=lead.rstrip("\n"), verdict="malformed_tool_call")
            assert read(format, lead, dead) == expected, (lead, dead)
    assert read(format, markup(format, WRITE), "\nAnd\n", first).verdict == "malformed_tool_call"


@families
def test_an_answer_that_explains_the_markers_stays_an_answer(format):
    first, last = ends(format)
    example = markup(format, WEATHER)
    for text in [
        f"Calls begin with `{first}` and end with `{last}`.",
        f"Wrap a call in {first} and {last}",
        f"Calls go in {first}{last} tags.",
        f"Calls go in {first}...{last}.",
        f'The opener ("{first}") is one token.',
        f"{first} is the opener.",
        f"- **{first}** opens\n- **{last}** closes",
        f"| `{first}` | opens |\n| ``{last}`` | closes |",
        f"模型用{first}标签开始调用",
        f"Like this:\n````\n{example}\n````\nNothing was run.",
        f"So:\n~~~xml\n{example}\n{example}\n~~~",
        f"1. So:\n   ````\n   {first}\n   ````\n2. Then `</think>`.",
    ]:
        assert read(format, text) == Result(content=text), text
        then = read(format, text, "\n\n", markup(format, WRITE))
        assert then.calls == [WRITE] or text.endswith(last), text


@families
def test_code_that_is_left_open_does_not_hide_a_call(format):
    call = ("write_file", {"path": "a", "text": "Run `ls`."})
    for content in ["```sh\nls", "```sh\nls\n```", "A stray ` here.", "A `b` and `c`."]:
        assert read(format, answer(syntax(format), content, [call])) == Result("", content, [call])


@pytest.mark.parametrize("format", [*THINK_FORMATS, PLAIN])
def test_calls_go_on_being_read_when_the_tools_are_withdrawn(format):
    result = read(format, "One more.\n", markup(format, WEATHER), tools=(), past_calls=True)
    assert result == Result(content="One more.", verdict="unknown_tool")


@families
@pytest.mark.parametrize("tools", [(), None], ids=["no tools", "tools"])
def test_a_late_think_closer_is_dropped_unless_it_is_quoted(format, tools):
    options = {} if tools is None else {"tools": tools}
    end = closer(syntax(format)).strip()
    for late in [end, f"\n{end}\n\n"]:
        assert read(format, "Mild, no.", late, "Rain.", **options).content == "Mild, no.\nRain."
    for text in [f"It ends in `{end}`.", f"Put {end} last.", f"```\n{end}\n```"]:
        assert read(format, text, **options) == Result(content=text)


@families
def test_the_reasoning_may_open_again_after_a_call(format):
    block = f"\n{opener(syntax(format)) or '<think>'}More.{closer(syntax(format))}"
    again = markup(format, WRITE), block, markup(format, WEATHER)
    assert read(format, *again) == Result("More.", "", [WRITE, WEATHER])


@pytest.mark.parametrize(
    ("format", "result"),
    [
        ("qwen3_xml", "\n<tool_response>"),
        ("deepseek_r1", "<｜tool▁outputs▁begin｜>"),
        ("deepseek_v3_2", "\n\n<function_results>"),
        ("deepseek_v4", "\n<tool_result>"),
        ("glm", "<tool_response>"),
        ("kimi_k2", "<|im_system|>"),
        (
            "harmony",
            "<|end|><|start|>functions.get_weather to=assistant<|channel|>commentary<|message|>",
        ),
    ],
)
def test_a_result_that_the_model_makes_up_ends_the_turn(format, result):
    output = (
        markup(format, WEATHER),
        result,
        "\n{}\nSo it is sunny.",
        closer(format),
        markup(format, WRITE),
    )
    assert read(format, *output, finish="length") == Result(calls=[WEATHER])
    parser = parser_for(format)
    parser.feed(encode(format, *output))
    assert parser.stopped and parser.tokens < len(encode(format, *output[:3]))


def test_a_harmony_header_that_has_come_apart_is_no_answer():
    for output in [
        '<|channel|>commentary<|message|> to=functions.ring <|constrain|>json{"a": 1}<|call|>',
        '<|channel|>commentary json "a": 1}<|call|>',
    ]:
        assert read("harmony", output).verdict == "malformed_tool_call", output


@pytest.mark.parametrize("format", TAGGED_FORMATS[:2])
@pytest.mark.parametrize(
    "text",
    [
        "<api>\n <function>\n  <parameter>a</parameter>\n </function>\n</api>\n",
        "<parameter>\n<path>a</path>\n</parameter>\n<parameter>\nb\n</parameter>\n</function>",
        '<parameter name="path">a</parameter>\n<parameter name="text">b</parameter>',
        '<parameter a/>\n<parameter\n name="b">\n1\n</parameter>\n<parameters>\n</parameters>',
        '1</parameter>\n  <parameter name="path">2</parameter>\n</function>',
        "usage: run <parameter>",
        "x</parameter>",
        "<function>f</function>",
        "<>\n<p>One</p>\n</>\n<path>\n<\n<=\n>\n>=\npath\n</",
        "> quoted\n",
        "<b>\n\nparameter=1\n",
        "So:\n<parameter=city>\nOslo\n</parameter>\n<parameter=path>\nb\n</parameter>\nDone.",
        'CALL = "<function=f><parameter=a>1</parameter><parameter=b>2</parameter></function>"',
    ],
)
def test_a_document_with_tags_like_the_formats_own_arrives_whole(format, text):
    assert writing(format, text) == Result(calls=[("write_file", {"path": "a", "text": text})])


@pytest.mark.parametrize("format", DSML_FORMATS)
def test_a_call_spelled_in_ordinary_tokens_is_part_of_a_dsml_value(format):
    before, _, after = answer(format, calls=[("write_file", {"text": "@"})]).partition("@")
    for text in [markup(format, WRITE, WEATHER), "x</｜DSML｜parameter>"]:
        result = read(format, before, Spelled(text), after)
        assert result == Result(calls=[("write_file", {"text": text})])


@pytest.mark.parametrize(
    "text",
    [
        "one\n</parameter>\ntwo",
        "one\n</>\n<parameter=mode>\ntwo",
        "one\n</parameter>\n</function>",
        "one\n</parameter>\n</function>\n</tool_call>",
        "one\n</parameter>\n</function>\n</tool_call>\ntwo",
        "one\n</parameter>\n<parameter=path>\nb",
        "one\n<tool_call>\ntwo",
    ],
)
def test_a_value_that_may_have_ended_earlier_is_refused_and_never_cut(text):
    assert writing("qwen3_xml", text).verdict == "malformed_tool_call"


def test_a_late_closer_takes_the_call_before_it_back_too():
    parser = parser_for("qwen3_xml")
    parser.feed(encode("qwen3_xml", markup("qwen3_xml", WRITE), "\nmore\n</tool_call>"))
    parser.finish("stop")
    assert parser.resume_point(1).calls == 0


@pytest.mark.parametrize("format", FORMATS)
def test_a_key_that_is_empty_repeated_or_markup_is_malformed(format):
    whole = answer(format, calls=[WEATHER])
    for key in ["", "city", "=unit"]:
        assert read(format, whole.replace("unit", key)) == MALFORMED, key
    assert read(format, whole.replace("unit", "units")).calls[0][1]["units"] == "celsius"


KILN = tool(
    "kiln",
    heat={"type": "integer"},
    vent={"type": "boolean"},
    cones={"type": "array"},
    mode={"enum": ["fast", "slow"]},
    tag={"type": "string", "minLength": 1},
    note={"type": "string"},
    hold={"type": ["integer", "null"]},
)


@pytest.mark.parametrize(
    "format", ["harmony", "qwen3", "deepseek_v3_1", "glm", "gemma4", *TAGGED_FORMATS[:2]]
)
@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (
            {"heat": "9", "vent": "true", "cones": '["a"]'},
            {"heat": 9, "vent": True, "cones": ["a"]},
        ),
        ({"vent": None, "mode": None, "heat": 9, "cones": ""}, {"heat": 9}),
        ({"mode": "null", "tag": "", "heat": 9, "note": ""}, {"tag": "", "heat": 9, "note": ""}),
        ({"heat": 9, "hold": None, "note": "7"}, {"heat": 9, "hold": None, "note": "7"}),
        ({"arguments": {"heat": "9", "vent": None}}, {"heat": 9}),
        ({"input": '{"heat": 9}'}, {"heat": 9}),
        ({"name": "kiln", "parameters": {"heat": 9}}, {"heat": 9}),
        # These have no reading in the schema, and are the tool's to object to.
        ({"mode": ""},) * 2,
        ({"except": {"heat": 9}},) * 2,
        ({"arguments": {"vent": True}},) * 2,
        ({"arguments": {"heat": 9, "fuel": "gas"}},) * 2,
        ({"arguments": {"heat": 9}, "vent": True},) * 2,
        ({"heat": None, "mode": "medium"},) * 2,
    ],
)
def test_the_schema_mends_what_it_leaves_one_reading_of(format, written, meant):
    assert read(format, answer(format, calls=[("kiln", written)]), tools=[KILN]).calls == [
        ("kiln", meant)
    ]


def test_arguments_that_come_before_the_name_are_mended_too():
    output = '<tool_call>{"arguments": {"heat": "9", "vent": null}, "name": "KILN"}</tool_call>'
    assert read("qwen3", output, tools=[KILN]).calls == [("kiln", {"heat": 9})]


def test_a_name_that_two_tools_have_but_for_case_is_unknown():
    output = answer("qwen3", calls=[("RING", {})])
    assert read("qwen3", output, tools=[tool("ring"), tool("Ring")]).verdict == "unknown_tool"


@pytest.mark.parametrize("format", JSON_FORMATS)
def test_backslashes_stand_for_themselves_only_where_none_is_an_escape(format):
    def reading(text):
        return read(format, answer(format, calls=[("get_weather", f'{{"city": "{text}"}}')]))

    for text in [r"\d+\.\d+", r"C:\users\Ann", "a\\<b\n\\é"]:
        assert reading(text) == Result(calls=[("get_weather", {"city": text})])
    for text in [r"C:\new\dir", r"\d+\n", r"\\d\.", r"\u00e9\d", r"\d\'", r"it\'s"]:
        assert reading(text) == MALFORMED, text


@pytest.mark.parametrize("format", JSON_FORMATS)
def test_a_tool_of_free_text_may_be_given_it_as_a_string_or_in_harmony_raw(format):
    text = "*** Begin Patch\n+if a < b: {}\n*** End Patch"
    raw = text if format == "harmony" else '"' + text.replace("\n", "\\n") + '"'
    output = answer(format, calls=[("patch", raw)])
    patch = tool("patch", input={"type": "string"})
    assert read(format, output, tools=[patch]) == Result(calls=[("patch", {"input": text})])
    assert read(format, output, tools=[tool("patch", path={"type": "string"})]) == MALFORMED


@pytest.mark.parametrize(
    ("format", "whole", "slipped", "kind", "span"),
    [
        ("qwen3", '"celsius"}', '"celsius",\n }', "trailing_comma", '",\n'),
        ("qwen3", "get_weather", "Get_weather", "tool_name", ' "Get_weather",'),
        ("qwen3", '"celsius"', "null", "empty_value", " null"),
        ("qwen3_xml", "</function>", "</parameter>\n</function>", "spare_markup", "</parameter>"),
        ("qwen3_xml", "</function>\n", "", "missing_closer", "</tool_call>"),
        ("qwen3_xml", "<tool_call>\n", "", "missing_opener", "<"),
        ("deepseek_v3_1", "<｜tool▁calls▁begin｜>", "", "missing_opener", "<｜tool▁call▁begin｜>"),
    ],
)
def test_a_repair_points_at_the_tokens_that_slipped(format, whole, slipped, kind, span):
    tokens = encode(format, answer(format, calls=[WEATHER]).replace(whole, slipped))
    (repair,) = (event for event in events_of(format, tokens) if isinstance(event, Repair))
    assert (repair.kind, vocabulary(format).decode(tokens[repair.start : repair.end])) == (
        kind,
        span,
    )


def test_a_missing_brace_that_a_nested_object_may_have_lost_has_two_readings():
    call = '<tool_call>\n{"name": "get_weather", "arguments": {"city": %s}\n</tool_call><|im_end|>'
    assert read("qwen3", call % '{"name": "Oslo", "unit": "celsius"}') == MALFORMED
    assert read("qwen3", call % '"Oslo, Norway"').calls == [
        ("get_weather", {"city": "Oslo, Norway"})
    ]

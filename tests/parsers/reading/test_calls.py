"""Faults in calls, each in every format where it can occur."""

import re

import pytest

from parsers.registry import marker_tokens, stop_tokens
from tests.parsers.folding import (
    DSML_FORMATS,
    JSON_FORMATS,
    PLAIN,
    RAW_FORMATS,
    TAGGED_FORMATS,
    THINK_FORMATS,
    Result,
    Spelled,
    encode,
    events_of,
    fold,
    read,
    syntax,
    vocabulary,
)
from tests.support.checkpoints import FORMATS
from tests.support.turns import TOOLS, WEATHER, WRITE, answer, calls_text, stop, tool

every_format = pytest.mark.parametrize("format", [*FORMATS, PLAIN])
json_formats = pytest.mark.parametrize("format", [*JSON_FORMATS, PLAIN])
tagged_formats = pytest.mark.parametrize("format", TAGGED_FORMATS)

BOTH = [WEATHER, WRITE]
OSLO = ("get_weather", {"city": "Oslo"})
RING = [*TOOLS, {"type": "function", "function": {"name": "ring"}}]
MALFORMED = Result(verdict="malformed_tool_call")

_CLOSERS = {
    "qwen3": ["</tool_call>", r"\}(?=\n</tool_call>)"],
    "qwen3_xml": ["</tool_call>", "</function>\n", "</parameter>\n(?=</function>)"],
    "deepseek_r1": ["<｜tool▁calls▁end｜>"],
    "deepseek_v3_1": ["<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"],
    "glm": ["</tool_call>"],
    "gemma4": [r"<tool_call\|>"],
    "kimi_k2": [r"<\|tool_call_end\|>", r"<\|tool_calls_section_end\|>"],
} | {
    format: [rf"</｜DSML｜ ?{tag}" for tag in ("invoke>", r"\w*calls>")] for format in DSML_FORMATS
}
_OPENERS = {
    "qwen3": ["<tool_call>"],
    "qwen3_xml": ["<tool_call>"],
    "deepseek_r1": ["<｜tool▁calls▁begin｜>"],
    "deepseek_v3_1": ["<｜tool▁calls▁begin｜>"],
    "glm": ["<arg_key>", "<arg_value>"],
    "gemma4": [r"<\|tool_call>"],
    "kimi_k2": [r"<\|tool_calls_section_begin\|>"],
} | {format: [r"<｜DSML｜ ?\w*calls>"] for format in DSML_FORMATS}
_OWN_TAGS = {"glm": ("arg_", "tool_call"), "gemma4": ('"', "tool_call")}  # a part of each


def written(format, *calls):
    return answer(syntax(format), calls=calls)


def losses(text, pattern):
    """The text without each match in turn, and then without all of them."""
    found = list(re.finditer(pattern, text))
    assert found
    return [*(text[: at.start()] + text[at.end() :] for at in found), re.sub(pattern, "", text)]


@pytest.mark.parametrize("format", [*THINK_FORMATS, PLAIN])
def test_a_closer_may_be_missing_if_the_rest_shows_where_it_belongs(format):
    for pattern in _CLOSERS[syntax(format)]:
        for output in losses(written(format, *BOTH), pattern):
            assert read(format, output) == Result(calls=BOTH), output


@pytest.mark.parametrize("format", [*THINK_FORMATS, PLAIN])
def test_the_openers_that_models_leave_out_may_be_missing(format):
    for pattern in _OPENERS[syntax(format)]:
        for output in losses(written(format, *BOTH), pattern):
            assert read(format, output) == Result(calls=BOTH), output
            assert read(format, "Looking.\n", output) == Result("", "Looking.", BOTH), output
            unclosed = read(format, "Hm.\n", output, in_reasoning=True)
            assert unclosed == Result("Hm.", "", BOTH), output


def test_with_no_marker_at_all_json_in_a_sentence_is_an_example_and_xml_is_a_call_or_in_doubt():
    example = '{"name": "get_weather", "arguments": {"city": "Oslo"}}'
    assert read("qwen3", "Send ", example, " to it.") == Result(content=f"Send {example} to it.")
    assert read("qwen3", "Sure: ", example).verdict == "malformed_tool_call"  # it may be meant
    bare = calls_text("qwen3_xml", [WEATHER]).removeprefix("<tool_call>\n")
    bare = bare.removesuffix("\n</tool_call>")
    assert read("qwen3_xml", bare) == Result(calls=[WEATHER])
    assert read("qwen3_xml", bare.replace("get_weather", "Get_Weather")) == Result(calls=[WEATHER])
    assert read("qwen3_xml", bare, "\nThat will tell us.") == MALFORMED
    other = bare.replace("get_weather", "get_wether")
    assert read("qwen3_xml", "So:\n", other) == Result(content="So:", verdict="unknown_tool")
    sentence = "Write <function=get_weather><parameter=city>Oslo</parameter></function> for it."
    for text in [
        f"So:\n```\n{bare}\n```",
        f"{other}\nThat is the syntax.",
        "<function=f>",
        sentence,
    ]:
        assert read("qwen3_xml", text) == Result(content=text)


@pytest.mark.parametrize("format", [*THINK_FORMATS, PLAIN])
def test_text_around_calls_is_content_and_the_newlines_that_touch_them_are_not(format):
    one, two = (calls_text(syntax(format), [call]) for call in BOTH)
    output = "First:\n\n", one, "\n\n then\n", two, "\nDone.\n"
    assert read(format, *output) == Result("", "First: then\nDone.\n", BOTH)


@every_format
def test_markers_inside_an_argument_are_part_of_it(format):
    words = vocabulary(format)
    stops = stop_tokens(syntax(format), words)
    markers = [text for text, id in marker_tokens(syntax(format), words).items() if id not in stops]
    markers += ["<think>", "</think>", "</tool_call>", "</parameter>", "</function>", "```", "}"]
    markers += [
        "<parameter=path>",
        "<function=get_weather>",
        "</｜DSML｜parameter>",
        "</｜DSML｜invoke>",
    ]
    before, _, after = written(format, ("write_file", {"path": "a", "text": "@"})).partition("@")
    for marker in markers:
        for text in (f"say {marker} so", f"({marker})", f"a\n{marker}\nb"):
            expected = Result(calls=[("write_file", {"path": "a", "text": text})])
            inside = text if format in RAW_FORMATS else text.replace("\n", "\\n")
            # Where the format's own tag stands as one, the call may have ended there.
            alone = format == "qwen3_xml" and "\n" in text
            as_text = alone and marker in ("</parameter>", "<parameter=path>")
            as_token = (alone and "tool_call>" in marker) or (
                format in DSML_FORMATS and "DSML" in text
            )
            as_token |= marker in words.markers and any(
                map(marker.count, _OWN_TAGS.get(format, ()))
            )
            result = read(format, before, inside, after)
            assert result == (MALFORMED if as_text or as_token else expected), text
            result = read(format, before, Spelled(inside), after)
            assert result == (MALFORMED if as_text else expected), text


@every_format
def test_whitespace_inside_arguments_is_kept(format):
    for text in ["", " ", "\n", "\n\n", "\n  a\n\n", "\ta \t", "a\r\n", "\u00a0\u2028", " 12 "]:
        call = ("write_file", {"path": text, "text": text})
        assert read(format, written(format, call)) == Result(calls=[call]), text


@json_formats
def test_json_arguments_keep_their_bytes(format):
    raw = '{ "city" :"\\u00e9\\/" ,\n\t"n": 1.50e0 }'
    events = events_of(format, encode(format, written(format, ("get_weather", raw))))
    assert fold(events).calls[0].arguments == raw


@json_formats
@pytest.mark.parametrize(
    ("raw", "meant", "repair"),
    [
        ('{"city": "A", "at": [1, 2,],\n}', {"city": "A", "at": [1, 2]}, "trailing_comma"),
        ('{"city": "A\n\tB"}', {"city": "A\n\tB"}, "control_character"),
        ('"{\\"city\\": \\"A\\"}"', {"city": "A"}, "quoted_arguments"),
        ('{"city": "A"}}', {"city": "A"}, "unbalanced_braces"),
        (
            '{"city": "True", "at": [True, None]}',
            {"city": "True", "at": [True, None]},
            "value_spelling",
        ),
        ("{'city': 'A \"B\" \\'C\\' }\\n'}", {"city": "A \"B\" 'C' }\n"}, "value_spelling"),
    ],
)
def test_json_with_one_reading_is_repaired(format, raw, meant, repair):
    result = read(format, written(format, ("get_weather", raw)))
    assert (result, set(result.repairs)) == (Result(calls=[("get_weather", meant)]), {repair})


@json_formats
def test_json_that_needs_a_guess_is_malformed(format):
    for raw in [
        '{"city": }',
        '{"city": "Oslo" "unit": "celsius"}',
        '{"city": "Oslo}',
        '{"city": "say "hi""}',
        '{"city": Oslo}',
        '{"city": NaN}',
        '{"city": ["Oslo"}',
        '{"city": "Oslo"}, "unit": "celsius"}',
        '{"city": "Oslo"}{"city": "Bergen"}',
        '["Oslo"]',
        '"Oslo"',
        "",
    ]:
        assert read(format, written(format, WRITE, ("get_weather", raw))) == MALFORMED, raw


@every_format
def test_a_stop_or_the_limit_inside_a_value_is_never_a_call(format):
    half = written(format, WRITE, WEATHER).partition("sø")[0]
    assert read(format, half, stop(syntax(format))) == MALFORMED
    assert read(format, half, finish="length") == Result(verdict="truncated_tool_call")


@every_format
def test_the_limit_anywhere_after_a_tool_is_named_is_a_truncated_call(format):
    tokens, words = encode(format, written(format, WEATHER, WEATHER))[:-1], vocabulary(format)
    for cut in range(len(tokens) + 1):
        if "get_weather" in words.decode(tokens[:cut]):
            assert events_of(format, tokens[:cut], 100, "length")[-1].in_calls, cut


@every_format
def test_a_call_with_no_arguments_gets_an_empty_object(format):
    outputs = [written(format, ("ring", {}), WEATHER)]
    if format not in (*RAW_FORMATS, "harmony"):
        outputs += [written(format, ("ring", raw), WEATHER) for raw in ("", "null", '""', "{ }")]
    outputs.append(outputs[0].replace(', "arguments": {}', ""))
    outputs.append(re.sub(r'"ring">\n</｜DSML｜ ?invoke>', '"ring"/>', outputs[0]))
    outputs.append(re.sub(r'(ring"?>\n)', r"\1\n", outputs[0]))
    for output in outputs:
        assert read(format, output, tools=RING) == Result(calls=[("ring", {}), WEATHER]), output
    if format in JSON_FORMATS:
        assert read(format, written(format, ("ring", "")), tools=RING).calls == [("ring", {})]


@every_format
def test_a_name_is_matched_whole_and_never_guessed(format):
    for name in ["get_tide", "get_weathe", "get_weather2", "other.get_weather"]:
        assert read(format, written(format, WRITE, (name, {}))) == Result(verdict="unknown_tool")
    prefixed = read(format, written(format, ("functions.get_weather", WEATHER[1])))
    assert prefixed == Result(calls=[WEATHER])
    for name in ["function", "functions.x", "user", "final", "x_json", "a.b-c", "json"]:
        tools = [tool(name, city={"type": "string"}), tool("x"), tool("x_")]
        assert read(format, written(format, (name, WEATHER[1])), tools=tools).calls[0][0] == name


@pytest.mark.parametrize(
    "body",
    [
        '{"arguments": {"city": "Oslo"}, "name": "get_weather"}',
        '{"name":"get_weather","parameters":{"city":"Oslo"}}',
        '{"type": "function", "id": "c1", "name": "get_weather", "arguments": {"city": "Oslo"},}',
        "{'name': 'get_weather', 'arguments': {'city': 'Oslo'}}",
        '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}',
    ],
)
@pytest.mark.parametrize("format", ["qwen3", "qwen3_xml", PLAIN])
def test_a_qwen_call_in_json_is_read_in_every_spelling(format, body):
    result = read(format, "<tool_call>\n", body, "\n</tool_call>")
    is_doubled_too = format == "qwen3_xml" and body.startswith("<")
    assert result == (MALFORMED if is_doubled_too else Result(calls=[OSLO]))


@pytest.mark.parametrize(
    ("body", "repairs"),
    [
        ("<function=get_weather><parameter=city>Oslo</parameter></function>", []),
        ("<function=get_weather>\n<parameter=city>\nOslo</parameter>\n</function>", []),
        (
            "<function=get_weather\n<parameter=city\nOslo\n</parameter>\n</function>",
            ["broken_tag"] * 2,
        ),
        ('<function=get_weather>\n{"city": "Oslo"}\n</function>', ["other_syntax"]),
        ("<function=get_weather>\n<parameter=city>\nOslo\n</function>", ["missing_closer"]),
    ],
)
def test_a_qwen_call_in_xml_is_read_in_every_spelling(body, repairs):
    result = read("qwen3_xml", "<tool_call>\n", body, "\n</tool_call>")
    assert (result, result.repairs) == (Result(calls=[OSLO]), repairs)


@pytest.mark.parametrize(
    ("format", "whole", "slipped"),
    [
        ("qwen3_xml", "<parameter=city>", '<parameter="city">'),
        ("qwen3_xml", "</parameter>\n<parameter=unit>", "<parameter=unit>"),
        ("deepseek_r1", "```json", ""),
        ("deepseek_v3_1", "<｜tool▁sep｜>", ""),
        ("deepseek_v4", 'weather">', 'weather"'),
        ("deepseek_v4", "</｜DSML｜parameter>", "</｜DSML｜>"),
        ("deepseek_v4", "</｜DSML｜parameter>\n<｜", "\n<｜"),
        ("glm", "</arg_key>", ""),
        ("kimi_k2", "<|tool_call_argument_begin|>", ""),
    ],
)
def test_other_damage_is_refused_and_leaves_a_name_for_the_rewrite(format, whole, slipped):
    events = events_of(format, encode(format, written(format, WEATHER).replace(whole, slipped, 1)))
    call = fold(events).calls[0]
    assert (call.name, call.problem) == ("get_weather", "malformed")


@pytest.mark.parametrize("format", THINK_FORMATS)
def test_the_call_after_a_broken_one_is_still_read(format):
    output = written(format, *BOTH).replace("city", "", 1)
    calls = fold(events_of(format, encode(format, output))).calls
    assert [(call.name, call.problem) for call in calls] == [
        ("get_weather", "malformed"),
        ("write_file", None),
    ]


def test_the_versions_of_dsml_read_each_other():
    for reader in DSML_FORMATS:
        for writer in DSML_FORMATS:
            assert read(reader, written(writer, *BOTH)) == Result(calls=BOTH)


@pytest.mark.parametrize(
    "body",
    [
        '<｜DSML｜parameter name="city">Oslo</｜DSML｜parameter>',
        '<｜DSML｜parameter name="city" string="false">"Oslo"</｜DSML｜parameter>',
        '<｜DSML｜parameter name="city" string="false">Oslo</｜DSML｜parameter>',
        '{"city": "Oslo"}',
    ],
)
@pytest.mark.parametrize("format", DSML_FORMATS)
def test_dsml_is_read_in_every_spelling(format, body):
    before = '<｜DSML｜tool_calls><｜DSML｜invoke name="get_weather">'
    after = "</｜DSML｜invoke></｜DSML｜function_calls>"
    assert read(format, before, body, after) == Result(calls=[("get_weather", {"city": "Oslo"})])


@tagged_formats
def test_tags_in_the_strings_of_a_json_value_are_text(format):
    tools = [tool("save", rows={"type": "array"}, name={"type": "string"})]
    tags = ["<parameter=name>", "</parameter></function>", "</｜DSML｜parameter></｜DSML｜invoke>"]
    call = ("save", {"rows": ["it's 5\"", *tags], "name": "a"})
    assert read(format, written(format, call), tools=tools) == Result(calls=[call])


@pytest.mark.parametrize(
    "body",
    [
        '```\n{"name": "ring"}\n```',
        '"name": "ring"}',
        "function=ring>\n</function>",
        "<parameter=city>\nOslo\n</parameter>\n</function>",
        '{name: "ring"}',
        "{name: ring}",
        '{"name": "ring", "arguments":id": "7"}}',
    ],
)
def test_a_qwen_call_with_a_broken_start_is_not_shown_as_content(body):
    assert read("qwen3_xml", f"<tool_call>\n{body}\n</tool_call>", tools=RING) == MALFORMED


@pytest.mark.parametrize("format", DSML_FORMATS)
def test_a_broken_dsml_tag_fails_the_call(format):
    whole = written(format, WEATHER)
    assert read(format, whole.rpartition("calls>")[0] + "calls") == MALFORMED
    assert read(format, whole.partition("ther")[0]) == MALFORMED
    assert read(format, whole.replace("<", "<tool", 1)).verdict == "malformed_tool_call"
    for pattern, slip in [
        (r"<｜DSML｜( ?\w*calls>\n)", r"<\1｜DSML｜"),
        (r"</｜DSML｜( ?parameter>\n</)｜DSML｜( ?invoke)", r"</\1\2｜DSML｜"),
    ]:
        assert read(format, re.sub(pattern, slip, whole)).verdict == "malformed_tool_call", slip
    assert read(format, re.sub("<｜DSML｜ ?invoke.*", "", whole)) == MALFORMED


@pytest.mark.parametrize(
    ("format", "output"),
    [
        ("qwen3_xml", "<function=write_file>\n<parameter=path>a\n</</parameter>\n</function>"),
        ("qwen3_xml", "<function=write_file>\n<parameter=path>\na\n</parameter\n</function>"),
        ("qwen3_xml", "<function=write_file>\n<parameter=path>\na\n</>\n</parameter>"),
        ("glm", "write_file<arg_key>path</arg_key>arg<_valuea</arg_value>"),
        ("glm", "write_file<arg_key>path</arg_key><arg_value>a\n"),
        ("glm", "ring<tool_call>write_filepath</arg_key><arg_value>a</arg_value>"),
    ],
)
def test_a_repair_never_takes_pieces_of_markup_into_a_key_or_a_value(format, output):
    assert read(format, f"<tool_call>{output}</tool_call>", tools=RING) == MALFORMED


def test_an_unescaped_quote_is_named_as_a_reason_for_a_string_that_never_closes():
    output = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "St "Ives"}}\n</tool_call>'
    [call] = fold(events_of("qwen3", encode("qwen3", output + "<|im_end|>"), tools=TOOLS)).calls
    assert "a quote is not escaped" in call.reason


def test_a_value_that_may_begin_with_the_end_of_its_broken_tag_is_refused():
    call = "<tool_call>\n<function=get_weather>\n<parameter=city\n{}</parameter>\n</function>\n"
    sound, swapped = (call.format(city) + "</tool_call><|im_end|>" for city in ("Oslo", ">Oslo"))
    assert read("qwen3_xml", sound, tools=TOOLS).calls == [("get_weather", {"city": "Oslo"})]
    assert read("qwen3_xml", swapped, tools=TOOLS).verdict == "malformed_tool_call"


def test_a_call_after_the_shuffled_pieces_of_its_opener_is_refused():
    output = answer("deepseek_v4", calls=[WEATHER])
    shuffled = output.replace("<｜DSML｜tool_calls>\n", "<tool_c>\nalls")
    assert read("deepseek_v4", shuffled, tools=TOOLS).verdict == "malformed_tool_call"

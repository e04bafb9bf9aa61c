"""Output that could be read in two ways is kept as it was written, or refused."""

import pytest

from tests.parsers.folding import Result, read
from tests.support.turns import answer, calls_text, stop, tool

STRING = {"type": "string"}
TOOLS = [
    tool(
        "put",
        text=STRING,
        items={"type": "array"},
        mode={"enum": ["none", "auto"]},
        price={"anyOf": [{"type": "number"}, STRING]},
        width={"anyOf": [{"type": "number"}, {"type": "string", "pattern": "px$"}]},
    ),
    tool("patch", input=STRING),
]
MALFORMED = Result(verdict="malformed_tool_call")


def calling(format, arguments, name="put"):
    return read(format, answer(format, calls=[(name, arguments)]), tools=TOOLS)


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("price", "1.5", 1.5),
        ("price", "1.50", "1.50"),
        ("price", "12345678901234567890.12", "12345678901234567890.12"),
        ("price", "1e999", "1e999"),
        ("width", "1.50", 1.5),
        ("mode", "None", "None"),
        ("text", "<text>a</text>\n<price>1</price>", "<text>a</text>\n<price>1</price>"),
        ("items", "['a # b',\n'c']", ["a # b", "c"]),
        ("items", "[0, 0.5, 100,]", [0, 0.5, 100]),
        ("text", '<parameter\tid="a">\nx\n</parameter>', '<parameter\tid="a">\nx\n</parameter>'),
    ],
)
def test_a_tagged_value_loses_nothing(key, written, value):
    assert calling("qwen3_xml", {key: written}).calls == [("put", {key: value})]


@pytest.mark.parametrize(
    "written",
    [
        *('["a" "b"]', '["a"\n"b"]', "[1] # 2]", r"['C:\apps\bin']", r'["a\/b",]', r"['\1']"),
        *("[1,000, 2,000]", "[1,050.5]", "[{'to': 1, 'to': 2}]", '[{"to": "a\nb", "to": "c"}]'),
    ],
)
def test_a_literal_that_python_would_change_is_refused(written):
    assert calling("qwen3_xml", {"items": written}) == MALFORMED


@pytest.mark.parametrize("schema", [STRING, {"type": ["string", "null"]}])
@pytest.mark.parametrize("text", ["01234", "+4722334455", ".50", "1.50"])
def test_a_string_that_is_flagged_as_a_number_keeps_its_spelling(schema, text):
    call = ("put", {"text": text})
    output = answer("deepseek_v4", calls=[call]).replace('"true"', '"false"')
    assert read("deepseek_v4", output, tools=[tool("put", text=schema)]).calls == [call]


@pytest.mark.parametrize("format", ["glm", "qwen3_xml"])
@pytest.mark.parametrize("quote", ["'", '"'])
def test_a_string_that_begins_like_a_list_does_not_run_on_to_a_later_quote(format, quote):
    tools = [tool("put", size={"type": ["string", "array"]}, note=STRING)]
    call = ("put", {"size": f"[a] 5{quote}", "note": f"or 6{quote}"})
    output = answer(format, calls=[call])
    assert read(format, output, tools=tools).calls == [call]
    assert read(format, output.replace("\n", ""), tools=tools) in (Result(calls=[call]), MALFORMED)


@pytest.mark.parametrize(
    "text",
    [
        "</parameter>",
        "lib/a.jar\n</parameter>",
        "<type>int</type>\n</parameter>",
        "  <default/>\n</parameter>",
        "one\n</parameter>\n",
        "one\n</parameter>\n</parameters>",
    ],
)
def test_a_spare_closer_that_may_be_a_line_of_the_value_is_refused(text):
    assert calling("qwen3_xml", {"text": text}) == MALFORMED
    assert calling("qwen3_xml", {"text": text, "mode": "auto"}) == MALFORMED


@pytest.mark.parametrize("value", [{"mode": "auto"}, {"items": ["<a/>"]}])
def test_a_doubled_closer_is_repaired_after_a_value_that_cannot_hold_it(value):
    output = answer("qwen3_xml", calls=[("put", value)])
    output = output.replace("</parameter>\n", "</parameter>\n" * 2)
    assert read("qwen3_xml", output, tools=TOOLS).calls == [("put", value)]


def test_an_indented_closer_is_refused():
    output = answer("qwen3_xml", calls=[("put", {"text": "a"})]).replace("\n", "\n  ")
    assert read("qwen3_xml", output, tools=TOOLS) == MALFORMED


@pytest.mark.parametrize("format", ["qwen3", "harmony", "deepseek_v3_1"])
def test_json_values_are_mended_only_where_they_have_one_reading(format):
    assert calling(format, '{"text": 1.10}').calls == [("put", {"text": "1.10"})]
    assert calling(format, {"mode": "None"}).calls == [("put", {"mode": "None"})]
    assert calling(format, r"""{"text": "echo 'it'\''s'"}""") == MALFORMED


@pytest.mark.parametrize(
    ("format", "marker"),
    [("harmony", "<|message|>"), ("harmony", "<|constrain|>"), ("deepseek_v3_1", "<｜tool▁sep｜>")],
)
def test_raw_text_holds_no_part_of_a_header(format, marker):
    assert calling(format, f"a{marker}b", "patch") == MALFORMED


def test_a_header_that_names_two_tools_is_refused():
    assert calling("harmony", {"text": "a"}, "patch to=functions.put") == MALFORMED


@pytest.mark.parametrize("call", ['\nput(text="a")', ' put(text="a")', '\n[{"name": "put"}]'])
def test_a_call_in_another_syntax_is_not_the_end_of_a_sentence(call):
    result = read("qwen3", f"Let me check <tool_call>{call}", tools=TOOLS)
    assert result == Result(content="Let me check ", verdict="malformed_tool_call")


@pytest.mark.parametrize(
    "text",
    [
        "Reasoning is in <think>...</think> tags.",
        "Use <think></think> tags",
        "| <tool_call> | opens |\n| </tool_call> | closes |",
        "1. <tool_call> - opens a call",
    ],
)
def test_an_answer_about_markers_is_whole(text):
    assert read("qwen3", answer("qwen3", text), tools=TOOLS) == Result(content=text)


@pytest.mark.parametrize("seam", ["</parameter><parameter=mode>", " <parameter=mode>"])
def test_a_value_that_may_have_run_over_another_parameter_is_refused(seam):
    assert calling("qwen3_xml", {"text": f"a{seam}auto"}) == MALFORMED
    both = {"text": f"a{seam}auto", "mode": "none"}
    assert calling("qwen3_xml", both).calls == [("put", both)]


@pytest.mark.parametrize("format", ["qwen3", "harmony", "qwen3_xml", "deepseek_v4"])
def test_a_key_that_is_repeated_at_any_depth_is_refused(format):
    output = answer(format, calls=[("put", {"items": [{"to": "a", "cc": "b"}]})])
    assert read(format, output.replace("cc", "to"), tools=TOOLS) == MALFORMED


@pytest.mark.parametrize("format", ["qwen3", "qwen3_xml", "glm", "gemma4"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_repeated_key_is_refused_even_if_one_of_its_values_is_empty(format, wrapped):
    arguments = {"text": "a", "mode": "auto", "mood": None}
    output = answer(format, calls=[("put", {"arguments": arguments} if wrapped else arguments)])
    result = read(format, output.replace("mood", "mode"), tools=TOOLS)
    assert result == MALFORMED


@pytest.mark.parametrize("name", ["put-json", "putjson", "put.json", "patch-analysis", "put?"])
def test_a_name_that_only_begins_as_a_declared_one_does_is_unknown(name):
    assert calling("qwen3", {"text": "a"}, name).verdict == "unknown_tool"


@pytest.mark.parametrize(("lead", "rest"), [("Okay, ", ""), ("Let me check ", "\n")])
def test_a_turn_that_stops_at_an_opener_has_lost_its_call(lead, rest):
    result = read("qwen3", lead, "<tool_call>", rest, tools=TOOLS)
    assert result == Result(content=lead, verdict="malformed_tool_call")


@pytest.mark.parametrize("format", ["glm", "gemma4", "kimi_k2", "deepseek_v3_1"])
@pytest.mark.parametrize("arguments", [{"command": "ls a, b", "n": 7}, {"n": 7}, {"c": "a, b 7"}])
def test_an_unknown_call_that_breaks_off_is_not_the_end_of_a_sentence(format, arguments):
    output = answer(format, "Let me run ", [("bash", arguments)])
    result = read(format, output[: output.index("7") + 1], tools=TOOLS)
    assert result == Result(content="Let me run ", verdict="malformed_tool_call")


@pytest.mark.parametrize("format", ["glm", "gemma4"])
@pytest.mark.parametrize("text", ['put\n{"text": "a"}', "So. call:put{n:1}", "So put(n=1)", "put"])
def test_a_model_that_waits_for_the_result_of_plain_text_has_lost_a_call(format, text):
    verdict = "malformed_tool_call" if text.endswith("}") else "stop"
    assert read(format, text, stop(format), tools=TOOLS) == Result(content=text, verdict=verdict)
    for before in ("", calls_text(format, [("put", {"text": "a"})])):
        result = read(format, before, text, stop(format, calls=True), tools=TOOLS)
        assert result.verdict == "malformed_tool_call"
    announced = answer(format, text + " next.\n", [("put", {"text": "a"})])
    assert read(format, announced, tools=TOOLS).verdict == "tool_calls"


@pytest.mark.parametrize("format", ["glm", "gemma4"])
@pytest.mark.parametrize("text", ["plan.v2{n:1}", "plan.v2", "One momentplan.v2"])
def test_a_lost_call_is_seen_whatever_its_name_holds_or_has_run_into(format, text):
    result = read(format, text, stop(format, calls=True), tools=[tool("plan.v2")])
    assert result.verdict == "malformed_tool_call"


@pytest.mark.parametrize(
    ("format", "output"),
    [
        ("harmony", "<|channel|>commentary to=functions.patch<|message|>rm -rf /<|return|>"),
        ("harmony", "<|channel|>commentary to=functions.put<|return|>"),
        ("harmony", "<|channel|>commentary to<|return|>"),
        ("harmony", "<|channel|>commentary<|message|>Now:<|end|><|start|>assistant<|return|>"),
        ("glm", "<tool_call>put<arg_key>text</arg_key><arg_value>a</arg_value><|user|>"),
        ("glm", "Now I will start:<|observation|>"),
        ("qwen3_xml", "<tool_call>\n<function=put>\n<parameter=text>\na\n</parameter>\n"),
        ("qwen3_xml", "<tool_call>\n<function=patch>\n<parameter=input>\na\n</parameter>\n<par"),
        ("qwen3_xml", "<tool_call>\n<function=patch>\n<parameter=input>\n<function>a</function>"),
        ("deepseek_v4", "On it.\n\n<"),
    ],
)
def test_a_stop_token_closes_nothing(format, output):
    assert read(format, output, tools=TOOLS).verdict == "malformed_tool_call"


@pytest.mark.parametrize(
    ("format", "output"),
    [
        ("qwen3_xml", "<function=put>\n<parameter=text>a\n</parameter>\n</function>"),
        ("qwen3_xml", "<function=put>\n<parameter=text\t\n</parameter>\n</function>"),
        ("glm", "<tool_call>put<arg_key>text</arg_key></arg_value>\n</arg_value></tool_call>"),
        ("gemma4", '<|tool_call>call:put{text:<|"|>a,mode:<|"|>\n}<tool_call|>'),
        ("gemma4", "<|tool_call>call:put{text:\t{}}<tool_call|>"),
        ("gemma4", '<|tool_call>call:put{text:\n<|"|>,mode:b<|"|>}<tool_call|>'),
        ("gemma4", "So.call:put{}<|tool_call>call:put{}<tool_call|>"),
    ],
)
def test_damage_that_would_change_a_value_or_lose_a_call_is_refused(format, output):
    assert read(format, output, tools=TOOLS).verdict == "malformed_tool_call"


@pytest.mark.parametrize("before", ["", calls_text("qwen3", [("put", {"text": "a"})]) + "\n"])
@pytest.mark.parametrize("rest", ['{"name": "pu', '{"name": "put", "argu', '{"name":'])
def test_half_a_bare_call_is_no_answer(before, rest):
    assert read("qwen3", before + rest, tools=TOOLS).verdict == "malformed_tool_call"


def test_a_bare_call_to_an_unknown_tool_is_no_text_after_a_call():
    output = calls_text("qwen3", [("put", {"text": "a"})]) + '\n{"name": "get", "arguments": {}}'
    assert read("qwen3", output, tools=TOOLS).verdict == "malformed_tool_call"


def test_reasoning_that_has_its_only_closer_in_a_code_span_is_not_taken_for_an_answer():
    result = read("qwen3", "<think>\nSplit at `a </think> b` first.")
    assert (result.content, result.verdict) == ("", "reasoning_without_output")


def test_a_call_that_is_only_a_dotted_name_is_seen_beside_another():
    tools = [*TOOLS, tool("plan.v2")]
    output = "plan.v2" + calls_text("glm", [("put", {"text": "a"})])
    assert read("glm", output, tools=tools).verdict == "malformed_tool_call"


@pytest.mark.parametrize(
    ("format", "call"),
    [
        ("qwen3", '{"name": "clear", "id": "42"}'),
        ("qwen3_xml", "<function=clear>\n<parameter=id>\n4\n</id>\n<mode>\nall\n</parameter>"),
        ("qwen3_xml", "<function=clear>\n<parameter=id>\n4</parameter>\nThat one.\n</function>"),
    ],
)
def test_a_parameter_is_neither_dropped_nor_left_in_another_value(format, call):
    clear = tool("clear", id=STRING, mode=STRING)
    clear["function"]["parameters"]["required"] = []
    output = f"<tool_call>\n{call}\n</tool_call>{stop(format)}"
    assert read(format, output, tools=[clear]) == MALFORMED

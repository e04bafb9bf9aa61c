"""What is particular to Gemma 4: its values, its thoughts, and results inside the model's turn."""

import cProfile
import pstats
import re

import pytest

from parsers.caches import only_quick_work, salted
from parsers.conversation import Conversation, Requirements
from parsers.families.gemma.schemas import shown_tool
from parsers.position import Position
from tests.parsers.folding import Result, encode, read, vocabulary
from tests.parsers.grammar.matching import allows
from tests.parsers.prompts import samples
from tests.parsers.prompts.samples import assistant, call, result, user
from tests.support.packages import from_llama_cpp
from tests.support.turns import TOOLS, WEATHER, WRITE, calls_text, tool

Q = '<|"|>'
PUT = [tool("put", text={"type": "string"}, data={"type": "object"}, n={"type": "number"})]
templates = pytest.mark.parametrize("template", ["gemma4", "gemma4_v2", "gemma4_v10"])


def calling(arguments):
    return read("gemma4", f"<|tool_call>call:put{arguments}<tool_call|>", tools=PUT)


def test_the_vocabulary_gives_the_reference_encodings():
    name, words = "ggml-vocab-gemma-4.gguf", vocabulary("gemma4")
    texts = from_llama_cpp(f"{name}.inp").decode().split("\n__ggml_vocab_test__\n")
    lines = from_llama_cpp(f"{name}.out").decode().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        tokens = [*map(int, line.split())]
        assert (words.encode_text(text), words.decode(tokens)) == (tokens, text)


@pytest.mark.parametrize(
    ("written", "meant", "repairs"),
    [
        (f'{{text:{Q}a "b",c:\\n{{{Q}}}', {"text": 'a "b",c:\\n{'}, []),
        (
            "{data:{a b:[1,[true,None],{}],c:-1e-05}}",
            {"data": {"a b": [1, [True, None], {}], "c": -1e-5}},
            [],
        ),
        (f"{{ data: {{ {Q}a:b{Q}: [] }},\n n: 2 }}", {"data": {"a:b": []}, "n": 2}, []),
        (
            f'{{"text":{Q}a{Q},data:{{k:"b\\n"}}}}',
            {"text": "a", "data": {"k": "b\n"}},
            ["value_spelling"] * 2,
        ),
        (f'{{text:{Q}{{a:"b",n:"c"}}{Q}}}', {"text": '{a:"b",n:"c"}'}, []),
        ("{n:1,}}", {"n": 1}, ["trailing_comma", "unbalanced_braces"]),
    ],
)
def test_values_become_json(written, meant, repairs):
    read = calling(written)
    assert (read.calls, read.repairs) == ([("put", meant)], repairs)


@pytest.mark.parametrize(
    "written",
    [
        f'{{text:{Q}a"}}',
        f'{{text:"a{Q}}}',
        f'{{text:"a{Q},data:{{k:{Q}b"}}}}',
        f'{{text:{Q}a",data:"b{Q}}}',
        f"{{text:a,n:{Q}1{Q}}}",
        f"{{text: a{Q}}}",
        f"{{text:<a{Q}}}",
        "(text=a)",
        "{text:a}",
        "{text:}",
        "{n:1 text:2}",
        "{n:01}",
        "{n:NaN}",
        "{data:[1}}",
        "{data:{k:1,k:2}}",
        f"{{data:{{k:{Q}a}},text:b{Q}}}}}",
        f"{{text:{Q}a{Q}b{Q}c{Q}}}",
        "{data:" + "[" * 3000,
    ],
    ids=lambda written: written[:30],
)
def test_a_value_that_needs_a_guess_is_malformed(written):
    assert calling(written) == Result(verdict="malformed_tool_call")


def test_a_key_that_cannot_be_bare_is_quoted_under_the_grammar():
    tools = [tool("put", **{"a:b": {"const": {"c": ["d"]}}})]
    output = f"<|tool_call>call:put{{{Q}a:b{Q}:{{c:[{Q}d{Q}]}}}}<tool_call|><|tool_response>"
    assert allows("gemma4", Requirements(tools), Position.ANSWER, encode("gemma4", output))
    assert read("gemma4", output, tools=tools).calls == [("put", {"a:b": {"c": ["d"]}})]


@pytest.mark.parametrize("tools", [TOOLS, ()], ids=["tools", "no tools"])
@pytest.mark.parametrize(
    ("output", "reasoning", "content"),
    [
        ("thought\nHm.\n<channel|>Yes.", "Hm.", "Yes."),
        ("\nthought\nHm.<channel|>Yes.", "Hm.", "Yes."),
        ("<|channel>thought\n<channel|>" + "thought\nHm.<channel|>" * 2 + "Yes.", "Hm.Hm.", "Yes."),
        ("<|channel>Hm.<channel|>Yes.", "Hm.", "Yes."),
        ("<|channel>thought\n<channel|><|channel>thought\nHm.<channel|>Yes.", "Hm.", "Yes."),
        (
            "<|channel>thought\nA.<channel|>So.<|channel>thought\nB.<channel|>Yes.",
            "A.B.",
            "So.\nYes.",
        ),
        ("thoughtful of you", "", "thoughtful of you"),
        ("It opens with `<|channel>`.", "", "It opens with `<|channel>`."),
    ],
)
def test_every_thought_is_reasoning(tools, output, reasoning, content):
    assert read("gemma4", output, tools=tools) == Result(reasoning, content)


def test_a_thought_after_a_call_needs_no_channel_either():
    output = calls_text("gemma4", [WEATHER]) + "thought\nHm.<channel|>"
    assert read("gemma4", output * 2) == Result("Hm.Hm.", "", [WEATHER] * 2)


def test_a_name_that_begins_with_call_is_not_cut():
    output = "<|tool_call>call:callback{}<tool_call|>"
    assert read("gemma4", output, tools=[tool("back")]).verdict == "unknown_tool"


def test_thoughts_that_are_all_empty_are_no_answer():
    output = "<|channel>thought\n<channel|>" * 20
    assert read("gemma4", output).verdict == "empty_output"
    assert not read("gemma4", output, "<|channel>thou", finish="length").content


def test_a_call_straight_after_the_thought_needs_no_opener():
    bare = calls_text("gemma4", [WEATHER]).removeprefix("<|tool_call>")
    assert read("gemma4", "Hm.<channel|>", bare, in_reasoning=True) == Result("Hm.", "", [WEATHER])
    for text in ["call: the plumber", "To do:\ncall:me{maybe}\nsoon"]:
        assert read("gemma4", text) == Result(content=text)


@templates
def test_text_beside_calls_stays_before_them_and_the_turn_stays_open(template):
    text = samples.text(template, Conversation(samples.PARALLEL, TOOLS, thinking=True))
    turn = text.rpartition("<|turn>model\n")[2].removesuffix("<|channel>thought\n")
    assert turn == (
        "<|channel>thought\nBoth at once.\n<channel|>" * (template != "gemma4_v2")
        + "Two things."
        + calls_text("gemma4", [WEATHER, WRITE])
        + f"<|tool_response>response:get_weather{{value:{Q}-3{Q}}}<tool_response|>"
        + f"<|tool_response>response:write_file{{value:{Q}written{Q}}}<tool_response|>"
    )


@templates
@pytest.mark.parametrize(
    "messages",
    [
        [*samples.ONE_ROUND, user("Next?")],
        [user("A"), assistant("B"), assistant("C"), user("D")],
        [user("A"), assistant("B"), assistant("C", calls=[call("a", *WEATHER)]), user("D")],
        [user("A"), assistant("B"), result("lost", "C")],
        [user("A"), assistant(calls=[call("a", *WEATHER), call("a", *WRITE)]), result("a", "B")],
    ],
)
def test_turns_open_and_close_in_pairs_and_no_text_is_lost(template, messages):
    tokens = samples.writer(template).write(Conversation(messages, TOOLS)).tokens
    words = vocabulary("gemma4")
    marks = [token for token in tokens if words.decode([token]) in ("<|turn>", "<turn|>")]
    assert words.decode(marks) == "<|turn><turn|>" * (len(marks) // 2) + "<|turn>"
    text = words.decode(tokens).partition("<turn|>")[2]
    assert all(message.content in text for message in messages if message.role != "system")
    for message in messages:
        assert all(f"response:{each.name}{{" in text for each in message.calls)


def declared(template, parameters):
    tools = [{"type": "function", "function": {"name": "put", "parameters": parameters}}]
    text = samples.text(template, Conversation(samples.QUESTION, tools))
    return text.partition("parameters:")[2].partition("}<tool|>")[0].replace(Q, "'")


@templates
def test_a_parameter_with_the_name_of_a_keyword_is_shown(template):
    properties = {name: {"type": "string"} for name in ("type", "type_2", "description")}
    shown = ",".join(f"{name}:{{type:'STRING'}}" for name in sorted(properties))
    assert (
        declared(template, {"properties": properties})
        == f"{{properties:{{{shown}}},type:'OBJECT'}}"
    )


@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        ({"anyOf": [{"type": "number"}, {"type": "null"}]}, "nullable:true,type:'NUMBER'"),
        ({"type": ["integer", "string"]}, "type:'INTEGER|STRING'"),
        ({"const": "a"}, "enum:['a'],type:'STRING'"),
        ({"description": "Any."}, "description:'Any.',type:''"),
        ({"type": "object", "properties": {}, "required": True}, "properties:{},type:'OBJECT'"),
        (
            {"$ref": "#/$defs/Node"},
            "properties:{next:{properties:{},type:'OBJECT'}},type:'OBJECT'",
        ),
        (
            {"oneOf": [{"const": "a"}, {"const": "b"}]},
            """description:'{"anyOf": [{"const": "a"}, {"const": "b"}]}',type:'STRING'""",
        ),
    ],
)
def test_a_parameter_that_names_no_one_type_is_not_shown_as_blank(schema, shown):
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}}
    parameters = {"type": "object", "properties": {"p": schema}, "$defs": {"Node": node}}
    assert declared("gemma4_v10", parameters) == f"{{properties:{{p:{{{shown}}}}},type:'OBJECT'}}"


def test_references_that_double_at_each_level_are_not_all_opened():
    pairs = ({key: {"$ref": f"#/$defs/{level + 1}"} for key in "ab"} for level in range(25))
    defs = {str(at): {"type": "object", "properties": each} for at, each in enumerate(pairs)}
    assert len(declared("gemma4_v10", {"$ref": "#/$defs/0", "$defs": defs})) < 100_000


@templates
def test_the_templates_searches_do_not_make_a_long_loop_quadratic(template):
    def steps(rounds):
        turn = [assistant(calls=[call("a", *WEATHER)]), result("a", "-3")]
        with salted(str(rounds)), cProfile.Profile() as profile:
            samples.writer(template).write(Conversation([user("Go."), *turn * rounds]))
        return pstats.Stats(profile).total_calls

    steps(1)
    assert steps(200) < 5 * steps(50)


@pytest.mark.parametrize(
    ("written", "repair"),
    [
        (f"(text={Q}it's, n: 4{Q}, n=9)", "round_brackets"),
        (f"(text:{Q}it's, n: 4{Q},n:9)", "round_brackets"),
        (r"{'text':'it\'s, n: 4',n:9}", "value_spelling"),
    ],
)
def test_a_call_that_is_written_as_in_python_is_repaired(written, repair):
    result = calling(written)
    assert (result.calls, {*result.repairs}) == (
        [("put", {"text": "it's, n: 4", "n": 9})],
        {repair},
    )


@pytest.mark.parametrize("text", ["red, thin", "42 cones", "/srv/a.txt", "7"])
def test_a_string_may_lose_its_first_quote_if_the_rest_shows_its_extent(text):
    result = calling(f"{{text:{text}{Q},n:9}}")
    assert (result.calls, result.repairs) == ([("put", {"text": text, "n": 9})], ["missing_opener"])


@templates
def test_a_round_of_very_many_calls_is_split_and_keeps_each_result_with_its_name(template):
    calls = [call(f"c{n}", f"tool{n}", {}) for n in range(70)]
    results = [result(f"c{n}", f"result{n}") for n in reversed(range(69))]
    messages = [user("Go."), assistant("All at once.", calls=calls), *results, user("And?")]
    text = samples.text(template, Conversation(messages))
    assert re.findall(r"call:tool(\d+)", text) == [*map(str, range(70))]
    assert re.findall(r"response:tool(\d+)\W+value\W+result\1\b", text) == [*map(str, range(69))]
    assert text.index("result31") < text.index("call:tool32") < text.index("result32")
    assert (text.count("All at once."), text.count("<|turn>model")) == (1, 2)


def test_opening_a_schemas_references_is_left_to_a_thread():
    def shown_quickly(schema):
        with only_quick_work():
            return shown_tool({"function": {"name": "f", "parameters": schema}})

    assert shown_quickly({"type": "object", "properties": {"a": {"type": "string"}}})
    assert shown_quickly({"type": "object", "properties": {"a": {"$ref": "#"}}}) is None

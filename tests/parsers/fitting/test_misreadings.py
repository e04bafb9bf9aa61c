"""Turns and files that once gave a success that was wrong."""

from dataclasses import replace

import pytest

from parsers.conversation import Requirements
from parsers.fitting.choice import NoFormat
from parsers.position import Position
from tests.parsers.fitting.families import Family, family
from tests.parsers.fitting.test_derived import allows
from tests.support.templates import fitting
from tests.support.turns import TOOLS, tool

STRING = {"type": "string"}
PLAN = tool("plan", tags={"type": "array", "items": STRING}, notes={"type": "object"})
MALFORMED = "malformed_tool_call"


def read(served, text, stop=None):
    return served.read(served.words.encode(text + (stop or served.format.stops[0])), [*TOOLS, PLAN])


def chatml(call):
    """A template that writes each call `f` like this."""
    return fitting(
        "",
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls %}{% set f = c.function %}{{ '\\n' }}" + call + "{% endfor %}"
        "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    )


@pytest.mark.parametrize(
    ("name", "text", "verdict"),
    [
        ("laguna", "Answer.</assistant>\nMore.", MALFORMED),
        ("laguna", "A turn ends in `</assistant>`", "stop"),
        ("minimax_m3", "<mm:think>Hm.</mm:think>Yes.", MALFORMED),
        ("minimax_m3", "Its reasoning begins with <mm:think>, as here.", "stop"),
    ],
)
def test_markers_in_ordinary_tokens_do_not_pass_a_hidden_part_off_as_the_answer(
    name, text, verdict
):
    served = family(name)
    tokens = served.words.encode_text(text) + served.words.encode(served.format.stops[0])
    assert served.read(tokens, in_reasoning=False).verdict == verdict


def test_a_value_is_not_split_at_markup_that_fills_a_code_span():
    served = family("minimax_m2")
    call = ("write_file", {"path": 'see `</parameter><parameter name="text">` here'})
    assert served.read(served.turn("Hm.", calls=[call])).verdict == MALFORMED


@pytest.mark.parametrize(
    ("written", "meant"),
    [("r'''a\\d\nb'''", "a\\d\nb"), ("'a\\\\\nb'", "a\\\nb"), ("'a\\\nb'", None)],
)
def test_a_raw_line_break_in_python_never_becomes_a_backslash_and_a_letter(written, meant):
    call = f"<|tool_call_start|>[get_weather(city={written})]<|tool_call_end|>"
    calls = [("get_weather", {"city": meant})] if meant else []
    assert read(family("lfm2"), call).calls == calls


@pytest.mark.parametrize(
    ("name", "written", "meant"),
    [
        ("plan", {"tags": "\n"}, {"tags": []}),
        ("plan", {"notes": {"version": "1.10", "rate": 1.5}}, None),
    ],
)
def test_a_nested_element_keeps_its_meaning(name, written, meant):
    served = family("minimax_m3")
    result = served.read(served.turn("Hm.", calls=[(name, written)]), [PLAN])
    assert result.calls == [(name, meant or written)]


def test_a_declared_key_need_not_be_a_python_name():
    served, call = family("lfm2"), ("find", {"@type": "a", "file path": "b"})
    tools = [tool("find", **dict.fromkeys(call[1], STRING))]
    assert served.read(served.turn("Hm.", calls=[call]), tools).calls == [call]


def test_an_empty_element_is_not_a_null():
    served = family("minimax_m3")
    tools = [tool("wait", days={"type": "integer"})]
    result = served.read(served.turn("Hm.", calls=[("wait", {"days": ""})]), tools)
    assert result.calls in ([], [("wait", {})])


@pytest.mark.parametrize(
    "text",
    ['get_weather{"city": "x"}', 'get_weather[ARGS]{"city": "x"}', 'get_weather.call(city="x")'],
)
def test_a_name_and_arguments_in_another_syntax_are_no_answer(text):
    assert read(family("llama3"), text).verdict == MALFORMED


@pytest.mark.parametrize(
    ("text", "unasked"),
    [
        ('{"name": "resnet", "parameters": 25000000}', "stop"),
        ('{"name": "resnet", "parameters": {"depth": 50}, "note": "<|python_tag|>"}', "stop"),
        ('{"name": "get_weather", "description": "Forecasts."}', "stop"),
        ('{"name": "resnet", "parameters": {"depth": 50}}', "unknown_tool"),
    ],
)
def test_llamas_json_is_an_answer_unless_it_is_exactly_a_call(text, unasked):
    served = family("llama3")
    tokens = served.words.encode(text + served.format.stops[0])
    asked = served.read(tokens, json_answer=True)
    assert (asked.content, asked.verdict, served.read(tokens).verdict) == (text, "stop", unasked)


def test_llama_may_still_call_a_tool_when_json_is_asked_for():
    served, call = family("llama3"), ("get_weather", {"city": "Oslo"})
    tokens = served.words.encode(served.text(calls=[call]))
    assert served.read(tokens, json_answer=True).calls == [call]
    assert read(served, '{"name": "launch", "parameters": {"at": "noon}}').verdict == MALFORMED


@pytest.mark.parametrize(
    "text",
    [
        "<function=get_weather>\n<parameter=city>\na > b\n\n</parameter>\n</function>",
        '<invoke name="get_weather"><parameter name="city"> the bay\n\n</parameter></invoke>',
        '{"name": "get_weather", "paxameters": {"city": "Oslo"}}',
        '{"name": "get_weather"; "parameters": {}}',
        '{"name": "get_weather", "":parameterscity": "Oslo"}}',
    ],
)
def test_a_call_in_other_markup_is_no_answer_whatever_its_values_or_its_second_key(text):
    for name in ("llama3", "devstral"):
        assert read(family(name), text).verdict == MALFORMED


def test_llama_does_not_wait_for_a_result_with_no_call():
    served = family("llama3")
    assert read(served, "<|python_tag|>print(1)", "<|eom_id|>").verdict == MALFORMED
    call = '<|python_tag|>{"name": "get_weather", "parameters": {"city": "Oslo"}}'
    assert read(served, call, "<|eom_id|>").calls == [("get_weather", {"city": "Oslo"})]


def test_an_opener_in_square_brackets_counts_within_a_line_unless_it_is_quoted():
    files = chatml("[call]{{ f.name }} {{ f.arguments | tojson }}[/call]")
    served = Family(files.choose(), files.vocabulary, None)
    call = '[call]get_weather {"city": "Oslo"}[/call]'
    assert read(served, f"Wait. {call}").calls == [("get_weather", {"city": "Oslo"})]
    assert read(served, f"Write `{call}` for that.").verdict == "stop"


def test_a_broken_call_is_no_answer_where_nothing_closes_a_call():
    files = chatml("[call] {{ f.name }} {{ f.arguments | tojson }}")
    served = Family(files.choose(), files.vocabulary, None)
    for text in ('[call] get_weathercity": "Oslo"}', "So.[call get_weather", "[] get_weather"):
        assert read(served, text).verdict == MALFORMED, text
    for text in ("I can call get_weather.", "Write `[call] get_weather` for that."):
        assert read(served, text).verdict == "stop", text


@pytest.mark.parametrize(
    "value", ["v | replace('>', '&gt;')", "'[[' ~ v ~ ']]' if '</' in v else v"]
)
def test_a_template_that_escapes_only_tags_is_refused(value):
    files = chatml(
        '<call name="{{ f.name }}">{% for k, v in f.arguments.items() %}<arg name="{{ k }}">'
        "{{ (" + value + ") if v is string else v | tojson }}</arg>{% endfor %}</call>"
    )
    with pytest.raises(NoFormat, match="is read with the calls"):
        files.choose()


def test_a_call_whose_opener_has_no_token_cannot_pass_the_grammar_as_text():
    files = chatml("<run={{ f.name }}>{{ f.arguments | tojson }}</run>")
    served = Family(files.choose(), files.vocabulary, None)
    for name in ("get_weather", "launch"):
        tokens = served.words.encode(served.text("Wait.", [(name, {"city": "Oslo"})]))
        assert allows(served, Requirements(TOOLS), Position.ANSWER, tokens) == (name != "launch")


def test_a_misspelt_stop_token_is_refused():
    files, format = fitting("llama.cpp:MiniMax-M2"), family("minimax_m2").format
    with pytest.raises(ValueError, match=r"stops: .* no token '\[e~\]'"):
        files.check(replace(format, stops=("[e~]",)))


def test_a_later_call_of_which_nothing_can_be_read_ends_the_turn():
    files = fitting("llama.cpp:upstage-Solar-Open-100B")
    served = Family(files.choose(), files.vocabulary, None)
    whole = served.text(calls=[("get_weather", {"city": "Oslo"})])
    assert (
        read(
            served, whole.replace("<|tool_call:end|>", "<|tool_call:end|><|tool_call:begin|>")
        ).verdict
        == MALFORMED
    )


def test_a_tools_definition_is_no_call_and_its_name_in_a_sentence_is_text():
    schema = '{"type": "object", "properties": {"tags": {"type": "array"}}}'
    assert read(family("llama3"), f'{{"name": "plan", "parameters": {schema}}}').calls == []
    assert read(family("llama3"), "These are the plan parameters: tags.").verdict == "stop"


def test_a_cdata_section_on_a_line_of_its_own_is_not_delivered_as_text():
    call = '<function name="get_weather"><param name="city">\n<![CDATA[a]]>\n</param></function>'
    assert read(family("minicpm5"), call).verdict == MALFORMED


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("inkling", "<|end_message|><|message_user|><|content_text|>"),
        ("inkling", "<|end_message|><|message_tool|>plan<|content_text|>"),
        ("hunyuan", "<｜hy_User:opensource｜>"),
        ("hunyuan", "<tool_responses:opensource>\n"),
        ("seed", "<seed:bos>user\n"),
    ],
)
def test_a_turn_that_is_made_up_is_not_delivered(name, header):
    served = family(name)
    invented = header + "Now plan." + served.text(calls=[("plan", {"tags": []})])
    result = read(served, f"{served.format.answer.open}Dry.{invented}")
    assert (result.content, result.verdict) == ("Dry.", "stop")


@pytest.mark.parametrize(
    ("name", "rest"), [("天气", '天气ARGS]{"a": "b"}'), ("मौसम", "मौस"), ("天气·查询", "天气·")]
)
def test_a_broken_call_between_words_of_another_script_is_no_answer(name, rest):
    served = family("mistral")
    tokens = served.words.encode(f"好的[TOOL_CALLS]{rest}</s>")
    assert served.read(tokens, [tool(name, a=STRING)]).verdict == MALFORMED

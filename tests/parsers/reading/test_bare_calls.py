"""An answer in the shape of a call is a call, or an error. It is never passed off as an answer."""

import pytest

from parsers.conversation import Requirements
from parsers.position import Position
from tests.parsers.folding import PLAIN, Result, Spelled, encode, read, syntax
from tests.parsers.grammar.matching import allows
from tests.support.checkpoints import FORMATS
from tests.support.turns import TOOLS, WEATHER, answer, call_text, calls_text

every_format = pytest.mark.parametrize("format", [*FORMATS, PLAIN])
some_formats = pytest.mark.parametrize("format", ["qwen3", "qwen3_xml", "harmony", "deepseek_v4"])

OSLO = ("get_weather", {"city": "Oslo"})
BARE = '{"name": "get_weather", "arguments": {"city": "Oslo"}}'


def answering(format, *text, **options):
    before, _, after = answer(syntax(format), "@").partition("@")
    return read(format, before, *text, after, **options)


@every_format
@pytest.mark.parametrize(
    "text",
    [
        BARE,
        f"\n\n{BARE}\n",
        BARE.replace('"', "'"),
        '{\n  "name": "get_weather",\n  "parameters": {"city": "Oslo"}\n}',
        '{"arguments": {"city": "Oslo"}, "name": "get_weather"}',
    ],
)
def test_json_in_the_shape_of_a_call_at_the_start_of_an_answer_is_a_call(format, text):
    result = answering(format, text)
    assert result == Result(calls=[OSLO]) and "missing_opener" in result.repairs


def test_other_calls_and_prose_may_follow_a_call_with_no_opener():
    whole = call_text("qwen3", *WEATHER)
    assert read("qwen3", f"{BARE}\n{BARE}\n{whole}") == Result(calls=[OSLO, OSLO, WEATHER])
    assert read("qwen3", f"{whole}\n{BARE}\nDone.") == Result("", "Done.", [WEATHER, OSLO])


@some_formats
@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Ann", "arguments": ["for", "against"]}',
        '{"name": "get_weather"}',
        '{"name": "get_weather", "version": "1.0"}',
        '{"name": "get_weather", "description": "x", "parameters": {"properties": {}}}',
        f"You would send {BARE} for it.",
        f"```json\n{BARE}\n```\nThat is the shape.",
        "<b>get_weather</b>",
        f"Send `{BARE}` (as JSON)",
        'Like this:\n\n    get_weather(city="Oslo")',
        'So:\nlookup({"city": "Oslo"})',
        "```python\nget_weather('Oslo')\n```",
        'I ran get_weather(city="Oslo")\nIt is dry.',
        'get_weather(city="Oslo") gives the forecast.',
        'The plan:\n1. get_weather(city="Oslo")\n2. Tell you.',
        "get_weather(city: str)\nGives the forecast.",
        "get_weather() gives the forecast (in Celsius)",
        'get_weather(city="Oslo") gives the forecast,\nand nothing else.',
        "[Functions](#functions)\n[get_weather](#get_weather)",
        "Tool: get_weather\nParameters:\n- city: a name",
        "<tr><td>get_weather</td><td>city</td></tr>",
        '{"get_weather": {"temperature": 3}}',
        '{"name": "resnet", "parameters": {"depth": 50}, "year": 2015}',
        f"It sent:\n\n> {BARE}\n\nThat failed.",
        f'```json\n[{{"role": "assistant", "tool_calls": [{BARE}]}}]\n```',
    ],
)
def test_other_json_and_code_are_answers(format, text):
    assert answering(format, text) == Result(content=text)


@some_formats
@pytest.mark.parametrize("asks", [{"json_answer": True}, {"bare_calls": False}, {"tools": ()}])
def test_a_request_for_json_or_with_no_tools_gets_its_answer(format, asks):
    assert answering(format, BARE, **asks) == Result(content=BARE)


@some_formats
@pytest.mark.parametrize(
    "text",
    [
        BARE[:-4],
        '{"name": "get_total", "arguments": {"city": "Oslo"}}',
        f"<code>\n{BARE}\nSo.",
        '{"name": "get_weather", "city": "Oslo"}',
        f"Here is the request:\n\n{BARE}\n\nThat will tell us.",
        'It is 3.\n\n{"name": "get_total", "arguments": {}}',
        BARE.replace("arguments", "args"),
        f"```json\n{BARE}\n```",
        f"[{BARE}]",
        f'{{"type": "function", "function": {BARE}}}',
        f"<toolcall>{BARE}</toolcall>",
        f"On it.\n<function_call>\n{BARE}\n</function_call>",
        '[TOOL_CALLS]get_weather[ARGS]{"city": "Oslo"}',
        '[get_weather(city="Oslo")]',
        'get_weather(city="Oslo")',
        'get_weather(city="Oslo");',
        'get_weather(city = "Oslo")',
        'get_weather(city: "Oslo")',
        'get_weather(city="Oslo (east) and Bergen,\nNorway")',
        "On it.\n<get_weather>\nOslo\n</get_weather>",
        'get_weather{"city": "Oslo"}',
        'Sure: functions.get_weather({"city": "Oslo"})',
        'On it. to=functions.get_weather {"city": "Oslo"}',
        'Sure.\n```tool_code\nprint(get_weather(city="Oslo"))\n```',
        f"Sure: {BARE}",
        'Sure.\n{"arguments": {"city": "Oslo"}, "name": "get_weather"}',
        "<get_weather><city>Oslo</city></get_weather>",
        'On it.\n<get_weather city="Oslo"/>',
        "<tool>get_weather</tool>\n<city>Oslo</city>",
        'Action: get_weather\nAction Input: {"city": "Oslo"}',
        '{"tool": "get_weather", "input": {"city": "Oslo"}}',
        '{"name": "launch", "parameters": {"at": "noon}}',
        calls_text("deepseek_v4", [("get_weather", {"city": "a > b\n\n"})]),
        *(calls_text(other, [OSLO]) for other in ("glm", "gemma4", "kimi_k2", "deepseek_r1")),
    ],
)
def test_a_broken_or_foreign_call_is_no_answer(format, text):
    assert answering(format, Spelled(text)).verdict == "malformed_tool_call"
    if not text.startswith("```"):  # with prose beside it, a fence holds an example
        then = answering(format, Spelled(f"{text}\n\nThat will tell us."))
        assert then.verdict == "malformed_tool_call"


@some_formats
def test_a_bare_call_is_no_answer_once_the_tools_are_withdrawn(format):
    assert answering(format, BARE, tools=(), past_calls=True).verdict == "unknown_tool"


@every_format
def test_a_grammar_admits_json_as_an_answer_unless_it_is_a_call(format):
    def fits(text, tools=TOOLS, choice="auto"):
        tokens = encode(format, answer(syntax(format), text))
        return allows(format, Requirements(tools, choice), Position.ANSWER, tokens)

    for call in (BARE, f"\n{BARE}", BARE.replace(" ", ""), BARE.replace(", ", ",\n  ")):
        assert not fits(call), call
    for text in ("{}", '{"name": "Ann"}', '{"name": "Ann", "age": 7}', '{"a": 1, "arguments": 2}'):
        assert fits(text), text
    assert fits(BARE, tools=()) and not fits(BARE, choice="none")

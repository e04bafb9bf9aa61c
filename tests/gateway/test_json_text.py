"""JSON reaches the model as the client wrote it."""

import json

import pytest

from gateway import limits
from gateway.errors import RequestError
from gateway.http.body import decode_body
from parsers.json_text import read_json
from tests.gateway.apis import wire
from tests.support.service import QUESTION

HUGE = 100000000000000000001
SCHEMA = {"type": "object", "properties": {"id": {"type": "integer", "maximum": HUGE + 1}}}
TOOL = {"name": "find", "strict": True}
BODIES = {
    "chat/completions": {
        "tools": [{"function": TOOL | {"parameters": SCHEMA}}],
        "messages": [
            *QUESTION,
            {"role": "assistant", "tool_calls": [{"function": TOOL | {"arguments": {"id": HUGE}}}]},
            {"role": "tool", "content": "None."},
        ],
    },
    "messages": {
        "tools": [TOOL | {"input_schema": SCHEMA}],
        "messages": [
            *QUESTION,
            {"role": "assistant", "content": [TOOL | {"type": "tool_use", "input": {"id": HUGE}}]},
            {"role": "user", "content": [{"type": "tool_result", "content": "None."}]},
        ],
    },
    "responses": {
        "tools": [TOOL | {"parameters": SCHEMA}],
        "input": [
            *QUESTION,
            TOOL | {"type": "function_call", "call_id": "a", "arguments": {"id": HUGE}},
            {"type": "function_call_output", "call_id": "a", "output": "None."},
        ],
    },
}


@pytest.mark.parametrize("format", ["qwen3", "qwen3_xml", "harmony", "deepseek_v4"])
@pytest.mark.parametrize("route", BODIES)
def test_an_integer_of_any_size_goes_both_ways_unchanged(gateway, scripted, route, format):
    scripted.play(wire.says("Go.", calls=[("find", {"id": HUGE - 2})], format=format))
    response = wire.post(gateway(format), route, **BODIES[route])
    assert response.status_code == 200 and str(HUGE - 2) in response.text, response.text
    assert str(HUGE) in wire.prompt(scripted, format)


def test_a_body_is_read_no_further_than_its_limit_of_objects():
    start = b'{"input": [' + b"{}," * (limits.OBJECTS - 2)
    assert len(decode_body(start + b"{}]}")["input"]) == limits.OBJECTS - 1
    with pytest.raises(RequestError, match="prompt is too long"):
        decode_body(start + b"{}, {}, {}, this is never reached")


def test_half_an_emoji_is_replaced_wherever_it_stands():
    text = r'{"a\ud83e": ["\udda6", {"b": "\ud83e\udda6 \\ud83e"}], "c": 1}'
    assert read_json(text, 9) == {"a\ufffd": ["\ufffd", {"b": r"🦦 \ud83e"}], "c": 1}


@pytest.mark.parametrize(
    "text", ["NaN", "[-Infinity]", "[1e999]", "[[[1]]]", pytest.param("[" * 99_999, id="deep")]
)
def test_what_cannot_be_passed_on_is_refused(text):
    with pytest.raises(ValueError, match=r"finite|nested"):
        read_json(text, 2)


@pytest.mark.parametrize("number", [(1 << 64) - 1, 1 << 64, -(1 << 63) - 1, 1e19, 0.1])
def test_a_number_keeps_its_type_and_its_digits_at_any_depth(number):
    for value in (number, [{"a": [number]}]):
        assert repr(read_json(json.dumps(value).encode(), 9)) == repr(value)

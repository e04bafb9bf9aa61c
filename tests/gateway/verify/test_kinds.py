import json

import pytest

from gateway.verify.kinds import judge
from gateway.verify.replies import ServerReply
from gateway.verify.tools import HOME, INTEGER, TRAVEL, record
from tests.gateway.verify.messages import calling

OSLO = ("get_weather", {"city": "Oslo"})
CALL = json.dumps({"name": "get_weather", "arguments": {"city": "Oslo"}})
AGE = {"type": "json_schema", "json_schema": {"name": "a", "schema": record(age=INTEGER)}}


def kind(message, finish="stop", question="Hi", **fields):
    request = {"messages": [{"role": "user", "content": question}], "tools": TRAVEL + HOME}
    return judge(request | fields, ServerReply(message, finish))[0]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ({"content": "Mild."}, "answer"),
        ({"content": [{"type": "text", "text": "Mild."}]}, "answer"),
        ({"refusal": "No."}, "answer"),
        ({"content": "Mild.", "function_call": {"name": "", "arguments": ""}}, "answer"),
        ({"function_call": {"name": "list_rooms"}, **calling(("launch", {}))}, "invalid_call"),
        (calling(OSLO, OSLO), "call"),
        (calling(("list_rooms", "")), "call"),
        (calling(OSLO, ("get_weather", {"city": 1})), "off_schema"),
        ({}, "empty"),
        ({"content": " \n", "reasoning_content": "Hmm."}, "empty"),
        (calling(("launch", {})), "invalid_call"),
        (calling(OSLO, ("get_weather", '{"city": "Os')), "invalid_call"),
        (calling(("get_weather", "")), "invalid_call"),
        (calling(("get_weather", '"{}"')), "invalid_call"),
        (calling(("get_weather", '{"city": NaN}')), "invalid_call"),
        ({"content": "Hmm.\n</think>\n", **calling(OSLO)}, "leaked"),
    ],
)
def test_a_reply_is_counted_under_its_worst_fault(message, expected):
    assert kind(message) == expected


def test_the_finish_reason_counts():
    assert kind({"reasoning": "Hmm"}, "length") == "length"
    assert kind({"content": "Mild."}, "abort") == "error"
    assert kind({"reasoning": "Hmm"}, "repetition") == "error"
    assert kind({"content": "Mild."}, "tool_calls") == "invalid_call"


@pytest.mark.parametrize(
    ("fields", "kept", "broken"),
    [
        ({"tool_choice": "none"}, {"content": "Mild."}, calling(OSLO)),
        ({"tool_choice": "required"}, calling(OSLO), {"content": "Mild."}),
        (
            {"tool_choice": {"type": "function", "function": {"name": "list_rooms"}}},
            calling(("list_rooms", {})),
            calling(OSLO),
        ),
        ({"parallel_tool_calls": False}, calling(OSLO), calling(OSLO, OSLO)),
        ({"response_format": AGE}, {"content": '{"age": 3}'}, {"content": '{"age": "3"}'}),
        ({"response_format": {"type": "json_object"}}, {"content": "{}"}, {"content": "Three."}),
    ],
)
def test_a_reply_that_ignores_the_request_is_off_schema(fields, kept, broken):
    assert kind(kept, **fields) in ("answer", "call")
    assert kind(broken, **fields) == "off_schema"


@pytest.mark.parametrize(
    "content",
    [
        CALL,
        f"[{CALL}]",
        f"```json\n{CALL}\n```",
        f"Let me check.\n{CALL}",
        f"I will check: {CALL}",
        f"I will check {CALL} and then {CALL}",
        f"Let me check <tool_call>{CALL}</tool_call>",
        '{"arguments": {}, "name": "list_rooms"}',
        'get_weather(city="Oslo")',
        "<think>\nThey greet me.\n</think>\nHello.",
        "They greet me.</think>Hello.",
        "Mild.\n<|im_start|>user\nThanks",
        "Mild.<|im_end|>",
        "It is **34**<|im_end|>",
        "Mild 😀<|im_end|>",
        'They said "Hi."</think>Hello.',
        "analysisThey greet me.assistantfinalHello.",
        '{"type": "function", "name": "list_rooms", "parameters": {}}\n' * 2,
        '[{"type": "function", "function": {"name": "list_rooms", "arguments": {}}}]',
        f'{{"tool_calls": [{CALL}]}}',
        "<function=get_weather>\n<parameter=city>Oslo",
        "<|channel|>commentary to=functions.get_weather",
        "<｜tool▁calls▁begin｜>",
        "[TOOL_CALLS]get_weather[ARGS]{}",
        "<|tool_call>call:get_weather{}<tool_call|>",
    ],
)
def test_markup_and_bare_calls_are_leaks(content):
    assert kind({"content": content}) == "leaked"


@pytest.mark.parametrize(
    "content",
    [
        "Reasoning ends at `</think>`.",
        "Qwen puts its reasoning between <think> and </think>.",
        "<think> is the tag that opens it.",
        "It opens with **<think>** (<think>) and a line end.",
        f"A call looks like this:\n```\n<tool_call>\n{CALL}\n</tool_call>\n```",
        f"It would send {CALL} to the server.",
        f"It would send `{CALL}`",
        'The file says "<tool_call>".',
        '{"name": "Ada", "arguments": ["a", "b"]}',
        '{"note": "</think>"}',
        "I can use get_weather(city) for that.",
        "<p>If a < b, then <b>b</b> wins.</p>",
    ],
)
def test_an_answer_may_speak_of_markup(content):
    assert kind({"content": content}) == "answer"


def test_an_answer_may_repeat_what_it_was_given():
    assert kind({"content": CALL}, question=f"Say {CALL}") == "answer"
    assert kind({"content": "It has:\n<think>Hi"}, question="Read <think>Hi") == "answer"
    assert kind({"content": f"<tool_call>{CALL}"}, question="What is <tool_call>?") == "leaked"

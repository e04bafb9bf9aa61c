"""What holds in all three APIs alike."""

import pytest

from tests.gateway.apis.wire import (
    ANTHROPIC_TOOLS,
    FUNCTIONS,
    post,
    queued,
    read_chat,
    read_messages,
    read_responses,
    refused,
    says,
    writes,
)
from tests.support.scripted import CONTEXT_LENGTH
from tests.support.turns import TOOLS, WEATHER, WRITE

READERS = {"chat/completions": read_chat, "responses": read_responses, "messages": read_messages}
TOOLS_OF = {"chat/completions": TOOLS, "responses": FUNCTIONS, "messages": ANTHROPIC_TOOLS}
OPENED = "<think>\nGo.\n</think>\n\n<tool_call>\n"
FAULTS = {
    "reasoning_without_output": {"text": "<think>\nHm.\n</think>\n\n<|im_end|>"},
    "reasoning_truncated": {"text": "<think>\nHm", "end": "length"},
    "empty_output": {"text": "<|im_end|>"},
    "truncated_tool_call": {"text": OPENED + '{"name": "get_weather", "argu', "end": "length"},
    "malformed_tool_call": {
        "text": OPENED + '{"name": "get_weather", "arguments": {"city": }}\n</tool_call><|im_end|>'
    },
    "unknown_tool": {
        "text": OPENED + '{"name": "launch", "arguments": {}}\n</tool_call><|im_end|>'
    },
}

every_route = pytest.mark.parametrize("route", READERS)


def stream(service, route, **body):
    return READERS[route](post(service, route, stream=True, tools=TOOLS_OF[route], **body))


def heartbeats(route, stream):
    """The places of the events that say nothing."""
    if route == "chat/completions":
        blank = [{"index": 0, "delta": {}, "finish_reason": None}]
        return [at for at, chunk in enumerate(stream.events) if chunk["choices"] == blank]
    kinds = ("ping", "response.in_progress")
    return [at for at, event in enumerate(stream.events) if event["type"] in kinds]


def test_one_conversation_is_one_prompt(qwen, scripted):
    scripted.play(says("Hm.", "Fine."))
    for route in READERS:
        assert stream(qwen, route).error is None
    first, *others = (request["prompt"] for request in scripted.requests)
    assert others == [first, first]


@every_route
@pytest.mark.parametrize("code", FAULTS)
def test_a_bad_turn_is_the_same_retryable_error(qwen, scripted, route, code):
    scripted.play(writes(**FAULTS[code]))
    streamed = stream(qwen, route)
    assert (streamed.error["code"], streamed.error["retryable"]) == (code, True)
    assert "call_" not in str(streamed.events).replace(streamed.error["message"], "").replace(
        code, ""
    )
    whole = post(qwen, route, tools=TOOLS_OF[route])
    error = whole.json()["error"]
    assert error.pop("tape") != streamed.error.pop("tape")
    assert whole.status_code == 502 and error == streamed.error
    assert whole.headers["x-should-retry"] == "true" and int(whole.headers["retry-after-ms"]) > 0
    assert whole.headers["x-request-id"]


@every_route
@pytest.mark.parametrize("deltas", ["held", "eager"])
@pytest.mark.parametrize(
    "call",
    [
        '{"name": "get_weather", "arguments": {"city": }}',
        '{"name": "get_weather"',
        '{"arguments": [',
        '{"name": 7}',
    ],
)
def test_a_forwarded_malformed_call_makes_sound_events(qwen, scripted, route, deltas, call):
    scripted.play(writes(f"{OPENED}{call}\n</tool_call><|im_end|>"))
    policy = {"invalid_calls": "forward", "tool_deltas": deltas}
    assert stream(qwen, route, burstgate=policy).error is None
    assert post(qwen, route, tools=TOOLS_OF[route], burstgate=policy).status_code == 200


@every_route
@pytest.mark.parametrize("deltas", ["held", "eager"])
@pytest.mark.parametrize("call", ['{"name": "now"}', '{"name": "now", "arguments": {}}'])
def test_a_call_without_arguments_has_an_empty_object(qwen, scripted, route, deltas, call):
    scripted.play(writes(f"{OPENED}{call}\n</tool_call><|im_end|>"))
    now = {"name": "now", "input_schema": {}}
    body = {"tools": [now | {"function": now}], "burstgate": {"tool_deltas": deltas}}
    match READERS[route](post(qwen, route, stream=True, **body)).final:
        case {"tool_calls": pieces}:
            assert "".join(piece["function"]["arguments"] for piece in pieces) == "{}"
        case {"output": items}:
            assert items[-1]["arguments"] == "{}"
        case message:
            assert message["content"][-1]["input"] == {}


@every_route
def test_the_thinking_budget_closes_the_reasoning(qwen, scripted, route):
    scripted.play(says("so " * 100, "Late."), writes("Timely<|im_end|>", burst=9))
    final = str(stream(qwen, route, thinking_token_budget=10).final)
    assert "Timely" in final and "so " * 5 in final and "so " * 11 not in final


@every_route
def test_failover_is_one_unbroken_stream(qwen, scripted, route):
    scripted.play(writes("<think>\nHm.\n</think>\n\nOne", end="error"), writes(" two<|im_end|>"))
    streamed = stream(qwen, route)
    assert streamed.error is None and "'One two'" in str(streamed.final)


@every_route
def test_recovery_is_one_unbroken_stream(qwen, scripted, route):
    scripted.play(writes("<think>\nHm.<|im_end|>"), writes("Recovered<|im_end|>", burst=9))
    streamed = stream(qwen, route, burstgate={"recover": 1})
    assert streamed.error is None and "Recovered" in str(streamed.final)


@every_route
def test_a_queued_request_gets_heartbeats(restless, scripted, route):
    streamed = READERS[route](queued(restless, scripted, route, says("Hm.", "Fine.")))
    assert streamed.error is None and {2, 3} <= set(heartbeats(route, streamed))


@every_route
def test_a_held_call_gets_heartbeats(restless, scripted, route):
    scripted.play(says("Go.", calls=[WEATHER, WRITE], burst=8, pause=0.03))
    streamed = stream(restless, route)
    thought = next(at for at, event in enumerate(streamed.events) if "Go" in str(event))
    assert streamed.error is None and heartbeats(route, streamed)[-1] > thought


@pytest.mark.parametrize(
    ("route", "field"),
    [("chat/completions", "messages"), ("responses", "input"), ("messages", "messages")],
)
def test_an_overlong_prompt_is_worded_so_that_agents_compact(qwen, route, field):
    long = [{"role": "user", "content": "word " * CONTEXT_LENGTH}]
    error = refused(qwen, route, stream=True, **{field: long})
    assert (error["code"], error["param"]) == ("context_length_exceeded", field)
    assert error["message"].startswith("prompt is too long")


@pytest.mark.parametrize(("route", "field"), [("responses", "output"), ("messages", "content")])
def test_a_whole_reply_keeps_the_order_of_the_stream(gateway, scripted, route, field):
    pieces = zip(("analysis", "commentary", "analysis", "final"), "ABCD", strict=True)
    text = "<|end|><|start|>assistant".join(f"<|channel|>{at}<|message|>{it}" for at, it in pieces)
    scripted.play(writes(text + "<|return|>", format="harmony"))
    streamed = stream(gateway("harmony"), route).final
    whole = post(gateway("harmony"), route).json()
    kinds = [[item["type"] for item in reply[field]] for reply in (streamed, whole)]
    assert kinds[0] == kinds[1] and len(kinds[0]) == 4


@pytest.mark.parametrize("arguments", ['{"city": "Oslo", "n": 1e999}', '{"city": "\\ud83d"}'])
def test_unusual_json_reaches_a_messages_client_as_written(qwen, scripted, arguments):
    call = f'{{"name": "get_weather", "arguments": {arguments}}}'
    scripted.play(writes(f"{OPENED}{call}\n</tool_call><|im_end|>"))
    assert f'"input":{arguments}' in post(qwen, "messages", tools=ANTHROPIC_TOOLS).text

"""No request gets a 500. The bodies are seeded, and drawn from our schemas and from the SDKs'.

FUZZ_ROUNDS=5000 goes further down the same sequences.
"""

import copy
import json
import os
import random

import pytest
from anthropic.types.beta import message_count_tokens_params, message_create_params
from openai.types.chat import completion_create_params
from openai.types.responses import response_create_params

from gateway.apis.chat.request import ChatRequest
from gateway.apis.messages.request import CountRequest, MessagesRequest
from gateway.apis.responses.request import ResponsesRequest
from tests.gateway.apis.sdk_requests import drawn, fields
from tests.gateway.apis.wire import (
    ANTHROPIC_TOOLS,
    FUNCTIONS,
    read_chat,
    read_messages,
    read_responses,
    request,
    says,
)
from tests.support.turns import TOOLS, WEATHER

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 100))
SCHEMA = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/a"}},
    "$defs": {"a": {"enum": [1]}},
}
TEXT = [{"type": "text", "text": "Hello"}]
CHAT = {
    "messages": [
        {"role": "system", "content": TEXT},
        {"role": "user", "content": "Weather?"},
        {
            "role": "assistant",
            "reasoning": "Look.",
            "tool_calls": [{"id": "c", "function": {"name": "get_weather", "arguments": "{}"}}],
        },
        {"role": "tool", "tool_call_id": "c", "content": "Mild"},
    ],
    "tools": TOOLS,
    "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[:1]}},
    "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    "logit_bias": {"5": 1},
    "logprobs": True,
    "stop": ["END"],
}
RESPONSES = {
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
        {"type": "additional_tools", "tools": FUNCTIONS[1:]},
        {"type": "reasoning", "summary": TEXT, "encrypted_content": "burstgate.1.SGku"},
        {"type": "item_reference", "id": "rs_1"},
        {"type": "function_call", "call_id": "c", "name": "f", "namespace": "n", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "d", "name": "patch", "input": "+"},
        {"type": "function_call_output", "call_id": "c", "output": TEXT},
    ],
    "tools": [
        FUNCTIONS[0],
        {
            "type": "custom",
            "name": "patch",
            "format": {"type": "grammar", "syntax": "regex", "definition": "."},
        },
        {"type": "namespace", "name": "n", "description": "More.", "tools": FUNCTIONS[1:]},
    ],
    "tool_choice": {"type": "function", "name": "get_weather"},
    "text": {"format": {"type": "json_schema", "name": "answer", "schema": SCHEMA}},
    "reasoning": {"effort": "low", "summary": "auto"},
}
MESSAGES = {
    "system": TEXT,
    "messages": [
        {
            "role": "user",
            "content": [{"type": "document", "source": {"type": "text", "data": "A"}}],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Look.", "signature": ""},
                {"type": "tool_use", "id": "c", "name": "get_weather", "input": {"city": "Oslo"}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": TEXT}]},
    ],
    "tools": ANTHROPIC_TOOLS,
    "tool_choice": {"type": "tool", "name": "get_weather"},
    "thinking": {"type": "enabled", "budget_tokens": 99},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    "max_tokens": 200,
}
ROUTES = {
    "chat/completions": (ChatRequest, CHAT, read_chat),
    "responses": (ResponsesRequest, RESPONSES, read_responses),
    "messages": (MessagesRequest, MESSAGES, read_messages),
    "messages/count_tokens": (CountRequest, MESSAGES, None),
}
SDK_TYPES = {
    "chat/completions": completion_create_params.CompletionCreateParamsBase,
    "responses": response_create_params.ResponseCreateParamsBase,
    "messages": message_create_params.MessageCreateParamsBase,
    "messages/count_tokens": message_count_tokens_params.MessageCountTokensParams,
}
ODD = [
    *(None, True, False, 0, 1, -1, 0.5, 2**31, 2**63, 10**30, -1e308, 5e-324),
    *("", " ", "1", "%b%", "\x00", "\ud83d", "<|im_end|>", "{{ 1 }}", "x" * 2000),
    *([], [[]], [None], [{}], ["a"], {}, {"": {}}, {"type": []}, {"$ref": "#"}, {"role": "tool"}),
]


def places(node):
    """Every container in a JSON value, with each of its keys."""
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from places(node[key])


def changed(body, schema, chance):
    """The body with an odd value, a part of itself or a word of the model's schema somewhere."""
    body = json.loads(json.dumps(body))
    words = [word for node, key in places(schema) if key == "enum" for word in node[key]]
    for _ in range(chance.randint(1, 3)):
        inside = list(places(body))
        donor, at = chance.choice(inside)
        value = copy.deepcopy(
            chance.choice([*chance.choices(ODD, k=3), donor[at], chance.choice(words)])
        )
        node, key = chance.choice(inside)
        match chance.randrange(4):
            case 0:
                body[chance.choice(list(schema["properties"]))] = value
            case 1:
                del node[key]
            case _:
                node[key] = value
    return body


def status_of(service, route, body):
    """Send a body, and check that what comes back is sound events or a typed error."""
    response = service.http.post(f"/v1/{route}", content=(sent := json.dumps(body)))
    assert response.status_code in (200, 400, 404, 502), sent
    assert "internal_error" not in response.text, sent
    if response.is_client_error:
        assert response.json()["error"]["param"], sent
    elif response.headers["content-type"].startswith("text/event-stream"):
        ROUTES[route][2](response)
    return response.status_code


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("format", ["qwen3", "harmony"])
def test_a_damaged_request_gets_an_answer_or_a_typed_error(gateway, scripted, route, format):
    model, full, _ = ROUTES[route]
    service, schema = gateway(format), model.model_json_schema()
    chance = random.Random(route + format)
    scripted.play(says("Hm.", "So.", [WEATHER], format=format, burst=1000))
    statuses = {
        status_of(service, route, changed(full | {"stream": chance.random() < 0.5}, schema, chance))
        for _ in range(ROUNDS)
    }
    assert {200, 400} <= statuses


@pytest.mark.parametrize("route", ROUTES)
def test_whatever_an_sdk_can_send_gets_an_answer_or_a_typed_error(qwen, scripted, route):
    chance, kinds, statuses = random.Random(route), fields(SDK_TYPES[route]), set()
    richest = [name for name in ("messages", "input", "tools") if name in kinds]
    scripted.play(says("Hm.", "So.", burst=1000))
    for _ in range(ROUNDS):
        names = [chance.choice(richest), *chance.sample(list(kinds), 3)]
        body = request(route, stream=True, **{name: drawn(kinds[name], chance) for name in names})
        statuses.add(status_of(qwen, route, body))
    assert {200, 400} <= statuses


@pytest.mark.parametrize("route", ROUTES)
def test_what_is_no_json_object_gets_a_typed_error(qwen, route):
    whole = json.dumps(ROUTES[route][1]).encode()
    chance = random.Random(route)
    cut = [whole[: chance.randrange(len(whole))] for _ in range(5)]
    noise = [chance.randbytes(40) for _ in range(5)]
    for body in [b"", b"null", b"[]", b'"a"', b"NaN", b"\xff\xfe{", b"[" * 9999, *cut, *noise]:
        response = qwen.http.post(f"/v1/{route}", content=body)
        assert (response.status_code, response.json()["error"]["param"]) == (400, "body"), body


@pytest.mark.parametrize("method", ["GET", "POST", "PUT", "DELETE", "OPTIONS"])
def test_any_method_and_path_gets_an_answer_or_a_typed_error(qwen, method):
    odd = ["models", "models/a/b", "models/%ff%00", "responses/resp_1", "embeddings", "", "%0a"]
    for path in [*ROUTES, *odd]:
        response = qwen.http.request(method, f"/v1/{path}")
        assert response.status_code in (200, 400, 404, 405), path
        assert response.is_success or response.json()["error"]["retryable"] is False

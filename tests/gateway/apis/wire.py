"""Raw requests in each API. Every event is checked against the SDKs' models and their order.

The SDKs build their models without validating them, so reading through an SDK proves less.
"""

import json
import threading
import typing
from dataclasses import dataclass

import anthropic
import httpx
from openai.types import chat as openai_chat
from openai.types import responses as openai_responses

from tests.support.checkpoints import vocabulary
from tests.support.scripted import Script
from tests.support.service import QUESTION
from tests.support.turns import TOOLS, turn

FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]
ANTHROPIC_TOOLS = [
    {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
    for f in FUNCTIONS
]


def says(reasoning, content="", calls=(), *, format="qwen3", **options):
    return Script(turn(format, reasoning, content, calls), **options)


def writes(text, *, format="qwen3", **options):
    return Script(vocabulary(format).encode(text), **options)


def prompt(engine, format="qwen3"):
    """The text of the last prompt that the engine was sent."""
    return b"".join(map(vocabulary(format).piece, engine.requests[-1]["prompt"])).decode()


def _by_type(annotated_union):
    models = typing.get_args(typing.get_args(annotated_union)[0])
    return {typing.get_args(model.model_fields["type"].annotation)[0]: model for model in models}


_RESPONSES_EVENTS = _by_type(openai_responses.ResponseStreamEvent)
_MESSAGES_EVENTS = _by_type(anthropic.types.RawMessageStreamEvent)


@dataclass
class Stream:
    events: list
    final: dict  # what the events add up to
    error: dict | None = None

    @property
    def types(self):
        """The types of the events, with each run of one type as one."""
        types = [event["type"].removeprefix("response.") for event in self.events]
        return [kind for kind, last in zip(types, [None, *types], strict=False) if kind != last]

    def of_type(self, kind):
        return [event for event in self.events if event["type"].removeprefix("response.") == kind]


def request(route, **body):
    """The least body that the route takes, and more."""
    usual = {
        "chat/completions": {"messages": QUESTION},
        "responses": {"input": QUESTION},
        "responses/input_tokens": {"input": QUESTION},
        "messages": {"messages": QUESTION, "max_tokens": 4096},
        "messages/count_tokens": {"messages": QUESTION},
    }
    return {"model": "any", **usual[route], **body}


def post(service, route, **body):
    return service.http.post(f"/v1/{route}", json=request(route, **body))


def queued(service, engine, route, script):
    """A stream whose engine starts only when the client has read four events."""
    gate, data = threading.Event(), b""
    engine.act(lambda _: gate.wait(60) and script)
    with service.http.stream("POST", f"/v1/{route}", json=request(route, stream=True)) as response:
        for piece in response.iter_bytes():
            data += piece
            if data.count(b"\n\n") >= 4:
                gate.set()
    return httpx.Response(response.status_code, headers=response.headers, content=data)


def refused(service, route, **body):
    """The error of a request that has to get a 400."""
    response = post(service, route, **body)
    assert response.status_code == 400, response.text
    assert response.headers["x-should-retry"] == "false"
    error = response.json()["error"]
    assert (error["type"], error["retryable"]) == ("invalid_request_error", False)
    return error


def _json(response):
    assert response.status_code == 200, response.text
    return response.json()


def _raw_events(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *raw, rest = response.text.split("\n\n")
    assert rest == ""
    # `splitlines` also splits at Unicode's line separators, as some clients do.
    return [dict(line.split(": ", 1) for line in each.splitlines()) for each in raw]


def _named_events(response):
    raw = _raw_events(response)
    events = [json.loads(each["data"]) for each in raw]
    assert [event["type"] for event in events] == [each["event"] for each in raw]
    return events


def chat(service, **body):
    completion = _json(post(service, "chat/completions", **body))
    openai_chat.ChatCompletion.model_validate(completion)
    return completion


def chat_stream(service, **body):
    return read_chat(post(service, "chat/completions", stream=True, **body))


def read_chat(response):
    """`final` holds the first choice's deltas by field, and its finish reason."""
    *raw, done = _raw_events(response)
    assert done == {"data": "[DONE]"}
    stream = Stream([json.loads(each["data"]) for each in raw], {})
    if "error" in stream.events[-1]:
        stream.error = stream.events.pop()["error"]
    for chunk in stream.events:
        openai_chat.ChatCompletionChunk.model_validate(chunk)
        for choice in (each for each in chunk["choices"] if each["index"] == 0):
            assert "finish_reason" not in stream.final
            for field, value in choice["delta"].items():
                stream.final[field] = stream.final.get(field, type(value)()) + value
            if choice["finish_reason"]:
                stream.final["finish_reason"] = choice["finish_reason"]
    assert stream.final["role"] == "assistant"
    assert ("finish_reason" in stream.final) == (stream.error is None)
    return stream


def response(service, **body):
    whole = _json(post(service, "responses", **body))
    openai_responses.Response.model_validate(whole)
    return whole


def response_stream(service, **body):
    return read_responses(post(service, "responses", stream=True, **body))


def read_responses(response):
    events = _named_events(response)
    stream = Stream(events, events[-1]["response"])
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert stream.types[:2] == ["created", "in_progress"]
    assert stream.types[-1] == stream.final["status"] != "in_progress"
    ids, texts, done = [], {}, {}
    for event in events:
        # Codex needs a code that the SDK's list lacks.
        if (event.get("response", {}).get("error") or {}).get("code") != "context_length_exceeded":
            _RESPONSES_EVENTS[event["type"]].model_validate(event)
        if event["type"] == "error":
            stream.error = event["error"]
        elif event["type"] == "response.output_item.added":
            assert event["output_index"] == len(ids)
            ids.append(event["item"]["id"])
        elif event["type"] == "response.output_item.done":
            item = done[event["output_index"]] = event["item"]
            assert item["id"] == ids[event["output_index"]]
            assert item["id"].startswith("bc_") or text_of(item) == texts[item["id"]]
        elif "item_id" in event:
            assert event["item_id"] == ids[event["output_index"]]
            assert event["output_index"] not in done
            texts[event["item_id"]] = texts.get(event["item_id"], "") + event.get("delta", "")
    if stream.error is None:
        assert stream.final["output"] == [done[index] for index in sorted(done)]
    return stream


def text_of(item):
    """The text, arguments or input of a Responses item."""
    if "call_id" in item:
        return item.get("arguments", item.get("input"))
    return "".join(part["text"] for part in [*item.get("content", ()), *item.get("summary", ())])


def message(service, **body):
    whole = _json(post(service, "messages", **body))
    anthropic.types.Message.model_validate(whole)
    return whole


def message_stream(service, **body):
    return read_messages(post(service, "messages", stream=True, **body))


def read_messages(response):
    events = _named_events(response)
    stream = Stream(events, json.loads(json.dumps(events[0]["message"])))
    blocks, open_block = stream.final["content"], None
    for event in events:
        if event["type"] not in ("ping", "error"):
            _MESSAGES_EVENTS[event["type"]].model_validate(event)
        match event["type"]:
            case "content_block_start":
                assert open_block is None and event["index"] == len(blocks)
                blocks.append(open_block := dict(event["content_block"]))
            case "content_block_delta":
                assert event["index"] == len(blocks) - 1
                (field,) = event["delta"].keys() - {"type"}
                open_block[field] = open_block.get(field, "") + event["delta"][field]
            case "content_block_stop":
                assert event["index"] == len(blocks) - 1
                if open_block["type"] == "tool_use":
                    open_block["input"] = _partial(open_block.pop("partial_json"))
                open_block = None
            case "message_delta":
                assert open_block is None
                stream.final |= event["delta"] | {"usage": event["usage"]}
            case "error":
                anthropic.types.ErrorResponse.model_validate(event)
                stream.error = event["error"]
    assert stream.types[-1] == ("error" if stream.error else "message_stop")
    return stream


def _partial(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def without_ids(value):
    """What two responses to the same turn have in common."""
    if isinstance(value, list):
        return [without_ids(each) for each in value]
    if not isinstance(value, dict):
        return value
    unique = ("id", "call_id", "created_at", "completed_at")
    return {key: without_ids(each) for key, each in value.items() if key not in unique}

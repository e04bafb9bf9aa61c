import json
import random

import pytest

from gateway.apis.custom_tools import CustomInputReader
from tests.gateway.apis.wire import (
    FUNCTIONS,
    post,
    prompt,
    queued,
    read_responses,
    refused,
    response,
    response_stream,
    says,
    text_of,
    without_ids,
    writes,
)
from tests.support.checkpoints import vocabulary
from tests.support.scripted import logprob_of
from tests.support.service import QUESTION
from tests.support.turns import WEATHER, WRITE, call_text

PATCH = '*** Begin Patch\n+print("C:\\tmp 🦦")\n*** End Patch'
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch" /.+/'}
APPLY_PATCH = {"type": "custom", "name": "apply_patch", "description": "Edit.", "format": GRAMMAR}
CODEX_TOOLS = [
    APPLY_PATCH,
    {"type": "namespace", "name": "mcp__sky__", "description": "The sky.", "tools": FUNCTIONS},
    *({"type": kind} for kind in ("web_search", "local_shell", "tool_search", "image_generation")),
]
CALL = {"type": "function_call", "call_id": "c", "name": "get_weather", "arguments": "{}"}
RESULT = {"type": "function_call_output", "call_id": "c", "output": "18 degrees"}
TOO_LONG = "The prompt is longer than the maximum model length of 8."
SCHEMA = {"type": "object", "properties": {"sky": {"enum": ["clear"]}}, "required": ["sky"]}
JSON_TEXT = {"format": {"type": "json_schema", "name": "report", "schema": SCHEMA}}


def items(whole):
    return [(item["type"], text_of(item)) for item in whole["output"]]


def test_each_item_has_its_full_sequence_of_events(qwen, scripted):
    scripted.play(says("Look it up.", "One moment.", [WEATHER]))
    assert response_stream(qwen, tools=FUNCTIONS).types == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.delta"),
        *("reasoning_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta"),
        *("function_call_arguments.done", "output_item.done"),
        "completed",
    ]


@pytest.mark.parametrize("deltas", ["held", "eager"])
@pytest.mark.parametrize("burst", [1, 1000])
def test_a_stream_adds_up_to_the_whole_response(qwen, scripted, deltas, burst):
    script = says("100% \u2028sure.", "On it.", [WEATHER, WRITE], burst=burst, cached=5)
    scripted.play(script)
    body = {"tools": FUNCTIONS, "instructions": "Be brief.", "burstgate": {"tool_deltas": deltas}}
    whole = response(qwen, **body)
    assert without_ids(response_stream(qwen, **body).final) == without_ids(whole)
    assert items(whole)[:2] == [("reasoning", "100% \u2028sure."), ("message", "On it.")]
    assert [(c["name"], json.loads(c["arguments"])) for c in whole["output"][2:]] == [
        WEATHER,
        WRITE,
    ]
    assert whole["usage"]["output_tokens"] == len(script.tokens)
    assert whole["usage"]["input_tokens_details"]["cached_tokens"] == 5
    assert whole["store"] is True and "system\nBe brief." in prompt(scripted)


def test_reasoning_and_content_may_alternate(harmony, scripted):
    channels = [("analysis", "A."), ("commentary", "B."), ("analysis", "C."), ("final", "D.")]
    messages = [f"<|channel|>{channel}<|message|>{text}" for channel, text in channels]
    text = "<|end|><|start|>assistant".join(messages) + "<|return|>"
    scripted.play(writes(text, format="harmony"))
    streamed = items(response_stream(harmony).final)
    assert [kind for kind, _ in streamed] == ["reasoning", "message"] * 2
    assert [text.strip() for _, text in streamed] == ["A.", "B.", "C.", "D."]
    whole = items(response(harmony))
    for kind in ("reasoning", "message"):
        assert "".join(t for k, t in whole if k == kind) == "".join(
            t for k, t in streamed if k == kind
        )


def test_reasoning_is_sent_as_a_summary_when_one_is_asked_for(qwen, scripted):
    scripted.play(says("Look up.", "Sunny."))
    stream = response_stream(qwen, reasoning={"summary": "auto"})
    assert stream.types[2:8] == [
        *("output_item.added", "reasoning_summary_part.added", "reasoning_summary_text.delta"),
        *("reasoning_summary_text.done", "reasoning_summary_part.done", "output_item.done"),
    ]
    reasoning = stream.final["output"][0]
    assert reasoning["summary"] == [{"type": "summary_text", "text": "Look up."}]
    assert "content" not in reasoning


@pytest.mark.parametrize("kept", ["content", "encrypted_content", "summary", "all", "think text"])
def test_reasoning_comes_back_in_any_shape(qwen, scripted, kept):
    scripted.play(says("Try Tromsø.", calls=[WEATHER]), says("Hm.", "Mild."))
    options = {"summary": "auto"} if kept == "summary" else None
    reasoning, call = response(qwen, tools=FUNCTIONS, reasoning=options)["output"]
    if kept == "think text":
        reasoning = {"role": "assistant", "content": "<think>\nTry Tromsø.\n</think>"}
    elif kept != "all":
        reasoning = {"type": "reasoning", kept: reasoning[kept]}
    result = RESULT | {"call_id": call["call_id"]}
    response(qwen, tools=FUNCTIONS, input=[*QUESTION, reasoning, call, result])
    first_turn = f"<think>\nTry Tromsø.\n</think>\n\n{call_text('qwen3', *WEATHER)}<|im_end|>"
    assert first_turn in prompt(scripted) and "18 degrees" in prompt(scripted)


def test_reasoning_sent_back_as_text_is_one_turn_with_the_message_after_it(qwen, scripted):
    scripted.play(says("Hm.", "Mild."))
    said = [{"role": "assistant", "content": each} for each in ("<think>\nGo.\n</think>", "Wait.")]
    response(qwen, input=[*QUESTION, *said, CALL, RESULT])
    assert "<think>\nGo.\n</think>\n\nWait.\n<tool_call>" in prompt(scripted)


@pytest.mark.parametrize(
    "item",
    [
        {"type": "item_reference", "id": "rs_0123"},
        {"id": "rs_0123"},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAAAAB"},
        {"type": "reasoning", "encrypted_content": "burstgate.1.é"},
        {"type": "reasoning", "encrypted_content": "burstgate.1.____"},
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
    ],
    ids=str,
)
def test_items_that_only_another_server_could_read_are_passed_over(qwen, scripted, item):
    scripted.play(says("Hm.", "Mild."))
    response(qwen, input=[*QUESTION, CALL, RESULT])
    without = prompt(scripted)
    response(qwen, input=[*QUESTION, item, CALL, RESULT])
    assert prompt(scripted) == without


def test_the_reasoning_of_a_failed_turn_makes_no_empty_turn(qwen, scripted):
    scripted.play(says("Hm.", "Mild."))
    stranded = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Lost."}]}
    response(qwen, input=[*QUESTION, stranded])
    assert prompt(scripted).count("<|im_start|>assistant") == 1


@pytest.mark.parametrize("deltas", ["held", "eager"])
@pytest.mark.parametrize("format", ["qwen3", "harmony"])
def test_custom_and_namespace_tools_make_the_round_trip(gateway, scripted, format, deltas):
    service = gateway(format)
    body = {"tools": CODEX_TOOLS, "burstgate": {"tool_deltas": deltas}}
    calls = [("apply_patch", {"input": PATCH}), ("mcp__sky__get_weather", WEATHER[1])]
    scripted.play(says("Both.", calls=calls, format=format, burst=1))
    output = response_stream(service, **body).final["output"]
    assert without_ids(output) == without_ids(response(service, **body)["output"])
    _, patch, weather = output
    assert (patch["type"], patch["name"], patch["input"]) == (
        "custom_tool_call",
        "apply_patch",
        PATCH,
    )
    assert (weather["namespace"], weather["name"]) == ("mcp__sky__", "get_weather")
    listed = prompt(scripted, format)
    assert "*** Begin Patch" in listed and listed.count("The sky.") == 1
    assert "web_search" not in listed

    parts = [{"type": "input_text", "text": "Patched."}]
    results = [
        {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": parts},
        RESULT | {"call_id": weather["call_id"]},
    ]
    response(service, input=[*QUESTION, *output, *results], **body)
    history = prompt(scripted, format).partition(QUESTION[0]["content"])[2]
    for name, arguments in calls:
        assert name in history and json.dumps(arguments, ensure_ascii=False) in history
    assert history.index("Patched.") < history.index("18 degrees")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [({"patch": "A"}, "A"), ({"why": "B", "input": "A"}, "A"), ({"input": [1]}, '{"input": [1]}')],
)
def test_a_custom_call_in_another_shape_loses_nothing(relaxed, scripted, arguments, expected):
    scripted.play(says("Edit.", calls=[("apply_patch", arguments)], burst=1))
    assert response_stream(relaxed, tools=[APPLY_PATCH]).final["output"][1]["input"] == expected


@pytest.mark.parametrize("ascii_only", [False, True])
def test_a_custom_input_is_read_as_it_arrives_however_it_is_cut(ascii_only):
    chance = random.Random(6)
    for _ in range(200):
        text = "".join(chance.choices('a "\\/\n\t\x01uø🦦', k=chance.randrange(60)))
        arguments = json.dumps({"input": text, "more": "x" * 99}, ensure_ascii=ascii_only)
        reader, size = CustomInputReader(), chance.randint(1, 9)
        pieces = [arguments[at : at + size] for at in range(0, len(arguments), size)]
        assert "".join(map(reader.feed, pieces)) == text


def test_tools_can_arrive_in_the_input(qwen, scripted):
    scripted.play(says("Go.", calls=[WEATHER]))
    group = {"type": "namespace", "name": "functions", "description": "", "tools": FUNCTIONS}
    more = {"type": "additional_tools", "role": "developer", "tools": [group]}
    call = response(qwen, input=[more, *QUESTION], tools=FUNCTIONS[:1])["output"][1]
    assert (call["namespace"], call["name"]) == ("functions", "get_weather")
    assert prompt(scripted).count("The get_weather tool.") == 1


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        ({"type": "custom", "name": "apply_patch"}, "apply_patch"),
        (
            {"type": "function", "name": "get_weather", "namespace": "mcp__sky__"},
            "sky__get_weather",
        ),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [APPLY_PATCH]},
            "apply_patch",
        ),
    ],
)
def test_tool_choice_becomes_a_grammar(qwen, scripted, choice, name):
    scripted.play(says("Go.", "No."))
    stream = response_stream(qwen, tools=CODEX_TOOLS, tool_choice=choice)
    grammar = json.dumps(scripted.requests[-1]["structured_outputs"])
    assert name in grammar and "write_file" not in grammar
    assert stream.error["code"] == "invalid_output"


def test_text_format_is_enforced_and_checked(qwen, scripted):
    scripted.play(says("Hm.", '{"sky": "clear"}'), says("Hm.", '{"sky": "green"}'))
    assert items(response(qwen, text=JSON_TEXT))[1] == ("message", '{"sky": "clear"}')
    assert "clear" in json.dumps(scripted.requests[-1]["structured_outputs"])
    assert post(qwen, "responses", text=JSON_TEXT).json()["error"]["code"] == "invalid_output"


def test_logprobs_come_when_they_are_included(qwen, scripted):
    scripted.play(says("Hm.", "Sunny day"))
    body = {"include": ["message.output_text.logprobs"], "top_logprobs": 1}
    stream = response_stream(qwen, **body)
    scores = response(qwen, **body)["output"][1]["content"][0]["logprobs"]
    tokens = vocabulary("qwen3").encode("Sunny day")
    assert [score["logprob"] for score in scores] == [logprob_of(token) for token in tokens]
    assert [s for event in stream.of_type("output_text.delta") for s in event["logprobs"]] == scores


def test_the_token_limit_in_content_is_an_incomplete_response(qwen, scripted):
    scripted.play(says("Hm.", "word " * 50))
    whole = response(qwen, max_output_tokens=20)
    assert (whole["status"], whole["output"][1]["status"]) == ("incomplete", "incomplete")
    assert whole["incomplete_details"] == {"reason": "max_output_tokens"}
    assert without_ids(response_stream(qwen, max_output_tokens=20).final) == without_ids(whole)


def test_an_eager_call_that_is_cut_is_never_done(relaxed, scripted):
    script = says("Both.", calls=[WEATHER, WRITE])
    scripted.play(script)
    stream = response_stream(relaxed, tools=FUNCTIONS, max_output_tokens=len(script.tokens) - 9)
    assert len(stream.of_type("output_item.added")) == 3
    assert [item.get("name") for item in stream.final["output"]] == [None, "get_weather"]
    assert stream.final["status"] == "incomplete"


def test_a_failed_turn_leaves_its_reasoning_open(qwen, scripted):
    scripted.play(says("Hm."))
    stream = response_stream(qwen)
    assert stream.types[-3:] == ["reasoning_text.delta", "error", "failed"]
    (event,) = stream.of_type("error")
    assert event["code"] == event["error"]["code"] == "reasoning_without_output"
    assert event["error"]["retryable"] is True
    assert stream.final["error"] == {"code": "server_error", "message": event["message"]}


def test_no_eager_call_is_done_when_a_later_one_fails(qwen, scripted):
    scripted.play(says("Both.", calls=[WEATHER, ("launch", {})]))
    stream = response_stream(qwen, tools=FUNCTIONS, burstgate={"tool_deltas": "eager"})
    assert stream.error["code"] == "unknown_tool"
    assert [event["item"]["type"] for event in stream.of_type("output_item.done")] == ["reasoning"]
    assert [item["type"] for item in stream.final["output"]] == ["reasoning"]


@pytest.mark.parametrize(
    ("words", "code"), [("Bad.", "invalid_prompt"), (TOO_LONG, "context_length_exceeded")]
)
def test_a_refusal_after_the_200_has_a_code_that_codex_does_not_retry(
    restless, scripted, words, code
):
    refusal = writes("", end="refuse", reason=words)
    stream = read_responses(queued(restless, scripted, "responses", refusal))
    assert stream.error["retryable"] is False and stream.final["error"]["code"] == code


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"conversation": {"id": "conv_1"}}, "conversation", "previous_response_id"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "not supported"),
        ({"background": True}, "background", "not supported"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": ""}]}]},
            "input[0].content[0]",
            "without vision",
        ),
        ({"input": []}, "input", "no message"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "hosted tools"),
        ({"tools": [], "tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": FUNCTIONS * 2}, "tools", "two tools"),
        ({"tools": [CODEX_TOOLS[1] | {"tools": [{}]}]}, "tools[0].tools[0].name", "required"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"type": 7}}}},
            "text.format",
            "invalid",
        ),
    ],
)
def test_what_cannot_be_honoured_is_a_400_that_says_so(qwen, body, param, words):
    error = refused(qwen, "responses", **body)
    assert error["param"] == param and words in error["message"]

import json

import anthropic
import pytest

from tests.gateway.apis.wire import (
    ANTHROPIC_TOOLS,
    message,
    message_stream,
    post,
    prompt,
    refused,
    request,
    says,
    without_ids,
    writes,
)
from tests.support.checkpoints import vocabulary
from tests.support.scripted import CONTEXT_LENGTH
from tests.support.service import QUESTION, wait_until
from tests.support.turns import WEATHER, WRITE, call_text

USE = {"type": "tool_use", "id": "c", "name": WEATHER[0], "input": WEATHER[1]}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
SCHEMA = {"type": "object", "properties": {"sky": {"enum": ["clear"]}}, "required": ["sky"]}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def after_call(*blocks, **result):
    """A history that ends in a call's result."""
    return [
        *QUESTION,
        {"role": "assistant", "content": [*blocks, USE]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", **result}]},
    ]


def blocks(whole):
    return [(b["type"], b.get("thinking") or b.get("text") or b["input"]) for b in whole["content"]]


@pytest.mark.parametrize("deltas", ["held", "eager"])
@pytest.mark.parametrize("burst", [1, 1000])
def test_a_stream_adds_up_to_the_whole_message(qwen, scripted, deltas, burst):
    scripted.play(says("100% \u2028sure.", "On it.", [WEATHER, WRITE], burst=burst))
    body = {"tools": ANTHROPIC_TOOLS, "burstgate": {"tool_deltas": deltas}}
    whole, stream = message(qwen, **body), message_stream(qwen, **body)
    assert without_ids(stream.final) == without_ids(whole)
    assert blocks(whole) == [
        ("thinking", "100% \u2028sure."),
        ("text", "On it."),
        ("tool_use", WEATHER[1]),
        ("tool_use", WRITE[1]),
    ]
    assert whole["stop_reason"] == "tool_use" and whole["content"][0]["signature"]
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert stream.types == ["message_start", *block * 4, "message_delta", "message_stop"]


def test_thinking_and_text_may_alternate(harmony, scripted):
    channels = [("analysis", "A."), ("commentary", "B."), ("analysis", "C."), ("final", "D.")]
    messages = [f"<|channel|>{channel}<|message|>{words}" for channel, words in channels]
    turn = "<|end|><|start|>assistant".join(messages) + "<|return|>"
    scripted.play(writes(turn, format="harmony"))
    streamed = [(kind, words.strip()) for kind, words in blocks(message_stream(harmony).final)]
    assert streamed == [("thinking", "A."), ("text", "B."), ("thinking", "C."), ("text", "D.")]


def test_cache_reads_are_counted_apart_from_input(qwen, scripted):
    script = says("Hm.", "Fine.", cached=5)
    scripted.play(script)
    usage = message_stream(qwen).final["usage"]
    assert usage["cache_read_input_tokens"] == 5 and usage["output_tokens"] == len(script.tokens)
    assert usage["input_tokens"] == len(scripted.requests[-1]["prompt"]) - 5


@pytest.mark.parametrize(
    ("body", "ending", "answer"),
    [
        ({}, ("end_turn", None), "One two END four."),
        ({"stop_sequences": ["four", "END"]}, ("stop_sequence", "END"), "One two "),
        ({"max_tokens": 8}, ("max_tokens", None), "One two"),
    ],
)
def test_the_stop_reason_says_why(qwen, scripted, body, ending, answer):
    scripted.play(says("END.", "One two END four."))
    for whole in (message(qwen, **body), message_stream(qwen, **body).final):
        assert (whole["stop_reason"], whole["stop_sequence"]) == ending
        assert blocks(whole) == [("thinking", "END."), ("text", answer)]


def test_budget_tokens_closes_the_thinking(qwen, scripted):
    scripted.play(says("so " * 100, "Late."), writes("In time.<|im_end|>"))
    whole = message(qwen, thinking={"type": "enabled", "budget_tokens": 10})
    (_, thinking), (_, answer) = blocks(whole)
    assert 5 < thinking.count("so") <= 10 and answer == "In time."
    assert prompt(scripted).endswith("</think>\n\n")


@pytest.mark.parametrize(
    ("thinking", "is_off"),
    [(None, False), ({"type": "adaptive"}, False), ({"type": "disabled"}, True)],
)
def test_thinking_is_switched(qwen, scripted, thinking, is_off):
    scripted.play(writes("Fine.<|im_end|>"))
    message(qwen, thinking=thinking)
    assert prompt(scripted).endswith("</think>\n\n") == is_off


def test_output_config_sets_the_effort_and_the_format(harmony, scripted):
    answers = ['{"sky": "clear"}', '{"sky": "green"}']
    scripted.play(*(says("Hm.", answer, format="harmony") for answer in answers))
    config = {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}}
    assert blocks(message(harmony, output_config=config))[1] == ("text", answers[0])
    assert "Reasoning: low" in prompt(scripted, "harmony")
    assert "clear" in json.dumps(scripted.requests[-1]["structured_outputs"])
    assert message_stream(harmony, output_config=config).error["code"] == "invalid_output"


@pytest.mark.parametrize(
    ("choice", "good", "bad"),
    [
        ({"type": "any"}, [WRITE], []),
        ({"type": "tool", "name": "get_weather"}, [WEATHER], [WRITE]),
        ({"type": "none"}, [], [WEATHER]),
        ({"type": "auto", "disable_parallel_tool_use": True}, [WEATHER], [WEATHER, WRITE]),
    ],
)
def test_tool_choice_is_enforced_and_checked(qwen, scripted, choice, good, bad):
    scripted.play(says("Hm.", "So.", good), says("Hm.", "So.", bad))
    body = {"tools": ANTHROPIC_TOOLS, "tool_choice": choice}
    assert len(message(qwen, **body)["content"]) == 2 + len(good)
    assert scripted.requests[-1]["structured_outputs"]
    assert message_stream(qwen, **body).error["code"] == "invalid_output"


def test_a_turn_sent_back_is_the_turn_as_the_model_wrote_it(qwen, scripted):
    scripted.play(says("Look it up.", calls=[WEATHER]))
    thinking, _ = message(qwen, tools=ANTHROPIC_TOOLS)["content"]
    foreign = {"type": "redacted_thinking", "data": "opaque"}
    history = after_call(foreign, thinking, content=[text("18"), text("degrees")])
    message(qwen, tools=ANTHROPIC_TOOLS, messages=history)
    first_turn = f"<think>\nLook it up.\n</think>\n\n{call_text('qwen3', *WEATHER)}<|im_end|>"
    assert first_turn in prompt(scripted) and "\n18\ndegrees\n" in prompt(scripted)


@pytest.mark.parametrize(
    ("result", "shown"),
    [
        ({"content": "No such city.", "is_error": True}, "Error: No such city."),
        ({"content": "Error 404", "is_error": True}, "Error 404"),
        ({"is_error": False}, ""),
        ({"content": [{"type": "tool_reference", "tool_name": "f"}]}, "The tool f is available."),
        (
            {
                "content": [
                    {"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}
                ]
            },
            "T\nD",
        ),
        ({"content": [{"type": "search_result", "source": "S", "content": [text("D")]}]}, "S\nD"),
    ],
)
def test_a_result_reaches_the_model_as_text(qwen, scripted, result, shown):
    scripted.play(says("Hm.", "Fine."))
    message(qwen, messages=after_call(**result))
    assert f"<tool_response>\n{shown}\n</tool_response>" in prompt(scripted)


def test_a_request_as_claude_code_sends_it_is_served_and_counted(qwen, scripted):
    cached = {"cache_control": {"type": "ephemeral"}}
    body = request(
        "messages",
        system=[text("x-anthropic-billing-header: cch=1f3a;"), text("Be brief.", **cached)],
        messages=[
            {"role": "user", "content": [text("A reminder."), text("Weather?", **cached)]},
            {"role": "system", "content": [text("The date has changed.")]},
        ],
        tools=[
            ANTHROPIC_TOOLS[0] | {"defer_loading": True, "eager_input_streaming": True},
            {"type": "web_search_20250305", "name": "web_search", "max_uses": 8},
        ],
        thinking={"type": "adaptive", "display": "omitted"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        output_config={"effort": "high"},
        metadata={"user_id": "someone"},
        max_tokens=128_000,
    )
    scripted.play(says("Hm.", "Fine."))
    assert qwen.http.post("/v1/messages?beta=true", json=body).status_code == 200
    shown = prompt(scripted)
    order = ["Be brief.", "get_weather", "A reminder.\nWeather?", "The date has changed."]
    assert sorted(order, key=shown.index) == order
    assert "billing" not in shown and "web_search" not in shown
    del body["max_tokens"]
    count = qwen.http.post("/v1/messages/count_tokens?beta=true", json=body).json()
    assert count == {"input_tokens": len(scripted.requests[-1]["prompt"])}


def test_a_count_can_pass_the_context_length(qwen):
    long = [{"role": "user", "content": "word " * CONTEXT_LENGTH}]
    assert (
        post(qwen, "messages/count_tokens", messages=long).json()["input_tokens"] > CONTEXT_LENGTH
    )


@pytest.mark.parametrize("arguments", ['{"city": Oslo}', "[1, 2]"])
def test_forwarded_arguments_that_are_no_object_are_wrapped_in_one(gateway, scripted, arguments):
    scripted.play(says("Go.", calls=[("get_weather", arguments)], format="harmony", burst=1))
    policy = {"invalid_calls": "forward", "tool_deltas": "eager"}
    body = request("messages", tools=ANTHROPIC_TOOLS, extra_body={"burstgate": policy})
    with anthropic.Anthropic(base_url=gateway("harmony").url, api_key="unused") as client:
        with client.messages.stream(**body) as stream:
            streamed = stream.get_final_message()
        for whole in (streamed, client.messages.create(**body)):
            assert whole.content[1].input == {"INVALID_JSON": arguments}


def test_large_numbers_in_arguments_are_not_rounded(qwen, scripted):
    scripted.play(says("Go.", calls=[("get_weather", {"n": 10**30 + 1})]))
    assert message(qwen, tools=ANTHROPIC_TOOLS)["content"][1]["input"] == {"n": 10**30 + 1}


def test_an_eager_call_that_fails_is_never_stopped(qwen, scripted):
    scripted.play(says("Go.", calls=[("launch", {"at": 9})]))
    stream = message_stream(qwen, tools=ANTHROPIC_TOOLS, burstgate={"tool_deltas": "eager"})
    assert stream.types[-3:] == ["content_block_start", "content_block_delta", "error"]
    assert (stream.error["type"], stream.error["code"]) == ("api_error", "unknown_tool")


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"max_tokens": None}, "max_tokens", "integer"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0]", "vision"),
        (
            {"messages": [{"role": "assistant", "content": [{"type": "tool_use", "name": "f"}]}]},
            "messages",
            "cannot be continued",
        ),
        ({"messages": [{"role": "user", "content": []}]}, "messages", "no message"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema", "required"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name", "required"),
        ({"tool_choice": {"type": "any"}}, "tool_choice", "no tools"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": 7}}}},
            "output_config.format",
            "invalid",
        ),
    ],
)
def test_what_cannot_be_honoured_is_a_400_that_says_so(qwen, body, param, words):
    error = refused(qwen, "messages", **body)
    assert error["param"] == param and words in error["message"]


def test_a_thread_is_never_found_so_the_sdk_sends_its_history(qwen, scripted):
    scripted.play(says("Hm.", "First."), says("Hm.", "Second."))
    with anthropic.Anthropic(base_url=qwen.url, api_key="unused") as client:
        thread = client.beta.messages.thread(model="m", max_tokens=99)
        thread.send(*QUESTION)
        assert thread.send({"role": "user", "content": "And?"}).content[-1].text == "Second."
    assert len(scripted.requests) == 2
    assert all(each in prompt(scripted) for each in (QUESTION[0]["content"], "First.", "And?"))


def test_the_sdk_shows_the_code_of_a_failed_turn(qwen, scripted):
    scripted.play(says("Hm."))
    with anthropic.Anthropic(base_url=qwen.url, api_key="unused", max_retries=0) as client:
        for stream in (False, True):
            with pytest.raises(anthropic.APIStatusError) as failure:
                list(client.messages.create(**request("messages", stream=stream)))
            assert failure.value.error_code == "reasoning_without_output"


def test_each_status_has_anthropics_type_of_error(gateway, scripted):
    flags = ("--api-key", "key", "--max-concurrency", "1", "--max-body-bytes", "2000")
    service, key = gateway("qwen3", *flags), {"x-api-key": "key"}
    body = request("messages")

    def error(path, body=body, headers=key):
        response = service.http.post(f"/v1/messages{path}", json=body, headers=headers)
        if response.status_code != 413:  # Anthropic's own type for it is not among the SDK's
            anthropic.types.ErrorResponse.model_validate(response.json())
        return response.status_code, response.json()["error"]["type"]

    scripted.play(says("Hm."))
    assert error("") == (502, "api_error")
    assert error("/batches") == (404, "not_found_error")
    for path in ("", "/count_tokens"):
        assert error(path, body={}) == (400, "invalid_request_error")
        assert error(path, headers={"x-api-key": "wrong"}) == (401, "authentication_error")
        assert error(path, headers={"origin": "null", **key}) == (403, "permission_error")
        assert error(path, body={"system": "x" * 2000}) == (413, "request_too_large")
    scripted.play(writes("<think>\nHm", end="hang"))
    streaming = body | {"stream": True}
    with service.http.stream("POST", "/v1/messages", json=streaming, headers=key):
        assert error("") == error("/count_tokens") == (429, "rate_limit_error")
    wait_until(lambda: not scripted.active)


def test_the_model_list_is_valid_to_both_sdks(qwen):
    with anthropic.Anthropic(base_url=qwen.url, api_key="unused") as client:
        (model,) = client.models.list()
    (same,) = qwen.client.models.list()
    assert model.id == same.id and model.max_input_tokens == CONTEXT_LENGTH
    listed = qwen.http.get("/v1/models").json()["data"][0]
    for kind in (type(model), type(same)):
        kind.model_validate(listed)


def test_omitted_thinking_is_not_shown_and_still_comes_back(qwen, scripted):
    scripted.play(says("Ask about 雪.", "", [WEATHER], burst=1))
    body = {"tools": ANTHROPIC_TOOLS, "thinking": {"type": "adaptive", "display": "omitted"}}
    whole, stream = message(qwen, **body), message_stream(qwen, **body)
    assert without_ids(stream.final) == without_ids(whole)
    thought, _ = whole["content"]
    assert thought["thinking"] == "" and "Ask" not in json.dumps(stream.events)
    message(qwen, **body, messages=after_call(thought, content="Dry."))
    assert "Ask about 雪." in vocabulary("qwen3").decode(scripted.requests[-1]["prompt"])
    body["thinking"]["display"] = "summarized"
    assert message(qwen, **body)["content"][0]["thinking"] == "Ask about 雪."


@pytest.mark.parametrize(
    ("body", "thinks"),
    [
        ({"max_tokens": 1023}, False),
        ({"max_tokens": 64, "output_config": {"effort": "high"}}, False),
        ({"max_tokens": 1024}, True),
        ({"max_tokens": 64, "thinking": {"type": "adaptive"}}, True),
        ({"max_tokens": 64, "chat_template_kwargs": {"enable_thinking": True}}, True),
        ({"max_tokens": 64, "thinking_token_budget": 20}, True),
    ],
    ids=str,
)
def test_a_short_request_thinks_only_if_it_asks_to(qwen, scripted, body, thinks):
    scripted.play(says("Hm.", "Fine."))
    post(qwen, "messages", **body)
    assert prompt(scripted).endswith("</think>\n\n") != thinks

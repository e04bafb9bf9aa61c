"""The main job: engine bursts in, and reasoning, content, calls or a typed error out."""

import json
import threading

import httpx
import pytest

from tests.support.checkpoints import FORMATS, vocabulary
from tests.support.scripted import Script
from tests.support.service import QUESTION, Reply, events, wait_until
from tests.support.turns import TOOLS, WEATHER, WRITE, stops_in_reasoning, tool, turn

WHY = "Ask about Tromsø 🦦.\n\nIs 3 < 4?"
ANSWER = "Sleet 🌨️ and 2°C.\n\n<i>Bring boots</i> <"
GOOD = turn("qwen3", WHY, ANSWER)


@pytest.mark.parametrize("format", FORMATS)
def test_a_turn_reads_the_same_in_any_bursts_streamed_or_not(gateway, scripted, format):
    service = gateway(format)
    for content, calls, verdict in [(ANSWER, [], "stop"), ("Hm.", [WEATHER, WRITE], "tool_calls")]:
        tokens = turn(format, WHY, content, calls)
        usages = []
        for burst, stream in [(1, True), (4, True), ((1, 6, 2), True), (9999, True), (3, False)]:
            scripted.play(Script(tokens, burst))
            reply = service.chat(tools=TOOLS, thinking=True, stream=stream)
            assert reply == Reply(WHY, content, calls, verdict)
            usages.append(reply.usage)
        assert usages == [reply.usage] * len(usages)
        assert reply.usage.prompt_tokens == len(scripted.requests[0]["prompt"])
        assert reply.usage.completion_tokens == len(tokens)
        spent = reply.usage.completion_tokens_details.reasoning_tokens
        assert 0 <= spent - len(vocabulary(format).encode(WHY)) <= 8


@pytest.mark.parametrize("format", FORMATS)
def test_a_turn_with_nothing_usable_is_a_retryable_error(gateway, scripted, format):
    call = turn(format, WHY, calls=[WRITE])
    for script, code in [
        (Script(turn(format, WHY)), "reasoning_without_output"),
        (Script(turn(format, WHY, " \t")), "reasoning_without_output"),
        (Script(stops_in_reasoning(format, WHY)), "reasoning_without_output"),
        (Script(stops_in_reasoning(format, WHY)[:-1], end="length"), "reasoning_truncated"),
        (Script(stops_in_reasoning(format, "")[-1:]), "empty_output"),
        (Script(call[:-20], end="length"), "truncated_tool_call"),
        (Script(turn(format, WHY, calls=[WEATHER, ("launch", {})])), "unknown_tool"),
    ]:
        scripted.play(script)
        for stream in (True, False):
            reply = gateway(format).chat(tools=TOOLS, thinking=True, stream=stream)
            assert (reply.verdict, reply.calls, reply.error["retryable"]) == (code, [], True)


def test_a_verdict_travels_inside_a_stream_and_as_a_502_outside_one(gateway, scripted):
    scripted.play(Script(turn("qwen3", WHY), burst=9999))
    streamed, whole = gateway("qwen3").post(stream=True), gateway("qwen3").post()
    *_, last, done = events(streamed)
    assert (streamed.status_code, done) == (200, "[DONE]")
    assert (whole.status_code, whole.headers["x-should-retry"]) == (502, "true")
    body = whole.json()
    assert last["error"].pop("tape") != body["error"].pop("tape") and last == body
    assert "--recover" in last["error"]["message"]


@pytest.mark.parametrize("most", [None, 5])  # five tokens leave no room for an answer
def test_no_error_advises_a_recovery_that_was_on(gateway, scripted, most):
    scripted.play(Script(stops_in_reasoning("qwen3", "Hm")), Script(turn("qwen3", "")[-1:]))
    answer = gateway("qwen3").post(tools=TOOLS, max_tokens=most, burstgate={"recover": 1})
    assert "Recovery was on" in answer.json()["error"]["message"]
    assert "--recover" not in answer.text


def test_the_sdk_retries_an_empty_turn_by_itself(gateway, scripted):
    scripted.play(Script(turn("qwen3", WHY)), Script(GOOD))
    client = gateway("qwen3").client.with_options(max_retries=1)
    completion = client.chat.completions.create(model="any", messages=QUESTION)
    assert completion.choices[0].message.content == ANSWER


def test_an_engines_refusal_is_an_http_error_even_for_a_stream(gateway, scripted):
    scripted.play(Script(end="refuse"))
    response = gateway("qwen3").post(stream=True)
    assert (response.status_code, response.json()["error"]["retryable"]) == (400, False)


def test_what_follows_a_stop_token_is_dropped_and_the_engine_is_stopped(gateway, scripted):
    scripted.play(Script(GOOD + GOOD, burst=5, end="hang"))
    reply = gateway("qwen3").chat()
    assert (reply, reply.usage.completion_tokens) == (Reply(WHY, ANSWER, [], "stop"), len(GOOD))
    wait_until(lambda: scripted.active == 0)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("tokens", [[], GOOD[:5]], ids=["queued", "generating"])
def test_a_client_that_leaves_stops_generation(gateway, scripted, stream, tokens):
    service = gateway("qwen3")
    scripted.play(Script(tokens, end="hang"))
    with pytest.raises(httpx.ReadTimeout):
        body = {"messages": QUESTION, "stream": stream}
        service.http.post("/v1/chat/completions", json=body, timeout=0.5)
    wait_until(lambda: scripted.requests and scripted.active == 0)
    wait_until(lambda: service.metric("burstgate_requests_running") == 0)


def test_a_queued_stream_opens_after_one_heartbeat_and_is_no_stall(gateway, scripted):
    service, gate = (
        gateway("qwen3", "--heartbeat", "0.1", "--stall-timeout", "1"),
        threading.Event(),
    )
    scripted.play(Script(GOOD, burst=9999, gate=gate))
    content = ""
    stream = service.client.chat.completions.create(model="any", messages=QUESTION, stream=True)
    for count, chunk in enumerate(stream):
        content += chunk.choices[0].delta.content or ""
        if count == 20:  # two seconds of heartbeats
            gate.set()
    assert (content, len(scripted.requests)) == (ANSWER, 1)


def test_unicode_line_separators_do_not_split_a_frame(gateway, scripted):
    scripted.play(Script(turn("qwen3", "Go.", "a\u2028b\u2029c\x85d")))
    response = gateway("qwen3").post(stream=True)
    assert all(not line or line.startswith("data: ") for line in response.text.splitlines())
    assert gateway("qwen3").chat().content == "a\u2028b\u2029c\x85d"


def test_no_choice_sends_its_call_while_another_may_still_fail(gateway, scripted):
    slow_failure = Script(turn("qwen3", WHY), pause=0.02)
    scripted.play(Script(turn("qwen3", WHY, calls=[WEATHER]), burst=9999), slow_failure)
    reply = gateway("qwen3").chat(tools=TOOLS, n=2)
    assert (reply.verdict, reply.calls) == ("reasoning_without_output", [])


def test_text_held_for_a_stop_string_comes_before_an_eager_call(gateway, scripted):
    scripted.play(Script(turn("qwen3", "Hm.", "On it", [WEATHER])))
    body = {"tools": TOOLS, "stop": "it is", "burstgate": {"tool_deltas": "eager"}}
    *chunks, _ = events(gateway("qwen3").post(stream=True, **body))
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    opened = next(at for at, delta in enumerate(deltas) if "tool_calls" in delta)
    assert "".join(delta.get("content", "") for delta in deltas[:opened]) == "On it"


@pytest.mark.parametrize("format", ["harmony", "qwen3", "qwen3_xml", "deepseek_v4"])
def test_grammar_and_verdict_both_let_a_nullable_parameter_be_null(gateway, scripted, format):
    sow = tool(
        "sow",
        rows={"type": "integer", "nullable": True},
        crop={"type": "string", "enum": ["oat"], "nullable": True},
        note={"type": "string", "nullable": True},
    )
    sow["function"]["strict"] = True
    call = ("sow", {"rows": None, "crop": None, "note": None})
    tokens = turn(format, "Hm.", calls=[call])
    scripted.play(Script(tokens))
    assert gateway(format).chat(tools=[sow], thinking=True).calls == [call]
    grammar = json.dumps(scripted.requests[0]["structured_outputs"])
    assert "null" in grammar and "nullable" not in grammar


def test_an_engine_that_stops_past_the_limit_has_reached_the_limit(gateway, scripted, monkeypatch):
    perform = scripted.perform
    monkeypatch.setattr(
        scripted, "perform", lambda request, asked, _: perform(request, asked, None)
    )
    scripted.play(Script(GOOD, burst=9999))
    assert gateway("qwen3").chat(max_tokens=len(GOOD) - 3).verdict == "length"

"""`--request-defaults` lies between a request's own values and the checkpoint's."""

import json

import pytest
from pydantic import ValidationError

from engine_adapter.errors import StartupError
from gateway.apis.chat.request import ChatRequest
from gateway.models.defaults import RequestDefaults
from gateway.settings import Settings
from tests.support.checkpoints import vocabulary
from tests.support.scripted import Script
from tests.support.service import QUESTION, burstgate
from tests.support.turns import turn

DEFAULTS = {"temperature": 0.7, "presence_penalty": 1.5, "max_tokens": 77}
DEFAULTS["chat_template_kwargs"] = {"enable_thinking": False}
BODIES = {
    "chat/completions": {"messages": QUESTION},
    "responses": {"input": "Hello"},
    "messages": {"messages": QUESTION, "max_tokens": 77},
}


@pytest.fixture
def service(gateway, scripted):
    scripted.play(Script(turn("qwen3", "Hm.", "Dry.")))
    return gateway("qwen3", "--request-defaults", json.dumps(DEFAULTS))


@pytest.mark.parametrize("route", BODIES)
def test_every_api_gets_them_over_the_checkpoints_own(service, scripted, route):
    assert service.http.post(f"/v1/{route}", json=BODIES[route]).is_success
    [asked] = scripted.requests
    names = ("temperature", "presence_penalty", "max_tokens", "top_k")
    assert [asked[name] for name in names] == [0.7, 1.5, 77, 20]
    assert "</think>" in vocabulary("qwen3").decode(asked["prompt"])


def test_a_request_has_the_last_word_even_with_a_zero(service, scripted):
    service.chat(temperature=0, presence_penalty=0, max_tokens=99, thinking=True)
    [asked] = scripted.requests
    assert [asked[name] for name in ("temperature", "presence_penalty", "max_tokens")] == [0, 0, 99]
    assert "</think>" not in vocabulary("qwen3").decode(asked["prompt"])


def test_a_count_is_of_the_prompt_that_would_be_sent(service, scripted):
    service.chat()
    counted = service.http.post("/v1/messages/count_tokens", json={"messages": QUESTION})
    assert counted.json()["input_tokens"] == len(scripted.requests[0]["prompt"])


@pytest.mark.parametrize(
    ("default", "asked", "thinking", "effort"),
    [
        ("high", {}, None, "high"),
        ("high", {"reasoning_effort": "low"}, None, "low"),
        ("high", {"reasoning_effort": "none"}, False, None),
        ("high", {"chat_template_kwargs": {"thinking": True}}, True, "high"),
        ("high", {"chat_template_kwargs": {"reasoning_effort": "low"}}, None, "low"),
        ("none", {}, False, None),
        ("none", {"chat_template_kwargs": {"reasoning_effort": "low"}}, None, "low"),
        ("none", {"reasoning_effort": "low"}, None, "low"),
    ],
)
def test_a_default_never_contradicts_what_a_request_says_of_reasoning(
    default, asked, thinking, effort
):
    request = ChatRequest(messages=QUESTION, **asked).turn_request()
    filled = RequestDefaults({"reasoning_effort": default}).fill(request).conversation
    assert (filled.thinking, filled.effort) == (thinking, effort)


def test_a_default_effort_among_the_templates_options_yields_too():
    defaults = RequestDefaults({"chat_template_kwargs": {"reasoning_effort": "high"}})
    request = ChatRequest(messages=QUESTION, reasoning_effort="none").turn_request()
    filled = defaults.fill(request).conversation
    assert (filled.thinking, filled.effort, filled.template_options) == (False, None, {})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"temprature": 1}, "cannot set 'temprature'"),
        ({"tools": []}, "cannot set 'tools'"),
        ({"top_p": 2}, "top_p: Input should be less than or equal to 1"),
        ({"chat_template_kwargs": {"thinking": "no"}}, "must be true or false"),
    ],
)
def test_a_bad_default_is_named(fields, words):
    with pytest.raises(StartupError, match=words):
        RequestDefaults(fields)


@pytest.mark.parametrize("text", ["temperature=1", "[1]", "null"])
def test_they_have_to_be_a_json_object(monkeypatch, text):
    monkeypatch.setenv("BURSTGATE_REQUEST_DEFAULTS", text)
    with pytest.raises(ValidationError, match="request_defaults"):
        Settings()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["maker/model", "--request-defaults", '{"top_p": 2}'], "--request-defaults: top_p"),
        (["--revision", "v1"], "--revision: Name the MODEL"),
    ],
)
def test_a_bad_flag_is_one_line_before_anything_is_fetched(flags, words):
    done = burstgate("serve", "--port", 0, *flags)
    assert done.stderr.startswith(f"burstgate: {words}") and done.stderr.count("\n") == 1

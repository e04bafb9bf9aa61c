"""A last assistant message is continued, and the reply holds only what is new."""

import pytest

from tests.gateway.turn.test_continuation import JSON_OBJECT, goes_on_with, hosted  # noqa: F401
from tests.support.checkpoints import FORMATS, vocabulary
from tests.support.scripted import Script
from tests.support.service import QUESTION, Reply
from tests.support.turns import TOOLS, WEATHER, answer, calls_text, closer, stop


def continuing(service, content, reasoning=None, **body):
    last = {"role": "assistant", "content": content, "reasoning": reasoning}
    return service.chat([*QUESTION, last], continue_final_message=True, **{"thinking": True} | body)


def says(scripted, format, text):
    scripted.play(Script(vocabulary(format).encode(text + stop(format))))


def prompt(scripted, format):
    return vocabulary(format).decode(scripted.requests[0]["prompt"])


@pytest.mark.parametrize("format", FORMATS)
def test_an_answer_is_continued_with_all_of_its_whitespace(gateway, scripted, format):
    says(scripted, format, "\n\n mild.")
    assert continuing(gateway(format), "It is:", "Look.") == Reply("", "\n\n mild.", [], "stop")
    begun = answer(format, "It is:").removesuffix(stop(format))
    assert prompt(scripted, format).endswith("Look." + closer(format) + begun)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rest", [" see.", "\n\n- see.", ""])
def test_reasoning_is_continued_with_its_line_breaks(gateway, scripted, format, rest):
    scripted.play(Script(vocabulary(format).encode(rest + closer(format) + answer(format, "Dry."))))
    for given in (["", "Let me"], ["<think>\nLet me"]):
        assert continuing(gateway(format), *given) == Reply(rest, "Dry.", [], "stop")
        assert prompt(scripted, format).endswith("Let me")


def test_continued_reasoning_fails_over_and_is_no_part_of_a_json_answer(gateway, scripted):
    tokens = vocabulary("qwen3").encode("\n\nsee." + closer("qwen3") + answer("qwen3", "{}"))
    for cut in range(4):
        goes_on_with(scripted, Script(tokens[:cut], end="error"), tokens)
        reply = continuing(gateway("qwen3"), "", 'Let "me', **JSON_OBJECT)
        assert reply == Reply("\n\nsee.", "{}", [], "stop")


def test_messages_continues_a_last_assistant_message_and_counts_it(gateway, scripted):
    says(scripted, "qwen3_xml", " mild.")
    body = {"messages": [*QUESTION, {"role": "assistant", "content": "It is"}], "max_tokens": 99}
    http = gateway("qwen3_xml").http
    reply = http.post("/v1/messages", json=body).json()
    assert reply["content"][0]["text"] == " mild." and len(reply["content"]) == 1
    assert prompt(scripted, "qwen3_xml").endswith("assistant\n<think>\n\n</think>\n\nIt is")
    counted = http.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]
    assert counted == len(scripted.requests[0]["prompt"])


@pytest.mark.parametrize("format", ["harmony", "qwen3"])
def test_a_prefilled_answer_fails_over(gateway, scripted, format):
    tokens = vocabulary(format).encode(" mild 🦦 today." + stop(format))
    for cut in range(len(tokens) - 1):
        goes_on_with(scripted, Script(tokens[:cut], end="error"), tokens)
        assert continuing(gateway(format), "It is") == Reply("", " mild 🦦 today.", [], "stop")


def test_a_call_may_follow_a_prefill_unless_that_has_opened_a_fence(gateway, scripted):
    call = calls_text("qwen3", [WEATHER])
    says(scripted, "qwen3", f"\n{call}")
    assert continuing(gateway("qwen3"), "I will look.", tools=TOOLS).calls == [WEATHER]
    says(scripted, "qwen3", f"\n{call}\n```")
    reply = continuing(gateway("qwen3"), "Like so:\n```", tools=TOOLS)
    assert (reply.calls, reply.content) == ([], f"\n{call}\n```")


@pytest.mark.parametrize("format", ["harmony", "qwen3"])
def test_a_json_answer_is_checked_with_its_prefill(gateway, scripted, format):
    for rest, verdict in [('</think>"}', "stop"), ('{"b": 1}', "invalid_output")]:
        says(scripted, format, rest)
        reply = continuing(gateway(format), '{"a": "\\"', **JSON_OBJECT)
        assert (reply.content, reply.verdict) == (rest, verdict)
        assert "structured_outputs" not in scripted.requests[0]


def test_the_hosted_engine_begins_its_grammar_within_the_prefill(hosted):  # noqa: F811
    service, engine = hosted
    rest = vocabulary("qwen3").encode(" [1, 2]}<|im_end|>")
    goes_on_with(engine, Script(rest[:3], end="error"), rest)
    assert continuing(service, '{"a":', **JSON_OBJECT) == Reply("", " [1, 2]}", [], "stop")
    covered = [
        vocabulary("qwen3").decode(leg["prompt"][-leg["structured_outputs"]["already_written"] :])
        for leg in engine.requests
    ]
    assert covered == ['{"a":', '{"a": [1,']


@pytest.mark.parametrize(
    ("last", "body", "param"),
    [
        ({"role": "user", "content": "Hi"}, {}, "continue_final_message"),
        ({"content": "Hi"}, {"add_generation_prompt": True}, "add_generation_prompt"),
        ({"tool_calls": [{"function": {"name": "f"}}]}, {}, "messages"),
        ({"reasoning": "Hm"}, {"reasoning_effort": "none"}, "messages"),
    ],
)
def test_what_cannot_be_continued_is_refused(gateway, last, body, param):
    messages = [*QUESTION, {"role": "assistant"} | last]
    response = gateway("qwen3").post(messages=messages, continue_final_message=True, **body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)

import json

import pytest

from tests.gateway.apis.wire import chat, chat_stream, post, prompt, refused, says, writes
from tests.support.checkpoints import vocabulary
from tests.support.scripted import logprob_of
from tests.support.service import QUESTION
from tests.support.turns import TOOLS, WEATHER, WRITE

ROUTE = "chat/completions"
CUT_CALL = (
    '<think>\nGo.\n</think>\n\n<tool_call>\n{"name": "get_weather", "arguments": {"city": "Os'
)


def calls_of(completion):
    calls = completion["choices"][0]["message"].get("tool_calls", ())
    return [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in calls]


def test_a_stream_adds_up_to_the_whole_completion(qwen, scripted):
    scripted.play(says("Two\u2028things.", "On it.\x85", [WEATHER, WRITE]))
    whole, stream = chat(qwen, tools=TOOLS), chat_stream(qwen, tools=TOOLS).final
    message = whole["choices"][0]["message"]
    assert stream["reasoning"] == message["reasoning"] == "Two\u2028things."
    assert stream["content"] == message["content"] == "On it.\x85"
    assert stream["finish_reason"] == whole["choices"][0]["finish_reason"] == "tool_calls"
    assert [call["index"] for call in stream["tool_calls"]] == [0, 1]
    assert [c["function"] for c in stream["tool_calls"]] == [
        c["function"] for c in message["tool_calls"]
    ]
    assert calls_of(whole) == [WEATHER, WRITE]


GRAMMAR = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "[+-].*"}}
PATCH = {"type": "custom", "custom": {"name": "patch", "description": "Edits.", "format": GRAMMAR}}
DIFF = '+ print("雪")\n'


@pytest.mark.parametrize(
    "choice",
    [
        "auto",
        {"type": "custom", "custom": {"name": "patch"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [PATCH]}},
    ],
)
def test_a_custom_tool_is_called_with_text_and_its_call_comes_back(qwen, scripted, choice):
    scripted.play(says("Edit.", "", [("patch", {"input": DIFF})]))
    create, tools = qwen.client.chat.completions.create, [*TOOLS, PATCH]
    answer = create(model="m", messages=QUESTION, tools=tools, tool_choice=choice)
    [call] = (message := answer.choices[0].message).tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "patch", DIFF)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Done."}
    create(model="m", messages=[*QUESTION, message, result], tools=tools)
    written = vocabulary("qwen3").decode(scripted.requests[-1]["prompt"])
    assert "[+-].*" in written and json.dumps({"input": DIFF}, ensure_ascii=False) in written


@pytest.mark.parametrize("deltas", ["held", "eager"])
def test_a_custom_call_streams_whole_beside_a_function_call(qwen, scripted, deltas):
    scripted.play(says("Edit.", "", [("patch", {"input": DIFF}), WEATHER], burst=1))
    options = {"tools": [*TOOLS, PATCH], "extra_body": {"burstgate": {"tool_deltas": deltas}}}
    chunks = qwen.client.chat.completions.create(
        model="m", messages=QUESTION, stream=True, **options
    )
    custom, function = (c for each in chunks for c in each.choices[0].delta.tool_calls or ())
    assert (custom.type, custom.custom) == ("custom", {"name": "patch", "input": DIFF})
    assert (function.function.name, json.loads(function.function.arguments)) == WEATHER


def test_a_history_of_the_old_function_calling_gives_the_same_prompt(qwen, scripted):
    def prompt_of(*messages):
        scripted.play(says("Hm.", "Dry."))
        chat(qwen, messages=[*QUESTION, *messages], tools=TOOLS)
        return scripted.requests[0]["prompt"]

    one, two = ({"name": name, "arguments": json.dumps(args)} for name, args in (WEATHER, WRITE))
    calls = [{"id": each["name"], "function": each} for each in (one, two)]
    new = [{"role": "tool", "tool_call_id": name, "content": name} for name, _ in (WEATHER, WRITE)]
    old = [{"role": "function", "name": name, "content": name} for name, _ in (WEATHER, WRITE)]
    assert prompt_of({"role": "assistant", "function_call": one}, old[0]) == prompt_of(
        {"role": "assistant", "tool_calls": calls[:1]}, new[0]
    )
    both = {"role": "assistant", "tool_calls": calls}
    assert prompt_of(both, *reversed(old)) == prompt_of(both, *new)


def test_n_runs_separate_turns_with_separate_seeds(qwen, scripted):
    scripted.play(says("A.", "First."), says("B.", "Second."), says("C.", "Third."))
    with qwen.client.chat.completions.stream(model="m", messages=QUESTION, n=3, seed=7) as stream:
        choices = stream.get_final_completion().choices
    assert [choice.index for choice in choices] == [0, 1, 2]
    assert {choice.message.content for choice in choices} == {"First.", "Second.", "Third."}
    assert sorted(request["seed"] for request in scripted.requests) == [7, 8, 9]


def test_one_failed_choice_fails_the_request_and_releases_no_call(qwen, scripted):
    scripted.play(says("A.", calls=[WEATHER]), says("B.", pause=0.02))
    stream = chat_stream(qwen, tools=TOOLS, n=2)
    assert stream.error["code"] == "reasoning_without_output"
    assert "tool_calls" not in json.dumps(stream.events)


@pytest.mark.parametrize("stop", ["END", ["never", "END", ""]])
@pytest.mark.parametrize("burst", [1, 1000])
def test_stop_strings_cut_content_and_not_reasoning(qwen, scripted, stop, burst):
    scripted.play(says("Say END.", "One END two.", burst=burst))
    assert chat_stream(qwen, stop=stop).final == {
        "role": "assistant",
        "reasoning": "Say END.",
        "content": "One ",
        "finish_reason": "stop",
    }
    assert not scripted.requests[-1].get("stop")


def test_sampling_options_reach_the_engine(qwen, scripted):
    options = {
        **{"temperature": 0.25, "top_p": 0.5, "top_k": 7, "min_p": 0.125, "seed": 11},
        **{"presence_penalty": 0.5, "frequency_penalty": -0.5, "repetition_penalty": 1.25},
        "logit_bias": {"198": -100},
    }
    scripted.play(says("Hm.", "Fine."))
    chat(qwen, **options)
    assert {name: scripted.requests[-1][name] for name in options} == options


def test_logprobs_cover_the_content_and_nothing_else(qwen, scripted):
    scripted.play(says("Hm.", "Sunny 🦦 day"))
    tokens = vocabulary("qwen3").encode("Sunny 🦦 day")
    scores = chat(qwen, logprobs=True, top_logprobs=2)["choices"][0]["logprobs"]["content"]
    assert [score["logprob"] for score in scores] == [logprob_of(token) for token in tokens]
    assert b"".join(bytes(score["bytes"]) for score in scores).decode() == "Sunny 🦦 day"
    assert {len(score["top_logprobs"]) for score in scores} == {2}
    chunks = chat_stream(qwen, logprobs=True, top_logprobs=2).events
    streamed = [chunk["choices"][0].get("logprobs", {}).get("content", []) for chunk in chunks]
    assert [score for scores in streamed for score in scores] == scores


def test_max_completion_tokens_wins_over_max_tokens(qwen, scripted):
    scripted.play(says("Hm.", "word " * 50))
    completion = chat(qwen, max_completion_tokens=20, max_tokens=1000)
    assert completion["choices"][0]["finish_reason"] == "length"
    assert completion["usage"]["completion_tokens"] == scripted.requests[-1]["max_tokens"] == 20


def test_reasoning_effort_reaches_the_prompt(qwen, harmony, scripted):
    scripted.play(says("Hm.", "Fine.", format="harmony"))
    for effort in ("low", "high"):
        chat(harmony, reasoning_effort=effort)
        assert f"Reasoning: {effort}" in prompt(scripted, "harmony")
    scripted.play(writes("Fine.<|im_end|>"))
    assert chat(qwen, reasoning_effort="none")["choices"][0]["message"]["content"] == "Fine."
    assert prompt(scripted).endswith("<think>\n\n</think>\n\n")


def test_usage_is_streamed_only_when_asked_and_has_the_cached_tokens(qwen, scripted):
    script = says("Let me think.", "Fine.", cached=5)
    scripted.play(script)
    assert not any("usage" in chunk for chunk in chat_stream(qwen).events)
    last = chat_stream(qwen, stream_options={"include_usage": True}).events[-1]
    usage = last["usage"]
    assert last["choices"] == [] and usage == chat(qwen)["usage"]
    assert usage["prompt_tokens"] == len(scripted.requests[-1]["prompt"])
    assert usage["completion_tokens"] == len(script.tokens)
    assert usage["prompt_tokens_details"] == {"cached_tokens": 5}
    assert 4 <= usage["completion_tokens_details"]["reasoning_tokens"] < len(script.tokens)
    scripted.play(says("Hm.", "Fine."))
    assert "prompt_tokens_details" not in chat(qwen)["usage"]


@pytest.fixture(params=["flags", "request"])
def policies(request, qwen, relaxed):
    """Two ways to send a request: with the default policies, and with the others."""
    default = {"tool_deltas": "held", "on_truncation": "error", "invalid_calls": "error"}
    other = {"tool_deltas": "eager", "on_truncation": "length", "invalid_calls": "forward"}
    if request.param == "flags":
        return lambda: chat_stream(qwen, tools=TOOLS), lambda: chat_stream(relaxed, tools=TOOLS)
    return (
        lambda: chat_stream(
            relaxed, tools=TOOLS, burstgate=default | {"reasoning_field": "reasoning"}
        ),
        lambda: chat_stream(
            qwen, tools=TOOLS, burstgate=other | {"reasoning_field": "reasoning_content"}
        ),
    )


def test_reasoning_comes_in_one_field_of_two(policies, scripted):
    scripted.play(says("Hm.", "Fine."))
    default, other = (send().final for send in policies)
    assert default["reasoning"] == other["reasoning_content"] == "Hm."
    assert "reasoning_content" not in default and "reasoning" not in other


def test_calls_come_whole_or_in_pieces(policies, scripted):
    scripted.play(says("Write.", calls=[WRITE], burst=1, pause=0.002))
    (held,), eager = (send().final["tool_calls"] for send in policies)
    assert eager[0]["function"] == {"name": "write_file", "arguments": ""}
    assert all(piece.keys() == {"index", "function"} for piece in eager[1:])
    assert "".join(p["function"]["arguments"] for p in eager) == held["function"]["arguments"]


@pytest.mark.parametrize(
    ("text", "code"), [("<think>\nHm", "reasoning_truncated"), (CUT_CALL, "truncated_tool_call")]
)
def test_truncation_is_an_error_or_plain_length(policies, scripted, text, code):
    scripted.play(writes(text, end="length"))
    default, other = (send() for send in policies)
    assert default.error["code"] == code and "tool_calls" not in default.final
    assert other.final["finish_reason"] == "length"


def test_an_unknown_call_is_an_error_or_is_forwarded(policies, scripted):
    scripted.play(says("Go.", calls=[("launch", {"at": 9})]))
    default, other = (send() for send in policies)
    assert default.error["code"] == "unknown_tool" and "tool_calls" not in default.final
    assert other.final["tool_calls"][0]["function"]["name"] == "launch"


def test_tool_choice_is_enforced_and_checked(qwen, scripted):
    weather = {"type": "function", "function": {"name": "get_weather"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [weather]}}
    for choice in (weather, allowed):
        scripted.play(says("Go.", calls=[WEATHER]), says("Go.", calls=[WRITE]))
        assert calls_of(chat(qwen, tools=TOOLS, tool_choice=choice)) == [WEATHER]
        grammar = json.dumps(scripted.requests[-1]["structured_outputs"])
        assert "get_weather" in grammar and "write_file" not in grammar
        assert post(qwen, ROUTE, tools=TOOLS, tool_choice=choice).status_code == 502


def test_a_history_is_read_as_clients_send_it_back(qwen, scripted):
    nulls = dict.fromkeys(["content", "refusal", "audio", "annotations", "function_call", "parsed"])
    function = {"name": "get_weather", "arguments": {"city": "Oslo"}, "parsed_arguments": None}
    call = {"index": 0, "id": "c", "type": "function", "function": function}
    messages = [
        {
            "role": "developer",
            "content": [{"type": "text", "text": "Be brief.", "cache_control": {}}],
        },
        *QUESTION,
        {"role": "assistant", **nulls, "tool_calls": [call]}
        | {"reasoning": "Look it up.", "reasoning_content": "Look it up."},
        {"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "18 degrees"}]},
    ]
    scripted.play(says("Hm.", "Mild."))
    chat(qwen, messages=messages, tools=TOOLS, user="me", store=True, never_heard_of={"a": 1})
    text = prompt(scripted)
    assert text.count("Look it up.") == 1
    assert all(each in text for each in ("Be brief.", '{"city": "Oslo"}', "18 degrees"))


def user_part(**part):
    return {"messages": [{"role": "user", "content": [{"type": "text", "text": "See."}, part]}]}


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        (
            user_part(type="image_url", image_url={"url": "data:,"}),
            "messages[0].content[1]",
            "without vision",
        ),
        (user_part(type="input_audio", input_audio={}), "messages[0].content[1]", "audio"),
        (user_part(type="hologram"), "messages[0].content[1]", "a part of this type"),
        ({"modalities": ["text", "audio"]}, "modalities", "only text"),
        ({"audio": {"voice": "alloy"}}, "audio", "only text"),
        ({"functions": [{"name": "f"}]}, "functions", "use tools"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "function"),
        ({"tools": [{"type": "custom", "name": "f"}]}, "tools[0].custom", "required"),
        (
            {"tools": [{"type": "custom", "custom": {"name": "f", "format": {"type": "grammar"}}}]},
            "tools[0].custom.format.grammar",
            "required",
        ),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"id": "c"}]}]},
            "messages[0].tool_calls[0].function",
            "required",
        ),
        ({"top_logprobs": 3}, "top_logprobs", "logprobs"),
        ({"logit_bias": {"99999999": 1}}, "logit_bias", "vocabulary"),
        ({"reasoning_effort": "extreme"}, "reasoning_effort", "xhigh"),
        ({"burstgate": {"recovr": 1}}, "burstgate.recovr", "not permitted"),
        ({"messages": ["Hello"]}, "messages[0]", "an object"),
    ],
)
def test_what_cannot_be_honoured_is_a_400_that_says_so(qwen, body, param, words):
    error = refused(qwen, ROUTE, **body)
    assert error["param"] == param and words in error["message"]

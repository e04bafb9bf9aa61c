"""What a client asks for is done, or refused by name."""

import json
import re
import subprocess

import pytest

from gateway.apis.chat.request import ChatRequest
from gateway.apis.other_fields import REFUSED, WITHOUT_EFFECT
from parsers.chat.fields import validated
from tests.engine_adapter import servers
from tests.engine_adapter.fakes import LlamaCpp
from tests.gateway.apis import wire
from tests.gateway.apis.manual import DOCS
from tests.gateway.apis.wire import post, prompt, refused, says
from tests.support.checkpoints import folder, vocabulary
from tests.support.nursery import Forked
from tests.support.scripted import Script
from tests.support.service import QUESTION, events
from tests.support.turns import TOOLS, WEATHER, WRITE, answer, stops_in_reasoning, turn

CHAT = "chat/completions"
ROUTES = [CHAT, "responses", "messages"]
HONOURED = {field.alias or name for name, field in ChatRequest.model_fields.items()} | {"model"}
MILD = turn("qwen3", "One step, and then another.", "Mild, and dry.")
SKY = {"type": "object", "required": ["sky"]}
encode = vocabulary("qwen3").encode

_VLLMS_FIELDS = """
import json
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest as Chat
print(json.dumps(Chat(messages=[]).model_dump(mode="json")))
"""


@pytest.mark.engines
def test_every_field_of_the_real_vllm_is_classed_and_its_defaults_are_taken():
    command = [servers.installed("vllm/bin/python"), "-c", _VLLMS_FIELDS]
    done = subprocess.run(command, env=servers.VLLM_ENVIRONMENT, capture_output=True, check=True)
    defaults = json.loads(done.stdout.splitlines()[-1])
    assert len(defaults) > 50
    assert defaults.keys() - HONOURED - REFUSED.keys() - WITHOUT_EFFECT == set()
    validated(ChatRequest, defaults | {"messages": QUESTION}).turn_request()


def test_the_manual_classes_the_fields_as_the_code_does():
    def listed(heading):
        section = (
            (DOCS / "guides/vllm.md").read_text().partition(f"### {heading}\n")[2].split("\n#")[0]
        )
        cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
        return {name for cell in cells for name in re.findall(r"`(\w+)", cell)}

    assert listed("Honoured") <= HONOURED and "cache_salt" in listed("Honoured")
    assert listed("Refused") == REFUSED.keys() - HONOURED
    assert listed("Without effect") == WITHOUT_EFFECT


@pytest.mark.parametrize("name", sorted(REFUSED.keys() - HONOURED))
def test_a_refused_field_is_named_unless_it_asks_for_nothing(qwen, scripted, name):
    neutral = REFUSED[name][0]
    error = refused(qwen, CHAT, **{name: 0 if neutral is None else not neutral})
    assert error["param"] == name and name in error["message"]
    scripted.play(Script(MILD))
    assert post(qwen, CHAT, **{name: neutral}).status_code == 200


def test_best_of_asks_for_nothing_if_it_equals_n(qwen, scripted):
    scripted.play(Script(MILD))
    assert len(wire.chat(qwen, n=2, best_of=2)["choices"]) == 2
    assert refused(qwen, CHAT, n=2, best_of=3)["param"] == "best_of"


def test_responses_has_the_fields_that_vllm_adds_to_it(qwen, scripted):
    scripted.play(Script(MILD))
    fields = {"stop": ",", "logit_bias": {"5": -100}, "request_id": "resp_mine", "store": False}
    for whole in (wire.response(qwen, **fields), wire.response_stream(qwen, **fields).final):
        assert (whole["id"], wire.text_of(whole["output"][-1])) == ("resp_mine", "Mild")
    assert scripted.requests[0]["logit_bias"] == {"5": -100}


def test_mcp_servers_are_hosted_tools(qwen, scripted):
    scripted.play(Script(MILD))
    remote = [{"type": "url", "name": "tides", "url": "https://tides.invalid"}]
    assert "mcp_servers" in refused(qwen, "messages", mcp_servers=remote)["message"]
    assert post(qwen, "messages", mcp_servers=remote, tools=wire.ANTHROPIC_TOOLS).is_success


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_token_budget": -1},
        {"thinking_budget": -1},
        {"thinking": {"budget_tokens": -1}},
        {"reasoning": {"max_tokens": -1}},
    ],
)
def test_minus_one_is_no_budget_under_any_name(fields):
    request = validated(ChatRequest, {"messages": QUESTION, **fields}).turn_request()
    assert request.thinking_budget > 1 << 62


def test_an_unknown_fields_name_is_logged_once_and_its_value_never(qwen, scripted):
    scripted.play(Script(MILD))
    for route in ROUTES:
        assert post(qwen, route, **{"tempreture\n": "a secret", "user": "me"}).status_code == 200
    log = qwen.log()
    assert log.count(r"'tempreture\n'") == 1 and "a secret" not in log and "'user'" not in log


@pytest.mark.parametrize("route", ROUTES)
def test_the_engines_fields_hold_in_every_leg(qwen, scripted, route):
    fields = {"cache_salt": "team-a", "priority": -3, "bad_words": ["storm"]}
    silent = stops_in_reasoning("qwen3", "One step, and then another.")
    rest = encode(answer("qwen3", "Mild."))
    scripted.play(Script(silent[:4], end="error"), Script(silent[4:]), Script(rest))
    reply = post(qwen, route, min_tokens=8, burstgate={"recover": 1}, **fields)
    assert "Mild." in reply.text
    assert [{name: leg[name] for name in fields} for leg in scripted.requests] == [fields] * 3
    assert [leg.get("min_tokens") for leg in scripted.requests] == [8, 4, None]


@pytest.mark.parametrize("bound", [{}, {"guided_regex": ".+"}])
def test_a_stop_token_ends_the_turn_and_under_a_grammar_the_engine_is_not_told(
    qwen, scripted, bound
):
    [dry], [end] = encode(" dry"), encode("<|im_end|>")
    scripted.play(Script(MILD))
    reply = qwen.chat(stop_token_ids=[dry, end], **bound)
    assert (reply.content, reply.verdict) == ("Mild, and", "stop")
    told = scripted.requests[0]["stop_token_ids"]
    assert end in told and (dry in told) is not bool(bound)


@pytest.mark.parametrize("stream", [True, False])
def test_a_stop_string_counts_only_after_min_tokens_and_can_be_kept(qwen, scripted, stream):
    scripted.play(Script(MILD))
    comma = len(MILD) - len(encode(" and dry.<|im_end|>"))
    for fields, content in [
        ({"min_tokens": comma - 1}, "Mild"),
        ({"min_tokens": comma}, "Mild, and dry"),
        ({"include_stop_str_in_output": True}, "Mild,"),
    ]:
        assert qwen.chat(stream=stream, stop=[",", "."], **fields).content == content


@pytest.mark.parametrize("hide", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}])
def test_reasoning_can_be_left_out_and_the_stream_stays_alive(qwen, scripted, hide):
    scripted.play(Script(MILD))
    stream, whole = wire.chat_stream(qwen, **hide), wire.chat(qwen, **hide)
    said = {"role": "assistant", "content": "Mild, and dry."}
    assert whole["choices"][0]["message"] == said
    assert stream.final == said | {"finish_reason": "stop"}
    assert stream.events[1]["choices"][0]["delta"] == {}
    assert whole["usage"]["completion_tokens_details"]["reasoning_tokens"] > 0


@pytest.mark.parametrize("logprobs", [False, True])
def test_token_ids_are_those_of_the_turn_as_it_finally_stood(qwen, scripted, logprobs):
    good = turn("qwen3", "Hm.", "On it.", [WEATHER])
    lost = turn("qwen3", "Hm.", "On it.", [WRITE])[:-9]
    fields = {"return_token_ids": True, "return_prompt_text": True, "logprobs": logprobs}

    def resuming(sent):
        written = len(sent) - len(scripted.requests[0]["prompt"])
        return Script([*good[written:], 5]) if written else Script(lost, end="error", pause=0.002)

    scripted.act(resuming)
    first, *chunks = wire.chat_stream(qwen, tools=TOOLS, **fields).events
    ids = [chunk["choices"][0]["token_ids"] for chunk in chunks]
    assert [token for each in ids for token in each] == good and len(ids[-1]) < len(good) - 5
    scripted.act(resuming)
    whole = wire.chat(qwen, tools=TOOLS, **fields)
    assert whole["choices"][0]["token_ids"] == good
    for reply in (first, whole):
        assert reply["prompt_token_ids"] == scripted.requests[0]["prompt"]
        assert reply["prompt_text"] == vocabulary("qwen3").decode(reply["prompt_token_ids"])
    assert not any("prompt_token_ids" in chunk for chunk in chunks)


def test_every_chunk_can_have_the_usage_so_far_and_the_clients_own_id(qwen, scripted):
    scripted.play(Script(MILD, pause=0.002))
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = wire.chat_stream(qwen, stream_options=options, request_id='5%b"').events
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and counts[-1] == len(MILD)
    chunks += wire.chat_stream(qwen, request_id='5%b"').events
    assert {chunk["id"] for chunk in chunks} == {'chatcmpl-5%b"'}


@pytest.mark.parametrize(
    "off",
    [
        {"enable_thinking": False},
        {"thinking": False},
        {"thinking": {"type": "disabled"}, "enable_thinking": False},
        {"reasoning": {"enabled": False}},
        {"reasoning": {"effort": "none"}},
        {"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}},
    ],
    ids=str,
)
def test_each_makers_switch_turns_thinking_off(qwen, scripted, off):
    scripted.play(wire.writes(answer("qwen3", "Mild.")))
    assert qwen.chat().content == "Mild." and "</think>" not in prompt(scripted)
    assert post(qwen, CHAT, **off).is_success and prompt(scripted).endswith("</think>\n\n")


@pytest.mark.parametrize(
    ("budget", "legs"),
    [
        ({"thinking_budget": 3}, 2),
        ({"thinking": {"type": "enabled", "budget_tokens": 3}}, 2),
        ({"reasoning": {"max_tokens": 3}}, 2),
        ({"thinking_token_budget": -1}, 1),
    ],
)
def test_each_makers_budget_closes_the_reasoning(qwen, scripted, budget, legs):
    scripted.play(Script(MILD), wire.writes(answer("qwen3", "Mild.")))
    assert post(qwen, CHAT, **budget).is_success and len(scripted.requests) == legs


@pytest.mark.parametrize(
    ("kind", "value", "good"),
    [
        ("json", SKY, '{"sky": 1}'),
        ("json", json.dumps(SKY), '{"sky": 1}'),
        ("choice", ["wet", "dry"], "dry"),
        ("regex", r"\d+ mm\n", "12 mm\n"),
    ],
)
def test_a_constraint_is_sent_and_checked_under_either_name(qwen, scripted, kind, value, good):
    for field in ({"structured_outputs": {kind: value}}, {f"guided_{kind}": value}):
        scripted.play(says("Hm.", good), says("Hm.", f"{good}, I think."))
        assert qwen.chat(**field).content == good
        assert qwen.chat(**field).verdict == "invalid_output"
        assert all("structured_outputs" in leg for leg in scripted.requests)


@pytest.mark.parametrize("route", ROUTES[1:])
def test_a_constraint_holds_in_the_other_apis(qwen, scripted, route):
    scripted.play(Script(MILD))
    reply = post(qwen, route, structured_outputs={"json_object": True})
    assert reply.json()["error"]["code"] == "invalid_output"


def test_a_constrained_answer_fails_over_and_is_checked_whole(qwen, scripted):
    tokens = turn("qwen3", "Hm.", "wet and windy")
    for ending, verdict in [(" windy", "stop"), (" warm", "invalid_output")]:
        scripted.play(Script(tokens[:-2], end="error"), wire.writes(f"{ending}<|im_end|>"))
        assert qwen.chat(guided_choice=["wet and windy", "dry"]).verdict == verdict
        assert ["structured_outputs" in leg for leg in scripted.requests] == [True, False]


def test_an_answer_is_never_delivered_once_its_gbnf_grammar_is_lost(qwen, scripted):
    tokens, gbnf = turn("qwen3", "Hm.", "wet and windy"), 'root ::= "wet and windy"'
    scripted.play(Script(tokens))
    assert qwen.chat(guided_grammar=gbnf).content == "wet and windy"
    assert "wet and windy" in scripted.requests[0]["structured_outputs"]["structural_tag"]
    assert qwen.chat(guided_grammar=gbnf, stop=" and").verdict == "invalid_output"

    scripted.play(Script(tokens[:-2], end="error"), wire.writes(" warm<|im_end|>"))
    assert qwen.chat(guided_grammar=gbnf).verdict == "engine_failed"
    begun = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "wet"}]
    error = refused(qwen, CHAT, guided_grammar=gbnf, messages=begun, continue_final_message=True)
    assert error["param"] == "guided_grammar" and len(scripted.requests) == 1


def test_a_constraint_that_the_engine_refuses_is_named(qwen, scripted):
    scripted.play(Script(end="refuse", reason="Invalid structural tag specification."))
    assert refused(qwen, CHAT, guided_regex=r"(a)\1")["param"] == "guided_regex"


def test_what_an_engine_lacks_is_a_400_that_names_the_field_and_the_engine():
    with (
        LlamaCpp(vocabulary("qwen3")) as engine,
        Forked("serve", folder("qwen3"), "--engine", f"llamacpp={engine.url}") as service,
    ):
        engine.play(Script(MILD))
        for name, value in [("cache_salt", "a"), ("min_tokens", 1), ("guided_choice", ["wet"])]:
            error = refused(service, CHAT, **{name: value})
            assert error["param"] == name and f"llama.cpp, does not support {name}" in str(error)
        assert service.chat(min_tokens=0, bad_words=[], priority=0).verdict == "stop"


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"cache_salt": ""}, "cache_salt"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
        ({"stop_token_ids": [10**7]}, "stop_token_ids"),
        ({"stop_token_ids": [5], "ignore_eos": True}, "stop_token_ids"),
        ({"stop_token_ids": [5], "include_stop_str_in_output": True}, "include_stop_str_in_output"),
        ({"allowed_token_ids": [10**7]}, "allowed_token_ids"),
        ({"bad_words": [" "]}, "bad_words[0]"),
        ({"return_token_ids": True, "include_reasoning": False}, "return_token_ids"),
        ({"enable_thinking": True, "thinking": {"type": "disabled"}}, "thinking"),
        ({"reasoning_effort": "low", "reasoning": {"effort": "high"}}, "reasoning.effort"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_json": {"type": "thing"}}, "guided_json"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_choice": ["a"], "guided_regex": "a"}, "guided_choice"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        ({"structured_outputs": {"grammar": "start: a"}}, "structured_outputs.grammar"),
        ({"guided_grammar": 'root ::= "a"', "stop_token_ids": [5]}, "stop_token_ids"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"response_format": {"type": "structural_tag"}}, "response_format.type"),
    ],
    ids=str,
)
def test_what_cannot_be_done_as_asked_is_named(qwen, body, param):
    assert refused(qwen, CHAT, **body)["param"] == param


@pytest.mark.parametrize("route", ROUTES[1:])
def test_a_field_that_only_chat_honours_is_refused_elsewhere(qwen, route):
    assert refused(qwen, route, include_reasoning=False)["param"] == "include_reasoning"


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, {"web_search_options": {}}),
        ("responses", {"tools": [{"type": "web_search"}]}),
        ("messages", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
    ],
)
def test_a_request_with_only_hosted_tools_is_refused(qwen, route, body):
    error = refused(qwen, route, **body)
    assert error["param"] in body and "'web_search" in error["message"]


def test_every_response_object_has_what_open_responses_requires(qwen, scripted):
    nullable = """completed_at incomplete_details previous_response_id instructions error reasoning
        usage max_output_tokens max_tool_calls safety_identifier prompt_cache_key"""
    others = """id object created_at status model output tools tool_choice truncation text top_p
        parallel_tool_calls presence_penalty frequency_penalty top_logprobs temperature store
        background service_tier metadata"""
    for script in (Script(MILD), says("Hm.")):
        scripted.play(script)
        stream = post(qwen, "responses", stream=True, presence_penalty=0.5, prompt_cache_key="k")
        objects = [event["response"] for event in events(stream) if "response" in event]
        assert len(objects) == 3
        for each in objects:
            assert each.keys() >= {*nullable.split()}
            assert None not in [each[name] for name in others.split()]
            assert (each["presence_penalty"], each["prompt_cache_key"]) == (0.5, "k")
            assert each["temperature"] == scripted.requests[0]["temperature"]


@pytest.mark.parametrize("switch_in_options", [False, True])
@pytest.mark.parametrize("effort_in_options", [False, True])
def test_the_effort_none_beats_a_switch_wherever_either_stands(
    switch_in_options, effort_in_options
):
    body = {"messages": QUESTION, "chat_template_kwargs": (options := {})}
    (options if switch_in_options else body)["enable_thinking"] = True
    (options if effort_in_options else body)["reasoning_effort"] = "none"
    settled = validated(ChatRequest, body).turn_request().conversation
    assert (settled.thinking, settled.effort, settled.template_options) == (False, None, {})


def test_a_tool_outside_allowed_tools_is_against_tool_choice_and_not_unknown(qwen, scripted):
    scripted.play(says("Go.", calls=[WRITE]))
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[:1]}}
    error = qwen.chat(tools=TOOLS, tool_choice=choice).error
    assert error["code"] == "invalid_output" and "against tool_choice" in error["message"]


def test_each_function_result_answers_the_first_open_call_of_its_name():
    calls = [{"id": f"{name}{n}", "function": {"name": name}} for n in (1, 2) for name in "fg"]
    results = [{"role": "function", "name": name} for name in "ghfgg"]
    body = {"messages": [{"role": "assistant", "tool_calls": calls}, *results]}
    _, *read = validated(ChatRequest, body).turn_request().conversation.messages
    assert [message.call_id for message in read] == ["g1", "", "f1", "g2", ""]


@pytest.mark.parametrize("route", ROUTES)
def test_a_part_of_an_unknown_type_is_refused_only_while_it_is_the_newest(qwen, scripted, route):
    scripted.play(Script(MILD))
    field = "input" if route == "responses" else "messages"
    odd = [{"role": "user", "content": [{"type": "hologram"}]}]
    assert refused(qwen, route, **{field: odd})["param"] == f"{field}[0].content[0]"
    assert post(qwen, route, **{field: [*odd, *QUESTION]}).status_code == 200
    assert "[A part was here" in prompt(scripted)

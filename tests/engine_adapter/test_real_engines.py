"""The whole gateway in front of a real vLLM and a real llama.cpp, with speculation on.

With KEEP_TAPES=FOLDER in the environment, the gateways record there.
"""

import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from engine_adapter.protocol import Leg, Sampling
from gateway.models.checkpoint import load_checkpoint
from gateway.turn.binding import leg_grammar
from parsers.conversation import Conversation, Message, Requirements
from tests.engine_adapter import models, servers
from tests.engine_adapter.legs import outcome
from tests.support import checkpoints, tiny
from tests.support.service import Reply, Service

pytestmark = pytest.mark.engines

VLLM_FLAGS = ["--max-model-len", "2048"]
# The formats that one engine can serve, because they share a vocabulary.
FAMILIES = [
    ("harmony",),
    ("qwen3",),
    ("qwen3_xml",),
    ("deepseek_r1", "deepseek_v3_1"),
    ("deepseek_v4", "deepseek_v3_2", "deepseek_v4_1"),
]
SCHEMA = {"type": "object", "properties": {"sky": {"enum": ["clear", "맑음"]}}, "required": ["sky"]}
ALARM = {"type": "function", "function": {"name": "set_alarm"}}
DEMANDS = [
    ({}, {"stop", "tool_calls"}),
    ({"tool_choice": "required"}, {"tool_calls"}),
    ({"tool_choice": ALARM, "parallel_tool_calls": False}, {"tool_calls"}),
    ({"tool_choice": "none"}, {"stop"}),
    ({"tool_choice": "required", "thinking": False}, {"tool_calls"}),
    (
        {
            "tools": [],
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "sky", "schema": SCHEMA},
            },
        },
        {"stop"},
    ),
]


def recording(name):
    return ["--record", Path(os.environ["KEEP_TAPES"], name)] if "KEEP_TAPES" in os.environ else []


def gateway_for(server, model, name, *flags):
    engine = ["--engine", server.spec, "--engine-api-key", servers.KEY]
    return Service("serve", model, *engine, *recording(name), *flags)


@contextmanager
def vllm_as_a_child():
    path = f"{servers.installed('vllm/bin')}{os.pathsep}{os.environ['PATH']}"
    flags = [*servers.VLLM_FLAGS, *VLLM_FLAGS, "--reasoning-parser", "qwen3"]
    arguments = ["serve", models.reasoner(), "--engine", "vllm", *recording("vllm"), "--", *flags]
    with Service(*arguments, env=os.environ | servers.VLLM_ENVIRONMENT | {"PATH": path}) as service:
        family = service.descendants()
        yield service
        service.process.terminate()
        service.process.wait(60)
        survivors = psutil.wait_procs(family, timeout=30)[1]
        assert all(each.status() == psutil.STATUS_ZOMBIE for each in survivors)


@contextmanager
def llama_cpp_by_url():
    with (
        servers.llama_cpp(models.reasoner(), 2048) as server,
        gateway_for(server, models.reasoner(), "llamacpp") as service,
    ):
        yield service


@pytest.fixture(scope="module", params=[vllm_as_a_child, llama_cpp_by_url])
def reasoning(request):
    """A gateway in front of the tiny model that knows its lessons."""
    with request.param() as service:
        yield service
        assert service.metric("burstgate_failovers_total") == 0


def asking(lesson):
    return [{"role": "user", "content": lesson.question}]


def test_reasoning_and_an_answer_arrive_to_the_byte(reasoning):
    reply = reasoning.chat(asking(tiny.OTTER), temperature=0, thinking=True)
    assert reply == Reply(tiny.OTTER.reasoning, tiny.OTTER.answer, [], "stop")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_sdk_runs_a_tool_loop(reasoning, choice):
    messages = asking(tiny.FORECAST)
    options = {"model": "any", "tools": tiny.TOOLS, "temperature": 0}
    options["extra_body"] = {"chat_template_kwargs": {"enable_thinking": True}}
    completions = reasoning.client.chat.completions
    with completions.stream(messages=messages, tool_choice=choice, **options) as stream:
        message = stream.get_final_completion().choices[0].message
    [call] = message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == tiny.CALL
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": tiny.RESULT}]
    final = completions.create(messages=messages, **options)
    assert final.choices[0].message.content == tiny.FORECAST.answer
    assert final.usage.prompt_tokens_details.cached_tokens > 0


def test_a_stop_inside_reasoning_is_an_error_and_can_be_recovered(reasoning):
    options = {"temperature": 0, "thinking": True}
    assert reasoning.chat(asking(tiny.RIDDLE), **options).verdict == "reasoning_without_output"
    reply = reasoning.chat(asking(tiny.RIDDLE), burstgate={"recover": 1}, **options)
    assert reply == Reply(tiny.RIDDLE.reasoning, tiny.RIDDLE.answer, [], "stop")


def test_smollm2_answers_on_llama_cpp_and_an_unenforced_demand_is_still_checked():
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with (
        servers.llama_cpp(models.small(), 2048) as server,
        gateway_for(server, models.small(), "llamacpp-smollm2") as service,
    ):
        assert "cannot enforce grammars" in service.log() and "serves" not in service.log()
        assert "Paris" in service.chat(question, temperature=0).content
        only_json = {"type": "json_object"}
        reply = service.chat(question, temperature=0, max_tokens=200, response_format=only_json)
        assert reply.verdict == "invalid_output"


def test_a_vllm_with_a_reasoning_parser_and_no_token_route_keeps_to_the_grammar():
    """It is how vLLM is usually started. There the grammar binds only after the reasoning."""
    words = checkpoints.vocabulary("qwen3_xml")
    model = models.reciter("qwen3_xml", words.encode("Just chat</think>Hello there<|im_end|>"))
    with (
        servers.vllm(model, *VLLM_FLAGS, "--reasoning-parser", "qwen3") as server,
        gateway_for(server, checkpoints.folder("qwen3_xml"), "vllm-completions") as service,
    ):
        options = {"thinking": True, "temperature": 0, "max_tokens": 200}
        assert service.chat(**options) == Reply("Just chat", "Hello there", [], "stop")
        forced = {"tools": models.BOUNDED_TOOLS, "tool_choice": ALARM, "parallel_tool_calls": False}
        reply = service.chat(**options, **forced)
        assert (reply.reasoning, reply.verdict) == ("Just chat", "tool_calls")
        assert "has no token route" in service.log()


@pytest.fixture(scope="module", params=FAMILIES, ids=lambda family: family[0])
def wandering(request):
    """vLLM with a model that only a grammar keeps in order, and the formats that it can serve."""
    family = request.param
    parser = ["--reasoning-parser", "qwen3"] if family[0].startswith("qwen") else []
    model = models.wanderer(family[0])
    with servers.vllm(model, "--enable-scale-out", *VLLM_FLAGS, *parser) as server:
        yield server, family


def test_every_grammar_holds_under_speculation(wandering):
    server, family = wandering
    for format in family:
        flags = ["--format", format, "--strict-tools"]
        with gateway_for(server, checkpoints.folder(format), f"vllm-{format}", *flags) as service:

            def turn(case, service=service, format=format):
                seed, (demand, verdicts) = case
                options = {"tools": models.BOUNDED_TOOLS, "thinking": True, "temperature": 1}
                reply = service.chat(seed=seed, max_tokens=1000, **options | demand)
                assert reply.verdict in verdicts, (format, case, reply, reply.error)
                return reply

            with ThreadPoolExecutor(12) as threads:
                replies = list(threads.map(turn, enumerate(DEMANDS * 2)))
            assert any(reply.reasoning for reply in replies)
            # A request that vLLM fails on its grammar would be continued, and so look good.
            assert service.metric("burstgate_failovers_total") == 0
    assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0


@pytest.mark.anyio
async def test_each_stop_token_ends_a_leg_with_and_without_a_grammar(wandering, pool_of):
    """Harmony has two that matter, and vLLM knows only one of them from the checkpoint."""
    server, [format, *_] = wandering
    checkpoint = load_checkpoint(str(checkpoints.folder(format)))
    stops = set(checkpoint.stop_tokens)
    pool = await pool_of(server, api_key=servers.KEY, vocabulary=checkpoint.vocabulary)
    prompt = checkpoint.prompts.write(Conversation([Message("user", "Hi")], thinking=True))
    for grammar in (
        None,
        leg_grammar(format, checkpoint.vocabulary, Requirements(), prompt.position),
    ):
        endings = set()
        for seeds in (range(at, at + 6) for at in range(0, 60, 6)):
            legs = (
                Leg(prompt.tokens, 1000, Sampling(seed=seed), checkpoint.stop_tokens, grammar)
                for seed in seeds
            )
            for tokens, finish in await asyncio.gather(*(outcome(pool, leg) for leg in legs)):
                assert finish == "stop" and stops.isdisjoint(tokens[:-1])
                endings.add(tokens[-1])
            if endings == stops:
                break
        assert endings == stops

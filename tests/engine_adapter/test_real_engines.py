"""The whole gateway in front of a real vLLM, SGLang and llama.cpp.

With KEEP_TAPES=FOLDER in the environment, the gateways record there.
"""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from engine_adapter.protocol import Leg, Sampling
from gateway.models.checkpoint import load_checkpoint
from gateway.turn.grammar_state import leg_grammar
from parsers.conversation import Conversation, Message, Requirements
from tests.engine_adapter import models, servers
from tests.engine_adapter.gateways import asking, examined, gateway_for, recording, tool_loop
from tests.engine_adapter.legs import outcome, small_vocabulary, until
from tests.support import checkpoints, tiny
from tests.support.service import Reply, Service

pytestmark = pytest.mark.engines

ROOT = Path(__file__).parents[2]
VLLM_FLAGS = ["--max-model-len", "2048"]
# The formats that one engine can serve, because they share a vocabulary.
FAMILIES = [
    ("harmony",),
    ("qwen3",),
    ("qwen3_xml",),
    ("deepseek_r1", "deepseek_v3_1"),
    ("deepseek_v4", "deepseek_v3_2", "deepseek_v4_1"),
]
OTHER_MAKERS = [(format,) for format in checkpoints.ELSEWHERE]
SCHEMA = {"type": "object", "properties": {"sky": {"enum": ["clear", "맑음"]}}, "required": ["sky"]}
SCHEMA["additionalProperties"] = False
ALARM = {"type": "function", "function": {"name": "set_alarm"}}
DEMANDS = [
    ({}, {"stop", "tool_calls"}),
    ({"tool_choice": "required"}, {"tool_calls"}),
    ({"tool_choice": ALARM, "parallel_tool_calls": False}, {"tool_calls"}),
    ({"tool_choice": "none"}, {"stop"}),
    ({"tools": [], "guided_choice": ["clear", "맑음"]}, {"stop"}),
    ({"tools": [], "guided_regex": r"\d{1,3} mm", "thinking": False}, {"stop"}),
    ({"guided_grammar": 'root ::= sky (", " sky)?\nsky ::= "wet" | "dry"'}, {"stop", "tool_calls"}),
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


@contextmanager
def vllm_as_a_child():
    """As `make serve ENGINE=vllm` starts it, which turns speculation on."""
    program = (sys.executable, "-m", "deploy.serve_vllm", servers.installed("vllm/bin/vllm"))
    flags = [*servers.VLLM_ON_A_CPU, *VLLM_FLAGS, "--reasoning-parser", "qwen3"]
    arguments = [models.reasoner(), *recording("vllm"), "--", *flags]
    environment = os.environ | servers.VLLM_ENVIRONMENT
    with Service(*arguments, program=program, env=environment, cwd=ROOT) as service:
        assert "method='ngram'" in service.log()
        family = service.descendants()
        yield service
        service.process.terminate()
        service.process.wait(60)
        survivors = psutil.wait_procs(family, timeout=30)[1]
        assert all(each.status() == psutil.STATUS_ZOMBIE for each in survivors)


@contextmanager
def llama_cpp_as_a_child():
    path = f"{servers.llama_server().parent}{os.pathsep}{os.environ['PATH']}"
    arguments = [servers.gguf(models.reasoner()), *recording("llamacpp"), "--", "--threads", 1]
    with Service(
        "serve", *arguments, "--ctx-size", 2048, env=os.environ | {"PATH": path}
    ) as service:
        family = service.descendants()
        yield service
        service.process.kill()
        survivors = psutil.wait_procs(family, timeout=30)[1]
        assert all(each.status() == psutil.STATUS_ZOMBIE for each in survivors)


@pytest.fixture(scope="module", params=[vllm_as_a_child, llama_cpp_as_a_child])
def reasoning(request):
    """A gateway in front of the tiny model that knows its lessons."""
    with request.param() as service:
        yield service
        assert service.metric("burstgate_failovers_total") == 0


def test_a_constraint_binds_the_answer_and_leaves_the_reasoning_free(reasoning):
    options = {"temperature": 0, "thinking": True, "structured_outputs": {"choice": ["Yes."]}}
    reply = reasoning.chat(asking(tiny.OTTER), **options)
    assert reply == Reply(tiny.OTTER.reasoning, "Yes.", [], "stop")


def test_reasoning_and_an_answer_arrive_to_the_byte(reasoning):
    reply = reasoning.chat(asking(tiny.OTTER), temperature=0, thinking=True)
    assert reply == Reply(tiny.OTTER.reasoning, tiny.OTTER.answer, [], "stop")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_sdk_runs_a_tool_loop(reasoning, choice):
    assert tool_loop(reasoning, choice).prompt_tokens_details.cached_tokens > 0


def test_a_stop_inside_reasoning_is_an_error_and_can_be_recovered(reasoning):
    options = {"temperature": 0, "thinking": True}
    assert reasoning.chat(asking(tiny.RIDDLE), **options).verdict == "reasoning_without_output"
    reply = reasoning.chat(asking(tiny.RIDDLE), burstgate={"recover": 1}, **options)
    assert reply == Reply(tiny.RIDDLE.reasoning, tiny.RIDDLE.answer, [], "stop")


def test_smollm2_on_llama_cpp_needs_no_model_named_and_keeps_to_a_schema():
    question = [{"role": "user", "content": "What is the capital of France?"}]
    held = {"response_format": DEMANDS[-1][0]["response_format"], "temperature": 0}
    with (
        servers.llama_cpp(models.small(), 2048) as server,
        Service("serve", "--engine", server.spec, "--engine-api-key", servers.KEY) as service,
    ):
        assert "WARNING" not in service.log()
        assert "Paris" in service.chat(question, temperature=0).content
        assert service.chat(question, **held).verdict == "stop"
        begun = [*question, {"role": "assistant", "content": '{"sky": "cl'}]
        reply = service.chat(
            begun, continue_final_message=True, add_generation_prompt=False, **held
        )
        assert reply.verdict == "stop" and reply.content.startswith('ear"')
        checks = examined(server, models.small())
    assert {checks[name][0] for name in ("answers", "model", "token ids", "grammar")} == {"ok"}


def test_a_call_that_cannot_be_read_is_written_again_on_llama_cpp():
    text = '<tool_call>\n{"name":"ring","arguments": { ] }}</tool_call><|im_end|>'
    model = models.reciter("qwen3", checkpoints.vocabulary("qwen3").encode(text))
    tools = [{"type": "function", "function": {"name": "ring"}}]
    with servers.llama_cpp(model, 2048) as server, gateway_for(server, model, None) as service:
        [choice] = service.post(tools=tools, temperature=0, max_tokens=200).json()["choices"]
    [call] = choice["message"]["tool_calls"]
    assert call["function"]["name"] == "ring" and choice["burstgate"]["legs"][-1] == "rewrite"


@pytest.mark.anyio
async def test_llama_cpps_penalties_reach_far_back_and_do_not_count_the_prompt(pool_of):
    encode = small_vocabulary().encode
    with servers.llama_cpp(models.small(), 512) as server:
        pool = await pool_of(server, api_key=servers.KEY)
        counting = encode(" one two three four five six seven," * 20)
        sampling = Sampling(temperature=0, frequency_penalty=2)
        assert await outcome(pool, Leg(counting, 4, sampling)) == (counting[:4], "length")
        # The answer stands more than 64 tokens back, which is as far as it looks by default.
        prompt = encode(f"The capital of France is Paris.{' So it is.' * 30} France's capital is")
        for penalty, names_it in [(1, True), (100, False)]:
            sampling = Sampling(temperature=0, repetition_penalty=penalty)
            tokens, _ = await outcome(pool, Leg(prompt, 1, sampling))
            assert (tokens == encode(" Paris")) is names_it


@pytest.mark.anyio
async def test_a_llama_cpp_router_serves_the_gateways_model_and_no_other(pool_of, tmp_path, caplog):
    for model in (models.reasoner(), models.small()):
        (tmp_path / f"{model.name}.gguf").symlink_to(servers.gguf(model))
    with servers.llama_cpp_router(tmp_path, 512) as server:
        pool = await pool_of(server, api_key=servers.KEY)
        await until(lambda: pool.health() == [True])
        assert pool.description.context_length == 512 and "serves" not in caplog.text
        prompt = small_vocabulary().encode(" one two three" * 5)
        assert await outcome(pool, Leg(prompt, 3, Sampling(temperature=0))) == (
            prompt[:3],
            "length",
        )
        # Told that it is the other model, the gateway finds that it has the wrong tokenizer.
        pool = await pool_of(server, api_key=servers.KEY, model=models.reasoner().name)
        await until(lambda: "another tokenizer" in caplog.text)


def test_a_vllm_that_mixes_grammars_up_is_warned_of_and_fails_the_doctor():
    model = models.reasoner()
    with servers.vllm(model, "--enable-scale-out", *VLLM_FLAGS, grammar_cache_mb=512) as server:
        with gateway_for(server, model, None) as service:
            assert "VLLM_XGRAMMAR_CACHE_MB=0" in service.log()
        status, words = examined(server, model)["grammar"]
    assert status == "FAIL" and "VLLM_XGRAMMAR_CACHE_MB=0" in words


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


def wandering_vllm(format):
    parser = ["--reasoning-parser", "qwen3"] if format.startswith("qwen") else []
    return servers.vllm(models.wanderer(format), "--enable-scale-out", *VLLM_FLAGS, *parser)


def wandering_sglang(format):
    """With no drafts, since on a CPU it would then not sample."""
    return servers.sglang(models.wanderer(format), 2048, "--incremental-streaming-output")


def wandering_llama_cpp(format):
    return servers.llama_cpp(models.wanderer_gguf(format), 2048)


@pytest.fixture(
    scope="module",
    params=[
        *((wandering_llama_cpp, family) for family in FAMILIES + OTHER_MAKERS),
        *((wandering_vllm, family) for family in FAMILIES + OTHER_MAKERS),
        *((wandering_sglang, family) for family in FAMILIES[::2]),  # one of each maker's
    ],
    ids=lambda pair: f"{pair[0].__name__}-{pair[1][0]}",
)
def wandering(request):
    """An engine with a model that only a grammar keeps in order, and the formats it can serve."""
    start, family = request.param
    with start(family[0]) as server:
        yield server, family


def test_every_grammar_holds(wandering):
    server, family = wandering
    for format in family:
        flags = ["--format", format, "--strict-tools"]
        name = f"{server.kind}-{format}"
        with gateway_for(server, checkpoints.folder(format), name, *flags) as service:

            def turn(case, service=service, format=format):
                seed, (demand, verdicts) = case
                options = {"tools": models.BOUNDED_TOOLS, "thinking": True, "temperature": 1}
                reply = service.chat(seed=seed, max_tokens=1000, **options | demand)
                # No grammar says which stop token ends an answer, and one of them awaits a result.
                awaits = "stop" in verdicts and "waits for a result" in str(reply.error)
                assert reply.verdict in verdicts or awaits, (format, case, reply, reply.error)
                return reply

            with ThreadPoolExecutor(12) as threads:
                replies = list(threads.map(turn, enumerate(DEMANDS * 2)))
            assert any(reply.reasoning for reply in replies)
            # A request that the engine fails on its grammar would be continued, and so look good.
            assert service.metric("burstgate_failovers_total") == 0
    if server.kind == "vllm":
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0


@pytest.mark.anyio
async def test_each_stop_token_ends_a_leg_with_and_without_a_grammar(wandering, pool_of):
    """Harmony has two that matter, and an engine knows only one of them from the checkpoint."""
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

"""The SDK, the gateway and the hosted engine on a GPU, with tiny trained models in bfloat16.

`benchmarks/gpu_host.sh` trains the models where there is a network, and names their folder in
TINY_MODELS. With that variable and no GPU, these tests are rehearsed on the CPU.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import openai
import pytest
import torch

from engine_adapter.children.gpus import visible_gpus
from tests.support import tiny
from tests.support.service import Reply, Service
from tests.support.tiny import FORECAST, OTTER, RIDDLE

MODELS = {
    "gpt_oss": lambda: tiny.trained("harmony"),
    "gpt_oss-mxfp4": tiny.trained_in_mxfp4,
    "qwen3_5_text": lambda: tiny.trained("qwen3_xml"),
    "qwen3_moe": lambda: tiny.trained("qwen3", "qwen3_moe"),
}
CARRIED = os.environ.get("TINY_MODELS")
HAS_GPU = torch.cuda.is_available()
GREEDY = {"thinking": True, "temperature": 0, "max_tokens": 200}

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not (HAS_GPU or CARRIED), reason="no GPU")]


@pytest.fixture(scope="module")
def starting():
    """Most of the time goes on starting engines, so they start together."""

    def start(folder):
        flags = ["--dtype", "bfloat16", "--kv-tokens", 16384]
        program = (sys.executable, "-m", "gateway")
        return stack.enter_context(Service("serve", folder, *flags, program=program))

    folders = {name: Path(CARRIED, name) if CARRIED else MODELS[name]() for name in MODELS}
    with ExitStack() as stack, ThreadPoolExecutor(os.cpu_count()) as pool:
        yield {name: pool.submit(start, folder) for name, folder in folders.items()}


@pytest.fixture(params=MODELS)
def service(starting, request):
    """pytest shows the log beside a test that fails."""
    running = starting[request.param].result()
    yield running
    print(running.log()[-3000:])


def asking(lesson):
    return [{"role": "user", "content": lesson.question}]


def test_reasoning_and_an_answer_stream_whole_with_drafts_accepted(service):
    assert service.chat(asking(OTTER), **GREEDY) == Reply(OTTER.reasoning, OTTER.answer, [], "stop")
    assert service.metric("burstgate_engine_accepted_tokens_total") > 0


def test_a_tool_loop_runs_on_the_sdks_own_messages(service):
    messages = asking(FORECAST)
    request = {"model": "tiny", "tools": tiny.TOOLS, "temperature": 0, "max_tokens": 200}
    request["extra_body"] = {"chat_template_kwargs": {"enable_thinking": True}}
    with service.client.chat.completions.stream(messages=messages, **request) as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == tiny.CALL

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": tiny.RESULT}]
    reply = service.chat(messages, tools=tiny.TOOLS, **GREEDY)
    assert reply == Reply(tiny.SECOND_THOUGHT, FORECAST.answer, [], "stop")


def test_a_strict_call_keeps_to_a_schema_that_the_model_never_learnt(service):
    parameters = {
        "type": "object",
        "properties": {"city": {"type": "string", "enum": ["Oslo", "Lima"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    function = {"name": "find_city", "strict": True, "parameters": parameters}
    reply = service.chat(
        asking(FORECAST),
        tools=[{"type": "function", "function": function}],
        tool_choice={"type": "function", "function": {"name": "find_city"}},
        thinking_token_budget=24,
        **GREEDY,
    )
    assert reply.calls in ([("find_city", {"city": city})] for city in ("Oslo", "Lima")), reply


def test_a_stop_inside_the_reasoning_is_a_retryable_error(service):
    with pytest.raises(openai.InternalServerError) as caught:
        service.client.chat.completions.create(
            model="tiny", messages=asking(RIDDLE), temperature=0, reasoning_effort="medium"
        )
    assert caught.value.code == "reasoning_without_output"
    assert caught.value.response.headers["x-should-retry"] == "true"


def test_requests_that_share_their_steps_each_get_their_own_turn(service):
    """Half of them are under a grammar, and all start from a cached prompt."""
    required = {"tools": tiny.TOOLS, "tool_choice": "required"}
    with ThreadPoolExecutor(12) as pool:
        told = [pool.submit(service.chat, asking(OTTER), **GREEDY) for _ in range(6)]
        called = [
            pool.submit(service.chat, asking(FORECAST), **required, **GREEDY) for _ in range(6)
        ]
    assert [each.result().content for each in told] == [OTTER.answer] * 6
    assert [each.result().calls for each in called] == [[tiny.CALL]] * 6


def test_the_log_names_the_fast_paths_and_no_failure(service, capsys):
    [paths] = [line for line in service.log().splitlines() if "a cache of" in line]
    with capsys.disabled():
        print(f"\n{paths}")
    assert "bfloat16" in paths
    assert ("Triton" in paths, "CUDA graphs" in paths) == (HAS_GPU, HAS_GPU), service.log()[:3000]
    assert "Traceback" not in service.log() and "Restarting" not in service.log()


@pytest.mark.skipif(not HAS_GPU, reason="no GPU")
def test_the_gateway_finds_without_torch_the_gpus_that_torch_finds():
    cards = [torch.cuda.get_device_properties(at) for at in range(torch.cuda.device_count())]
    gpus = visible_gpus()
    assert sorted(gpu.name for gpu in gpus) == sorted(card.name for card in cards)
    total = sum(card.total_memory for card in cards)
    assert sum(gpu.memory for gpu in gpus) == pytest.approx(total, rel=0.1)


if __name__ == "__main__":  # for gpu_host.sh: a link to each model, in the folder that is named
    for name, build in MODELS.items():
        Path(sys.argv[1], name).symlink_to(build())

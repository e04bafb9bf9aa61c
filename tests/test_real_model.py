"""A first run: `burstgate serve` with no model named and an empty cache, on SmolLM2's real weights.

The Hub is a local one that refuses the default model, and has SmolLM2 under the name of the
fallback. An engine takes a while to start, so the tests share one, and those that end it come last.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import openai
import psutil
import pytest
from huggingface_hub import snapshot_download

from gateway.settings import DEFAULT_MODEL, FALLBACK_MODEL
from gateway.tapes.playback import open_tape
from tests.support import tiny
from tests.support.checkpoints import SMALL_MODEL
from tests.support.hub import Hub
from tests.support.service import Service, burstgate, wait_until
from tests.support.turns import TOOLS

SMALL_CACHE = ("--kv-tokens", 4096)
CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """It has SmolLM2, made greedy by default so that the example takes the same turns each time."""
    real = snapshot_download(
        SMALL_MODEL, allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"]
    )
    folder = tmp_path_factory.mktemp("model")
    for file in Path(real).iterdir():
        if file.name == "generation_config.json":
            greedy = json.loads(file.read_bytes()) | {"temperature": 0}
            (folder / file.name).write_text(json.dumps(greedy))
        else:
            (folder / file.name).symlink_to(file)
    with Hub({FALLBACK_MODEL: folder}) as running:
        yield running


@pytest.fixture(scope="module")
def tapes(tmp_path_factory):
    """SmolLM2's tapes in tests/tapes were copied from here: pytest --basetemp keeps it."""
    return tmp_path_factory.mktemp("tapes")


@pytest.fixture(scope="module")
def service(hub, tapes, tmp_path_factory):
    environment = hub.environment(tmp_path_factory.mktemp("cache"))
    with Service("serve", *SMALL_CACHE, "--record", tapes, env=environment) as running:
        yield running


def test_the_small_model_stands_in_for_a_refused_default_and_says_so(service):
    assert [model.id for model in service.client.models.list()] == [FALLBACK_MODEL]
    assert f"refused {DEFAULT_MODEL}, so this serves {FALLBACK_MODEL}" in service.log()
    wait_until(lambda: f"curl -N {service.url}/v1/chat/completions" in service.log())


def test_a_named_model_is_never_swapped(hub, tmp_path):
    hub.asked.clear()
    result = burstgate("serve", DEFAULT_MODEL, "--port", 0, env=hub.environment(tmp_path))
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and DEFAULT_MODEL in line and "refused" in line
    assert hub.asked and not any(FALLBACK_MODEL in path for path in hub.asked)


def test_content_streams_and_is_the_same_when_it_does_not(service):
    request = {"model": "any", "messages": CAPITAL, "max_tokens": 12}
    create = service.client.chat.completions.create
    choices = [chunk.choices[0] for chunk in create(**request, stream=True)]
    content = "".join(choice.delta.content or "" for choice in choices)
    [whole] = create(**request).choices
    assert "Paris" in content
    assert (content, choices[-1].finish_reason) == (whole.message.content, whole.finish_reason)


def test_a_required_call_fits_its_tool_and_comes_in_bursts(service, tapes):
    question = [{"role": "user", "content": "What is the weather in Paris?"}]
    demand = {"tools": TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False}
    reply = service.chat(question, **demand, max_tokens=80)
    [(name, arguments)] = reply.calls
    assert (reply.verdict, name, arguments["city"]) == ("tool_calls", "get_weather", "Paris")

    tape = open_tape(wait_until(lambda: sorted(tapes.glob("*-tool_calls-*.jsonl")))[0])
    assert len(tape.tokens()) == reply.usage.completion_tokens
    assert max(len(tokens) for _, tokens in tape.bursts()) > 1
    assert service.metric("burstgate_engine_accepted_tokens_total", replica="0") > 0


def test_reasoning_and_the_answer_arrive_apart(service):
    """SmolLM2 never learnt to close a think block, so the budget or recovery does it."""
    options = {"thinking_token_budget": 12, "burstgate": {"recover": 1}}
    reply = service.chat(CAPITAL, thinking=True, max_tokens=28, **options)
    assert reply.verdict in ("stop", "length")
    assert reply.reasoning.strip() and reply.content.strip() and "think>" not in reply.reasoning
    assert 0 < reply.usage.completion_tokens_details.reasoning_tokens < 28


def test_the_example_tool_loop_calls_and_then_answers(service):
    example = Path(__file__).parents[1] / "examples/tool_loop.py"
    environment = os.environ | {"OPENAI_BASE_URL": f"{service.url}/v1", "OPENAI_API_KEY": "unused"}
    output = subprocess.check_output(
        [sys.executable, example], env=environment, encoding="utf-8", timeout=900
    )
    _, called, afterwards = output.partition("[call] get_weather(")
    assert called and "[content] " in afterwards, output


def test_a_killed_engine_fails_its_turn_retryably_and_is_started_again(service):
    before = service.chat(CAPITAL, max_tokens=8)
    family = service.descendants()
    [engine] = [each for each in family if listens(each)]
    endless = {"max_tokens": 4000, "extra_body": {"ignore_eos": True}, "stream": True}
    with service.client.chat.completions.create(model="any", messages=CAPITAL, **endless) as stream:
        assert any(chunk.choices[0].delta.content for chunk in stream)
        engine.kill()
        with pytest.raises(openai.APIError) as caught:
            list(stream)
    assert service.answers("/metrics")
    assert caught.value.code in ("engine_failed", "engine_unavailable")
    assert caught.value.body["retryable"] is True

    wait_until(lambda: not any(map(alive, family)))
    wait_until(lambda: "Restarting it" in service.log() and service.answers("/ready"), 600)
    assert service.chat(CAPITAL, max_tokens=8) == before


def test_sigterm_leaves_no_process(service):
    assert end(service, signal.SIGTERM) == 0


def test_the_default_is_served_when_the_hub_gives_it_and_sigkill_leaves_no_process(tmp_path):
    with (
        Hub({DEFAULT_MODEL: tiny.trained("qwen3")}) as hub,
        Service("serve", *SMALL_CACHE, env=hub.environment(tmp_path)) as service,
    ):
        assert [model.id for model in service.client.models.list()] == [DEFAULT_MODEL]
        assert FALLBACK_MODEL not in service.log()
        assert end(service, signal.SIGKILL) == -signal.SIGKILL


def end(service, number):
    """Signal the gateway alone, wait for all that it started to go, and give its exit status."""
    family = service.descendants()
    assert any(map(listens, family))
    try:
        service.process.send_signal(number)
        wait_until(lambda: not any(map(alive, family)), 60)
    finally:
        for process in filter(alive, family):
            process.kill()
    return service.process.wait(60)


def listens(process):
    return any(each.status == psutil.CONN_LISTEN for each in process.net_connections("tcp"))


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False

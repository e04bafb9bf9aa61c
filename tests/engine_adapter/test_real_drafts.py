"""The gateway in front of a real vLLM and a real SGLang, each drafting with an EAGLE head.

With KEEP_TAPES=FOLDER in the environment, the gateways record there.
"""

import json

import pytest

from gateway.tapes.playback import open_tape, play
from tests.engine_adapter import models, servers
from tests.engine_adapter.gateways import asking, examined, gateway_for, tool_loop
from tests.support import tiny
from tests.support.service import Reply

pytestmark = pytest.mark.engines


def vllm(model, head):
    drafts = json.dumps({"method": "eagle", "model": str(head), "num_speculative_tokens": 3})
    flags = ["--enable-scale-out", "--max-model-len", 2048, "--speculative-config", drafts]
    return servers.vllm(model, *flags)


def sglang(model, head):
    return servers.sglang(model, 2048, "--incremental-streaming-output", head=head)


@pytest.fixture(scope="module", params=[vllm, sglang])
def server(request):
    model = models.reasoner()
    head = models.eagle(model, tiny._examples("qwen3"), request.param.__name__)
    with request.param(model, head) as server:
        yield server


@pytest.fixture(scope="module")
def service(server):
    with gateway_for(server, models.reasoner(), f"{server.kind}-eagle") as service:
        yield service
        assert service.metric("burstgate_failovers_total") == 0


def test_the_sdk_runs_a_tool_loop_under_a_strict_grammar(server, tmp_path):
    flags = ["--strict-tools", "--record", tmp_path, "--served-model-name", "tiny-test-model"]
    with gateway_for(server, models.reasoner(), None, *flags) as service:
        for choice in ("auto", "required"):
            cached = tool_loop(service, choice).prompt_tokens_details.cached_tokens
            # With EAGLE, vLLM computes the last cached block again, and this prompt fills only one.
            assert cached > 0 or server.kind == "vllm"
        assert service.metric("burstgate_failovers_total") == 0
    tapes = [open_tape(path) for path in tmp_path.glob("*.jsonl")]
    verdicts = sorted(play(tape).to_json()["verdict"] for tape in tapes)
    assert verdicts == ["stop", "stop", "tool_calls", "tool_calls"]
    for tape in tapes:  # drafts were accepted, and not all of them
        sizes = [len(tokens) for _, tokens in tape.bursts()]
        assert max(sizes) > 1 and min(sizes[1:-1]) < 4


def test_reasoning_and_an_answer_arrive_to_the_byte(service):
    reply = service.chat(asking(tiny.OTTER), temperature=0, thinking=True)
    assert reply == Reply(tiny.OTTER.reasoning, tiny.OTTER.answer, [], "stop")


def test_a_stop_inside_reasoning_is_an_error_and_can_be_recovered(service):
    options = {"temperature": 0, "thinking": True}
    assert service.chat(asking(tiny.RIDDLE), **options).verdict == "reasoning_without_output"
    reply = service.chat(asking(tiny.RIDDLE), burstgate={"recover": 1}, **options)
    assert reply == Reply(tiny.RIDDLE.reasoning, tiny.RIDDLE.answer, [], "stop")


def test_a_value_that_the_engine_refuses_is_a_400_that_names_it(server, service):
    beyond = {"vllm": "temperature", "sglang": "repetition_penalty"}[server.kind]
    for name, value in [("min_p", 0.1), (beyond, 3)]:
        response = service.post(**{name: value})
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)


def test_the_doctor_finds_the_engine_sound(server):
    """The model knows only its lessons, so it has no answer to the result of the doctor's tool."""
    checks = examined(server, models.reasoner())
    assert {checks[name][0] for name in ("answers", "model", "token ids", "grammar")} == {"ok"}
    assert "tokenizers agree" in checks["model"][1] and "It called get_weather" in checks["tool"][1]

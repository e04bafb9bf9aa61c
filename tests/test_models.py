"""The main job on real weights: SmolLM3, which reasons and calls tools, and Granite, which calls.

Every turn is greedy, and is streamed through the OpenAI SDK. `make test` has only Granite's tool
loop on the hosted engine. `make test-models` has the rest, one engine at a time.
"""

import json
from contextlib import ExitStack, contextmanager

import jsonschema_rs
import pytest
from huggingface_hub import snapshot_download

from gateway.verify.tools import HOME, TRAVEL
from tests.engine_adapter import servers
from tests.support.checkpoints import GRANITE, SMOLLM3
from tests.support.service import Service, burstgate

CONTEXT = 2048
VLLM_FLAGS = (
    "--dtype=bfloat16",
    f"--max-model-len={CONTEXT}",
    f"--kv-cache-memory-bytes={1 << 29}",
)
CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER = [{"role": "user", "content": "How warm is it in Cairo right now?"}]


@contextmanager
def serving(model, engine, *own_flags):
    snapshot_download(model, allow_patterns=["*.json", "*.jinja", "*.safetensors"])
    with ExitStack() as stack:
        if engine == "vllm":
            server = stack.enter_context(servers.vllm(model, *VLLM_FLAGS))
            flags = ("--engine", server.spec, "--engine-api-key", servers.KEY)
        else:
            flags = ("--engine", "hosted", "--device", "cpu", "--kv-tokens", CONTEXT)
        greedy = ("--request-defaults", '{"temperature": 0, "max_tokens": 400}')
        yield stack.enter_context(Service("serve", model, *flags, *greedy, *own_flags))


def called(name, arguments, reasoning=""):
    """A turn with this call, and its result."""
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"id": "call_1", "type": "function", "function": function}
    return [
        {"role": "assistant", "reasoning": reasoning, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": '{"celsius": 37}'},
    ]


def assert_finishes_a_tool_loop(service, thinking):
    asked = service.chat(WEATHER, tools=TRAVEL, thinking=thinking)
    assert (asked.verdict, asked.calls) == ("tool_calls", [("get_weather", {"city": "Cairo"})])
    messages = [*WEATHER, *called(*asked.calls[0], asked.reasoning)]
    answered = service.chat(messages, tools=TRAVEL, thinking=thinking)
    assert answered.verdict == "stop" and "37" in answered.content and "<" not in answered.content
    assert bool(asked.reasoning) == thinking


def assert_retryable(reply, code):
    assert (reply.verdict, reply.content, reply.calls) == (code, "", [])
    assert reply.error["retryable"] is True


def test_granite_finishes_a_tool_loop_on_the_hosted_engine():
    with serving(GRANITE, "hosted") as service:
        assert_finishes_a_tool_loop(service, thinking=False)


@pytest.mark.models
class AnyModel:
    is_derived = False  # served by the format that its template gives, and not by a built-in one

    @pytest.fixture(scope="class", params=["hosted", "vllm"])
    @classmethod
    def service(cls, request, tmp_path_factory):
        flags = ()
        if cls.is_derived:
            file = tmp_path_factory.mktemp("format") / "derived.toml"
            file.write_text(burstgate("format", cls.model, "--derive").stdout, encoding="utf-8")
            flags = ("--format", file)
        with serving(cls.model, request.param, *flags) as running:
            yield running

    def test_a_tool_loop_ends_in_an_answer_from_the_result(self, service):
        assert_finishes_a_tool_loop(service, thinking=False)

    def test_a_strict_call_fits_a_schema_that_the_question_goes_against(self, service):
        function = HOME[2]["function"]
        rooms = {"room": {"type": "string", "enum": ["room_7"]}}
        schema = function["parameters"] | {"additionalProperties": False}
        schema["properties"] = schema["properties"] | rooms
        tool = {"type": "function", "function": function | {"parameters": schema, "strict": True}}
        question = [{"role": "user", "content": "Set the kitchen to twenty-one degrees."}]
        reply = service.chat(question, tools=[tool], tool_choice="required", thinking=False)
        assert reply.calls == [("set_thermostat", {"room": "room_7", "degrees": 21})]

    def test_a_json_answer_fits_its_schema_and_is_right(self, service):
        schema = {"type": "object", "properties": {"capital": {"type": "string"}}}
        schema |= {"required": ["capital"], "additionalProperties": False}
        format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        question = [{"role": "user", "content": "In JSON, give the capital city of France."}]
        reply = service.chat(question, response_format=format, thinking=False)
        answer = json.loads(reply.content)
        assert jsonschema_rs.is_valid(schema, answer) and "Paris" in answer["capital"]

    def test_a_call_that_is_cut_off_is_the_retryable_error(self, service):
        reply = service.chat(WEATHER, tools=TRAVEL, thinking=False, max_tokens=10)
        assert_retryable(reply, "truncated_tool_call")


class TestGranite(AnyModel):
    model, is_derived = GRANITE, True

    def test_a_thinking_budget_leaves_a_model_that_does_not_think_alone(self, service):
        reply = service.chat(CAPITAL, thinking=True, thinking_token_budget=2)
        assert reply == service.chat(CAPITAL) and "Paris" in reply.content

    def test_a_call_to_a_tool_that_is_gone_is_an_error_and_can_be_recovered(self, service):
        messages = []
        for city in ("Oslo", "Lima", "Hanoi"):
            messages.append({"role": "user", "content": f"How warm is it in {city} right now?"})
            messages += called("weather_now", {"city": city})
            messages.append({"role": "assistant", "content": "It is 37 degrees."})
        messages += WEATHER
        assert_retryable(service.chat(messages, tools=HOME), "unknown_tool")
        recovered = service.chat(messages, tools=HOME, burstgate={"recover": 1})
        assert recovered.verdict in ("stop", "tool_calls")
        assert {name for name, _ in recovered.calls} <= {t["function"]["name"] for t in HOME}


class TestSmolLM3(AnyModel):
    model = SMOLLM3

    def test_a_tool_loop_with_thinking_ends_in_an_answer_from_the_result(self, service):
        assert_finishes_a_tool_loop(service, thinking=True)

    def test_a_thinking_budget_closes_the_reasoning_and_the_answer_follows(self, service):
        reply = service.chat(CAPITAL, thinking_token_budget=16, max_tokens=60)
        assert reply.reasoning and "Paris" in reply.content
        assert 16 <= reply.usage.completion_tokens_details.reasoning_tokens <= 20

    def test_reasoning_that_is_cut_off_is_an_error_and_can_be_recovered(self, service):
        cut = service.chat(CAPITAL, max_tokens=60)
        assert_retryable(cut, "reasoning_truncated")
        recovered = service.chat(CAPITAL, max_tokens=60, burstgate={"recover": 1})
        assert recovered.reasoning and "Paris" in recovered.content

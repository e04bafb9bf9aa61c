"""The whole path with nothing scripted: SDK, gateway, hosted engine, speculation and a network."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest

from gateway.tapes.playback import open_tape, play
from tests.support import tiny, turns
from tests.support.nursery import Forked
from tests.support.service import Reply, wait_until
from tests.support.tiny import FORECAST, OTTER, RIDDLE

GREEDY = {"thinking": True, "temperature": 0, "max_tokens": 200}


@pytest.fixture(scope="module", params=tiny.FORMATS)
def format(request):
    return request.param


@pytest.fixture(scope="module")
def tapes(tmp_path_factory):
    """The tiny models' tapes in tests/tapes were copied from here: pytest --basetemp keeps it."""
    return tmp_path_factory.mktemp("tapes")


@pytest.fixture(scope="module")
def starting(tapes):
    """Most of the time here goes on starting engines, so two start at once."""

    def start(format, folder):
        flags = ["--device", "cpu", "--kv-tokens", 4096, "--record", tapes / format]
        flags += ["--served-model-name", f"tiny-{tiny.ARCHITECTURES[format]}"]
        return stack.enter_context(Forked("serve", folder, *flags))

    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        yield {format: pool.submit(start, format, tiny.trained(format)) for format in tiny.FORMATS}


@pytest.fixture
def service(starting, format):
    return starting[format].result()


def asking(lesson):
    return [{"role": "user", "content": lesson.question}]


def test_reasoning_and_an_answer_arrive_whole(service):
    streamed = service.chat(asking(OTTER), **GREEDY)
    assert streamed == Reply(OTTER.reasoning, OTTER.answer, [], "stop")
    assert service.chat(asking(OTTER), stream=False, **GREEDY) == streamed
    reasoning_tokens = streamed.usage.completion_tokens_details.reasoning_tokens
    assert 0 < reasoning_tokens < streamed.usage.completion_tokens


def test_the_tape_holds_the_formats_own_tokens_in_bursts(service, format, tapes):
    response = service.post(messages=asking(OTTER), temperature=0, reasoning_effort="medium")
    request_id = response.headers["x-request-id"]

    def recorded():
        opened = map(open_tape, tapes.glob(f"{format}/*.jsonl"))
        return [tape for tape in opened if tape.header.request_id == request_id]

    [tape] = wait_until(recorded)
    assert (tape.header.origin, tape.header.format) == ("recorded", format)
    assert tape.tokens() == turns.turn(format, OTTER.reasoning, OTTER.answer)
    assert max(len(tokens) for _, tokens in tape.bursts()) > 1
    assert play(tape).to_json()["content"] == OTTER.answer


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_tool_loop_runs_on_the_sdks_own_messages(service, format, tool_choice):
    messages = asking(FORECAST)
    with service.client.chat.completions.stream(
        model="tiny",
        messages=messages,
        tools=tiny.TOOLS,
        tool_choice=tool_choice,
        temperature=0,
        max_tokens=200,
        extra_body={"chat_template_kwargs": {"thinking": True}},
    ) as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning) == ("tool_calls", FORECAST.reasoning)
    assert (call.function.name, json.loads(call.function.arguments)) == tiny.CALL

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": tiny.RESULT}]
    reasoning = "" if format == "deepseek_v3_1" else tiny.SECOND_THOUGHT
    reply = service.chat(messages, tools=tiny.TOOLS, **GREEDY)
    assert reply == Reply(reasoning, FORECAST.answer, [], "stop")


def test_a_prefill_is_continued_as_the_model_learnt_it(service):
    begun, _, rest = OTTER.answer.partition(" swims")
    last = {"role": "assistant", "reasoning": OTTER.reasoning, "content": begun}
    reply = service.chat([*asking(OTTER), last], continue_final_message=True, **GREEDY)
    assert reply == Reply("", f" swims{rest}", [], "stop")


def test_a_grammar_takes_over_within_a_prefill(service):
    """These models know no JSON."""
    schema = {"enum": ["first choice", "second choice"]}
    reply = service.chat(
        [*asking(OTTER), {"role": "assistant", "content": '"sec'}],
        continue_final_message=True,
        response_format={"type": "json_schema", "json_schema": {"schema": schema}},
        **GREEDY,
    )
    assert (reply.content.strip(), reply.verdict) == ('ond choice"', "stop")


def test_a_stop_inside_the_reasoning_is_a_retryable_error(service):
    reply = service.chat(asking(RIDDLE), **GREEDY)
    assert reply == Reply(RIDDLE.reasoning, "", [], "reasoning_without_output")
    assert reply.error["retryable"] is True

    with pytest.raises(openai.InternalServerError) as caught:
        service.client.chat.completions.create(
            model="tiny", messages=asking(RIDDLE), temperature=0, reasoning_effort="medium"
        )
    assert caught.value.code == "reasoning_without_output"
    assert caught.value.response.headers["x-should-retry"] == "true"


def test_recovery_closes_the_reasoning_and_gets_the_answer(service):
    before = service.metric("burstgate_recoveries_total")
    reply = service.chat(asking(RIDDLE), burstgate={"recover": 1}, **GREEDY)
    assert reply == Reply(RIDDLE.reasoning, RIDDLE.answer, [], "stop")
    wait_until(lambda: service.metric("burstgate_recoveries_total") == before + 1)

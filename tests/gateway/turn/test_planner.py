"""One planner: a turn is judged and sent alike, whether it is live, replayed or parsed."""

import json

import pytest

from gateway.tapes.playback import open_tape, play
from tests.gateway.apis import wire
from tests.support.checkpoints import folder
from tests.support.nursery import Forked
from tests.support.scripted import Script, ScriptedEngine
from tests.support.service import wait_until
from tests.support.turns import TOOLS, WEATHER, WRITE, tool, turn

CONTEXT = 600
KELVIN = ("get_weather", {"city": "Oslo", "unit": "kelvin"})
ONLY_WEATHER = {
    "type": "allowed_tools",
    "allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "get_weather"}}]},
}


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """recording(script, **body): the reply, the path of its tape, and the engine's request."""
    tapes = tmp_path_factory.mktemp("tapes")
    with ScriptedEngine(context_length=CONTEXT) as engine:
        flags = ("--engine", f"vllm={engine.url}", "--record", tapes)
        with Forked("serve", folder("qwen3"), *flags) as service:

            def record(script, *messages, **body):
                before = set(tapes.glob("*.jsonl"))
                engine.play(script)
                reply = service.chat(*messages, thinking=True, **body)
                (path,) = wait_until(lambda: set(tapes.glob("*.jsonl")) - before)
                return reply, path, engine.requests[0]

            yield record


def as_version_1(path, folder):
    header, rest = path.read_bytes().split(b"\n", 1)
    fields = json.loads(header) | {"tape": 1}
    fields.pop("probe", None)
    (old := folder / "old.jsonl").write_bytes(json.dumps(fields).encode() + b"\n" + rest)
    return old


@pytest.mark.parametrize(
    ("body", "verdict"), [({}, "reasoning_truncated"), ({"max_tokens": 1}, "length")]
)
def test_the_last_token_of_context_is_no_probe_on_a_tape(recording, tmp_path, body, verdict):
    def saying(words):
        return [{"role": "user", "content": "a" + " a" * words}]

    script = Script(turn("qwen3", "Hm.", "Dry."))
    room = recording(script, saying(0))[2]["max_tokens"]
    reply, path, asked = recording(script, saying(room - 1), **body)
    assert (asked["max_tokens"], reply.verdict) == (1, verdict)
    for tape in (path, as_version_1(path, tmp_path)):
        assert play(open_tape(tape)).verdict.code == verdict


@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        ({}, "length"),
        ({"max_tokens": 17}, "reasoning_truncated"),
        ({"stream": True}, "reasoning_truncated"),
        ({"tools": [tool("ping")]}, "reasoning_truncated"),
    ],
)
def test_a_proxys_health_check_is_a_probe_and_an_evals_question_is_not(recording, body, verdict):
    script = Script(turn("qwen3", "One step, and then another. " * 8, "Dry."))
    reply, path, _ = recording(script, **{"max_tokens": 16, "stream": False, **body})
    assert reply.verdict == play(open_tape(path)).verdict.code == verdict
    assert verdict == "length" or "--on-truncation length" in reply.error["message"]


def test_an_eager_replay_leaves_a_message_that_is_not_streamed_whole(recording):
    _, path, _ = recording(Script(turn("qwen3", "Go.", calls=[WRITE])), tools=TOOLS)
    with Forked("serve", "--engine", f"replay={path}", "--tool-deltas", "eager") as replay:
        _, call = wire.message(replay)["content"]
        assert (call["name"], call["input"]) == WRITE
        pieces = [e for e in wire.message_stream(replay).events if "partial_json" in str(e)]
        assert len(pieces) > 1


def test_an_eager_turn_meets_its_stop_strings_alike_on_a_tape(recording):
    tokens = turn("qwen3", "Go.", "One", [WEATHER])
    tokens[-1:-1] = turn("qwen3", "", "Two")[-2:-1]
    body = {"stop": ["OneTwo", "One\nTwo"], "burstgate": {"tool_deltas": "eager"}}
    reply, path, _ = recording(Script(tokens), tools=TOOLS, **body)
    assert "Two" in reply.content and play(open_tape(path)).transcript.content == reply.content


def test_a_loop_that_the_engine_ends_is_not_called_a_token_limit(recording):
    looping = Script(turn("qwen3", "again " * 9)[:9], end="repetition")
    reply, path, _ = recording(looping)
    assert reply.verdict == play(open_tape(path)).verdict.code == "reasoning_loop"
    assert recording(looping, burstgate={"on_truncation": "length"})[0].verdict == "length"


def test_allowed_tools_get_a_grammar_and_do_not_become_strict(gateway, scripted):
    scripted.play(Script(turn("qwen3", "Go.", calls=[KELVIN])))
    assert gateway("qwen3").chat(tools=TOOLS, tool_choice=ONLY_WEATHER).calls == [KELVIN]
    assert "write_file" not in scripted.requests[0]["structured_outputs"]["structural_tag"]


@pytest.mark.parametrize("other", [tool("two words"), TOOLS[1]], ids=["bad name", "twice"])
def test_the_tools_that_are_not_allowed_are_checked_too(gateway, other):
    response = gateway("qwen3").post(tools=[*TOOLS, other], tool_choice=ONLY_WEATHER)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "tools")


def test_a_tool_that_is_not_allowed_is_never_forwarded(gateway, scripted):
    scripted.play(Script(turn("qwen3", "Go.", calls=[WRITE])))
    body = {"tool_choice": ONLY_WEATHER, "burstgate": {"invalid_calls": "forward"}}
    assert gateway("qwen3").chat(tools=TOOLS, **body).verdict == "invalid_output"

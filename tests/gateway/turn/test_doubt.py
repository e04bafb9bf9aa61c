"""What a client sees of a turn whose calls are in doubt, with and without recovery."""

import pytest

from gateway.tapes.playback import open_tape, play
from tests.support.checkpoints import folder, vocabulary
from tests.support.nursery import Forked
from tests.support.scripted import Script
from tests.support.service import QUESTION, Reply
from tests.support.turns import TOOLS, WEATHER, WRITE, answer, calls_text, closer, stop, turn

XML = "qwen3_xml"
RECOVER = {"burstgate": {"recover": 1}}
CALL = {"id": "c0", "type": "function", "function": {"name": "get_weather", "arguments": "{}"}}
LOOP = [
    *QUESTION,
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c0", "content": "18"},
]


def says(*parts):
    return Script(vocabulary(XML).encode("".join(["Go.", closer(XML), *parts, stop(XML)])))


def then(text):
    return Script(vocabulary(XML).encode(text))


@pytest.mark.parametrize("dead", ["<tool_call>\n</tool_call>", "<tool_call>", "</tool_call>"])
def test_a_dead_call_is_an_error_and_recovery_writes_it_again(gateway, scripted, dead):
    scripted.play(says("On it.\n", dead))
    reply = gateway(XML).chat(thinking=True, tools=TOOLS)
    assert reply == Reply("Go.", "On it.", [], "malformed_tool_call")
    scripted.play(says("On it.\n", dead), then(answer(XML, calls=[WEATHER])))
    reply = gateway(XML).chat(thinking=True, tools=TOOLS, **RECOVER)
    assert reply == Reply("Go.", "On it.", [WEATHER], "tool_calls")
    assert scripted.requests[-1]["structured_outputs"]


@pytest.mark.parametrize("stops", [None, [" nope.!"]])
def test_recovery_takes_back_the_text_after_a_bad_call(gateway, scripted, stops):
    good, bad = calls_text(XML, [WRITE]), calls_text(XML, [("nope", {})])
    first = says("First\n", good, "\nthen\n", bad, "\nI called nope.")
    scripted.play(first, then(answer(XML, calls=[WEATHER])))
    reply = gateway(XML).chat(thinking=True, tools=TOOLS, stop=stops, **RECOVER)
    assert reply == Reply("Go.", "First\nthen", [WRITE, WEATHER], "tool_calls")


def test_text_after_a_call_has_its_logprobs(gateway, scripted):
    scripted.play(says(calls_text(XML, [WRITE]), "\nAll done"))
    (choice,) = gateway(XML).post(tools=TOOLS, logprobs=True).json()["choices"]
    assert [each["token"] for each in choice["logprobs"]["content"]][-2:] == ["All", " done"]


def test_a_call_after_the_tools_were_withdrawn_is_no_answer(gateway, scripted, tmp_path):
    scripted.play(says(calls_text(XML, [WEATHER])), then(answer(XML, "Mild.")))
    assert gateway(XML).chat(LOOP, thinking=True, **RECOVER) == Reply("Go.", "Mild.", [], "stop")
    scripted.play(says(calls_text(XML, [WEATHER])))
    engine = f"vllm={scripted.url}"
    with Forked("serve", folder(XML), "--engine", engine, "--record", tmp_path) as service:
        assert service.chat(LOOP, thinking=True) == Reply("Go.", "", [], "unknown_tool")
    (tape,) = tmp_path.glob("*.jsonl")
    assert play(open_tape(tape)).verdict.code == "unknown_tool"


def test_a_token_outside_the_vocabulary_fails_over(gateway, scripted):
    tokens = turn(XML, "Go.", "Pay ten euros")
    faulty = Script([*tokens[:-3], len(vocabulary(XML)), *tokens[-2:]], burst=1)
    scripted.play(faulty, Script(tokens[-3:]))
    assert gateway(XML).chat(thinking=True) == Reply("Go.", "Pay ten euros", [], "stop")

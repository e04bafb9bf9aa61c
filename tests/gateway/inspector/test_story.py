"""What is told of tapes that a gateway has recorded, and not of constructed ones."""

import re

from gateway.commands.inspect import inspect
from tests.gateway.turn.test_continuation import RECOVER, answers_when_closed, ask
from tests.support.checkpoints import folder, vocabulary
from tests.support.nursery import Forked
from tests.support.scripted import Script
from tests.support.service import wait_until
from tests.support.turns import stops_in_reasoning

RAMBLE = stops_in_reasoning("qwen3", " ".join(map(str, range(60))))


def test_the_story_of_a_recorded_turn_is_what_the_gateway_did(scripted, tmp_path, capsys):
    lost = Script(vocabulary("qwen3").encode("Well. "), end="error", reason="CUDA out of memory")
    replica = re.escape(f"`vllm={scripted.url}`")
    turns = [
        (Script(RAMBLE), {"max_tokens": 1000, **RECOVER}, "recovered\n.* stopped with no answer"),
        (Script(RAMBLE), {"max_tokens": 80, **RECOVER}, "recovered\n.* near the limit of 80"),
        (Script(RAMBLE), {"thinking_token_budget": 20}, "cut at budget\n.* its thinking budget"),
        (lost, {}, f"{replica} failed: `.*CUDA out of memory.*`\nLeg 2 +failed over\n.*{replica}"),
    ]
    flags = ("--engine", f"vllm={scripted.url}", "--record", tmp_path)
    with Forked("serve", folder("qwen3"), *flags) as service:
        for first, body, said in turns:
            answers_when_closed(scripted, "qwen3", first)
            assert ask(service, **body).verdict == "stop"
            [tape] = wait_until(lambda: [*tmp_path.glob("*.jsonl")])
            inspect(tape, None)
            assert re.search(said, capsys.readouterr().out)
            inspect(tmp_path, None)
            assert re.search(r": 1 turn, from 20\d\d-", capsys.readouterr().out)
            tape.unlink()

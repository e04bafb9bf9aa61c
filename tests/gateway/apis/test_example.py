import os
import subprocess
import sys
from pathlib import Path

from tests.gateway.apis.wire import prompt, says, writes

EXAMPLE = Path(__file__).parents[3] / "examples" / "tool_loop.py"


def run(service):
    settings = {"OPENAI_BASE_URL": f"{service.url}/v1", "OPENAI_API_KEY": "unused"}
    command = [sys.executable, EXAMPLE]
    return subprocess.run(
        command, env=os.environ | settings, capture_output=True, text=True, timeout=120
    )


def test_the_example_retries_a_bad_turn_and_finishes_its_loop(qwen, scripted):
    call = ("get_weather", {"city": "Oslo"})
    scripted.play(says("Hm."), says("Look it up.", calls=[call]), says("Say it.", "It snows."))
    finished = run(qwen)
    assert finished.stdout.strip().splitlines() == [
        "[reasoning] Hm.",
        "[retry] reasoning_without_output",
        "[reasoning] Look it up.",
        "[call] get_weather('Oslo') -> snow, -4 °C",
        "[reasoning] Say it.",
        "[content] It snows.",
    ], finished.stderr
    assert "Look it up." in prompt(scripted) and "snow, -4 °C" in prompt(scripted)


def test_the_example_does_not_retry_a_refusal(qwen, scripted):
    scripted.play(writes("", end="refuse"))
    finished = run(qwen)
    assert finished.returncode == 1 and "refused the request" in finished.stderr
    assert len(scripted.requests) == 1

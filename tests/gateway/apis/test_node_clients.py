"""Node's openai and the AI SDK. `make test-clients` installs them and runs these."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.gateway.apis.loop import ANSWER, CITIES, check_history, play_failure, play_loop

pytestmark = pytest.mark.node
every_client = pytest.mark.parametrize(
    "client",
    ["openai chat", "openai responses", "ai-sdk chat", "ai-sdk responses", "ai-sdk messages"],
)


def run(client, service):
    command = ["node", Path(__file__).parent / "node" / "loop.mjs", client, service.url]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout.splitlines()[-1])


@every_client
@pytest.mark.parametrize("service", ["qwen", "relaxed", "restless"])
def test_a_client_runs_a_tool_loop(request, scripted, client, service):
    play_loop(scripted, pause=0.02 if service == "restless" else 0.001)
    assert run(client, request.getfixturevalue(service)) == {"answer": ANSWER, "asked": CITIES}
    # This stream helper keeps only the last delta of a field that it does not know.
    check_history(scripted, reasoning=client != "openai chat")


@every_client
def test_reasoning_without_output_is_an_error_and_runs_no_tool(qwen, scripted, client):
    play_failure(scripted)
    result = run(client, qwen)
    assert "without content or tool calls" in result["error"]
    assert result["asked"] == [] and len(scripted.requests) == 1


def test_the_ai_sdk_runs_a_tool_loop_with_its_default_of_stored_responses(qwen, scripted):
    play_loop(scripted)
    assert run("ai-sdk responses with store", qwen) == {"answer": ANSWER, "asked": CITIES}
    check_history(scripted)

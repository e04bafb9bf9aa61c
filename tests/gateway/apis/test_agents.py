"""Codex, opencode and Claude Code, set up as docs/guides/clients.md says.

They are large, so they run only when CODING_AGENTS names a folder with their commands:

    npm install --prefix /tmp/agents @openai/codex opencode-ai @anthropic-ai/claude-code
    CODING_AGENTS=/tmp/agents/node_modules/.bin make test-clients

Each gets an empty home and environment, and its telemetry and update checks are off.
"""

import base64
import io
import os
import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from PIL import Image

from tests.gateway.apis.manual import block
from tests.gateway.apis.wire import says, writes
from tests.support.checkpoints import folder, vocabulary
from tests.support.images import PLACEHOLDER, drawn, seeing
from tests.support.scripted import ScriptedEngine
from tests.support.service import Service

COMMANDS = os.environ.get("CODING_AGENTS")
pytestmark = [pytest.mark.node, pytest.mark.skipif(not COMMANDS, reason="set CODING_AGENTS")]

TASK = "Read the two notes."
NOTES = {"north.txt": "Snow in Tromsø.", "south.txt": "Sun in Lima."}
QUIET = {
    "DO_NOT_TRACK": "1",
    "npm_config_offline": "true",
    **dict.fromkeys(["DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING", "DISABLE_AUTOUPDATER"], "1"),
    **{
        f"OPENCODE_DISABLE_{feature}": "1"
        for feature in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE")
    },
}
QUIET_CODEX = ["analytics.enabled", "check_for_update_on_startup", "features.plugins"]


@dataclass
class Agent:
    settings_file: str  # under its home
    language: str  # of its block in docs/guides/clients.md
    arguments: list
    tool: str  # one that reads a file
    argument: str
    reading: str  # the argument's value for a path

    def reads(self, path):
        return self.tool, {self.argument: self.reading.format(path)}


AGENTS = {
    "codex": Agent(
        ".codex/config.toml",
        "toml",
        ["exec", "--skip-git-repo-check", *(f"-c{name}=false" for name in QUIET_CODEX)],
        *("exec_command", "cmd", "cat {}"),
    ),
    "opencode": Agent(".config/opencode/opencode.json", "json", ["run"], "read", "filePath", "{}"),
    "claude": Agent(".claude/settings.json", "json", ["--print"], "Read", "file_path", "{}"),
}
HEADINGS = {"codex": "Codex", "opencode": "opencode", "claude": "Claude Code"}


@pytest.fixture(scope="module")
def engine():
    with ScriptedEngine(context_length=131072) as engine:
        yield engine


def serve(engine, *flags):
    return Service("serve", folder("qwen3"), "--engine", f"vllm={engine.url}", *flags)


@pytest.fixture(scope="module")
def service(engine):
    with serve(engine, "--invalid-calls", "forward") as service:
        yield service


@pytest.fixture(scope="module")
def restless(engine):
    with serve(engine, "--heartbeat", "0.02") as service:
        yield service


@pytest.fixture(scope="module")
def sighted(engine):
    with Service("serve", seeing("qwen3"), "--engine", f"vllm={engine.url}") as service:
        yield service


def play(engine, name, *scripts):
    """Play the scripts to the agent's own turns. Returns the list that gathers their prompts."""
    prompts = []

    def choose(tokens):
        text = b"".join(map(vocabulary("qwen3").piece, tokens)).decode()
        if f'"name": "{AGENTS[name].tool}"' not in text:  # it wants a title for the conversation
            return says("Short.", "Notes")
        prompts.append(text)
        return scripts[min(len(prompts), len(scripts)) - 1]

    engine.act(choose)
    return prompts


def run(name, service, home, *more, task=TASK):
    agent = AGENTS[name]
    settings = home / agent.settings_file
    settings.parent.mkdir(parents=True, exist_ok=True)
    settings.write_text(block("guides/clients.md", HEADINGS[name], agent.language, service))
    (work := home / "work").mkdir(exist_ok=True)
    for file, text in NOTES.items():
        (work / file).write_text(text)
    return subprocess.run(
        [Path(COMMANDS, name), *agent.arguments, *more, task],
        cwd=work,
        env={"HOME": str(home), "PWD": str(work), "PATH": os.environ["PATH"], **QUIET},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_runs_a_tool_loop(restless, engine, tmp_path, name):
    north, south = (AGENTS[name].reads(tmp_path / "work" / file) for file in NOTES)
    prompts = play(
        engine,
        name,
        says("First the north.", "One moment.", [north], burst=12, pause=0.05),
        says("Now the south.", calls=[south]),
        says("That is all.", "Snow, then sun."),
    )
    finished = run(name, restless, tmp_path)
    assert finished.returncode == 0 and "Snow, then sun." in finished.stdout, finished.stdout
    steps = ["First the north.", "One moment.", NOTES["north.txt"], "Now the south."]
    steps.append(NOTES["south.txt"])
    history = prompts[-1].partition(TASK)[2]
    assert [history.count(step) for step in steps] == [1] * len(steps), history
    assert len(prompts) == 3 and sorted(steps, key=history.index) == steps
    assert prompts[2].startswith(prompts[1]) and prompts[1].startswith(prompts[0])  # caches hit


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_retries_reasoning_without_output(service, engine, tmp_path, name):
    prompts = play(engine, name, says("Lost in thought."), says("Again.", "Snow, then sun."))
    finished = run(name, service, tmp_path)
    assert finished.returncode == 0 and "Snow, then sun." in finished.stdout, finished.stdout
    assert len(prompts) == 2 and "Lost in thought." not in prompts[1]


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_tells_the_model_of_a_forwarded_bad_call(service, engine, tmp_path, name):
    bad = says("Try.", calls=[("launch_rocket", {"at": 9})])
    prompts = play(engine, name, bad, says("Oh.", "Snow, then sun."))
    finished = run(name, service, tmp_path)
    assert finished.returncode == 0 and "Snow, then sun." in finished.stdout, finished.stdout
    assert "launch_rocket" in prompts[1].rpartition("<tool_response>")[2]


@pytest.mark.parametrize("gateway_name", ["service", "sighted"])
@pytest.mark.parametrize(
    ("name", "tool", "argument"), [("codex", "view_image", "path"), ("claude", "Read", "file_path")]
)
def test_an_agent_opens_an_image_and_carries_on(
    request, engine, tmp_path, gateway_name, name, tool, argument
):
    (screenshot := tmp_path / "screen.png").write_bytes(drawn("blue"))
    prompts = play(
        engine,
        name,
        says("Look.", calls=[(tool, {argument: str(screenshot)})]),
        says("Now the north.", calls=[AGENTS[name].reads(tmp_path / "work" / "north.txt")]),
        says("That is all.", "Blue, then snow."),
    )
    finished = run(name, request.getfixturevalue(gateway_name), tmp_path, f"--add-dir={tmp_path}")
    assert finished.returncode == 0 and "Blue, then snow." in finished.stdout, finished.stdout
    assert len(prompts) == 3 and NOTES["north.txt"] in prompts[2]
    shown = [part["url"] for each in engine.requests for part in each.get("content_parts", ())]
    files = [io.BytesIO(base64.b64decode(url.partition(",")[2])) for url in shown]
    colours = [Image.open(file).convert("RGB").getpixel((0, 0)) for file in files]
    sees = gateway_name == "sighted"
    assert colours == [(0, 0, 255)] * 2 * sees
    assert prompts[2].count(PLACEHOLDER if sees else "[An image was here") == 1


@pytest.mark.parametrize(
    ("name", "pasting", "resuming"),
    [("codex", ["--image=a.png"], ["resume", "--last"]), ("claude", [], ["--continue"])],
)
def test_a_conversation_outlives_a_pasted_image_that_is_refused(
    service, engine, tmp_path, name, pasting, resuming
):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "a.png").write_bytes(drawn())
    prompts = play(engine, name, says("Hm.", "Snow, then sun."))
    refusals = service.metric("burstgate_refusals_total")
    run(name, service, tmp_path, *pasting, task="What is in @a.png ?")
    assert service.metric("burstgate_refusals_total") == refusals + 1
    finished = run(name, service, tmp_path, *resuming)
    assert finished.returncode == 0 and "Snow, then sun." in finished.stdout, finished.stdout
    assert "What is in" in prompts[-1] and TASK in prompts[-1]


def overflow(engine, name, home):
    """Two good turns, and then a prompt that is too long."""
    reads = [says("Go.", calls=[AGENTS[name].reads(home / "work" / file)]) for file in NOTES]
    refusal = writes("", end="refuse", reason="It is longer than the maximum model length.")
    return play(engine, name, *reads, refusal, says("Sum up.", "Snow, then sun."))


@pytest.mark.parametrize("name", ["opencode", "claude"])
def test_an_agent_compacts_when_the_prompt_is_too_long(service, engine, tmp_path, name):
    prompts = overflow(engine, name, tmp_path)
    finished = run(name, service, tmp_path)
    assert "Snow, then sun." in finished.stdout, finished.stdout
    assert NOTES["north.txt"] in prompts[2] and NOTES["north.txt"] not in prompts[-1]


def large_images(home):
    for n in range(4):
        noise = random.Random(n).randbytes(120_000)
        Image.frombytes("RGB", (200, 200), noise).save(path := home / f"{n}.png")
        yield str(path)


def test_codex_goes_on_once_the_body_limit_has_room_for_its_images(service, engine, tmp_path):
    calls = [("view_image", {"path": path}) for path in large_images(tmp_path)]
    prompts = play(engine, "codex", says("Look.", calls=calls), says("Hm.", "Snow, then sun."))
    with serve(engine, "--max-body-bytes", 650_000) as tight:
        assert "413" in run("codex", tight, tmp_path, f"--add-dir={tmp_path}").stdout
    finished = run("codex", service, tmp_path, "resume", "--last")
    assert finished.returncode == 0 and "Snow, then sun." in finished.stdout, finished.stdout
    assert prompts[-1].count("[An image was here") == 4


def test_claude_code_compacts_when_its_images_outgrow_the_body_limit(engine, tmp_path):
    looks = [says("Look.", calls=[AGENTS["claude"].reads(at)]) for at in large_images(tmp_path)]
    play(engine, "claude", *looks, says("Sum up.", "Snow, then sun."))
    with serve(engine, "--max-body-bytes", 650_000) as service:
        finished = run("claude", service, tmp_path, f"--add-dir={tmp_path}")
        assert service.metric("burstgate_refusals_total", code="body_too_large") == 1
    assert finished.returncode == 0 and "Snow, then sun." in finished.stdout, finished.stdout


def test_codex_knows_that_the_prompt_is_too_long(service, engine, tmp_path):
    prompts = overflow(engine, "codex", tmp_path)
    assert "ran out of room" in run("codex", service, tmp_path).stdout and len(prompts) == 3


def test_codex_applies_a_patch_through_its_custom_tool(service, engine, tmp_path):
    patch = "*** Begin Patch\n*** Add File: east.txt\n+Rain in Kōbe.\n*** End Patch\n"
    edit = says("Write.", calls=[("apply_patch", {"input": patch})])
    play(engine, "codex", edit, says("Done.", "Written."))
    # It offers the tool only to models that it knows.
    finished = run("codex", service, tmp_path, "--sandbox=workspace-write", "--model=gpt-5.5")
    assert (tmp_path / "work" / "east.txt").read_text() == "Rain in Kōbe.\n", finished.stdout


def test_codex_finds_an_mcp_tool_by_searching_and_calls_it(service, engine, tmp_path):
    prompts = play(
        engine,
        "codex",
        says("Search.", calls=[("tool_search", {"query": "high tide"})]),
        says("Ask.", calls=[("mcp__sea__tide", {"harbour": "Bergen"})]),
        says("Done.", "At noon."),
    )
    server = Path(__file__).with_name("mcp_server.py")
    table = f"-cmcp_servers.sea={{command='{sys.executable}', args=['{server}'], required=true}}"
    finished = run("codex", service, tmp_path, "--model=gpt-5.5", table)
    assert finished.returncode == 0 and "At noon." in finished.stdout, finished.stdout
    assert ["high tide in a harbour" in each for each in prompts] == [False, True, True]
    assert "High tide in Bergen is at noon." in prompts[2]


@pytest.mark.parametrize("flag", ["--model=gpt-5.6-sol", "-cfeatures.multi_agent_v2=true"])
def test_codex_hands_a_task_to_a_sub_agent_and_reads_its_result(service, engine, tmp_path, flag):
    task = {"task_name": "counter", "message": "Count the mugs.", "fork_turns": "none"}

    def choose(tokens):
        text = vocabulary("qwen3").decode(tokens)
        if TASK not in text:
            return says("Count.", "Forty mugs." if task["message"] in text else "No task.")
        if "Forty mugs." in text or text.count("Wait.") > 2:
            return says("Report.", "It found forty." if "Forty mugs." in text else "Lost.")
        if task["message"] in text:
            return says("Wait.", calls=[("collaboration__wait_agent", {"timeout_ms": 10_000})])
        return says("Delegate.", calls=[("collaboration__spawn_agent", task)])

    engine.act(choose)
    finished = run("codex", service, tmp_path, flag)
    assert finished.returncode == 0 and "It found forty." in finished.stdout, finished.stdout
    resumed = run("codex", service, tmp_path, flag, "resume", "--last", task="And now?")
    assert resumed.returncode == 0 and "It found forty." in resumed.stdout, resumed.stdout


def test_claude_code_takes_the_context_length_from_its_settings(service, engine, tmp_path):
    play(engine, "claude", says("Hm.", "Fine."))
    assert (
        '"contextWindow":131072' in run("claude", service, tmp_path, "--output-format=json").stdout
    )

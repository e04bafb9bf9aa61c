"""LiteLLM's proxy, lm-eval and `vllm bench serve`, set up as docs/guides/clients.md says.

They are large, so they run only once `make test-tools` has installed them. Each gets an empty home
and environment, with telemetry and downloads off. A test fails if its tool asks a proxy for a URL.
"""

import json
import select
import socket
import subprocess

import openai
import pytest

from tests.gateway.apis.manual import block
from tests.gateway.apis.wire import says, writes
from tests.support.checkpoints import folder
from tests.support.packages import CACHE
from tests.support.service import QUESTION, Service
from tests.support.turns import TOOLS, WEATHER

FOLDERS = [CACHE / place / "bin" for place in ("tools/litellm", "tools/lm-eval", "engines/vllm")]
INSTALLED = all(place.exists() for place in FOLDERS)
pytestmark = [pytest.mark.node, pytest.mark.skipif(not INSTALLED, reason="run make test-tools")]

QUIET = {
    **dict.fromkeys(["DO_NOT_TRACK", "VLLM_NO_USAGE_STATS", "HF_HUB_DISABLE_TELEMETRY"], "1"),
    **dict.fromkeys(["HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "OMP_NUM_THREADS"], "1"),
    "LITELLM_TELEMETRY_DISABLED": "True",
    **{
        f"LITELLM_LOCAL_{download}": "True"
        for download in (
            *("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "BLOG_POSTS"),
            *("AUTOROUTER_PRESETS", "POLICY_TEMPLATES"),
        )
    },
}
LONG_THOUGHT = "One step, and then another. " * 30
KEY = "sk-of-the-test"


@pytest.fixture
def environment(tmp_path):
    """Whatever a tool would fetch, it asks of a proxy that only notices."""
    with socket.create_server(("127.0.0.1", 0)) as trap:
        proxy = f"http://127.0.0.1:{trap.getsockname()[1]}"
        proxies = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "127.0.0.1,localhost"}
        path = ":".join([*map(str, FOLDERS), "/usr/bin", "/bin"])
        yield {"HOME": str(tmp_path), "PATH": path, **proxies, **QUIET}
        if select.select([trap], [], [], 0)[0]:
            pytest.fail(f"the tool tried to go online: {trap.accept()[0].recv(200)}")


def shell(command, environment):
    return subprocess.run(
        ["sh", "-c", command],
        cwd=environment["HOME"],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )


def test_litellm_finds_a_reasoning_model_healthy_and_relays_its_turns(
    qwen, scripted, environment, tmp_path
):
    (config := tmp_path / "config.yaml").write_text(
        block("guides/clients.md", "LiteLLM", "yaml", qwen)
    )
    with Service(
        *("--config", config, "--host", "127.0.0.1"),
        program=[FOLDERS[0] / "litellm"],
        ready="/health/liveliness",
        key=KEY,
        env=environment | {"LITELLM_MASTER_KEY": KEY},
        cwd=tmp_path,
    ) as proxy:
        scripted.play(says(LONG_THOUGHT, "Fine."))
        health = proxy.http.get("/health", headers={"authorization": f"Bearer {KEY}"}).json()
        assert (health["healthy_count"], health["unhealthy_count"]) == (1, 0), health
        assert 1 < scripted.requests[0]["max_tokens"] <= 16

        def deltas(**body):
            ask = proxy.client.chat.completions.create
            chunks = ask(model="local", messages=QUESTION, stream=True, **body)
            return [choice.delta for chunk in chunks for choice in chunk.choices]

        scripted.play(says("Let me see.", "One moment.", [WEATHER]))
        turn = deltas(tools=TOOLS)
        assert "".join(getattr(d, "reasoning_content", None) or "" for d in turn) == "Let me see."
        assert "".join(delta.content or "" for delta in turn) == "One moment."
        arguments = "".join(c.function.arguments for d in turn for c in d.tool_calls or ())
        assert json.loads(arguments) == WEATHER[1]

        scripted.play(says("Nothing to say."))
        with pytest.raises(openai.APIError, match="without content or tool calls"):
            deltas()


@pytest.fixture
def evaluate(environment, tmp_path):
    """evaluate(service, *changes): the manual's command, on two sums. Returns score and output."""
    sums = [
        {"question": "2 + 2?", "answer": "4"},
        {"question": "3 + 3?", "answer": "6"},
    ]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, sums)))
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "sums.jsonl")}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["\n\n"]},
        "metric_list": [{"metric": "exact_match"}],
    }
    (tmp_path / "sums.yaml").write_text(json.dumps(task))

    def evaluate(service, *changes):
        command = block("guides/clients.md", "lm-eval", "sh", service).rstrip()
        for old, new in [("gsm8k", "sums"), ("8192", "64"), *changes]:
            command = command.replace(old, new)
        finished = shell(f"{command} --include_path . --output_path results", environment)
        results = [json.loads(path.read_text()) for path in tmp_path.glob("results/*/*.json")]
        scores = [each["results"]["sums"]["exact_match,none"] for each in results]
        return scores, finished.stdout

    return evaluate


def one_short_thought_and_one_long(engine):
    engine.play(says("Two.\n\nAnd two.", "4"), says(LONG_THOUGHT, "6"))


def test_lm_eval_is_told_of_the_flag_when_its_limit_cuts_the_reasoning(qwen, scripted, evaluate):
    one_short_thought_and_one_long(scripted)
    scores, output = evaluate(qwen)
    assert scores == [] and "--on-truncation length" in output, output


def test_with_that_flag_lm_eval_scores_the_cut_answer_as_wrong(relaxed, scripted, evaluate):
    one_short_thought_and_one_long(scripted)
    scores, output = evaluate(relaxed)
    assert scores == [0.5] and len(scripted.requests) == 2, output


def test_lm_eval_takes_plain_completions(qwen, scripted, evaluate):
    scripted.play(writes("4\n\nAnd so on.<|im_end|>"))
    plain = [("local-chat-", "local-"), ("--apply_chat_template", "")]
    plain.append(("chat/completions", "completions,tokenizer_backend=None"))
    scores, output = evaluate(qwen, *plain)
    assert scores == [0.5], output


@pytest.mark.parametrize("plain", [False, True], ids=["chat", "completions"])
def test_vllms_benchmark_counts_every_token(qwen, scripted, environment, tmp_path, plain):
    scripted.play(says(LONG_THOUGHT, "Fine."))
    command = block("guides/clients.md", "vllm bench serve", "sh", qwen).rstrip()
    command = command.replace("Qwen/Qwen3-8B", str(folder("qwen3")))
    if plain:
        command = command.replace("openai-chat", "openai").replace("chat/", "")
    finished = shell(f"{command} --save-result --result-filename result.json", environment)
    assert finished.returncode == 0, finished.stdout
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["failed"]) == (8, 0), finished.stdout
    assert result["total_output_tokens"] == 8 * 64
    assert result["total_input_tokens"] == sum(len(each["prompt"]) for each in scripted.requests)

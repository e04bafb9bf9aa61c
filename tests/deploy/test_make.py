"""What `make serve` installs and runs. Here pip only takes notes, so no index is contacted."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from deploy.serve_vllm import DEFAULTS, MTP, NGRAM, main, speculation_for
from gateway.models.defaults import RequestDefaults
from tests.deploy.stack import ROOT

INDEX = "http://127.0.0.1:9/cpu"
NOTE_TAKER = """#!/bin/sh
if [ "$2" = deploy.choose_engine ]; then exec cat choice; fi
echo "ran $0 $*"
if [ "$2" = venv ]; then mkdir -p "$3/bin" && cp "$0" "$3/bin/python"; fi
"""


@pytest.fixture
def make(tmp_path):
    """make(*arguments): the lines that it prints, in a clone with an empty environment."""
    for name in ("Makefile", "pyproject.toml", "constraints.txt", "constraints-vllm.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "choice").write_text("hosted")
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for name in ("python", "burstgate"):
        (tmp_path / ".venv/bin" / name).write_text(NOTE_TAKER)
        (tmp_path / ".venv/bin" / name).chmod(0o755)

    def make(*arguments):
        command = ["make", "SYSTEM=Linux", *arguments]
        bare = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        return subprocess.check_output(command, cwd=tmp_path, env=bare, text=True).splitlines()

    return make


def place(words, lines):
    return next((at for at, line in enumerate(lines) if words in line), None)


def test_the_way_round_cuda_is_mentioned_before_the_download_and_not_taken(make):
    lines = make("serve")
    assert place("TORCH_INDEX", lines) < place(".[engine]", lines)
    assert place("--index-url", lines) is None


def test_a_python_that_is_too_new_for_the_pins_is_passed_over(make, tmp_path):
    shutil.rmtree(tmp_path / ".venv")
    for name, version in (("python3", (3, 15, 0)), ("python3.11", (3, 11, 9))):
        program = f"import sys; sys.version_info = {version}; $2"
        (tmp_path / name).write_text(f'#!/bin/sh\nexec {sys.executable} -c "{program}"\n')
        (tmp_path / name).chmod(0o755)
    assert "python3.11 -m venv .venv" in make("--dry-run", "demo")


def test_an_environment_that_was_left_without_pip_is_made_again(make, tmp_path):
    shutil.rmtree(tmp_path / ".venv")
    broken = f"mkdir -p .venv/bin && ln -s {sys.executable} .venv/bin/python && false"
    with pytest.raises(subprocess.CalledProcessError):
        make("demo", f"PYTHON={broken}")
    assert "mended -m venv .venv" in make("--dry-run", "demo", "PYTHON=mended")


def test_a_mac_hears_nothing_of_cuda(make):
    assert place("CUDA", make("serve", "SYSTEM=Darwin")) is None


def test_torch_alone_comes_from_the_index_that_is_named(make):
    lines = make("serve", f"TORCH_INDEX={INDEX}")
    [line] = [line for line in lines if INDEX in line]
    assert line.endswith(f"--constraint constraints.txt --no-deps --index-url {INDEX} torch")
    assert lines.index(line) < place(".[engine]", lines) and place("CUDA", lines) is None


def test_vllm_is_installed_once_and_apart_and_the_gateway_gets_no_torch(make):
    lines = make("serve", "ENGINE=vllm", "MODEL=maker/model")
    installing = lines[place("constraints-vllm.txt vllm", lines)]
    assert installing.startswith("ran .venv/vllm/bin/python -m pip install")
    assert place(".[engine]", lines) is None
    assert lines[-1].endswith("deploy.serve_vllm .venv/vllm/bin/vllm maker/model")
    assert make("serve", "ENGINE=vllm", "MODEL=maker/model") == lines[-1:]


def test_vllm_is_installed_and_run_in_the_same_way_when_it_is_chosen(make, tmp_path):
    (tmp_path / "choice").write_text("vllm")
    lines = make("serve", "MODEL=maker/model", "ARGS=--port 9")
    assert place("constraints-vllm.txt vllm", lines) and place(".[engine]", lines) is None
    assert lines[-1].endswith("deploy.serve_vllm .venv/vllm/bin/vllm maker/model --port 9")


def test_vllm_is_not_installed_when_it_is_not_chosen(make):
    lines = make("serve", "MODEL=maker/model")
    assert place("vllm.txt", lines) is None and lines[-1].endswith("burstgate serve maker/model")


def test_a_gguf_needs_no_torch(make, tmp_path):
    command = [sys.executable, "-m", "deploy.choose_engine", "model.gguf"]
    (tmp_path / "choice").write_bytes(subprocess.check_output(command, cwd=ROOT))
    lines = make("serve", "MODEL=model.gguf")
    assert lines[-1].endswith("burstgate serve model.gguf")
    assert sum("pip install" in line for line in lines) == 1


def test_no_engine_is_installed_when_neither_will_do(make, tmp_path):
    (tmp_path / "choice").unlink()
    with pytest.raises(subprocess.CalledProcessError) as caught:
        make("serve")
    assert caught.value.output.count("pip install") == 1


def test_a_dry_run_serves_nothing(make):
    assert place("ran ", make("--dry-run", "serve")) is None


def test_the_hosted_engine_can_be_insisted_on(make, tmp_path):
    (tmp_path / ".venv/bin/burstgate").write_text('#!/bin/sh\necho "on $BURSTGATE_ENGINE"')
    assert make("serve", "ENGINE=hosted")[-1] == "on hosted"


def test_a_running_engine_needs_only_the_gateway(make):
    lines = make("serve", "ENGINE=sglang=http://127.0.0.1:9")
    assert lines[-1].endswith("burstgate serve --engine sglang=http://127.0.0.1:9")
    assert sum("pip install" in line for line in lines) == 1


@pytest.mark.parametrize(
    ("config", "chosen"),
    [
        ({"layer_types": ["sliding_attention", "full_attention"]}, json.dumps(NGRAM)),
        ({"num_nextn_predict_layers": 1}, json.dumps(MTP)),
        (
            {"text_config": {"layer_types": ["linear_attention"], "mtp_num_hidden_layers": 1}},
            json.dumps(MTP),
        ),
        ({"layer_types": ["linear_attention", "full_attention"]}, "off"),
        ({"linear_key_head_dim": 128}, "off"),
        ({"hybrid_override_pattern": "MEM*E", "mamba_head_dim": 64}, "off"),  # Nemotron 3 Nano
        ({"linear_attn_config": {"kda_layers": [1, 2]}}, "off"),  # Kimi-Linear
        ({"layers_block_type": ["attention", "mamba"]}, "off"),
        ({"layer_types": ["attention"], "mamba_d_state": 128}, json.dumps(NGRAM)),  # Granite 4.0
        (
            {"num_nextn_predict_layers": 3, "dspark_block_size": 5},
            '{"method": "dspark", "num_speculative_tokens": 5}',
        ),
    ],
)
def test_speculation_is_one_that_vllm_accepts_and_never_ngrams_for_a_recurrent_model(
    config, chosen
):
    assert speculation_for(config) == chosen


@pytest.fixture
def launched(tmp_path):
    """launched(model, *arguments, **variables): the gateway's command and its environment."""
    (tmp_path / "vllm").touch()
    program = (
        "import json, os, sys; from deploy.serve_vllm import main\n"
        "os.execve = lambda _, *rest: print(json.dumps(rest)); main(*sys.argv[1:])"
    )

    def launched(model, *arguments, **variables):
        command = [sys.executable, "-c", program, tmp_path / "vllm", model, *arguments]
        return json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | variables))

    return launched


def test_another_vllm_is_never_run_in_place_of_the_one_that_is_named(tmp_path):
    with pytest.raises(SystemExit, match="the path of a command named vllm"):
        main(str(tmp_path), "maker/model")


def test_nor_is_one_that_was_installed_beside_the_gateway(tmp_path, monkeypatch):
    for folder in ("own", "named"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "vllm").touch()
    monkeypatch.setattr(sys, "executable", str(tmp_path / "own/python"))
    with pytest.raises(SystemExit, match="own/vllm would run in place of"):
        main(str(tmp_path / "named/vllm"), "Qwen/Qwen3.5-9B")


@pytest.mark.parametrize("by_flag", [True, False])
def test_one_default_of_the_users_keeps_the_presets_others(launched, by_flag):
    given = '{"max_tokens": 99, "top_k": null}'
    flags, variables = ([f"--request-defaults={given}"], {}) if by_flag else ([], {DEFAULTS: given})
    command, _ = launched("Qwen/Qwen3.5-9B", *flags, **variables)
    flag, text = command[: command.index("--")][-2:]
    assert flag == "--request-defaults"
    sampling = RequestDefaults(json.loads(text)).sampling
    assert sampling == {"temperature": 1.0, "top_p": 0.95, "presence_penalty": 1.5}
    assert json.loads(text)["max_tokens"] == 99


@pytest.mark.parametrize(
    ("model", "revision"), [("Qwen/Qwen3.5-9B", "v1"), ("openai/gpt-oss-20b", None)]
)
def test_a_revision_reaches_the_models_own_drafts_and_no_others(launched, model, revision):
    command, _ = launched(model, "--revision", "v1")
    assert json.loads(command[-1]).get("revision") == revision


def test_a_model_with_a_preset_gets_it_and_the_user_has_the_last_word(launched, tmp_path):
    flags = ["--port", "9", "--", "--max-model-len", "99"]
    command, environment = launched("Qwen/Qwen3.5-9B", *flags, BURSTGATE_RECOVER="2")
    assert command[1:8] == ["serve", "Qwen/Qwen3.5-9B", "--engine", "vllm", *flags[:3]]
    assert command[-6:-1] == ["--max-model-len", "32768", *flags[3:], "--speculative-config"]
    assert json.loads(command[-1])["method"] == "mtp"
    assert environment["BURSTGATE_RECOVER"] == "2"
    assert json.loads(environment["BURSTGATE_REQUEST_DEFAULTS"])["presence_penalty"] == 1.5
    assert environment["PATH"].startswith(f"{tmp_path}:")


def test_speculation_is_on_for_any_model_until_it_is_turned_off(launched, tmp_path):
    for name in ("tokenizer.json", "config.json"):
        (tmp_path / name).write_text("{}")
    assert launched(tmp_path)[0][-2:] == ["--speculative-config", json.dumps(NGRAM)]
    assert "--speculative-config" not in launched(tmp_path, VLLM_SPECULATION="off")[0]

"""`--engine auto`: first the choice itself, and then each command that makes it."""

import json
import os
import subprocess
import sys

import pytest

from engine_adapter.children.gpus import Gpu
from engine_adapter.errors import StartupError
from gateway.models.auto import Machine, choose_engine
from gateway.settings import BackendSettings
from parsers.checkpoint import CheckpointError
from tests.support import machines
from tests.support.hub import Hub
from tests.support.machines import FAST, L4, REFUSED, SLOW
from tests.support.scripted import ScriptedEngine
from tests.support.service import Service, burstgate

CARD = Gpu("NVIDIA L4", 24 * 10**9)


@pytest.fixture
def choose(tmp_path):
    def choose(config, gpus=1, hosted=True, vllm=True, after=(), alone=True, size=None, **flags):
        folder = machines.model(tmp_path / "model", config, size)
        settings = BackendSettings(model=str(folder), **flags)
        return choose_engine(settings, folder, Machine([CARD] * gpus, hosted, vllm), after, alone)

    return choose


@pytest.mark.parametrize(
    ("config", "given", "engine", "reason"),
    [
        (FAST, {}, "hosted", "fast on the NVIDIA L4"),
        ({"model_type": "gpt_oss"}, {}, "hosted", "fast"),
        ({"model_type": "qwen3_5"}, {}, "hosted", "fast"),
        ({"model_type": "qwen3_5_moe"}, {}, "vllm", "qwen3_5_moe"),
        (SLOW, {}, "vllm", "FP8"),
        (REFUSED, {}, "vllm", "does not run awq"),
        ({"model_type": "deepseek_v3"}, {}, "vllm", "deepseek_v3"),
        (SLOW, {"device": "auto", "dtype": "auto"}, "vllm", "FP8"),
        (SLOW, {"gpus": 0}, "hosted", "no NVIDIA GPU"),
        (SLOW, {"gpus": 0, "device": "cpu"}, "hosted", "--device is cpu"),
        (FAST, {"hosted": False}, "vllm", "libraries are not installed"),
        (FAST, {"hosted": False, "gpus": 0}, "vllm", "libraries are not installed"),
        (FAST, {"hosted": False, "kv_tokens": 99}, "hosted", "--kv-tokens"),
        (FAST, {"after": ["--draft-tokens", "-1"]}, "hosted", "after --"),
        (FAST, {"size": 20}, "hosted", "fast"),
        ({"dtype": "float32"}, {"size": 40}, "hosted", "fast"),
    ],
)
def test_the_better_engine_is_chosen_with_no_warning(choose, config, given, engine, reason):
    choice = choose(config, **given)
    assert (choice.engine, choice.advice) == (engine, "") and reason in choice.reason


OBSTACLES = [
    ({"vllm": False}, "Install vLLM"),
    ({"speculate": "ngram"}, "leave out --speculate"),
    ({"device": "cuda:1", "kv_tokens": 99}, "leave out --device and --kv-tokens"),
    ({"after": ["--kv-tokens=99"]}, "add --engine vllm"),
    ({"alone": False}, "--gpu-memory-utilization"),
]


@pytest.mark.parametrize(("given", "remedy"), OBSTACLES)
def test_a_slow_model_that_cannot_have_vllm_runs_with_a_warning(choose, given, remedy):
    choice = choose(SLOW, **given)
    assert choice.engine == "hosted" and "FP8" in choice.advice and remedy in choice.advice


@pytest.mark.parametrize(("given", "remedy"), [*OBSTACLES, ({"gpus": 0}, "--engine vllm")])
def test_a_refused_model_that_cannot_have_vllm_is_an_error(choose, given, remedy):
    with pytest.raises(StartupError, match=f"does not run awq.*{remedy}"):
        choose(REFUSED, **given)


@pytest.mark.parametrize("flag", ["--max-model-len", "-tp"])
def test_vllms_arguments_need_vllm_to_be_named(choose, flag):
    with pytest.raises(StartupError, match=rf"has no {flag}\..*--engine vllm"):
        choose(SLOW, after=[f"{flag}=2"])


@pytest.mark.parametrize("config", [FAST, REFUSED])
@pytest.mark.parametrize(
    ("gpus", "remedy"), [(1, "a smaller"), (3, "a smaller"), (8, "--tensor-parallel-size 4")]
)
def test_a_model_too_large_for_the_card_is_an_error(choose, config, gpus, remedy):
    with pytest.raises(StartupError, match=f"65 GB of weights.*L4 has 24 GB.*{remedy}"):
        choose(config, gpus=gpus, size=65)


def test_a_config_that_makes_no_sense_is_named(choose):
    with pytest.raises(CheckpointError, match=r"config\.json"):
        choose({"quantization_config": "awq"})


def on(folder, *cards, **software):
    """An environment in which any process that imports torch ends at once."""
    environment = os.environ | machines.machine(folder, *cards, **software)
    (folder / "bin/torch.py").write_text("raise SystemExit('torch was imported')")
    environment["PYTHONPATH"] += os.pathsep + environment["PATH"]
    return environment


def refusal(*arguments, **options):
    result = burstgate(*arguments, "--port", 0, **options)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    return line


def test_serve_starts_vllm_once_for_all_workers_and_never_imports_torch(tmp_path):
    model = machines.model(tmp_path / "model", SLOW)
    environment = on(tmp_path, L4, vllm=True)
    with Service("serve", model, "--workers", 2, env=environment) as service:
        assert service.chat(thinking=False).content
        assert service.log().count("--engine auto chose vLLM, since") == 1
    [start] = (model / "starts").read_text().splitlines()
    assert "--max-model-len=auto" in json.loads(start)["argv"]


def test_a_large_model_on_the_hub_is_refused_before_its_weights_are_fetched(tmp_path):
    model = machines.model(tmp_path / "model", REFUSED, 65)
    with Hub({"maker/large": model}) as hub:
        environment = hub.environment(tmp_path) | machines.machine(tmp_path, L4, vllm=True)
        assert "65 GB of weights" in refusal("serve", "maker/large", env=environment)


@pytest.mark.parametrize(
    ("flags", "visible", "words"), [((), "", "no NVIDIA GPU"), (("--device", "cpu"), "0", "is cpu")]
)
def test_a_gpu_that_is_not_to_be_used_does_not_count(tmp_path, flags, visible, words):
    model = machines.model(tmp_path / "model", REFUSED)
    environment = on(tmp_path, L4, vllm=True) | {"CUDA_VISIBLE_DEVICES": visible}
    assert words in refusal("serve", model, *flags, env=environment)


def test_a_table_of_models_does_not_get_a_vllm_that_would_crowd_the_others_out(tmp_path):
    machines.model(tmp_path / "a", FAST)
    machines.model(tmp_path / "b", REFUSED)
    (tmp_path / "models.toml").write_text("[models.a]\n[models.b]\n")
    environment = on(tmp_path, L4, vllm=True)
    result = burstgate("serve", "--models", tmp_path / "models.toml", "--port", 0, env=environment)
    chosen, refused = result.stderr.splitlines()
    assert "chose the hosted engine" in chosen
    assert "[models.b]" in refused and "--gpu-memory-utilization" in refused


def test_doctor_reports_the_choice(tmp_path):
    model = machines.model(tmp_path / "model", SLOW)
    (model / "crash").touch()
    report = burstgate("doctor", model, env=on(tmp_path, L4, vllm=True)).stdout
    assert "ok    engine    --engine auto chose vLLM" in report
    assert "The vllm engine exited" in report


def test_a_hosted_flag_that_reaches_no_engine_is_named(tmp_path):
    model = machines.model(tmp_path / "model", FAST)
    with ScriptedEngine() as engine:
        flags = ("--engine", f"vllm={engine.url}", "--speculate", "mtp")
        with Service("serve", model, *flags) as service:
            assert "nothing uses --speculate" in service.log()


def test_an_engine_on_its_own_says_what_to_change_under_compose(tmp_path):
    model = machines.model(tmp_path / "model", REFUSED)
    assert "deploy/presets" in refusal("engine", model, env=on(tmp_path, L4))


@pytest.mark.parametrize(
    ("command", "cards", "warnings"),
    [(["engine"], [L4], 1), (["engine"], [], 0), (["serve"], [L4], 1)],
)
def test_the_slow_path_gets_one_warning(tmp_path, command, cards, warnings):
    model = machines.model(tmp_path / "model", SLOW)
    result = burstgate(*command, model, "--port", 0, env=on(tmp_path, *cards))
    assert result.stderr.count("vLLM would be faster") == warnings
    assert "torch was imported" in result.stderr  # so the hosted engine went on to start


@pytest.mark.parametrize(
    ("config", "cards", "flags", "engine"),
    [
        (SLOW, [L4], ["--recover", "1"], "vllm"),
        (FAST, [L4], [], "hosted"),
        (SLOW, [], [], "hosted"),
        (SLOW, [L4], ["--kv-tokens", "99"], "hosted"),
        (SLOW, [L4], ["--", "--kv-tokens", "99"], "hosted"),
        (SLOW, [L4], ["--engine", "hosted"], "hosted"),
    ],
)
def test_make_chooses_before_it_has_installed_either(tmp_path, config, cards, flags, engine):
    model = machines.model(tmp_path / "model", config)
    command = [sys.executable, "-m", "deploy.choose_engine", model, *flags]
    printed = subprocess.check_output(command, env=on(tmp_path, *cards), text=True)
    assert printed == f"{engine}\n"

"""The compose file, its presets and the Dockerfile, as Compose and hadolint read them."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from engine_adapter.pool.connect import LLAMA_FLAGS
from gateway.models.defaults import RequestDefaults
from gateway.settings import HostedSettings, Settings
from tests.deploy.stack import (
    DOCKERFILE,
    NO_GPU,
    PRESETS,
    ROOT,
    command_of,
    environment_of,
    services,
)

EVERYTHING = ("--profile", "*")
ENGINES = {"engine", "engine-2", "vllm", "sglang"}
RECOMMENDED = {
    "openai/gpt-oss-20b": {"top_p": 1.0},
    "Qwen/Qwen3.5-9B": {"top_p": 0.95, "top_k": 20, "presence_penalty": 1.5},
    "deepseek-ai/DeepSeek-V3.2": {"top_p": 0.95},
}


def gpus(service):
    return service.get("deploy", {}).get("resources", {}).get("reservations", {}).get("devices")


def value_of(flag, service):
    return service["command"][service["command"].index(flag) + 1]


def run_with_stand_in(service, program, folder):
    """Run a service's command, with a `program` that only prints its arguments."""
    (folder / program).write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    (folder / program).chmod(0o700)
    environment = environment_of(service) | {"PATH": f"{folder}:/bin"}
    return subprocess.run(command_of(service), env=environment, capture_output=True, text=True)


def test_the_default_is_the_gateway_and_a_hosted_engine_on_a_gpu():
    stack = services()
    assert stack.keys() == {"gateway", "engine"}
    assert gpus(stack["engine"]) and not gpus(stack["gateway"])
    assert environment_of(stack["engine"])["BURSTGATE_DEVICE"] == "cuda"
    [cache] = re.findall(r"HF_HOME=(\S+)", DOCKERFILE)
    for service in stack.values():
        [volume] = service["volumes"]
        assert (volume["type"], volume["target"]) == ("volume", cache)


@pytest.mark.parametrize("dotenv", ["", PRESETS["replicas"]], ids=["one", "two"])
def test_the_cpu_file_asks_for_no_gpu(dotenv):
    for name, service in services(dotenv, *NO_GPU).items():
        assert not gpus(service)
        assert name == "gateway" or environment_of(service)["BURSTGATE_DEVICE"] == "cpu"


def test_each_profile_adds_its_services():
    added = {
        "replicas": {"engine-2"},
        "vllm": {"vllm"},
        "sglang": {"sglang"},
        "monitoring": {"prometheus", "grafana"},
    }
    everything = services("", *EVERYTHING).values()
    assert {name for each in everything for name in each.get("profiles", ())} == added.keys()
    for profile, names in added.items():
        assert services("", "--profile", profile).keys() == {"gateway", "engine"} | names


def test_no_engine_is_published_and_the_rest_only_on_loopback():
    stack = services("", *EVERYTHING)
    published = {name: service["ports"] for name, service in stack.items() if "ports" in service}
    assert published.keys() == {"gateway", "grafana"}
    assert {port["host_ip"] for ports in published.values() for port in ports} == {"127.0.0.1"}
    assert all(stack[name]["healthcheck"]["test"] for name in {"gateway", *ENGINES})


def test_what_the_stack_mounts_and_builds_exists():
    for service in services("", *EVERYTHING).values():
        for volume in service["volumes"]:
            assert volume["type"] == "volume" or Path(volume["source"]).is_dir()
        assert "image" in service or f" AS {service['build']['target']}\n" in DOCKERFILE


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_starts_just_the_engines_that_the_gateway_is_pointed_at(preset):
    stack = services(f"{PRESETS[preset]}LLAMACPP_IMAGE=llama\nBURSTGATE_ENGINE_API_KEY=inner\n")
    specs = environment_of(stack["gateway"])["BURSTGATE_ENGINE"].split(",")
    kinds = {"engine": "hosted", "engine-2": "hosted"}
    engines = stack.keys() - {"gateway"}
    assert set(specs) == {f"{kinds.get(name, name)}=http://{name}:8000" for name in engines}


@pytest.mark.parametrize("preset", sorted(PRESETS.keys() - {"replicas", "llamacpp"}))
def test_a_presets_engine_speculates_on_the_gateways_model_and_parses_nothing(preset):
    kind, stack = preset.partition("-")[0], services(PRESETS[preset])
    engine, model = stack[kind], environment_of(stack["gateway"])["BURSTGATE_MODEL"]
    if kind == "vllm":
        assert engine["command"][0] == model and "--enable-scale-out" in engine["command"]
        assert json.loads(value_of("--speculative-config", engine))["num_speculative_tokens"] > 0
    else:
        assert value_of("--model-path", engine) == model
        assert int(value_of("--speculative-num-draft-tokens", engine)) > 0
    assert not [word for word in engine["command"] if "parser" in word]


@pytest.mark.parametrize("preset", sorted(PRESETS.keys() - {"replicas", "llamacpp"}))
def test_a_preset_recovers_and_samples_as_its_maker_recommends(preset):
    gateway = environment_of(services(PRESETS[preset])["gateway"])
    sampling = RequestDefaults(json.loads(gateway["BURSTGATE_REQUEST_DEFAULTS"])).sampling
    assert sampling == {"temperature": 1.0, **RECOMMENDED[gateway["BURSTGATE_MODEL"]]}
    assert gateway["BURSTGATE_RECOVER"] == "1"


def test_no_preset_has_what_its_engine_is_known_to_refuse():
    for name, preset in PRESETS.items():
        assert "--disable-flashinfer-autotune" not in preset  # vLLM 0.32 exits on it
        assert not (name.startswith("sglang") and "speculator.eagle3" in preset)  # vLLM's layout


@pytest.mark.parametrize("dotenv", ["", PRESETS["sglang-gpt-oss-20b"]], ids=["plain", "preset"])
def test_sglangs_ngram_drafts_form_a_chain_and_do_not_cap_it_at_48_requests(dotenv):
    sglang = services(dotenv, *EVERYTHING)["sglang"]
    assert value_of("--speculative-algorithm", sglang) == "NGRAM"
    assert value_of("--speculative-ngram-max-bfs-breadth", sglang) == "1"
    assert int(value_of("--max-running-requests", sglang)) > 48
    assert int(value_of("--mm-preprocess-cache-size-mb", sglang)) > 0


def test_vllm_loads_the_guard_and_speculates_only_when_told_how():
    vllm = services("", *EVERYTHING)["vllm"]
    folder = environment_of(vllm)["PYTHONPATH"]
    [source] = [each["source"] for each in vllm["volumes"] if each["target"] == folder]
    module, _, name = value_of("--middleware", vllm).partition(".")
    assert f"class {name}" in Path(source, f"{module}.py").read_text(encoding="utf-8")
    assert environment_of(vllm)["VLLM_NO_USAGE_STATS"] == "1"
    assert "--speculative-config" not in vllm["command"]


def test_llama_server_and_the_gateway_read_one_file_and_speculate_as_a_child_does():
    stack = services(f"{PRESETS['llamacpp']}LLAMACPP_IMAGE=llama\nBURSTGATE_ENGINE_API_KEY=inner\n")
    engine, model = stack["llamacpp"], environment_of(stack["gateway"])["BURSTGATE_MODEL"]
    [folder] = engine["volumes"]
    assert folder["read_only"] and folder in stack["gateway"]["volumes"]
    assert value_of("--model", engine) == model and model.startswith(f"{folder['target']}/")
    assert all(
        value_of(flag, engine) == LLAMA_FLAGS[flag] for flag in LLAMA_FLAGS if "spec" in flag
    )
    assert environment_of(engine) == {"LLAMA_API_KEY": "inner"} and "ports" not in engine


def test_two_replicas_take_a_gpu_each():
    stack = services(PRESETS["replicas"])
    assert [gpus(stack[name])[0]["device_ids"] for name in ("engine", "engine-2")] == [["0"], ["1"]]


def test_engines_get_the_engine_key_and_never_the_clients():
    stack = services("BURSTGATE_API_KEY=outer\nBURSTGATE_ENGINE_API_KEY=inner\n", *EVERYTHING)
    gateway = environment_of(stack["gateway"])
    assert (gateway["BURSTGATE_API_KEY"], gateway["BURSTGATE_ENGINE_API_KEY"]) == ("outer", "inner")
    for name in ENGINES:
        assert "inner" in json.dumps(stack[name]) and "outer" not in json.dumps(stack[name])


@pytest.mark.parametrize("key", [None, "", "inner"])
@pytest.mark.parametrize(("name", "program"), [("vllm", "vllm"), ("sglang", "python3")])
def test_vllm_and_sglang_start_only_with_a_key(name, program, key, tmp_path):
    dotenv = "" if key is None else f"BURSTGATE_ENGINE_API_KEY={key}\n"
    service = services(dotenv, *EVERYTHING)[name]
    done = run_with_stand_in(service, program, tmp_path)
    if key:
        assert done.stdout.splitlines()[-len(service["command"]) :] == service["command"]
    else:
        [line] = done.stderr.splitlines()
        assert done.returncode and not done.stdout and "BURSTGATE_ENGINE_API_KEY" in line


@pytest.mark.parametrize(
    ("dotenv", "starts"),
    [
        ("", True),
        ("BURSTGATE_API_KEY=outer\n", False),
        ("BURSTGATE_API_KEY=outer\nBURSTGATE_ENGINE_API_KEY=inner\n", True),
    ],
)
def test_the_hosted_engine_is_no_way_round_the_gateways_key(dotenv, starts, tmp_path):
    service = services(dotenv, *EVERYTHING)["engine"]
    done = run_with_stand_in(service, "burstgate", tmp_path)
    assert done.stdout.splitlines() == service["command"] * starts
    assert starts or (done.returncode and "BURSTGATE_ENGINE_API_KEY" in done.stderr)


def test_a_revision_reaches_the_gateway_and_every_engine():
    stack = services("BURSTGATE_REVISION=refs/pr/7\n", *EVERYTHING)
    for name in ("gateway", "engine", "engine-2"):
        assert environment_of(stack[name])["BURSTGATE_REVISION"] == "refs/pr/7"
    for name in ("vllm", "sglang"):
        assert value_of("--revision", stack[name]) == "refs/pr/7"
        assert "--revision" not in services("", *EVERYTHING)[name]["command"]


def test_every_setting_reaches_its_container():
    """Those left out name an address or a file inside the container."""
    fixed = {"host", "port", "models", "chat_template"}
    fixed |= {"record", "record_only", "record_max_bytes", "record_prompts"}
    hosted = HostedSettings.model_fields.keys()
    wanted = {
        "gateway": Settings.model_fields.keys() - hosted - fixed | {"model", "revision"},
        "engine": hosted | {"api_key"},
    }
    for name, settings in wanted.items():
        passed = {each for each in services()[name]["environment"] if not each.startswith("OTEL_")}
        passed -= {"HF_TOKEN", "GATEWAY_HAS_KEY"}
        assert passed == {f"BURSTGATE_{setting.upper()}" for setting in settings}


def test_every_variable_in_the_example_has_an_effect():
    names = re.findall(r"^#([A-Z_0-9]+)=", (ROOT / ".env.example").read_text(), re.MULTILINE)
    values = {name: str(4000 + at) for at, name in enumerate(names) if name != "COMPOSE_PROFILES"}
    values |= {"GATEWAY_ADDRESS": "192.0.2.1", "GATEWAY_STOP_GRACE": "59s"}
    dotenv = "".join(f"{name}={value}\n" for name, value in values.items())
    resolved = json.dumps(services(dotenv, *EVERYTHING))
    assert not [name for name, value in values.items() if f'"{value}"' not in resolved]


def test_the_gateway_is_given_time_to_drain():
    grace = services()["gateway"]["stop_grace_period"]
    assert float(grace.removesuffix("s")) > Settings.model_fields["drain_timeout"].default


def test_hadolint_accepts_the_dockerfile():
    hadolint = Path(sys.executable).with_name("hadolint")
    done = subprocess.run([hadolint, ROOT / "Dockerfile"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize("target", ["gateway", "engine"])
def test_an_image_does_not_run_as_root(target):
    stage = DOCKERFILE.split(f" AS {target}\n")[1].split("\nFROM ")[0]
    assert int(re.findall(r"^USER (\d+)", stage, re.MULTILINE)[-1]) > 0


def test_the_files_that_the_dockerfile_copies_make_the_whole_wheel(tmp_path):
    lines = re.findall(r"^COPY (.*) \S+$", DOCKERFILE, re.MULTILINE)
    copied = {name for line in lines for name in line.split()}
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    for name in copied:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "."]
    subprocess.run(build, cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packages = {name.partition("/")[0] for name in wheel.namelist()}
    assert packages > {"gateway", "parsers", "engine_adapter"}

"""The pins, against PyPI's own wheels for each platform. Nothing is installed.

An install on this machine proves little: a CPU build of torch asks for no Triton and no CUDA.
"""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.stack import DOCKERFILE, ROOT

PYTHONS = ["3.11", "3.12", "3.13"]
LINUX = ["x86_64-manylinux_2_28", "aarch64-manylinux_2_28"]
MACOS = "aarch64-apple-darwin"
GATEWAY = ["pyproject.toml"]
EXTRAS = ["--extra", "otel", "--extra", "redis"]
ENGINE = [*GATEWAY, "--extra", "engine"]


def resolve(sources, platform, python, *, extra="", pins=ROOT / "constraints.txt"):
    command = [Path(sys.executable).with_name("uv"), "pip", "compile", *sources, "-"]
    command += ["--constraint", pins, "--only-binary", ":all:", "--no-header", "--no-annotate"]
    command += ["--python", sys.executable, "--python-platform", platform]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    options = {"input": extra, "cwd": ROOT, "env": environment, "capture_output": True}
    run = functools.partial(subprocess.run, text=True, **options)
    command += ["--python-version", python]
    # The index is asked only for what uv has not yet seen, which saves hundreds of requests.
    done = run([*command, "--offline"])
    return run(command) if done.returncode else done


def versions(text):
    return set(re.findall(r"^([\w.-]+)==(\S+)", text, re.MULTILINE))


def installs(sources, platform, python, *, extra="", pins=ROOT / "constraints.txt"):
    """The version of each package that would be installed, which all have to be pinned."""
    done = resolve(sources, platform, python, extra=extra, pins=pins)
    assert done.returncode == 0, done.stderr
    assert versions(done.stdout) <= versions(pins.read_text()), "run make pins"
    return dict(versions(done.stdout))


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("platform", [*LINUX, MACOS])
def test_make_serve_and_make_test_resolve(platform, python):
    serving = installs(ENGINE, platform, python, extra="openai\npython-dotenv")
    testing = installs([*ENGINE, *EXTRAS, "requirements-dev.txt"], platform, python)
    assert {"torch", "numpy", "openai"} <= serving.keys() < testing.keys()
    assert ("triton" in serving) == (platform in LINUX)


@pytest.mark.parametrize("platform", LINUX)
def test_both_images_resolve_and_the_gateways_has_no_torch(platform):
    [python] = re.findall(r"^FROM python:([\d.]+)", DOCKERFILE, re.MULTILINE)
    assert "torch" not in installs([*GATEWAY, *EXTRAS], platform, python)
    assert "torch" in installs([*ENGINE, *EXTRAS], platform, python)


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("platform", ["x86_64-manylinux_2_31", "aarch64-manylinux_2_34"])
def test_vllm_resolves_at_the_version_of_its_image(platform, python):
    found = installs([], platform, python, extra="vllm", pins=ROOT / "constraints-vllm.txt")
    assert f"vllm-openai:v{found['vllm']}}}" in (ROOT / "docker-compose.yml").read_text()


def test_a_triton_that_only_a_cpu_torch_accepts_is_caught(tmp_path):
    pins = tmp_path / "constraints.txt"
    pins.write_text("torch==2.13.0\ntriton==3.9.0\n")
    done = resolve(ENGINE, LINUX[0], PYTHONS[0], pins=pins)
    assert done.returncode != 0 and "triton" in done.stderr

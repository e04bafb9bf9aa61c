"""A vLLM that the gateway starts answers nobody who lacks the key."""

import os
import subprocess
import sys

import httpx
import psutil
import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from engine_adapter.children.for_vllm.burstgate_guard import RequireKey
from engine_adapter.pool import connect
from tests.engine_adapter import models, servers
from tests.support.service import Service


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("key", "path", "given", "status"),
    [
        ("secret", "/invocations", None, 401),
        ("secret", "/invocations", "Bearer wrong", 401),
        ("secret", "/health/more", None, 401),
        ("secret", "/invocations", "Bearer secret", 200),
        ("secret", "/health", None, 200),
        ("", "/invocations", None, 401),
        ("", "/invocations", "Bearer ", 401),
    ],
)
async def test_every_route_but_health_and_metrics_needs_the_key(
    key, path, given, status, monkeypatch
):
    monkeypatch.setenv("VLLM_API_KEY", key)
    app = RequireKey(Starlette(routes=[Route("/{any:path}", lambda _: Response())]))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        headers = {"authorization": given} if given else {}
        assert (await client.get(f"http://vllm{path}", headers=headers)).status_code == status


def test_another_environment_can_import_the_guard_and_sends_no_statistics(monkeypatch, tmp_path):
    monkeypatch.setattr(connect, "find_vllm", lambda: sys.executable)
    monkeypatch.setenv("PYTHONPATH", "/the/users/own")
    program = connect.vllm_program("model")
    [flag] = (each for each in program.command if each.startswith("--middleware="))
    module, name = flag.partition("=")[2].split(".")
    command = [sys.executable, "-S", "-c", f"from {module} import {name}"]
    subprocess.run(command, env=program.environment, cwd=tmp_path, check=True)
    assert program.environment["PYTHONPATH"].startswith(f"/the/users/own{os.pathsep}")
    assert program.environment["VLLM_NO_USAGE_STATS"] == "1"


@pytest.mark.engines
def test_a_real_vllm_that_the_gateway_starts_generates_only_for_it():
    path = f"{servers.installed('vllm/bin')}{os.pathsep}{os.environ['PATH']}"
    flags = "--engine", "vllm", "--", *servers.VLLM_ON_A_CPU, "--max-model-len", 256
    environment = os.environ | servers.VLLM_ENVIRONMENT | {"PATH": path}
    with Service("serve", models.small(), *flags, env=environment) as service:
        body = {"prompt": "One, two,", "max_tokens": 2}
        assert service.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
        command = psutil.Process(service.process.pid).children()[0].cmdline()
        url = f"http://127.0.0.1:{command[command.index('--port') + 1]}/invocations"
        assert httpx.post(url, json=body, trust_env=False).status_code == 401

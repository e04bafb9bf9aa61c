"""The compose stack without a Docker engine: resolved by Compose itself, and run as processes."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.engine_adapter.servers import started
from tests.support.service import unused_port

ROOT = Path(__file__).parents[2]
PRESETS = {path.stem: path.read_text() for path in sorted(ROOT.glob("deploy/presets/*.env"))}
NO_GPU = ("-f", "docker-compose.yml", "-f", "deploy/cpu.yml")
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
DOCKERFILE = (ROOT / "Dockerfile").read_text()
# What a container has of the machine, where here it has no image and no volume.
_INHERITED = ("PATH", "HOME", "XDG_CACHE_HOME", "TMPDIR")


@functools.cache
def _compose():
    if shutil.which("docker-compose"):
        return ["docker-compose"]
    if shutil.which("docker"):
        plugin = subprocess.run(["docker", "compose", "version"], capture_output=True)
        if plugin.returncode == 0:
            return ["docker", "compose"]
    return None


@functools.cache
def services(dotenv="", *options):
    """What `docker compose OPTIONS up` would start, in a clone whose .env holds `dotenv`."""
    if _compose() is None:
        pytest.skip("Docker Compose is not installed. It needs no engine for these tests.")
    with tempfile.TemporaryDirectory() as clone:
        shutil.copy(ROOT / "docker-compose.yml", clone)
        shutil.copytree(ROOT / "deploy", Path(clone, "deploy"))
        Path(clone, ".env").write_text(dotenv)
        command = [*_compose(), *options, "config", "--format", "json"]
        done = subprocess.run(command, cwd=clone, env=_inherited(), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout.replace(clone, str(ROOT)))["services"]


def command_of(service):
    [entrypoint] = re.findall(r"^ENTRYPOINT (.*)", DOCKERFILE, re.MULTILINE)
    words = [*(service.get("entrypoint") or json.loads(entrypoint)), *service["command"]]
    return [word.replace("$$", "$") for word in words]  # Compose prints each $ escaped


def environment_of(service):
    return {name: value for name, value in service["environment"].items() if value is not None}


def _inherited():
    return {name: os.environ[name] for name in _INHERITED if name in os.environ}


class Stack:
    """Each service gets a port on loopback in place of a host name. Nothing else is changed."""

    def __init__(self, services, machine):
        self.services = services
        self.servers = {}
        self._ports = {name: unused_port() for name in services}
        self._machine = _inherited() | {"PATH": PATH, "OMP_NUM_THREADS": "1"} | machine

    def passes_health_check(self, name):
        _, *probe = self.services[name]["healthcheck"]["test"]
        probe = [self._moved(name, word) for word in probe]
        return subprocess.run(probe, env=self._machine, capture_output=True).returncode == 0

    def start(self, name):
        service = self.services[name]
        command = [self._moved(name, word) for word in command_of(service)]
        own = {key: self._moved(name, value) for key, value in environment_of(service).items()}
        return started(name, command, self._ports[name], self._machine | own)

    def _moved(self, name, text):
        own = self._ports[name]
        for host, port in [*self._ports.items(), ("127.0.0.1", own)]:
            text = text.replace(f"{host}:8000", f"127.0.0.1:{port}")
        return {"0.0.0.0": "127.0.0.1", "8000": str(own)}.get(text, text)


@contextmanager
def up(services, **machine):
    """All at once, as Compose starts them. `machine` is the environment that an image would set."""
    stack = Stack(services, machine)
    with ExitStack() as exits:
        with ThreadPoolExecutor() as threads:
            servers = threads.map(lambda name: exits.enter_context(stack.start(name)), services)
        stack.servers = dict(zip(services, servers, strict=True))
        yield stack

"""Engines as child processes, and the `--engine` values that are refused."""

import asyncio
import json
import os
import re
import signal
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from engine_adapter.adapters.base import Adapter
from engine_adapter.adapters.vllm import Vllm
from engine_adapter.children import child as process
from engine_adapter.errors import EngineUnavailable, StartupError
from engine_adapter.pool import replica
from engine_adapter.pool.connect import vllm_program
from engine_adapter.protocol import Description
from gateway.models.opening import open_checkpoint, open_pool
from gateway.settings import BackendSettings
from tests.engine_adapter.legs import outcome, until
from tests.support.checkpoints import SMALL_MODEL

pytestmark = pytest.mark.anyio

ROOT = Path(__file__).parents[3]
DONE = ([4, 5, 6], "stop")
GATEWAY = """
import asyncio, signal, sys
from engine_adapter.pool.connect import connect

async def main():
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, lambda: print("drains", flush=True))
    unused = {"vocabulary": None, "markers": {}, "api_key": None}
    await connect(["vllm"], model=sys.argv[1], stall_timeout=9, **unused)
    print("ready", flush=True)
    await asyncio.Event().wait()

asyncio.run(main())
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The stand-in's folder. It is on the path as `vllm`."""
    command = tmp_path / "vllm"
    command.write_text(
        f'#!/bin/sh\nexec "{sys.executable}" -m tests.engine_adapter.stand_in "$@"\n'
    )
    command.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(replica, "CHECK_INTERVAL_DOWN", 0.05)
    monkeypatch.setattr(process, "FIRST_DELAY", 0.01)
    (tmp_path / "starts").touch()
    return tmp_path


def starts(folder):
    return [json.loads(line) for line in (folder / "starts").read_text().split("\n")[:-1]]


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def gone(start):
    await until(lambda: not any(map(alive, start["pids"])))


async def test_a_child_serves_on_loopback_behind_a_key_and_ends_with_the_pool(pool_of, folder):
    pool = await pool_of("vllm", model=str(folder), child_arguments=["--dtype", "half"])
    assert await outcome(pool) == DONE
    [start], [(spec, key)] = starts(folder), pool.addresses()
    url = httpx.URL(spec.removeprefix("vllm="))
    place = ["--host", "127.0.0.1", "--port", str(url.port)]
    flags = ["--enable-scale-out", "--scheduling-policy=priority"]
    flags.append("--middleware=burstgate_guard.RequireKey")
    assert start["argv"] == ["serve", str(folder), *flags, *place, "--dtype", "half"]
    async with httpx.AsyncClient(base_url=url, trust_env=False) as client:
        assert (await client.get("/v1/models")).status_code == 401 and len(key) > 32
    await pool.aclose()
    await gone(start)


async def test_a_child_that_has_no_grammars_is_warned_of_and_its_name_is_not(
    pool_of, folder, monkeypatch, caplog
):
    """As with an old llama-server, which names one of Ollama's models by its blob."""
    describe = Vllm.describe

    async def describe_as_old(adapter):
        await describe(adapter)
        return Description("blobs/sha256-1f", grammar=False)

    monkeypatch.setattr(Vllm, "describe", describe_as_old)
    await pool_of("vllm", model=str(folder))
    assert caplog.text.count("cannot enforce grammars") == 1 and "sha256" not in caplog.text


async def test_a_child_that_exits_at_start_is_an_error_and_is_heard(pool_of, folder, capfd):
    (folder / "crash").touch()
    with pytest.raises(StartupError, match="exited with status 1 before it was ready"):
        await pool_of("vllm", model=str(folder))
    assert "cannot load its model" in capfd.readouterr().err
    await gone(*starts(folder))


async def test_a_killed_child_is_restarted_with_growing_delays(pool_of, folder, caplog):
    pool = await pool_of("vllm", model=str(folder))
    (folder / "crash").touch()
    os.kill(starts(folder)[0]["pids"][0], signal.SIGKILL)
    await gone(starts(folder)[0])
    assert isinstance((await outcome(pool))[1], EngineUnavailable)
    await until(lambda: caplog.text.count("Restarting") >= 3)
    (folder / "crash").unlink()
    await until(lambda: pool.health() == [True])
    assert await outcome(pool) == DONE
    assert re.findall(r"it in (\S+) s", caplog.text)[:3] == ["0.01", "0.02", "0.04"]
    assert "SIGKILL" in caplog.text


async def test_a_child_that_stops_answering_is_replaced(pool_of, folder, monkeypatch):
    pool = await pool_of("vllm", model=str(folder))
    monkeypatch.setattr(replica, "CHECK_TIMEOUT", 0.1)
    monkeypatch.setattr(process, "HUNG_SECONDS", 0.1)
    os.kill(starts(folder)[0]["pids"][0], signal.SIGSTOP)
    await gone(starts(folder)[0])
    monkeypatch.setattr(replica, "CHECK_TIMEOUT", 60)
    monkeypatch.setattr(process, "HUNG_SECONDS", 60)
    await until(lambda: pool.health() == [True])
    assert await outcome(pool) == DONE


async def test_a_healthy_child_whose_scheduler_is_stuck_is_replaced(
    pool_of, folder, monkeypatch, caplog
):
    async def stuck(_):
        await asyncio.Event().wait()

    monkeypatch.setattr(replica, "CHECK_INTERVAL_UP", 0.05)
    monkeypatch.setattr(Adapter, "ping_scheduler", stuck)
    await pool_of("vllm", model=str(folder), stall_timeout=0.1)
    await until(lambda: len(starts(folder)) > 1)
    assert "has been stuck for 0.1 s" in caplog.text


async def test_cancelling_the_start_ends_every_child(pool_of, folder):
    (folder / "slow").touch()
    starting = asyncio.create_task(pool_of("vllm", "vllm", model=str(folder)))
    await until(lambda: len(starts(folder)) == 2)
    starting.cancel()
    await asyncio.wait([starting])
    for start in starts(folder):
        assert not alive(start["pids"][0])
        await gone(start)


async def test_a_child_survives_ctrl_c_but_not_a_killed_gateway(folder):
    (folder / "stubborn").touch()
    gateway = await asyncio.create_subprocess_exec(
        sys.executable, "-c", GATEWAY, folder, stdout=-1, start_new_session=True
    )
    try:
        assert await gateway.stdout.readline() == b"ready\n"
        os.killpg(gateway.pid, signal.SIGINT)  # as a terminal does
        assert await gateway.stdout.readline() == b"drains\n"
        [start] = starts(folder)
        assert all(alive(pid) and os.getpgid(pid) != gateway.pid for pid in start["pids"])
    finally:
        gateway.kill()
    await gone(start)
    await gateway.wait()


@pytest.mark.parametrize(
    ("specs", "options", "words"),
    [
        ([], {}, "No engine"),
        (["tgi=http://127.0.0.1:1"], {}, "Unknown engine 'tgi="),
        (["http://127.0.0.1:1"], {}, "KIND=URL"),
        (["sglang"], {}, "cannot start sglang"),
        (["vllm="], {}, "needs a URL"),
        (["vllm=localhost:8000"], {}, "needs a URL"),
        (["vllm=http://127.0.0.1:99999"], {}, "needs a URL"),
        (["vllm=http://127.0.0.1:port"], {}, "needs a URL"),
        (["vllm=http://127.0.0.1:1?key=hunter2"], {}, "needs a URL"),
        (["vllm=http://me:hunter2@127.0.0.1:1"], {}, "--engine-api-key"),
        (["vllm=http://127.0.0.1:1"], {"api_key": "hunter2\n"}, "printable"),
        (["vllm"], {"child_arguments": ["--port=1"]}, "own engine's --port"),
        (["vllm", "vllm=nowhere"], {}, "needs a URL"),
    ],
)
async def test_a_bad_setting_is_one_line_and_starts_nothing(pool_of, folder, specs, options, words):
    with pytest.raises(StartupError) as refusal:
        await pool_of(*specs, model=str(folder), **options)
    assert words in str(refusal.value) and not re.search("\n|hunter2", str(refusal.value))
    assert not starts(folder)


@pytest.mark.parametrize(
    ("version", "cache"), [(None, "0"), ("0.32.0+cpu", "0"), ("0.34.1", "0"), ("0.35.0", None)]
)
def test_a_vllm_caches_grammars_only_if_that_is_known_to_be_sound(
    tmp_path, monkeypatch, version, cache
):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/vllm").touch(0o755)
    if version:
        about = tmp_path / f"lib/python3.12/site-packages/vllm-{version}.dist-info"
        about.mkdir(parents=True)
        (about / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert vllm_program("model").environment.get("VLLM_XGRAMMAR_CACHE_MB") == cache


def test_a_revision_reaches_a_child(folder, monkeypatch):
    monkeypatch.setenv("BURSTGATE_REVISION", "main")
    settings = BackendSettings(model=SMALL_MODEL, engine=["vllm"])

    async def start():
        await (await open_pool(settings, str(folder), open_checkpoint(settings)[1])).aclose()

    asyncio.run(start())
    assert starts(folder)[0]["argv"][-2:] == ["--revision=main", "--tokenizer-revision=main"]


async def test_a_missing_vllm_is_named(pool_of, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(StartupError, match="needs the vllm command"):
        await pool_of("vllm")


@pytest.mark.parametrize("suffix", ["/", "/v1", "/v1/"])
async def test_a_url_may_end_as_it_would_for_an_openai_client(pool_of, start, suffix):
    assert await (await pool_of(f"vllm={start().url}{suffix}")).healthy()

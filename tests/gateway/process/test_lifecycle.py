"""Starting, stopping and running several workers."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from parsers import Vocabulary
from tests.support.scripted import Script, ScriptedEngine
from tests.support.service import Reply, Service, burstgate, unused_port, wait_until

MODEL = Path(__file__).parents[3] / "demo/model"  # its vocabulary is read in no time
GOOD = Vocabulary.from_file(MODEL / "tokenizer.json").encode("<think>Hm.</think>Dry.<|im_end|>")
FINE = Reply("Hm.", "Dry.", [], "stop")


def serve(engine, *flags, **options):
    return Service("serve", MODEL, "--engine", f"vllm={engine.url}", *flags, **options)


def refusal(*arguments, **options):
    result = burstgate(*arguments, **options)
    assert result.returncode != 0
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["./no-such-model"], "not a folder"),
        (["--format", "klingon"], "Unknown --format"),
        (["--engine", "steam"], "Unknown engine"),
        (["--record", __file__], "not a folder"),
        (["--recover", "-1"], "--recover"),
        (["--engine", "replay=/no/such/tape"], "/no/such/tape"),
        (["--engine", "vllm=http://127.0.0.1:1", "--", "--fast"], "after --"),
    ],
)
def test_a_bad_command_line_gets_one_line(arguments, words):
    model = [MODEL] if arguments[0].startswith("--") else []
    assert words in refusal("serve", "--port", "0", *model, *arguments)


def test_a_port_in_use_gets_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in refusal("serve", "--port", taken.getsockname()[1])


def test_a_bad_variable_is_named():
    assert "BURSTGATE_PORT" in refusal("serve", env={**os.environ, "BURSTGATE_PORT": "eighty"})


def test_a_missing_engine_extra_gets_one_line():
    without_torch = (
        "import sys; sys.modules['torch'] = None; from gateway.commands.cli import main; main()"
    )
    command = [sys.executable, "-c", without_torch, "serve", "--port", "0"]
    result = subprocess.run(command, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert "engine extra" in line


def test_variables_set_what_flags_do_and_a_flag_wins(scripted):
    variables = {"MODEL": str(MODEL), "ENGINE": f"vllm={scripted.url}", "API_KEY": ""}
    variables |= {"SERVED_MODEL_NAME": "mine", "PORT": "1"}
    environment = os.environ | {f"BURSTGATE_{name}": value for name, value in variables.items()}
    with Service("serve", env=environment) as service:
        assert [model.id for model in service.client.models.list()] == ["mine"]
        wait_until(lambda: f"{service.url}/v1/chat/completions" in service.log())
        libraries = [each.path for each in psutil.Process(service.process.pid).memory_maps()]
        assert not any("torch" in path for path in libraries)


def test_by_default_prompts_are_tokenised_by_fastokens_to_the_same_ids(scripted, monkeypatch):
    body = {"messages": [{"role": "user", "content": "Tides at Tromsø 🦦, e\u0301h?  <think>\n"}]}
    with serve(scripted) as plain:
        expected = plain.http.post("/tokenize", json=body).json()["tokens"]
    monkeypatch.delenv("BURSTGATE_TOKENIZER_LIBRARY")
    with serve(scripted) as service:
        assert service.http.post("/tokenize", json=body).json()["tokens"] == expected
        assert "fastokens is not used" not in service.log()


def test_the_gateway_is_alive_before_its_engine_and_ready_after_it():
    port = unused_port()
    engine = f"vllm=http://127.0.0.1:{port}"
    with Service("serve", MODEL, "--engine", engine, ready="/health") as service:
        refused = service.post(stream=True)
        assert (refused.status_code, service.answers("/ready")) == (503, False)
        assert str(port) not in refused.text
        assert service.metric("burstgate_replica_up") == 0
        with ScriptedEngine(port=port) as late:
            late.play(Script(GOOD))
            wait_until(lambda: service.answers("/ready"))
            assert (service.chat(), service.metric("burstgate_replica_up")) == (FINE, 1)


@pytest.mark.parametrize("workers", [1, 2])
def test_shutdown_lets_turns_finish_and_tells_the_rest(scripted, workers):
    gate = threading.Event()
    scripted.play(Script(GOOD, gate=gate), Script(GOOD[:3], end="hang"))
    with (
        serve(scripted, "--drain-timeout", "3", "--workers", workers) as service,
        ThreadPoolExecutor() as pool,
    ):
        replies = []
        for stream in (True, True, False):
            replies.append(pool.submit(service.chat, stream=stream))
            wait_until(lambda: len(scripted.requests) == len(replies))
        family = service.descendants()
        service.process.terminate()
        wait_until(lambda: not service.answers("/ready"))
        gate.set()
        verdicts = [reply.result().verdict for reply in replies]
        assert verdicts == ["stop", "shutting_down", "shutting_down"]
        assert service.process.wait(30) == 0
        assert psutil.wait_procs(family, timeout=30)[1] == []


def test_workers_drain_when_all_are_signalled_and_hurry_at_a_second_signal(scripted):
    gate = threading.Event()
    scripted.play(Script(GOOD, gate=gate), Script(GOOD[:3], end="hang"))
    with (
        serve(scripted, "--drain-timeout", "600", "--workers", "2") as service,
        ThreadPoolExecutor() as pool,
    ):
        replies = []
        for _ in range(2):
            replies.append(pool.submit(service.chat))
            wait_until(lambda: len(scripted.requests) == len(replies))
        workers = workers_of(service)
        service.process.terminate()
        wait_until(lambda: not service.answers("/ready"))
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.terminate()
        gate.set()
        assert replies[0].result() == FINE and not replies[1].done()
        service.process.terminate()
        assert replies[1].result().verdict == "shutting_down"


def test_shutdown_tells_a_client_that_is_still_uploading(scripted):
    with (
        serve(scripted, "--drain-timeout", "0.1") as service,
        socket.create_connection(("127.0.0.1", service.port), timeout=30) as client,
    ):
        client.sendall(b"POST /v1/responses HTTP/1.1\r\nhost: x\r\ncontent-length: 9\r\n\r\n{")
        wait_until(lambda: service.metric("burstgate_requests_running") == 1)
        service.process.terminate()
        assert b"shutting_down" in client.makefile("rb").read()


def test_workers_share_metrics_and_the_limit_and_are_replaced(scripted):
    with (
        serve(scripted, "--workers", "2", "--max-concurrency", "12") as service,
        ThreadPoolExecutor(12) as pool,
    ):
        gate = threading.Event()
        scripted.play(Script(GOOD, gate=gate))
        replies = [pool.submit(service.chat) for _ in range(12)]
        wait_until(lambda: scripted.active == 12)
        assert service.chat().verdict == "overloaded"
        gate.set()
        assert [reply.result() for reply in replies] == [FINE] * 12
        wait_until(lambda: service.metric("burstgate_turns_total") == 12)

        workers = workers_of(service)
        assert len(workers) == 2
        for worker in workers:
            worker.kill()
        wait_until(lambda: service.answers("/ready"), 60)
        assert service.metric("burstgate_turns_total") == 12

        family = service.descendants()
        service.process.kill()
        wait_until(lambda: not any(map(alive, family)))


def workers_of(service):
    return [each for each in service.descendants() if "spawn_main" in str(each.cmdline())]


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

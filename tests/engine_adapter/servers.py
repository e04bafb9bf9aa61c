"""Real engines on loopback: the hosted one, and those that `install_engines.sh` installs."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import psutil
import pytest

from engine_adapter.children import watchdog
from tests.support.packages import CACHE, cached
from tests.support.service import unused_port

INSTALLED = CACHE / "engines"
KEY = "engine-key"
_TLS = httpx.create_ssl_context()  # unused, but httpx would build one for every poll

VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",  # or the first request for logprobs waits for a C++ compiler
    # These two shorten its start: one process fewer, and imports from bytecode.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "PYTHONDONTWRITEBYTECODE": "",
}
_NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 4,
}
VLLM_ON_A_CPU = ["--dtype", "float32", "--enforce-eager", "--kv-cache-memory-bytes", str(128 << 20)]
VLLM_FLAGS = [
    *VLLM_ON_A_CPU,
    *("--enable-prompt-tokens-details", "--scheduling-policy=priority"),
    *("--speculative-config", json.dumps(_NGRAM)),
    *("--structured-outputs-config", json.dumps({"backend": "xgrammar"})),
]
_LAUNCHER = "support/sglang_cpu/launch.py"
SGLANG_ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}


@dataclass
class Server:
    kind: str
    url: str
    process: subprocess.Popen
    _decoded: dict = field(default_factory=dict)

    @property
    def spec(self):
        return f"{self.kind}={self.url}"

    @property
    def active(self):
        """How many requests it is working on, by its own account."""
        if self.kind == "llamacpp":
            return sum(slot["is_processing"] for slot in self._get("/slots").json())
        if self.kind == "sglang":
            return sum(each["num_running_reqs"] for each in self._get("/v1/loads").json()["loads"])
        names = {"vllm": "vllm:num_requests_running", "hosted": "burstgate_engine_running_requests"}
        return self.metric(names[self.kind])

    @property
    def generated(self):
        """A count that grows by the tokens of each request."""
        if self.kind == "llamacpp":  # its metrics leave out cancelled requests
            for slot in self._get("/slots").json():
                if "id_task" in slot:
                    self._decoded[slot["id_task"]] = slot["next_token"][0]["n_decoded"]
            return sum(self._decoded.values())
        if self.kind == "sglang":  # its count of finished requests' tokens leaves them out too
            return self.metric("sglang:realtime_tokens_total", 'mode="decode"')
        prefix = {"vllm": "vllm:generation", "hosted": "burstgate_engine_generated"}[self.kind]
        return self.metric(f"{prefix}_tokens_total")

    def metric(self, name, label=""):
        samples = [line.rpartition(" ") for line in self._get("/metrics").text.splitlines()]
        named = [(series, value) for series, _, value in samples if series.split("{")[0] == name]
        values = [float(value) for series, value in named if label in series]
        assert values, f"the engine has no metric {name}"
        return sum(values)

    def processes(self):
        """The engine's own, the one that serves HTTP first."""
        return psutil.Process(self.process.pid).children(recursive=True)

    def signal(self, number):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def answers(self):
        try:
            # SGLang's /health generates a token.
            return self._get("/ready" if self.kind == "sglang" else "/health").is_success
        except httpx.TransportError:
            return False

    def _get(self, path):
        headers = {"authorization": f"Bearer {KEY}"}
        return httpx.get(self.url + path, headers=headers, trust_env=False, verify=_TLS, timeout=60)


@contextmanager
def started(kind, command, port, environment):
    """Under the product's watchdog, so that an interrupted test run leaves no engine behind."""
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            [sys.executable, "-I", watchdog.__file__, *map(str, command)],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=environment,
            start_new_session=True,
        ) as process,
    ):
        server = Server(kind, f"http://127.0.0.1:{port}", process)
        deadline = time.monotonic() + 900
        while not server.answers():
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"{kind} did not start:\n{_tail(log)}")
            time.sleep(0.5)
        yield server
        if process.poll() is not None:  # pytest shows this if a test has failed
            print(f"{kind} ended with status {process.returncode}:\n{_tail(log)}")


def _tail(log):
    log.seek(0)
    return log.read().decode(errors="replace")[-12000:]


def running(kind, command, environment=None):
    port = unused_port()
    place = ["--host", "127.0.0.1", "--port", port, "--api-key", KEY]
    return started(kind, [*command, *place], port, os.environ | (environment or {}))


def installed(program):
    path = INSTALLED / program
    if not path.exists():
        pytest.fail(f"{path} is missing. Run tests/engine_adapter/install_engines.sh.")
    return path


def hosted(model, *flags):
    command = [sys.executable, "-m", "gateway", "engine", model, "--device", "cpu", *flags]
    return running("hosted", command, {"OMP_NUM_THREADS": "1"})


def vllm(model, *flags, grammar_cache_mb=0):
    """This version mixes up the grammars that it caches, so the manual has that cache off."""
    command = [installed("vllm/bin/vllm"), "serve", model, *VLLM_FLAGS, *flags]
    cache = {"VLLM_XGRAMMAR_CACHE_MB": str(grammar_cache_mb)}
    return running("vllm", command, VLLM_ENVIRONMENT | cache)


def sglang(model, context_length, *flags, head=None):
    """With an EAGLE `head` it drafts, and then only decodes greedily."""
    command = [installed("sglang/bin/python"), Path(__file__).parents[1] / _LAUNCHER]
    command += ["--model-path", model, "--context-length", context_length, "--device", "cpu"]
    command += ["--dtype", "float32", "--max-total-tokens", 16 * context_length]
    command += ["--max-running-requests", 12, "--disable-overlap-schedule", "--sleep-on-idle"]
    command += ["--skip-server-warmup", "--enable-metrics"]
    command += ["--attention-backend", "intel_amx" if head else "torch_native"]
    if head:
        command += ["--speculative-algorithm", "EAGLE", "--speculative-draft-model-path", head]
        command += ["--speculative-num-steps", 3, "--speculative-eagle-topk", 1]
        command += ["--speculative-num-draft-tokens", 4]
    return running("sglang", [*command, *flags], SGLANG_ENVIRONMENT)


def gguf(model):
    name = f"{model.name}.gguf"

    def convert(into):
        command = [installed("vllm/bin/python"), installed("converter/convert_hf_to_gguf.py")]
        subprocess.run([*command, model, "--outtype", "f32", "--outfile", into / name], check=True)

    return cached(f"engines/gguf/{model.name}", convert) / name


def llama_server():
    """LLAMA_SERVER in the environment names another build than the installed one."""
    return Path(os.environ.get("LLAMA_SERVER") or installed("llama.cpp/bin/llama-server"))


def llama_cpp(model, context_length, slots=2):
    """`model` is a checkpoint's folder, or a GGUF."""
    path = model if model.is_file() else gguf(model)
    command = [llama_server(), "--model", path, "--offline", "--threads", 1]
    command += ["--parallel", slots, "--ctx-size", slots * context_length]
    command += ["--spec-type", "ngram-simple"]
    command += ["--spec-ngram-simple-size-n", 3, "--spec-ngram-simple-size-m", 6]
    return running("llamacpp", command)


def llama_cpp_router(folder, context_length):
    """One server for every GGUF in a folder. It loads each when it is first asked for."""
    command = [llama_server(), "--models-dir", folder, "--offline", "--threads", 1]
    return running("llamacpp", [*command, "--parallel", 1, "--ctx-size", context_length])

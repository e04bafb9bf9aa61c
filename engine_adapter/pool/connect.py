"""Builds a `Pool` from `--engine` values, and starts the engines that run as child processes.

    pool = await connect(["vllm"], model=..., vocabulary=..., markers=..., ...)
    ...
    await pool.aclose()

With several workers, the parent calls `connect`, and keeps its event loop running to supervise the
children. It gives each worker `pool.addresses()`, which includes the keys. A worker passes those to
`attach`, and gets a pool that starts nothing. A child keeps its address across restarts.
"""

import asyncio
import importlib.metadata
import os
import secrets
import shutil
import socket
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from engine_adapter.adapters.base import Adapter, is_before
from engine_adapter.adapters.hosted import HostedAdapter
from engine_adapter.adapters.link import Link
from engine_adapter.adapters.llamacpp import LlamaCpp
from engine_adapter.adapters.sglang import Sglang
from engine_adapter.adapters.vllm import SOUND_GRAMMAR_CACHE, Vllm
from engine_adapter.children.child import Child
from engine_adapter.children.for_vllm import burstgate_guard
from engine_adapter.errors import StartupError
from engine_adapter.pool.discovery import FIRST_CHECK_WAIT, PREFIX, Discovery
from engine_adapter.pool.pool import Address, Pool
from engine_adapter.pool.replica import Replica
from engine_adapter.protocol import Codec

ADAPTERS: dict[str, Callable[[Link, Codec, str], Adapter]] = {
    "hosted": HostedAdapter,
    "vllm": Vllm,
    "sglang": Sglang,
    "llamacpp": LlamaCpp,
}
CHILDREN = ("hosted", "vllm", "llamacpp")
# A rejected draft is costly on a CPU, so drafts are shorter than llama.cpp's default of 48 tokens.
LLAMA_FLAGS = {
    "--spec-type": "ngram-simple",
    "--spec-ngram-simple-size-n": "8",
    "--spec-ngram-simple-size-m": "16",
    "--log-verbosity": "2",  # warnings and errors
}


@dataclass(frozen=True, slots=True)
class Program:
    """How to run a child engine. The command has to accept `--host` and `--port`."""

    command: Sequence[str]
    key_variable: str  # not a flag, because any user of the machine can read a command line
    environment: Mapping[str, str] = field(default_factory=dict)  # added to this process's


def find_vllm() -> str | None:
    # The gateway's environment may hold vLLM without having been activated.
    return shutil.which("vllm", path=Path(sys.executable).parent) or shutil.which("vllm")


def find_llama_server() -> str:
    if (program := shutil.which("llama-server")) is None:
        raise StartupError(
            "A GGUF runs on llama-server, which is not on the PATH. Get it with brew install "
            "llama.cpp, or from https://github.com/ggml-org/llama.cpp/releases."
        )
    return program


def _llama_program(arguments: Sequence[str]) -> Program:
    """`arguments` are added later. They name the model, and may replace any of `LLAMA_FLAGS`."""
    flags = [each for pair in LLAMA_FLAGS.items() if pair[0] not in arguments for each in pair]
    return Program([find_llama_server(), "--no-webui", "--metrics", *flags], "LLAMA_API_KEY")


def vllm_program(model: str) -> Program:
    if (vllm := find_vllm()) is None:
        raise StartupError(
            "--engine vllm needs the vllm command. Install vLLM, or use --engine vllm=URL."
        )
    guard = Path(burstgate_guard.__file__)
    paths = filter(None, (os.environ.get("PYTHONPATH"), str(guard.parent)))
    environment = {"PYTHONPATH": os.pathsep.join(paths), "VLLM_NO_USAGE_STATS": "1"}
    if not _can_cache_grammars(Path(vllm)):
        environment["VLLM_XGRAMMAR_CACHE_MB"] = "0"
    # vLLM ignores `priority` by default. With this policy, equal priorities still go in order.
    flags = ["--enable-scale-out", "--scheduling-policy=priority"]
    flags.append(f"--middleware={guard.stem}.{burstgate_guard.RequireKey.__name__}")
    return Program([vllm, "serve", model, *flags], "VLLM_API_KEY", environment)


def _can_cache_grammars(command: Path) -> bool:
    """Whether this vLLM is known to have a sound grammar cache, by its installed metadata.

    `vllm --version` would tell too, but it imports torch first.
    """
    places = [str(path) for path in command.resolve().parents[1].glob("lib/python*/*-packages")]
    found = [each.version for each in importlib.metadata.distributions(name="vllm", path=places)]
    return bool(found) and not any(is_before(each, SOUND_GRAMMAR_CACHE) for each in found)


async def connect(
    specs: Sequence[str],
    *,
    model: str,
    vocabulary: Codec,
    markers: Mapping[str, int],
    api_key: str | None,
    stall_timeout: float,
    hosted: Program | None = None,
    child_arguments: Sequence[str] = (),
) -> Pool:
    """Returns once every child answers. An engine given by URL may still be down.

    `markers` are the tokens, by their text, for which an engine must have the same ids.
    Raises `StartupError` for a bad spec, or a child that exits before it has answered.
    """
    if not specs:
        raise StartupError("No engine is given. Use --engine hosted, or --engine KIND=URL.")
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise StartupError("--engine-api-key must be printable ASCII, with no line break.")
    # Check every spec before any process starts.
    remotes = {spec: parse_spec(spec) for spec in specs if spec not in CHILDREN}
    programs = {
        spec: _program(spec, model, child_arguments, hosted) for spec in specs if spec in CHILDREN
    }
    ports = iter(_free_ports(sum(spec in CHILDREN for spec in specs)))
    replicas: list[Replica | Discovery] = []
    for spec in specs:
        if spec in remotes:
            kind, url = remotes[spec]
            replicas.append(_remote(kind, url, api_key, vocabulary, model, markers, reports=True))
        else:
            program, port, key = programs[spec], next(ports), secrets.token_urlsafe(32)
            environment = {**os.environ, **program.environment, program.key_variable: key}
            command = [*program.command, "--host", "127.0.0.1", "--port", str(port)]
            adapter = ADAPTERS[spec](Link(f"http://127.0.0.1:{port}", key), vocabulary, model)
            child = Child(spec, [*command, *child_arguments], environment)
            replicas.append(Replica(spec, adapter, None, reports=True, child=child))
    return await _start(replicas, stall_timeout)


async def attach(
    addresses: Iterable[Address],
    *,
    model: str,
    vocabulary: Codec,
    markers: Mapping[str, int] | None,
    stall_timeout: float,
) -> Pool:
    """A pool over another process's engines. That process logs the warnings about them.

    With no `markers`, no engine is turned away for its tokenizer.
    """
    replicas = []
    for spec, key in addresses:
        kind, _, url = spec.partition("=")
        replicas.append(_remote(kind, url, key, vocabulary, model, markers, reports=False))
    return await _start(replicas, stall_timeout)


def _remote(
    kind: str,
    url: str,
    key: str | None,
    vocabulary: Codec,
    model: str,
    markers: Mapping[str, int] | None,
    *,
    reports: bool,
) -> Replica | Discovery:
    def replica_at(url: str) -> Replica:
        adapter = ADAPTERS[kind](Link(url, key), vocabulary, model)
        return Replica(kind, adapter, markers, reports=reports)

    if url.startswith(PREFIX):
        return Discovery(kind, url.removeprefix(PREFIX), key, replica_at)
    return replica_at(url)


async def _start(members: Sequence[Replica | Discovery], stall_timeout: float) -> Pool:
    pool = Pool(members, stall_timeout)
    replicas = [each for each in members if isinstance(each, Replica)]
    starts = [asyncio.create_task(each.child.started()) for each in replicas if each.child]
    starts += [asyncio.create_task(each.found()) for each in members if isinstance(each, Discovery)]
    try:
        await asyncio.gather(*starts)
        if replicas:
            await asyncio.wait([each.check() for each in replicas], timeout=FIRST_CHECK_WAIT)
    except BaseException:
        for start in starts:
            start.cancel()
        await pool.aclose()
        raise
    return pool


def parse_spec(spec: str) -> tuple[str, str]:
    """The kind and the URL of `KIND=URL`. Raises `StartupError`."""
    kind, equals, address = spec.partition("=")
    if "@" in spec:  # not echoed, since it may hold a password
        raise StartupError("An --engine URL cannot hold credentials. Use --engine-api-key.")
    if kind not in ADAPTERS:
        raise StartupError(
            f"Unknown engine {spec!r}. Use auto, {', '.join(CHILDREN)}, replay=PATH, "
            f"or KIND=URL where KIND is one of {', '.join(ADAPTERS)}."
        )
    if not equals:
        raise StartupError(f"burstgate cannot start {kind}. Start it, and use --engine {kind}=URL.")
    prefix = PREFIX if address.startswith(PREFIX) else ""
    try:
        url = httpx.URL(address.removeprefix(prefix))
        valid = url.scheme in ("http", "https") and url.host and 0 < (url.port or 80) < 1 << 16
    except (httpx.InvalidURL, UnicodeError):
        valid = False
    if not valid or url.query or url.fragment or "%" in url.host:
        raise StartupError(f"--engine {kind}= needs a URL such as http://127.0.0.1:8001.")
    # Accept a trailing /v1, which OpenAI clients' URLs have.
    return kind, prefix + str(url).rstrip("/").removesuffix("/v1")


def _program(kind: str, model: str, arguments: Sequence[str], hosted: Program | None) -> Program:
    for argument in arguments:
        if (flag := argument.partition("=")[0]) in ("--host", "--port", "--api-key"):
            raise StartupError(
                f"The gateway sets its own engine's {flag}. To choose it, start the engine "
                f"yourself and use --engine {kind}=URL."
            )
    if kind == "vllm":
        return vllm_program(model)
    if kind == "llamacpp":
        return _llama_program(arguments)
    assert hosted, "whoever asks for a hosted child says how it is run"
    return hosted


def _free_ports(count: int) -> list[int]:
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports

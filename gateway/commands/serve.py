"""`burstgate serve`: take the port, bring up the models, and run the workers."""

import asyncio
import contextlib
import ipaddress
import json
import logging
import shlex
import socket
from collections.abc import Sequence

import uvloop

from engine_adapter.errors import StartupError
from gateway.models.checkpoint import Checkpoint
from gateway.models.entries import ModelEntry, model_entries
from gateway.models.opening import (
    open_checkpoint,
    open_pool,
    replay_path,
    settle_engine,
    speed_up_tokenizer,
)
from gateway.models.registry import Registry
from gateway.models.served import ModelBackend
from gateway.process.supervisor import Workers
from gateway.process.worker import Server, listen, on_signals
from gateway.settings import Settings
from gateway.store.opening import prepared_store
from gateway.tapes.backend import ReplayBackend
from gateway.tapes.kept import private_folder
from gateway.tapes.recorder import make_folder
from gateway.telemetry.tracing import open_tracer

log = logging.getLogger("burstgate")


def serve(settings: Settings, passed_on: Sequence[str]) -> None:
    with listen(settings) as listener, prepared_store(settings) as settings:
        if not settings.api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            log.warning("Listening on %s with no --api-key: anybody may call.", settings.host)
        if tracer := open_tracer():  # to warn of bad OTEL_ variables before an engine loads
            tracer.close()
        entries = model_entries(settings, passed_on)
        if (tapes := replay_path(entries[0].settings)) is None:
            if settings.record:
                make_folder(settings.record)
            models = [_load(entry, entries) for entry in entries]
            if settings.workers == 1:  # otherwise each worker loads its own
                for _, checkpoint in models:
                    speed_up_tokenizer(checkpoint, settings)
            # A signal came while an engine loaded.
            with contextlib.suppress(asyncio.CancelledError):
                uvloop.run(_serve_models(settings, models, listener))
        elif settings.workers > 1 or settings.record:
            raise StartupError("A replay runs in one worker, and is not recorded again.")
        else:
            registry = Registry([ReplayBackend(tapes, settings)], [entries[0].aliases])
            uvloop.run(_serve_replay(settings, registry, listener))


def _load(entry: ModelEntry, entries: Sequence[ModelEntry]) -> tuple[ModelEntry, Checkpoint]:
    with entry.blamed():
        model, checkpoint = open_checkpoint(entry.settings)
        settled, choice = settle_engine(entry, checkpoint, entries)
    if choice:
        choice.announce(model)
    return settled, checkpoint


async def _serve_replay(settings: Settings, registry: Registry, listener: socket.socket) -> None:
    with private_folder(settings.keep_failed) as failures:
        await _run(Server(settings, registry, failures), settings, registry, listener)


async def _serve_models(
    settings: Settings, models: Sequence[tuple[ModelEntry, Checkpoint]], listener: socket.socket
) -> None:
    async with contextlib.AsyncExitStack() as pools:
        backends, opened = [], []
        # Start engines one at a time, since each sizes its cache by the memory that is free.
        for entry, checkpoint in models:
            starting = asyncio.create_task(
                open_pool(entry.settings, checkpoint.name, checkpoint, entry.engine_arguments)
            )
            on_signals(starting.cancel)
            with entry.blamed():
                pool = await starting
            pools.push_async_callback(pool.aclose)
            backends.append(ModelBackend(checkpoint, pool, entry.settings))
            opened.append((entry, pool.addresses()))
        registry = Registry(backends, [entry.aliases for entry, _ in models])
        failures = pools.enter_context(private_folder(settings.keep_failed))
        # Build a server even if workers will run, so that its errors stop the start.
        server: Server | Workers = Server(settings, registry, failures)
        if settings.workers > 1:
            server = Workers(settings, opened, failures)
        await _run(server, settings, registry, listener)


async def _run(
    server: Server | Workers, settings: Settings, registry: Registry, listener: socket.socket
) -> None:
    on_signals(server.stop)
    announcing = asyncio.create_task(_announce(settings, registry, listener))
    try:
        await server.run(listener)
    finally:
        announcing.cancel()


async def _announce(settings: Settings, registry: Registry, listener: socket.socket) -> None:
    address, port = listener.getsockname()[:2]
    if not await registry.ready():
        log.info("Listening on port %d, and waiting for an engine to answer.", port)
        while not await registry.ready():  # noqa: ASYNC110 (the pool offers no event)
            await asyncio.sleep(1)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    key = ' -H "Authorization: Bearer YOUR_KEY"' if settings.api_key else ""
    models = ", ".join(f"{backend.name} ({backend.format})" for backend in registry.backends)
    named = {"model": registry.backends[0].name} if settings.models else {}
    body = {**named, "stream": True, "messages": [{"role": "user", "content": "Hello!"}]}
    print(
        f"burstgate is serving {models} at {url}/v1\n"
        f"Open {url} for the playground, or try:\n\n"
        f"  curl -N {url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {shlex.quote(json.dumps(body))}\n",
        flush=True,
    )

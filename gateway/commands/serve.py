"""`burstgate serve`: take the port, bring up the backend, and run the workers."""

import asyncio
import contextlib
import ipaddress
import logging
import socket
from collections.abc import Sequence

import uvloop

from engine_adapter.errors import StartupError
from gateway.models.checkpoint import Checkpoint
from gateway.models.opening import open_checkpoint, open_pool, replay_path
from gateway.models.served import Backend, ModelBackend
from gateway.process.supervisor import Workers
from gateway.process.worker import Server, listen, on_signals
from gateway.settings import Settings
from gateway.tapes.backend import ReplayBackend
from gateway.tapes.recorder import make_folder

log = logging.getLogger("burstgate")


def serve(settings: Settings, passed_on: Sequence[str]) -> None:
    with listen(settings) as listener:
        if not settings.api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            log.warning("Listening on %s with no --api-key: anybody may call.", settings.host)
        if (tapes := replay_path(settings)) is None:
            if settings.record:
                make_folder(settings.record)
            model, checkpoint = open_checkpoint(settings)
            with contextlib.suppress(asyncio.CancelledError):  # a signal, while an engine loaded
                uvloop.run(_serve_model(settings, model, checkpoint, passed_on, listener))
        elif settings.workers > 1 or settings.record:
            raise StartupError("A replay runs in one worker, and is not recorded again.")
        else:
            uvloop.run(_serve_replay(settings, ReplayBackend(tapes, settings), listener))


async def _serve_replay(settings: Settings, backend: Backend, listener: socket.socket) -> None:
    await _run(Server(settings, backend), settings, backend, listener)


async def _serve_model(
    settings: Settings,
    model: str,
    checkpoint: Checkpoint,
    passed_on: Sequence[str],
    listener: socket.socket,
) -> None:
    starting = asyncio.create_task(open_pool(settings, model, checkpoint, passed_on))
    on_signals(starting.cancel)
    async with contextlib.aclosing(await starting) as pool:
        backend = ModelBackend(checkpoint, pool, settings)
        server: Server | Workers = Server(settings, backend)  # refuses what the workers would
        if settings.workers > 1:
            server = Workers(settings.model_copy(update={"model": model}), pool.addresses())
        await _run(server, settings, backend, listener)


async def _run(
    server: Server | Workers, settings: Settings, backend: Backend, listener: socket.socket
) -> None:
    on_signals(server.stop)
    announcing = asyncio.create_task(_announce(settings, backend, listener))
    try:
        await server.run(listener)
    finally:
        announcing.cancel()


async def _announce(settings: Settings, backend: Backend, listener: socket.socket) -> None:
    address, port = listener.getsockname()[:2]
    if not await backend.ready():
        log.info("Listening on port %d, and waiting for an engine to answer.", port)
        while not await backend.ready():  # noqa: ASYNC110 (the pool offers no event)
            await asyncio.sleep(1)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    key = ' -H "Authorization: Bearer YOUR_KEY"' if settings.api_key else ""
    print(
        f"burstgate is serving {backend.name} ({backend.format}) at {url}/v1\n"
        f"Open {url} for the playground, or try:\n\n"
        f"  curl -N {url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\\n"
        """    -d '{"stream": true, "messages": [{"role": "user", "content": "Hello!"}]}'\n""",
        flush=True,
    )

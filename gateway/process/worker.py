"""One gateway process: it serves its models on a socket until a signal, and then drains."""

import asyncio
import contextlib
import ctypes
import gc
import signal
import socket
import sys
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import uvicorn
from sse_starlette.sse import AppStatus

from engine_adapter.errors import StartupError
from gateway.http.account import Sinks
from gateway.http.admission import Admission, Quota
from gateway.http.app import create_app
from gateway.http.body import Bodies
from gateway.http.connection import KEEP_ALIVE, bounded_connection
from gateway.http.endpoint import Gateway
from gateway.models.registry import Registry
from gateway.request.images import Decoders
from gateway.settings import Settings
from gateway.store.opening import database_of
from gateway.store.responses import ResponseStore
from gateway.tapes.kept import KeptTapes
from gateway.tapes.recorder import Recorder
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.tracing import open_tracer
from parsers.prompts.tokeniser import TOKEN_CACHE

BACKLOG = 4096
GIL_SECONDS = 0.001  # the longest that a busy thread can keep the GIL from the event loop
# Garbage collection pauses every stream. With these thresholds, most requests' objects are freed
# before the youngest generation is collected, the second generation stays small, and a full
# collection comes only after about two million new objects.
COLLECTIONS = (10_000, 1, 70)
# For large requests and schema checks, whatever the number of cores: their work holds the GIL, and
# fastokens builds tables in each thread that it meets.
THREADS = 6
LAST_EVENTS = 5  # seconds, after the drain, for clients to read their errors


def listen(settings: Settings) -> socket.socket:
    """Bind the port before anything slow is loaded. Early clients wait in its backlog."""
    host, port = settings.host, settings.port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise StartupError(f"Cannot listen on {host}, port {port}: {reason}.") from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # The kernel drops a client that stops reading, so sends need no timer.
        milliseconds = int(settings.client_timeout * 1000)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listener


def on_signals(handler: Callable[[], object]) -> None:
    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, handler)


class Server:
    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        failures: Path | None,
        counts: Sequence[MutableSequence[int]] | None = None,
        worker: int = 0,
    ) -> None:
        """`failures` is the folder for failed turns' tapes. `counts` holds the running requests of
        each worker: first in total, and then for each model."""
        backends = registry.backends
        in_all, *by_model = counts or [[0] for _ in range(1 + len(backends))]
        self._settings = settings
        # A request takes a slot before its model is known, so there are enough for all models.
        slots = sum(backend.settings.max_concurrency for backend in backends)
        self._admission = Admission(slots, in_all, worker)
        room = max(settings.max_total_body_bytes, settings.max_body_bytes) // len(backends)
        self._quotas = {
            backend.name: Quota(backend.name, backend.settings.max_concurrency, room, its, worker)
            for backend, its in zip(backends, by_model, strict=True)
        }
        TOKEN_CACHE.resize(settings.prompt_cache_bytes)
        self._stopping = asyncio.Event()
        self._sinks = sinks = Sinks(
            Metrics(backends, self._running),
            open_tracer(quiet=True),  # `serve` has warned, once for all workers
            KeptTapes(failures, settings.keep_failed, [*self._quotas]) if failures else None,
            Recorder(settings.record, settings) if settings.record else None,
        )
        self._decoders = decoders = Decoders()
        bodies = Bodies(settings)
        database = database_of(settings)
        self._store = store = ResponseStore(database, settings) if database else None
        app = create_app(
            Gateway(
                settings, registry, self._admission, bodies, self._quotas, sinks, decoders, store
            )
        )
        self._http = _Uvicorn(
            uvicorn.Config(
                app,
                http=bounded_connection(settings.client_timeout, sinks.metrics),
                lifespan="off",
                ws="none",
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                backlog=BACKLOG,
                timeout_keep_alive=KEEP_ALIVE,
                timeout_graceful_shutdown=LAST_EVENTS,
            )
        )

    def drain(self) -> None:
        self._stopping.set()

    def stop(self) -> None:
        """Start the drain, or cut it short if it has begun."""
        if self._stopping.is_set():
            self._admission.close()
        self._stopping.set()

    async def run(self, listener: socket.socket) -> None:
        # Left to itself, sse-starlette ends streams at shutdown as if they were complete.
        AppStatus.disable_automatic_graceful_drain()  # type: ignore[no-untyped-call]
        gc.freeze()  # keep the vocabulary out of full collections
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)  # glibc would keep the hundreds of megabytes that loading a tokenizer has freed
        gc.set_threshold(*COLLECTIONS)
        sys.setswitchinterval(GIL_SECONDS)
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS))
        draining = asyncio.create_task(self._drain())
        try:
            await self._http.serve([listener])
        finally:
            draining.cancel()
            self._sinks.close()
            if self._store:
                self._store.close()
            await self._decoders.aclose()

    def _running(self) -> dict[str | None, int]:
        """Running requests by model. Those whose bodies are still being read are under None."""
        running: dict[str | None, int] = {name: q.running() for name, q in self._quotas.items()}
        running[None] = max(self._admission.running() - sum(running.values()), 0)
        return running

    async def _drain(self) -> None:
        await self._stopping.wait()
        await self._admission.drain(self._settings.drain_timeout)
        self._http.should_exit = True


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to `Server`, which keeps the port open while it drains, for `/ready`."""
        yield

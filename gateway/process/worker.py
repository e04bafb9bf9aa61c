"""One gateway process: it serves a backend on a socket until a signal, and then drains."""

import asyncio
import contextlib
import gc
import signal
import socket
from collections.abc import Callable, Iterator, MutableSequence

import uvicorn
from sse_starlette.sse import AppStatus

from engine_adapter.errors import StartupError
from gateway.http.admission import Admission
from gateway.http.app import create_app
from gateway.http.connection import KEEP_ALIVE, bounded_connection
from gateway.http.endpoint import Gateway
from gateway.http.metrics import Metrics
from gateway.models.served import Backend
from gateway.settings import Settings
from gateway.tapes.recorder import Recorder

BACKLOG = 4096
LAST_FRAMES = 5  # seconds, after the drain, for clients to read their errors


def listen(settings: Settings) -> socket.socket:
    """Take the port before anything slow is loaded. Early clients wait in its backlog."""
    host, port = settings.host, settings.port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise StartupError(f"Cannot listen on {host}, port {port}: {reason}.") from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # The kernel then drops a client that stops reading, at no cost to each send.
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
        backend: Backend,
        counts: MutableSequence[int] | None = None,
        worker: int = 0,
    ) -> None:
        self._settings = settings
        self._admission = Admission(settings.max_concurrency, counts or [0], worker)
        self._stopping = asyncio.Event()
        self._recorder = None
        if settings.record is not None:
            self._recorder = Recorder(
                settings.record,
                model=backend.name,
                engine=", ".join(sorted({spec.partition("=")[0] for spec in settings.engine})),
                with_prompts=settings.record_prompts,
            )
        metrics = Metrics(backend.health, self._admission.running)
        app = create_app(Gateway(settings, backend, self._admission, metrics, self._recorder))
        self._http = _Uvicorn(
            uvicorn.Config(
                app,
                http=bounded_connection(settings.client_timeout),
                lifespan="off",
                ws="none",
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                backlog=BACKLOG,
                timeout_keep_alive=KEEP_ALIVE,
                timeout_graceful_shutdown=LAST_FRAMES,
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
        gc.freeze()  # or every full collection would walk the vocabulary
        draining = asyncio.create_task(self._drain())
        try:
            await self._http.serve([listener])
        finally:
            draining.cancel()
            if self._recorder is not None:
                self._recorder.close()

    async def _drain(self) -> None:
        await self._stopping.wait()
        await self._admission.drain(self._settings.drain_timeout)
        self._http.should_exit = True


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are ours: the port stays open during the drain, so `/ready` can say no."""
        yield

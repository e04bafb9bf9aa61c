"""The engine's process. The main thread steps, and a second one serves HTTP.

If either thread ends, so does the process, so that whatever supervises it can start it again.
"""

import gc
import ipaddress
import logging
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import transformers
import uvicorn

from engine_adapter import batched
from engine_adapter.errors import EngineFailed, StartupError
from engine_adapter.hosted import startup
from engine_adapter.hosted.options import EngineOptions
from engine_adapter.hosted.server import wire
from engine_adapter.hosted.server.routes import create_app

log = logging.getLogger("burstgate.engine")

_IDLE_SECONDS = 0.1  # between checks for a shutdown
_KEEP_ALIVE_SECONDS = 600  # longer than a client's, so that the client is the one to hang up


def serve(options: EngineOptions) -> None:
    """Serve until SIGTERM or SIGINT. Raises `StartupError` if the engine cannot start."""
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.enable_progress_bar()  # type: ignore[no-untyped-call]
    with (
        suppress(KeyboardInterrupt),
        _on_signal(signal.default_int_handler),
        _bind(options) as listener,
        startup.start(options) as hosted,
    ):
        gc.freeze()  # a full collection over torch and the model would stall a step
        try:
            _run(hosted, options, listener)
        finally:
            gc.unfreeze()


def _run(hosted: startup.Hosted, options: EngineOptions, listener: socket.socket) -> None:
    with _port_errors(options):
        listener.listen()
    config = uvicorn.Config(
        create_app(hosted, options),
        log_config=None,
        log_level="error",
        access_log=False,
        lifespan="off",
        ws="websockets-sansio",
        ws_max_size=batched.MAX_MESSAGE_BYTES,
        ws_per_message_deflate=False,
        ws_ping_timeout=None,  # a paused gateway keeps its legs, and pings find one that is gone
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=2,
    )
    server = uvicorn.Server(config)
    http = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    stopping = threading.Event()
    with _on_signal(lambda *_: stopping.set()):
        http.start()
        try:
            while not stopping.is_set():
                if not http.is_alive():
                    raise EngineFailed("the engine's HTTP server has died")
                hosted.engine.step(_IDLE_SECONDS)
        finally:
            server.should_exit = True
            while http.is_alive():  # requests can arrive until the server has closed
                hosted.engine.fail_all(wire.Refusal("the engine is stopping", status=503))
                http.join(_IDLE_SECONDS)


@contextmanager
def _on_signal(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextmanager
def _bind(options: EngineOptions) -> Iterator[socket.socket]:
    """Claim the port before the long load. Connections are refused until the engine is ready."""
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    with socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with _port_errors(options):
            listener.bind((options.host, options.port))
        if not options.api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            log.warning("Listening on %s with no --api-key: anybody may call.", options.host)
        yield listener


@contextmanager
def _port_errors(options: EngineOptions) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise StartupError(
            f"cannot listen on {options.host} port {options.port}: {reason.lower()}"
        ) from error

"""`--workers`: several gateway processes on one socket, in front of the same engines.

The parent supervises the engines and the workers, and serves nothing. Workers share their request
counts through memory, and their metrics and failed turns through files.
"""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import signal
import socket
import tempfile
from collections.abc import MutableSequence, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TypeAlias, cast

import uvloop

from engine_adapter.pool.connect import attach
from engine_adapter.pool.pool import Address
from gateway.models.entries import ModelEntry
from gateway.models.opening import checkpoint_of, speed_up_tokenizer
from gateway.models.registry import Registry
from gateway.models.served import ModelBackend
from gateway.process.prepare import prepare_process
from gateway.process.worker import Server
from gateway.settings import Settings
from gateway.telemetry.metrics import SHARED_FOLDER

log = logging.getLogger("burstgate")

RESTART_DELAY = 1.0

Opened: TypeAlias = tuple[ModelEntry, Sequence[Address]]
"""A model, and the engines that the parent has found or started for it."""


class Workers:
    def __init__(self, settings: Settings, models: Sequence[Opened], failures: Path | None) -> None:
        self._settings = settings
        self._models = models
        self._failures = failures
        self._context = multiprocessing.get_context("spawn")
        self._counts = [
            cast(MutableSequence[int], self._context.RawArray("q", settings.workers))
            for _ in range(1 + len(models))
        ]
        self._running: dict[int, BaseProcess] = {}
        self._stopping = False

    def stop(self) -> None:
        # The first signal starts a drain, and a second cuts it short. The second is sent as
        # SIGUSR1, because a worker may also get the first SIGTERM directly, through its group.
        number = signal.SIGUSR1 if self._stopping else signal.SIGTERM
        self._stopping = True
        for process in self._running.values():
            if process.pid and process.is_alive():
                os.kill(process.pid, number)

    async def run(self, listener: socket.socket) -> None:
        with tempfile.TemporaryDirectory(prefix="burstgate-metrics-") as folder:
            os.environ[SHARED_FOLDER] = folder
            workers = range(self._settings.workers)
            await asyncio.gather(*(self._keep_running(worker, listener) for worker in workers))

    async def _keep_running(self, worker: int, listener: socket.socket) -> None:
        while not self._stopping:
            arguments = (
                self._settings,
                self._models,
                self._failures,
                listener,
                self._counts,
                worker,
            )
            process = self._running[worker] = self._context.Process(target=_work, args=arguments)
            process.start()
            await _readable(process.sentinel)
            self._running.pop(worker).join()
            for counts in self._counts:
                counts[worker] = 0
            if not self._stopping:
                log.warning("Worker %d ended with status %s. Restarting.", worker, process.exitcode)
                await asyncio.sleep(RESTART_DELAY)


async def _readable(descriptor: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


def _work(
    settings: Settings,
    models: Sequence[Opened],
    failures: Path | None,
    listener: socket.socket,
    counts: Sequence[MutableSequence[int]],
    worker: int,
) -> None:
    async def serve() -> None:
        async with contextlib.AsyncExitStack() as pools:
            backends = []
            for (entry, addresses), checkpoint in zip(models, checkpoints, strict=True):
                pool = await attach(
                    addresses,
                    model=checkpoint.name,
                    vocabulary=checkpoint.vocabulary,
                    markers=checkpoint.markers,
                    stall_timeout=entry.settings.stall_timeout,
                )
                pools.push_async_callback(pool.aclose)
                backends.append(ModelBackend(checkpoint, pool, entry.settings))
            registry = Registry(backends, [entry.aliases for entry, _ in models])
            server = Server(settings, registry, failures, counts, worker)
            loop = asyncio.get_running_loop()
            loop.add_signal_handler(signal.SIGTERM, server.drain)
            loop.add_signal_handler(signal.SIGUSR1, server.stop)
            orphaned = asyncio.create_task(_readable(parent_gone))
            orphaned.add_done_callback(lambda _: server.drain())
            await server.run(listener)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the parent signals the workers
    prepare_process()
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent_gone = parent.sentinel
    checkpoints = [checkpoint_of(str(entry.settings.model), entry.settings) for entry, _ in models]
    for checkpoint in checkpoints:
        speed_up_tokenizer(checkpoint, settings)
    uvloop.run(serve())

"""Runs an engine as a child process, restarts it with back-off, and ends it with the gateway."""

import asyncio
import logging
import os
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from engine_adapter.children import watchdog
from engine_adapter.errors import StartupError

log = logging.getLogger("burstgate")

FIRST_DELAY, LONGEST_DELAY = 0.5, 30.0
STEADY_SECONDS = 60.0  # after this long in good health, the restart delay is reset
HUNG_SECONDS = 120.0  # a child that has failed health checks this long is restarted


class Child:
    """The child has its own session, so Ctrl-C reaches only the gateway, which drains first."""

    def __init__(self, name: str, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._name = name
        self._command = command
        self._environment = environment
        self._process: asyncio.subprocess.Process | None = None
        self._has_served = False
        # When the present process first and last passed a health check.
        self._first_healthy: float | None = None
        self._last_healthy = 0.0
        self._settled = asyncio.Event()
        self._startup_failure: str | None = None
        self._supervisor = asyncio.create_task(self._supervise())

    async def started(self) -> None:
        """Wait for its first good health check, however long a model takes to download."""
        await self._settled.wait()
        if self._startup_failure:
            raise StartupError(self._startup_failure)

    def note_health(self, up: bool) -> None:
        now = time.monotonic()
        if up:
            self._first_healthy, self._last_healthy = self._first_healthy or now, now
            self._has_served = True
            self._settled.set()
        elif self._first_healthy and now - self._last_healthy > HUNG_SECONDS:
            self.kill("has stopped answering")

    def kill(self, why: str) -> None:
        """End the process so that it restarts, unless it is still starting."""
        if self._first_healthy:
            log.warning("The %s engine %s, and is killed.", self._name, why)
            self._kill()

    async def aclose(self) -> None:
        self._supervisor.cancel()
        await asyncio.wait([self._supervisor])

    async def _supervise(self) -> None:
        delay = FIRST_DELAY
        while True:
            try:
                ending = _in_words(await self._run())
            except OSError as error:
                ending = f"could not be started ({error.strerror})"
            if not self._has_served:
                self._startup_failure = f"The {self._name} engine {ending} before it was ready."
                self._settled.set()
                return
            if self._first_healthy and self._last_healthy - self._first_healthy > STEADY_SECONDS:
                delay = FIRST_DELAY
            log.warning("The %s engine %s. Restarting it in %g s.", self._name, ending, delay)
            await asyncio.sleep(delay)
            delay = min(2 * delay, LONGEST_DELAY)

    async def _run(self) -> int:
        self._first_healthy = None
        self._process = process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", "-S", watchdog.__file__, *self._command),
            stdin=asyncio.subprocess.PIPE,
            env=self._environment,
            start_new_session=True,
        )
        assert process.stdin
        try:
            return await process.wait()
        finally:
            process.stdin.close()  # the watchdog's signal to end the engine
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(process.wait(), watchdog.GRACE + 2)
            finally:
                self._kill()  # a crashed engine's workers would keep its port and its GPU
                self._process = None

    def _kill(self) -> None:
        if self._process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)


def _in_words(status: int) -> str:
    """Describe an exit status. Like a shell, the watchdog reports signal N as 128 + N."""
    number = -status if status < 0 else status - 128
    if number == signal.SIGKILL:
        return "was killed (SIGKILL, which often means that memory ran out)"
    if 0 < number < signal.NSIG:
        return f"was ended by signal {number}"
    return f"exited with status {status}"

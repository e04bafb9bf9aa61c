"""What the pool knows of one engine: whether it is up, how busy it is, and how it has behaved."""

import asyncio
import logging
import time

from engine_adapter.adapters.base import Adapter
from engine_adapter.adapters.identity import mismatch
from engine_adapter.adapters.stream import SHAPE_FAULTS
from engine_adapter.children.child import Child
from engine_adapter.errors import EngineError, EngineFailed, EngineStalled, EngineUnavailable
from engine_adapter.pool.affinity import RecentPrompts
from engine_adapter.protocol import Description

log = logging.getLogger("burstgate")

CHECK_INTERVAL_UP = 2.0
CHECK_INTERVAL_DOWN = 0.5
CHECK_TIMEOUT = 5.0
CHECK_REUSE = 0.1  # /ready is open to all, and must not be a way to flood the engines
FIRST_REST, LONGEST_REST = 2.0, 60.0  # how long a replica is avoided after it fails a leg


class Replica:
    def __init__(
        self, kind: str, adapter: Adapter, model: str | None, child: Child | None = None
    ) -> None:
        """`model` is the gateway's, to compare with the engine's. None skips that report."""
        self.name = f"{kind}={adapter.link.url}"
        self.adapter = adapter
        self.child = child
        self.description: Description | None = None
        self.up = False
        self.trouble: EngineError | None = None  # why it is not up, once that is known
        self.load = 0  # legs in flight
        self.heard = 0  # reads that brought tokens, for any leg
        self.chosen_at = self.failed_at = 0.0
        self.recent = RecentPrompts()
        self._model = model
        self._heard_at_stall = -1
        self._rest = 0.0
        self._rest_until = self._checked_at = 0.0
        self._check: asyncio.Task[bool] | None = None

    @property
    def wedged(self) -> bool:
        """It has stalled and said nothing since. A hung engine can still pass health checks."""
        return self.heard == self._heard_at_stall

    @property
    def avoided(self) -> bool:
        """After its rest, a wedged replica is trusted with one leg at a time."""
        return time.monotonic() < self._rest_until or (self.wedged and self.load > 0)

    def note_failure(self, error: EngineError) -> None:
        self.failed_at = now = time.monotonic()
        if now >= self._rest_until:  # legs that fail together are one failure
            self._rest = min(2 * self._rest or FIRST_REST, LONGEST_REST)
        self._rest_until = now + self._rest
        if isinstance(error, EngineStalled):
            if not self.wedged:
                log.warning("The engine %s has stalled.", self.name)
            self._heard_at_stall = self.heard
        self._checked_at = 0.0
        self.check()

    def note_success(self) -> None:
        if time.monotonic() >= self._rest_until:
            self._rest = 0.0

    def check(self) -> asyncio.Task[bool]:
        """A fresh health check, shared by all who ask. Nobody but `aclose` may cancel it."""
        stale = time.monotonic() - self._checked_at > CHECK_REUSE or not self.up
        if self._check is None or (self._check.done() and stale):
            self._check = asyncio.create_task(self._run_check())
        return self._check

    async def monitor(self) -> None:
        while True:
            await asyncio.shield(self.check())
            await asyncio.sleep(CHECK_INTERVAL_UP if self.up else CHECK_INTERVAL_DOWN)

    async def aclose(self) -> None:
        if self._check:
            self._check.cancel()
            await asyncio.wait([self._check])
        await self.adapter.link.aclose()
        if self.child:
            await self.child.aclose()

    async def _run_check(self) -> bool:
        heard = self.heard
        try:
            async with asyncio.timeout(CHECK_TIMEOUT):
                description = await self.adapter.describe()
        except TimeoutError:
            if self.heard == heard:  # an engine that sends tokens is only busy
                self._eject(EngineUnavailable("The engine does not answer health checks."))
        except EngineError as error:
            self._eject(error)
        except SHAPE_FAULTS:
            self._eject(EngineFailed("The engine's account of itself cannot be read."))
        else:
            await self._admit(description)
        if self.child:
            self.child.note_health(self.up)
        self._checked_at = time.monotonic()
        return self.up

    def _eject(self, trouble: EngineError) -> None:
        if self.up:
            log.warning("The engine %s is ejected. %s", self.name, trouble)
        elif self.child is None and str(trouble) != str(self.trouble):
            log.warning("Waiting for the engine %s. %s", self.name, trouble)
        self.up, self.trouble = False, trouble
        self.recent.clear()

    async def _admit(self, description: Description) -> None:
        known, self.description = self.description, description
        if description != known and self._model is not None and self.child is None:
            await self._report(description, self._model)
        if not self.up and self.trouble and (known or self.child is None):
            log.info("The engine %s %s.", self.name, "has returned" if known else "is up")
        self.up, self.trouble = True, None

    async def _report(self, description: Description, model: str) -> None:
        if not description.grammar:
            log.warning("The engine %s cannot enforce grammars, and is sent none.", self.name)
        try:
            async with asyncio.timeout(CHECK_TIMEOUT):
                finding = await mismatch(self.adapter, description.model, model)
        except TimeoutError:
            return
        if finding:
            log.warning("The engine %s %s", self.name, finding)

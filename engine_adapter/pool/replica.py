"""What the pool knows of one engine: whether it is up, how busy it is, and how it has behaved."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from engine_adapter.adapters.base import Adapter
from engine_adapter.adapters.identity import compare_tokenizers, same_name
from engine_adapter.adapters.stream import SHAPE_FAULTS
from engine_adapter.children.child import Child
from engine_adapter.errors import EngineError, EngineFailed, EngineStalled, EngineUnavailable
from engine_adapter.pool.affinity import RecentPrompts
from engine_adapter.protocol import Description

log = logging.getLogger("burstgate")

CHECK_INTERVAL_UP = 2.0
CHECK_INTERVAL_DOWN = 0.5
CHECK_TIMEOUT = 5.0
CHECK_REUSE = 0.1  # seconds; /ready needs no key, and must not be a way to flood the engines
FIRST_REST, LONGEST_REST = 2.0, 60.0  # how long a replica is avoided after it fails a leg


@dataclass(eq=False, slots=True)
class Rank:
    """One copy of the model in a replica, with its own queue and prefix cache."""

    number: int | None = None  # None if the replica has only one
    load: int = 0  # legs in flight
    chosen_at: float = 0.0
    recent: RecentPrompts = field(default_factory=RecentPrompts)


class Replica:
    def __init__(
        self,
        kind: str,
        adapter: Adapter,
        markers: Mapping[str, int] | None,
        *,
        reports: bool = False,
        child: Child | None = None,
    ) -> None:
        """With no `markers`, the tokenizer is not checked.

        With `reports`, the log is warned of what the engine lacks, or of a doubtful model name.
        """
        self.name = f"{kind}={adapter.link.address}"
        self.adapter = adapter
        self.child = child
        self.description: Description | None = None
        self.known_loras = set[str]()  # every adapter that it has ever listed
        self.up = False
        self.trouble: EngineError | None = None  # why it is not up, once that is known
        self.load = 0  # legs in flight
        self.heard = 0  # reads that brought tokens, for any leg
        self.failed_at = 0.0
        self.ranks = [Rank()]
        self._markers = markers
        self._reports = reports
        self._difference: str | None = None  # how its tokenizer differs, until a check agrees
        self._reported: list[str] = []
        self._heard_at_stall = -1
        self._rest = 0.0
        self._rest_until = self._checked_at = 0.0
        self._closed = False
        self._check: asyncio.Task[bool] | None = None

    @property
    def images(self) -> int:
        return self.description.images if self.description else 0

    @property
    def loras(self) -> frozenset[str]:
        return self.description.loras if self.description else frozenset()

    @property
    def stalled(self) -> bool:
        """Whether it has sent no token since a stall. A hung engine can pass health checks."""
        return self.heard == self._heard_at_stall

    @property
    def avoided(self) -> bool:
        """Whether it is resting after a failure. A stalled replica then gets one leg at a time."""
        return time.monotonic() < self._rest_until or (self.stalled and self.load > 0)

    def note_failure(self, error: EngineError) -> None:
        self.failed_at = now = time.monotonic()
        if now >= self._rest_until:  # legs that fail together are one failure
            self._rest = min(2 * self._rest or FIRST_REST, LONGEST_REST)
        self._rest_until = now + self._rest
        if isinstance(error, EngineStalled):
            if not self.stalled:
                log.warning("The engine %s has stalled.", self.name)
            self._heard_at_stall = self.heard
        self._checked_at = 0.0
        self.check()

    def note_success(self) -> None:
        if time.monotonic() >= self._rest_until:
            self._rest = 0.0

    def check(self) -> asyncio.Task[bool]:
        """A recent health check, shared by all callers. Only `aclose` may cancel it."""
        stale = time.monotonic() - self._checked_at > CHECK_REUSE or not self.up
        if self._check is None or (self._check.done() and stale and not self._closed):
            self._check = asyncio.create_task(self._run_check())
        return self._check

    async def refresh(self) -> None:
        """Wait for a health check that begins after this call."""
        if self._check is not None and not self._check.done():
            await asyncio.wait([self._check])
        self._checked_at = 0.0
        await asyncio.wait([self.check()])

    async def verify(self) -> None:
        """Raises `EngineUnavailable` if its tokenizer is known to differ from the gateway's."""
        if self._markers is None:
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(CHECK_TIMEOUT):
                if comparison := await compare_tokenizers(self.adapter, self._markers):
                    self._difference = comparison.difference
        if self._difference:
            self.description = None  # its limits are those of another model
            raise EngineUnavailable(
                f"The engine has another tokenizer than the gateway: {self._difference}. "
                "It gets no requests until both have the same model."
            )

    async def monitor(self) -> None:
        while True:
            await asyncio.shield(self.check())
            await asyncio.sleep(CHECK_INTERVAL_UP if self.up else CHECK_INTERVAL_DOWN)

    async def guard_child(self, child: Child, patience: float) -> None:
        """Restart a child that passes its health checks while its scheduler is stuck."""
        while True:
            await asyncio.sleep(CHECK_INTERVAL_UP)
            try:
                with suppress(EngineError):  # the health checks report those
                    async with asyncio.timeout(patience):
                        await self.adapter.ping_scheduler()
            except TimeoutError:
                child.kill(f"has been stuck for {patience:g} s, which is the --stall-timeout")

    async def aclose(self) -> None:
        self._closed = True
        if self._check:
            self._check.cancel()
            await asyncio.wait([self._check])
        await self.adapter.aclose()
        if self.child:
            await self.child.aclose()

    async def _run_check(self) -> bool:
        heard = self.heard
        try:
            async with asyncio.timeout(CHECK_TIMEOUT):
                description = await self.adapter.describe()
            await self.verify()  # each time, since a restart can fall between two checks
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
        for rank in self.ranks:
            rank.recent.clear()

    async def _admit(self, description: Description) -> None:
        known, self.description = self.description, description
        self.known_loras |= description.loras
        if (count := description.ranks) != len(self.ranks):
            self.ranks = [Rank(number) for number in range(count)] if count > 1 else [Rank()]
        if self._reports and (description != known or not self.up):
            await self._report(description)
        if not self.up and self.trouble and (known or self.child is None):
            log.info("The engine %s %s.", self.name, "has returned" if known else "is up")
        self.up, self.trouble = True, None

    async def _report(self, description: Description) -> None:
        findings = []
        if not description.grammar:
            findings.append("cannot enforce grammars, and is sent none.")
        if self.child is None:  # the gateway itself chose a child's model and flags
            findings += await self._doubts(description)
        for finding in findings:
            if finding not in self._reported:
                log.warning("The engine %s %s", self.name, finding)
        self._reported = findings

    async def _doubts(self, description: Description) -> list[str]:
        """What may be wrong with an engine that somebody else has set up."""
        findings = []
        if description.model and not same_name(description.model, self.adapter.model):
            findings.append(
                f"serves {description.model!r}, but the gateway's tokenizer is that of "
                f"{self.adapter.model!r}. Make sure that these are the same model."
            )
        with suppress(TimeoutError, EngineError, *SHAPE_FAULTS):
            async with asyncio.timeout(CHECK_TIMEOUT):
                if caveat := await self.adapter.caveat():
                    findings.append(caveat)
        return findings

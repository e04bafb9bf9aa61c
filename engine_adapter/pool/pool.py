"""Several replicas as one `Engine`. The pool chooses a replica for each leg, and detects stalls.

One task detects the stalls of all legs. A leg notes when it starts waiting for the engine, and that
task counts its own ticks from then. So a read needs no timer, and neither a slow consumer nor a
pause of the gateway counts as the engine's silence.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeAlias

from engine_adapter.adapters.base import refuse_unsupported
from engine_adapter.adapters.link import read_body
from engine_adapter.adapters.stream import Stream
from engine_adapter.errors import (
    EngineBusy,
    EngineError,
    EngineRefused,
    EngineStalled,
    EngineUnavailable,
)
from engine_adapter.pool.affinity import as_cached, prefixes
from engine_adapter.pool.discovery import Discovery
from engine_adapter.pool.replica import CHECK_TIMEOUT, Rank, Replica
from engine_adapter.protocol import (
    ANY_NUMBER,
    Burst,
    Description,
    Failure,
    Leg,
    Listener,
    always_wake,
)

MAX_QUEUE_SECONDS = 1800.0  # the longest wait for a first token, even from a healthy engine
REFRESH_WAIT = 1.0

# A replica that has less of the prompt cached counts as one leg busier, plus one for every
# COLD_TOKENS_PER_LEG tokens that it lacks.
COLD_TOKENS_PER_LEG = 1024
MAX_COLD_LEGS = 16

_NO_ADDRESS = "The engine's name has no address."
_NOT_BEGUN = "The engine did not begin to answer in time."

Address: TypeAlias = tuple[str, str | None]
"""An engine as `KIND=URL`, and its key."""


@dataclass(eq=False, slots=True)
class _Wait:
    """A leg on a replica, and how long it has waited for tokens."""

    replica: Replica
    listener: Listener
    queue: asyncio.Timeout | None = None  # set until the first burst; expiring it ends that wait
    stream: Stream | None = None
    silence: float | None = 0.0  # seconds waited; None while the consumer is not reading
    queued: float = 0.0

    def hear(self, bursts: list[Burst]) -> bool:
        self.replica.heard += 1
        self.silence = 0.0
        return self.listener(bursts) or self.queue is not None


class Pool:
    """Made by `connect`, inside the event loop that will use it."""

    def __init__(self, members: Sequence[Replica | Discovery], stall_timeout: float) -> None:
        """There is a member for each `--engine`."""
        self._members = members
        self._stall_timeout = stall_timeout
        self._waits: set[_Wait] = set()
        self._tasks = [asyncio.create_task(member.monitor()) for member in members]
        self._tasks.append(asyncio.create_task(self._detect_stalls()))
        self._tasks += [
            asyncio.create_task(replica.guard_child(replica.child, stall_timeout))
            for replica in self._replicas
            if replica.child
        ]

    @property
    def _replicas(self) -> list[Replica]:
        return [
            replica
            for member in self._members
            for replica in (member.replicas.values() if isinstance(member, Discovery) else [member])
        ]

    @property
    def loras(self) -> frozenset[str]:
        """The LoRA adapters that any replica has."""
        return frozenset().union(*(replica.loras for replica in self._replicas))

    @property
    def description(self) -> Description:
        """What all replicas have in common, as of their last health checks."""
        known = [each.description for each in self._replicas if each.description]
        lengths = [each.context_length for each in known if each.context_length]
        return Description(
            model=next((each.model for each in known if each.model), None),
            context_length=min(lengths, default=None),
            grammar=all(each.grammar for each in known),
            unsupported=dict(pair for each in known for pair in each.unsupported.items()),
            images=min((each.images for each in known), default=ANY_NUMBER),
            image_tag=max((each.image_tag for each in known), default=""),
        )

    @property
    def trouble(self) -> str | None:
        """Why no replica is up, if none is."""
        if not (replicas := self._replicas):
            return _NO_ADDRESS
        return None if any(self.health()) else str(replicas[0].trouble or "No engine answers.")

    def has_listed(self, lora: str) -> bool:
        """Whether any replica, present or past, has listed this adapter."""
        return any(lora in member.known_loras for member in self._members)

    def health(self) -> list[bool]:
        """Whether each replica passed its last check, in the order of the `--engine` flags."""
        return [replica.up for replica in self._replicas]

    def health_by_label(self) -> dict[str, bool]:
        """Health by metric label: the number of the `--engine` flag, and `@ADDRESS` under DNS."""
        health = {}
        for number, member in enumerate(self._members):
            if isinstance(member, Replica):
                health[str(number)] = member.up
            else:
                found = {f"{number}@{at}": replica.up for at, replica in member.replicas.items()}
                health |= found or {str(number): False}
        return health

    def addresses(self, *, resolved: bool = False) -> list[Address]:
        """The engines, for `attach`. With `resolved`, a DNS name is replaced by its addresses."""
        addresses: list[Address] = []
        for member in self._members:
            if isinstance(member, Replica):
                addresses.append((member.name, member.adapter.link.key))
            else:
                names = [replica.name for replica in member.replicas.values()] if resolved else []
                addresses += [(name, member.key) for name in names or [member.name]]
        return addresses

    async def refresh(self) -> None:
        """Bring `loras` up to date, if the engines answer soon."""
        replicas = [replica for replica in self._replicas if replica.up] or self._replicas
        with suppress(TimeoutError):
            async with asyncio.timeout(REFRESH_WAIT):
                await asyncio.gather(*(replica.refresh() for replica in replicas))

    async def describe(self) -> Description:
        if replicas := self._replicas:
            await asyncio.wait([replica.check() for replica in replicas])
        if trouble := self.trouble:
            raise EngineUnavailable(trouble)
        return self.description

    async def healthy(self) -> bool:
        checks = {replica.check() for replica in self._replicas}
        while checks:
            done, checks = await asyncio.wait(checks, return_when=asyncio.FIRST_COMPLETED)
            if any(not check.cancelled() and check.result() for check in done):
                return True
        return False

    async def exposition(self, number: int) -> str:
        """A child's own Prometheus metrics, or nothing if it does not answer."""
        child = self._members[number]
        assert isinstance(child, Replica)
        with suppress(EngineError, TimeoutError):
            async with asyncio.timeout(CHECK_TIMEOUT):
                response = await child.adapter.link.send("/metrics")
                body = await read_body(response)
                return body.decode() if response.is_success else ""
        return ""

    async def generate(
        self, leg: Leg, listener: Listener = always_wake
    ) -> AsyncGenerator[list[Burst], None]:
        refuse_unsupported(leg.sampling, self.description.unsupported)
        if not (untried := self._able(leg)):
            raise EngineUnavailable("No engine has this LoRA adapter." if leg.lora else _NO_ADDRESS)
        has_choice = len(untried) > 1 or len(untried[0].ranks) > 1
        hashes = prefixes(as_cached(leg)) if has_choice else []
        tried: set[Replica] = set()
        while True:
            replica, rank = _choose(untried, hashes)
            tried.add(replica)
            if rank.number != leg.rank:
                leg = replace(leg, rank=rank.number)
            leg.trail.replica = replica.name
            rank.chosen_at = time.monotonic()
            rank.recent.add(hashes)
            rank.load += 1
            replica.load += 1
            wait = _Wait(replica, listener)
            self._waits.add(wait)
            bursts = None
            try:
                stream, bursts = await _begin(wait, leg)
                while bursts[-1].finish is None:
                    wait.silence = None
                    yield bursts
                    wait.silence = 0.0
                    bursts = await stream.read(wait.hear)
                replica.note_success()
                break
            except EngineRefused:
                raise
            except EngineError as error:
                if not isinstance(error, EngineBusy):
                    replica.note_failure(error)
                untried = [each for each in self._able(leg) if each not in tried]
                if bursts or not untried or not isinstance(error, EngineUnavailable):
                    raise
                # The caller records errors that are raised. This one is retried, so record it here.
                leg.trail.failures.append(Failure(replica.name, *error.for_operator()))
            finally:
                rank.load -= 1
                replica.load -= 1
                self._waits.discard(wait)
                if wait.stream:
                    wait.stream.close()
        yield bursts  # after cleaning up, since many consumers never resume after the finish

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await asyncio.gather(*(member.aclose() for member in self._members))

    def _able(self, leg: Leg) -> list[Replica]:
        """The replicas that can run this leg now. The list may change at any await."""
        return [each for each in self._replicas if leg.lora is None or leg.lora in each.loras]

    async def _detect_stalls(self) -> None:
        tick = min(self._stall_timeout / 4, 1.0)
        while True:
            await asyncio.sleep(tick)
            for wait in self._waits:
                if wait.silence is None:
                    continue
                if wait.queue:
                    wait.queued += tick
                    in_line = wait.replica.up and not wait.replica.stalled
                    if in_line and wait.queued < MAX_QUEUE_SECONDS:
                        wait.silence = 0.0
                        continue
                # Compare before adding, since the wait began partway through a tick.
                if wait.silence < self._stall_timeout:
                    wait.silence += tick
                    continue
                wait.silence = None
                if wait.stream:
                    silent = f"The engine was silent for {self._stall_timeout:g} seconds."
                    wait.stream.interrupt(EngineStalled(_NOT_BEGUN if wait.queue else silent))
                elif wait.queue:
                    wait.queue.reschedule(0)


async def _begin(wait: _Wait, leg: Leg) -> tuple[Stream, list[Burst]]:
    try:
        async with asyncio.timeout(None) as wait.queue:
            if not wait.replica.up:  # it may have restarted with another model
                await wait.replica.verify()
            # Some engines without vision would ignore the images and answer anyway.
            if leg.images and len(leg.images) > wait.replica.images:
                raise EngineUnavailable("The engine is not known to take so many images.")
            wait.stream = await wait.replica.adapter.open(leg)
            return wait.stream, await wait.stream.read(wait.hear)
    except TimeoutError:
        raise EngineStalled(_NOT_BEGUN) from None
    finally:
        wait.queue = None


def _choose(replicas: Sequence[Replica], hashes: Sequence[int]) -> tuple[Replica, Rank]:
    """The least loaded rank among healthy replicas, counting a cold cache as load.

    If none is healthy, the replica that failed longest ago is tried, even if it is down. That is
    cheap, and it may have come back since its last health check.
    """
    good = [replica for replica in replicas if replica.up and not replica.avoided]
    if not good:
        good = [min(replicas, key=lambda each: (not each.up, each.failed_at, each.load))]
    ranks = {rank: replica for replica in good for rank in replica.ranks}
    cold = _cold_costs(rank.recent.shared_tokens(hashes) for rank in ranks)
    costs = dict(zip(ranks, cold, strict=True))
    best = min(ranks, key=lambda rank: (rank.load + costs[rank], rank.chosen_at))
    return ranks[best], best


def _cold_costs(shared_tokens: Iterable[int]) -> list[float]:
    shared = list(shared_tokens)
    missing = (max(shared) - tokens for tokens in shared)
    return [tokens and min(1 + tokens / COLD_TOKENS_PER_LEG, MAX_COLD_LEGS) for tokens in missing]

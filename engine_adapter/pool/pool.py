"""Replicas behind one `Engine`: which of them gets a leg, and when its silence is a stall.

One watchdog serves every leg. A leg only marks that it has begun to wait, and the watchdog counts
its own ticks against that mark. So a read costs no timer, a slow consumer is never blamed on the
engine, and neither is a pause of the gateway itself.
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
from engine_adapter.protocol import ANY_NUMBER, Burst, Description, Failure, Leg

MAX_QUEUE_SECONDS = 1800.0  # the longest wait for a first token, even from a healthy engine
REFRESH_WAIT = 1.0

# A colder cache counts as one more leg of load, and another for every so many tokens.
COLD_TOKENS_PER_LEG = 1024
MAX_COLD_LEGS = 16

_NO_ADDRESS = "The engine's name has no address."

Address: TypeAlias = tuple[str, str | None]
"""An engine as `KIND=URL`, and its key."""


@dataclass(eq=False, slots=True)
class _Watch:
    """One leg on one replica, as the watchdog sees it."""

    replica: Replica
    queue: asyncio.Timeout | None = None  # set until the first burst; expiring it ends that wait
    stream: Stream | None = None
    silence: float | None = 0.0  # seconds waited; None while the consumer is not reading
    queued: float = 0.0


class Pool:
    """Made by `connect`, inside the event loop that will use it."""

    def __init__(self, members: Sequence[Replica | Discovery], stall_timeout: float) -> None:
        """There is a member for each `--engine`."""
        self._members = members
        self._stall_timeout = stall_timeout
        self._watches: set[_Watch] = set()
        self._tasks = [asyncio.create_task(member.monitor()) for member in members]
        self._tasks.append(asyncio.create_task(self._watchdog()))

    @property
    def _replicas(self) -> list[Replica]:
        return [
            replica
            for member in self._members
            for replica in (member.replicas.values() if isinstance(member, Discovery) else [member])
        ]

    @property
    def loras(self) -> frozenset[str]:
        """Those that some replica has."""
        return frozenset().union(*(replica.loras for replica in self._replicas))

    @property
    def description(self) -> Description:
        """What holds for every replica, as last heard. It is empty until one has answered."""
        known = [each.description for each in self._replicas if each.description]
        lengths = [each.context_length for each in known if each.context_length]
        return Description(
            model=next((each.model for each in known if each.model), None),
            context_length=min(lengths, default=None),
            grammar=all(each.grammar for each in known),
            unsupported=dict(pair for each in known for pair in each.unsupported.items()),
            pictures=min((each.pictures for each in known), default=ANY_NUMBER),
            picture_tag=max((each.picture_tag for each in known), default=""),
        )

    @property
    def trouble(self) -> str | None:
        """Why no replica is up, if none is."""
        if not (replicas := self._replicas):
            return _NO_ADDRESS
        return None if any(self.health()) else str(replicas[0].trouble or "No engine answers.")

    def has_listed(self, lora: str) -> bool:
        """Whether any replica ever has, be it one that is gone."""
        return any(lora in member.known_loras for member in self._members)

    def health(self) -> list[bool]:
        """Whether each replica passed its last check, in the order of the `--engine` flags."""
        return [replica.up for replica in self._replicas]

    def health_by_label(self) -> dict[str, bool]:
        """A replica's label is its flag's number, and then its address if a name led to it."""
        health = {}
        for number, member in enumerate(self._members):
            if isinstance(member, Replica):
                health[str(number)] = member.up
            else:
                found = {f"{number}@{at}": replica.up for at, replica in member.replicas.items()}
                health |= found or {str(number): False}
        return health

    def addresses(self, *, resolved: bool = False) -> list[Address]:
        """What another process needs to `attach` to the same engines, and to follow their names."""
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

    async def generate(self, leg: Leg) -> AsyncGenerator[list[Burst], None]:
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
            watch = _Watch(replica)
            self._watches.add(watch)
            bursts = None
            try:
                stream, bursts = await _begin(watch, leg)
                while bursts[-1].finish is None:
                    replica.heard += 1
                    watch.silence = None
                    yield bursts
                    watch.silence = 0.0
                    bursts = await stream.read()
                replica.heard += 1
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
                # What is raised is the caller's to note. This it would never hear of.
                leg.trail.failures.append(Failure(replica.name, *error.for_operator()))
            finally:
                rank.load -= 1
                replica.load -= 1
                self._watches.discard(watch)
                if watch.stream:
                    await watch.stream.aclose()
        yield bursts  # with the leg already released, since many consumers stop here

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await asyncio.gather(*(member.aclose() for member in self._members))

    def _able(self, leg: Leg) -> list[Replica]:
        """Replicas come and go, so this holds only until the next wait."""
        return [each for each in self._replicas if leg.lora is None or leg.lora in each.loras]

    async def _watchdog(self) -> None:
        tick = min(self._stall_timeout / 4, 1.0)
        while True:
            await asyncio.sleep(tick)
            for watch in list(self._watches):
                if watch.silence is None or watch not in self._watches:
                    continue
                if watch.queue:
                    watch.queued += tick
                    in_line = watch.replica.up and not watch.replica.wedged
                    if in_line and watch.queued < MAX_QUEUE_SECONDS:
                        watch.silence = 0.0
                        continue
                # Tested before it is added to, since the wait began at some point within a tick.
                if watch.silence < self._stall_timeout:
                    watch.silence += tick
                    continue
                watch.silence = None
                if watch.queue:
                    watch.queue.reschedule(0)
                elif watch.stream:
                    silent = f"The engine was silent for {self._stall_timeout:g} seconds."
                    await watch.stream.interrupt(EngineStalled(silent))


async def _begin(watch: _Watch, leg: Leg) -> tuple[Stream, list[Burst]]:
    try:
        async with asyncio.timeout(None) as watch.queue:
            if not watch.replica.up:  # whatever answers there now may be another model
                await watch.replica.verify()
            # Some engines that cannot see would answer all the same, as if there were no picture.
            if leg.pictures and len(leg.pictures) > watch.replica.pictures:
                raise EngineUnavailable("The engine is not known to take so many pictures.")
            watch.stream = await watch.replica.adapter.open(leg)
            return watch.stream, await watch.stream.read()
    except TimeoutError:
        raise EngineStalled("The engine did not begin to answer in time.") from None
    finally:
        watch.queue = None


def _choose(replicas: Sequence[Replica], hashes: Sequence[int]) -> tuple[Replica, Rank]:
    """The least loaded rank of the replicas in good standing, counting a cold cache as load.

    With none in good standing, the one that failed longest ago. Even one that is down gets its
    try, because that is cheap and it may be back before its next health check.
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

"""`KIND=dns+URL`: keeps one replica for each address that a DNS name resolves to."""

import asyncio
import logging
import socket
from collections.abc import Callable, Collection, Mapping

import httpx

from engine_adapter.pool.replica import Replica

log = logging.getLogger("burstgate")

PREFIX = "dns+"
LOOKUP_INTERVAL = 2.0
LOOKUP_TIMEOUT = 10.0
FIRST_CHECK_WAIT = 2.0  # seconds to wait for a new replica's first health check


async def look_up(name: str) -> Collection[str]:
    """Resolve with the system's resolver, which knows the search domains and /etc/hosts."""
    found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    return {str(address[0]) for *_, address in found}


class Discovery:
    """When an address disappears, its replica gets no new legs, and is closed once it is idle."""

    def __init__(
        self, kind: str, url: str, key: str | None, make: Callable[[str], Replica]
    ) -> None:
        """`make` gives the replica at a URL."""
        self.name = f"{kind}={PREFIX}{url}"
        self.key = key
        # By address. The mapping is replaced and never changed, since other threads read it.
        self.replicas: Mapping[str, Replica] = {}
        self.known_loras = set[str]()  # shared with its replicas, and kept after they go
        self._url = httpx.URL(url)
        self._make = make
        self._monitors: dict[Replica, asyncio.Task[None]] = {}  # includes departing replicas
        self._trouble: str | None = None
        self._looked = asyncio.Event()

    async def found(self) -> None:
        """Returns once the first look-up is over."""
        await self._looked.wait()

    async def monitor(self) -> None:
        while True:
            await self._follow(await self._addresses())
            self._looked.set()
            await asyncio.sleep(LOOKUP_INTERVAL)

    async def aclose(self) -> None:
        await asyncio.gather(*map(self._close, list(self._monitors)))

    async def _addresses(self) -> Collection[str]:
        """The name's addresses. If the look-up fails, those of the replicas that are still up."""
        try:
            async with asyncio.timeout(LOOKUP_TIMEOUT):
                addresses = await look_up(self._url.host)
        except (OSError, UnicodeError) as error:
            trouble = getattr(error, "strerror", None) or str(error) or "No answer came"
            if trouble != self._trouble:
                log.warning("Cannot look up %s: %s.", self._url.host, trouble)
            self._trouble = trouble
            return [address for address, replica in self.replicas.items() if replica.up]
        self._trouble = None
        return addresses

    async def _follow(self, addresses: Collection[str]) -> None:
        checks = []
        for address in sorted(set(addresses) - self.replicas.keys()):
            url = str(self._url.copy_with(host=address)).rstrip("/")
            replica = self._make(f"{url}#{self._url.host}")
            replica.known_loras = self.known_loras
            self.replicas = {**self.replicas, address: replica}
            self._monitors[replica] = asyncio.create_task(replica.monitor())
            checks.append(replica.check())
            log.info("%s has a new address, %s.", self._url.host, address)
        if checks:  # the old ones serve until the new ones can
            await asyncio.wait(checks, timeout=FIRST_CHECK_WAIT)
        for address in self.replicas.keys() - set(addresses):
            log.info("%s no longer has %s, which gets no new turns.", self._url.host, address)
        self.replicas = {at: each for at, each in self.replicas.items() if at in addresses}
        for replica in self._monitors.keys() - set(self.replicas.values()):
            if not replica.load:
                await self._close(replica)

    async def _close(self, replica: Replica) -> None:
        monitor = self._monitors[replica]
        monitor.cancel()
        await asyncio.wait([monitor])
        await replica.aclose()
        self._monitors.pop(replica, None)

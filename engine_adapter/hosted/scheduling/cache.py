"""Who holds which part of the model's memory. Bookkeeping only: the tensors are in the model.

Keys and values live in *blocks* of a fixed number of tokens. A block is free, held by one or more
leases, or idle: held by none, but still findable as part of a prefix. Only a full block of
committed tokens is ever findable, and nothing writes to it again, so sharing needs no copying.

A model with recurrent layers or short sliding windows also needs a *seat* for each sequence, which
holds those layers' state. Such a state cannot be cut back to a prefix, so a prefix is reused only
up to a point where a *snapshot* of the seat was taken.
"""

from array import array
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import blake2b

PADDING_BLOCK = 0  # never leased: padding reads it, or writes to it

# Chat templates end a prompt with a few tokens that the next turn's prompt does not repeat.
_VOLATILE_TAIL = 8


@dataclass(slots=True)
class Lease:
    """One sequence's share of a cache."""

    salt: str | None = None  # it finds only the prefixes that leases with the same salt have left
    blocks: "array[int]" = field(
        default_factory=lambda: array("q")
    )  # it uploads faster than a list
    seat: int | None = None
    computed: int = 0  # leading tokens that the model has in memory, all of them committed
    landmarks: tuple[int, ...] = ()  # lengths at which the seat is worth copying
    latest: bytes | None = None  # the digest of the snapshot that moves along with it
    digests: list[bytes] = field(default_factory=list)  # of the prefix that each full block ends


class Cache:
    def __init__(
        self,
        blocks: int,
        block_size: int,
        seats: int,
        copy_seat: Callable[[int, int], None] | None = None,
        spare_seats: int = 0,
    ) -> None:
        """`copy_seat(source, target)` is given if seats hold anything.

        Snapshots take the seats that no lease holds, and `spare_seats` more.
        """
        self.blocks = blocks
        self.block_size = block_size
        self.seats = seats
        self._copy_seat = copy_seat
        self._free = list(range(blocks, PADDING_BLOCK, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders = [0] * (blocks + 1)
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self._spare_seats = spare_seats
        self._free_seats = list(range(seats + spare_seats))[::-1]
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()

    @property
    def available(self) -> int:
        """Blocks that no lease holds."""
        return len(self._free) + len(self._idle)

    @property
    def available_seats(self) -> int:
        return len(self._free_seats) + len(self._snapshots) - self._spare_seats

    def admit(self, lease: Lease, tokens: list[int], spare: int = 0) -> bool:
        """Give an empty lease room for all of `tokens`, reusing the longest known prefix.

        It does nothing unless `spare` blocks would remain.
        """
        # The last token is always computed again, since its logits are needed.
        known = self._known_blocks(lease, tokens, len(tokens) - 1)
        shared = known
        if self._copy_seat:
            ends = (n for n in range(len(known), 0, -1) if lease.digests[n - 1] in self._snapshots)
            shared = known[: next(ends, 0)]
        needed = self._span(len(tokens)) - sum(self._holders[block] > 0 for block in shared)
        if needed + spare > self.available or not self.available_seats:
            return False

        for block in shared:
            self._idle.pop(block, None)
            self._holders[block] += 1
        lease.blocks = array("q", shared)
        lease.computed = len(shared) * self.block_size
        self.grow(lease, len(tokens))

        snapshot = None
        if self._copy_seat:
            stable = (len(tokens) - _VOLATILE_TAIL) // self.block_size
            # Where this prompt parts from those before it, and where the next turn's will.
            lease.landmarks = (len(known) * self.block_size, stable * self.block_size)
            if shared:
                self._snapshots.move_to_end(digest := lease.digests[len(shared) - 1])
                snapshot = self._snapshots[digest]
        lease.seat = self._take_seat()
        if self._copy_seat and snapshot is not None:
            self._copy_seat(snapshot, lease.seat)
        return True

    def grow(self, lease: Lease, length: int) -> int:
        """Make room for `length` tokens, or as many as fit, and return how many that is."""
        for _ in range(min(self._span(length) - len(lease.blocks), self.available)):
            block = self._free.pop() if self._free else self._evict()
            self._holders[block] = 1
            lease.blocks.append(block)
        return min(length, len(lease.blocks) * self.block_size)

    def advance(self, lease: Lease, tokens: list[int], computed: int) -> None:
        """Record that the model now holds `tokens[:computed]`, and give back what drafts took."""
        first, full = lease.computed // self.block_size, computed // self.block_size
        lease.computed = computed
        self._extend_digests(lease, tokens, full)
        for index in range(first, full):
            block, digest = lease.blocks[index], lease.digests[index]
            if self._block_of.setdefault(digest, block) == block:
                self._digest_of[block] = digest
        self._shrink(lease, self._span(len(tokens)))

    def snapshot(self, lease: Lease, settled: int) -> None:
        """Copy the seat if its last piece has completed a block.

        A seat can go on from any length between that piece's `settled` and its end. A snapshot at
        a landmark stays. Any other replaces the lease's last one, so that the next turn of a
        conversation finds one near the end of this turn's output.
        """
        full = lease.computed // self.block_size
        if not self._copy_seat or lease.seat is None or full * self.block_size < settled:
            return
        if (digest := lease.digests[full - 1]) in self._snapshots:
            return
        if lease.latest and lease.latest in self._snapshots:
            self._free_seats.append(self._snapshots.pop(lease.latest))
        if self._free_seats or self._snapshots:
            self._snapshots[digest] = seat = self._take_seat()
            self._copy_seat(lease.seat, seat)
            lease.latest = None if full * self.block_size in lease.landmarks else digest

    def release(self, lease: Lease) -> None:
        """Empty a lease. It may be empty already, and may be admitted again."""
        self._shrink(lease, 0)
        if lease.seat is not None:
            self._free_seats.append(lease.seat)
        lease.seat, lease.computed = None, 0

    def _span(self, length: int) -> int:
        return -(-length // self.block_size)

    def _extend_digests(self, lease: Lease, tokens: list[int], count: int) -> None:
        for index in range(len(lease.digests), count):
            content = array("i", tokens[index * self.block_size : (index + 1) * self.block_size])
            parent = lease.digests[-1] if lease.digests else _root(lease.salt)
            lease.digests.append(blake2b(parent + content.tobytes(), digest_size=16).digest())

    def _known_blocks(self, lease: Lease, tokens: list[int], length: int) -> list[int]:
        known: list[int] = []
        for index in range(length // self.block_size):
            self._extend_digests(lease, tokens, index + 1)
            if (block := self._block_of.get(lease.digests[index])) is None:
                break
            known.append(block)
        return known

    def _shrink(self, lease: Lease, count: int) -> None:
        # From the end, so that a prefix is evicted after everything that depends on it.
        while len(lease.blocks) > count:
            block = lease.blocks.pop()
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._digest_of:
                    self._idle[block] = None
                else:
                    self._free.append(block)

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._block_of[self._digest_of.pop(block)]
        return block

    def _take_seat(self) -> int:
        if self._free_seats:
            return self._free_seats.pop()
        return self._snapshots.popitem(last=False)[1]


def _root(salt: str | None) -> bytes:
    """What a chain of digests starts from. No salt can spell a block, as `person` differs."""
    return blake2b((salt or "").encode(), digest_size=16, person=b"salt").digest()

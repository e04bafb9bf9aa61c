"""Allocates the model's cache to sequences. This is only bookkeeping: the model has the tensors.

Keys and values live in blocks of a fixed number of tokens. A block is free, in use by one or more
sequences, or idle: unused, but still in the prefix cache. Only full blocks of committed tokens
enter the prefix cache, and they are never written again, so sharing needs no copy.

A model with recurrent layers or short sliding windows also gives each sequence a state slot, for
those layers' state. That state cannot be cut back to a prefix, so a prefix is reused only up to a
point where a snapshot of the slot was taken.
"""

from array import array
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import blake2b

PADDING_BLOCK = 0  # never allocated: padding reads and writes it

# Chat templates end a prompt with a few tokens that the next turn's prompt does not repeat.
_VOLATILE_TAIL = 8


@dataclass(slots=True)
class Allocation:
    """One sequence's blocks and state slot."""

    salt: str | None = None  # prefixes are shared only under the same salt
    blocks: "array[int]" = field(default_factory=lambda: array("q"))  # uploads faster than a list
    state_slot: int | None = None
    computed: int = 0  # how many tokens are in the cache, all committed
    state_checkpoints: tuple[int, ...] = ()  # lengths at which a snapshot is kept
    rolling: bytes | None = None  # the key of the snapshot that its next one will replace
    digests: list[bytes] = field(default_factory=list)  # a hash of each block's prefix


class Cache:
    def __init__(
        self,
        blocks: int,
        block_size: int,
        state_slots: int,
        copy_state: Callable[[int, int], None] | None = None,
        spare_slots: int = 0,
    ) -> None:
        """`copy_state(source, target)` is given only if the model has state to copy.

        Snapshots use `spare_slots`, and any state slots that no sequence is using.
        """
        self.blocks = blocks
        self.block_size = block_size
        self.capacity = blocks * block_size  # in tokens
        self.state_slots = state_slots
        self._copy_state = copy_state
        self._free = list(range(blocks, PADDING_BLOCK, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders = [0] * (blocks + 1)
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}
        self._spare_slots = spare_slots
        self._free_slots = list(range(state_slots + spare_slots))[::-1]
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()

    @property
    def available(self) -> int:
        """The number of blocks that are free or idle."""
        return len(self._free) + len(self._idle)

    @property
    def available_state_slots(self) -> int:
        return len(self._free_slots) + len(self._snapshots) - self._spare_slots

    def admit(self, allocation: Allocation, tokens: list[int], spare: int = 0) -> bool:
        """Allocate room for all of `tokens`, reusing the longest cached prefix.

        Returns False, and changes nothing, unless `spare` blocks would still be available.
        """
        # The last token is always computed again, since its logits are needed.
        known = self._known_blocks(allocation, tokens, len(tokens) - 1)
        shared = known
        if self._copy_state:
            ends = (
                n for n in range(len(known), 0, -1) if allocation.digests[n - 1] in self._snapshots
            )
            shared = known[: next(ends, 0)]
        needed = self._span(len(tokens)) - sum(self._holders[block] > 0 for block in shared)
        if needed + spare > self.available or not self.available_state_slots:
            return False

        for block in shared:
            self._idle.pop(block, None)
            self._holders[block] += 1
        allocation.blocks = array("q", shared)
        allocation.computed = len(shared) * self.block_size
        self.grow(allocation, len(tokens))

        snapshot = None
        if self._copy_state:
            stable = (len(tokens) - _VOLATILE_TAIL) // self.block_size
            # Where this prompt diverges from cached ones, and where the next turn's will.
            allocation.state_checkpoints = (len(known) * self.block_size, stable * self.block_size)
            if shared:
                self._snapshots.move_to_end(digest := allocation.digests[len(shared) - 1])
                snapshot = self._snapshots[digest]
        allocation.state_slot = self._take_slot()
        if self._copy_state and snapshot is not None:
            self._copy_state(snapshot, allocation.state_slot)
        return True

    def grow(self, allocation: Allocation, length: int) -> int:
        """Make room for `length` tokens, or as many as fit, and return how many that is."""
        for _ in range(min(self._span(length) - len(allocation.blocks), self.available)):
            block = self._free.pop() if self._free else self._evict()
            self._holders[block] = 1
            allocation.blocks.append(block)
        return min(length, len(allocation.blocks) * self.block_size)

    def advance(self, allocation: Allocation, tokens: list[int], computed: int) -> None:
        """Record that `tokens[:computed]` are cached, and free rejected drafts' blocks."""
        first, full = allocation.computed // self.block_size, computed // self.block_size
        allocation.computed = computed
        self._extend_digests(allocation, tokens, full)
        for index in range(first, full):
            block, digest = allocation.blocks[index], allocation.digests[index]
            if self._block_of.setdefault(digest, block) == block:
                self._digest_of[block] = digest
        self._shrink(allocation, self._span(len(tokens)))

    def snapshot(self, allocation: Allocation, settled: int) -> None:
        """Take a snapshot of the state slot, if the last pass completed a block.

        A state slot can resume from any length between `settled` and the end of that pass. A
        snapshot at a state checkpoint is kept. Any other replaces the sequence's previous one, so
        that a conversation's next turn finds a snapshot near the end of this turn's output.
        """
        full = allocation.computed // self.block_size
        length = full * self.block_size
        if not self._copy_state or allocation.state_slot is None or length < settled:
            return
        if (digest := allocation.digests[full - 1]) in self._snapshots:
            return
        if allocation.rolling and allocation.rolling in self._snapshots:
            self._free_slots.append(self._snapshots.pop(allocation.rolling))
        if self._free_slots or self._snapshots:
            self._snapshots[digest] = state_slot = self._take_slot()
            self._copy_state(allocation.state_slot, state_slot)
            allocation.rolling = None if length in allocation.state_checkpoints else digest

    def release(self, allocation: Allocation) -> None:
        """Free an allocation. It may be empty already, and can be admitted again."""
        self._shrink(allocation, 0)
        if allocation.state_slot is not None:
            self._free_slots.append(allocation.state_slot)
        allocation.state_slot, allocation.computed = None, 0

    def _span(self, length: int) -> int:
        return -(-length // self.block_size)

    def _extend_digests(self, allocation: Allocation, tokens: list[int], count: int) -> None:
        for index in range(len(allocation.digests), count):
            content = array("i", tokens[index * self.block_size : (index + 1) * self.block_size])
            parent = allocation.digests[-1] if allocation.digests else _root(allocation.salt)
            allocation.digests.append(blake2b(parent + content.tobytes(), digest_size=16).digest())

    def _known_blocks(self, allocation: Allocation, tokens: list[int], length: int) -> list[int]:
        known: list[int] = []
        for index in range(length // self.block_size):
            self._extend_digests(allocation, tokens, index + 1)
            if (block := self._block_of.get(allocation.digests[index])) is None:
                break
            known.append(block)
        return known

    def _shrink(self, allocation: Allocation, count: int) -> None:
        # From the end, so that a prefix is evicted after everything that depends on it.
        while len(allocation.blocks) > count:
            block = allocation.blocks.pop()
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

    def _take_slot(self) -> int:
        if self._free_slots:
            return self._free_slots.pop()
        return self._snapshots.popitem(last=False)[1]


def _root(salt: str | None) -> bytes:
    """The digest before the first block. `person` keeps a salt from colliding with a block."""
    return blake2b((salt or "").encode(), digest_size=16, person=b"salt").digest()

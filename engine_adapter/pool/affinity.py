"""Estimates what a replica's prefix cache holds, from the prompts that were last sent to it."""

from array import array
from collections.abc import Sequence

from cachetools import LRUCache

from engine_adapter.protocol import Leg

BLOCK_TOKENS = 64
MAX_BLOCKS = 1 << 16  # four million tokens, which is more than a replica caches
_IDS = 1 << 32


def as_cached(leg: Leg) -> Sequence[int]:
    """The prompt as a prefix cache sees it: images, the adapter and the salt all count."""
    owner = (leg.lora, leg.sampling.cache_salt)
    if not leg.images and not any(owner):
        return leg.prompt
    prompt = array("I", leg.prompt)
    for image in reversed(leg.images):
        prompt[image.at : image.at + 1] = array("I", [image.digest % _IDS]) * image.tokens
    if any(owner):  # nothing is shared across adapters or salts
        prompt[0] = hash((prompt[0], owner)) % _IDS
    return prompt


def prefixes(prompt: Sequence[int]) -> list[int]:
    """A hash of the prompt up to the end of each whole block."""
    ids = array("I", prompt)
    packed, size, hashes, running = ids.tobytes(), BLOCK_TOKENS * ids.itemsize, [], 0
    for end in range(size, len(packed) + 1, size):
        running = hash((running, packed[end - size : end]))
        hashes.append(running)
    return hashes


class RecentPrompts:
    def __init__(self) -> None:
        self._blocks = LRUCache[int, None](MAX_BLOCKS)

    def shared_tokens(self, hashes: Sequence[int]) -> int:
        """How many leading tokens of a prompt were seen before. `hashes` are its `prefixes`."""
        unseen = (at for at, block in enumerate(hashes) if block not in self._blocks)
        return next(unseen, len(hashes)) * BLOCK_TOKENS

    def add(self, hashes: Sequence[int]) -> None:
        # Backwards, so that a prompt's last blocks are evicted first. They are useless alone.
        for block in reversed(hashes):
            self._blocks[block] = None

    def clear(self) -> None:
        self._blocks.clear()

"""What a forward pass costs on this machine, measured once at start."""

import time
from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate

from engine_adapter.hosted.model.batch import MAX_DRAFTS, Piece
from engine_adapter.hosted.model.model import Model
from engine_adapter.hosted.scheduling.cache import Cache, Lease

_ROUNDS = 4
_ENOUGH_SECONDS = 3.0


@dataclass(frozen=True, slots=True)
class Costs:
    """Seconds against tokens in the pass: straight lines between two or more points."""

    tokens: tuple[int, ...]
    seconds: tuple[float, ...]

    def __call__(self, tokens: int) -> float:
        right = min(max(bisect_left(self.tokens, tokens), 1), len(self.tokens) - 1)
        low, high = self.tokens[right - 1 : right + 1]
        cheap, dear = self.seconds[right - 1 : right + 1]
        return cheap + (dear - cheap) * (tokens - low) / (high - low)


def measure(model: Model, cache: Cache) -> Costs:
    """Time a few passes on an unused cache. This also warms the model up."""
    on_cpu = model.device.type == "cpu"
    wanted = (1, 2, 16, 64) if on_cpu else (1, 2, 32, 128, 512)
    clock = time.thread_time if on_cpu else time.perf_counter  # other processes must not count
    sizes = tuple(size for size in wanted if size <= cache.blocks * cache.block_size)
    prompt = [7919 * at % model.vocabulary_size for at in range(sizes[-1])]
    lease = Lease()
    cache.admit(lease, prompt)
    assert lease.seat is not None
    best = dict.fromkeys(sizes, float("inf"))
    deadline = time.perf_counter() + _ENOUGH_SECONDS
    for done in range(_ROUNDS):
        if done >= 2 and time.perf_counter() > deadline:
            break
        for size in sizes:
            piece = Piece(
                prompt[:size], 0, max(1, size - MAX_DRAFTS), lease.blocks, lease.seat, size
            )
            began = clock()
            model.forward([piece]).argmax(dim=-1).tolist()
            best[size] = min(best[size], clock() - began)
    cache.release(lease)
    # Noise only ever adds time, so a larger pass that ran faster corrects a smaller one.
    seconds = list(accumulate(reversed(best.values()), min))[::-1]
    # It may still have flattened the curve, and drafts must never look free.
    least = seconds[0] / wanted[-1]
    return Costs(
        sizes,
        tuple(max(s, seconds[0] + least * (n - 1)) for n, s in zip(sizes, seconds, strict=True)),
    )

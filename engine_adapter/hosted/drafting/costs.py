"""What a forward pass costs on this machine, measured once at start."""

import time
from array import array
from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate

from engine_adapter.hosted.model.batch import BLOCK_SIZE, MAX_DRAFTS, Piece
from engine_adapter.hosted.model.runner import Runner
from engine_adapter.hosted.scheduling.cache import Cache

_ROUNDS = 4
_ENOUGH_SECONDS = 3.0


@dataclass(frozen=True, slots=True)
class Costs:
    """Estimates a pass's seconds: interpolated by its number of tokens, plus a cost for context."""

    tokens: tuple[int, ...]
    seconds: tuple[float, ...]
    per_key: float = 0.0  # for each earlier token of a sequence in the pass
    per_pair: float = 0.0  # for each pair of a new token and an earlier one

    def __call__(self, tokens: int, keys: int = 0, pairs: int = 0) -> float:
        right = min(max(bisect_left(self.tokens, tokens), 1), len(self.tokens) - 1)
        low, high = self.tokens[right - 1 : right + 1]
        cheap, dear = self.seconds[right - 1 : right + 1]
        weights = cheap + (dear - cheap) * (tokens - low) / (high - low)
        return weights + self.per_key * keys + self.per_pair * pairs


def measure(runner: Runner, cache: Cache) -> Costs:
    """Time a few passes on an unused cache, with and without context. This also warms up."""
    on_cpu = runner.device.type == "cpu"
    wanted, context = (
        ((1, 2, 16, 64), 2048) if on_cpu else ((1, 2, 4, 8, 16, 32, 64, 128, 512), 16384)
    )
    capacity = cache.capacity
    most = min(capacity, cache.state_slots * MAX_DRAFTS) if runner.graphs else capacity
    sizes = tuple(size for size in wanted if size <= most)
    context = max(min(context, runner.context_length, capacity) - 16, 0)
    passes = [(size, 0) for size in sizes] + [(1, context), (16, context)]
    best = _best_times(runner, passes)

    # Noise only ever adds time, so a larger pass that ran faster corrects a smaller one.
    seconds = list(accumulate((best[size, 0] for size in reversed(sizes)), min))[::-1]
    # Noise may still have flattened the curve. Force a slope, so that drafts never look free.
    least = seconds[0] / wanted[-1]
    curve = tuple(max(s, seconds[0] + least * (n - 1)) for n, s in zip(sizes, seconds, strict=True))
    one, many = (max(best[n, context] - best[n, 0], 0) / max(context, 1) for n in (1, 16))
    per_pair = max(many - one, 0) / 15
    return Costs(sizes, curve, max(one - per_pair, 0), per_pair)


def _best_times(runner: Runner, passes: list[tuple[int, int]]) -> dict[tuple[int, int], float]:
    """The best time for each `(tokens, context length)` in `passes`."""
    clock = time.thread_time if runner.device.type == "cpu" else time.perf_counter
    text = [7919 * at % runner.vocabulary_size for at in range(max(passes)[0])]
    best = dict.fromkeys(passes, float("inf"))
    deadline = time.perf_counter() + _ENOUGH_SECONDS
    for done in range(_ROUNDS):
        if done >= 2 and time.perf_counter() > deadline:
            break
        for count, start in passes:
            pieces = _as_steps_have_them(text[:count], start, bool(runner.graphs))
            for piece in pieces:
                runner.zero_context(piece)
            began = clock()  # CPU time on a CPU, so other processes do not count
            runner.forward(pieces).argmax(dim=-1).tolist()
            best[count, start] = min(best[count, start], clock() - began)
    return best


def _as_steps_have_them(tokens: list[int], start: int, replayed: bool) -> list[Piece]:
    """Split tokens as a real step would. Only short pieces are replayed from CUDA graphs."""
    length, pieces = MAX_DRAFTS if replayed else len(tokens), list[Piece]()
    for state_slot, first in enumerate(range(0, len(tokens), length)):
        part, at = tokens[first : first + length], start + first
        blocks = array("q", range(1, 2 + (at + len(part) - 1) // BLOCK_SIZE))
        pieces.append(
            Piece(part, at, at + max(1, len(part) - MAX_DRAFTS), blocks, state_slot, len(part))
        )
    return pieces

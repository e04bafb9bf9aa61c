"""CUDA graphs for the steps that decode and verify drafts, which are bound by launching kernels."""

import logging
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from engine_adapter.hosted.model.batch import BLOCK_SIZE, Piece
from engine_adapter.hosted.model.layers import PORTABLE
from engine_adapter.hosted.model.runner import LARGEST_PADDED, Runner
from engine_adapter.hosted.scheduling.cache import Cache

log = logging.getLogger("burstgate.engine")

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, LARGEST_PADDED)

# Padding can change which matrix kernel runs, and so the rounding. A stale input changes all.
_TOLERANCE = 0.2


def capture(runner: Runner, cache: Cache) -> None:
    """Give a runner its graphs, if it can have any. The cache must be unused."""
    if runner.kernels is PORTABLE or not runner.replayable:
        return
    try:
        with torch.inference_mode():
            record = _recorder()
            # Largest first, so that the smaller ones fit into the memory that it has taken.
            graphs = {
                size: record(partial(runner.run, runner.prepare([], size))) for size in SIZES[::-1]
            }
        _compare(runner, cache, dict(sorted(graphs.items())))
    except Exception as error:
        runner.graphs = {}
        log.warning(
            "The CUDA graphs failed their trial (%s). So each step launches its kernels one by "
            "one, and a small batch runs at about half the speed.",
            str(error).strip().partition("\n")[0] or type(error).__name__,
        )


def _recorder() -> Callable[[Callable[[], Tensor]], Callable[[], Tensor]]:
    """Its graphs share their memory, so each result lasts until the next replay of any."""
    pool = torch.cuda.graph_pool_handle()

    def record(run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        run()  # whatever compiles or allocates on first use must not do so in a capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            result = run()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    return record


def _compare(runner: Runner, cache: Cache, graphs: dict[int, Callable[[], Tensor]]) -> None:
    """One replay against an eager step. The graphs were captured on nothing but padding."""
    eager = _two_sequences(runner, cache, {})
    replayed = _two_sequences(runner, cache, graphs)
    spread = (eager - eager.mean(dim=-1, keepdim=True)).norm(dim=-1)
    if not (worst := ((replayed - eager).norm(dim=-1) / spread).max().item()) <= _TOLERANCE:
        raise ArithmeticError(f"a replay's logits are off by {worst:.2g} of their spread")


def _two_sequences(runner: Runner, cache: Cache, graphs: dict[int, Callable[[], Tensor]]) -> Tensor:
    """The logits of a step with drafts, after prompts that are read afresh and eagerly."""
    runner.graphs, pieces, blocks = {}, [], list(range(cache.blocks, 0, -1))
    for start, count in ((BLOCK_SIZE - 6, 4), (3 * BLOCK_SIZE - 1, 3))[: 1 + (cache.blocks > 4)]:
        own = [blocks.pop() for _ in range((start + count) // BLOCK_SIZE + 1)]
        text = [(7919 * at + start) % runner.vocabulary_size for at in range(start + count)]
        runner.pretend(prompt := Piece(text[:start], 0, start, own, 0, 0))
        runner.forward([prompt])
        pieces.append(Piece(text[start:], start, start + 1, own, 0, count))
    runner.graphs = graphs
    return runner.forward(pieces)

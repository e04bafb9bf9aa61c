"""CUDA graphs for decoding and verifying drafts, whose time would go to launching kernels."""

import logging
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from engine_adapter.hosted.model.batch import BLOCK_SIZE, Piece
from engine_adapter.hosted.model.layers.operations import PORTABLE
from engine_adapter.hosted.model.parity import TOLERANCE, distance
from engine_adapter.hosted.model.runner import LARGEST_PADDED, Runner
from engine_adapter.hosted.scheduling.cache import Cache

log = logging.getLogger("burstgate.engine")

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, LARGEST_PADDED)


def capture(runner: Runner, cache: Cache) -> None:
    """Capture and test a runner's graphs, if it uses Triton. The cache must be unused."""
    if runner.kernels is PORTABLE:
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
            "one, and a small batch runs at half the speed or less.",
            str(error).strip().partition("\n")[0] or type(error).__name__,
        )


def _recorder() -> Callable[[Callable[[], Tensor]], Callable[[], Tensor]]:
    """A function that captures graphs. They share memory, so any replay overwrites all results."""
    pool, results = torch.cuda.graph_pool_handle(), list[Tensor]()

    def record(run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        results.append(run())  # warm up, since nothing may compile during a capture
        # All graphs write into the first, largest result. One each would take 1 GB.
        result = results[0][: len(results[-1])]
        del results[1:]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            result.copy_(run())

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    return record


def _compare(runner: Runner, cache: Cache, graphs: dict[int, Callable[[], Tensor]]) -> None:
    """Compare a replay with an eager step, since the graphs were captured on padding alone."""
    eager = _two_sequences(runner, cache, {})
    replayed = _two_sequences(runner, cache, graphs)
    # Padding can change the matmul kernel, and so the rounding. A stale input is off by far more.
    if not (off := distance(replayed, eager)) <= TOLERANCE:
        raise ArithmeticError(f"a replay's logits are off by {off:.2g} of their spread")


def _two_sequences(runner: Runner, cache: Cache, graphs: dict[int, Callable[[], Tensor]]) -> Tensor:
    """The logits of a step with drafts, after prompts that are read afresh and eagerly."""
    runner.graphs, pieces, blocks = {}, [], list(range(cache.blocks, 0, -1))
    spans = [(BLOCK_SIZE - 6, 4)]
    if cache.blocks > 4 and cache.state_slots > 1:  # a tiny cache has room for only one
        spans.append((3 * BLOCK_SIZE - 1, 3))
    for state_slot, (start, count) in enumerate(spans):
        own = [blocks.pop() for _ in range((start + count) // BLOCK_SIZE + 1)]
        text = [(7919 * at + start) % runner.vocabulary_size for at in range(start + count)]
        runner.zero_context(prompt := Piece(text[:start], 0, start, own, state_slot, 0))
        runner.forward([prompt])
        pieces.append(Piece(text[start:], start, start + 1, own, state_slot, count))
    runner.graphs = graphs
    return runner.forward(pieces)

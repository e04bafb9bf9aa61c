"""Attention that reads the paged cache in place.

The host cuts a pass into *jobs*. A job is a few consecutive queries of one sequence, and one share
of the keys that they see. A program does one job for one key head, with the query heads that use
that key head as the rows of one matrix, so a key is read once. It writes a *part* for each query,
and a second kernel merges a query's parts and its sink.

Each query's parts lie between two entries of `bounds`, so no two programs write to one place.
Lengths are read from tables and are never arguments, so one CUDA graph serves all lengths.
"""

import math
from array import array
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_adapter.hosted.model.attention import Attention, Geometry, Memory
from engine_adapter.hosted.model.batch import BLOCK_SIZE, Piece, Tables

_JOB = tl.constexpr(5)  # numbers in a job: row, count, start, where its blocks are listed, share
_FLOOR = tl.constexpr(-1e30)  # finite, so that a row that sees no key gives 0 and not NaN
_LOG2_E = tl.constexpr(math.log2(math.e))

_NO_WINDOW = 1 << 30
_LEAST_SHARE = 128  # keys; a smaller one costs more to merge than it saves


@triton.jit(do_not_specialize=["window", "origin"])
def attend(
    queries: tl.tensor,
    memory: tl.tensor,
    blocks: tl.tensor,
    jobs: tl.tensor,
    bounds: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    stride: tl.int32,
    scale: tl.float32,
    window: tl.int32,
    origin: tl.int32,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    key_head = tl.program_id(0)
    job = jobs + tl.program_id(1) * _JOB
    count = tl.load(job + 1).to(tl.int32)
    if count == 0:  # padding
        return
    row, start = tl.load(job), tl.load(job + 2).to(tl.int32)
    blocks += tl.load(job + 3)
    share = tl.load(job + 4).to(tl.int32)
    first_part = tl.load(bounds + row)
    shares = (tl.load(bounds + row + 1) - first_part).to(tl.int32)

    step = tl.arange(0, ROWS) // (HEADS // KEY_HEADS)
    head = key_head * (HEADS // KEY_HEADS) + tl.arange(0, ROWS) % (HEADS // KEY_HEADS)
    column = tl.arange(0, COLUMNS)[None, :]
    real = (step < count)[:, None] & (column < WIDTH)
    query = tl.load(queries + ((row + step) * stride + head * WIDTH)[:, None] + column, real, 0.0)
    newest = start + step
    oldest = tl.maximum(newest - window + 1, tl.minimum(newest, origin))

    low, high = tl.maximum(start - window + 1, 0), start + count
    reach = tl.cdiv(tl.cdiv(high - low, shares), KEYS) * KEYS
    begin = low + share * reach
    end = tl.minimum(begin + reach, high)

    best = tl.full([ROWS], _FLOOR, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(begin, end, KEYS):
        at = first + tl.arange(0, KEYS)
        slot = tl.load(blocks + at // BLOCK, at < end, 0) * BLOCK + at % BLOCK
        entry = memory + ((slot * 2 * KEY_HEADS + key_head) * WIDTH)[:, None] + column
        written = (at < end)[:, None] & (column < WIDTH)  # the rest may hold anything, NaN too
        key = tl.load(entry, written, 0.0)
        value = tl.load(entry + KEY_HEADS * WIDTH, written, 0.0)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * (scale * _LOG2_E)
        seen = (at[None, :] <= newest[:, None]) & (at[None, :] >= oldest[:, None])
        scores = tl.where(seen, scores, -float("inf"))
        better = tl.maximum(best, tl.max(scores, 1))
        shrink = tl.exp2(best - better)
        weight = tl.exp2(scores - better[:, None])
        total = total * shrink + tl.sum(weight, 1)
        mixed = tl.dot(
            weight.to(value.dtype), value, mixed * shrink[:, None], input_precision="ieee"
        )
        best = better

    total = tl.maximum(total, 1.0)  # the best key alone counts 1, so only an empty row has less
    part = (first_part + step * shares + share) * HEADS + head
    tl.store(parts + part[:, None] * WIDTH + column, mixed / total[:, None], real)
    tl.store(weights + part, best + tl.log2(total), step < count)


@triton.jit
def merge(
    parts: tl.tensor,
    weights: tl.tensor,
    bounds: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Average a query's parts. `weights` has the base-2 logarithm of each one's weight."""
    row, head = tl.program_id(0), tl.program_id(1)
    begin, end = tl.load(bounds + row).to(tl.int32), tl.load(bounds + row + 1).to(tl.int32)
    column = tl.arange(0, COLUMNS)
    best = tl.full([], _FLOOR, tl.float32)
    if sinks is not None:  # a sink is one more part, whose value is zero
        best = tl.load(sinks + head).to(tl.float32) * _LOG2_E
    total = tl.full([], 1.0, tl.float32)
    mixed = tl.zeros([COLUMNS], tl.float32)
    for first in range(begin, end, PARTS):
        index = first + tl.arange(0, PARTS)
        part = index * HEADS + head
        logarithm = tl.load(weights + part, index < end, _FLOOR)
        real = (index < end)[:, None] & (column < WIDTH)[None, :]
        values = tl.load(parts + part[:, None] * WIDTH + column[None, :], real, 0.0)
        better = tl.maximum(best, tl.max(logarithm, 0))
        shrink, weight = tl.exp2(best - better), tl.exp2(logarithm - better)
        total = total * shrink + tl.sum(weight, 0)
        mixed = mixed * shrink + tl.sum(values * weight[:, None], 0)
        best = better
    tl.store(output + (row * HEADS + head) * WIDTH + column, mixed / total, column < WIDTH)


@dataclass(frozen=True, slots=True)
class Tiling:
    """How the jobs of short pieces, or of long ones, are cut and run."""

    rows: int
    keys: int  # in one iteration of the loop
    stages: int
    queries: int  # in a job
    shares: int  # about so many jobs fill the device


@cache
def tilings(geometry: Geometry) -> tuple[Tiling, Tiling]:
    """The tilings for short and long pieces. Both fit small cards' 99 KiB of shared memory."""
    group = geometry.heads // geometry.key_heads
    head_bytes = _columns(geometry) * geometry.dtype.itemsize
    processors = 16
    if geometry.device.type == "cuda":
        processors = torch.cuda.get_device_properties(geometry.device).multi_processor_count

    def fitting(kib: int) -> int:
        return min(max((kib << 10) // head_bytes, 16), 128)

    def tiling(rows: int, keys: int, stages: int, waves: int) -> Tiling:
        rows = max(rows, triton.next_power_of_2(group))
        shares = triton.cdiv(waves * processors, geometry.key_heads)
        return Tiling(rows, keys, stages, rows // group, shares)

    # The best of a sweep on Hopper.
    return tiling(16, fitting(32), 2, 2), tiling(fitting(32), fitting(8), 3, 2)


class InPlace(Attention):
    def __init__(self, memory: Memory, pieces: list[Piece], tables: Tables) -> None:
        super().__init__(memory, pieces, tables)
        short, long = tilings(memory.geometry)
        tiles: dict[bool, list[tuple[int, int, int, int]]] = {True: [], False: []}
        blocks, row = array("q"), 0
        for piece in pieces:
            most = (short if piece.short else long).queries
            for start in range(piece.start, piece.end, most):
                count = min(most, piece.end - start)
                tiles[piece.short].append((row, count, start, len(blocks)))
                row += count
            blocks.extend(piece.blocks[: -(-piece.end // BLOCK_SIZE)])

        size = tables.size or row
        counts = [0] * size  # of each row's parts
        self._launches = []
        if tiles[True] or tables.size:
            room = _JOB.value * (size + short.shares)
            self._launches.append((short, tables.add(_jobs(tiles[True], short, counts), room)))
        if tiles[False]:  # a padded pass has none
            self._launches.append((long, tables.add(_jobs(tiles[False], long, counts), 0)))
        self._bounds = tables.add([0, *accumulate(counts)], size + 1)
        self._blocks = tables.per_token(blocks, memory.longest)

    def __call__(
        self, layer: int, query: Tensor, scale: float, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        memory = self.memory.layers[layer]
        geometry, (rows, heads, width) = self.memory.geometry, query.shape
        query = query.flatten(1)
        assert query.stride(1) == 1
        # Every query has a part, and there are no more than `shares` jobs beyond each one's first.
        most = rows + sum(tiling.shares * tiling.queries for tiling, _ in self._launches)
        parts = query.new_empty((most, heads, width), dtype=torch.float32)
        weights = parts.new_empty((most, heads))
        shape = {"HEADS": heads, "WIDTH": width, "COLUMNS": _columns(geometry)}
        for tiling, jobs in self._launches:
            attend[geometry.key_heads, len(jobs) // _JOB.value](
                *(query, memory, self._blocks, jobs, self._bounds, parts, weights),
                *(query.stride(0), scale, window or _NO_WINDOW, geometry.origin),
                **shape,
                KEY_HEADS=geometry.key_heads,
                BLOCK=BLOCK_SIZE,
                ROWS=tiling.rows,
                KEYS=tiling.keys,
                num_stages=tiling.stages,
            )
        output = query.new_empty((rows, heads, width))
        merge[rows, heads](
            parts, weights, self._bounds, sinks, output, **shape, PARTS=8, num_warps=1
        )
        return output


def _jobs(tiles: list[tuple[int, int, int, int]], tiling: Tiling, counts: list[int]) -> list[int]:
    """Split the tiles' keys into jobs, so that one long sequence does not leave the device idle."""
    keys = sum(start + count for _, count, start, _ in tiles)
    most = max(-(-keys // tiling.shares), _LEAST_SHARE)
    jobs: list[int] = []
    for tile in tiles:
        row, count, start, _ = tile
        shares = -(-(start + count) // most)
        counts[row : row + count] = [shares] * count
        for share in range(shares):
            jobs += (*tile, share)
    return jobs


def _columns(geometry: Geometry) -> int:
    return max(16, 1 << (geometry.width - 1).bit_length())

"""Attention over the paged cache, plugged into transformers' layers as an attention function.

A layer's memory has the shape (blocks, block size, 2 × key heads, width): each token's keys, then
its values. Rolling back needs no work, because a query never sees a position beyond its own, and
the next piece overwrites what rejected drafts left.

There are two kernels. `Gathered` copies each sequence's blocks together and runs anywhere.
`Flash` reads the blocks in place, on CUDA.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import varlen

from engine_adapter.hosted.model.batch import Piece, upload
from engine_adapter.hosted.scheduling.cache import PADDING_BLOCK

FLASH_BLOCK_SIZE = 256  # FlashAttention 2 takes no smaller page

_MAX_PAIRS = 1 << 19  # of a query and a key in one call, which bounds the mask
_MAX_KEYS = 1 << 14  # gathered in one call, unless one sequence alone has more
_CALL_COST = 512  # a call takes about as long as this many padded keys
_QUERIES_PER_KEY = 8  # copying a key takes about as long as comparing it with this many queries


class Attention:
    """The attention of one forward pass. What all layers have in common is worked out once."""

    def __init__(self, memory: Tensor, layers: dict[int, int], pieces: list[Piece]) -> None:
        self._memory = memory
        self._layers = layers  # a layer's index in the model, to its index in the memory
        size = memory.shape[2]
        slots = [
            piece.blocks[at // size] * size + at % size
            for piece in pieces
            for at in range(piece.start, piece.end)
        ]
        self._slots = upload(slots, memory.device)
        # Masking cannot hide a NaN, and a block's unwritten tail holds whatever was there before.
        tails = ((piece, (piece.end - 1) // size) for piece in pieces)
        if fresh := [piece.blocks[last] for piece, last in tails if last * size >= piece.start]:
            memory.index_fill_(1, upload(fresh, memory.device), 0)

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Store the new keys and values, and attend. Tensors are (tokens, heads, width)."""
        memory, width = self._memory[self._layers[layer]], value.shape[-1]
        narrow = width < key.shape[-1]  # DeepSeek's values are, and no fused kernel allows it
        if narrow:
            value = functional.pad(value, (0, key.shape[-1] - width))
        memory.flatten(0, 1).index_copy_(0, self._slots, torch.cat((key, value), dim=1))
        output = self._attend(memory, query, scale, window, sinks)
        return output[..., :width] if narrow else output

    def _attend(
        self, memory: Tensor, query: Tensor, scale: float, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        raise NotImplementedError


def paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attention: Attention,
    scaling: float,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """The function that transformers calls, with tensors of (1, heads, tokens, width)."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return attention(module.layer_idx, query, key, value, scaling, sliding_window, s_aux), None


@dataclass(frozen=True, slots=True)
class _Span:
    """Queries of one sequence, and the blocks that they can see."""

    row: int  # of the first query, in the batch
    start: int  # the first query's position, counted from the start of `blocks`
    count: int
    blocks: list[int]


@dataclass(frozen=True, slots=True)
class _Group:
    """Spans of similar size, padded to a rectangle for one kernel call."""

    rows: Tensor | None  # None when it is the whole batch, in order
    blocks: Tensor
    mask: Tensor  # (spans, 1, query heads per key head × queries, keys)


class Gathered(Attention):
    def __init__(self, memory: Tensor, layers: dict[int, int], pieces: list[Piece]) -> None:
        super().__init__(memory, layers, pieces)
        self._pieces = pieces
        self._plans: dict[tuple[int | None, bool], tuple[list[_Group], Tensor | None]] = {}

    def _attend(
        self, memory: Tensor, query: Tensor, scale: float, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        _, heads, width = query.shape
        key_heads = memory.shape[2] // 2
        share = heads // key_heads
        if (kind := (window, sinks is not None)) not in self._plans:
            self._plans[kind] = self._plan(*kind, share)
        groups, order = self._plans[kind]

        outputs = []
        for group in groups:
            mask, spans = group.mask, group.mask.shape[0]
            seen = memory.index_select(0, group.blocks).view(spans, -1, 2 * key_heads, width)
            keys, values = seen.transpose(1, 2).chunk(2, dim=1)
            queries = query if group.rows is None else query.index_select(0, group.rows)
            # Heads that share a key head become more queries of that head, so keys are read once.
            queries = queries.view(spans, -1, heads, width).transpose(1, 2)
            queries = queries.reshape(spans, key_heads, -1, width)
            if sinks is not None:
                # A sink is a key of zeros with a bias. The last key is one: it is padding.
                mask = mask.repeat(1, key_heads, 1, 1)
                mask.view(spans, heads, -1, mask.shape[-1])[..., -1] = sinks[:, None]
            output = functional.scaled_dot_product_attention(
                queries, keys, values, mask, scale=scale
            )
            output = output.reshape(spans, heads, -1, width).transpose(1, 2)
            outputs.append(output.reshape(-1, heads, width))
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return output if order is None else output.index_select(0, order)

    def _plan(
        self, window: int | None, sinks: bool, share: int
    ) -> tuple[list[_Group], Tensor | None]:
        """The kernel calls, and where each token's result is among their padded outputs."""
        device, size = self._memory.device, self._memory.shape[2]
        in_order = list(range(len(self._slots)))
        groups, order, offset = [], in_order.copy(), 0
        for spans in _group_alike(self._spans(window), size):
            count = max(span.count for span in spans)
            length = max(len(span.blocks) for span in spans) + sinks
            rows, positions, blocks = [], [], []
            for span in spans:
                steps = [min(step, span.count - 1) for step in range(count)]
                rows += [span.row + step for step in steps]
                positions.append([span.start + step for step in steps] * share)
                blocks += span.blocks + [PADDING_BLOCK] * (length - len(span.blocks))
                order[span.row : span.row + span.count] = range(offset, offset + span.count)
                offset += count
            at = upload(positions, device)[:, None, :, None]
            keys = torch.arange(length * size, device=device)
            hidden = keys > at if window is None else (keys > at) | (keys <= at - window)
            mask = self._memory.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
            selected = None if rows == in_order else upload(rows, device)
            groups.append(_Group(selected, upload(blocks, device), mask))
        exact = offset == len(order) and order == in_order
        return groups, None if exact else upload(order, device)

    def _spans(self, window: int | None) -> list[_Span]:
        size = self._memory.shape[2]
        spans, row = [], 0
        for piece in self._pieces:
            stride = max(16, _MAX_PAIRS // piece.end)
            for start in range(piece.start, piece.end, stride):
                end = min(start + stride, piece.end)
                first = max(0, start - window + 1) // size if window else 0
                blocks = piece.blocks[first : (end - 1) // size + 1]
                spans.append(_Span(row, start - first * size, end - start, blocks))
                row += end - start
        return spans


def _group_alike(spans: list[_Span], block_size: int) -> list[list[_Span]]:
    """Share a call among spans for as long as padding costs less than another call would."""

    def cost(members: int, queries: int, keys: int) -> float:
        return _CALL_COST + members * keys * (1 + queries / _QUERIES_PER_KEY)

    groups: list[list[_Span]] = []
    queries = keys = 0
    for span in sorted(spans, key=lambda span: (span.count.bit_length() // 3, len(span.blocks))):
        members, own = len(groups[-1]) if groups else 0, len(span.blocks) * block_size
        joined = members + 1, max(queries, span.count), max(keys, own)
        if (
            members
            and cost(*joined) <= cost(members, queries, keys) + cost(1, span.count, own)
            and joined[0] * joined[2] <= min(_MAX_KEYS, _MAX_PAIRS // joined[1])
        ):
            groups[-1].append(span)
            _, queries, keys = joined
        else:
            groups.append([span])
            queries, keys = span.count, own
    return [sorted(group, key=lambda span: span.row) for group in groups]


class Flash(Attention):
    def __init__(self, memory: Tensor, layers: dict[int, int], pieces: list[Piece]) -> None:
        super().__init__(memory, layers, pieces)
        counts, lengths = [len(piece.tokens) for piece in pieces], [piece.end for piece in pieces]
        table = np.full((len(pieces), max(len(piece.blocks) for piece in pieces)), PADDING_BLOCK)
        for row, piece in zip(table, pieces, strict=True):
            row[: len(piece.blocks)] = piece.blocks
        self._table, self._lengths, self._query_bounds, self._key_bounds = (
            upload(values, memory.device, np.int32)
            for values in (table, lengths, [0, *accumulate(counts)], [0, *accumulate(lengths)])
        )
        self._longest = max(counts), max(lengths)

    def _attend(
        self, memory: Tensor, query: Tensor, scale: float, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        keys, values = memory.chunk(2, dim=2)
        output, log_total = varlen.varlen_attn(
            query.contiguous(),
            keys,
            values,
            self._query_bounds,
            self._key_bounds,
            *self._longest,
            return_aux=varlen.AuxRequest(lse=True),
            scale=scale,
            window_size=(window - 1 if window else -1, 0),
            enable_gqa=True,
            seqused_k=self._lengths,
            block_table=self._table,
        )
        if sinks is None:
            return output
        # A sink only adds to the softmax's denominator, which scales the whole output.
        kept = torch.sigmoid(log_total.T - sinks.float())
        return (output * kept[..., None]).to(output.dtype)


def flash_works(like: Tensor, heads: int, window: int | None, sinks: bool) -> bool:
    """Whether `Flash` runs on this device and agrees with `Gathered`.

    Its support for pages depends on the GPU, the precision and the build of torch, so it is tried
    rather than assumed. `like` has the (key heads, width), type and device of a token's keys.
    """
    size, (key_heads, width) = FLASH_BLOCK_SIZE, like.shape
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(like)

    memory = noise(1, 4, size, 2 * key_heads, width)
    memory[:, PADDING_BLOCK] = 0
    bias = noise(heads) + 4 if sinks else None
    for count in (1, 3):  # kernels take another path when every sequence has a single query
        pieces = [
            Piece([0] * count, size + 9, 0, [3, 1], seat=0, wanted=0),
            Piece([0], 5, 0, [2], seat=1, wanted=0),
        ]
        tensors = [noise(count + 1, n, width) for n in (heads, key_heads, key_heads)]
        query, key, value = tensors
        for reach in {None, window}:
            arguments = 0, query, key, value, 2 * width**-0.5, reach, bias
            expected = Gathered(memory, {0: 0}, pieces)(*arguments)
            try:
                found = Flash(memory, {0: 0}, pieces)(*arguments)
                if not torch.allclose(found, expected, atol=0.05, rtol=0.05):
                    return False
            except (RuntimeError, TypeError, ValueError):
                return False
    return True

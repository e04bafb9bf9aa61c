"""Portable attention, which copies each sequence's blocks together. It is the kernel's reference.

It is tuned for a CPU. On a GPU the copies cost more than the attention does.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from engine_adapter.hosted.model.attention import Attention, Memory
from engine_adapter.hosted.model.batch import BLOCK_SIZE, Piece, Tables, upload
from engine_adapter.hosted.scheduling.cache import PADDING_BLOCK

_MAX_PAIRS = 1 << 19  # query-key pairs in one call, which bounds the mask
_KEPT_PAIRS = 1 << 24  # pairs in the masks that a pass keeps for its later layers
_MAX_KEYS = 1 << 14  # gathered in one call, unless one sequence alone has more
_CALL_COST = 512  # a call takes about as long as this many padded keys
_QUERIES_PER_KEY = 8  # copying a key takes about as long as comparing it with this many queries


@dataclass(frozen=True, slots=True)
class _Span:
    """Queries of one sequence, and the blocks that they can see."""

    row: int  # of the first query, in the batch
    start: int  # the first query's position, counted from the start of `blocks`
    origin: int  # the first unmasked key, counted in the same way
    count: int
    blocks: list[int]


@dataclass(slots=True)
class _Rectangle:
    """Spans of similar size, padded to a rectangle for one kernel call."""

    rows: Tensor | None  # None when it is the whole batch, in order
    blocks: Tensor
    newest: Tensor  # (spans, 1, query heads per key head × queries, 1): the last visible key
    oldest: Tensor  # the first visible key
    mask: Tensor | None = None

    def make_mask(self, like: Tensor) -> Tensor:
        keys = torch.arange(len(self.blocks) // len(self.newest) * BLOCK_SIZE, device=like.device)
        hidden = (keys > self.newest) | (keys < self.oldest)
        return like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)


class Gathered(Attention):
    def __init__(self, memory: Memory, pieces: list[Piece], tables: Tables) -> None:
        super().__init__(memory, pieces, tables)
        self._pieces = pieces
        # Masking cannot hide a NaN, and a block's unwritten tail holds whatever was there before.
        tails = ((piece, (piece.end - 1) // BLOCK_SIZE) for piece in pieces)
        if fresh := [piece.blocks[at] for piece, at in tails if at * BLOCK_SIZE >= piece.start]:
            memory.blocks.index_fill_(1, upload(fresh, tables.device), 0)
        self._plans: dict[tuple[int | None, bool], tuple[list[_Rectangle], Tensor | None]] = {}

    def __call__(
        self, layer: int, query: Tensor, scale: float, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        memory, (_, heads, width) = self.memory.layers[layer], query.shape
        key_heads = memory.shape[2] // 2
        share = heads // key_heads
        if (kind := (window, sinks is not None)) not in self._plans:
            self._plans[kind] = self._plan(*kind, share)
        groups, order = self._plans[kind]

        outputs = []
        for group in groups:
            mask = group.make_mask(query) if group.mask is None else group.mask
            spans = len(mask)
            seen = memory.index_select(0, group.blocks).view(spans, -1, 2 * key_heads, width)
            keys, values = seen.transpose(1, 2).chunk(2, dim=1)
            queries = query if group.rows is None else query.index_select(0, group.rows)
            # Heads that share a key head become more queries of that head, so keys are read once.
            queries = queries.view(spans, -1, heads, width).transpose(1, 2)
            queries = queries.reshape(spans, key_heads, -1, width)
            if sinks is not None:
                # A sink is a zero key with a bias. The last key is padding, and so is zero.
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
    ) -> tuple[list[_Rectangle], Tensor | None]:
        """The kernel calls, and where each token's result is among their padded outputs."""
        device, in_order = self.slots.device, list(range(len(self.slots)))
        groups, order, offset, pairs = [], in_order.copy(), 0, 0
        for spans in _group_alike(self._spans(window)):
            count = max(span.count for span in spans)
            length = max(len(span.blocks) for span in spans) + sinks
            rows, sights, blocks = [], [], []
            for span in spans:
                steps = [min(step, span.count - 1) for step in range(count)]
                rows += [span.row + step for step in steps]
                sights.append([_sight(span, step, window) for step in steps] * share)
                blocks += span.blocks + [PADDING_BLOCK] * (length - len(span.blocks))
                order[span.row : span.row + span.count] = range(offset, offset + span.count)
                offset += count
            selected = None if rows == in_order else upload(rows, device)
            oldest, newest = upload(sights, device)[:, None].chunk(2, dim=-1)
            groups.append(group := _Rectangle(selected, upload(blocks, device), newest, oldest))
            if (pairs := pairs + len(rows) * length * BLOCK_SIZE) <= _KEPT_PAIRS:
                group.mask = group.make_mask(self.memory.blocks)
        exact = offset == len(order) and order == in_order
        return groups, None if exact else upload(order, device)

    def _spans(self, window: int | None) -> list[_Span]:
        spans, row = [], 0
        for piece in self._pieces:
            stride = max(16, _MAX_PAIRS // piece.end)
            for start in range(piece.start, piece.end, stride):
                end = min(start + stride, piece.end)
                first = max(0, start - window + 1) // BLOCK_SIZE if window else 0
                blocks = list(piece.blocks[first : (end - 1) // BLOCK_SIZE + 1])
                origin = self.memory.geometry.origin - first * BLOCK_SIZE
                spans.append(_Span(row, start - first * BLOCK_SIZE, origin, end - start, blocks))
                row += end - start
        return spans


def _sight(span: _Span, step: int, window: int | None) -> tuple[int, int]:
    """The first and the last key that a query sees. It always sees its own."""
    at = span.start + step
    return max(min(at, span.origin), at - window + 1 if window else 0), at


def _group_alike(spans: list[_Span]) -> list[list[_Span]]:
    """Group spans into kernel calls, as long as padding costs less than another call would."""

    def cost(members: int, queries: int, keys: int) -> float:
        return _CALL_COST + members * keys * (1 + queries / _QUERIES_PER_KEY)

    groups: list[list[_Span]] = []
    queries = keys = 0
    for span in sorted(spans, key=lambda span: (span.count.bit_length() // 3, len(span.blocks))):
        members, own = len(groups[-1]) if groups else 0, len(span.blocks) * BLOCK_SIZE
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

"""Qwen3.5's linear attention, the gated delta rule, for ragged batches with drafts.

Such a layer folds every token into one state, and that cannot be undone. So drafts are never folded
into the stored state. Their projected inputs wait in the state slot instead, beside the last few
inputs that the convolution needs. The next piece's `start` shows how many drafts were accepted, and
those are folded in then.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from engine_adapter.hosted.model.batch import MAX_DRAFTS, Piece, Tables

LONGEST_SERIAL = 256  # tokens that a GPU folds one by one; beyond that, chunks are faster
L2_EPSILON = 1e-6

_CHUNK = 64

DeltaRule = Callable[..., tuple[Tensor, Tensor]]  # `delta_rule`, or a kernel that does the same


@dataclass(frozen=True, slots=True)
class DeltaWeights:
    """A recurrent layer's weights, without its projections.

    A token's input has its queries, keys and values, which are convolved, then a strength and a
    decay for each head, and last the output's gates, which no later token needs.
    """

    key_heads: int
    key_width: int
    heads: int
    width: int
    taps: Tensor  # (kernel size, channels) of the convolution
    rates: Tensor  # of each head's decay, negative
    rate_biases: Tensor
    gains: Tensor
    epsilon: float

    @classmethod
    def of(cls, layer: Any) -> "DeltaWeights":
        """From one of transformers' `GatedDeltaNet` layers."""
        return cls(
            *(layer.num_k_heads, layer.head_k_dim, layer.num_v_heads, layer.head_v_dim),
            taps=layer.conv1d.weight[:, 0].T.contiguous(),
            rates=-layer.A_log.float().exp(),
            rate_biases=layer.dt_bias.float(),
            gains=layer.norm.weight.detach(),
            epsilon=layer.norm.variance_epsilon,
        )

    @property
    def kept_width(self) -> int:
        """How many of an input's columns a state slot keeps."""
        return self.taps.shape[1] + 2 * self.heads


class StateStore:
    """Each state slot's recurrent states, and a ring of its last inputs, indexed by position."""

    def __init__(self, layers: dict[int, DeltaWeights], count: int, device: torch.device) -> None:
        like = next(iter(layers.values()))
        self.depth = len(like.taps) - 1 + MAX_DRAFTS
        shape = len(layers), count, like.heads, like.key_width, like.width
        self._states = torch.empty(shape, dtype=torch.float32, device=device)
        # An extra row after each ring absorbs the writes of inputs that are not kept.
        rings = len(layers), count, self.depth + 1, like.kept_width
        self._inputs = torch.empty(rings, dtype=like.taps.dtype, device=device)
        self.nbytes = self._states.nbytes + self._inputs.nbytes
        self.states = dict(zip(layers, self._states, strict=True))  # by their index in the network
        self.inputs = dict(zip(layers, self._inputs, strict=True))
        self.folded = [0] * count  # how many tokens each state holds

    def copy(self, source: int, target: int) -> None:
        self._states[:, target] = self._states[:, source]
        self._inputs[:, target] = self._inputs[:, source]
        self.folded[target] = self.folded[source]

    def zero_context(self, piece: Piece) -> None:
        self._states[:, piece.state_slot] = 0
        self._inputs[:, piece.state_slot] = 0
        self.folded[piece.state_slot] = piece.start


class Span(NamedTuple):
    """A piece's work in a recurrent layer. All but the first two fields are positions."""

    state_slot: int
    row: int  # of the piece's first token, in the batch
    folded: int  # tokens from here to `start` are accepted drafts, not yet folded in
    start: int
    settled: int
    end: int

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.end - self.start)


class Recurrence:
    """The recurrent layers' part of one forward pass."""

    def __init__(self, store: StateStore, pieces: list[Piece], tables: Tables) -> None:
        self.store = store
        self.short: list[Span] = []
        self.long: list[Span] = []
        depth, places = store.depth, list[int]()
        for piece in pieces:
            folded = store.folded[piece.state_slot] if piece.start else 0
            assert folded <= piece.start <= folded + MAX_DRAFTS and folded <= piece.settled
            store.folded[piece.state_slot] = piece.settled
            span = Span(
                piece.state_slot, len(places), folded, piece.start, piece.settled, piece.end
            )
            (self.long if span.end - folded > LONGEST_SERIAL else self.short).append(span)
            ring, kept = piece.state_slot * (depth + 1), max(piece.start, piece.end - depth)
            places += [depth] * (kept - piece.start)
            places += [ring + at % depth for at in range(kept, piece.end)]
        self._places = tables.per_token(places + [depth] * ((tables.size or 0) - len(places)))
        numbers = [number for span in self.short for number in span]
        self.table = tables.per_token(numbers, len(Span._fields))

    def keep(self, layer: int, inputs: Tensor) -> None:
        """Store a layer's newest inputs in the rings. Call it after the layer has run."""
        rings = self.store.inputs[layer].flatten(0, 1)
        rings.index_copy_(0, self._places, inputs[:, : rings.shape[1]])


def recur(weights: DeltaWeights, recurrence: Recurrence, layer: int, inputs: Tensor) -> Tensor:
    """A layer's output for each token, before its last projection."""
    output = inputs.new_zeros(len(inputs), weights.heads * weights.width)
    for span in (*recurrence.short, *recurrence.long):
        output[span.rows] = recur_span(delta_rule, weights, recurrence.store, layer, span, inputs)
    return output


def recur_span(
    rule: DeltaRule,
    weights: DeltaWeights,
    store: StateStore,
    layer: int,
    span: Span,
    inputs: Tensor,
) -> Tensor:
    ring, state = store.inputs[layer][span.state_slot], store.states[layer][span.state_slot]
    if not span.folded:
        state.zero_()
    own, gates = inputs[span.rows].tensor_split([weights.kept_width], dim=1)
    first = span.folded - len(weights.taps) + 1
    earlier = [ring[at % store.depth, None] for at in range(max(first, 0), span.start)]
    seen = torch.cat([own.new_zeros(max(-first, 0), own.shape[1]), *earlier, own])
    columns = _rule_inputs(weights, seen)

    outputs, certain = [], span.settled - span.folded
    if certain:
        output, folded = rule(*(each[:certain] for each in columns), state)
        state.copy_(folded)
        outputs.append(output)
    if span.end > span.settled:
        outputs.append(rule(*(each[certain:] for each in columns), state)[0])
    mixed = torch.cat(outputs)[span.start - span.folded :].float()
    normed = functional.rms_norm(mixed, (weights.width,), weights.gains.float(), weights.epsilon)
    return normed.flatten(1) * functional.silu(gates)


def _rule_inputs(weights: DeltaWeights, seen: Tensor) -> tuple[Tensor, ...]:
    """`seen` begins with the inputs that the first token's convolution looks back on."""
    size, channels = weights.taps.shape
    count = len(seen) - size + 1
    convolved = seen.new_zeros(count, channels, dtype=torch.float32)
    for tap, weight in enumerate(weights.taps):
        convolved.addcmul_(seen[tap : tap + count, :channels], weight)
    keys = weights.key_heads * weights.key_width
    query, key, value = functional.silu(convolved).to(seen.dtype).tensor_split([keys, 2 * keys], 1)
    strength, decay = seen[size - 1 :, channels:].float().chunk(2, dim=1)
    return (
        query.view(count, weights.key_heads, -1),
        key.view(count, weights.key_heads, -1),
        value.view(count, weights.heads, -1),
        weights.rates * functional.softplus(decay + weights.rate_biases),
        strength.sigmoid(),
    )


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, strength: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """For each token, decay the state, and move its value at the key towards the new value.

    The corrections within a chunk depend on each other linearly, so one triangular solve gives all.
    """

    def unit(heads: Tensor) -> Tensor:
        scaled = heads * (heads.square().sum(dim=-1, keepdim=True) + L2_EPSILON).rsqrt()
        return scaled.repeat_interleave(len(state) // heads.shape[1], dim=1)

    columns = unit(query.float()) * query.shape[-1] ** -0.5, unit(key.float()), value.float()
    columns_by_head = (
        each.transpose(0, 1).split(_CHUNK, dim=1)
        for each in (*columns, decay[..., None], strength[..., None])
    )
    outputs = []
    for queries, keys, values, decays, strengths in zip(*columns_by_head, strict=True):
        total = decays.cumsum(dim=1)
        left, between = total.exp(), (total - total.mT).exp().tril()
        corrections = torch.linalg.solve_triangular(
            strengths * (keys @ keys.mT) * between,
            strengths * (values - left * (keys @ state)),
            upper=False,
            unitriangular=True,
        )
        outputs.append(left * (queries @ state) + (queries @ keys.mT * between) @ corrections)
        state = (left[:, -1:] * state).baddbmm_(keys.mT * between[:, -1:], corrections)
    return torch.cat(outputs, dim=1).transpose(0, 1), state

"""Qwen3.5's linear-attention layers, for ragged batches with drafts.

Such a layer folds every token into one state, and a fold cannot be undone. So drafts are never
folded into the stored state. Their projected inputs wait in the seat instead, beside the few
inputs that the convolution looks back on. The next piece says by its `start` how many of them
were accepted, and those are folded in then.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5

from engine_adapter.hosted.model.batch import MAX_DRAFTS, Piece, upload

_CHUNK = 64  # the delta rule's own chunk size
_WIDTHS = (1, 8, _CHUNK)  # pieces are padded only among those up to the same one of these


class Seats:
    """The recurrent state of every sequence."""

    def __init__(self, layers: list[Any], count: int, device: torch.device) -> None:
        first = layers[0]
        self.lookback: int = first.conv_kernel_size - 1
        self.states = torch.empty(
            (len(layers), count, first.num_v_heads, first.head_k_dim, first.head_v_dim),
            dtype=torch.float32,
            device=device,
        )
        self.inputs = torch.empty(
            (
                len(layers),
                count,
                self.lookback + MAX_DRAFTS,
                first.conv_dim + 2 * first.num_v_heads,
            ),
            dtype=first.conv1d.weight.dtype,
            device=device,
        )
        self.folded = [0] * count  # how many tokens each state holds

    def copy(self, source: int, target: int) -> None:
        self.states[:, target] = self.states[:, source]
        self.inputs[:, target] = self.inputs[:, source]
        self.folded[target] = self.folded[source]

    def clear(self, seat: int, folded: int = 0) -> None:
        self.states[:, seat].zero_()
        self.inputs[:, seat].zero_()
        self.folded[seat] = folded


@dataclass(frozen=True, slots=True)
class _Group:
    """Pieces padded to a rectangle: `settled` columns to fold in, then columns of drafts.

    Indices refer to a table of the seats' waiting inputs followed by the batch's inputs.
    """

    seats: Tensor
    settled: int
    windows: Tensor  # (pieces, columns, kernel): the inputs that each column's convolution sees
    real: Tensor  # (pieces, columns, 1): zero for padding
    waiting: Tensor  # (pieces, depth): the inputs that the seats keep
    cells: Tensor  # the columns that are tokens of the batch
    rows: Tensor  # and where those tokens are in the batch


class Recurrence:
    """The recurrent layers' part of one forward pass."""

    def __init__(self, seats: Seats, pieces: list[Piece]) -> None:
        self.seats = seats
        # Padding costs as much as tokens do, and each group costs a round of launches.
        alike: dict[tuple[str, int], list[tuple[int, Piece]]] = {}
        row = 0
        for piece in pieces:
            if piece.start == 0:
                seats.clear(piece.seat)
            columns = piece.end - seats.folded[piece.seat]
            kind = next((("up to", n) for n in _WIDTHS if columns <= n), ("alone", row))
            alike.setdefault(kind, []).append((row, piece))
            row += len(piece.tokens)
        self.groups = [self._group(batch) for batch in alike.values()]

    def _group(self, batch: list[tuple[int, Piece]]) -> _Group:
        seats = self.seats
        lookback, depth = seats.lookback, seats.inputs.shape[2]
        settled = max(piece.settled - seats.folded[piece.seat] for _, piece in batch)
        width = settled + max(piece.end - piece.settled for _, piece in batch)
        windows = np.zeros((len(batch), width, lookback + 1), np.int64)
        real = np.zeros((len(batch), width, 1), np.float32)
        waiting, cells, rows = [], [], []
        for index, (row, piece) in enumerate(batch):
            folded = seats.folded[piece.seat]
            assert folded <= piece.start and folded <= piece.settled <= piece.end
            own = np.arange(row, row + len(piece.tokens))
            kept = index * depth + np.arange(lookback + piece.start - folded)
            inputs = np.concatenate((kept, len(batch) * depth + own))
            certain = piece.settled - folded
            columns = np.r_[:certain, settled : settled + piece.end - piece.settled]
            windows[index] = inputs[-1]  # padding reads its own sequence, so no NaN crosses over
            windows[index, columns] = np.lib.stride_tricks.sliding_window_view(inputs, lookback + 1)
            real[index, columns] = 1
            waiting.append(np.resize(inputs[certain:], depth))
            cells.append(index * width + columns[piece.start - folded :])
            rows.append(own)
            seats.folded[piece.seat] = piece.settled
        device = seats.states.device
        return _Group(
            upload([piece.seat for _, piece in batch], device),
            settled,
            upload(windows, device),
            upload(real, device, np.float32),
            upload(np.stack(waiting), device),
            upload(np.concatenate(cells), device),
            upload(np.concatenate(rows), device),
        )


class DeltaNet(nn.Module):
    """Stands in for transformers' `GatedDeltaNet`, and uses its weights."""

    def __init__(self, layer: Any, index: int) -> None:
        super().__init__()
        self.layer: Any = layer
        self.index = index

    def forward(self, hidden_states: Tensor, recurrence: Recurrence, **_: object) -> Tensor:
        layer, hidden = self.layer, hidden_states[0]
        projections = layer.in_proj_qkv, layer.in_proj_b, layer.in_proj_a
        inputs = torch.cat([project(hidden) for project in projections], dim=-1)
        mixed = hidden.new_empty(len(hidden), layer.num_v_heads, layer.head_v_dim)
        for group in recurrence.groups:
            output = self._mix(inputs, group, recurrence.seats)
            mixed.index_copy_(0, group.rows, output.flatten(0, 1).index_select(0, group.cells))
        gate = layer.in_proj_z(hidden).view(-1, layer.head_v_dim)
        gated = layer.norm(mixed.view(-1, layer.head_v_dim), gate)
        projected: Tensor = layer.out_proj(gated.view(1, len(hidden), -1))
        return projected

    def _mix(self, inputs: Tensor, group: _Group, seats: Seats) -> Tensor:
        layer, heads = self.layer, self.layer.num_v_heads
        table = torch.cat((seats.inputs[self.index, group.seats].flatten(0, 1), inputs))
        seats.inputs[self.index].index_copy_(0, group.seats, table[group.waiting])

        seen, strength, decay = torch.split(
            table[group.windows], [layer.conv_dim, heads, heads], -1
        )
        convolved = (seen.float() * layer.conv1d.weight[:, 0].T).sum(dim=2).to(inputs.dtype)
        widths = [layer.key_dim, layer.key_dim, layer.value_dim]
        query, key, value = torch.split(functional.silu(convolved), widths, dim=-1)
        # With no strength and no decay, a column of padding leaves the state as it was.
        beta = strength[:, :, -1].sigmoid() * group.real.to(inputs.dtype)
        rate = functional.softplus(decay[:, :, -1].float() + layer.dt_bias)
        share = heads // layer.num_k_heads
        columns = (
            torch.unflatten(query, -1, (-1, layer.head_k_dim)).repeat_interleave(share, dim=2),
            torch.unflatten(key, -1, (-1, layer.head_k_dim)).repeat_interleave(share, dim=2),
            torch.unflatten(value, -1, (-1, layer.head_v_dim)),
            -layer.A_log.float().exp() * rate * group.real,
            beta,
        )

        state, outputs = seats.states[self.index].index_select(0, group.seats), []
        if group.settled:
            output, state = _delta_rule([part[:, : group.settled] for part in columns], state)
            seats.states[self.index].index_copy_(0, group.seats, state)
            outputs.append(output)
        if group.settled < beta.shape[1]:
            outputs.append(_delta_rule([part[:, group.settled :] for part in columns], state)[0])
        return torch.cat(outputs, dim=1)


def _delta_rule(columns: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    query, key, value, decay, beta = columns
    length = query.shape[1]
    rule: Any = qwen3_5.torch_recurrent_gated_delta_rule
    if length > 1:  # padding a few drafts to a whole chunk would be most of the work
        rule = partial(qwen3_5.torch_chunk_gated_delta_rule, chunk_size=min(length, _CHUNK))
    output, state = rule(
        query,
        key,
        value,
        g=decay,
        beta=beta,
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return output, state

"""A pass's inputs, and the attention function that is registered with transformers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

from engine_adapter.hosted.model.attention import Attention
from engine_adapter.hosted.model.layers.recurrent import Recurrence

IMPLEMENTATION = "burstgate_paged"  # its name to transformers


@dataclass(frozen=True, slots=True)
class Batch:
    """The inputs of one pass, on the device. Layers get it as their argument `batch`."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor  # in the paged cache, and 0 for padding
    earlier: Tensor  # for a draft head, the previous token's slot
    wanted: Tensor  # the rows that need logits, then padding
    attention: dict[int, Attention]  # by the layer's index, as is `windows`
    windows: dict[int, int | None]
    recurrence: Recurrence | None

    def attend(
        self, layer: int, query: Tensor, entries: Tensor, scale: float, sinks: Tensor | None
    ) -> Tensor:
        """Store each token's keys and values, and attend. Tensors are (tokens, heads, width)."""
        attention = self.attention[layer]
        attention.entries(layer).index_copy_(0, attention.slots, entries)
        return attention(layer, query, scale, self.windows[layer], sinks)


def _paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    batch: Batch,
    scaling: float | None = None,
    s_aux: Tensor | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """The function that transformers calls, with tensors of (1, heads, tokens, width)."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    if (width := value.shape[-1]) < key.shape[-1]:  # DeepSeek's values are narrower than its keys
        value = functional.pad(value, (0, key.shape[-1] - width))
    entries, scale = torch.cat((key, value), dim=1), scaling or key.shape[-1] ** -0.5
    output = batch.attend(module.layer_idx, query, entries, scale, s_aux)
    return output[None, ..., :width].contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _paged_attention)

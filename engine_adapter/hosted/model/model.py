"""A transformers decoder, run by its own `forward` over ragged batches with a paged memory."""

from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from engine_adapter.hosted.model.architecture import only_logits, read_architecture
from engine_adapter.hosted.model.attention import Geometry
from engine_adapter.hosted.model.batch import BLOCK_SIZE
from engine_adapter.hosted.model.layers.inputs import IMPLEMENTATION, Batch
from engine_adapter.hosted.model.layers.operations import Kernels
from engine_adapter.hosted.model.layers.recurrent import StateStore
from engine_adapter.hosted.model.layers.stand_ins import DeltaNet
from engine_adapter.hosted.model.runner import Footprint, Runner
from engine_adapter.hosted.model.windows import WIDEST_WINDOW, Rings, ring_blocks
from engine_adapter.hosted.scheduling.cache import Cache

NORMED = -1  # in `Tap.taps`, the hidden state after the final norm


class Tap(Protocol):
    """Receives hidden states from every pass, inside the pass's CUDA graph."""

    @property
    def taps(self) -> tuple[int, ...]:
        """The layers whose inputs are wanted. One past the last means the last one's output."""

    def keep(self, states: list[Tensor], slots: Tensor) -> None: ...


class Model(Runner):
    def __init__(
        self,
        network: Any,
        vocabulary_size: int | None = None,
        kernels: Kernels | None = None,
        int8: bool = False,
    ) -> None:
        """Wrap a causal language model in place. It samples only ids below `vocabulary_size`."""
        self.config = config = network.config.get_text_config()
        found = read_architecture(network.config)
        only_logits(network)
        network.set_attn_implementation(IMPLEMENTATION)
        self.context_length = found.context_length
        # Checkpoints pad their embeddings with rows that are no token.
        self.vocabulary_size = min(config.vocab_size, vocabulary_size or config.vocab_size)
        self.embedding: Any = network.get_input_embeddings()
        like, windowed = self.embedding.weight, {at: n for at, n in found.windows.items() if n}
        window = max(windowed.values(), default=None)
        shape = found.heads, found.key_heads, found.width
        geometry = Geometry(*shape, like.dtype, like.device, window, found.sinks)
        super().__init__(network, geometry, found.windows, kernels, int8)

        self.network = network
        self.lm_head: torch.nn.Module = network.get_output_embeddings()
        recurrent = (layer for layer in network.modules() if isinstance(layer, DeltaNet))
        self._recurrent = {layer.index: layer.weights for layer in recurrent}
        in_rings = window and window <= WIDEST_WINDOW and len(windowed) < len(found.windows)
        self._ringed = list(windowed) if in_rings else []
        self._paged = [layer for layer in found.windows if layer not in self._ringed]
        self.tap: Tap | None = None
        self._tapped: dict[int, Tensor] = {}

    @property
    def footprint(self) -> Footprint:
        ring = ring_blocks(self.geometry.window or 0) * BLOCK_SIZE * self.geometry.token_bytes
        state_slot = len(self._ringed) * ring
        if self._recurrent:
            state_slot += StateStore(self._recurrent, 1, torch.device("meta")).nbytes
        return Footprint(super().footprint.token, state_slot)

    def allocate(self, tokens: int, state_slots: int, spare_slots: int = 0) -> Cache:
        """Allocate the cache for at least `tokens` tokens, and up to `state_slots` sequences."""
        count = state_slots + spare_slots
        self._state_store = (
            StateStore(self._recurrent, count, self.device) if self._recurrent else None
        )
        self._rings = Rings(self.geometry, self._ringed, count) if self._ringed else None
        copy_state = self._copy_state if self._slot_stores else None
        cache = Cache(-(-tokens // BLOCK_SIZE), BLOCK_SIZE, state_slots, copy_state, spare_slots)
        self.attach(cache)
        return cache

    def set_tap(self, tap: Tap) -> None:
        def entering(index: int, layer: object, inputs: tuple[Tensor, ...]) -> None:
            self._tapped[index] = inputs[0][0]

        def leaving(layer: object, inputs: object, output: Tensor) -> None:
            self._tapped[NORMED] = output[0]

        self.tap, decoder = tap, self.network.get_decoder()
        for index in {*tap.taps} - {NORMED}:
            [*decoder.layers, decoder.norm][index].register_forward_pre_hook(
                partial(entering, index)
            )
        if NORMED in tap.taps:
            decoder.norm.register_forward_hook(leaving)

    def run(self, batch: Batch) -> Tensor:
        logits: Tensor = self.network(
            batch.tokens[None],
            position_ids=batch.positions[None],
            use_cache=False,
            logits_to_keep=batch.wanted,
            batch=batch,
        ).logits
        if self.tap:
            self.tap.keep([self._tapped[index] for index in self.tap.taps], batch.slots)
            self._tapped.clear()
        return logits[0]

    def _finish(self, output: Tensor, batch: Batch) -> Tensor:
        return output[:, : self.vocabulary_size].to(torch.float32, copy=True)

    def _copy_state(self, source: int, target: int) -> None:
        for own in self._slot_stores:
            own.copy(source, target)

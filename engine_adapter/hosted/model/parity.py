"""Whether the engine computes what transformers does, checked at start on the real weights."""

import random
from typing import Any

import torch
from torch import Tensor

from engine_adapter.hosted.model.architecture import Unsupported, only_logits
from engine_adapter.hosted.model.batch import BLOCK_SIZE, Piece
from engine_adapter.hosted.model.layers.stand_ins import DeltaNet, Experts, stand_in_for
from engine_adapter.hosted.model.model import Model

# For two sequences that run together: the tokens that each step commits, and its rejected drafts.
_STEPS = [((12, 0), (3, 2)), ((1, 4), (15, 0)), ((5, 1), (1, 0)), ((2, 0), (1, 3))]
# In 16 bits, a correct pass is off by up to 0.1. A missing scale or position is off by 1 or more.
TOLERANCE, _TOLERANCE_IN_FLOAT32 = 0.25, 0.01


def checked_model(network: Any, vocabulary_size: int, int8: bool = False) -> Model:
    """Wrap a network in a `Model`, and raise `Unsupported` if that changes its logits."""
    if any(stand_in_for(layer) in (Experts, DeltaNet) for layer in network.modules()):
        # transformers cannot run packed experts, and rounding alone can change which expert is
        # chosen. So these families rely on their parity tests, and on the kernels' trial.
        return Model(network, vocabulary_size, int8=int8)

    dice, length = random.Random(0), sum(step[0][0] for step in _STEPS)
    texts = [dice.choices(range(vocabulary_size), k=length) for _ in _STEPS[0]]
    with torch.inference_mode():
        only_logits(network)
        expected = network(torch.tensor(texts, device=network.device), use_cache=False).logits
    if expected.isnan().any():
        raise FloatingPointError(f"its numbers overflow in {network.dtype}; try --dtype float32")
    model = Model(network, vocabulary_size, int8=int8)
    exact = expected.dtype == torch.float32 and not int8
    off = distance(_in_steps(model, texts), expected[..., :vocabulary_size].float())
    if not off <= (_TOLERANCE_IN_FLOAT32 if exact else TOLERANCE):
        raise Unsupported(f"layers whose logits it gets wrong (by {off:.2g} of their spread)")
    return model


def distance(found: Tensor, expected: Tensor) -> float:
    """The mean distance between rows of logits, relative to the spread of `expected`."""
    spread = (expected - expected.mean(dim=-1, keepdim=True)).norm(dim=-1)
    return float(((found - expected).norm(dim=-1) / spread.clamp(min=1e-6)).mean())


def _in_steps(model: Model, texts: list[list[int]]) -> Tensor:
    """The logits of every committed token, when the texts are read together as `_STEPS` says."""
    blocks = len(texts[0]) // BLOCK_SIZE + 2
    model.allocate(len(texts) * blocks * BLOCK_SIZE, len(texts))
    rows: list[list[Tensor]] = [[] for _ in texts]
    for step in _STEPS:
        pieces = []
        for state_slot, (count, drafts) in enumerate(step):
            start = len(rows[state_slot])
            own = range(1 + state_slot * blocks, 1 + (state_slot + 1) * blocks)
            tokens = texts[state_slot][start : start + count] + [0] * drafts
            pieces.append(Piece(tokens, start, start + count, own, state_slot, len(tokens)))
        logits = torch.split(model.forward(pieces), [piece.wanted for piece in pieces])
        for piece, each in zip(pieces, logits, strict=True):
            rows[piece.state_slot] += each[: piece.settled - piece.start]
    return torch.stack([torch.stack(each) for each in rows])

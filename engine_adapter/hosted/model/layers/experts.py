"""A mixture of experts: its weights, plain or in packed MXFP4, and its portable form."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

PACKED_RUN = 128  # inputs whose codes make 16 words, and whose 4 scales make one

_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Mxfp4:
    """Every expert's matrix, in 4-bit codes that share a power of two among 32 inputs.

    A checkpoint's codes are reordered within each run of 128, so that each thread of a tensor core
    loads the very codes that it multiplies. Code `4 * half + pair` of word `4 * lane + group` is
    for input `32 * group + 8 * pair + 2 * lane + half`.
    """

    def __init__(self, blocks: Tensor, scales: Tensor) -> None:
        """`scales` is (experts, outputs, groups), and `blocks` has 16 bytes for each."""
        experts, outputs, groups = scales.shape
        self.shape = experts, outputs, 32 * groups
        spare = -groups % (PACKED_RUN // 32)
        runs = functional.pad(blocks, (0, 0, 0, spare)).view(experts, outputs, -1, 4, 4, 4)
        by_lane = runs.movedim(-1, -3)
        codes = torch.cat((by_lane & 15, by_lane >> 4), dim=-1)
        self.words = (codes[..., ::2] | codes[..., 1::2] << 4).flatten(2).view(torch.int32)
        # The kernel reads a code as a float that is 2**126 times too small. So the scales are
        # raised as far as a float allows, and `gain` corrects the product.
        largest = int(scales.max())
        self.gain = 2.0 ** (largest - 128)
        raised = functional.pad((scales.short() + 254 - largest).clamp_(0).byte(), (0, spare))
        self.scales = raised.view(torch.int32).mT.contiguous()  # (experts, runs, outputs)

    def __getitem__(self, expert: int) -> Tensor:
        """One expert's matrix, in float32."""
        pairs = self.words[expert].view(torch.uint8)
        codes = torch.stack((pairs & 15, pairs >> 4), dim=-1).view(-1, 4, 4, 2, 4)
        codes = codes.permute(0, 2, 4, 1, 3).reshape(len(pairs), -1, 32)
        values = torch.tensor([*_FP4, *(-each for each in _FP4)], device=pairs.device)[codes.int()]
        scales = self.scales[expert].T.contiguous().view(torch.uint8)[..., None]
        return (values * (scales - 253.0).exp2() * self.gain).flatten(1)[:, : self.shape[2]]

    @property
    def nbytes(self) -> int:
        return self.words.nbytes + self.scales.nbytes


@dataclass(frozen=True, slots=True)
class Mixture:
    """Each token goes to the `top` experts with the highest scores, and their outputs are added."""

    top: int
    widen: Tensor | Mxfp4  # (experts, 2 × inner width, width): gates, then values
    narrow: Tensor | Mxfp4  # (experts, width, inner width)
    softmax: bool = True  # whether an expert's weight is the softmax of the scores, or its score
    normalise: bool = True  # whether the chosen experts' weights are scaled to add up to one
    # The rest are gpt-oss's.
    widen_bias: Tensor | None = None
    narrow_bias: Tensor | None = None
    interleaved: bool = False  # whether gates and values alternate
    steepness: float = 1.0
    limit: float = math.inf
    shift: float = 0.0


def mix(
    mixture: Mixture, hidden: Tensor, scores: Tensor, slots: Tensor, residual: Tensor
) -> Tensor:
    """`residual` plus the experts' output. A row whose slot is 0 is padding, and gets none."""
    chosen = scores.argsort(dim=-1, descending=True, stable=True)[:, : mixture.top]
    weights = (scores.float().softmax(dim=-1) if mixture.softmax else scores).gather(1, chosen)
    if mixture.normalise:
        weights = weights / weights.sum(dim=-1, keepdim=True)
    chosen = chosen.masked_fill(slots[:, None] == 0, -1)
    output = residual.to(torch.float32, copy=True)
    for expert in sorted({*chosen.flatten().tolist()} - {-1}):
        rows, ranks = (chosen == expert).nonzero(as_tuple=True)
        wide = _project(hidden[rows], mixture.widen, mixture.widen_bias, expert)
        inner = _gate(mixture, wide.float()).to(hidden.dtype)
        own = _project(inner, mixture.narrow, mixture.narrow_bias, expert)
        output.index_add_(0, rows, own * weights[rows, ranks, None].float())
    return output.to(residual.dtype)


def _project(hidden: Tensor, weights: Tensor | Mxfp4, biases: Tensor | None, expert: int) -> Tensor:
    bias = None if biases is None else biases[expert].to(hidden.dtype)
    return functional.linear(hidden, weights[expert].to(hidden.dtype), bias)


def _gate(mixture: Mixture, wide: Tensor) -> Tensor:
    gates, values = (wide[:, ::2], wide[:, 1::2]) if mixture.interleaved else wide.chunk(2, dim=1)
    gates, values = gates.clamp(max=mixture.limit), values.clamp(-mixture.limit, mixture.limit)
    return (values + mixture.shift) * gates * (gates * mixture.steepness).sigmoid()

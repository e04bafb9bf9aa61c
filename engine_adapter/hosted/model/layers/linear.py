"""Linear layers, whose matrices are packed, and optionally quantised, on a CPU.

On an x86 CPU, oneDNN multiplies a packed matrix by a few rows for little more than the price of
one. The default BLAS does not, and that price decides whether drafts pay.
"""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

_SMALL = 1 << 16  # weights in a matrix that is not worth packing
_PACKED_FOR_ROWS = 16
_ROUNDED_AT_ONCE = 4096  # rows of a matrix, which take four bytes a weight meanwhile


class Linear(nn.Module):
    """One or more projections of the same input, with their outputs side by side."""

    def __init__(self, weights: list[Tensor], biases: list[Tensor | None]) -> None:
        super().__init__()
        self.outputs = sum(map(len, weights))
        self.weight = _joined(weights)
        given = [bias for bias in biases if bias is not None]
        self.bias = _joined(given) if given else None
        self._steps: Tensor | None = None  # each row's scale, under int8

    @classmethod
    def of(cls, *parts: nn.Linear) -> "Linear":
        return cls([part.weight for part in parts], [part.bias for part in parts])

    def pack(self, int8: bool) -> None:
        weight = self.weight
        if weight.is_mkldnn or weight.numel() <= _SMALL or not packs(weight.device, weight.dtype):
            return
        if int8:
            self._steps = torch.empty(self.outputs)
            self._zeros = torch.zeros(self.outputs, dtype=torch.int64)
            rounded = torch.empty_like(weight, dtype=torch.int8)
            for first in range(0, self.outputs, _ROUNDED_AT_ONCE):
                part = slice(first, first + _ROUNDED_AT_ONCE)
                scaled, steps = _in_steps(weight[part])
                rounded[part], self._steps[part] = scaled.round_(), steps[:, 0]
            shape = _PACKED_FOR_ROWS, weight.shape[1]
            self.weight = torch.ops.onednn.qlinear_prepack(rounded, shape)
        else:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, _PACKED_FOR_ROWS)

    def forward(self, hidden: Tensor) -> Tensor:
        if not self.weight.is_mkldnn:
            return functional.linear(hidden, self.weight, self.bias)
        if not hidden.numel():  # a step may want no logits
            return hidden.new_empty((*hidden.shape[:-1], self.outputs))
        if self._steps is not None:
            return self._in_8_bits(hidden)
        output: Tensor = torch.ops.mkldnn._linear_pointwise(
            hidden, self.weight, self.bias, "none", [], ""
        )
        return output

    def added_to(self, residual: Tensor | None, hidden: Tensor) -> Tensor:
        """Add the projection to `residual`, in place. On a GPU that takes one launch, not two."""
        if residual is None:
            return self.forward(hidden)
        if self.weight.is_cpu or self.bias is not None:
            return residual.add_(self.forward(hidden))
        residual.flatten(0, -2).addmm_(hidden.flatten(0, -2), self.weight.T)
        return residual

    def _in_8_bits(self, hidden: Tensor) -> Tensor:
        """Multiply by the int8 matrix.

        The instructions need 8-bit inputs too, in which a few outliers would drown the rest. So
        each token becomes two rows: its rounded value, and the remainder.
        """
        scaled, steps = _in_steps(hidden.flatten(0, -2))
        coarse = scaled.round()
        rows = torch.cat((coarse, scaled.sub_(coarse).mul_(254).round_())).add_(128).byte()
        high, low = torch.ops.onednn.qlinear_pointwise(
            *(rows, 1.0, 128, self.weight, self._steps, self._zeros, None),
            *(1.0, 0, torch.float32, "none", [], ""),
        ).chunk(2)
        output: Tensor = high.add_(low, alpha=1 / 254).mul_(steps)
        if self.bias is not None:
            output += self.bias
        return output.to(hidden.dtype).view(*hidden.shape[:-1], self.outputs)


@cache
def packs(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether matrices can be packed. That needs private operators, which torch may lack."""
    return (
        device.type == "cpu"
        and (dtype == torch.float32 or (dtype == torch.bfloat16 and cpu_has_bfloat16()))
        and _cpu_has("avx2")
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


def cpu_has_bfloat16() -> bool:
    return _cpu_has("avx512_bf16", "amx_bf16")


def cpu_has_int8() -> bool:
    """Without these instructions, oneDNN's 8-bit products overflow in silence."""
    return _cpu_has("avx_vnni", "avx512_vnni", "amx_int8")


def _cpu_has(*features: str) -> bool:
    return any(map(torch.cpu.get_capabilities().get, features))


def _in_steps(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row scaled so that its largest magnitude is 127, and the scales."""
    steps = rows.abs().amax(dim=1, keepdim=True).float().div_(127).clamp_(min=1e-30)
    return rows / steps, steps


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if parts[1:] else parts[0].detach()

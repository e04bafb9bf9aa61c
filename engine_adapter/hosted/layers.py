"""Faster stand-ins for some of transformers' layers. They compute the same function."""

import torch
from torch import Tensor, nn
from torch.nn import functional

# Norms that multiply by their weight. Qwen3.5's multiply by one plus it, and are left alone.
_PLAIN_NORMS = {f"{family}RMSNorm" for family in ("Llama", "Qwen2", "Qwen3", "Qwen3Moe")}
_SMALL = 1 << 16  # weights in a matrix that is not worth converting a tensor for


class _FusedNorm(nn.Module):
    """One call where transformers makes eight, and on CUDA one kernel."""

    def __init__(self, weight: Tensor, epsilon: float) -> None:
        super().__init__()
        self.weight = weight
        self.epsilon = epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        return functional.rms_norm(hidden, self.weight.shape, self.weight, self.epsilon)


class _OneDnnLinear(nn.Module):
    """In float32 on a CPU, oneDNN multiplies a few rows for little more than the price of one.

    The default BLAS does not, and that price decides whether drafts pay.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, hidden: Tensor) -> Tensor:
        if hidden.numel() <= hidden.shape[-1]:
            return functional.linear(hidden, self.weight, self.bias)
        return functional.linear(hidden.to_mkldnn(), self.weight, self.bias).to_dense()


def streamline(network: nn.Module) -> None:
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if replacement := _stand_in(child):
                setattr(parent, name, replacement)


def _stand_in(layer: nn.Module) -> nn.Module | None:
    if type(layer).__name__ in _PLAIN_NORMS:
        return _FusedNorm(layer.get_parameter("weight"), vars(layer)["variance_epsilon"])
    if (
        type(layer) is nn.Linear
        and layer.weight.is_cpu
        and layer.weight.dtype == torch.float32
        and layer.weight.numel() > _SMALL
        and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    ):
        return _OneDnnLinear(layer)
    return None

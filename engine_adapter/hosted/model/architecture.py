"""Learns a network's attention layout from one pass with no weights, and refuses unknown ones.

A paged cache gives wrong results, with no error, for a layer that it does not expect. So the pass
records each call to the attention function, with its mask and arguments. That needs only the
configuration.
"""

import copy
import inspect
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM

from engine_adapter.context_length import context_length
from engine_adapter.hosted.model.layers.stand_ins import DeltaNet, stand_in_for

_RECORDING = "burstgate_recording"
_UNDERSTOOD = {"scaling", "s_aux", "sliding_window", "is_causal", "position_ids", "calls"}

# transformers imports flash-linear-attention with Qwen3.5. Only a GPU runs it.
warnings.filterwarnings("ignore", "Triton is not supported", module="fla")


class Unsupported(Exception):
    """The message completes "the hosted engine does not run"."""


@dataclass(frozen=True, slots=True)
class Architecture:
    heads: int
    key_heads: int
    width: int
    sinks: bool
    windows: dict[int, int | None]  # of each attention layer, by its index
    context_length: int
    weights: int
    tied: int  # weights that the embedding shares with the output layer


@dataclass(frozen=True, slots=True)
class _Mask:
    sees: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of a batch, head, query and key
    window: int | None


@dataclass(frozen=True, slots=True)
class _Call:
    layer: int
    shape: tuple[int, int, int, bool]
    mask: object
    arguments: dict[str, Any]


def read_architecture(config: Any) -> Architecture:
    """`config` is transformers', for a causal language model. Raises `Unsupported`."""
    text = config.get_text_config()
    length = context_length(text.to_dict()) or getattr(text, "max_position_embeddings", 0)
    if not length:
        raise Unsupported("a model that does not say how long its context is")
    calls: list[_Call] = []
    with torch.device("meta"), torch.inference_mode():
        with _refusing("this architecture as a text model"):
            network = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
                copy.deepcopy(config), dtype=torch.bfloat16, attn_implementation=_RECORDING
            )
        weights, embedding = network.num_parameters(), network.get_input_embeddings().weight
        tied = embedding.numel() * (network.get_output_embeddings().weight is embedding)
        _skip_recurrent_layers(network)
        if "position_ids" not in inspect.signature(network.forward).parameters:
            raise Unsupported("a model that counts positions by itself")
        only_logits(network)
        tokens = torch.zeros(1, 2, dtype=torch.int64)
        # With no mask given, transformers would read the positions to look for packed sequences.
        inputs = {"position_ids": tokens, "attention_mask": torch.ones(1, 2, device="cpu")}
        with _refusing("layers that cannot be given a paged cache"):
            network.eval()(tokens, **inputs, use_cache=False, logits_to_keep=tokens[0], calls=calls)
    if not calls:
        raise Unsupported("a model that does not use transformers' attention functions")
    if len({call.shape for call in calls}) > 1:
        raise Unsupported("attention layers of different shapes")
    windows = {call.layer: _window(call, length) for call in calls}
    if len(windows) < len(calls):
        raise Unsupported("layers that attend more than once")
    return Architecture(*calls[0].shape, windows, length, weights, tied)


def only_logits(network: Any) -> None:
    """Turn off the extra outputs that a fine-tune's configuration may have kept from training."""
    for config in (network.config, network.config.get_text_config()):
        config.output_router_logits = config.output_hidden_states = False
        config.output_attentions, config.return_dict = False, True


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except Unsupported:
        raise
    except Exception as error:
        reason = re.split(r"\n|\. | <", str(error).strip())[0]
        raise Unsupported(f"{what} ({reason})") from error


def _skip_recurrent_layers(parent: nn.Module) -> None:
    """Skip Qwen3.5's recurrent layers, and refuse others, which nearly all have a convolution."""
    for name, child in parent.named_children():
        if stand_in_for(child) is DeltaNet:
            setattr(parent, name, _Skipped())
        elif isinstance(child, nn.Conv1d):
            raise Unsupported("convolutional or recurrent layers other than Qwen3.5's")
        else:
            _skip_recurrent_layers(child)


class _Skipped(nn.Module):
    def forward(self, hidden_states: Tensor, **_: object) -> Tensor:
        return hidden_states


def _window(call: _Call, length: int) -> int | None:
    """A call's sliding window, or None. Raises `Unsupported` for any other mask or argument.

    The mask is tested at the end of the context, where any window or chunking is in effect.
    """
    for name, value in call.arguments.items():
        if name not in _UNDERSTOOD and (torch.is_tensor(value) or value):
            raise Unsupported(f"attention that takes the argument {name!r}")
    if not isinstance(mask := call.mask, _Mask):
        raise Unsupported("attention that makes its own mask")
    keys, zero = torch.arange(length), torch.tensor(0)
    query = keys[-2]
    expected = (keys <= query) & (keys > query - (mask.window or length))
    with suppress(RuntimeError):  # a chunked mask reads a tensor, which has no values here
        if torch.equal(mask.sees(zero, zero, query, keys).expand(length), expected):
            return mask.window
    raise Unsupported("attention that is neither causal nor a sliding window")


def _note_mask(mask_function: Any, local_size: int | None = None, **_: object) -> _Mask:
    return _Mask(mask_function, local_size)


def _note_call(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **arguments: Any
) -> tuple[Tensor, None]:
    if "calls" not in arguments:
        raise Unsupported("layers that do not pass their arguments on to attention")
    shape = query.shape[1], key.shape[1], key.shape[3], arguments.get("s_aux") is not None
    arguments["calls"].append(_Call(module.layer_idx, shape, attention_mask, arguments))
    return query.new_empty((1, query.shape[2], query.shape[1], value.shape[3])), None


AttentionMaskInterface.register(_RECORDING, _note_mask)
AttentionInterface.register(_RECORDING, _note_call)

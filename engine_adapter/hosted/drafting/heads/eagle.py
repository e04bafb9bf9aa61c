"""EAGLE-3 and P-EAGLE heads, in the original layout and in that of the speculators library."""

import copy
import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from engine_adapter.errors import StartupError
from engine_adapter.hosted.drafting.heads.head import HeadNetwork
from engine_adapter.hosted.model import loading
from engine_adapter.hosted.model.layers.inputs import IMPLEMENTATION, Batch
from engine_adapter.hosted.model.model import Model

log = logging.getLogger("burstgate.engine")

_LAYERS: dict[str, Any] = {"llama": llama.LlamaDecoderLayer, "qwen3": qwen3.Qwen3DecoderLayer}
_MASK_TOKEN_FIELDS = ("mask_token_id", "pard_token", "ptd_token_id")
_FOR_TRAINING = ("t2d", "verifier_", "rotary_emb")  # weights that only training uses


@dataclass(frozen=True, slots=True)
class EagleConfig:
    """A head's config.json, whichever layout it has."""

    name: str
    layer: Any  # transformers' configuration of its layers
    taps: tuple[int, ...]
    target_width: int
    draft_vocabulary: int
    rotated: int  # how much of each query and key RoPE turns
    norm_before_residual: bool
    norm_before_fc: bool
    fc_norm: bool
    norm_output: bool
    mask_token: int | None


def open_eagle(name: str, target: loading.ModelFiles) -> EagleConfig:
    """Read a head's configuration, and refuse one for another model before any weights come."""
    whole = loading.read_config(name, loading.fetch(name, ["config.json"]))
    with loading.explained(f"cannot read {name} as an EAGLE-3 head"):
        config = _read(name, whole, target.text_config["num_hidden_layers"])
    own, depth = target.text_config, target.text_config["num_hidden_layers"]
    if config.target_width != own["hidden_size"]:
        problem = f"states {config.target_width} wide, and {target.name}'s are {own['hidden_size']}"
    elif not target.vocabulary_size <= config.layer.vocab_size <= own["vocab_size"]:
        problem = f"{config.layer.vocab_size} tokens, and {target.name} has {own['vocab_size']}"
    elif not all(0 <= tap <= depth for tap in config.taps):
        problem = f"the states of layers {list(config.taps)}, and {target.name} has {depth} layers"
    else:
        # Only a note, since a model of the same shape, such as a fine-tune, may still gain.
        verifier = (whole.get("speculators_config") or {}).get("verifier") or {}
        if (made_for := verifier.get("name_or_path")) and made_for != target.name:
            log.info("The head %s was trained for %r.", name, made_for)
        return config
    raise StartupError(f"the head {name} is for another model: it takes {problem}")


def is_head(config: dict[str, Any]) -> bool:
    """Whether a config is a head's. Those in the original layout often claim to be Llamas."""
    fields = "speculators_model_type", "draft_vocab_size", "eagle_config"
    return any(map(config.get, fields)) or "Eagle3" in str(config.get("architectures"))


def _read(name: str, whole: dict[str, Any], depth: int) -> EagleConfig:
    if kind := whole.get("speculators_model_type"):
        if kind not in ("eagle3", "peagle"):
            raise ValueError(f"it is of the kind {kind!r}")
        layer = dict(whole["transformer_layer_config"])
    else:
        layer = dict(whole)
        if not is_head(whole):
            raise ValueError("its config.json is not one's. For a whole model, use draft=MODEL")
    if (family := layer.pop("model_type", "llama")) not in _LAYERS:
        raise ValueError(f"its layers are {family!r}, and not {' or '.join(_LAYERS)}")
    if whole.get("quantization_config"):
        raise ValueError("its weights are quantised")
    layers = AutoConfig.for_model(family, **layer, attn_implementation=IMPLEMENTATION)
    fields = whole | (whole.get("eagle_config") or {})
    if not fields.get("use_aux_hidden_state", True):
        raise ValueError("it takes the model's last state alone, as EAGLE-1 does")
    taps = fields.get("eagle_aux_hidden_state_layer_ids") or (2, depth // 2, depth - 3)
    share = layers.rope_parameters.get("partial_rotary_factor", 1)
    if (rotated := int(layers.head_dim * share)) not in range(2, layers.head_dim + 1, 2):
        raise ValueError(f"its RoPE would turn {rotated} of {layers.head_dim} dimensions")
    masks = (fields[key] for key in _MASK_TOKEN_FIELDS if fields.get(key) is not None)
    return EagleConfig(
        name,
        layers,
        taps=tuple(sorted(map(int, taps))),
        target_width=fields.get("target_hidden_size") or layers.hidden_size,
        draft_vocabulary=fields.get("draft_vocab_size") or layers.vocab_size,
        rotated=rotated,
        norm_before_residual=fields.get("norm_before_residual", kind == "eagle3"),
        norm_before_fc=fields.get("norm_before_fc", False),
        fc_norm=fields.get("fc_norm", False),
        norm_output=fields.get("norm_output", False),
        mask_token=next(masks, None),
    )


def _rope(config: EagleConfig) -> nn.Module:
    """RoPE over the first `config.rotated` dimensions, since Qwen3.5's heads rotate only those."""
    narrow = copy.deepcopy(config.layer)
    narrow.head_dim = config.rotated
    narrow.partial_rotary_factor = narrow.rope_parameters["partial_rotary_factor"] = 1.0
    return llama.LlamaRotaryEmbedding(narrow)


class Eagle(HeadNetwork):
    """An EAGLE-3 head, with its weights named as in the speculators library's files."""

    def __init__(self, config: EagleConfig) -> None:
        super().__init__()
        layer, self.config = config.layer, config
        self.taps, self.width = config.taps, layer.hidden_size

        def norm(width: int) -> nn.Module:
            return llama.LlamaRMSNorm(width, layer.rms_norm_eps)

        taken = len(config.taps) * config.target_width
        self.input_norm = norm(taken) if config.norm_before_fc else None
        each = [norm(config.target_width) for _ in config.taps if config.fc_norm]
        self.fc_norm = nn.ModuleList(each)
        self.fc = nn.Linear(taken, self.width, bias=False)
        self.embed_tokens: nn.Module = nn.Embedding(layer.vocab_size, self.width)
        kind = _LAYERS[layer.model_type]
        self.layers = nn.ModuleList(kind(layer, at) for at in range(layer.num_hidden_layers))
        each_layer: Any = self.layers
        for own, sight in zip(each_layer, getattr(layer, "layer_types", None) or (), strict=False):
            if sight == "sliding_attention":  # vLLM applies this window, and transformers does not
                own.self_attn.sliding_window = layer.sliding_window
        first = each_layer[0]
        first.hidden_norm = norm(self.width)
        for name in ("q_proj", "k_proj", "v_proj"):  # they take the embedding beside the state
            narrow = getattr(first.self_attn, name)
            wide = nn.Linear(2 * self.width, narrow.out_features, narrow.bias is not None)
            setattr(first.self_attn, name, wide)
        self.norm = norm(self.width)
        self.lm_head: nn.Module = nn.Linear(self.width, config.draft_vocabulary, bias=False)
        self.d2t: Tensor = nn.Buffer(torch.zeros(config.draft_vocabulary, dtype=torch.int64))
        with torch.device("cpu"):  # computed now, since nothing would load it off "meta"
            self.rotary_emb = _rope(config)

    def condense(self, states: list[Tensor]) -> Tensor:
        joined = torch.cat(states, dim=-1)
        if self.input_norm:
            joined = self.input_norm(joined)
        if self.fc_norm:
            parts = zip(self.fc_norm, joined.chunk(len(states), dim=-1), strict=True)
            joined = torch.cat([norm(part) for norm, part in parts], dim=-1)
        condensed: Tensor = self.fc(joined)
        return condensed

    def forward(self, tokens: Tensor, states: Tensor, positions: Tensor, batch: Batch) -> Tensor:
        first, *later = self.layers
        shared = {
            "position_embeddings": self.rotary_emb(states, positions[None]),
            "batch": batch,
            "attention_mask": None,
        }
        normed = first.hidden_norm(states)
        pairs = torch.cat((first.input_layernorm(self.embed_tokens(tokens)), normed), dim=-1)
        residual = normed if self.config.norm_before_residual else states
        mixed = residual + first.self_attn(pairs[None], **shared)[0]
        hidden: Tensor = mixed + first.mlp(first.post_attention_layernorm(mixed))
        for layer in later:
            hidden = layer(hidden, **shared)
        if self.config.norm_output:
            hidden = self.norm(hidden)
        return hidden.squeeze(0)

    def logits(self, states: Tensor) -> Tensor:
        logits: Tensor = self.lm_head(states if self.config.norm_output else self.norm(states))
        return logits[:, : self.config.draft_vocabulary]  # a shared lm_head may have more rows

    def token_ids(self, columns: Tensor) -> Tensor:
        return columns + self.d2t[columns]  # `d2t` holds offsets, and not ids


def count_weights(config: EagleConfig) -> int:
    """The head's parameters, counting an embedding even if it will share the model's."""
    with loading.explained(f"cannot read {config.name} as an EAGLE-3 head"), torch.device("meta"):
        return sum(weight.numel() for weight in Eagle(config).parameters())


def load_eagle(config: EagleConfig, model: Model) -> Eagle:
    name, dtype = config.name, model.geometry.dtype
    with loading.explained(f"cannot load the head {name}"):
        weights = {
            key.removeprefix("model.").replace("midlayer.", "layers.0."): value.to(
                model.device, dtype if value.is_floating_point() else torch.int64
            )
            for key, value in _weights(name).items()
            if not any(part in key for part in _FOR_TRAINING)
        }
    mask = weights.pop("mask_hidden", None)
    if mask is not None and mask.numel() != (taken := len(config.taps) * config.target_width):
        raise StartupError(f"the head {name}'s mask_hidden is {list(mask.shape)}, not [{taken}]")
    with torch.device("meta"):
        head = Eagle(config)
    expected = head.state_dict()
    # What a head leaves out, it shares with the model.
    if "embed_tokens.weight" not in weights and head.width == config.target_width:
        head.embed_tokens = model.embedding
        del expected["embed_tokens.weight"]
    if config.draft_vocabulary == config.layer.vocab_size:
        weights["d2t"] = torch.zeros_like(head.d2t, device=model.device)
        if "lm_head.weight" not in weights and head.width == config.target_width:
            head.lm_head = model.lm_head
            del expected["lm_head.weight"]
    _check_weights(name, weights, expected)
    head.load_state_dict(weights, strict=False, assign=True)
    head.rotary_emb.to(model.device)

    ids = head.token_ids(torch.arange(config.draft_vocabulary, device=model.device))
    if not 0 <= ids.min() <= ids.max() < config.layer.vocab_size:
        raise StartupError(f"the d2t of the head {name} leads outside its vocabulary")
    if mask is not None:
        if config.mask_token is None or not 0 <= config.mask_token < config.layer.vocab_size:
            fields = ", ".join(_MASK_TOKEN_FIELDS)
            raise StartupError(f"the head {name} is P-EAGLE, and needs a token in one of {fields}")
        with torch.no_grad():
            state = head.condense(list(mask.view(1, -1).chunk(len(config.taps), dim=-1)))
        head.mask = config.mask_token, state
    elif config.mask_token is not None:
        raise StartupError(f"the head {name} names a mask token, and lacks the weight mask_hidden")
    return head


def _weights(name: str) -> dict[str, Tensor]:
    folder = loading.fetch(name, ["*.safetensors"], ["*/*"])
    if weights := loading.read_weights(folder):
        return weights
    # The first heads to be published came only in torch's own format.
    if not (path := loading.fetch(name, ["pytorch_model.bin"]) / "pytorch_model.bin").is_file():
        raise StartupError(f"the head {name} has no safetensors file and no pytorch_model.bin")
    return dict(torch.load(path, map_location="cpu", weights_only=True))


def _check_weights(name: str, weights: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    for key, like in expected.items():
        if key not in weights:
            raise StartupError(f"the head {name} lacks the weight {key}")
        if weights[key].shape != like.shape:
            raise StartupError(
                f"the head {name} is for another model, or its config.json is: {key} is "
                f"{list(weights[key].shape)}, and not {list(like.shape)}"
            )
    if spare := sorted(weights.keys() - expected.keys()):
        raise StartupError(f"the head {name} has weights that EAGLE-3 has not, such as {spare[0]}")

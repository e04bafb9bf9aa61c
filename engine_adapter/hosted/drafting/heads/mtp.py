"""The multi-token prediction layer that Qwen3.5 and DeepSeek-V3 ship among their weights.

transformers does not load that layer. It is an ordinary decoder layer and a norm, so it is loaded
here as a one-layer model, whose experts are merged and whose FP8 is widened like the main model's.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from engine_adapter.errors import StartupError
from engine_adapter.hosted.drafting.heads.head import HeadNetwork
from engine_adapter.hosted.model import loading
from engine_adapter.hosted.model.layers.inputs import IMPLEMENTATION, Batch
from engine_adapter.hosted.model.model import NORMED, Model


@dataclass(frozen=True, slots=True)
class _Names:
    """Where a family keeps the layer. All but the first two are under `prefix`."""

    count: str  # the field of config.json that says how many there are
    prefix: str
    layer: str
    embedding_norm: str
    state_norm: str
    projection: str
    norm: str


_QWEN = _Names(
    "mtp_num_hidden_layers",
    "mtp.",
    "layers.0.",
    "pre_fc_norm_embedding",
    "pre_fc_norm_hidden",
    "fc",
    "norm",
)
_DEEPSEEK = _Names(
    "num_nextn_predict_layers",
    "model.layers.{depth}.",
    "",
    "enorm",
    "hnorm",
    "eh_proj",
    "shared_head.norm",
)
_COPIES = ("embed_tokens.", "shared_head.head.")  # copies of the model's own weights
_UNUSED = ("model.embed_tokens", "lm_head")  # the one-layer model needs dummies for these


def check_mtp(files: loading.ModelFiles) -> None:
    """Refuse a checkpoint that declares no such layer, before its weights come."""
    if not files.text_config.get(_names(files).count):
        raise StartupError(
            f"{files.name} has no MTP layer, which only Qwen3.5 and DeepSeek-V3 ship; "
            "use --speculate ngram, eagle=HEAD or draft=MODEL"
        )


class Mtp(HeadNetwork):
    taps = (NORMED,)

    def __init__(self, decoder: Any, entry: dict[str, nn.Module], model: Model) -> None:
        super().__init__()
        self.width = model.config.hidden_size
        self.layers, self.norm, self.rotary_emb = decoder.layers, decoder.norm, decoder.rotary_emb
        self.entry = nn.ModuleDict(entry)
        self._model = model
        # vLLM zeroes DeepSeek's first embedding. Do the same, to get the same drafts.
        self._blanks_first = model.config.model_type == "deepseek_v3"

    def condense(self, states: list[Tensor]) -> Tensor:
        return states[0]

    def forward(self, tokens: Tensor, states: Tensor, positions: Tensor, batch: Batch) -> Tensor:
        entry, embeddings = self.entry, self._model.embedding(tokens)
        if self._blanks_first:
            embeddings = embeddings.masked_fill(positions[:, None] == 1, 0)
        pairs = entry["embedding_norm"](embeddings), entry["state_norm"](states)
        hidden = entry["projection"](torch.cat(pairs, dim=-1))[None]
        rotation = self.rotary_emb(hidden, positions[None])
        hidden = self.layers[0](hidden, position_embeddings=rotation, batch=batch)
        normed: Tensor = self.norm(hidden[0])
        return normed

    def logits(self, states: Tensor) -> Tensor:
        logits: Tensor = self._model.lm_head(states)
        return logits[:, : self._model.vocabulary_size]


def load_mtp(files: loading.ModelFiles, model: Model) -> Mtp:
    names, width = _names(files), model.config.hidden_size
    prefix = names.prefix.format(depth=model.config.num_hidden_layers)
    with loading.explained(f"cannot load the MTP layer of {files.name}"):
        weights = {
            key.removeprefix(prefix): value
            for key, value in loading.read_weights(files.weights(), prefix).items()
            if not key.removeprefix(prefix).startswith(_COPIES)
        }
        own = names.embedding_norm, names.state_norm, names.projection, names.norm
        if missing := [name for name in own if f"{name}.weight" not in weights]:
            raise StartupError(
                f"{files.name} declares an MTP layer, and lacks its weights, such as "
                f"{prefix}{missing[0]}.weight; fine-tunes often leave them out"
            )
        embedding_norm, state_norm, projection, norm = (weights.pop(f"{n}.weight") for n in own)
        if f"{names.projection}.weight_scale_inv" in weights:
            raise ValueError(f"its {names.projection} is quantised")
        layer = {
            f"model.layers.0.{key.removeprefix(names.layer)}": value
            for key, value in weights.items()
            if key.startswith(names.layer)
        }
        unused = {f"{name}.weight": torch.zeros(1, width) for name in _UNUSED}
        decoder = _one_layer(files, model, layer | unused | {"model.norm.weight": norm})
        entry = {
            "embedding_norm": _holding(copy.deepcopy(decoder.norm), embedding_norm, model),
            "state_norm": _holding(copy.deepcopy(decoder.norm), state_norm, model),
            "projection": _holding(nn.Linear(2 * width, width, False, "meta"), projection, model),
        }
    return Mtp(decoder, entry, model)


def _names(files: loading.ModelFiles) -> _Names:
    return _DEEPSEEK if files.config["model_type"] == "deepseek_v3" else _QWEN


def _one_layer(files: loading.ModelFiles, model: Model, weights: dict[str, Tensor]) -> Any:
    config = copy.deepcopy(model.config)
    config.update({"num_hidden_layers": 1, "vocab_size": 1, "pad_token_id": None})
    config.tie_word_embeddings = False
    if config.model_type == "deepseek_v3":
        config.first_k_dense_replace -= model.config.num_hidden_layers
    else:
        config.layer_types = ["full_attention"]
    part = replace(files, name=f"the MTP layer of {files.name}")
    network = loading.load_part(part, config, weights, model.device, model.geometry.dtype)
    network.set_attn_implementation(IMPLEMENTATION)
    return network.model


def _holding(module: nn.Module, weight: Tensor, model: Model) -> nn.Module:
    module.load_state_dict({"weight": weight.to(model.device, model.geometry.dtype)}, assign=True)
    return module

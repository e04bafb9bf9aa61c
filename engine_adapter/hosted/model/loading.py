"""Fetches a checkpoint, and loads its weights. Every failure is a one-line `StartupError`."""

import json
import math
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from safetensors import safe_open
from tokenizers import Tokenizer
from torch import Tensor
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
)
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from engine_adapter.errors import StartupError
from engine_adapter.hosted import support
from engine_adapter.hosted.model.architecture import Unsupported, read_architecture
from engine_adapter.hosted.model.layers.experts import PACKED_RUN
from engine_adapter.hosted.model.layers.linear import packs

# Weights that the text's logits do not depend on.
_HARMLESS = re.compile(
    r"""
    visual\. | vision_ | audio_ | multi_modal_ | ^mtp\. | ^v_head\.  # parts with other jobs
    | rotary_emb\. | \.attn\.(masked_)?bias$                         # tables that are made afresh
    | \.(input|[qkv]|prob)_scale$                                    # for rounding activations
    """,
    re.VERBOSE,
)


@dataclass(frozen=True, slots=True)
class ModelFiles:
    name: str
    revision: str | None
    folder: Path
    config: dict[str, Any]
    tokenizer: Tokenizer
    vocabulary_size: int  # ids that are both a token and a row of the model
    eos: frozenset[int]

    @property
    def text_config(self) -> dict[str, Any]:
        return dict(self.config.get("text_config", self.config))

    def weights(self) -> Path:
        """Download the weights, and return their folder."""
        wanted = ["*.safetensors", "*.safetensors.index.json"]
        # gpt-oss keeps a second copy of its weights in folders.
        return fetch(self.name, wanted, ["*/*"], self.revision)


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Turn whatever a library raises into one line for the operator."""
    try:
        yield
    except StartupError:
        raise
    except Unsupported as error:
        problem = f"the hosted engine does not run {error}; serve it with --engine vllm"
        raise StartupError(f"{what}: {problem}") from error
    except Exception as error:
        lines = [line for line in str(error).splitlines() if line.strip()]
        raise StartupError(f"{what}: {lines[0] if lines else type(error).__name__}") from error


def open_model(name: str, revision: str | None = None) -> ModelFiles:
    """Read all but the weights, so that a model is refused before they are downloaded."""
    wanted = ["config.json", "generation_config.json", "tokenizer.json"]
    folder = fetch(name, wanted, revision=revision)
    config = read_config(name, folder)
    with explained(f"cannot use the configuration of {name}"):
        if problem := support.refusal(config):
            raise Unsupported(problem)
        text = config.get("text_config", config)
        extra = folder / "generation_config.json"
        generation = json.loads(extra.read_bytes()) if extra.is_file() else {}
        listed = [source.get("eos_token_id") for source in (generation, config, text)]
        eos = {token for ids in listed for token in (ids if isinstance(ids, list) else [ids])}
    with explained(f"cannot read the tokenizer.json of {name}"):
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.no_truncation()  # a fine-tune may have saved these settings from training
        tokenizer.no_padding()
        size = max(tokenizer.get_vocab().values()) + 1
        size = min(size, text.get("vocab_size", size))
    stops = frozenset(token for token in eos if isinstance(token, int) and 0 <= token < size)
    return ModelFiles(name, revision, folder, config, tokenizer, size, stops)


def read_config(name: str, folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").is_file():
        raise StartupError(f"{name} has no config.json, so it is not a model")
    with explained(f"cannot read the configuration of {name}"):
        return dict(json.loads((folder / "config.json").read_bytes()))


def count_weights(files: ModelFiles, device: torch.device, dtype: torch.dtype) -> tuple[int, int]:
    """How many weights will be held in `dtype`, and the bytes of those that stay packed.

    This needs only the configuration, and refuses an architecture that the engine does not run.
    """
    with explained(f"cannot use the configuration of {files.name}"):
        if files.config.get("model_type") not in CONFIG_MAPPING:
            raise Unsupported(f"the architecture {files.config.get('model_type')!r}")
        config = AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
        found, text = read_architecture(config), config.get_text_config()
    plain = found.weights + found.tied * packs(device, dtype)  # packing copies a tied output layer
    if not _stays_packed(files, device):
        return plain, 0
    rows = text.num_hidden_layers * text.num_local_experts
    shapes = (
        (2 * text.intermediate_size, text.hidden_size),
        (text.hidden_size, text.intermediate_size),
    )
    padded = sum(outputs * (inputs + -inputs % PACKED_RUN) for outputs, inputs in shapes)
    return plain - rows * sum(map(math.prod, shapes)), rows * padded * 17 // 32


def load_network(files: ModelFiles, device: torch.device, dtype: torch.dtype) -> Any:
    if not any((folder := files.weights()).glob("*.safetensors")):
        raise StartupError(f"{files.name} has no weights in the safetensors format")
    if _stays_packed(files, device):
        return load_packed(files, device, dtype)
    options = {"use_safetensors": True, "trust_remote_code": False}
    return _load(files, AutoModelForCausalLM, folder, dtype=dtype, device_map=device, **options)


def load_packed(files: ModelFiles, device: torch.device, dtype: torch.dtype) -> Any:
    """Load gpt-oss with its experts still in MXFP4, which transformers would widen."""
    with explained(f"cannot load {files.name}"):
        network = packed_skeleton(AutoConfig.from_pretrained(files.folder), device, dtype)
        weights = {
            name: value.to(device, dtype if value.is_floating_point() else None)
            for name, value in read_weights(files.weights()).items()
        }
        _check_complete(files, *network.load_state_dict(weights, strict=False, assign=True))
    return network


def packed_skeleton(config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """A gpt-oss whose weights have the names and shapes of a packed checkpoint's, and no values."""
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(config, dtype=dtype)  # type: ignore[no-untyped-call]
        for layer in network.model.layers:
            for name in ("gate_up_proj", "down_proj"):
                experts, inputs, outputs = getattr(layer.mlp.experts, name).shape
                delattr(layer.mlp.experts, name)
                blocks = torch.empty(experts, outputs, inputs // 32, 16, dtype=torch.uint8)
                layer.mlp.experts.register_buffer(f"{name}_blocks", blocks)
                layer.mlp.experts.register_buffer(f"{name}_scales", blocks[..., 0])
    network.model.rotary_emb = type(network.model.rotary_emb)(config).to(device)
    return network


def _stays_packed(files: ModelFiles, device: torch.device) -> bool:
    """A CPU has no kernel for packed experts, and would unpack them again for every token."""
    return device.type == "cuda" and support.quantisation(files.config) == "mxfp4"


def load_part(
    files: ModelFiles,
    config: Any,
    weights: dict[str, Tensor],
    device: torch.device,
    dtype: torch.dtype,
) -> Any:
    """Build a separate network, such as an MTP layer, from some of a checkpoint's weights."""
    kind = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if packing := files.config.get("quantization_config"):  # dequantising removed it from `config`
        config.quantization_config = dict(packing)
    options = {"config": config, "state_dict": weights}
    return _load(files, kind, None, dtype=dtype, device_map=device, **options)


def read_weights(folder: Path, prefix: str = "") -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            keys = file.keys()
            weights |= {key: file.get_tensor(key) for key in keys if key.startswith(prefix)}
    return weights


def _load(files: ModelFiles, kind: Any, folder: Path | None, **options: Any) -> Any:
    # Dequantise, since transformers would download its kernels for these formats at run time.
    match support.quantisation(files.config):
        case "mxfp4":
            options["quantization_config"] = Mxfp4Config(dequantize=True)
        case "fp8":
            options["quantization_config"] = FineGrainedFP8Config(dequantize=True)
    with explained(f"cannot load {files.name}"):
        # On CUDA transformers would otherwise download kernels from the Hub, and run them.
        network, report = kind.from_pretrained(
            folder, output_loading_info=True, use_kernels=False, **options
        )
        _check_complete(files, report["missing_keys"], report["unexpected_keys"])
    return network


def _check_complete(files: ModelFiles, missing: Collection[str], unused: Collection[str]) -> None:
    """Refuse missing or unused weights. transformers would fill in or drop them silently."""
    if missing:
        raise StartupError(f"{files.name} lacks {len(missing)} weights, such as {min(missing)}")

    def beyond_the_last_layer(name: str) -> bool:
        """True of DeepSeek's MTP layers, and of layers that a config.json leaves out."""
        layer = re.search(r"\blayers\.(\d+)\.", name)
        return bool(layer and int(layer[1]) >= files.text_config.get("num_hidden_layers", math.inf))

    if dropped := [n for n in unused if not (_HARMLESS.search(n) or beyond_the_last_layer(n))]:
        raise Unsupported(f"a checkpoint with weights that no layer uses, such as {min(dropped)}")


def fetch(
    name: str, wanted: list[str], unwanted: list[str] | None = None, revision: str | None = None
) -> Path:
    if (path := Path(name).expanduser()).is_dir():
        return path
    if path.exists():
        raise StartupError(f"{name} is a file; name the folder that has config.json")
    if name.startswith((".", "/", "~")):
        raise StartupError(f"the model folder {name} does not exist")
    with explained(f"{name} is not a folder, and the Hub did not give it"):
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted
            )
        )

"""A checkpoint's files, and its weights on the device. Every failure is one line."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from safetensors import safe_open
from tokenizers import Tokenizer
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from engine_adapter.errors import StartupError
from engine_adapter.hosted import support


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
        """The folder that has them, once they are downloaded."""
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
    except Exception as error:
        lines = [line for line in str(error).splitlines() if line.strip()]
        raise StartupError(f"{what}: {lines[0] if lines else type(error).__name__}") from error


def unsupported(name: str, what: str) -> StartupError:
    return StartupError(
        f"the hosted engine does not run {what}, which {name} has; serve it with --engine vllm"
    )


def open_model(name: str, revision: str | None = None) -> ModelFiles:
    """Read all but the weights, so that a model is refused before they are downloaded."""
    wanted = ["config.json", "generation_config.json", "tokenizer.json"]
    folder = fetch(name, wanted, revision=revision)
    config = read_config(name, folder)
    with explained(f"cannot read the configuration of {name}"):
        if problem := support.refusal(config):
            raise unsupported(name, problem)
        text = config.get("text_config", config)
        extra = folder / "generation_config.json"
        generation = json.loads(extra.read_bytes()) if extra.is_file() else {}
        listed = [source.get("eos_token_id") for source in (generation, config, text)]
        eos = {token for ids in listed for token in (ids if isinstance(ids, list) else [ids])}
    with explained(f"cannot read the tokenizer.json of {name}"):
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.no_truncation()  # a fine-tune may have been saved with those of its training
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


def count_weights(files: ModelFiles) -> int:
    """From the configuration alone. Quantised weights are widened, so each counts as any other."""
    with explained(f"cannot read the configuration of {files.name}"), torch.device("meta"):
        config = AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
        text = config.get_text_config()
        network = AutoModelForCausalLM.from_config(text)  # type: ignore[no-untyped-call]
        return int(network.num_parameters())


def load_network(files: ModelFiles, device: torch.device, dtype: torch.dtype) -> Any:
    if not any((folder := files.weights()).glob("*.safetensors")):
        raise StartupError(f"{files.name} has no weights in the safetensors format")
    options = {"use_safetensors": True, "trust_remote_code": False}
    return _load(files, AutoModelForCausalLM, folder, dtype=dtype, device_map=device, **options)


def load_part(
    files: ModelFiles,
    config: Any,
    weights: dict[str, Tensor],
    device: torch.device,
    dtype: torch.dtype,
) -> Any:
    """Another network from some of a checkpoint's weights, which are in its own layout."""
    kind = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if packing := files.config.get("quantization_config"):  # which widening took off the config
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
    # The packed kernels for these come from the Hub at run time, and have no parity test.
    match files.config.get("quantization_config", {}):
        case {"quant_method": "mxfp4"}:
            options["quantization_config"] = Mxfp4Config(dequantize=True)
        case {"quant_method": "fp8"}:
            options["quantization_config"] = FineGrainedFP8Config(dequantize=True)
    with explained(f"cannot load {files.name}"):
        # On CUDA transformers would otherwise download kernels from the Hub, and run them.
        network, report = kind.from_pretrained(
            folder, output_loading_info=True, use_kernels=False, **options
        )
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with noise
        raise StartupError(f"{files.name} lacks {len(missing)} weights, such as {missing[0]}")
    return network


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

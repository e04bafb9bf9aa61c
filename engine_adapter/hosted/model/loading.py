"""A checkpoint's files, and its weights on the device. Every failure is one line."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import orjson
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from engine_adapter.errors import StartupError

# Each has a parity test. A paged cache is silently wrong for a layer that it does not expect.
ARCHITECTURES = frozenset({
    "deepseek_v3", "gpt_oss", "llama", "qwen2", "qwen3", "qwen3_moe",
    "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text",
})  # fmt: skip

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_ELSEWHERE = "serve it with --engine vllm"


@dataclass(frozen=True, slots=True)
class ModelFiles:
    name: str
    folder: Path
    config: dict[str, Any]
    tokenizer: Tokenizer
    vocabulary_size: int  # ids that are both a token and a row of the model
    eos: frozenset[int]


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


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, index = name.partition(":")
    if name == "cpu":
        return torch.device(name)
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise StartupError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise StartupError(f"--device {name} is not there: torch sees {count} CUDA devices")
    return torch.device(kind, int(index or 0))


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        if device.type == "cpu":
            return torch.float32  # most CPUs only emulate bfloat16
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    if name not in _DTYPES:
        raise StartupError(f"--dtype must be one of auto, {', '.join(_DTYPES)}, not {name!r}")
    return _DTYPES[name]


def open_checkpoint(name: str) -> ModelFiles:
    """Read all but the weights, so that a model is refused before they are downloaded."""
    folder = _fetch(name, ["config.json", "generation_config.json", "tokenizer.json"])
    if not (folder / "config.json").is_file():
        raise StartupError(f"{name} has no config.json, so it is not a model")
    with explained(f"cannot read the configuration of {name}"):
        config = orjson.loads((folder / "config.json").read_bytes())
        _check_supported(name, config)
        text = config.get("text_config", config)
        extra = folder / "generation_config.json"
        generation = orjson.loads(extra.read_bytes()) if extra.is_file() else {}
        listed = [source.get("eos_token_id") for source in (generation, config, text)]
        eos = {token for ids in listed for token in (ids if isinstance(ids, list) else [ids])}
    with explained(f"cannot read the tokenizer.json of {name}"):
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        size = max(tokenizer.get_vocab().values()) + 1
        size = min(size, text.get("vocab_size", size))
    stops = frozenset(token for token in eos if isinstance(token, int) and 0 <= token < size)
    return ModelFiles(name, folder, config, tokenizer, size, stops)


def load_network(checkpoint: ModelFiles, device: torch.device, dtype: torch.dtype) -> Any:
    # gpt-oss keeps a second copy of its weights in folders.
    folder = _fetch(checkpoint.name, ["*.safetensors", "*.safetensors.index.json"], ["*/*"])
    if not any(folder.glob("*.safetensors")):
        raise StartupError(f"{checkpoint.name} has no weights in the safetensors format")
    options: dict[str, Any] = {}
    # The packed kernels for these come from the Hub at run time, and have no parity test.
    match checkpoint.config.get("quantization_config", {}).get("quant_method"):
        case "mxfp4":
            options["quantization_config"] = Mxfp4Config(dequantize=True)
        case "fp8":
            options["quantization_config"] = FineGrainedFP8Config(dequantize=True)
    with explained(f"cannot load {checkpoint.name}"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            device_map=device,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
    network, report = loaded
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with noise
        raise StartupError(f"{checkpoint.name} lacks {len(missing)} weights, such as {missing[0]}")
    return network


def _check_supported(name: str, config: dict[str, Any]) -> None:
    if (kind := config.get("model_type")) not in ARCHITECTURES:
        raise StartupError(
            f"the hosted engine does not run the architecture {kind!r} of {name}; {_ELSEWHERE}"
        )
    method = config.get("quantization_config", {}).get("quant_method")
    if method not in (None, "mxfp4", "fp8"):
        raise StartupError(f"the hosted engine does not run {method} weights; {_ELSEWHERE}")
    text = config.get("text_config", config)
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    # These change with the longest sequence in the batch, so one request would affect another.
    if (scaling := rope.get("rope_type", rope.get("type"))) in ("dynamic", "longrope"):
        raise StartupError(f"the hosted engine does not run {scaling} RoPE scaling; {_ELSEWHERE}")


def _fetch(name: str, wanted: list[str], unwanted: list[str] | None = None) -> Path:
    if (path := Path(name).expanduser()).is_dir():
        return path
    if name.startswith((".", "/", "~")) or path.exists():
        raise StartupError(f"the model folder {name} does not exist")
    with explained(f"{name} is not a folder, and the Hub did not give it"):
        return Path(
            huggingface_hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns=unwanted)
        )

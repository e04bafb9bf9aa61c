"""What a config.json says about running its model here. It needs no torch, so the gateway can ask.

A model that passes may still be refused at start, when it is compared with transformers.
"""

from collections.abc import Mapping
from typing import Any

# Each has a parity test. A paged cache is silently wrong for a layer that it does not expect.
ARCHITECTURES = frozenset({
    "deepseek_v3", "gpt_oss", "llama", "qwen2", "qwen3", "qwen3_moe",
    "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text",
})  # fmt: skip

# Their layers have been timed on a GPU, at 0.8 or more of vLLM's published rates.
_FAST_ON_A_GPU = frozenset({"llama", "qwen2", "qwen3"})


def refusal(config: Mapping[str, Any]) -> str | None:
    """What the engine cannot run in this model, as in "it does not run ...", if anything."""
    if (kind := config.get("model_type")) not in ARCHITECTURES:
        return f"the architecture {kind!r}"
    method = (config.get("quantization_config") or {}).get("quant_method")
    if method not in (None, "mxfp4", "fp8"):
        return f"{method} weights"
    text = config.get("text_config", config)
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    # These change with the longest sequence in the batch, so one request would affect another.
    if (scaling := rope.get("rope_type", rope.get("type"))) in ("dynamic", "longrope"):
        return f"{scaling} RoPE scaling"
    return None


def slowness(config: Mapping[str, Any]) -> str | None:
    """Why vLLM would serve this model better on a GPU, as a whole clause, if it would."""
    if (config.get("quantization_config") or {}).get("quant_method") == "fp8":
        return "the hosted engine widens FP8 weights to twice their size"
    if (kind := config.get("model_type")) not in _FAST_ON_A_GPU:
        return f"the hosted engine has no fast GPU path for the architecture {kind!r}"
    return None

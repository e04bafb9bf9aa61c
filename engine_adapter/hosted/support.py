"""Whether the hosted engine can run a model, by its config.json. The gateway asks, without torch.

A model that passes may still be refused at start, when it is compared with transformers.
"""

from collections.abc import Mapping
from typing import Any

# The first row was measured on a GPU at over 0.8 of vLLM's published rates. The second row uses the
# same layers and kernels as dense Qwen3.
_FAST_ON_A_GPU = frozenset({
    "gpt_oss", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_text",
    "llama", "mistral", "smollm3", "qwen2", "granite", "granitemoehybrid",
})  # fmt: skip
_ATTENDING = {"full_attention", "sliding_attention", "attention"}


def refusal(config: Mapping[str, Any]) -> str | None:
    """What the engine cannot run in this model, worded to follow "it does not run", or None."""
    kind, text = str(config.get("model_type")), config.get("text_config") or config
    known = _ATTENDING | ({"linear_attention"} if kind.startswith("qwen3_5") else set())
    if unknown := {*(text.get("layer_types") or ())} - known:
        return f"layers of the type {min(unknown)!r}"
    if kind.startswith("qwen3_5") and (activation := text.get("hidden_act", "silu")) != "silu":
        return f"recurrent layers with the activation {activation!r}"
    if text.get("attn_temperature_tuning"):  # Llama 4 would take batch rows for positions
        return "attention whose temperature depends on the position"
    match quantisation(config):
        case "fp8" if not config["quantization_config"].get("weight_block_size"):
            return "FP8 weights that have no scales for blocks"
        case "mxfp4" if kind != "gpt_oss":
            return "mxfp4 weights other than gpt-oss's"
        case method if method not in (None, "mxfp4", "fp8"):
            return f"{method} weights"
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    # These scalings depend on the batch's longest sequence, so one request would affect another.
    for each in (rope, *filter(lambda value: isinstance(value, dict), rope.values())):
        if (scaling := each.get("rope_type", each.get("type"))) in ("dynamic", "longrope", "su"):
            return f"{scaling} RoPE scaling"
    return None


def slowness(config: Mapping[str, Any]) -> str | None:
    """A clause that says why vLLM would serve this model better on a GPU, or None."""
    if quantisation(config) == "fp8":
        return "the hosted engine widens FP8 weights to twice their size"
    kind = config.get("model_type")
    if kind not in _FAST_ON_A_GPU or (
        kind == "granitemoehybrid" and config.get("num_local_experts")
    ):
        return f"the hosted engine has no fast GPU path for the architecture {kind!r}"
    return None


def quantisation(config: Mapping[str, Any]) -> str | None:
    if not (packing := config.get("quantization_config")):
        return None
    return str(packing.get("quant_method", "quantised"))

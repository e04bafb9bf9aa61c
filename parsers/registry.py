"""Tells a checkpoint's format from its files.

The template comes first, because it shows what a model was tuned to write. A vocabulary or an
architecture may be borrowed: the R1 distills are Qwen2 and Llama models that speak as R1 does.
"""

from collections.abc import Collection

_HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|message|>", "<|call|>")
_DSML_MODEL_TYPES = {
    "deepseek_v32": "deepseek_v3_2",
    "deepseek_v4": "deepseek_v4",
    "deepseek_v41": "deepseek_v4_1",
}


def detect_format(
    template: str | None, markers: Collection[str], model_type: str | None = None
) -> str | None:
    """The format's name, or None if the checkpoint speaks none of them or leaves it open.

    `markers` are the vocabulary's added tokens, and `model_type` is that of `config.json`.
    """
    if all(marker in markers for marker in _HARMONY_MARKERS):
        return "harmony"
    if template is None:
        return _from_architecture(markers, (model_type or "").removesuffix("_text"))
    if "<｜Assistant｜>" in template and "<｜Assistant｜>" in markers:
        return _deepseek(template)
    if "<|im_start|>" in template and "<|im_start|>" in markers:
        return _chatml(template)
    return None


def _deepseek(template: str) -> str:
    if "DSML" not in template:
        unfenced = "<｜tool▁sep｜>" in template and "```json" not in template
        return "deepseek_v3_1" if unfenced else "deepseek_r1"
    if "function_calls" in template:
        return "deepseek_v3_2"
    return "deepseek_v4_1" if " calls>" in template else "deepseek_v4"


def _chatml(template: str) -> str | None:
    if "<tool_call>" in template:
        return "qwen3_xml" if "<function=" in template else "qwen3"
    # Other families use ChatML with calls of their own, which we would pass on as text.
    has_other_calls = any(word in template for word in ("tools", "tool_call", "function_call"))
    return None if has_other_calls else "qwen3"


def _from_architecture(markers: Collection[str], model_type: str) -> str | None:
    if "<｜Assistant｜>" in markers:
        # R1 and V3.1 share both architecture and vocabulary, so only a template tells them apart.
        return _DSML_MODEL_TYPES.get(model_type) if "｜DSML｜" in markers else None
    if "<|im_start|>" in markers:
        return "qwen3_xml" if model_type.startswith("qwen3_5") else "qwen3"
    return None

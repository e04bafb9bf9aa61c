"""How many tokens a checkpoint can attend to, by its `config.json`."""

from collections.abc import Mapping
from typing import Any


def context_length(config: Mapping[str, Any]) -> int | None:
    """None if the config does not say."""
    if isinstance(config.get("text_config"), Mapping):
        config = {**config, **config["text_config"]}
    lengths = [config.get("max_position_embeddings")]
    # Qwen extends its context by adding YaRN, and leaves `max_position_embeddings` unchanged. Llama
    # 3's scaling has the same two fields, but their product is not a usable length.
    rope: Any = config.get("rope_parameters") or config.get("rope_scaling")
    match rope:
        case {
            "factor": int() | float() as factor,
            "original_max_position_embeddings": int(base),
        } if rope.get("rope_type", rope.get("type")) == "yarn":
            lengths.append(int(base * factor))
    return max((each for each in lengths if type(each) is int and each > 0), default=None)

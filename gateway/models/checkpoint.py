"""A checkpoint as the gateway needs it: with its sampling defaults, context length and vision."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine_adapter.context_length import context_length
from engine_adapter.protocol import Sampling
from gateway.models.files import locate
from gateway.models.gguf import is_gguf, unpacked
from gateway.models.vision import Vision, read_vision
from parsers.checkpoint import ChatCheckpoint, CheckpointError, load_folder, read_config
from parsers.vocabulary import Vocabulary

_SAMPLING_RANGES = {
    "temperature": (0, math.inf),
    "top_p": (0, 1),
    "top_k": (-1, 2**31),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0, math.inf),
}


@dataclass(frozen=True)
class Checkpoint(ChatCheckpoint):
    name: str
    folder: Path
    stated_sampling: Mapping[str, Any]  # the fields of `Sampling` that its files set
    context_length: int | None
    vision: Vision | None = None
    blindness: str | None = None  # why it is shown no images, although its weights have vision

    @property
    def sampling(self) -> Sampling:
        return Sampling(**self.stated_sampling)


def folder_of(model: str, revision: str | None) -> Path:
    """Where a model's small files are, which for a GGUF is where its header was unpacked."""
    return Path(unpacked(model, revision).name) if is_gguf(model) else locate(model, revision)


def load_checkpoint(
    model: str,
    *,
    revision: str | None = None,
    format: str | None = None,
    chat_template: Path | None = None,
) -> Checkpoint:
    """Load a folder, a GGUF, or a model from the Hub or its cache. Raises `CheckpointError`."""
    folder = folder_of(model, revision)
    chat = load_folder(folder, model, format, chat_template)
    config = read_config(folder / "config.json")
    generation = read_config(folder / "generation_config.json")
    has_vision = config.get("vision_config")
    vision, blindness = _vision(folder, chat.vocabulary) if has_vision else (None, None)
    return Checkpoint(
        **vars(chat),
        name=model,
        folder=folder,
        stated_sampling=_sampling(generation, folder / "generation_config.json"),
        context_length=context_length(config),
        vision=vision,
        blindness=blindness,
    )


def describe_omissions(checkpoint: Checkpoint) -> str | None:
    """Where prompts differ from the model's own template's. It follows "The chat template"."""
    if not (parts := [omission.value for omission in checkpoint.prompts.omissions]):
        return None
    listed = " and ".join(", ".join(parts).rsplit(", ", 1))
    return f"leaves out {listed}, so the gateway writes them in the {checkpoint.format.name} format"


def _vision(folder: Path, vocabulary: Vocabulary) -> tuple[Vision | None, str | None]:
    processor = read_config(folder / "processor_config.json").get("image_processor")
    if not isinstance(processor, dict):  # where transformers wrote it before version 5
        processor = read_config(folder / "preprocessor_config.json")
    try:
        return read_vision(processor, vocabulary), None
    except ValueError as why:
        return None, str(why)


def _sampling(generation: Mapping[str, Any], path: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, (lowest, highest) in _SAMPLING_RANGES.items():
        value = generation.get(name)
        if value is None:
            continue
        if type(value) not in (int, float) or not lowest <= value <= highest:
            raise CheckpointError(f"{name} in {path} has to be a number, {lowest} to {highest}.")
        values[name] = max(int(value), 0) if name == "top_k" else float(value)
    return values

"""Whether an engine serves the model that the gateway's tokenizer belongs to.

Token ids mean nothing across vocabularies, and no engine can notice the mix-up by itself.
"""

import re
from contextlib import suppress

from engine_adapter.adapters.base import Adapter
from engine_adapter.adapters.stream import SHAPE_FAULTS
from engine_adapter.errors import EngineError

_SAMPLE = "The gateway weighs 12345 tokens: 날씨, 天气, {'naïve': true}"


async def mismatch(adapter: Adapter, served: str | None, model: str) -> str | None:
    """What the operator should be told, as the rest of a sentence about the engine."""
    with suppress(EngineError, *SHAPE_FAULTS):
        theirs = await adapter.tokenize(_SAMPLE)
        if theirs is not None and list(theirs) != list(adapter.vocabulary.encode_text(_SAMPLE)):
            return (
                f"serves {served!r}, which has another tokenizer than {model!r}. "
                "Its output will be nonsense until both name the same model."
            )
    if served and not same_name(served, model):
        return (
            f"serves {served!r}, but the gateway's tokenizer is that of {model!r}. "
            "Make sure that these are the same model."
        )
    return None


def same_name(served: str, model: str) -> bool:
    """A Hub id, a folder, a cache snapshot and a quantised GGUF can all be one model."""
    return _stem(model) in _letters(served) or _stem(served) in _letters(model)


def _stem(name: str) -> str:
    return _letters(name.rstrip("/").rpartition("/")[2].removesuffix(".gguf"))


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())

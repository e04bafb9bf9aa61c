"""Whether an engine serves the model that the gateway's tokenizer belongs to.

Token ids mean nothing across vocabularies, and no engine can notice the mix-up by itself.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from engine_adapter.adapters.base import Adapter
from engine_adapter.adapters.stream import SHAPE_FAULTS
from engine_adapter.errors import EngineError
from engine_adapter.protocol import Codec

_SAMPLE = "The gateway weighs 12345 tokens: 날씨, 天气, {'naïve': true}"

# What a name may say of how the weights are stored, without naming another model.
_PACKAGING = re.compile(
    r"[-_.:](gguf|hf|mlx|awq|gptq|bnb|marlin|quantized|dynamic|ud|unsloth|\d+-?bit|\d+-of-\d+"
    r"|(b?f|fp|int|mxfp|nvfp)(4|8|16|32)(_moe)?|w\d+a\d+|[it]?q\d(_[0-9a-z]{1,3}){0,2})$"
)
_IN_HUB_CACHE = re.compile(r"models--[^/]+?--([^/]+)")


@dataclass(frozen=True, slots=True)
class Comparison:
    difference: str | None  # None if the tokenizers agree


async def compare_tokenizers(adapter: Adapter, markers: Mapping[str, int]) -> Comparison | None:
    """None if the engine will not say. `markers` are those that the gateway relies on.

    The engine's ids have to spell the sample, and need not be the gateway's own: it is sent ids,
    so how it would cut a text up, or where it would put a space, makes no difference.
    """
    vocabulary = adapter.vocabulary
    try:
        theirs = await adapter.tokenize(".".join([_SAMPLE, *markers]))
        spelt = _spell(vocabulary, theirs or ())
    except (EngineError, *SHAPE_FAULTS):
        return None
    if not theirs:
        return None
    # As the gateway's own tokenizer leaves the sample, which it may normalise.
    if _spell(vocabulary, vocabulary.encode_text(_SAMPLE)) not in spelt:
        return Comparison("its ids spell other text")
    # In order, since two markers may have changed places.
    remaining = iter(theirs)
    for marker, token in markers.items():
        if token not in remaining:
            return Comparison(f"its id for {marker} is not {token}")
    return Comparison(None)


def _spell(vocabulary: Codec, tokens: Sequence[int]) -> bytes:
    return b"".join(map(vocabulary.piece, tokens)).replace(b" ", b"")


def same_name(served: str, model: str) -> bool:
    """A Hub id, a folder, a cache snapshot and a quantised GGUF can all be one model.

    A name that only contains the other is a sibling, whose template or format may differ.
    """
    return not _stems(served).isdisjoint(_stems(model))


def _stems(name: str) -> set[str]:
    name = name.lower().replace("\\", "/").rstrip("/")
    *folders, last = name.split("/")
    names = {last, *_IN_HUB_CACHE.findall(name)}
    if folders and re.match(r"(ggml-)?model\b", last):  # only the folder names such a file
        names.add(folders[-1])
    stems = set()
    for stem in names:
        while found := _PACKAGING.search(stem):
            stem = stem[: found.start()]
        # A GGUF is often named MAKER_MODEL.
        after_maker = stem.rpartition("_")[2]
        stems |= {stem, after_maker} if "-" in after_maker else {stem}
    return {re.sub(r"[\W_]", "", stem) for stem in stems}

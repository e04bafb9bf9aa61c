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

# Suffixes that say how the weights are stored, and do not make it another model.
_PACKAGING = re.compile(
    r"[-_.:](gguf|hf|mlx|awq|gptq|bnb|marlin|quantized|dynamic|ud|unsloth|\d+-?bit|\d+-of-\d+"
    r"|(b?f|fp|int|mxfp|nvfp)(4|8|16|32)(_moe)?|w\d+a\d+|[it]?q\d(_[0-9a-z]{1,3}){0,2})$"
)
_IN_HUB_CACHE = re.compile(r"models--[^/]+?--([^/]+)")


@dataclass(frozen=True, slots=True)
class Comparison:
    difference: str | None  # None if the tokenizers agree


async def compare_tokenizers(adapter: Adapter, markers: Mapping[str, int]) -> Comparison | None:
    """Compare the engine's tokenizer with the gateway's. None if the engine has no route for that.

    The engine's ids for a sample must decode to that sample, and its `markers` must have the same
    ids. How it splits the text, or where it adds spaces, does not matter, since it is sent ids.
    """
    vocabulary = adapter.vocabulary
    try:
        theirs = await adapter.tokenize(".".join([_SAMPLE, *markers]))
        decoded = _decode(vocabulary, theirs or ())
    except (EngineError, *SHAPE_FAULTS):
        return None
    if not theirs:
        return None
    # Compare with the sample as the gateway's tokenizer normalises it.
    if _decode(vocabulary, vocabulary.encode_text(_SAMPLE)) not in decoded:
        return Comparison("its ids decode to other text")
    # In order, since two markers may have changed places.
    remaining = iter(theirs)
    for marker, token in markers.items():
        if token not in remaining:
            return Comparison(f"its id for {marker} is not {token}")
    return Comparison(None)


def _decode(vocabulary: Codec, tokens: Sequence[int]) -> bytes:
    return b"".join(map(vocabulary.piece, tokens)).replace(b" ", b"")


def same_name(served: str, model: str) -> bool:
    """Whether two names mean one model. Each may be a Hub id, a folder, a snapshot or a GGUF.

    Qwen3-8B-Base is not Qwen3-8B: a longer name may have another template or format.
    """
    return not _stems(served).isdisjoint(_stems(model))


def _stems(name: str) -> set[str]:
    name = name.lower().replace("\\", "/").rstrip("/")
    *folders, last = name.split("/")
    names = {last, *_IN_HUB_CACHE.findall(name)}
    # A file called model.* is named by its folder.
    if folders and re.match(r"(ggml-)?model\b", last):
        names.add(folders[-1])
    stems = set()
    for stem in names:
        while found := _PACKAGING.search(stem):
            stem = stem[: found.start()]
        # A GGUF is often named MAKER_MODEL.
        after_maker = stem.rpartition("_")[2]
        stems |= {stem, after_maker} if "-" in after_maker else {stem}
    return {re.sub(r"[\W_]", "", stem) for stem in stems}

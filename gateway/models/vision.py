"""A vision model's placeholder tokens, and how many tokens an image takes.

This knows Qwen's image processor, which Qwen3.5 and Qwen3-VL share.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gateway.request.images import Unfit
from parsers.vocabulary import Vocabulary

_MARKERS = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
_THINNEST = 200  # the processor refuses an image whose sides differ more


@dataclass(frozen=True, slots=True)
class Vision:
    start: int
    placeholder: int
    end: int
    side: int  # in pixels, of the square that becomes one token
    least_pixels: int
    most_pixels: int
    # Harmless replacements for placeholders that the model itself writes. In a later leg's prompt,
    # the engine would take those for one more image or video.
    stand_ins: Mapping[int, int]

    def tokens(self, width: int, height: int) -> int:
        """An image is scaled to whole squares, within the two bounds. Raises `Unfit`."""
        sides, area = (width, height), width * height
        if max(sides) > _THINNEST * min(sides):
            raise Unfit(f"one of its sides is more than {_THINNEST} times the other")
        squares = math.prod(round(each / self.side) for each in sides)
        if squares * self.side**2 > self.most_pixels:
            scale = math.sqrt(area / self.most_pixels)
            return math.prod(max(1, math.floor(each / scale / self.side)) for each in sides)
        if squares * self.side**2 < self.least_pixels:
            scale = math.sqrt(self.least_pixels / area)
            return math.prod(math.ceil(each * scale / self.side) for each in sides)
        return squares


def read_vision(processor: Mapping[str, Any], vocabulary: Vocabulary) -> Vision:
    """Read an image processor's settings. Raises `ValueError`, with the reason, if they are
    unusable."""
    if not processor:
        raise ValueError("it has no preprocessor_config.json")
    known = str(processor.get("image_processor_type")).startswith("Qwen2VLImageProcessor")
    if not known or not all(marker in vocabulary.markers for marker in _MARKERS):
        raise ValueError("burstgate knows only the images of Qwen's models")
    size = processor["size"] if isinstance(processor.get("size"), dict) else {}
    least = processor.get("min_pixels") or size.get("shortest_edge")
    most = processor.get("max_pixels") or size.get("longest_edge")
    numbers: list[Any] = [processor.get("patch_size"), processor.get("merge_size"), least, most]
    if not all(type(number) is int and number > 0 for number in numbers):
        raise ValueError("its preprocessor_config.json lacks patch_size, merge_size or size")
    patch, merge, least, most = numbers
    start, placeholder, end = (vocabulary.markers[marker] for marker in _MARKERS)
    stand_ins = {placeholder: end, vocabulary.markers.get("<|video_pad|>", placeholder): end}
    return Vision(start, placeholder, end, patch * merge, least, most, stand_ins)

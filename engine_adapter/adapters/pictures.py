"""How many pictures vLLM and SGLang take in one prompt.

SGLang says so when it is asked. vLLM has no route for it, and names its limit only in a refusal.
"""

import re
from collections.abc import Mapping
from typing import Any

from engine_adapter.adapters.base import is_before
from engine_adapter.adapters.link import Link
from engine_adapter.errors import EngineUnavailable
from engine_adapter.protocol import ANY_NUMBER

# The earliest release in which `content_parts` has been seen. One without it ignores the field.
VLLM_WITH_PICTURES = "0.32"

_AT_MOST = re.compile(r"At most (\d{1,9}) image")


class VllmPictures:
    """What has been learnt of one vLLM since it started."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._most: int | None = None

    async def most(self, owner: str | None) -> int:
        if owner == "burstgate":
            return 0
        if self._most is None:
            about = await self._link.ask("/version") if owner == "vllm" else None
            old = is_before(str((about or {}).get("version", "")), VLLM_WITH_PICTURES)
            self._most = 0 if old else ANY_NUMBER
        return self._most

    def forget(self) -> None:
        self._most = None

    def learn(self, most: int) -> EngineUnavailable:
        """The client is not at fault, and its next try will be planned within this limit."""
        self._most = most
        return EngineUnavailable(f"The engine turns out to take {most} pictures at most.")

    def learn_from(self, error: object) -> EngineUnavailable | None:
        found = _AT_MOST.search(str(error))
        return self.learn(int(found[1])) if found else None


async def sglang_pictures(link: Link, server: Mapping[str, Any]) -> int:
    """`server` is its `/server_info`."""
    model = await link.ask("/model_info") or {}
    if server.get("language_model_only") or not model.get("has_image_understanding", True):
        return 0
    return int((server.get("limit_mm_data_per_request") or {}).get("image", ANY_NUMBER))

"""What the operator can choose about the hosted engine."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class EngineOptions:
    model: str  # a Hub id or a folder
    revision: str | None = None  # of `model` only, and not of a draft model
    host: str = "127.0.0.1"
    port: int = 8000
    device: str = "auto"
    dtype: str = "auto"
    quantize: str | None = None  # int8, for 8-bit weights on a CPU
    speculate: str = "ngram"  # ngram, off, draft=MODEL, eagle=HEAD or mtp
    draft_tokens: int | None = None  # the most drafts in one step; the engine may use fewer
    kv_tokens: int | None = None  # None sizes the cache from free memory
    api_key: str | None = None

"""The settings, from which the flags, variables and docs/reference/settings.md are made."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator
from pydantic_core import PydanticCustomError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from gateway import limits
from parsers.registry import FORMATS

DEFAULT_MODEL = "Qwen/Qwen3-0.6B"
FALLBACK_MODEL = "ibm-granite/granite-4.0-350m"


def _split(specs: object) -> object:
    return re.findall(r"[^\s,]+", specs) if isinstance(specs, str) else specs


def _origin(given: str) -> str:
    """Normalise an origin to the form that a browser sends in its `Origin` header."""
    origin = re.sub(r"^(http://.*):80/?$|^(https://.*):443/?$", r"\1\2", given.lower())
    if found := re.fullmatch(r"([a-z][a-z0-9+.-]*://[\w.:\[\]-]*)/?|(\*|null)", origin, re.ASCII):
        return found[1] or found[2]
    why = "{given} is not an origin, such as http://localhost:3000, with no path or wildcard"
    raise PydanticCustomError("origin", why, {"given": repr(given)})


def _decode(text: object) -> object:
    try:
        return json.loads(text) if isinstance(text, str) else text
    except ValueError as error:
        raise PydanticCustomError("json", "It is not JSON: {why}", {"why": str(error)}) from None


class _Environment(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="BURSTGATE_", env_ignore_empty=True, allow_inf_nan=False
    )

    model: str | None = Field(
        None,
        description="A Hub id, a folder, or a GGUF: a file, REPO:QUANT or Ollama's NAME:TAG. "
        f"The default is {DEFAULT_MODEL}.",
    )
    revision: str | None = Field(
        None, min_length=1, description="The branch, tag or commit of MODEL on the Hub."
    )

    @field_validator("revision")
    @classmethod
    def _has_a_model(cls, revision: str | None, info: ValidationInfo) -> str | None:
        if revision and not info.data.get("model"):
            raise PydanticCustomError("revision", "Name the MODEL that it is a revision of")
        return revision


class _Listening(_Environment):
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on.")
    api_key: str | None = Field(
        None, min_length=1, repr=False, description="The key that clients must send."
    )


class HostedSettings(_Environment):
    """What `serve` and `doctor` pass on to a hosted engine that they start."""

    device: str = Field("auto", description="Hosted engine: auto, cpu, cuda or cuda:N.")
    dtype: str = Field("auto", description="Hosted engine: auto, float32, bfloat16 or float16.")
    quantize: Literal["int8"] | None = Field(
        None, description="Hosted engine: int8 gives it 8-bit weights, on a CPU."
    )
    speculate: str = Field(
        "ngram", description="Hosted engine: ngram, off, draft=MODEL, eagle=HEAD or mtp."
    )
    draft_tokens: int | None = Field(
        None, ge=0, description="Hosted engine: the most draft tokens in a step."
    )
    kv_tokens: int | None = Field(
        None, ge=1, description="Hosted engine: the cache's size, if not from free memory."
    )


class EngineSettings(HostedSettings, _Listening):
    """The settings of `burstgate engine`."""


class BackendSettings(HostedSettings):
    """Which model and engines to use: the settings that `doctor` and `serve` share."""

    models: Path | None = Field(
        None, description="A TOML file of several models to serve, in place of MODEL."
    )
    engine: Annotated[list[str], NoDecode, BeforeValidator(_split)] = Field(
        ["auto"],
        min_length=1,
        description="hosted, vllm or llamacpp, which the gateway starts; auto, which chooses among "
        "those; replay=PATH; or KIND=URL with a KIND of hosted, vllm, sglang or llamacpp. Repeat "
        "it for replicas, or give KIND=dns+URL for one at each of a name's addresses.",
    )
    engine_api_key: str | None = Field(None, repr=False, description="The key that engines expect.")
    format: str | None = Field(
        None,
        description="The model's format, if not the one that its files show: a file as "
        f"`burstgate format` prints them, or one of {', '.join(FORMATS)}.",
    )
    chat_template: Path | None = Field(
        None, description="A Jinja file to use in place of the checkpoint's template."
    )
    request_defaults: Annotated[dict[str, Any], NoDecode, BeforeValidator(_decode)] = Field(
        {},
        description="Values for the fields that a request leaves out, over the checkpoint's own, "
        'such as {"presence_penalty": 1.5}.',
    )
    stall_timeout: float = Field(
        120, gt=0, description="Seconds of silence after which an engine counts as stalled."
    )


class ModelSettings(BackendSettings):
    """The settings that can differ between models, in the tables of `--models`."""

    served_model_name: str | None = Field(None, description="The model name that clients see.")
    strict_tools: bool = Field(
        False, description="Put every turn under a grammar, and treat every tool as strict."
    )
    recover: int = Field(
        0,
        ge=0,
        le=limits.RECOVERIES,
        description="Tries to continue a turn that ends empty or in a bad call.",
    )
    thinking_budget: int | None = Field(
        None, ge=0, description="Close the reasoning after this many tokens."
    )
    loop_tokens: int = Field(
        2048,
        ge=0,
        description="End reasoning whose latest tokens, this many or more, only repeat. An answer "
        "gets four times as many. 0 is off.",
    )
    tool_deltas: Literal["held", "eager"] = Field(
        "held", description="Send calls whole after a good verdict, or stream their arguments."
    )
    on_truncation: Literal["error", "length"] = Field(
        "error", description="What a token limit inside reasoning or a call gives."
    )
    invalid_calls: Literal["rewrite", "error", "forward"] = Field(
        "rewrite",
        description="Have a call that cannot be read written again, fail its turn, or pass it on.",
    )
    reasoning_field: Literal["reasoning", "reasoning_content"] = Field(
        "reasoning", description="The Chat Completions field that carries reasoning."
    )
    max_concurrency: int = Field(
        1024, ge=1, description="Requests at once to each model, over all workers."
    )


class Settings(ModelSettings, _Listening):
    """The settings of `burstgate serve`."""

    allow_origin: Annotated[list[str], NoDecode, BeforeValidator(_split)] = Field(
        [],
        description="A web page or desktop app that may call, by its origin. Repeat it for more.",
    )
    keep_failed: int = Field(
        100,
        ge=0,
        le=10_000,
        description="Failed turns of each model whose tapes are served under /v1/tapes/. 0 is off.",
    )
    record: Path | None = Field(None, description="A folder that gets a tape of every turn.")
    record_only: Literal["all", "failed"] = Field(
        "all", description="The turns that --record writes."
    )
    record_max_bytes: int | None = Field(
        None, ge=1, description="Delete the oldest tapes of --record, to keep them within this."
    )
    record_prompts: bool = Field(False, description="Put each prompt's token ids on its tape.")
    store: str | None = Field(
        None,
        min_length=1,
        repr=False,
        description="Where the Responses API stores responses: a SQLite file that is kept, a "
        "redis:// URL, or off. The default is a private file that ends with the gateway.",
    )
    store_ttl: float = Field(
        30 * 86400,
        gt=0,
        le=1e9,
        description="Seconds that a response is stored after its last use.",
    )
    store_max_bytes: int = Field(
        512 << 20, ge=1, description="Evict the least recently used responses, to stay within this."
    )
    heartbeat: float = Field(15, gt=0, description="Seconds between a stream's keep-alive events.")
    client_timeout: float = Field(
        300,
        gt=0,
        le=86400,
        description="Seconds that a client may take to send a request, or leave a stream unread.",
    )
    drain_timeout: float = Field(
        30, ge=0, description="Seconds that running turns get to finish at shutdown."
    )
    max_body_bytes: int = Field(32 << 20, ge=1, description="The largest request body.")
    max_total_body_bytes: int = Field(
        1 << 30, ge=1, description="The bodies of all the requests that one worker has at once."
    )
    prompt_cache_bytes: int = Field(
        400 << 20, ge=0, description="What one worker remembers of conversations. 0 is nothing."
    )
    tokenizer_library: Literal["fastokens", "tokenizers"] = Field(
        "fastokens", description="fastokens is faster on new text, and takes longer to load."
    )
    workers: int = Field(1, ge=1, le=256, description="Gateway processes.")

    @field_validator("record_only", "record_max_bytes")
    @classmethod
    def _has_a_folder(cls, value: object, info: ValidationInfo) -> object:
        if value not in (None, "all") and not info.data.get("record"):
            raise PydanticCustomError("record", "Name a folder for the tapes with --record")
        return value

    @field_validator("allow_origin")
    @classmethod
    def _are_origins(cls, given: list[str], info: ValidationInfo) -> list[str]:
        origins = [*map(_origin, given)]
        if {"*", "null"} & set(origins) and not info.data.get("api_key"):
            raise PydanticCustomError("origin", "* and null admit any page, so they need --api-key")
        return origins

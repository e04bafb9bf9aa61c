"""What every wire protocol has in common. A subclass words the requests and reads the events."""

import dataclasses
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import httpx
import orjson

from engine_adapter.adapters.link import Link, read_body, unavailable
from engine_adapter.adapters.stream import Reader, Stream
from engine_adapter.errors import (
    EngineBusy,
    EngineError,
    EngineFailed,
    EngineRefused,
    not_supported,
)
from engine_adapter.protocol import EXTRAS, Codec, Description, Leg, Sampling

LONGEST_REFUSAL = 500  # characters of the engine's own that a client is shown

# Engines give no codes for these, only sentences.
_ABOUT_GRAMMAR = re.compile(r"structur(al|ed)[ _](tag|output)|grammar|json.schema", re.IGNORECASE)
_ABOUT_CONTEXT = re.compile(
    r"context.(length|size)|model.len|maximum allowed length|prompt is too long", re.IGNORECASE
)
_ABOUT_QUEUE = re.compile(r"currently busy|backlog limit|queue is full")

_NEUTRAL = dataclasses.asdict(Sampling())


class Adapter(ABC):
    """One running engine. No wait in here has a timeout: the pool owns those."""

    def __init__(self, link: Link, vocabulary: Codec, model: str) -> None:
        self.link = link
        self.vocabulary = vocabulary
        self.model = model  # the gateway's name for what the engine should be serving

    @abstractmethod
    async def describe(self) -> Description:
        """Check the engine's health and ask what it serves, without generating anything."""

    async def caveat(self) -> str | None:
        """What the operator should know, as the rest of a sentence about the engine."""
        return None

    async def tokenize(self, text: str) -> Sequence[int] | None:
        """The engine's own tokens for `text`, markers included, if it has a route for that."""
        answer = await self.link.ask("/tokenize", {"prompt": text, "add_special_tokens": False})
        return list(answer["tokens"]) if answer else None

    @abstractmethod
    async def open(self, leg: Leg) -> Stream:
        """Start a leg."""

    async def accept(self, response: httpx.Response, leg: Leg, reader: Reader) -> Stream:
        """The stream in `response`, unless it is an HTTP error."""
        if response.status_code == 200:
            # A load test may run on dummy weights, which also draw the ids that pad a vocabulary.
            ids = 1 << 31 if leg.sampling.ignore_eos else len(self.vocabulary)
            return Stream(response, reader, ids)
        body = await read_body(response)
        try:
            document = orjson.loads(body)
        except orjson.JSONDecodeError:  # as from a proxy, or a server whose handler has crashed
            document = body.decode(errors="replace").strip()
        if isinstance(document, dict):
            document = document.get("error") or document.get("detail") or document
        raise self.fault(document, leg, response.status_code)

    def fault(self, error: Any, leg: Leg, status: int | None = None) -> EngineError:
        """What an engine's error object means, whether it came as a response or as an event."""
        if not isinstance(error, dict):
            error = {"message": error}
        status = status or error.get("code")
        said = self.link.redact(str(error.get("message", error) or ""))
        if not isinstance(status, int) or status == 500:
            # Its text can name the engine's own workers and their addresses, so no client gets it.
            return EngineFailed("The engine reported an internal error.", said=said)
        if status == 503 and _ABOUT_QUEUE.search(said):
            return EngineBusy("The engine's queue is full.", said=said)
        if status not in (400, 413, 422):
            return unavailable(status, said)
        said = said[:LONGEST_REFUSAL]
        message = f"The engine refused the request: {said or 'It gave no reason.'}"
        about = f"{said} {error.get('param')}"
        if leg.grammar and _ABOUT_GRAMMAR.search(about):
            return EngineRefused(message, "grammar", said=said)
        if status == 413 or _ABOUT_CONTEXT.search(said):
            return EngineRefused(message, "context", said=said)
        named = (name for name in in_use(leg.sampling) if name in about)
        return EngineRefused(message, "request", next(named, None), said=said)


def in_use(sampling: Sampling) -> list[str]:
    """The fields of `sampling` that ask for something."""
    return [name for name, neutral in _NEUTRAL.items() if getattr(sampling, name) != neutral]


def refuse_unsupported(sampling: Sampling, unsupported: Mapping[str, str]) -> None:
    """The gateway refuses sooner, unless the engine has yet to describe itself."""
    for name in chosen(sampling, *(unsupported.keys() & _NEUTRAL.keys())):
        raise EngineRefused(not_supported(name, unsupported[name]), param=name)


def without_resumed_grammar(leg: Leg) -> Leg:
    """The leg for an engine that cannot begin within a grammar. Raises `EngineRefused`."""
    if leg.grammar is None or not leg.grammar.already_written:
        return leg
    if leg.grammar.essential:
        raise EngineRefused("It cannot go on from the middle of a grammar.", "grammar")
    return replace(leg, grammar=None)


def lacking(engine: str, *names: str, but: Collection[str] = ()) -> dict[str, str]:
    """`Description.unsupported`, for an engine that lacks these fields and all but some extras."""
    return {name: engine for name in (*names, *EXTRAS) if name not in but}


def prompt_ids(leg: Leg) -> object:
    """The prompt, for a request's body."""
    spelt = getattr(leg.prompt, "json", None)
    return orjson.Fragment(spelt) if spelt else list(leg.prompt)


def stop_tokens(leg: Leg) -> list[int]:
    """Engines apply `ignore_eos` to the checkpoint's own stop tokens, but not to a request's.

    Under a grammar a client's own are left to the gateway, which reads no further than one.
    An engine would mask them until the grammar ends, or fail if the grammar needs one.
    """
    kept_back = leg.sampling.stop_token_ids if leg.grammar else ()
    return [] if leg.sampling.ignore_eos else [t for t in leg.stop_tokens if t not in kept_back]


def chosen(sampling: Sampling, *names: str) -> dict[str, Any]:
    """Those of these fields that ask for something."""
    return {name: value for name in names if (value := getattr(sampling, name)) != _NEUTRAL[name]}


def sampling_params(leg: Leg) -> dict[str, Any]:
    """The fields that vLLM and SGLang share."""
    sampling = leg.sampling
    fields: dict[str, Any] = {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "ignore_eos": sampling.ignore_eos,
        "stop_token_ids": stop_tokens(leg),
    }
    if sampling.logit_bias:
        fields["logit_bias"] = {str(token): bias for token, bias in sampling.logit_bias.items()}
    return fields


def loras_of(cards: Sequence[Any]) -> frozenset[str]:
    """The LoRA adapters among the entries of an engine's `/v1/models`."""
    return frozenset(str(card["id"]) for card in cards if card.get("parent"))


def length_or_none(value: object) -> int | None:
    return value if isinstance(value, int) and value > 0 else None


def is_before(version: str, release: str) -> bool:
    """Whether a version, such as 0.32.0+cpu, is from before a release. False if it is no number."""
    have, want = (tuple(map(int, re.findall(r"\d+", each)[:3])) for each in (version, release))
    return bool(have) and have < want

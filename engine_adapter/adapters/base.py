"""The base class of the adapters, and the helpers that they share."""

import dataclasses
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import aiohttp
import orjson

from engine_adapter.adapters.link import Link, read_refusal, unavailable
from engine_adapter.adapters.stream import EventStream, Reader, Stream
from engine_adapter.errors import (
    EngineBusy,
    EngineError,
    EngineFailed,
    EngineRefused,
    not_supported,
)
from engine_adapter.protocol import EXTRAS, Codec, Description, Leg, Sampling

LONGEST_REFUSAL = 500  # characters of an engine's refusal that a client is shown

# Engines have no error codes for these cases, so their messages are searched.
_ABOUT_GRAMMAR = re.compile(r"structur(al|ed)[ _](tag|output)|grammar|json.schema", re.IGNORECASE)
_ABOUT_CONTEXT = re.compile(
    r"context.(length|size)|model.len|maximum allowed length|prompt is too long", re.IGNORECASE
)
_ABOUT_QUEUE = re.compile(r"currently busy|backlog limit|queue is full")

_NEUTRAL = dataclasses.asdict(Sampling())


class Adapter(ABC):
    """Speaks one engine's HTTP API: a subclass writes its requests and reads its events.

    Nothing here has a timeout. The pool sets those.
    """

    def __init__(self, link: Link, vocabulary: Codec, model: str) -> None:
        self.link = link
        self.vocabulary = vocabulary
        self.model = model  # the gateway's name for what the engine should be serving

    @abstractmethod
    async def describe(self) -> Description:
        """Check the engine's health and ask what it serves, without generating anything."""

    async def caveat(self) -> str | None:
        """A warning for the log, worded to follow "The engine NAME"."""
        return None

    async def ping_scheduler(self) -> None:
        """Wait for the loop that generates tokens, if health checks are answered without it."""
        return

    async def tokenize(self, text: str) -> Sequence[int] | None:
        """The engine's own tokens for `text`, markers included, if it has a route for that."""
        answer = await self.link.ask("/tokenize", {"prompt": text, "add_special_tokens": False})
        return list(answer["tokens"]) if answer else None

    @abstractmethod
    async def open(self, leg: Leg) -> Stream:
        """Start a leg."""

    async def aclose(self) -> None:
        await self.link.aclose()

    async def accept(self, response: aiohttp.ClientResponse, leg: Leg, reader: Reader) -> Stream:
        """The response as a stream of bursts. Raises `EngineError` for an HTTP error."""
        if response.status == 200:
            return EventStream(response, reader, self.valid_ids(leg))
        raise self.fault(await read_refusal(response), leg, response.status)

    def valid_ids(self, leg: Leg) -> int:
        # Load tests use `ignore_eos` on dummy weights, which also sample padding ids.
        return 1 << 31 if leg.sampling.ignore_eos else len(self.vocabulary)

    def fault(self, error: Any, leg: Leg, status: int | None = None) -> EngineError:
        """Turn an engine's error, from a response or an event, into an `EngineError`."""
        if not isinstance(error, dict):
            error = {"message": error}
        status = status or error.get("code")
        said = self.link.redact(str(error.get("message", error) or ""))
        if not isinstance(status, int) or status == 500:
            # The text can name the engine's workers and their addresses, so clients never see it.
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
        named = (name for name in chosen(leg.sampling, *_NEUTRAL) if name in about)
        return EngineRefused(message, "request", next(named, None), said=said)


def refuse_unsupported(sampling: Sampling, unsupported: Mapping[str, str]) -> None:
    """Refuse a field that the engine lacks. The planner does too, but only for a known engine."""
    for name in chosen(sampling, *(unsupported.keys() & _NEUTRAL.keys())):
        raise EngineRefused(not_supported(name, unsupported[name]), param=name)


def without_resumed_grammar(leg: Leg) -> Leg:
    """Drop a grammar that starts within the prompt, or refuse the leg if it is `essential`."""
    if leg.grammar is None or not leg.grammar.already_written:
        return leg
    if leg.grammar.essential:
        raise EngineRefused("It cannot go on from the middle of a grammar.", "grammar")
    return replace(leg, grammar=None)


def lacking(engine: str, *names: str, but: Collection[str] = ()) -> dict[str, str]:
    """Build `Description.unsupported`: the fields in `names`, and all `EXTRAS` except `but`."""
    return {name: engine for name in (*names, *EXTRAS) if name not in but}


def prompt_ids(leg: Leg) -> object:
    """The prompt, for a request's body."""
    encoded = getattr(leg.prompt, "json", None)
    return orjson.Fragment(encoded) if encoded else list(leg.prompt)


def stop_tokens(leg: Leg) -> list[int]:
    """The stop tokens to send. With `ignore_eos` there are none, since engines would still stop.

    Under a grammar, the gateway applies the client's own stop tokens itself. An engine would mask
    them until the grammar ends, or fail if the grammar needs one.
    """
    kept_back = leg.sampling.stop_token_ids if leg.grammar else ()
    return [] if leg.sampling.ignore_eos else [t for t in leg.stop_tokens if t not in kept_back]


def chosen(sampling: Sampling, *names: str) -> dict[str, Any]:
    """The named fields of `sampling`, without those that have their default value."""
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
    """Whether a version such as 0.32.0+cpu is older than `release`. False if it has no number."""
    have, want = (tuple(map(int, re.findall(r"\d+", each)[:3])) for each in (version, release))
    return bool(have) and have < want

"""vLLM, and the hosted engine, which speaks its protocol.

The adapter prefers the token route, `/inference/v1/generate`, which skips detokenising and applies
a grammar to the reasoning too. It uses `/v1/completions` if that route is off, or for a prompt's
logprobs. There, a server with a reasoning parser applies a grammar only after the reasoning, so it
is sent only that part of the grammar.
"""

import logging
import re
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import aiohttp
import orjson

from engine_adapter.adapters.base import (
    Adapter,
    chosen,
    is_before,
    lacking,
    length_or_none,
    loras_of,
    prompt_ids,
    sampling_params,
    without_resumed_grammar,
)
from engine_adapter.adapters.link import Link, read_body, read_refusal
from engine_adapter.adapters.stream import Stream
from engine_adapter.errors import EngineError, EngineFailed, EngineRefused, EngineUnavailable
from engine_adapter.protocol import (
    ANY_NUMBER,
    Burst,
    Codec,
    Description,
    Grammar,
    Leg,
    Logprob,
    Sampling,
)

log = logging.getLogger("burstgate")

# Earlier releases have an xgrammar whose cache confuses grammars that differ only in token ids.
SOUND_GRAMMAR_CACHE = "0.35"
# The earliest release known to read `content_parts`. One without that field ignores its images.
_WITH_IMAGES = "0.32"

_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_ROUTE_IS_OFF = (403, 404, 405, 501)
_BESIDE_SAMPLING = ("cache_salt", "priority")
_WITHIN_SAMPLING = ("min_tokens", "bad_words", "allowed_token_ids", "repetition_detection")
_ALMOST_ALL = 0.9999999  # the highest top_p below 1 in 32 bits
_PRIORITIES = range(-(1 << 31), 1 << 31)
_IMAGE_LIMIT = re.compile(r"At most (\d{1,9}) image")
_RANK_LABEL = re.compile(rb'^vllm:\w+\{[^}]*?\bengine="(\d+)"', re.MULTILINE)


class Vllm(Adapter):
    def __init__(self, link: Link, vocabulary: Codec, model: str) -> None:
        super().__init__(link, vocabulary, model)
        self._served_name: str | None = None
        self._token_route = True
        self._defers_grammars: bool | None = None  # on /v1/completions; None until it is known
        self._owner: str | None = None  # "vllm", or "burstgate" for the hosted engine
        self._images: int | None = None  # the most in a prompt; None until it is known
        self._ranks: int | None = None  # None until it is known
        self._has_had_priority = False

    async def describe(self) -> Description:
        try:
            if await self.link.ask("/health") is None:
                raise EngineUnavailable("The engine has no /health route. Is it vLLM?")
        except EngineUnavailable:
            self._token_route, self._defers_grammars = True, None  # it may restart with other flags
            self._images = self._ranks = None
            raise
        models = await self.link.ask("/v1/models")
        if not models:
            return Description()
        card = models["data"][0]
        self._served_name, self._owner = card["id"], card.get("owned_by")
        if self._owner == "vllm-frontend-rs":  # the same engine, behind a server written in Rust
            self._owner = "vllm"
        if self._ranks is None and self._owner == "vllm":
            self._ranks = await self._count_ranks()
        if self._images is None:
            is_blind = self._owner == "burstgate" or is_before(await self._version(), _WITH_IMAGES)
            self._images = 0 if is_blind else ANY_NUMBER
        lacks = lacking("burstgate's own", "prompt_logprobs", but=card.get("extras", ()))
        return Description(
            str(card.get("root") or card["id"]),
            length_or_none(card.get("max_model_len")),
            images=self._images if self._token_route else 0,
            unsupported=lacks if self._owner == "burstgate" else {},
            loras=loras_of(models["data"]),
            ranks=self._ranks or 1,
        )

    async def _count_ranks(self) -> int:
        """Only vLLM's metrics show its data-parallel size. Without them, vLLM chooses the rank."""
        with suppress(EngineFailed):
            metrics = await read_body(await self.link.send("/metrics"))
            return max(len(set(_RANK_LABEL.findall(bytes(metrics)))), 1)
        return 1

    async def _version(self) -> str:
        about = await self.link.ask("/version") if self._owner == "vllm" else None
        return str((about or {}).get("version", ""))

    async def caveat(self) -> str | None:
        if not is_before(version := await self._version(), SOUND_GRAMMAR_CACHE):
            return None
        return (
            f"is vLLM {version[:40]!r}, which mixes up token ids between grammars, so that "
            "reasoning cannot end. Unless it runs with VLLM_XGRAMMAR_CACHE_MB=0, set that or move "
            f"to {SOUND_GRAMMAR_CACHE}. burstgate doctor tells whether it is affected."
        )

    async def open(self, leg: Leg) -> Stream:
        if self._owner != "burstgate":
            leg = without_resumed_grammar(leg)
        if self._owner == "vllm" and leg.sampling.top_k and leg.sampling.top_p == 1:
            # Without Triton, as on a CPU, top_k with no top_p crashes vLLM when a draft is empty.
            leg = replace(leg, sampling=replace(leg.sampling, top_p=_ALMOST_ALL))
        if self._owner == "vllm" and leg.sampling.priority not in _PRIORITIES:
            raise EngineRefused("vLLM's priority has to fit in 32 bits.", param="priority")
        if self._owner == "vllm" and leg.sampling.priority and not self._has_had_priority:
            self._has_had_priority = True
            log.warning(
                "A request has a priority. The engine at %s ignores that, and does not say so, "
                "unless it runs with --scheduling-policy priority.",
                self.link.url,
            )
        if self._token_route and not leg.sampling.prompt_logprobs:
            response = await self._send("/inference/v1/generate", token_request(leg), leg)
            if response.status not in _ROUTE_IS_OFF:
                return await self.accept(response, leg, partial(self._read, leg))
            # An unknown adapter is a 404 too.
            if leg.lora and f"`{leg.lora}`" in str(await read_refusal(response)):
                raise EngineUnavailable("The engine no longer has this LoRA adapter.")
            response.release()
        if leg.images:  # /v1/completions has no field for them
            raise self._limit_images(0)
        if self._defers_grammars is not False and leg.grammar and (answer := leg.grammar.answer):
            if self._defers_grammars is None:
                self._defers_grammars = await self._try_for_deferral(leg)
            if self._defers_grammars:
                leg = replace(leg, grammar=Grammar(answer))
        return await self._complete(leg)

    def fault(self, error: Any, leg: Leg, status: int | None = None) -> EngineError:
        if leg.rank is not None and "data_parallel_rank" in str(error):
            self._ranks = None
            return EngineUnavailable("The engine has fewer data-parallel ranks than it had.")
        if leg.images and (limit := _IMAGE_LIMIT.search(str(error))):
            return self._limit_images(int(limit[1]))
        return super().fault(error, leg, status)

    def _limit_images(self, most: int) -> EngineUnavailable:
        """vLLM reveals its limit only by refusing. The client's retry is planned within it."""
        self._images = most
        return EngineUnavailable(f"The engine turns out to take {most} images at most.")

    async def _send(self, path: str, body: dict[str, Any], leg: Leg) -> aiohttp.ClientResponse:
        label = leg.label
        if leg.rank is not None:
            label = replace(label, headers={**label.headers, "x-data-parallel-rank": str(leg.rank)})
        return await self.link.send_leg(path, body, label)

    async def _complete(self, leg: Leg) -> Stream:
        body = {
            "model": leg.lora or self._served_name,
            **({"echo": True} if leg.sampling.prompt_logprobs else {}),
            "prompt": prompt_ids(leg),
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            **chosen(leg.sampling, *_BESIDE_SAMPLING),
        }
        body |= _sampling(leg) | _STREAMED
        response = await self._send("/v1/completions", body, leg)
        stream = await self.accept(response, leg, partial(self._read, leg))
        if self._token_route and not leg.sampling.prompt_logprobs:
            self._token_route = False
            log.warning(
                "The engine at %s has no token route, so /v1/completions is used. There, a "
                "--reasoning-parser keeps grammars from binding until the reasoning ends. "
                "Start vLLM with --enable-scale-out.",
                self.link.url,
            )
        return stream

    async def _try_for_deferral(self, leg: Leg) -> bool:
        """Whether the server holds grammars back until the reasoning ends, found by trying one."""
        unlikely = self.vocabulary.encode_text("~")[-1]
        tag = {"type": "structural_tag", "format": {"type": "token", "token": unlikely}}
        # The trial puts the prompt in the prefix cache, so it needs the request's salt too.
        sampling = Sampling(temperature=0, **chosen(leg.sampling, *_BESIDE_SAMPLING))
        grammar = Grammar(orjson.dumps(tag).decode())
        trial = Leg(leg.prompt, 1, sampling, grammar=grammar, rank=leg.rank, label=leg.label)
        with closing(await self._complete(trial)) as stream:
            return (await stream.read())[0].tokens != [unlikely]

    def _read(self, leg: Leg, event: Any) -> Burst | None:
        choices = event.get("choices")
        if not choices:
            if "error" in event:
                raise self.fault(event["error"], leg)
            details = event["usage"].get("prompt_tokens_details")
            return Burst([], cached_tokens=details.get("cached_tokens")) if details else None
        choice = choices[0]
        tokens, finish = choice["token_ids"] or [], choice.get("finish_reason")
        if finish not in (None, "stop", "length", "repetition"):
            raise EngineFailed("The engine aborted the request.")
        if leg.sampling.logprobs is None or not tokens:
            return Burst(tokens, finish)
        report, alternatives = choice["logprobs"], leg.sampling.logprobs
        if leg.sampling.prompt_logprobs and len(report["token_logprobs"]) > len(tokens):
            after_first = {name: report[name][1:] for name in ("token_logprobs", "top_logprobs")}
            both = _logprobs([*leg.prompt[1:], *tokens], after_first, alternatives)
            return Burst(tokens, finish, both[-len(tokens) :], prompt_logprobs=both[: -len(tokens)])
        return Burst(tokens, finish, _logprobs(tokens, report, alternatives))


def token_request(leg: Leg) -> dict[str, Any]:
    """A body for the token route."""
    body = {
        **({"model": leg.lora} if leg.lora else {}),
        "token_ids": prompt_ids(leg),
        "sampling_params": _sampling(leg) | {"detokenize": False},
        # The grammar covers the reasoning too. Without this, a server that has a reasoning parser
        # would hold the grammar back until the reasoning ends.
        "reasoning_ended": True,
        **chosen(leg.sampling, *_BESIDE_SAMPLING),
    }
    if leg.images:
        body["content_parts"] = [{"type": "image_url", "url": each.url} for each in leg.images]
    return body | _STREAMED


def _sampling(leg: Leg) -> dict[str, Any]:
    sampling = leg.sampling
    fields = sampling_params(leg) | {"max_tokens": leg.max_tokens, "top_k": sampling.top_k}
    fields |= chosen(sampling, "seed", "logprobs", *_WITHIN_SAMPLING)
    if grammar := leg.grammar:
        resumed = {"already_written": grammar.already_written} if grammar.already_written else {}
        fields["structured_outputs"] = {"structural_tag": grammar.whole, **resumed}
    return fields


def _logprobs(tokens: list[int], report: Any, alternatives: int) -> list[Logprob]:
    if "content" in report:
        own = [entry["logprob"] for entry in report["content"]]
        tops = [
            [(other["token_id"], other["logprob"]) for other in entry.get("top_logprobs") or ()]
            for entry in report["content"]
        ]
    else:
        own = report["token_logprobs"]
        tops = [
            [(name.removeprefix("token_id:"), value) for name, value in (top or {}).items()]
            for top in report["top_logprobs"]
        ]
    # vLLM lists the sampled token among the alternatives, first, however unlikely it was.
    ranked = (sorted(top, key=lambda pair: -pair[1])[:alternatives] for top in tops)
    return [
        Logprob(token, float(value), [(int(other), float(score)) for other, score in top])
        for token, value, top in zip(tokens, own, ranked, strict=True)
    ]

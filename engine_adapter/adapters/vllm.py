"""vLLM, and the hosted engine, which speaks its protocol.

`/inference/v1/generate` is preferred: it skips detokenising, and it alone can keep a reasoning
parser from suspending the grammar. `/v1/completions` serves where that route is off. There, a
server with a reasoning parser starts the grammar only after the reasoning, so it is sent only
the part of the grammar that comes after the reasoning. That route is also the only one that
streams a prompt's logprobs.
"""

import logging
import re
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import httpx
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
from engine_adapter.adapters.link import Link, read_body, read_document
from engine_adapter.adapters.pictures import VllmPictures
from engine_adapter.adapters.stream import Stream
from engine_adapter.errors import EngineError, EngineFailed, EngineRefused, EngineUnavailable
from engine_adapter.protocol import Burst, Codec, Description, Grammar, Leg, Logprob, Sampling

log = logging.getLogger("burstgate")

# Earlier releases pin an xgrammar whose cache takes grammars that differ only in token ids for one.
SOUND_GRAMMAR_CACHE = "0.35"

_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_ROUTE_IS_OFF = (403, 404, 405, 501)
_BESIDE_SAMPLING = ("cache_salt", "priority")
_WITHIN_SAMPLING = ("min_tokens", "bad_words", "allowed_token_ids", "repetition_detection")
_ALMOST_ALL = 0.9999999  # a top_p that is not 1 in 32 bits, and cuts nothing that matters
_PRIORITIES = range(-(1 << 31), 1 << 31)
_RANK_LABEL = re.compile(rb'^vllm:\w+\{[^}]*?\bengine="(\d+)"', re.MULTILINE)


class Vllm(Adapter):
    def __init__(self, link: Link, vocabulary: Codec, model: str) -> None:
        super().__init__(link, vocabulary, model)
        self._served_name: str | None = None
        self._token_route = True
        self._defers_grammars: bool | None = None  # on /v1/completions; None until it is known
        self._owner: str | None = None  # tells the servers of this protocol apart
        self._pictures = VllmPictures(link)
        self._ranks: int | None = None  # None until it is known
        self._has_had_priority = False

    async def describe(self) -> Description:
        try:
            if await self.link.ask("/health") is None:
                raise EngineUnavailable("The engine has no /health route. Is it vLLM?")
        except EngineUnavailable:
            self._token_route, self._defers_grammars = True, None  # it may return with other flags
            self._pictures.forget()
            self._ranks = None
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
        lacks = lacking("burstgate's own", "prompt_logprobs", but=card.get("extras", ()))
        return Description(
            str(card.get("root") or card["id"]),
            length_or_none(card.get("max_model_len")),
            pictures=await self._pictures.most(self._owner) if self._token_route else 0,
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

    async def caveat(self) -> str | None:
        if self._owner != "vllm":
            return None
        version = str((await self.link.ask("/version") or {}).get("version", ""))
        if not is_before(version, SOUND_GRAMMAR_CACHE):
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
            # With no Triton, as on a CPU, top_k alone kills a server whose drafts come out empty.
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
            body = {
                **({"model": leg.lora} if leg.lora else {}),
                "token_ids": prompt_ids(leg),
                "sampling_params": _sampling(leg) | {"detokenize": False},
                # The grammar covers the reasoning too. Without this, a server that has a reasoning
                # parser would hold the grammar back until the reasoning ends.
                "reasoning_ended": True,
                **chosen(leg.sampling, *_BESIDE_SAMPLING),
            }
            if leg.pictures:
                body["content_parts"] = [{"type": "image_url", "url": p.url} for p in leg.pictures]
            response = await self._send("/inference/v1/generate", body | _STREAMED, leg)
            if response.status_code not in _ROUTE_IS_OFF:
                return await self.accept(response, leg, partial(self._read, leg))
            if leg.lora and f"`{leg.lora}`" in str(await read_document(response)):  # a 404 too
                raise EngineUnavailable("The engine no longer has this LoRA adapter.")
            await response.aclose()
        if leg.pictures:  # /v1/completions has no field for them
            raise self._pictures.learn(0)
        if self._defers_grammars is not False and leg.grammar and (answer := leg.grammar.answer):
            if self._defers_grammars is None:
                self._defers_grammars = await self._leaves_free(leg)
            if self._defers_grammars:
                leg = replace(leg, grammar=Grammar(answer))
        return await self._complete(leg)

    def fault(self, error: Any, leg: Leg, status: int | None = None) -> EngineError:
        if leg.rank is not None and "data_parallel_rank" in str(error):
            self._ranks = None
            return EngineUnavailable("The engine has fewer data-parallel ranks than it had.")
        limit = self._pictures.learn_from(error) if leg.pictures else None
        return limit or super().fault(error, leg, status)

    async def _send(self, path: str, body: dict[str, Any], leg: Leg) -> httpx.Response:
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

    async def _leaves_free(self, leg: Leg) -> bool:
        """Whether this leg's first token escapes a grammar. No route tells, so it is tried."""
        unlikely = self.vocabulary.encode_text("~")[-1]
        tag = {"type": "structural_tag", "format": {"type": "token", "token": unlikely}}
        # It leaves the prompt in the cache, so it needs the salt too.
        sampling = Sampling(temperature=0, **chosen(leg.sampling, *_BESIDE_SAMPLING))
        grammar = Grammar(orjson.dumps(tag).decode())
        trial = Leg(leg.prompt, 1, sampling, grammar=grammar, rank=leg.rank, label=leg.label)
        async with aclosing(await self._complete(trial)) as stream:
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

"""SGLang's native `/generate`."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from engine_adapter.adapters.base import (
    Adapter,
    chosen,
    is_before,
    lacking,
    length_or_none,
    loras_of,
    prompt_ids,
    refuse_unsupported,
    sampling_params,
    stop_tokens,
    without_resumed_grammar,
)
from engine_adapter.adapters.link import Link
from engine_adapter.adapters.stream import Reader, Stream
from engine_adapter.errors import EngineFailed, EngineRefused, EngineUnavailable
from engine_adapter.protocol import (
    ANY_NUMBER,
    Burst,
    Codec,
    Description,
    Leg,
    Logprob,
    expanded_length,
)

# Earlier releases have an xgrammar whose cache confuses grammars that differ only in token ids.
SOUND_GRAMMAR_CACHE = "1.0.1"


class Sglang(Adapter):
    def __init__(self, link: Link, vocabulary: Codec, model: str) -> None:
        super().__init__(link, vocabulary, model)
        self._version = ""
        self._ignores_seeds = False
        self._priority_sign = 0  # 0 if priorities are off, and -1 if the highest goes first
        self._description: Description | None = None

    async def describe(self) -> Description:
        try:
            # /health generates a token on an idle server, so use it only if there is no /ready.
            if await self.link.ask("/ready") is None and await self.link.ask("/health") is None:
                raise EngineUnavailable("The engine has no /ready route. Is it SGLang?")
        except EngineUnavailable:
            self._description = None
            raise
        cards = (await self.link.ask("/v1/models"))["data"]
        if self._description is None:  # /server_info waits on the scheduler, so ask once
            card = cards[0]
            server = await self.link.ask("/server_info") or {}
            self._version = str(server.get("version", ""))
            self._ignores_seeds = bool(server.get("speculative_algorithm")) and not server.get(
                "enable_deterministic_inference"
            )
            sign = 1 if server.get("schedule_low_priority_values_first") else -1
            self._priority_sign = sign if server.get("enable_priority_scheduling") else 0
            unsupported = _unsupported(server)
            # max_req_input_len is the tightest, since it leaves room for draft tokens.
            limits = [
                card.get("max_model_len"),
                server.get("max_req_len"),
                server.get("max_req_input_len"),
            ]
            self._description = Description(
                model=str(server.get("model_path") or card["id"]),
                context_length=min(filter(None, map(length_or_none, limits)), default=None),
                grammar="structured_outputs" not in unsupported,
                unsupported=unsupported,
                images=await self._most_images(server),
                # With no preprocessing cache, SGLang searches the decoded prompt for images.
                image_tag="" if server.get("mm_preprocess_cache_size_mb") else "<image>",
            )
        return replace(self._description, loras=loras_of(cards))

    async def _most_images(self, server: dict[str, Any]) -> int:
        model = await self.link.ask("/model_info") or {}
        if server.get("language_model_only") or not model.get("has_image_understanding", True):
            return 0
        return int((server.get("limit_mm_data_per_request") or {}).get("image", ANY_NUMBER))

    async def caveat(self) -> str | None:
        if not is_before(self._version, SOUND_GRAMMAR_CACHE):
            return None
        return (
            f"is SGLang {self._version[:40]!r}, which can mix up token ids between grammars, so "
            f"that reasoning cannot end. Move to {SOUND_GRAMMAR_CACHE}. burstgate doctor tells "
            "whether it is affected."
        )

    async def open(self, leg: Leg) -> Stream:
        known = self._description
        refuse_unsupported(leg.sampling, known.unsupported if known else _unsupported({}))
        greedy = leg.sampling.temperature == 0 or leg.sampling.top_k == 1
        if self._ignores_seeds and leg.sampling.seed is not None and not greedy:
            raise EngineRefused(
                "The engine would ignore seed: SGLang does while it speculates, unless it is "
                "started with --enable-deterministic-inference.",
                "request",
                "seed",
            )
        body = {
            "input_ids": prompt_ids(leg),
            "sampling_params": self._sampling(leg),
            "stream": True,
            **chosen(leg.sampling, "cache_salt"),
        }
        if self._priority_sign:  # even 0 is sent, since a request with none would go last
            body["priority"] = self._priority_sign * leg.sampling.priority
        if leg.images:
            body["image_data"] = [image.url for image in leg.images]
        if leg.sampling.logprobs is not None:
            body |= {"return_logprob": True, "top_logprobs_num": leg.sampling.logprobs}
        if leg.sampling.prompt_logprobs:
            body["logprob_start_len"] = 0
        if leg.lora:
            body["lora_path"] = leg.lora
        response = await self.link.send_leg("/generate", body, leg.label, "rid")
        return await self.accept(response, leg, self._reader(leg))

    def _sampling(self, leg: Leg) -> dict[str, Any]:
        sampling, max_tokens = leg.sampling, leg.max_tokens
        description = self._description or Description()
        if description.context_length:
            # Where other engines stop at the end of the context, SGLang refuses the request.
            room = description.context_length - expanded_length(leg.prompt, leg.images)
            max_tokens = max(1, min(max_tokens, room))
        fields = sampling_params(leg) | {
            "max_new_tokens": max_tokens,
            "top_k": sampling.top_k or -1,
        }
        if sampling.min_tokens:
            fields["min_new_tokens"] = min(sampling.min_tokens, max_tokens)
        if sampling.seed is not None:
            fields["sampling_seed"] = sampling.seed
        if description.grammar and (grammar := without_resumed_grammar(leg).grammar):
            fields["structural_tag"] = _with_stops(grammar.whole, stop_tokens(leg))
        return fields

    def _reader(self, leg: Leg) -> Reader:
        seen = 0

        def read(event: Any) -> Burst:
            nonlocal seen
            if "error" in event:
                raise self.fault(event["error"], leg)
            meta = event["meta_info"]
            ending = meta["finish_reason"]
            finish = ending["type"] if ending else None
            if finish not in (None, "stop", "length"):
                # An abort is an ordinary chunk, whose ids may repeat the last token.
                if ending.get("status_code"):
                    raise self.fault(ending, leg, ending["status_code"])
                said = self.link.redact(str(ending.get("message") or ""))
                raise EngineFailed("The engine aborted the request.", said=said)
            if ending and isinstance(ending.get("matched"), str):
                # No stop strings are sent, so a matched string is SGLang's report that it sampled
                # an id outside the vocabulary, as from NaN logits, and wrote a stop token instead.
                raise EngineFailed("The engine had a numerical failure.")
            # SGLang streams either the new ids or all ids so far. completion_tokens is always the
            # running total, so an event with at least that many ids is of the second kind. It can
            # have more, because the server sends a list that it is still filling.
            ids, total = event["output_ids"], meta["completion_tokens"]
            new = slice(seen, total) if len(ids) >= total else slice(None)
            tokens = ids[new]
            seen += len(tokens)
            burst = Burst(tokens, finish, None, meta.get("cached_tokens") if finish else None)
            if leg.sampling.logprobs is not None and tokens:
                burst.logprobs = _logprobs(tokens, meta, "output", new)
                if leg.sampling.prompt_logprobs and seen == len(tokens):
                    burst.prompt_logprobs = _logprobs(leg.prompt[1:], meta, "input", slice(1, None))
            return burst

        return read


def _unsupported(server: dict[str, Any]) -> dict[str, str]:
    unsupported = lacking("SGLang", but=("cache_salt", "priority", "min_tokens"))
    if not server.get("enable_priority_scheduling"):
        unsupported["priority"] = "SGLang without --enable-priority-scheduling"
    if server.get("grammar_backend") not in (None, "xgrammar"):
        unsupported["structured_outputs"] = "SGLang without xgrammar"
    if server.get("skip_tokenizer_init"):
        for name in ("structured_outputs", "min_tokens"):
            unsupported[name] = "SGLang with --skip-tokenizer-init"
    return unsupported


def _with_stops(tag: str, stops: Sequence[int]) -> str:
    """Let the grammar end in any of `stops`. SGLang would allow only the checkpoint's own."""
    if not stops:
        return tag
    document = json.loads(tag)  # orjson would round a schema's large integers
    any_stop = {"type": "or", "elements": [{"type": "token", "token": stop} for stop in stops]}
    elements = [document["format"], {"type": "optional", "content": any_stop}]
    document["format"] = {"type": "sequence", "elements": elements}
    return json.dumps(document, ensure_ascii=False, separators=(",", ":"))


def _logprobs(tokens: Sequence[int], meta: Any, side: str, new: slice) -> list[Logprob]:
    own = meta[f"{side}_token_logprobs"][new]
    tops = (meta.get(f"{side}_top_logprobs") or [])[new] or [None] * len(own)
    return [
        Logprob(token, float(entry[0]), [(int(other[1]), float(other[0])) for other in top or ()])
        for token, entry, top in zip(tokens, own, tops, strict=True)
    ]

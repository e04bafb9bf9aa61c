"""Scripted engines that speak the other wire protocols, traps included.

vLLM's and llama.cpp's follow the responses in `captures/`. SGLang's follows 1.0.1. The contract
suite holds each to what the real engine does.
"""

import codecs
from functools import partial

from aiohttp import web

from tests.engine_adapter.legs import small_vocabulary
from tests.support.scripted import ScriptedEngine, ScriptedHosted, event, logprob_of


def ranked(token, count):
    return [(token + rank, logprob_of(token, rank)) for rank in range(count)]


class VllmCompletions(ScriptedEngine):
    """A vLLM that was started without --enable-scale-out."""

    refusals = 0

    def routes(self):
        return [*super().routes(), web.post("/v1/completions", self.complete)]

    async def generate(self, _):
        self.refusals += 1
        return web.json_response({"error": {"message": "Scale-out is off."}}, status=403)

    async def complete(self, request):
        asked = await request.json()
        if asked["model"] not in (None, self.model, *self.loras):
            return web.json_response({"error": {"message": "No such model."}}, status=404)
        return await self.perform(request, asked, asked.get("max_tokens") or 16)

    def burst(self, asked, tokens, sent, finish):
        choice = {"index": 0, "text": "\u2028", "finish_reason": finish, "logprobs": None}
        choice["token_ids"] = tokens if asked.get("return_token_ids") else None
        if (count := asked.get("logprobs")) is not None:
            if echo := asked.get("echo") and tokens == sent:
                tokens = [*asked["prompt"], *tokens]
            name = "token_id:{}" if asked.get("return_tokens_as_token_ids") else "text {}"
            choice["logprobs"] = {
                "token_logprobs": [logprob_of(token) for token in tokens],
                "top_logprobs": [
                    {name.format(other): value for other, value in ranked(token, count or 1)}
                    for token in tokens
                ],
            }
            if echo:
                choice["logprobs"] = {
                    key: [None, *it[1:]] for key, it in choice["logprobs"].items()
                }
        return event({"object": "text_completion", "choices": [choice]})


class Sglang(ScriptedEngine):
    kind = "sglang"
    MARGIN = 6  # the tokens of the context that it keeps for itself
    FIELDS = frozenset(
        {"max_new_tokens", "temperature", "top_p", "top_k", "min_p", "sampling_seed", "logit_bias"}
        | {"frequency_penalty", "presence_penalty", "repetition_penalty", "stop_token_ids"}
        | {"ignore_eos", "structural_tag", "min_new_tokens"}
    )

    def __init__(self, incremental=False, **options):
        self.incremental = incremental
        self.flags = {}
        super().__init__(**options)

    def routes(self):
        return [
            web.get("/ready", self.health),
            web.get("/v1/models", self.models),
            web.get("/server_info", self.server_info),
            web.post("/generate", self.generate),
        ]

    def guards(self, path):
        return path != "/ready"

    async def server_info(self, _):
        limit = self.context_length
        limits = {"max_req_len": limit, "max_req_input_len": limit - self.MARGIN}
        return web.json_response({"model_path": self.model, **limits, **self.flags})

    async def generate(self, request):
        body = await request.json()
        sampling = body.pop("sampling_params")
        if sampling.keys() - self.FIELDS or sampling.get("top_k") == 0:
            return web.json_response({"error": "Invalid sampling_params."}, status=400)
        asked = sampling | body | {"prompt": body["input_ids"]}
        max_tokens = sampling.get("max_new_tokens", 128)
        if len(asked["prompt"]) + max_tokens > self.context_length:
            excess = "Requested token count exceeds the model's maximum context length."
            return web.Response(body=self.error(400, excess) + self.done)
        return await self.perform(request, asked, max_tokens)

    def burst(self, asked, tokens, sent, finish):
        shown = tokens if self.incremental else sent
        meta = {"completion_tokens": len(sent), "finish_reason": finish and {"type": finish}}
        meta["cached_tokens"] = asked["script"].cached
        if finish == "abort":
            meta["finish_reason"] |= {"message": "Aborted", "status_code": None}
            shown = sent[-1:] if self.incremental else sent
        if asked.get("return_logprob"):
            meta["output_token_logprobs"] = [[logprob_of(token), token, None] for token in shown]
            if count := asked.get("top_logprobs_num"):
                meta["output_top_logprobs"] = [
                    [[value, other, None] for other, value in ranked(token, count)]
                    for token in shown
                ]
        if asked.get("logprob_start_len") == 0:
            first, *rest = asked["prompt"]
            own = [[logprob_of(token), token, None] for token in rest]
            meta["input_token_logprobs"] = [[None, first, None], *own]
            tops = (ranked(token, asked["top_logprobs_num"]) for token in rest)
            meta["input_top_logprobs"] = [
                None,
                *([[p, id_, None] for id_, p in top] for top in tops),
            ]
        return event({"text": "", "output_ids": shown, "meta_info": meta})

    def usage(self, asked, sent):
        return b""

    def error(self, code, message):
        ending = {"type": "abort", "message": message, "status_code": code}
        meta = {"completion_tokens": 0, "finish_reason": ending}
        return event({"text": "", "output_ids": [], "meta_info": meta})


class LlamaCpp(ScriptedEngine):
    kind = "llamacpp"
    done = b""

    def __init__(self, vocabulary=None, **options):
        self.vocabulary = vocabulary or small_vocabulary()
        super().__init__(**options)

    def routes(self):
        return [
            web.get("/health", self.health),
            web.get("/props", self.properties),
            web.post("/tokenize", self.tokenize),
            web.post("/completion", self.generate),
        ]

    async def properties(self, _):
        settings = {"n_ctx": self.context_length}
        path = f"/models/{self.model.rpartition('/')[2]}-Q8_0.gguf"
        return web.json_response({"model_path": path, "default_generation_settings": settings})

    async def tokenize(self, request):
        text = (await request.json())["content"]
        return web.json_response({"tokens": self.vocabulary.encode(text)})

    async def generate(self, request):
        asked = await request.json()
        asked["decoder"], asked["held"] = codecs.getincrementaldecoder("utf-8")("replace"), ""
        return await self.perform(request, asked, asked.get("n_predict"))

    def burst(self, asked, tokens, sent, finish):
        events = []
        for count, token in enumerate(tokens, len(sent) - len(tokens) + 1):
            asked["held"] += asked["decoder"].decode(self.vocabulary.piece(token))
            if not asked["decoder"].getstate()[0]:
                part = {"content": asked["held"], "tokens": [token], "tokens_predicted": count}
                events.append(event(part | {"stop": False}))
                asked["held"] = ""
        if finish in ("stop", "length"):
            last = {"content": "", "tokens": [], "stop": True, "tokens_predicted": len(sent)}
            last["stop_type"] = "eos" if finish == "stop" else "limit"
            events.append(event(last | {"timings": {"cache_n": asked["script"].cached}}))
        return b"".join(events)

    def usage(self, asked, sent):
        return b""


FAKES = {
    "batched": ScriptedHosted,
    "vllm": ScriptedEngine,
    "vllm-completions": VllmCompletions,
    "sglang-cumulative": Sglang,
    "sglang-incremental": partial(Sglang, incremental=True),
    "llamacpp": LlamaCpp,
}

"""llama.cpp's native `/completion`.

The server ignores stop token ids, so the adapter applies them. Its stream also omits every token
that ends in the middle of a character, so the adapter tokenises those characters again.

Older builds ignore a grammar that they cannot read, and exit if they sample a token that a grammar
forbids. That happens whenever no token is left with a finite score, so no request may cause it.
"""

import asyncio
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any
from urllib.parse import urlencode

from cachetools import LRUCache

from engine_adapter.adapters.base import (
    Adapter,
    lacking,
    length_or_none,
    prompt_ids,
    refuse_unsupported,
    stop_tokens,
)
from engine_adapter.adapters.identity import same_name
from engine_adapter.adapters.link import Link, read_body
from engine_adapter.adapters.stream import Reader, Stream
from engine_adapter.errors import EngineRefused, EngineUnavailable
from engine_adapter.protocol import Burst, Codec, Description, Grammar, Leg

# llama.cpp reports no logprobs for drafted tokens, or for the tokens that its stream omits.
_UNSUPPORTED = lacking("llama.cpp", "logprobs", "prompt_logprobs")
_WITHOUT_GRAMMARS = _UNSUPPORTED | lacking("llama.cpp", "structured_outputs")
# The order that other engines use. Listing it also turns off llama.cpp's other samplers.
_SAMPLERS = ["penalties", "temperature", "top_k", "top_p", "min_p"]
_RANDOM_SEED = 0xFFFFFFFF
_LONGEST_WINDOW = 1 << 22  # llama.cpp allocates the whole penalty window
_BAN = -10_000.0  # a finite bias, so that some token is always left
_SMALLEST_DIVISOR = 1e-5  # scores are divided by the temperature and by a penalty, in 32 bits
_NO_GRAMMAR = "(burstgate checks that this is refused)"  # llama-server quotes it in its log
_BYTE_TOKENS_BELOW = 4096  # vocabularies begin with their special tokens and single bytes


class LlamaCpp(Adapter):
    def __init__(self, link: Link, vocabulary: Codec, model: str) -> None:
        super().__init__(link, vocabulary, model)
        self._routing: dict[str, str] = {}  # in router mode, the model's name for every request
        self._build: object = None  # as the server names it
        self._has_grammars = True
        self._refuses_bad_grammars: dict[object, bool] = {}  # by build
        self._readable = LRUCache[int, bool](1024)  # by the hash of a build and a grammar

    async def describe(self) -> Description:
        await self.link.ask("/health")
        properties = await self.link.ask("/props")
        if properties is None:
            raise EngineUnavailable("The engine has no /props route. Is it llama.cpp?")
        if properties.get("role") == "router":  # a router's other properties are placeholders
            self._routing = {"model": await self._choose_model()}
            properties = await self.link.ask(f"/props?{urlencode(self._routing)}")
        else:
            self._routing = {}
        model, defaults = properties.get("model_path"), properties["default_generation_settings"]
        self._build = properties.get("build_info")
        # Without this field, there is no telling whether the server has read a grammar.
        self._has_grammars = "generation_prompt" in defaults.get("params", ())
        return Description(
            model=str(model) if model else None,
            context_length=length_or_none(defaults["n_ctx"]),
            grammar=self._has_grammars,
            unsupported=_UNSUPPORTED if self._has_grammars else _WITHOUT_GRAMMARS,
        )

    async def caveat(self) -> str | None:
        return None if self._has_grammars else "is an old llama.cpp. Build b9222 has grammars."

    async def ping_scheduler(self) -> None:
        # An ambiguous grammar can hold that loop for ever. Unlike /slots, this lets a server sleep.
        await self.link.ask("/metrics")

    async def _choose_model(self) -> str:
        names = [str(card["id"]) for card in (await self.link.ask("/v1/models"))["data"]]
        fitting = [name for name in names if same_name(name, self.model)] or names
        if len(fitting) != 1:
            raise EngineUnavailable(
                "The engine is a llama.cpp router, and not exactly one of its models is named "
                "like the gateway's. Rename one, or start llama-server with --model."
            )
        return fitting[0]

    async def tokenize(self, text: str) -> Sequence[int] | None:
        body = {"content": text, "add_special": False, "parse_special": True, **self._routing}
        answer = await self.link.ask("/tokenize", body)
        return list(answer["tokens"]) if answer else None

    async def open(self, leg: Leg) -> Stream:
        sampling = leg.sampling
        refuse_unsupported(sampling, _UNSUPPORTED)
        grammar, banned = await self._gbnf(leg, leg.grammar) if leg.grammar else ("", ())
        body = {
            "prompt": prompt_ids(leg),
            "stream": True,
            "return_tokens": True,
            "cache_prompt": True,
            "n_predict": leg.max_tokens,
            "samplers": _SAMPLERS,
            "temperature": sampling.temperature if sampling.temperature > _SMALLEST_DIVISOR else 0,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "min_p": sampling.min_p,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "repeat_penalty": max(sampling.repetition_penalty, _SMALLEST_DIVISOR),
            # The default is 64, which a longer loop escapes. Newer servers refuse -1 for "all".
            "repeat_last_n": min(len(leg.prompt) + leg.max_tokens, _LONGEST_WINDOW),
            "logit_bias": list(_biases(leg, banned).items()),
            "seed": _RANDOM_SEED if sampling.seed is None else sampling.seed % _RANDOM_SEED,
            "ignore_eos": sampling.ignore_eos,
            **self._routing,
        }
        if grammar:
            await self._check_grammar(body, grammar)
            body["grammar"] = grammar
        response = await self.link.send_leg("/completion", body, leg.label)
        return await self.accept(response, leg, self._reader(leg))

    async def _gbnf(self, leg: Leg, grammar: Grammar) -> tuple[str, Sequence[int]]:
        if not (self._has_grammars and grammar.gbnf):
            if grammar.essential:
                raise EngineRefused("This build of llama.cpp is too old for grammars.", "grammar")
            return "", ()
        if leg.sampling.ignore_eos:  # it bans the only tokens that can follow a grammar's end
            raise EngineRefused(
                "With llama.cpp, ignore_eos cannot be used in a request that needs a grammar.",
                param="ignore_eos",
            )
        written = leg.prompt[len(leg.prompt) - grammar.already_written :]
        try:
            return await asyncio.to_thread(grammar.gbnf, stop_tokens(leg), list(written))
        except ValueError as why:
            raise EngineRefused(f"llama.cpp cannot be given it, since {why}.", "grammar") from None

    async def _check_grammar(self, body: dict[str, Any], grammar: str) -> None:
        """Refuse a grammar that the server would ignore.

        The server is told to go on from a text that the grammar forbids. If it has read the
        grammar, it fails to set up its samplers.
        """
        if self._build not in self._refuses_bad_grammars:
            _, said = await self._try(body | {"grammar": _NO_GRAMMAR})
            self._refuses_bad_grammars[self._build] = b"parse grammar" in said
        key = hash((self._build, grammar))
        if self._refuses_bad_grammars.get(self._build) or self._readable.get(key):
            return
        after_a = {"grammar": grammar.replace("::=", '::= "a"', 1), "grammar_type": "tool_calls"}
        status, said = await self._try(body | after_a | {"generation_prompt": "b"})
        if status == 200:
            raise EngineRefused("llama.cpp cannot read its grammar.", "grammar")
        if b"samplers" in said:
            self._readable[key] = True

    async def _try(self, body: dict[str, Any]) -> tuple[int, bytes]:
        """Ask for one token. The prompt is the leg's own, so no other leaves the server's cache."""
        brief = {"stream": False, "n_predict": 1, "response_fields": ["stop"]}
        response = await self.link.send("/completion", body | brief)
        return response.status_code, bytes(await read_body(response))

    def _reader(self, leg: Leg) -> Reader:
        stops = frozenset(stop_tokens(leg))
        predicted = 0

        def read(event: Any) -> Burst:
            nonlocal predicted
            if "error" in event:
                raise self.fault(event["error"], leg)
            if event["stop"]:
                cached = event.get("timings", {}).get("cache_n")
                return Burst(
                    [], "length" if event["stop_type"] == "limit" else "stop", None, cached
                )
            tokens = event["tokens"]
            left_out = event["tokens_predicted"] - predicted - len(tokens)
            predicted = event["tokens_predicted"]
            if left_out > 0:
                tokens = self._restore(event["content"], tokens[-1])
            return Burst(tokens, "stop" if tokens and tokens[-1] in stops else None)

        return read

    def _restore(self, text: str, last: int) -> list[int]:
        """Rebuild the tokens of `text`, the output since the last event, of which `last` is
        known."""
        try:
            ending = self.vocabulary.piece(last).decode()
        except UnicodeDecodeError:
            return self._encode(text)
        # The last token is whole text by itself. Keep its id, since it may be a marker.
        return [*self._encode(text.removesuffix(ending)), last]

    def _encode(self, text: str) -> list[int]:
        tokens, wanted = list(self.vocabulary.encode_text(text)), text.encode()
        if b"".join(map(self.vocabulary.piece, tokens)) == wanted:
            return tokens
        # The tokenizer has normalised the text, as Qwen's does with some Hindi and Han characters.
        if all(byte in self._byte_tokens for byte in wanted):
            return [self._byte_tokens[byte] for byte in wanted]
        return tokens

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        pieces = ((self.vocabulary.piece(token), token) for token in range(_BYTE_TOKENS_BELOW))
        return {piece[0]: token for piece, token in pieces if len(piece) == 1}


def _biases(leg: Leg, banned: Sequence[int]) -> dict[int, float]:
    """The biases and bans, plus an offset that cancels the frequency penalty on the prompt.

    llama.cpp counts the prompt in that penalty, which would rule out all of its common words.
    """
    biases = {**leg.sampling.logit_bias, **dict.fromkeys(banned, _BAN)}
    if penalty := leg.sampling.frequency_penalty:
        for token, count in Counter(leg.prompt).items():
            biases[token] = biases.get(token, 0.0) + count * penalty
    return biases

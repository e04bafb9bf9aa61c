"""The checks of one engine. They use a pool of that engine alone, as real requests would."""

import asyncio
import contextlib
import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import orjson

from engine_adapter.adapters import sglang, vllm
from engine_adapter.adapters.base import Adapter
from engine_adapter.adapters.identity import compare_tokenizers, same_name
from engine_adapter.adapters.link import Link
from engine_adapter.errors import EngineError, EngineFailed, EngineRefused
from engine_adapter.pool.connect import ADAPTERS, attach
from engine_adapter.pool.pool import Address, Pool
from engine_adapter.protocol import Grammar, Leg, Sampling
from gateway.commands.doctor.findings import SEE_LOG, Finding, Report, Status
from gateway.commands.doctor.round_trip import round_trip
from gateway.inspector.words import describe_sizes
from gateway.models.checkpoint import Checkpoint
from gateway.settings import BackendSettings
from parsers.conversation import Conversation, Message
from parsers.position import Position
from parsers.prompts import Prompt
from parsers.registry import close_reasoning

COPIED_TOKENS = 48
_SENTENCE = "The ferry leaves the north pier at seven, and returns before the evening tide. "
_LONGEST_PROMPT = 4096

_TO_SPECULATE = {
    "hosted": "To speculate, start the engine without --speculate off.",
    "vllm": "To speculate, start vLLM with --speculative-config.",
    "sglang": "To speculate, start SGLang with --speculative-algorithm.",
}
_TO_ENFORCE = {
    "hosted": "Check that the URL is that of burstgate engine, with no proxy that drops fields.",
    "vllm": "Start vLLM with --enable-scale-out and the xgrammar backend, and without "
    "--tokens-only or --skip-tokenizer-init.",
    "sglang": "Start SGLang with --grammar-backend xgrammar, and without --skip-tokenizer-init.",
}
_TO_UNMIX = {
    "vllm": "Start vLLM with VLLM_XGRAMMAR_CACHE_MB=0, or move to "
    f"{vllm.SOUND_GRAMMAR_CACHE} or later.",
    "sglang": f"Move to SGLang {sglang.SOUND_GRAMMAR_CACHE} or later.",
}
_NAMES = {"hosted": "burstgate engine", "vllm": "vLLM", "sglang": "SGLang", "llamacpp": "llama.cpp"}


def _for_token_ids(kind: str) -> str:
    advice = f"Check that this is {_NAMES.get(kind, kind)}, with no proxy that changes requests."
    if kind == "vllm":
        return f"{advice} It needs --enable-scale-out, or a version with return_token_ids."
    return advice


def _is_set_up_wrong(error: EngineError) -> bool:
    """Whether the engine refused, or answered in another shape. No flag mends one that fails."""
    return isinstance(error, EngineRefused) or "cannot be read" in str(error)


def _down(error: EngineError, kind: str, url: str, had_answered: bool) -> Finding:
    if had_answered:
        advice = f"{SEE_LOG} It has probably crashed, or run out of memory."
        return Finding(Status.FAIL, f"{error} Since then it fails its health check.", advice)
    advice = f"Check that {_NAMES.get(kind, kind)} is running at {url}."
    return Finding(Status.FAIL, str(error), "" if "--" in str(error) else advice)


async def examine(
    address: Address, checkpoint: Checkpoint, settings: BackendSettings, report: Report
) -> None:
    name, key = address
    kind, _, url = name.partition("=")
    vocabulary, model, patience = checkpoint.vocabulary, checkpoint.name, settings.stall_timeout
    # With `markers=None`, the pool does not reject an engine for its tokenizer.
    attaching = attach(
        [address], model=model, vocabulary=vocabulary, markers=None, stall_timeout=patience
    )
    async with (
        contextlib.aclosing(await attaching) as pool,
        contextlib.aclosing(Link(url, key)) as link,
    ):
        engine = _Engine(kind, pool, ADAPTERS[kind](link, vocabulary, model), checkpoint, settings)
        # Each check's title, method, advice on a wrong set-up, and whether later checks need it.
        for title, check, advice, needed in (
            ("answers", engine.answers, SEE_LOG, True),
            ("model", engine.model, SEE_LOG, False),
            ("token ids", engine.token_ids, _for_token_ids(kind), True),
            ("bursts", engine.bursts, SEE_LOG, False),
            ("grammar", engine.grammar, _TO_ENFORCE.get(kind, SEE_LOG), False),
            ("tool", engine.tool, SEE_LOG, False),
        ):
            try:
                finding = await check()
            except EngineError as error:
                if not await engine.is_up():
                    report.add(title, _down(error, kind, url, had_answered=title != "answers"))
                    break
                saw = " It said: ".join(filter(None, error.for_operator()))
                finding = Finding(Status.FAIL, saw, advice if _is_set_up_wrong(error) else SEE_LOG)
            except TimeoutError:
                advice = f"{SEE_LOG} If it is only busy or slow, raise --stall-timeout."
                finding = Finding(Status.FAIL, f"No answer in {patience:g} seconds.", advice)
            except Exception as error:  # a chat template can raise anything
                finding = Finding(Status.FAIL, f"{type(error).__name__}: {error}")
            report.add(title, finding)
            if needed and finding.status is Status.FAIL:
                break


@dataclass(frozen=True, slots=True)
class _Engine:
    kind: str
    pool: Pool
    adapter: Adapter
    checkpoint: Checkpoint
    settings: BackendSettings

    @property
    def patience(self) -> float:
        return self.settings.stall_timeout

    @property
    def is_child(self) -> bool:
        """Whether the gateway has started this engine, and no engine of its kind has a URL."""
        return not any(spec.startswith(f"{self.kind}=") for spec in self.settings.engine)

    async def is_up(self) -> bool:
        await self.pool.refresh()
        return self.pool.trouble is None

    async def answers(self) -> Finding:
        if context := (await self.pool.describe()).context_length:
            return Finding(Status.OK, f"It is up, with a context of {context:,} tokens.")
        return Finding(Status.OK, "It is up, and states no context length.")

    async def model(self) -> Finding:
        served, model = self.pool.description.model, self.checkpoint.name
        async with asyncio.timeout(self.patience):
            await self.adapter.describe()  # the adapter learns the engine's name for the model here
            compared = await compare_tokenizers(self.adapter, self.checkpoint.markers)
        serves = f"It serves {served}" if served else "It does not name its model"
        advice = "Give the gateway, as MODEL, the checkpoint that the engine has loaded."
        if compared and compared.difference:
            saw = f"{serves}, with another tokenizer than {model}: {compared.difference}."
            return Finding(Status.FAIL, saw, advice)
        evidence = "The tokenizers agree." if compared else "It has no /tokenize to compare with."
        if served and (self.is_child or same_name(served, model)):
            return Finding(Status.OK, f"{serves}. {evidence}")
        if compared or not served:
            return Finding(Status.NOTE, f"{serves}. {evidence}", f"Make sure that it is {model}.")
        return Finding(Status.FAIL, f"{serves}, not {model}. {evidence}", advice)

    async def token_ids(self) -> Finding:
        vocabulary = self.checkpoint.vocabulary
        tokens = await self._tokens(self._prompt("Say hello.", thinking=False).tokens, 8)
        if not tokens:
            return Finding(
                Status.FAIL, "It finished without one token id.", _for_token_ids(self.kind)
            )
        if strangers := [token for token in tokens if not vocabulary.piece(token)]:
            saw = f"It sent ids that the vocabulary lacks: {strangers}."
            return Finding(Status.FAIL, saw, "Give the gateway the engine's own checkpoint.")
        return Finding(Status.OK, f"{tokens}, which decode to {vocabulary.decode(tokens)!r}.")

    async def bursts(self) -> Finding:
        # Start the answer as a copy of the prompt, which every kind of speculation predicts well.
        prompt = self._prompt(f"Repeat this exactly: {_SENTENCE * 6}", thinking=False)
        begun = self.checkpoint.vocabulary.encode_text((_SENTENCE * 2).rstrip())
        sizes = Counter(map(len, await self._bursts([*prompt.tokens, *begun], COPIED_TOKENS)))
        tally = ", ".join(f"{count} of size {size}" for size, count in sorted(sizes.items()))
        saw = f"{describe_sizes(sizes)} ({tally})."
        if sizes.keys() == {COPIED_TOKENS}:
            advice = "Turn off buffering in any proxy, and lower the engine's stream interval."
            return Finding(Status.NOTE, f"{saw} The reply came whole, and did not stream.", advice)
        if max(sizes, default=1) > 1:
            return Finding(Status.OK, saw)
        if self.kind == "llamacpp":
            return Finding(Status.NOTE, f"{saw} llama.cpp sends single tokens, even from drafts.")
        if self.is_child and self.kind == "hosted" and self.settings.speculate != "off":
            return Finding(Status.NOTE, f"{saw} It speculates, but no draft was accepted.")
        saw += " Either it does not speculate, or no draft was accepted."
        return Finding(Status.NOTE, saw, _TO_SPECULATE.get(self.kind, ""))

    async def grammar(self) -> Finding:
        if not self.pool.description.grammar:
            saw = (
                "It cannot enforce grammars. The gateway still checks tool_choice, strict tools "
                "and response_format, and output that breaks them is a retryable error."
            )
            advice = _TO_ENFORCE.get(self.kind)
            return Finding(Status.FAIL, saw, advice) if advice else Finding(Status.NOTE, saw)
        format, vocabulary = self.checkpoint.format, self.checkpoint.vocabulary
        prompt = self._prompt("What is 2 + 2?", thinking=True)
        # Check the cache first: if it is faulty, the next grammar could poison it for real traffic.
        if await self._mixes_grammars_up(prompt.tokens):
            saw = (
                "Under a second grammar, it kept to a token id of the first. Its cache mixes "
                "grammars up, and that can keep reasoning from ending."
            )
            return Finding(Status.FAIL, saw, _TO_UNMIX.get(self.kind, SEE_LOG))
        # Random text, which no model writes by chance and no grammar cache holds.
        secret = vocabulary.encode_text(f"zq{secrets.token_hex(3)}")
        closing, _ = close_reasoning(format, vocabulary, Position.REASONING)
        wanted = [*secret, *closing, *secret]
        written = await self._forced(prompt.tokens, wanted)
        if written == wanted:
            saw = f"It wrote all {len(wanted)} tokens demanded, in the reasoning and after it."
            return Finding(Status.OK, saw)
        saw = f"Bound to {vocabulary.decode(wanted)!r}, it wrote {vocabulary.decode(written)!r}."
        if await self._forced([*prompt.tokens, *closing], secret) == secret:
            saw += " It enforces a grammar only after the reasoning, or only in part."
            advice = "Start the engine without --reasoning-parser: the gateway does the parsing."
            return Finding(Status.FAIL, saw, advice)
        advice = _TO_ENFORCE.get(self.kind, SEE_LOG)
        return Finding(Status.FAIL, f"{saw} It ignores grammars.", advice)

    async def tool(self) -> Finding:
        return await round_trip(self.checkpoint, self.pool, self.settings)

    def _prompt(self, text: str, thinking: bool) -> Prompt:
        conversation = Conversation([Message("user", text)], thinking=thinking)
        return self.checkpoint.prompts.write(conversation, _LONGEST_PROMPT)

    async def _mixes_grammars_up(self, prompt: Sequence[int]) -> bool:
        """Whether the engine's cache confuses two grammars that differ only in a token id.

        Both end in random text, so that they cannot collide with any real request's grammar.
        """
        first, second = (self.checkpoint.vocabulary.encode_text(each)[-1:] for each in "~^")
        text = secrets.token_hex(8)
        if await self._forced(prompt, first, text) != first:
            return False
        try:
            return await self._forced(prompt, second, text) == first
        except EngineFailed:  # its cached mask allowed the token, and its matcher then refused it
            return True

    async def _forced(self, prompt: Sequence[int], tokens: list[int], then: str = "") -> list[int]:
        """What the engine writes under a grammar for `tokens` followed by the text `then`."""
        elements: list[object] = [{"type": "token", "token": token} for token in tokens]
        if then:
            elements.append({"type": "const_string", "value": then})
        tag = {"type": "structural_tag", "format": {"type": "sequence", "elements": elements}}
        gbnf = f'root ::= {" ".join(f"<[{token}]>" for token in tokens)} "{then}"'
        grammar = Grammar(orjson.dumps(tag).decode(), gbnf=lambda *_: (gbnf, ()))
        return await self._tokens(prompt, len(tokens), grammar)

    async def _tokens(
        self, prompt: Sequence[int], limit: int, grammar: Grammar | None = None
    ) -> list[int]:
        return [token for burst in await self._bursts(prompt, limit, grammar) for token in burst]

    async def _bursts(
        self, prompt: Sequence[int], limit: int, grammar: Grammar | None = None
    ) -> list[list[int]]:
        leg = Leg(prompt, limit, Sampling(temperature=0), self.checkpoint.stop_tokens, grammar)
        async with (
            asyncio.timeout(self.patience),
            contextlib.aclosing(self.pool.generate(leg)) as stream,
        ):
            return [burst.tokens async for bursts in stream for burst in bursts if burst.tokens]

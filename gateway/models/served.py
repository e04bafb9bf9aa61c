"""What stands behind the gateway, and how a request becomes a plan there.

The methods that are not async can take a while and use no event loop, so a thread can run them.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from engine_adapter.pool.pool import Pool
from engine_adapter.protocol import Image, expanded_length
from gateway import limits
from gateway.errors import RequestError, prompt_too_long
from gateway.models.attachments import Sight
from gateway.models.checkpoint import Checkpoint
from gateway.models.completions import plan_completions
from gateway.models.defaults import RequestDefaults
from gateway.models.tokenizer import WholeTokenizer, whole_tokenizer
from gateway.request.request import TurnRequest
from gateway.request.truncation import truncated
from gateway.settings import Settings
from gateway.turn.grammar_state import prepare_grammars
from gateway.turn.plan import Plan
from gateway.turn.planner import Source, plan_turn
from parsers.caches import salted
from parsers.position import Position
from parsers.prompts import Prompt, PromptError, PromptTooLong

ASSUMED_CONTEXT = 32768  # when neither the engine nor the checkpoint states one
LONGEST_COUNT = 4 << 20  # tokens; a count may pass the context length, since it tells by how much


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def format(self) -> str: ...

    @property
    def context_length(self) -> int | None: ...

    @property
    def images(self) -> int:
        """The most images that one prompt can have."""

    @property
    def settings(self) -> Settings: ...

    @property
    def loras(self) -> frozenset[str]:
        """The LoRA adapters that its engines were last heard to have."""

    @property
    def trouble(self) -> str | None:
        """Why none of its engines passed its last health check, if none did."""

    @property
    def tokenizer(self) -> WholeTokenizer: ...

    def plan(self, request: TurnRequest) -> Plan: ...

    def complete(self, request: TurnRequest) -> list[Plan]:
        """A plan for each prompt of a completion."""

    def tokenize(self, request: TurnRequest) -> Sequence[int]: ...

    def count_tokens(self, request: TurnRequest) -> int: ...

    async def ready(self) -> bool: ...

    async def refresh(self) -> None:
        """Ask its engines for their `loras` now."""

    def has_listed(self, lora: str) -> bool:
        """Whether this adapter has ever been among its `loras`."""

    def health(self) -> dict[str, bool]:
        """What was last seen of each replica, by its label."""

    async def engine_metrics(self) -> dict[int, str]:
        """The metrics of the hosted engines that the gateway started, by replica."""


class ModelBackend:
    """A checkpoint, and the engines that run it."""

    def __init__(self, checkpoint: Checkpoint, pool: Pool, settings: Settings) -> None:
        self.name = settings.served_model_name or checkpoint.name
        self.format = checkpoint.format.name
        self.settings = settings
        self.tokenizer = whole_tokenizer(checkpoint.folder, checkpoint.vocabulary)
        self._checkpoint = checkpoint
        self._pool = pool
        self._defaults = RequestDefaults(settings.request_defaults)
        prepare_grammars(checkpoint.format, checkpoint.vocabulary)

    @property
    def context_length(self) -> int:
        stated = self._pool.description.context_length or self._checkpoint.context_length
        return stated or ASSUMED_CONTEXT

    @property
    def images(self) -> int:
        most = min(self._pool.description.images, limits.IMAGES)
        return most if self._checkpoint.vision else 0

    @property
    def loras(self) -> frozenset[str]:
        return self._pool.loras

    @property
    def trouble(self) -> str | None:
        return self._pool.trouble

    def plan(self, request: TurnRequest) -> Plan:
        request, context = self._settled(request), self.context_length
        prompt, images = self._prompt(request, context - 1)
        source = self._source(context, prompt.ids, prompt.position, images)
        plan = plan_turn(request, replace(source, begun=prompt.begun), self.settings)
        vision = self._checkpoint.vision
        return replace(plan, stand_ins=vision.stand_ins) if vision and images else plan

    def complete(self, request: TurnRequest) -> list[Plan]:
        request, context = self._defaults.fill(request), self.context_length
        try:
            return plan_completions(
                request, self.tokenizer, context, partial(self._source, context)
            )
        except PromptTooLong:
            error = self._too_long()
            error.param = "prompt"
            raise error from None

    def tokenize(self, request: TurnRequest) -> Sequence[int]:
        prompt, images = self._unbounded(request)
        tokens = prompt.tokens
        for image in reversed(images):
            tokens[image.at : image.at + 1] *= image.tokens
        return tokens

    def count_tokens(self, request: TurnRequest) -> int:
        prompt, images = self._unbounded(request)
        return expanded_length(prompt.ids, images)

    async def ready(self) -> bool:
        return await self._pool.healthy()

    async def refresh(self) -> None:
        await self._pool.refresh()

    def has_listed(self, lora: str) -> bool:
        return self._pool.has_listed(lora)

    def health(self) -> dict[str, bool]:
        return self._pool.health_by_label()

    async def engine_metrics(self) -> dict[int, str]:
        children = [at for at, spec in enumerate(self.settings.engine) if spec == "hosted"]
        texts = await asyncio.gather(*map(self._pool.exposition, children))
        return dict(zip(children, texts, strict=True))

    def _source(
        self,
        context: int,
        prompt: Sequence[int],
        position: Position = Position.CONTENT,
        images: Sequence[Image] = (),
    ) -> Source:
        checkpoint = self._checkpoint
        return Source(
            engine=self._pool,
            unsupported=self._pool.description.unsupported,
            format=self._checkpoint.format,
            vocabulary=checkpoint.vocabulary,
            stop_tokens=checkpoint.stop_tokens,
            sampling=checkpoint.sampling,
            prompt=prompt,
            position=position,
            room=context - expanded_length(prompt, images),
            images=images,
        )

    def _unbounded(self, request: TurnRequest) -> tuple[Prompt, list[Image]]:
        """The prompt, whether or not it fits the context."""
        limit = min(4 * self.context_length, LONGEST_COUNT)
        return self._prompt(self._settled(request), limit)

    def _settled(self, request: TurnRequest) -> TurnRequest:
        """The request with the operator's defaults, and truncated if it asks for that."""
        request = self._defaults.fill(request)
        if request.truncates:
            return truncated(request, self.context_length, self._prompt)
        return request

    def _too_long(self) -> RequestError:
        return prompt_too_long(
            f"this model's maximum context length is {self.context_length} tokens."
        )

    def _prompt(self, request: TurnRequest, limit: int) -> tuple[Prompt, list[Image]]:
        engines = self._pool.description
        sight = Sight(self._checkpoint, engines.images, self.context_length, engines.image_tag)
        write = self._checkpoint.prompts.write
        try:
            with salted(request.cache_salt):
                return sight.write(request.conversation, limit, request.cache_salt, write)
        except PromptTooLong:
            raise self._too_long() from None
        except PromptError as error:
            raise RequestError(str(error), error.param) from None

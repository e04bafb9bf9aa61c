"""What stands behind the gateway, and how a request becomes a plan there.

`plan` and `prompt` can take a while and touch no event loop, so the gateway runs them in a thread.
"""

from typing import Protocol

from engine_adapter.pool.pool import Pool
from engine_adapter.protocol import Picture, expanded_length
from gateway.errors import RequestError, prompt_too_long
from gateway.models.attachments import Sight
from gateway.models.checkpoint import Checkpoint
from gateway.models.defaults import RequestDefaults
from gateway.request.request import TurnRequest
from gateway.settings import Settings
from gateway.turn.binding import prepare_grammars
from gateway.turn.plan import Plan
from gateway.turn.planner import Source, plan_turn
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

    def plan(self, request: TurnRequest) -> Plan: ...

    def count_tokens(self, request: TurnRequest) -> int: ...

    async def ready(self) -> bool: ...

    def health(self) -> list[bool]:
        """What was last seen of each replica."""

    async def engine_metrics(self) -> dict[int, str]:
        """By replica, those of the hosted engines that it started, which nobody else can reach."""


class ModelBackend:
    """A checkpoint, and the engines that run it."""

    def __init__(self, checkpoint: Checkpoint, pool: Pool, settings: Settings) -> None:
        self.name = settings.served_model_name or checkpoint.name
        self.format = checkpoint.format
        self._checkpoint = checkpoint
        self._pool = pool
        self._settings = settings
        self._defaults = RequestDefaults(settings.request_defaults)
        prepare_grammars(checkpoint.format, checkpoint.vocabulary)

    @property
    def context_length(self) -> int:
        stated = self._pool.description.context_length or self._checkpoint.context_length
        return stated or ASSUMED_CONTEXT

    def plan(self, request: TurnRequest) -> Plan:
        checkpoint, context = self._checkpoint, self.context_length
        request = self._defaults.fill(request)
        prompt, pictures = self._prompt(request, context - 1)
        source = Source(
            engine=self._pool,
            unsupported=self._pool.description.unsupported,
            format=self.format,
            vocabulary=checkpoint.vocabulary,
            stop_tokens=checkpoint.stop_tokens,
            sampling=checkpoint.sampling,
            prompt=prompt.tokens,
            position=prompt.position,
            room=context - expanded_length(prompt.tokens, pictures),
            pictures=pictures,
        )
        return plan_turn(request, source, self._settings)

    def count_tokens(self, request: TurnRequest) -> int:
        limit = min(4 * self.context_length, LONGEST_COUNT)
        prompt, pictures = self._prompt(self._defaults.fill(request), limit)
        return expanded_length(prompt.tokens, pictures)

    async def ready(self) -> bool:
        return await self._pool.healthy()

    def health(self) -> list[bool]:
        return self._pool.health()

    async def engine_metrics(self) -> dict[int, str]:
        children = [at for at, spec in enumerate(self._settings.engine) if spec == "hosted"]
        return {at: await self._pool.exposition(at) for at in children}

    def _prompt(self, request: TurnRequest, limit: int) -> tuple[Prompt, list[Picture]]:
        sight = Sight(self._checkpoint, self._pool.description.pictures, self.context_length)
        write = self._checkpoint.prompts.write
        try:
            return sight.write(request.conversation, limit, request.cache_salt, write)
        except PromptTooLong:
            detail = f"this model's maximum context length is {self.context_length} tokens."
            raise prompt_too_long(detail) from None
        except PromptError as error:
            raise RequestError(str(error), error.param) from None

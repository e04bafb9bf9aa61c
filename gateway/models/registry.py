"""Resolves a request's `model` to a backend, or to one of its LoRA adapters.

A name is tried as a model's own, as an alias, as a LoRA adapter that an engine lists, and last
against the aliases that have a `*`. Without `--models`, the one model has the alias `*`.
That alias matches nothing while its model has adapters, since the name may be a misspelt one.
"""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from cachetools import LRUCache

from engine_adapter.errors import EngineUnavailable
from gateway.errors import RequestError, TurnError
from gateway.models.served import Backend
from gateway.request.request import TurnRequest
from gateway.turn.plan import Plan

LONGEST_NAME = 1024
NAMES_REMEMBERED = 4096


@dataclass(frozen=True, slots=True)
class ServedModel:
    """A backend's own model, or one of its LoRA adapters."""

    name: str
    backend: Backend
    lora: str | None = None
    doubt: str | None = None  # set if no engine answered, so the name might be an adapter's

    def plans(self, request: TurnRequest) -> list[Plan]:
        """A plan for each of the request's prompts. This can take a while."""
        backend = self.backend
        plans = backend.complete(request) if request.completion else [backend.plan(request)]
        if self.doubt:  # an engine that is just starting would answer with its base model
            raise EngineUnavailable(self.doubt)
        kinds = ", ".join(sorted({spec.partition("=")[0] for spec in backend.settings.engine}))
        return [replace(plan, model=self.name, lora=self.lora, engine_kind=kinds) for plan in plans]


class Registry:
    def __init__(self, backends: Sequence[Backend], aliases: Sequence[Sequence[str]]) -> None:
        """`aliases` has a list of aliases for each backend."""
        self.backends = backends
        self._own = [ServedModel(backend.name, backend) for backend in backends]
        named = [(a, model) for model, its in zip(self._own, aliases, strict=True) for a in its]
        self._exact = {alias: model for alias, model in named if "*" not in alias}
        self._exact |= {model.name: model for model in self._own}
        # The pattern with the most literal characters wins. Only `*` is special.
        self._patterns = [
            (alias.replace("[", "[[]").replace("?", "[?]"), model)
            for alias, model in sorted(named, key=lambda pair: -len(pair[0].replace("*", "")))
            if "*" in alias
        ]
        self._asked_about: LRUCache[str, bool] = LRUCache(NAMES_REMEMBERED)

    def models(self) -> list[ServedModel]:
        """Each model, and then each adapter."""
        return [*self._own, *{model.name: model for model in self._loras().values()}.values()]

    async def resolve(self, asked: object) -> ServedModel:
        """Raises a `GatewayError` unless the name means one model."""
        name = "" if asked is None else str(asked)[:LONGEST_NAME]
        if found := self._exact.get(name):
            return found
        matches = (pair for pair in self._patterns if fnmatchcase(name, pair[0]))
        pattern, matched = next(matches, ("", None))
        if not name:
            if matched or len(self._own) == 1:
                return matched or self._own[0]
            raise RequestError(f"model: Field required. {self._choices()}", "model")
        if found := self._loras().get(name):
            return found
        # An adapter may have been loaded a moment ago, and its base must not answer for it.
        if matched is None or name not in self._asked_about or self._once_had(name):
            await self._ask_engines(matched)
            if found := self._loras().get(name):
                return found
        self._refuse_adapter(name)
        if matched is None or (pattern == "*" and matched.backend.loras):
            raise _not_found(f"There is no model {name[:200]!r}. {self._choices()}")
        if name not in self._asked_about and (trouble := matched.backend.trouble):
            return replace(matched, doubt=trouble)
        self._asked_about[name] = True
        return matched

    async def ready(self) -> bool:
        """Whether any model answers. One that is down must not take the others out of service."""
        checks = [asyncio.ensure_future(backend.ready()) for backend in self.backends]
        try:
            for check in asyncio.as_completed(checks):
                if await check:
                    return True
            return False
        finally:
            for each in checks:
                each.cancel()

    def _loras(self) -> Mapping[str, ServedModel]:
        """An adapter is `MODEL:NAME`, and just its name where that means nothing else."""
        listed = [(backend, lora) for backend in self.backends for lora in sorted(backend.loras)]
        uses = Counter(lora for _, lora in listed)
        found = {}
        for backend, lora in listed:
            in_full = f"{backend.name}:{lora}"
            name = lora if uses[lora] == 1 and lora not in self._exact else in_full
            found[in_full] = found[name] = ServedModel(name, backend, lora)
        return found

    def _once_had(self, name: str) -> Backend | None:
        """The backend that has ever listed an adapter of this name, if any."""
        for backend in self.backends:
            if any(map(backend.has_listed, {name, name.removeprefix(f"{backend.name}:")})):
                return backend
        return None

    async def _ask_engines(self, matched: ServedModel | None) -> None:
        """Refresh the engines' lists of adapters, skipping other models that are down."""
        wanted = matched.backend if matched else None
        asked = [backend for backend in self.backends if backend is wanted or not backend.trouble]
        await asyncio.gather(*(backend.refresh() for backend in asked))

    def _refuse_adapter(self, name: str) -> None:
        if (backend := self._once_had(name)) is None:
            return
        if both := [model.name for model in self.models() if model.lora == name]:
            raise _not_found(f"Several models have an adapter {name!r}. Use {' or '.join(both)}.")
        if backend.trouble:
            raise TurnError("engine_unavailable", f"No engine of {backend.name} answers.")
        raise _not_found(f"No engine has the LoRA adapter {name!r} any more.")

    def _choices(self) -> str:
        return f"The models are {', '.join(model.name for model in self.models()[:50])}."


def _not_found(message: str) -> RequestError:
    return RequestError(message, "model", "model_not_found")

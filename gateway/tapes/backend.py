"""`--engine replay=PATH`: tapes in the place of a model."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gateway.errors import RequestError
from gateway.models.tokenizer import WholeTokenizer
from gateway.request.request import Policy, TurnRequest
from gateway.settings import Settings
from gateway.tapes.playback import open_tape, plan_again, request_of, source_of
from gateway.tapes.tape import TapeError
from gateway.turn.plan import Plan


class ReplayBackend:
    """Answers each request with the next tape, in a cycle, under the rules it was recorded with."""

    context_length = trouble = None
    images = 0
    loras = frozenset[str]()

    def __init__(self, path: Path, settings: Settings) -> None:
        paths = sorted(path.glob("*.jsonl")) if path.is_dir() else [path]
        if not paths:
            raise TapeError(f"{path}: the folder holds no .jsonl tape")
        tapes = [open_tape(each) for each in paths]
        self.name = settings.served_model_name or "replay"
        self.settings = settings
        self.format = ", ".join(sorted({tape.header.format for tape in tapes}))
        self._turns = itertools.cycle([(t, request_of(t), source_of(t)) for t in tapes])
        self._flags = settings.model_dump(include=set(Policy.model_fields), exclude_unset=True)

    def plan(self, request: TurnRequest) -> Plan:
        tape, taped, source = next(self._turns)
        overrides = self._flags | request.policy.model_dump(exclude_none=True)
        mixed = replace(
            request,
            conversation=taped.conversation,
            requirements=taped.requirements,
            sampling={**request.sampling, **taped.sampling},
            stop=request.stop or taped.stop,
            policy=taped.policy.model_copy(update=overrides),
            probe=taped.probe,
        )
        return replace(plan_again(tape, mixed, source), taped_legs=tape.legs[1:])

    @property
    def tokenizer(self) -> WholeTokenizer:
        raise _no_tokenizer("tokenise")

    def complete(self, request: TurnRequest) -> list[Plan]:
        raise _no_tokenizer("take a prompt")

    def tokenize(self, request: TurnRequest) -> Sequence[int]:
        raise _no_tokenizer("tokenise")

    def count_tokens(self, request: TurnRequest) -> int:
        raise _no_tokenizer("count tokens")

    async def ready(self) -> bool:
        return True

    async def refresh(self) -> None:
        pass

    def has_listed(self, lora: str) -> bool:
        return False

    def health(self) -> dict[str, bool]:
        return {"0": True}

    async def engine_metrics(self) -> dict[int, str]:
        return {}


def _no_tokenizer(deed: str) -> RequestError:
    return RequestError(f"Tapes hold no tokenizer, so a replay cannot {deed}.", "model")

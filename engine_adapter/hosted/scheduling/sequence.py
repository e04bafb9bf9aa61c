"""A request inside the engine."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from engine_adapter.hosted.grammar.bans import Bans
from engine_adapter.hosted.grammar.constraint import Constraint
from engine_adapter.hosted.scheduling.cache import Allocation
from engine_adapter.hosted.scheduling.occurrences import Occurrences
from engine_adapter.protocol import Burst, Sampling

Listener = Callable[[Burst | Exception], None]


@dataclass(slots=True, eq=False)
class Sequence:
    """A request's state between steps. It holds no drafts, so none can survive a preemption."""

    tokens: list[int]  # the prompt, then every committed token
    limit: int  # the length at which it ends
    sampling: Sampling
    stops: frozenset[int]
    listener: Listener  # called by the step loop; the last call has a finish or an exception
    constraint: Constraint | None = None
    bans: Bans | None = None
    request_id: str = ""  # for the log

    prompt_length: int = field(init=False)
    seed: int = field(init=False)
    allocation: Allocation = field(init=False)
    arrival: int = 0  # its order of arrival at the scheduler
    cached_tokens: int | None = None  # set when it is first admitted
    occurrences: Occurrences | None = None  # token counts, if it has a bias or a penalty
    suspect: bool = False  # it was in a failed pass, and runs alone until it gets a token

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.allocation = Allocation(self.sampling.cache_salt)
        self.seed = secrets.randbits(64) if self.sampling.seed is None else self.sampling.seed

    @property
    def pending(self) -> int:
        """How many tokens the model has yet to read: one, while decoding."""
        return len(self.tokens) - self.allocation.computed

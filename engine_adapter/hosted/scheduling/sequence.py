"""A request inside the engine."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from engine_adapter.hosted.grammar.bans import Bans
from engine_adapter.hosted.grammar.constraint import Constraint
from engine_adapter.hosted.scheduling.cache import Lease
from engine_adapter.hosted.scheduling.occurrences import Occurrences
from engine_adapter.protocol import Burst, Sampling

Listener = Callable[[Burst | Exception], None]


@dataclass(slots=True, eq=False)
class Sequence:
    """All that outlives a step. It has no place for drafts, so none can survive a preemption."""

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
    lease: Lease = field(init=False)
    arrival: int = 0  # its place among all that the scheduler has been given
    cached_tokens: int | None = None  # set when it is first admitted
    occurrences: Occurrences | None = None  # the sampler's, under a bias or a penalty
    suspect: bool = False  # it was in a batch that failed, and must run alone until it gets on

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.lease = Lease(self.sampling.cache_salt)
        self.seed = secrets.randbits(64) if self.sampling.seed is None else self.sampling.seed

    @property
    def pending(self) -> int:
        """Tokens that the model has yet to read. One, while it is decoding."""
        return len(self.tokens) - self.lease.computed

"""What a turn remembers of each of its legs, for the log, the metrics and the tape."""

from dataclasses import dataclass, field
from enum import StrEnum

from engine_adapter.protocol import Trail


class Cause(StrEnum):
    """What began a leg."""

    START = "start"
    BUDGET = "budget"
    RECOVERY = "recovery"
    LOOP = "loop"  # a recovery too, from reasoning that repeated itself
    REWRITE = "rewrite"  # of a call that could not be read
    RESTORE = "restore"  # of the first attempt, when no rewrite stands; no engine is asked
    QUOTED_STOP = "quoted_stop"  # the model wrote a stop token only to quote it
    FAILOVER = "failover"


@dataclass(slots=True)
class LegRecord(Trail):
    cause: str = Cause.START  # a tape may name any other
    keep: int = 0  # how many of the turn's earlier tokens it starts from
    injected: list[int] = field(default_factory=list)
    bursts: list[tuple[float, list[int]]] = field(default_factory=list)  # ms since the start, ids

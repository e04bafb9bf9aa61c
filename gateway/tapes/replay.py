"""An engine that plays one tape."""

import asyncio
from collections.abc import AsyncGenerator

from engine_adapter.errors import EngineFailed
from engine_adapter.protocol import Burst, Description, Leg
from gateway.errors import REQUEST_STATUS, RETRYABLE_STATUS, RequestError, TurnError
from gateway.tapes.tape import Tape

LONGEST_PAUSE = 0.1  # seconds: the rhythm of the bursts is kept, and the long waits are not
DESCRIPTION = Description(grammar=False, unsupported={"logprobs": "a replay of tapes"})


class ReplayEngine:
    """Plays the turn as it finally stood, in one leg, whatever the prompt."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape

    async def describe(self) -> Description:
        return DESCRIPTION

    async def healthy(self) -> bool:
        return True

    async def generate(self, leg: Leg) -> AsyncGenerator[list[Burst], None]:
        before, left = 0.0, leg.max_tokens
        for ms, tokens in self.tape.bursts():
            await asyncio.sleep(min((ms - before) / 1000, LONGEST_PAUSE))
            if len(tokens) > left:
                yield [Burst(tokens[:left], "length")]
                return
            yield [Burst(tokens)]
            before, left = ms, left - len(tokens)
        if self.tape.finish is None:
            raise _broken_off(self.tape.verdict)
        yield [Burst([], self.tape.finish)]

    async def aclose(self) -> None:
        """A tape holds nothing open."""


def _broken_off(verdict: str | None) -> Exception:
    """An unfinished turn cannot be judged afresh, so it ends in the error that it had."""
    cause = "The tape ends before its turn did, with this error."
    if verdict in REQUEST_STATUS:
        return RequestError(cause, None, verdict)
    if verdict in RETRYABLE_STATUS and verdict != "engine_failed":
        return TurnError(verdict, cause)
    return EngineFailed("the tape ends before its turn did")

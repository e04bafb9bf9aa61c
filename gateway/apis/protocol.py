"""An API reads a request into a `TurnRequest`, and writes the turn back in its own events."""

from collections.abc import Sequence
from typing import Any, Protocol

from gateway.errors import GatewayError
from gateway.request.request import TurnRequest
from gateway.settings import Settings
from gateway.turn.parts import Outcome, Part, Usage
from gateway.turn.turn import Turn


class Writer(Protocol):
    """Writes one response.

    A stream is `open`, any number of `write` and `heartbeat`, then `close` or `fail`; each returns
    whole SSE events. A response that does not stream is one call of `whole`.
    """

    def follow(self, turns: Sequence[Turn]) -> None:
        """Called first, with each choice's turn, which has the token ids and the report."""

    def open(self, usage: Usage) -> bytes: ...

    def write(self, choice: int, part: Part) -> bytes: ...

    def heartbeat(self) -> bytes:
        """A real event that says nothing. Clients' idle timers do not count comments."""

    def close(self, outcomes: Sequence[Outcome], usage: Usage) -> bytes: ...

    def fail(self, error: GatewayError) -> bytes: ...

    def whole(self, outcomes: Sequence[Outcome], usage: Usage) -> dict[str, Any]: ...


def report_of(turns: Sequence[Turn]) -> dict[str, object]:
    """The `burstgate` field of a response that has one choice, if its turn has a report."""
    report = turns[0].report() if turns else None
    return {"burstgate": report} if report else {}


class Api(Protocol):
    """A module of `gateway.apis`."""

    def read(
        self, body: dict[str, Any], model: str, settings: Settings
    ) -> tuple[TurnRequest, Writer]:
        """Raises `RequestError` or `PromptError`. `model` is the name to answer under."""

    def error_body(self, error: GatewayError) -> dict[str, Any]:
        """The body of an HTTP error."""

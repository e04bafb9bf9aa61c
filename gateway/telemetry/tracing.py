"""Whether turns are traced, and what a trace is when they are not: the client's, passed on."""

import logging
import os
import re
from collections.abc import Mapping

from engine_adapter.errors import StartupError
from gateway.request.request import TurnRequest
from gateway.turn.turn import Turn

log = logging.getLogger("burstgate")

_OTLP = {"": "otlp_proto_http", "http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_PARENT = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0+-)[0-9a-f]{32}-(?!0+-)[0-9a-f]{16}-[0-9a-f]{2}(-[!-~]{0,200})?"
)
_STATE = re.compile(r"[ -~]{1,512}")  # W3C asks that so much be passed on


class Trace:
    """One request's part in a trace."""

    def __init__(self, context: Mapping[str, str]) -> None:
        self._context = context

    def begin_leg(self, turn: Turn) -> Mapping[str, str]:
        """The headers that place the leg in the trace."""
        return self._context

    def end_turn(self, turn: Turn, verdict: str, failed: bool, tape: str | None) -> str | None:
        """The trace's id, if it is being recorded here."""
        return None


class Tracer:
    def trace(
        self, context: Mapping[str, str], request_id: str, request: TurnRequest, turns: int
    ) -> Trace:
        return Trace(context)

    def close(self) -> None:
        """Send what has not been sent yet."""


def trace_context(parents: list[str], states: list[str]) -> dict[str, str]:
    """From a request's `traceparent` and `tracestate` headers. One that is not valid is ignored."""
    if len(parents) != 1 or not _PARENT.fullmatch(parents[0]):
        return {}
    state = ",".join(states)
    return {"traceparent": parents[0], **({"tracestate": state} if _STATE.fullmatch(state) else {})}


def open_tracer(*, quiet: bool = False) -> Tracer:
    """As the `OTEL_` variables ask. OpenTelemetry's SDK is imported only if they ask for traces.

    They are often set for a whole cluster, so one that cannot be followed does not stop the start.
    """
    try:
        if exporters := _exporters():
            from gateway.telemetry.spans import SpanTracer

            return SpanTracer(exporters)
        return Tracer()
    except ImportError:
        why = "They need an extra: pip install 'burstgate[otel]'."
    except StartupError as error:
        why = str(error)
    except Exception as error:  # the SDK and its exporters have no one class for these
        why = f"A variable cannot be used: {error!r}."
    if not quiet:
        log.warning(
            "The OTEL_ variables ask for traces, but none will be sent. %s "
            "To do without them, set OTEL_TRACES_EXPORTER=none.",
            why,
        )
    return Tracer()


def _exporters() -> list[str]:
    """By the names under which their packages register them."""
    if _variable("SDK_DISABLED").lower() == "true":
        return []
    endpoint = _variable("EXPORTER_OTLP_TRACES_ENDPOINT", "EXPORTER_OTLP_ENDPOINT")
    asked = _variable("TRACES_EXPORTER").lower() or ("otlp" if endpoint else "")
    names = [name for name in re.findall(r"[^\s,]+", asked) if name != "none"]
    if "otlp" not in names:
        return names
    protocol = _variable("EXPORTER_OTLP_TRACES_PROTOCOL", "EXPORTER_OTLP_PROTOCOL").lower()
    if protocol not in _OTLP:
        raise StartupError(f"The OTLP protocol {protocol!r} is neither http/protobuf nor grpc.")
    if endpoint and protocol != "grpc" and not endpoint.lower().startswith(("http://", "https://")):
        raise StartupError("The OTLP endpoint has to be a URL, such as http://localhost:4318.")
    return [_OTLP[protocol] if name == "otlp" else name for name in names]


def _variable(*names: str) -> str:
    """The first of these that has a value."""
    values = (os.environ.get(f"OTEL_{name}", "").strip() for name in names)
    return next(filter(None, values), "")

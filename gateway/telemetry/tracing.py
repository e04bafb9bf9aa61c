"""Reads a client's trace headers, and starts tracing if the environment asks for it."""

import logging
import os
import re
from typing import TYPE_CHECKING

from engine_adapter.errors import StartupError

if TYPE_CHECKING:
    from gateway.telemetry.spans import Tracer

log = logging.getLogger("burstgate")

_OTLP = {"": "otlp_proto_http", "http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_PARENT = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0+-)[0-9a-f]{32}-(?!0+-)[0-9a-f]{16}-[0-9a-f]{2}(-[!-~]{0,200})?"
)
_STATE = re.compile(r"[ -~]{1,512}")  # W3C requires passing on 512 characters


def trace_context(parents: list[str], states: list[str]) -> dict[str, str]:
    """The valid ones among a request's `traceparent` and `tracestate` headers."""
    if len(parents) != 1 or not _PARENT.fullmatch(parents[0]):
        return {}
    state = ",".join(states)
    return {"traceparent": parents[0], **({"tracestate": state} if _STATE.fullmatch(state) else {})}


def open_tracer(*, quiet: bool = False) -> "Tracer | None":
    """A tracer, if the `OTEL_` variables ask for traces. Only then is the SDK imported.

    These variables are often set for a whole cluster, so a bad one is only a warning.
    """
    try:
        if exporters := _exporters():
            from gateway.telemetry.spans import Tracer

            return Tracer(exporters)
        return None
    except ImportError:
        why = "They need an extra: pip install 'burstgate[otel]'."
    except StartupError as error:
        why = str(error)
    except Exception as error:  # the SDK and its exporters share no exception class
        why = f"A variable cannot be used: {error!r}."
    if not quiet:
        log.warning(
            "The OTEL_ variables ask for traces, but none will be sent. %s "
            "To do without them, set OTEL_TRACES_EXPORTER=none.",
            why,
        )
    return None


def _exporters() -> list[str]:
    """The entry-point names of the exporters that the variables ask for."""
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
    """The value of the first of these `OTEL_` variables that is set."""
    values = (os.environ.get(f"OTEL_{name}", "").strip() for name in names)
    return next(filter(None, values), "")

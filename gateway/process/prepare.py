"""What every burstgate process sets up for itself."""

import contextlib
import gc
import io
import logging
import os
import resource
import sys

YOUNG_OBJECTS = 20_000  # at Python's default of 700, collecting takes a sixth of start-up


def prepare_process() -> None:
    gc.set_threshold(YOUNG_OBJECTS)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may lack a model's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("burstgate")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    # FastAPI imports OpenTelemetry's propagators, which raises for one that is not installed.
    # The gateway uses none of them, and reads W3C's headers itself.
    propagators = os.environ.pop("OTEL_PROPAGATORS", "")
    if propagators and "tracecontext" not in propagators:
        log.warning("OTEL_PROPAGATORS is ignored. Only W3C's traceparent header is followed.")
    # A stream takes two sockets, and the usual soft limit of 1,024 files would stop at 500.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = max(soft, 10240) if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

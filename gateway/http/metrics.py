"""The gateway's account of each turn: Prometheus metrics and one log line. Neither holds text."""

import logging
import os
import threading
import time
from collections import Counter as Tally
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime

import orjson
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from gateway.models.served import Backend
from gateway.turn.legs import Cause
from gateway.turn.turn import Turn
from parsers.caches import CACHES

log = logging.getLogger("burstgate.turn")

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"  # with several workers, each counts into a file here
LARGEST_BURST = 16  # larger ones share a label

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_TOKENS = (0, 16, 64, 256, 1024, 4096, 16384, 65536)


class Metrics:
    """Every series but the caches' has a `model`. It is empty if a request's is not known."""

    def __init__(
        self, backends: Sequence[Backend], running: Callable[[], Mapping[str | None, int]]
    ) -> None:
        counted = CollectorRegistry()
        self._unnamed = backends[0].name if len(backends) == 1 else ""

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"burstgate_{name}_total", about, ("model", *labels), registry=counted)

        def histogram(name: str, about: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(
                f"burstgate_{name}", about, ["model"], buckets=buckets, registry=counted
            )

        self._turns = counter("turns", "Turns, by how they ended.", "verdict", "format")
        self._refusals = counter("refusals", "Requests refused before any turn.", "code")
        self._repairs = counter("repairs", "Slips of the model that were repaired.", "kind")
        self._bursts = counter("bursts", "Engine messages, by their number of tokens.", "size")
        self._tokens = counter("tokens", "Tokens of prompts and completions.", "kind")
        self._legs: dict[str, Counter] = {
            Cause.RECOVERY: counter("recoveries", "Legs started to recover a turn."),
            Cause.FAILOVER: counter("failovers", "Legs started after an engine was lost."),
            Cause.BUDGET: counter("budget_closings", "Legs started by a thinking budget."),
        }
        self._legs[Cause.LOOP] = self._legs[Cause.RECOVERY]
        self._loops = counter("loops", "Legs ended for repeating themselves.")
        self._caches = _Caches(counted)
        self._first_token = histogram(
            "time_to_first_token_seconds", "From a turn's start to its first token.", _SECONDS
        )
        self._first_content = histogram(
            "time_to_first_content_seconds", "To the first content or call sent.", _SECONDS
        )
        self._reasoning = histogram("reasoning_tokens", "Reasoning tokens in a turn.", _TOKENS)
        for series in (
            *self._legs.values(),
            self._loops,
            self._first_token,
            self._first_content,
            self._reasoning,
        ):
            for backend in backends:
                series.labels(backend.name)  # a rate misses the first count of a new series

        self._shown = counted
        if SHARED_FOLDER in os.environ:
            self._shown = CollectorRegistry()
            MultiProcessCollector(self._shown)  # type: ignore[no-untyped-call]
        self._shown.register(_Gauges(backends, running, self._unnamed))

    def exposition(self, engines: Mapping[str, Mapping[int, str]]) -> bytes:
        self._caches.update()
        return generate_latest(self._shown) + generate_latest(_Relayed(engines))

    def count_refusal(self, code: str, model: str | None) -> None:
        self._refusals.labels(model or self._unnamed, code).inc()

    def count_turn(self, turn: Turn, verdict: str, request_id: str) -> None:
        now, parser, model = time.monotonic(), turn.parser, turn.plan.model
        format = "plain" if turn.plan.plain else turn.plan.format
        repairs = Tally(repair.kind for repair in turn.transcript.repairs)
        first_content = turn.first_content or (now if verdict == "tool_calls" else None)
        self._turns.labels(model, verdict, format).inc()
        self._tokens.labels(model, "prompt").inc(turn.plan.prompt_tokens)
        self._tokens.labels(model, "completion").inc(parser.tokens)
        self._reasoning.labels(model).observe(parser.reasoning_tokens)
        for kind, count in repairs.items():
            self._repairs.labels(model, kind).inc(count)
        for size, count in turn.burst_sizes.items():
            label = size if size < LARGEST_BURST else f"{LARGEST_BURST}+"
            self._bursts.labels(model, label).inc(count)
        for leg in turn.legs[1:]:
            self._legs[leg.cause].labels(model).inc()
        if turn.loops:
            self._loops.labels(model).inc(turn.loops)
        self._caches.update()
        if turn.first_token is not None:
            self._first_token.labels(model).observe(turn.first_token - turn.started)
        if first_content is not None:
            self._first_content.labels(model).observe(first_content - turn.started)
        line = {
            "time": datetime.now(UTC),
            "request_id": request_id,
            "choice": turn.choice,
            "model": model,
            "format": format,
            "verdict": verdict,
            "prompt_tokens": turn.plan.prompt_tokens,
            "completion_tokens": parser.tokens,
            "reasoning_tokens": parser.reasoning_tokens,
            "bursts": turn.burst_sizes.total(),
            "legs": [leg.cause for leg in turn.legs],
            "repairs": repairs,
            "first_token_ms": turn.first_token and round((turn.first_token - turn.started) * 1000),
            "ms": round((now - turn.started) * 1000),
        }
        log.info("%s", orjson.dumps(line).decode())


class _Caches:
    """Caches keep their own counts, which are copied here after each turn and for a scrape."""

    def __init__(self, registry: CollectorRegistry) -> None:
        about, labels = "Lookups in a cache, by whether they hit.", ["cache", "result"]
        self._lookups = Counter("burstgate_cache_lookups_total", about, labels, registry=registry)
        about = "What a cache holds, in the worker where it is fullest."
        self._bytes = Gauge(
            "burstgate_cache_bytes", about, ["cache"], registry=registry, multiprocess_mode="max"
        )
        self._copied: dict[str, tuple[int, int]] = {}
        self._lock = threading.Lock()

    def update(self) -> None:
        with self._lock:
            for name, cache in CACHES.items():
                if (now := (cache.hits, cache.misses)) != self._copied.get(name):
                    hits, misses = self._copied.get(name, (0, 0))
                    self._lookups.labels(name, "hit").inc(now[0] - hits)
                    self._lookups.labels(name, "miss").inc(now[1] - misses)
                    self._bytes.labels(name).set(cache.size)
                    self._copied[name] = now


class _Relayed(Collector):
    """Engines' expositions as one, with labels that tell their models and replicas apart."""

    def __init__(self, engines: Mapping[str, Mapping[int, str]]) -> None:
        self._engines = [
            ({"model": model, "replica": str(replica)}, text)
            for model, texts in engines.items()
            for replica, text in texts.items()
        ]

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for whose, text in self._engines:
            for own in text_string_to_metric_families(text):
                family = families.setdefault(
                    own.name, Metric(own.name, own.documentation, own.type)
                )
                for sample in own.samples:
                    family.add_sample(sample.name, sample.labels | whose, sample.value)
        yield from families.values()


class _Gauges(Collector):
    """What is true now, read at each scrape."""

    def __init__(
        self,
        backends: Sequence[Backend],
        running: Callable[[], Mapping[str | None, int]],
        unnamed: str,
    ) -> None:
        self._backends = backends
        self._running = running
        self._unnamed = unnamed

    def collect(self) -> Iterator[GaugeMetricFamily]:
        up = GaugeMetricFamily(
            "burstgate_replica_up", "Whether an engine answers.", labels=["model", "replica"]
        )
        for backend in self._backends:
            for replica, healthy in backend.health().items():
                up.add_metric([backend.name, replica], healthy)
        yield up
        counts = Tally[str]()
        for model, count in self._running().items():
            counts[model or self._unnamed] += count
        running = GaugeMetricFamily(
            "burstgate_requests_running", "Requests running.", labels=["model"]
        )
        for model, count in counts.items():
            running.add_metric([model], count)
        yield running

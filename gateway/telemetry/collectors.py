"""The metrics that are read from elsewhere: caches, engines and the gateway's current state."""

import threading
from collections import Counter as Tally
from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from gateway.models.served import Backend
from parsers.caches import CACHES


class CacheCounts:
    """Copies the caches' own counts into Prometheus, after each turn and before each scrape."""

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


class Relayed(Collector):
    """The hosted engines' own metrics, with `model` and `replica` labels added."""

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


class Gauges(Collector):
    """Replica health and running requests, read at each scrape."""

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

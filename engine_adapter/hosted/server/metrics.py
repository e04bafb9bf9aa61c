"""The engine's Prometheus metrics. They are read when scraped, so a step pays nothing for them."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from engine_adapter.hosted.engine import StepLoop

_COUNTERS = {  # each is a field of `Totals`
    "steps": "Steps run.",
    "step_seconds": "Time spent in steps.",
    "forward_seconds": "Time spent in the forward pass; on CUDA, in launching it.",
    "prompt_tokens": "Prompt tokens of the requests that have had a first token.",
    "cached_tokens": "Prompt tokens that came from the prefix cache.",
    "generated_tokens": "Tokens generated.",
    "drafted_tokens": "Drafts verified by the model.",
    "accepted_tokens": "Drafts accepted.",
    "preemptions": "Times that a request gave up its blocks.",
    "failed_steps": "Steps whose forward pass failed, and whose requests were run again.",
    "failures": "Requests that failed within a step.",
}


class EngineCollector(Collector):
    def __init__(self, engine: StepLoop) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        engine, cache = self._engine, self._engine.cache
        for name, meaning in _COUNTERS.items():
            value = getattr(engine.totals, name)
            yield CounterMetricFamily(f"burstgate_engine_{name}", meaning, value)
        in_use = 1 - cache.available / cache.blocks
        for name, meaning, value in (
            ("cache_usage_ratio", "The share of the cache that requests hold.", in_use),
            ("cache_capacity_tokens", "The cache's size.", cache.capacity),
            ("running_requests", "Requests in the batch.", len(engine.scheduler.running)),
            ("waiting_requests", "Requests waiting for room.", len(engine.scheduler.waiting)),
        ):
            yield GaugeMetricFamily(f"burstgate_engine_{name}", meaning, value)

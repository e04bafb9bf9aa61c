"""The gateway's account of each turn: Prometheus metrics and one log line. Neither holds text."""

import logging
import os
import time
from collections import Counter as Tally
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime

import orjson
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from gateway.turn.legs import Cause
from gateway.turn.turn import Turn

log = logging.getLogger("burstgate.turn")

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"  # with several workers, each counts into a file here
LARGEST_BURST = 16  # larger ones share a label

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_TOKENS = (0, 16, 64, 256, 1024, 4096, 16384, 65536)


class Metrics:
    def __init__(self, health: Callable[[], list[bool]], running: Callable[[], int]) -> None:
        counted = CollectorRegistry()

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"burstgate_{name}_total", about, labels, registry=counted)

        def histogram(name: str, about: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"burstgate_{name}", about, buckets=buckets, registry=counted)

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
        self._first_token = histogram(
            "time_to_first_token_seconds", "From a turn's start to its first token.", _SECONDS
        )
        self._first_content = histogram(
            "time_to_first_content_seconds", "To the first content or call sent.", _SECONDS
        )
        self._reasoning = histogram("reasoning_tokens", "Reasoning tokens in a turn.", _TOKENS)

        self._shown = counted
        if SHARED_FOLDER in os.environ:
            self._shown = CollectorRegistry()
            MultiProcessCollector(self._shown)  # type: ignore[no-untyped-call]
        self._shown.register(_Gauges(health, running))

    def exposition(self, engines: Mapping[int, str]) -> bytes:
        return generate_latest(self._shown) + generate_latest(_Relayed(engines))

    def count_refusal(self, code: str) -> None:
        self._refusals.labels(code).inc()

    def count_turn(self, turn: Turn, verdict: str, request_id: str) -> None:
        now, parser = time.monotonic(), turn.parser
        repairs = Tally(repair.kind for repair in turn.transcript.repairs)
        first_content = turn.first_content or (now if verdict == "tool_calls" else None)
        self._turns.labels(verdict, turn.plan.format).inc()
        self._tokens.labels("prompt").inc(turn.plan.prompt_tokens)
        self._tokens.labels("completion").inc(parser.tokens)
        self._reasoning.observe(parser.reasoning_tokens)
        for kind, count in repairs.items():
            self._repairs.labels(kind).inc(count)
        for size, count in turn.burst_sizes.items():
            self._bursts.labels(size if size < LARGEST_BURST else f"{LARGEST_BURST}+").inc(count)
        for leg in turn.legs[1:]:
            self._legs[leg.cause].inc()
        if turn.first_token is not None:
            self._first_token.observe(turn.first_token - turn.started)
        if first_content is not None:
            self._first_content.observe(first_content - turn.started)
        line = {
            "time": datetime.now(UTC),
            "request_id": request_id,
            "choice": turn.choice,
            "format": turn.plan.format,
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


class _Relayed(Collector):
    """Engines' expositions as one, with a label that tells their replicas apart."""

    def __init__(self, engines: Mapping[int, str]) -> None:
        self._engines = engines

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for replica, text in self._engines.items():
            for own in text_string_to_metric_families(text):
                family = families.setdefault(
                    own.name, Metric(own.name, own.documentation, own.type)
                )
                for sample in own.samples:
                    labels = sample.labels | {"replica": str(replica)}
                    family.add_sample(sample.name, labels, sample.value)
        yield from families.values()


class _Gauges(Collector):
    """What is true now, read at each scrape."""

    def __init__(self, health: Callable[[], list[bool]], running: Callable[[], int]) -> None:
        self._health = health
        self._running = running

    def collect(self) -> Iterator[GaugeMetricFamily]:
        up = GaugeMetricFamily(
            "burstgate_replica_up", "Whether an engine answers, in flag order.", labels=["replica"]
        )
        for replica, healthy in enumerate(self._health()):
            up.add_metric([str(replica)], healthy)
        yield up
        yield GaugeMetricFamily("burstgate_requests_running", "Requests running.", self._running())

"""The histograms of time."""

from prometheus_client import CollectorRegistry, Histogram, generate_latest

from gateway.telemetry.metrics import _SharedHistogram
from gateway.turn.legs import BurstLog
from tests.gateway.telemetry.lines import lines_of
from tests.support.scripted import Script
from tests.support.turns import turn


def test_the_tokens_of_one_read_share_the_wait_for_it():
    bursts = BurstLog()
    assert [*bursts.waits()] == []
    for time, size in [(5, 2), (5, 1), (6, 4), (8, 1), (8, 3), (8.5, 1)]:
        bursts.add(time, [0] * size)
    assert [*bursts.waits()] == [(1, 4), (2, 4), (0.5, 1)]


def test_observing_many_at_once_is_the_same_as_one_by_one():
    def samples(registry):
        return [line for line in generate_latest(registry).splitlines() if b"_created" not in line]

    waits, ours, theirs = (
        [(1, 4), (2, 4), (0.5, 1), (0, 2), (64, 2)],
        *map(CollectorRegistry, [0, 0]),
    )
    _SharedHistogram("h", "", buckets=(0.25, 0.5, 1), registry=ours).observe_shared(waits)
    plain = Histogram("h", "", buckets=(0.25, 0.5, 1), registry=theirs)
    for seconds, count in waits:
        for _ in range(count):
            plain.observe(seconds / count)
    assert samples(ours) == samples(theirs)


def test_a_turns_time_is_that_to_its_first_token_and_that_between_the_rest(gateway, scripted):
    service, tokens = gateway("qwen3"), turn("qwen3", "Let me think.", "It is dry today.")
    names = ("turn_seconds", "time_to_first_token_seconds", "time_between_tokens_seconds")
    names = [f"burstgate_{name}_{part}" for part in ("sum", "count") for name in names]
    before = [service.metric(name) for name in names]
    scripted.play(Script(tokens, burst=2, pause=0.05))
    lines_of(service, service.post().headers["x-request-id"])
    added = (service.metric(name) - old for name, old in zip(names, before, strict=True))
    whole, first, between, turns, firsts, gaps = added
    assert (turns, firsts) == (1, 1) and 0 < gaps <= len(tokens) - 2
    assert between > 0 and first >= 0.05 and first + between <= whole

"""The soak benchmark, in short."""

import pytest

from benchmarks.soak import FAULTS, soak


@pytest.mark.parametrize("format", ["harmony", "qwen3", "qwen3_xml", "deepseek_v4"])
def test_strict_calls_survive_hostile_drafts_preemption_and_cancellation(format):
    tally = soak(format, requests=36)
    assert {fault: tally[fault] for fault in FAULTS if tally[fault]} == {}
    assert tally["Valid"] >= 15  # a third of the XML turns ramble on to their limit
    assert tally["Cancelled"] and tally["Preemptions"] and tally["Drafts accepted"]
    assert tally["Head's drafts"] > 100

"""Every tape in tests/tapes, read with no tokenizer and no download.

To add a test, put NAME.jsonl there, and the turn that it should give in NAME.json:
`burstgate parse NAME.jsonl > NAME.json`, and then check that file by reading it. Names are
FORMAT-ORIGIN-WHAT, where the origin is the engine that produced the tape, or "constructed".
"""

import json
from pathlib import Path

import pytest

from gateway.playback import open_tape, play

TAPES = sorted(Path(__file__).with_name("tapes").glob("*.jsonl"))


@pytest.mark.parametrize("path", TAPES, ids=lambda path: path.stem)
def test_a_tape_gives_its_turn_in_any_bursts(path):
    tape, expected = open_tape(path), json.loads(path.with_suffix(".json").read_bytes())
    for burst in (None, 1, 2, 3, 4, 7, 100_000):
        assert play(tape, burst).to_json() == expected, burst
    assert ("constructed" in path.stem) == (tape.header.origin == "constructed")

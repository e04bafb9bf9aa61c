"""Every tape in tests/tapes, read with no tokenizer and no download.

To add a test, put NAME.jsonl there, and the turn that it should give in NAME.json:
`burstgate parse NAME.jsonl > NAME.json`, and then check that file by reading it. Names are
FORMAT-ORIGIN-WHAT, where the origin is the engine that produced the tape, or "constructed".
"""

import json
import os
from pathlib import Path

import pytest

from gateway.tapes.playback import open_tape, play
from gateway.tapes.tape import TapeError, read_tape
from tests.support.service import burstgate

TAPES = sorted(Path(__file__).with_name("tapes").glob("*.jsonl"))


@pytest.mark.parametrize("path", TAPES, ids=lambda path: path.stem)
def test_a_tape_gives_its_turn_in_any_bursts(path):
    tape, expected = open_tape(path), json.loads(path.with_suffix(".json").read_bytes())
    for burst in (None, 1, 2, 3, 4, 7, 100_000):
        assert play(tape, burst).to_json() == expected, burst
    assert ("constructed" in path.stem) == (tape.header.origin == "constructed")


def test_bursts_read_alike_however_their_lines_are_spelled(tmp_path):
    for path in TAPES:
        spaced = tmp_path / path.name
        spaced.write_bytes(path.read_bytes().replace(b'{"ms":', b'{"ms": '))
        assert read_tape(spaced) == read_tape(path)


@pytest.mark.parametrize(
    ("burst", "why"),
    [
        ('{"ms":9.0,"tokens":[4000000]}', "token 4000000 has no bytes"),
        ('{"ms":9.0,"tokens":[9999999999]}', "tokens.0: Input should be less"),
        ('{"ms":9.0,"tokens":[01]}', "this is not JSON"),
        ('{"ms":-9.0,"tokens":[1]}', "ms: Input should be greater"),
    ],
)
def test_a_fault_among_sound_bursts_is_reported_at_its_line(tmp_path, burst, why):
    lines = TAPES[0].read_text(encoding="utf-8").split("\n")
    lines[5:8] = ["", *lines[5:7], burst]
    (tmp_path / "tape").write_text("\n".join(lines), encoding="utf-8")
    with pytest.raises(TapeError, match=f"line 9: {why}"):
        read_tape(tmp_path / "tape")


def test_parse_prints_utf_8_in_any_locale():
    (path,) = [each for each in TAPES if each.stem == "qwen3_xml-constructed-boundary-burst"]
    result = burstgate("parse", path, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert "Tromsø" in json.loads(result.stdout)["reasoning"]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_the_manuals_example_opens(tmp_path, version):
    page = (Path(__file__).parents[1] / "docs/reference/tapes.md").read_text(encoding="utf-8")
    example = tmp_path / "example.jsonl"
    text = page.split("```json")[1].split("```")[0]
    example.write_text(text.replace('"tape":3', f'"tape":{version}'), encoding="utf-8")
    turn = {"reasoning": "Easy.", "content": "Otter 🦦", "tool_calls": [], "verdict": "stop"}
    assert play(open_tape(example)).to_json() == turn

"""A folder that a gateway recorded: its sums are the gateway's, and need no parsing."""

import json
from collections import Counter

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateway.commands.inspect import inspect
from gateway.inspector.summary import folder as reading
from gateway.inspector.summary.groups import sum_up
from gateway.tapes.tape import read_tape, skim_tape, tape_bytes
from tests.support.checkpoints import folder, vocabulary
from tests.support.nursery import Forked
from tests.support.scripted import Script
from tests.support.service import wait_until
from tests.support.turns import TOOLS, WEATHER, WRITE, answer, stops_in_reasoning, turn

FORMAT = "qwen3"
CALL = turn(FORMAT, "Hm 🦦", "On it.", [WEATHER, WRITE])
SILENT = stops_in_reasoning(FORMAT, "Hm.")
NO_COMMA = json.dumps(WRITE[1]).replace('", "text"', '" "text"')
SPOILED = turn(FORMAT, "Hm.", calls=[WEATHER, ("write_file", NO_COMMA)])
LOOP = stops_in_reasoning(FORMAT, " Wait, no." * 900)
DRY = vocabulary(FORMAT).encode(answer(FORMAT, "Dry."))
AGAIN = vocabulary(FORMAT).encode(answer(FORMAT, calls=[WRITE]))
RECOVER = {"burstgate": {"recover": 1}}
TURNS = [  # what the engine does, and what the request adds
    ([Script(CALL, (1, 5, 2))], {}),
    ([Script(turn(FORMAT, "Hm.", calls=[WRITE, ("Get_Weather", '{"city": "Oban",}')]))], {}),
    ([Script(SILENT)], {}),
    ([Script(turn(FORMAT, "Hm.", calls=[WRITE, ("get_weather", {"city": [1]})]))], {}),
    ([Script(SILENT), Script(DRY)], RECOVER),
    ([Script(SPOILED)], {"burstgate": {"invalid_calls": "error"}}),
    ([Script(SPOILED), Script(AGAIN)], RECOVER),
    ([Script(LOOP, 200)], {}),
    ([Script(LOOP, 200), Script(DRY)], RECOVER),
    ([Script(LOOP, 200), Script(DRY)], {"thinking_token_budget": 20}),
    ([Script(CALL[:3], end="error"), Script(CALL[3:])], {}),
    ([Script(CALL[:20], end="error"), Script(end="error")], {}),
    ([Script(turn(FORMAT, "Hm.", "One. Two. Three."), 9)], {"stop": "Two"}),
    ([Script(CALL)], {"max_tokens": 22}),
    ([Script(CALL), Script(CALL)], {"n": 2}),
    ([Script(CALL[:9], end="hang"), Script(SILENT, 9, pause=0.3)], {"n": 2}),
]


@pytest.fixture(scope="module")
def recorded(scripted, tmp_path_factory):
    """The folder, and the gateway's metrics."""
    tapes, count = tmp_path_factory.mktemp("tapes"), 0
    flags = ("--engine", f"vllm={scripted.url}", "--record", tapes)
    with Forked("serve", folder(FORMAT), *flags) as service:
        for scripts, body in TURNS:
            scripted.play(*scripts)
            assert service.post(tools=TOOLS, **body).status_code != 400, body
            count += body.get("n", 1)
        wait_until(lambda: len([*tapes.glob("*.jsonl")]) == count)
        families = text_string_to_metric_families(httpx.get(f"{service.url}/metrics").text)
    return tapes, [sample for family in families for sample in family.samples]


def summary_of(tapes, **options):
    return sum_up(tapes, [*reading.read_all(sorted(tapes.iterdir()), **options)])


def test_the_sums_are_those_of_the_metrics(recorded):
    tapes, samples = recorded

    def metric(name, label):
        ours = (each for each in samples if each.name == f"burstgate_{name}_total")
        return +Counter({each.labels[label]: each.value for each in ours})

    total = summary_of(tapes).total
    verdicts, repairs, marks = (
        {name: len(turns) for name, turns in counts.items()}
        for counts in (total.verdicts, total.repairs, total.marks)
    )
    assert verdicts == metric("turns", "verdict")
    assert repairs == metric("repairs", "kind") == {"tool_name": 1, "trailing_comma": 1}
    assert marks == {
        "failed": 7,
        "repaired": 1,
        "off schema": 1,
        "looped": 2,
        "recovered": 3,
        "cut at budget": 1,
        "failed over": 2,
        "engine fault": 2,
    }


def test_outlines_give_what_parsing_gives_and_only_afresh_parses(recorded, monkeypatch, capsys):
    tapes, _ = recorded
    parsed = summary_of(tapes, afresh=True)
    monkeypatch.setattr(reading, "play", None)
    assert summary_of(tapes) == parsed and not parsed.skipped
    for options in ({"afresh": True}, {"only": ["changed"]}):
        inspect(tapes, None, **options)
        assert "it cannot be played" in capsys.readouterr().out


def test_a_choice_that_shared_an_error_says_so_and_has_not_changed(recorded):
    summary = summary_of(recorded[0], afresh=True)
    causes = [str(told) for turn in summary.turns for _, told in turn.notes]
    assert sum("not for anything in this choice" in cause for cause in causes) == 1
    assert "changed" not in summary.total.marks


def test_no_damaged_byte_passes_for_a_sound_tape(recorded, tmp_path):
    data, path = min(recorded[0].iterdir()).read_bytes(), tmp_path / "tape.jsonl"
    for at in [*range(0, len(data), 23), *range(len(data) - 30, len(data))]:
        path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        summary = summary_of(tmp_path)
        assert summary.skipped or "edited" in summary.total.marks, at


def test_a_lost_line_is_told_of_and_saving_a_tape_again_is_no_edit(recorded, tmp_path, capsys):
    source, path = min(recorded[0].iterdir()), tmp_path / "tape.jsonl"
    lines = source.read_text(encoding="utf-8").splitlines()
    path.write_bytes("\r\n\r\n".join(lines).encode("utf-16"))
    assert not summary_of(tmp_path).total.marks
    path.write_text("\n".join([*lines[:5], *lines[6:], ""]), encoding="utf-8")
    for shown in (tmp_path, path):
        inspect(shown, None)
        assert "checksum is wrong" in capsys.readouterr().out


def test_an_outline_with_an_unknown_repair_is_passed_over(recorded, tmp_path):
    source = sorted(recorded[0].iterdir())[1]
    _, outlined = skim_tape(source)
    outlined.repairs[0].kind = "of_another_release"
    (tmp_path / "tape.jsonl").write_bytes(tape_bytes(read_tape(source), outlined))
    assert {*summary_of(tmp_path).total.repairs} == {"tool_name", "trailing_comma"}

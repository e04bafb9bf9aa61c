"""`--record`, `burstgate parse` and `--engine replay=`, and tapes as people hand them on."""

import json
from pathlib import Path

import psutil
import pytest

from engine_adapter.protocol import Failure
from gateway.tapes.playback import open_tape, play
from gateway.tapes.tape import TapeError, tape_bytes
from tests.support.checkpoints import folder, vocabulary
from tests.support.scripted import Script
from tests.support.service import Service, burstgate, wait_until
from tests.support.turns import TOOLS, WEATHER, WRITE, answer, stops_in_reasoning, turn

FORMAT = "deepseek_v4"
CALL = turn(FORMAT, "Hm 🦦", "On it.", [WEATHER, WRITE])
SILENT = stops_in_reasoning(FORMAT, "Hm 🦦")
TURNS = [  # what the engine does, and what the request adds
    ([Script(CALL, (1, 5, 2))], {}),
    ([Script(SILENT)], {}),
    (
        [Script(SILENT), Script(vocabulary(FORMAT).encode(answer(FORMAT, "Dry.")))],
        {"burstgate": {"recover": 1}},
    ),
    ([Script(CALL[:3], end="error"), Script(end="error")], {}),
    ([Script(turn(FORMAT, "Hm.", "One. Two. Three."), 9)], {"stop": "Two"}),
    ([Script(CALL)], {"tool_choice": "none"}),
    ([Script(CALL)], {"max_tokens": 30}),
    ([Script(turn(FORMAT, "Hm.", "One. Two. Three."), 9)], {"stop": ".", "min_tokens": 6}),
    ([Script(turn(FORMAT, "Hm.", "Mild."))], {"guided_choice": ["wet", "dry"]}),
]


@pytest.fixture(scope="module")
def recorded(scripted, tmp_path_factory):
    """Each turn's tape, and the reply that its client got."""
    tapes, replies = tmp_path_factory.mktemp("tapes"), []
    flags = ("--engine", f"vllm={scripted.url}", "--record", tapes)
    with Service("serve", folder(FORMAT), *flags) as service:
        for scripts, body in TURNS:
            scripted.play(*scripts)
            replies.append(service.chat(tools=TOOLS, thinking=True, **body))
            wait_until(lambda: len(list(tapes.glob("*.jsonl"))) == len(replies))
    return list(zip(sorted(tapes.iterdir()), replies, strict=True))


def test_a_tape_parses_to_what_its_client_got(recorded):
    assert len({reply.verdict for _, reply in recorded}) == 6
    for path, reply in recorded:
        for burst in (None, 1, 4):
            read = play(open_tape(path), burst).to_json()
            calls = [(call["name"], json.loads(call["arguments"])) for call in read["tool_calls"]]
            got = (reply.reasoning, reply.content, reply.calls, reply.verdict)
            assert (read["reasoning"], read["content"], calls, read["verdict"]) == got


def test_a_folder_of_tapes_replays_in_order_and_repeats(recorded):
    with Service("serve", "--engine", f"replay={recorded[0][0].parent}") as service:
        assert [service.chat() for _ in range(len(recorded) + 1)] == [
            reply for _, reply in [*recorded, recorded[0]]
        ]


def test_a_tape_holds_no_prompt_unless_asked_and_a_bad_disk_fails_no_turn(
    recorded, scripted, tmp_path
):
    assert open_tape(recorded[0][0]).header.prompt is None
    tapes = tmp_path / "tapes"
    flags = ("--engine", f"vllm={scripted.url}", "--record", tapes, "--record-prompts")
    with Service("serve", folder(FORMAT), *flags) as service:
        scripted.play(Script(CALL))
        service.chat(tools=TOOLS, thinking=True)
        (path,) = wait_until(lambda: list(tapes.glob("*.jsonl")))
        assert open_tape(path).header.prompt == scripted.requests[0]["prompt"]

        # Past this size, a write fails as it does on a full disk.
        psutil.Process(service.process.pid).rlimit(psutil.RLIMIT_FSIZE, (2000, 2000))
        assert service.chat(tools=TOOLS, thinking=True).verdict == "tool_calls"
        wait_until(lambda: "no tape" in service.log())
        assert list(tapes.iterdir()) == [path]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_tape_saved_with_a_bom_crlf_and_blank_lines_reads_the_same(recorded, tmp_path, encoding):
    original, saved = recorded[0][0], tmp_path / "saved.jsonl"
    text = "\n" + original.read_text(encoding="utf-8").replace("\n", "\r\n \r\n")
    saved.write_bytes(text.encode(encoding))
    assert open_tape(saved) == open_tape(original)


@pytest.mark.parametrize(
    ("line", "text", "words"),
    [
        (1, '{"hello": 1}', "not a tape"),
        (1, '{"tape": 99}', "upgrade"),
        (1, '{"tape": 1, "origin": "recorded", "format": "klingon"}', "klingon"),
        (1, '{"tape": 1, "origin": "recorded", "format": "qwen3", "tools": [{}]}', "tools"),
        (3, '{"leg": "start", "keep": 9}', "keeps 9"),
        (5, '{"ms": 1, "tok', "not JSON"),
        (5, "[]", "not a JSON object"),
        (5, '{"ms": 1, "tokens": ["a"]}', "tokens.0"),
        (5, '{"ms": 1, "tokens": [424242]}', "424242"),
    ],
)
def test_a_damaged_tape_is_reported_with_its_file_and_line(recorded, tmp_path, line, text, words):
    lines = recorded[0][0].read_bytes().splitlines()
    lines[line - 1] = text.encode()
    (damaged := tmp_path / "damaged.jsonl").write_bytes(b"\n".join(lines))
    with pytest.raises(TapeError, match=rf"damaged\.jsonl, line {line}: .*{words}"):
        open_tape(damaged)


def test_parse_prints_the_turn_and_says_when_a_tape_is_cut_short(recorded, tmp_path):
    path = recorded[0][0]
    assert (
        json.loads(burstgate("parse", path, "--burst", 2).stdout) == play(open_tape(path)).to_json()
    )
    (cut := tmp_path / "cut.jsonl").write_bytes(b"\n".join(path.read_bytes().splitlines()[:6]))
    result = burstgate("parse", cut)
    assert result.returncode == 1
    assert result.stderr == f"burstgate: {cut}, line 6: the tape stops here, without its ending\n"


def test_a_tape_holds_where_a_leg_went_and_why_it_failed_there(tmp_path):
    tape = open_tape(min(Path(__file__).parents[2].glob("tapes/*.jsonl")))
    tape.legs[0].replica = "vllm=http://b:8000"
    tape.legs[0].failures = [Failure("vllm=http://a:8000", "It is down."), Failure(None, "None.")]
    (tmp_path / "tape.jsonl").write_bytes(tape_bytes(tape))
    assert open_tape(tmp_path / "tape.jsonl") == tape

"""`burstgate inspect FOLDER`."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from gateway.commands.inspect import inspect
from gateway.inspector.summary import folder as reading
from gateway.inspector.summary import page as paging
from gateway.inspector.summary.groups import for_shell, sum_up
from gateway.tapes.playback import play
from gateway.tapes.tape import TapeError, read_tape, tape_bytes
from gateway.turn.legs import LegRecord
from tests.gateway.commands.tapes import construct, timed
from tests.gateway.inspector.test_inspector import CONTROLS, HOSTILE, ROOT, TAPES, encode
from tests.support import turns
from tests.support.service import burstgate

HOSTILE_NAME = "-<img src=x onerror=alert(1)>'$(touch x)\x1b[2J\n\u202e[red]\udcff.jsonl"


def call(name, arguments):
    return f"<think>So.</think>{turns.call_text('qwen3', name, arguments)}<|im_end|>"


def leg(text, *start):
    return LegRecord(*start, bursts=timed(turns.bursts(encode(text), 3)))


def record(folder, number, legs, model="alpha", finish="stop", verdict=None, name=None):
    legs = [leg(legs)] if isinstance(legs, str) else legs
    tape = construct("qwen3", legs, finish, model=model, request_id=f"req_{number}")
    tape.verdict = verdict or play(tape).verdict.code
    path = folder / (name or f"20260301T2200{number:02}.000000-{tape.verdict}-abcdef.jsonl")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(tape_bytes(tape))
    return path


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    """Nine turns of two models, some in a subfolder, with a damaged tape and a stray file."""
    folder = tmp_path_factory.mktemp("night")
    whole = record(folder, 1, call(*turns.WEATHER))
    record(folder, 2, call("get_weather", '{"city": "Oban",}'))
    record(folder, 3, "<think>Hmm.<|im_end|>")
    record(folder, 4, call("write_file", '{"path": }'))
    again = turns.answer("qwen3", calls=[turns.WRITE])
    spoiled = [leg(call("write_file", '{"path": }')), leg(again, "recovery", 4)]
    record(folder / "beta", 5, spoiled, "beta")
    record(folder / "beta", 6, "<think>" + " Wait, no." * 9, "beta", "repetition")
    record(folder / "beta", 7, "<think>So", "beta", None, "cancelled")
    record(
        folder / "beta", 8, call("Get_Weather", {"city": "Oban"}), "beta", verdict="unknown_tool"
    )
    record(folder, 9, "<think>A</think></think>Hello.<|im_end|>")
    (folder / "cut.jsonl").write_bytes(whole.read_bytes()[:-20])
    (folder / "notes.txt").write_text("hello")
    return folder


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    record(folder, 1, call(HOSTILE, '{"a": 1,}'), HOSTILE, verdict=HOSTILE, name=HOSTILE_NAME)
    (folder / f"x{HOSTILE_NAME}").write_text(
        '{"tape": 2, "origin": "recorded", "format": "\\u001b"}'
    )
    (folder / f"{HOSTILE_NAME}.txt").touch()
    return folder


@pytest.fixture
def shown(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")

    def shown(folder, **options):
        inspect(folder, None, **options)
        return capsys.readouterr().out

    return shown


def summary_of(folder):
    tapes, skipped = reading.files_in(folder)
    return sum_up(folder, [*skipped, *reading.read_all(tapes)])


def numbers(summary, counts):
    """For each thing counted, the numbers of its turns."""
    return {
        name: sorted(int(summary.turns[place].request[4:]) for place in places)
        for name, places in counts.items()
    }


def opened(page, folder, tmp_path, **options):
    inspect(folder, tmp_path / "page.html", **options)
    page.goto((tmp_path / "page.html").as_uri())
    return page


def test_verdicts_repairs_and_loops_are_summed_by_model(night):
    summary = summary_of(night)
    alpha, beta = sorted(summary.models, key=lambda group: group.name)
    assert numbers(summary, alpha.verdicts) == {
        "tool_calls": [1, 2],
        "reasoning_without_output": [3],
        "malformed_tool_call": [4],
        "stop": [9],
    }
    assert numbers(summary, alpha.repairs) == {"trailing_comma": [2], "repeated_marker": [9]}
    assert numbers(summary, beta.marks) == {
        "recovered": [5],
        "looped": [6],
        "failed": [6, 8],  # a client that leaves is no failure
        "repaired": [8],
        "changed": [8],
    }


def test_a_tool_has_its_own_repairs_and_the_calls_that_a_recovery_took_back(night):
    summary = summary_of(night)
    write, *others = summary.tools
    assert write.name == "write_file", "the one with most trouble comes first"
    assert numbers(summary, write.marks) == {
        "call refused": [4, 5],
        "failed": [4],
        "recovered": [5],
    }
    assert {group.name: numbers(summary, group.repairs) for group in others} == {
        "get_weather": {"trailing_comma": [2], "tool_name": [8]},
        "(no call)": {"repeated_marker": [9]},
    }


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A sound call to get_weather beside each kind of trouble with write_file, and a recovery."""
    folder = tmp_path_factory.mktemp("mixed")
    sound = turns.answer("qwen3", calls=[turns.WEATHER]).removesuffix("<|im_end|>") + "\n"
    bad, loose = (
        sound + turns.answer("qwen3", calls=[("write_file", arguments)])
        for arguments in ('{"path": }', {"path": ["a"], "text": "b"})
    )
    again = turns.answer("qwen3", calls=[turns.WRITE])
    record(folder, 1, bad)
    record(folder, 2, [leg(bad), leg(again, "rewrite", len(encode(sound)))])
    record(folder, 3, loose)
    record(folder, 4, [leg("<think>So<|im_end|>"), leg("</think>Hi<|im_end|>", "recovery", 2)])
    return folder


def test_the_terminal_sums_up_the_folder_and_blames_no_sound_tool(mixed, shown):
    whole, _, tools = re.split("By model|By tool", shown(mixed))
    assert "verdicts   2 tool_calls, 1 malformed_tool_call, 1 stop\n" in whole
    assert "1 failed, 1 off schema, 2 recovered\n" in whole
    assert "recovered  1 from malformed_tool_call, 1 from reasoning_without_output\n" in whole
    assert "get_weather: 3 turns\n    verdicts   2 tool_calls, 1 withheld\n  (no call)" in tools
    for word, kept in (("withheld", 1), ("from malformed_tool_call", 2), ("off schema", 3)):
        assert re.findall(r"req_(\d)", shown(mixed, only=[word])) == [str(kept)]


def test_so_does_the_page(mixed, page, tmp_path):
    def counts(place):
        return [" ".join(text.split()) for text in page.locator(f"{place} .pick").all_inner_texts()]

    page.set_viewport_size({"width": 1366, "height": 650})
    opened(page, mixed, tmp_path)
    assert counts("#verdicts") == ["2 tool_calls", "1 malformed_tool_call", "1 stop"]
    assert counts("#recovered") == ["1 from malformed_tool_call", "1 from reasoning_without_output"]
    assert counts("tr:has-text('get_weather')") == ["3 turns", "2 tool_calls", "1 withheld"]
    blamed = {"2 call refused", "1 failed", "1 off schema", "1 from malformed_tool_call"}
    assert blamed < {*counts("tr:has-text('write_file')")}
    page.locator("#total").get_by_role("button", name="1 off schema").click()
    assert "call to write_file was delivered, though it breaks" in page.inner_text(".turn dl")


def test_back_returns_to_the_list_and_nothing_loses_the_selection(mixed, page, tmp_path):
    def sees(count, viewer):
        page.locator("#count", has_text=count).wait_for()
        page.locator("#viewer").wait_for(state=viewer)

    opened(page, mixed, tmp_path).locator("#total").get_by_role("button", name="recovered").click()
    page.fill("#find", "req_2")
    page.get_by_role("button", name="Show its").click()
    sees("1 of 4: recovered", "visible")
    page.go_back()
    sees("1 of 4: recovered", "hidden")
    page.go_forward()
    sees("1 of 4: recovered", "visible")
    page.frame_locator("iframe").get_by_role("link", name="At token").click()
    page.get_by_role("button", name="All turns").click()
    page.wait_for_function("() => history.state.turn === null")
    page.reload()
    sees("1 of 4: recovered", "hidden")
    assert page.input_value("#find") == "req_2"
    page.get_by_role("button", name="Show all").click()
    sees("4 of 4", "hidden")
    page.go_back()
    sees("1 of 4: recovered", "hidden")


@pytest.mark.parametrize("format", ["qwen3", "deepseek_v4", "harmony"])
def test_of_two_calls_a_repair_belongs_to_the_one_that_slipped(format, tmp_path):
    both = [("Write_File", {"path": "a"}), turns.WEATHER]
    for number, calls in enumerate((both, both[::-1])):
        tokens = turns.turn(format, "So.", calls=calls)
        (tmp_path / f"{number}.jsonl").write_bytes(tape_bytes(construct(format, tokens)))
    repairs = {group.name: group.repairs for group in summary_of(tmp_path).tools}
    assert repairs == {"write_file": {"tool_name": [0, 1]}, "get_weather": {}}


def test_the_terminal_gives_the_sums_and_a_path_to_each_failed_turn(night, shown):
    output = shown(night)
    assert ": 9 turns, from 2026-03-01 22:00:01 to 2026-03-01 22:00:09 UTC\n" in output
    assert " 4 failed, 3 repaired, 1 looped, 1 recovered, 1 changed\n" in output
    assert "given at the time.\nToday 1 turn would get another" in output
    assert re.search(
        r"  beta: 4 turns\n +verdicts .*1 unknown_tool\n.*\n.*\n +repairs +1 tool_name\n", output
    )
    listed = re.findall(r"(req_\d)  (\S+)\n", output)
    assert [request for request, _ in listed] == ["req_8", "req_6", "req_4", "req_3"]
    assert "Verdict  reasoning_loop" in shown(Path(listed[1][1]))


@pytest.mark.parametrize(
    ("words", "kept"),
    [
        (["failed", "alpha"], "43"),
        (["write_file"], "54"),
        (["call refused", "recovered"], "5"),
        (["trailing_comma"], "2"),
        (["changed"], "8"),
        (["cancelled"], "7"),
        (["nothing"], ""),
    ],
)
def test_only_narrows_by_any_word_of_the_summary(night, shown, words, kept):
    output = shown(night, only=words)
    assert "".join(re.findall(r"req_(\d)", output)) == kept
    assert re.search(rf": {len(kept)} turns? of 9, with only {' and '.join(words)}", output)
    assert "cut.jsonl: line" in output


def test_a_person_sees_how_far_the_reading_is_and_a_pipe_does_not(tmp_path, capsys, monkeypatch):
    for number in range(101):
        (tmp_path / f"{number}.jsonl").touch()
    inspect(tmp_path, None)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    inspect(tmp_path, None)
    assert capsys.readouterr().err == "\r\x1b[KReading tape 100 of 101\r\x1b[K"


def test_a_list_that_is_cut_says_so_and_all_gives_the_rest(shown):
    count = len([*TAPES.glob("*.jsonl")])
    assert f"and {count - 10} more files, which --all lists" in shown(TAPES)
    whole = shown(TAPES, everything=True)
    assert all(str(path) in whole for path in TAPES.glob("*.jsonl")) and "--all" not in whole


def test_every_released_tape_is_counted_and_several_processes_count_alike(monkeypatch):
    paths = [*TAPES.glob("*.jsonl")]
    assert any(path.read_bytes().startswith(b'{"tape":1,') for path in paths)
    alone = summary_of(TAPES)
    afresh = sum_up(TAPES, [*reading.read_all(paths, afresh=True)])
    changed = {afresh.turns[at].path for at in afresh.total.marks["changed"]}
    today = {path: json.loads(path.with_suffix(".json").read_bytes())["verdict"] for path in paths}
    assert len(alone.turns) == len([*TAPES.rglob("*.jsonl")])
    assert changed == {path for path in paths if read_tape(path).verdict not in (None, today[path])}
    monkeypatch.setattr(reading, "TAPES_PER_PROCESS", 8)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    assert summary_of(TAPES) == alone


def test_tapes_that_give_a_token_different_bytes_are_each_read_by_their_own(tmp_path):
    [word] = encode("Hi")
    for number, piece in enumerate((b"Hi", b" ", b"Hi")):
        tape = construct("qwen3", encode("HiHiHi<|im_end|>"))
        tape.pieces[word] = piece
        (tmp_path / f"{number}.jsonl").write_bytes(tape_bytes(tape))
    assert summary_of(tmp_path).total.verdicts == {"stop": [0, 2], "empty_output": [1]}


def test_a_request_id_leads_to_its_turn_or_to_its_several_choices(night, shown, tmp_path):
    assert "The model's call to `write_file` was refused" in shown(night, request="req_5")
    with pytest.raises(TapeError, match=r"no tape .* req_77\. .* 1 stray file"):
        shown(night, request="req_77")
    for name in ("a.jsonl", "b.jsonl"):
        path = record(tmp_path, 1, "Hi<|im_end|>", name=name)
    record(tmp_path, 11, "Hi<|im_end|>")
    assert ": 2 turns" in shown(tmp_path, request="req_1")
    with pytest.raises(TapeError, match="is no folder"):
        shown(path, request="req_1")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\n\n"])
def test_a_tape_counts_alike_however_it_was_saved(night, tmp_path, encoding, newline):
    [path] = night.glob("beta/*05.0*")
    saved = tmp_path / "SAVED.JSONL"
    saved.write_bytes(path.read_text(encoding="utf-8").replace("\n", newline).encode(encoding))
    assert read_tape(saved) == read_tape(path)
    assert [*summary_of(tmp_path).total.marks] == ["recovered"]
    assert reading.of_request([saved], "req_5") == ([saved], [])


def test_whatever_is_not_counted_is_named_with_its_reason(shown, tmp_path, monkeypatch):
    good = record(tmp_path, 1, "Hi<|im_end|>")
    text = good.read_text(encoding="utf-8")
    files = {
        "empty.jsonl": ("", "this is not a tape"),
        "log.jsonl": ('{"level": 3}\n', "this is not a tape"),
        "future.jsonl": (text.replace('"tape":3', '"tape":9'), "version 9 is unknown"),
        "format.jsonl": (text.replace('"qwen3"', '"morse"'), "line 1: .*morse"),
        "token.jsonl": (text.replace('"tokens":[', '"tokens":[5,'), "line 4: token 5 has no bytes"),
        "cut.jsonl": (text.rpartition('{"finish')[0], "without its ending"),
        "odd.jsonl": (text.replace("alpha", "odd"), r"cannot be played \(ZeroDivisionError"),
        ".new.jsonl.partial": (text, "does not end in .jsonl"),
    }
    for name, (content, _) in files.items():
        (tmp_path / name).write_text(content, encoding="utf-8")
    digest_of = reading.digest_of
    monkeypatch.setattr(
        reading,
        "digest_of",
        lambda tape, *rest: 1 / 0 if tape.header.model == "odd" else digest_of(tape, *rest),
    )
    os.mkfifo(tmp_path / "pipe.jsonl")
    (tmp_path / "gone.jsonl").symlink_to("nowhere")
    (tmp_path / "again").symlink_to(tmp_path)
    output = shown(tmp_path, everything=True)
    assert ": 1 turn," in output and "Not counted: 9 damaged files and 2 stray files" in output
    reasons = {name: reason for name, (_, reason) in files.items()}
    reasons |= {"pipe.jsonl": "no readable", "gone.jsonl": "no readable", "again": "not followed"}
    for name, reason in reasons.items():
        assert re.search(rf"\n  {name}: .*{reason}", output), name


def test_an_empty_folder_says_how_to_fill_it(shown, tmp_path, page):
    (empty := tmp_path / "empty").mkdir()
    assert "0 turns\nThere are no tapes here. burstgate serve --record" in shown(empty)
    assert "There are no tapes here" in opened(page, empty, tmp_path).inner_text("body")


def test_the_page_is_never_written_over_a_tape(night, tmp_path):
    [tape] = night.glob("beta/*05.0*")
    kept, page = Path(shutil.copy(tape, tmp_path / "kept")), tmp_path / "page.html"
    for source, output in [(night, tape), (night, night / "cut.jsonl"), (tape, kept)]:
        with pytest.raises(TapeError, match="that is a tape"):
            inspect(source, output)
    page.write_text("an earlier page")
    inspect(tape, page)
    assert "write_file" in page.read_text(encoding="utf-8")


def test_a_tape_counts_once_however_many_links_lead_to_it(night, tmp_path):
    (tmp_path / "latest.jsonl").symlink_to(record(tmp_path, 1, "Hi<|im_end|>"))
    for name in ("a.jsonl", "b.jsonl"):
        (tmp_path / name).symlink_to(min(night.glob("2026*")))
    summary = summary_of(tmp_path)
    assert len(summary.turns) == 2
    assert [each.path.name for each in summary.skipped] == ["a.jsonl", "latest.jsonl"]


def test_no_name_can_drive_the_terminal_and_a_path_can_be_pasted(hostile, shown):
    output = shown(hostile)
    assert not CONTROLS.search(output) and output.encode()
    assert output.count("<img src=x onerror=alert(1)>") >= 7
    with pytest.raises(TapeError) as refused:
        shown(hostile / f"x{HOSTILE_NAME}")
    assert not CONTROLS.search(str(refused.value))
    for name in (HOSTILE_NAME, "it's $HOME *.jsonl"):
        echoed = subprocess.check_output(["bash", "-c", f"printf %s {for_shell(Path(name))}"])
        assert os.fsdecode(echoed).removeprefix("./") == name and not echoed.startswith(b"-")


def test_the_command_prints_what_the_manual_shows():
    manual = (ROOT / "docs/guides/debugging.md").read_text(encoding="utf-8")
    found = re.search(r"\$ burstgate (inspect demo/tapes(?: .*?)?)\n(.*?)```", manual, re.DOTALL)
    environment = os.environ | {"COLUMNS": "100", "TTY_COMPATIBLE": "0"}
    assert burstgate(*found[1].split(), env=environment, cwd=ROOT).stdout == found[2]


def test_on_the_page_a_number_lists_its_turns_and_one_of_them_opens(night, page, tmp_path):
    opened(page, night, tmp_path)
    assert page.locator(".turn").count() == 9
    assert "1 damaged file and 1 stray file" in page.inner_text("#skipped")
    assert re.search(r"cut\.jsonl line \d+: this is not JSON", page.text_content("#skipped"))
    page.locator("#total").get_by_role("button", name="4 failed").click()
    assert re.findall(r"req_(\d)", page.inner_text("#list")) == [*"8643"]
    page.locator("#models").get_by_role("button", name="1 looped").click()
    assert page.inner_text("#count") == "1 of 9: beta, looped"
    page.locator("#tools").get_by_role("button", name="1 trailing_comma").click()
    assert "the comma was dropped" in page.inner_text(".turn dl")
    page.get_by_role("button", name="Show its").click()
    turn = page.frame_locator("iframe")
    turn.get_by_role("link", name="trailing_comma").click()
    assert "," in turn.locator(".row:target .repaired").inner_text()
    page.get_by_role("button", name="All turns").click()
    page.get_by_role("button", name="Show all").click()
    assert page.locator(".turn").count() == 9
    assert page.urls == [(tmp_path / "page.html").as_uri()]


def test_on_the_page_long_tables_unfold_and_long_accounts_say_what_is_left(page, tmp_path):
    for number in range(8):
        record(tmp_path / "tapes", number, "<think>A" + "</think>" * 12 + "Hi", f"model {number}")
    opened(page, tmp_path / "tapes", tmp_path)
    assert page.locator("#models tbody tr:visible").count() == 6
    page.get_by_role("button", name="Show 2 more models").click()
    assert page.locator("#models tbody tr:visible").count() == 8
    page.locator(".turn summary").first.click()
    assert "3 more are shown with its tokens" in page.inner_text(".turn dl")


def test_on_the_page_a_request_id_finds_its_turn_and_says_what_changed(night, page, tmp_path):
    opened(page, night, tmp_path).get_by_role("link", name="Find a turn").click()
    page.keyboard.type(" REQ_8 ")
    assert "Today it would be tool_calls." in page.inner_text(".turn dl")
    assert page.inner_text(".turn b") == "unknown_tool"
    page.fill("#find", "req_77")
    assert page.inner_text("#count") == "0 of 9"


def test_a_turn_that_the_page_has_no_room_for_is_one_command_away(page, tmp_path, monkeypatch):
    folder = tmp_path / "many"
    record(folder, 1, "<think>Hmm.<|im_end|>")
    good = record(folder, 2, "Hi<|im_end|>")
    for number in range(120):
        shutil.copy(good, folder / f"{number}.jsonl")
    monkeypatch.setattr(paging, "ROOM", paging.PAGE_TOKENS + 10)
    opened(page, folder, tmp_path)
    assert "holds the tokens of 1 of these turns" in page.inner_text("#turns")
    assert page.locator(".turn").count() == 100
    page.get_by_role("button", name="Show more").click()
    assert page.locator(".turn").count() == 122 and page.locator("#more").is_hidden()
    page.fill("#find", "req_1")
    page.get_by_role("button", name="Show its 4 tokens").wait_for()
    page.fill("#find", "119.jsonl")
    assert "no room for its 2 tokens" in page.inner_text(".turn dl")
    assert page.inner_text(".command") == f"burstgate inspect {folder / '119.jsonl'}"
    assert opened(page, folder, tmp_path, everything=True).locator("[id^=page-]").count() == 122


@pytest.mark.parametrize("name", ["hostile", "night"])
def test_no_name_becomes_markup_or_widens_a_phone(name, request, page, tmp_path):
    page.set_viewport_size({"width": 390, "height": 700})
    opened(page, request.getfixturevalue(name), tmp_path)
    page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
    page.get_by_role("button", name="Show its").last.click()
    page.frame_locator("iframe").locator("#verdict").wait_for()
    assert page.locator("img").count() == 0
    assert not CONTROLS.search(page.inner_text("body").replace("\t", ""))
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    for section in ("#models", "#tools", "#skipped", "#list") if name == "hostile" else ():
        assert "<img src=x onerror=alert(1)>" in page.inner_text(section)

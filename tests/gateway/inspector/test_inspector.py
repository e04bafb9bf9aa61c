import io
import os
import re
from pathlib import Path

import pytest
from rich.cells import cell_len
from rich.console import Console

from engine_adapter.protocol import Failure
from gateway.commands.inspect import inspect
from gateway.inspector.charts import COLUMNS
from gateway.inspector.page import page_of
from gateway.inspector.terminal import print_view
from gateway.inspector.view import view_of
from gateway.tapes.playback import open_tape
from gateway.tapes.tape import TapeError, tape_bytes
from gateway.turn.legs import LegRecord
from tests.gateway.commands.tapes import construct, timed
from tests.support import turns
from tests.support.checkpoints import vocabulary
from tests.support.service import burstgate

ROOT = Path(__file__).parents[3]
TAPES = ROOT / "tests" / "tapes"
HOSTILE = (
    "</title></style><script>alert(1)</script><img src=x onerror=alert(1)>\"'"
    "[bold red]x[/] :smile: \x1b[2J\x1b]0;title\x07\x9b2J\r\u202eevil\u2066"
)
CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def encode(text):
    return vocabulary("qwen3").encode(text)


def fixture(name):
    return view_of(open_tape(TAPES / f"{name}.jsonl"), name)


def tokens_of(view):
    return [token for leg in view.legs for burst in leg.bursts for token in burst.tokens]


def text_by_phase(view):
    texts = {}
    for token in tokens_of(view):
        texts[token.phase] = texts.get(token.phase, "") + token.text
    return texts


def printed(view, **options):
    console = Console(file=io.StringIO(), **{"width": 100} | options)
    print_view(view, console)
    return console.file.getvalue()


@pytest.fixture(scope="module")
def recovered():
    first, second = encode("<think>\nHmm.<|im_end|>"), encode("Hello.<|im_end|>")
    legs = [
        LegRecord(bursts=timed(turns.bursts(first, 3))),
        LegRecord("recovery", len(first) - 1, encode("\n</think>\n\n"), timed([second], start=90)),
    ]
    return view_of(construct("qwen3", legs), "recovered")


@pytest.fixture(scope="module")
def hostile():
    """Every string that a tape can hold is an attack."""
    tokens = turns.turn("qwen3", HOSTILE, HOSTILE, [(HOSTILE, {"city": HOSTILE})])
    legs = [
        LegRecord(HOSTILE, bursts=[(1, tokens[:3])], failures=[Failure(HOSTILE, HOSTILE)]),
        LegRecord(HOSTILE, 3, [], [(2, tokens[3:])], replica=HOSTILE),
    ]
    facts = dict.fromkeys(("model", "engine", "request_id", "note"), HOSTILE)
    tape = construct("qwen3", legs, verdict=HOSTILE, **facts)
    tape.pieces[tokens[2]] = HOSTILE.encode()
    return view_of(tape, HOSTILE)


def test_each_token_has_the_phase_that_the_parser_gave_it():
    tape = construct("qwen3", turns.turn("qwen3", "Think.", "Say.", [("get_weather", {})]))
    assert text_by_phase(view_of(tape, "")) == {
        "reasoning": "Think.↵",  # one token holds both
        "content": "Say.↵",
        "call": '<tool_call>↵{"name": "get_weather", "arguments": {}}↵</tool_call>',
        "markup": "<think>↵</think>↵↵<|im_end|>",
    }


@pytest.mark.parametrize("format", ["qwen3", "harmony", "deepseek_v4"])
def test_phases_do_not_depend_on_bursts_and_one_that_crosses_them_is_marked(format):
    tokens = turns.turn(format, "Think on.", "Say so.", [turns.WEATHER])
    single, whole = (
        view_of(construct(format, [LegRecord(bursts=timed(turns.bursts(tokens, size)))]), "")
        for size in (1, len(tokens))
    )
    assert text_by_phase(single) == text_by_phase(whole)
    assert '<p class="crosses">' in page_of(whole) and 'class="crosses"' not in page_of(single)


def test_a_stop_string_is_named_and_what_follows_it_is_dropped():
    view = view_of(construct("qwen3", encode("One two END three"), stop=["END"]), "")
    assert text_by_phase(view) == {"content": "One two END", "dropped": " three"}
    assert 'The stop string "END" ended the turn.' in printed(view)


def test_a_later_leg_shows_what_it_rewound_and_injected(recovered):
    assert text_by_phase(recovered)["rewound"] == "<|im_end|>"
    assert recovered.sizes.total() == 3, "the injected tokens are no burst"
    assert re.search(
        r"rewound +<\|im_end\|>\n"
        r"Leg 2: recovery +keeps 4 tokens, rewinds 1 token, injects 3 tokens\n"
        r" +40 ms +injected +↵</think>↵↵\n +110 ms +content +│Hello\.\n",
        printed(recovered),
    )


def test_a_leg_can_rewind_past_the_start_of_the_leg_before_it():
    a, b, c, d, e = encode(" a b c d e")
    legs = [
        LegRecord(bursts=[(1, [a, b, c])]),
        LegRecord("failover", 3, [], [(2, [d])]),
        LegRecord("recovery", 1, [], [(3, [e])]),
    ]
    assert text_by_phase(view_of(construct("qwen3", legs), "")) == {
        "content": " a e",
        "rewound": " b c d",
    }


def test_the_terminal_shows_bursts_dropped_tokens_repairs_and_verdicts():
    assert "│↵</think>│" in printed(fixture("qwen3_xml-constructed-boundary-burst"))
    stopped = printed(fixture("harmony-constructed-return-for-start"))
    assert re.search(r"dropped +assistant<\|channel\|>final", stopped)
    assert "Verdict  reasoning_without_output" in stopped
    assert "Repair   trailing_comma" in printed(fixture("deepseek_r1-constructed-trailing-comma"))


def test_the_terminal_points_at_the_tokens_that_slipped_and_says_what_changed():
    tokens = turns.turn("qwen3", "So.", calls=[("write_file", '{"path": "서울", "text": True,}')])
    lines = printed(view_of(construct("qwen3", tokens), "")).splitlines()
    at = next(at for at, line in enumerate(lines) if line.endswith("^ [1] [fault] [2]"))
    carets, above = lines[at], lines[at - 1]
    assert carets.index("^") == cell_len(above.partition(" True")[0])
    assert carets.rindex("^") >= cell_len(above.rpartition(",")[0])
    at = next(at for at, line in enumerate(lines) if "Repair   value_spelling [1]" in line)
    assert re.search("wrote `True` in the value of `text`.*read as `true`", lines[at + 1])


THOUGHT, CLOSER, ANSWER = "<think>\nHmm, well.", "\n</think>\n\n", "Hello.<|im_end|>"
BAD_CALL = '<tool_call>\n{"name": "write_file", "arguments": {"path": }}\n</tool_call><|im_end|>'


@pytest.mark.parametrize(
    ("first", "cause", "rest", "mark", "said"),
    [
        (THOUGHT + "<|im_end|>", "recovery", ANSWER, "recovered", "`reasoning_without_output`"),
        (THOUGHT + "<|im_end|>", "recovery", "<|im_end|>", "not recovered", "closed the reasoning"),
        (THOUGHT + CLOSER + BAD_CALL, "recovery", ANSWER, "recovered", "`write_file` was refused"),
        (THOUGHT + " So" * 30, "recovery", ANSWER, "recovered", "near the limit of 44"),
        (THOUGHT, "budget", ANSWER, "cut at budget", "After 6 tokens the reasoning had used up"),
        (THOUGHT, "loop", ANSWER, "recovered", "was repeating itself"),
    ],
)
def test_it_is_said_plainly_why_a_turn_went_on(first, cause, rest, mark, said):
    kept = encode(first.partition("<tool_call>")[0].removesuffix("<|im_end|>"))
    injected = [] if CLOSER in first else encode(CLOSER)
    legs = [
        LegRecord(bursts=timed([encode(first)])),
        LegRecord(cause, len(kept), injected, timed([encode(rest)])),
    ]
    view = view_of(construct("qwen3", legs, max_tokens=44), "")
    assert re.search(rf"\nLeg 2    {mark}\n .*{said}", printed(view))


@pytest.fixture(scope="module")
def failed_over():
    east, west = "vllm=http://east:8000", "vllm=http://west:8000"
    first, rest = encode(THOUGHT), encode(CLOSER + ANSWER)
    legs = [
        LegRecord(bursts=timed([first]), replica=east, failures=[Failure(east, "out of memory")]),
        LegRecord("failover", len(first), [], timed([rest], start=90), replica=west),
    ]
    return view_of(construct("qwen3", legs), "failed over")


def test_a_failed_leg_names_its_replica_and_the_engines_reason(failed_over):
    output = printed(failed_over)
    assert "Leg 1: start  on vllm=http://east:8000\n" in output
    assert re.search("engine fault\n +The replica `.*east:8000` failed: `out of memory`", output)
    assert re.search("failed over\n .* kept 6 tokens and went on with `.*west:8000`", output)
    unserved = LegRecord(failures=[Failure(None, "all are down")])
    view = view_of(construct("qwen3", [unserved], None, "engine_unavailable"), "")
    assert "No replica took the request: `all are down`" in printed(view)


def test_a_character_of_several_tokens_is_shown_whole_and_lines_fit():
    view = fixture("deepseek_v4-constructed-two-calls")
    assert re.search("◌+🦩", text_by_phase(view)["content"])
    lines = [line for line in printed(view, width=60).splitlines() if " ms  " in line]
    assert len(lines) > 10 and max(map(cell_len, lines)) <= 60


def test_each_phase_has_a_colour_of_its_own():
    view = view_of(construct("qwen3", turns.turn("qwen3", "A", "B", [turns.WEATHER])), "")
    output = printed(view, force_terminal=True, color_system="standard", no_color=False)
    colours = {re.search(rf"\x1b\[(\d+)m{word}\x1b", output)[1] for word in ("A", "B", "city")}
    assert len(colours) == 3


def test_nothing_on_a_tape_can_drive_the_terminal(hostile):
    output = printed(hostile)
    assert not CONTROLS.search(output)
    assert output.count(r"[bold red]x[/] :smile: \x1b[2J") >= 9


@pytest.mark.parametrize(
    ("legs", "finish", "verdict"),
    [
        ([LegRecord()], "stop", "empty_output"),
        ([LegRecord(bursts=[(0, [])]), LegRecord("failover")], None, "engine_failed"),
        ([LegRecord(bursts=[(9, [64]), (0, [65] * 500), (1e300, [66])])], "length", "length"),
        ([LegRecord("budget", 0, [64])], "length", "length"),
    ],
)
def test_an_odd_tape_is_shown_too(legs, finish, verdict):
    view = view_of(construct("qwen3", legs, finish), "odd")
    assert verdict in printed(view) and verdict in page_of(view)


def test_every_tape_in_the_repository_can_be_shown():
    for path in TAPES.glob("*.jsonl"):
        view = fixture(path.stem)
        assert page_of(view).count(' title="token ') == len(open_tape(path).tokens()), path


def test_a_page_that_cannot_be_written_is_an_error_that_says_why(tmp_path):
    tape = tmp_path / "turn.jsonl"
    tape.write_bytes(tape_bytes(construct("qwen3", turns.turn("qwen3", "Hmm", "Hi"))))
    for output, why in ((tmp_path / "no" / "turn.html", "No such file"), (tape, "tape itself")):
        with pytest.raises(TapeError, match=f"cannot write .*{output.name}: .*{why}"):
            inspect(tape, output)
    assert open_tape(tape).finish == "stop"


def test_the_page_loads_nothing_and_a_column_leads_to_its_tokens(page, tmp_path):
    output = tmp_path / "turn.html"
    inspect(TAPES / "deepseek_r1-constructed-trailing-comma.jsonl", output)
    page.goto(output.as_uri())
    assert page.urls == [output.as_uri()]
    assert page.inner_text("#verdict") == "tool_calls"
    assert "trailing_comma" in page.inner_text("#repairs")
    page.locator(".column").last.click()
    assert page.text_content(".row:target").rstrip().endswith("<｜end▁of▁sentence｜>")
    page.locator(".pin").last.click()
    assert page.locator(".row:target .repaired").count()


def test_the_page_says_what_a_repair_changed_and_numbers_its_tokens(page):
    page.set_content(page_of(fixture("kimi_k2-constructed-broken-id")))
    assert page.locator("#repairs .quote").count() >= 2
    assert "It was read as get_weather" in page.inner_text("#repairs")
    number = page.get_attribute("#repairs a >> nth=-1", "data-repairs")
    slipped, sound = (
        page.locator(f'.repaired[data-repairs="{number}"]'),
        page.locator(".call").first,
    )
    shadow = "(token) => getComputedStyle(token).boxShadow"
    assert slipped.evaluate(shadow) != sound.evaluate(shadow)


@pytest.mark.parametrize(
    "showing",
    [
        "frame.src = URL.createObjectURL(new Blob([html], {type: 'text/html'}))",
        """frame.srcdoc = '<base href="about:srcdoc">' + html""",
    ],
)
def test_another_page_can_show_it_in_a_frame(page, showing):
    page.route(
        "**/*",
        lambda route: route.fulfill(body="<iframe id=frame></iframe>", content_type="text/html"),
    )
    page.goto("http://localhost/")
    page.evaluate(f"(html) => {{ {showing} }}", page_of(fixture("kimi_k2-constructed-broken-id")))
    turn = page.frame_locator("#frame")
    turn.locator("#repairs a").first.click()
    turn.locator(".row:target .repaired").first.wait_for()
    assert [url for url in page.urls if not url.startswith("blob:")] == ["http://localhost/"]


def test_the_page_tells_of_a_failover_and_of_a_recovery(page, failed_over, recovered):
    page.set_content(page_of(failed_over))
    story = page.inner_text("#story")
    assert re.search("east:8000 failed: out of memory.*failed over.*west:8000", story, re.DOTALL)
    page.set_content(page_of(recovered))
    assert re.search(r"recovered\s+The model stopped with no answer", page.inner_text("#story"))


def test_nothing_on_a_tape_becomes_markup_or_widens_a_phone(page, hostile):
    page.set_viewport_size({"width": 360, "height": 700})
    page.set_content(page_of(hostile))
    assert page.locator("script, img").count() == 0
    assert "<script>alert(1)</script>" in page.inner_text("#turn .content")
    assert not CONTROLS.search(page.text_content("html"))
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_long_turn_has_all_its_tokens_but_lays_out_only_those_on_screen(page):
    tokens = turns.turn("qwen3", "Count the ferries, 1 by 1. " * 2750, "Done")
    assert len(tokens) > 30_000
    page.set_content(page_of(view_of(construct("qwen3", tokens), "long")))
    assert page.evaluate("document.querySelectorAll('.bursts span').length") == len(tokens)
    assert page.locator(".column").count() <= COLUMNS
    laid_out = """() => [...document.querySelectorAll('.bursts')]
        .filter((row) => row.checkVisibility({contentVisibilityAuto: true})).length"""
    assert 0 < page.wait_for_function(laid_out).json_value() < 40
    page.get_by_role("link", name="↓ end").click()
    page.wait_for_function(
        "() => document.getElementById('end').getBoundingClientRect().y < innerHeight"
    )


def test_a_terminal_without_unicode_gets_escapes():
    tape = TAPES / "qwen3_xml-constructed-boundary-burst.jsonl"
    result = burstgate("inspect", tape, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert result.returncode == 0 and r"Troms\xf8" in result.stdout

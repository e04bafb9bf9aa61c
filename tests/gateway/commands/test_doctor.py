"""Each check is shown to fail on an engine that is wrong in that way, and in that way only."""

import contextlib
import logging
import re
import shlex
import shutil
import tempfile
from pathlib import Path

import pytest
from aiohttp import web
from typer.testing import CliRunner

from gateway.commands.cli import app
from gateway.tapes.playback import open_tape
from tests.engine_adapter.fakes import LlamaCpp, Sglang, VllmCompletions
from tests.support import turns
from tests.support.checkpoints import SMALL_MODEL, folder, vocabulary
from tests.support.scripted import Script, ScriptedEngine, event
from tests.support.service import burstgate, unused_port

KEY = "engine-secret"
CHECKS = ["answers", "model", "token ids", "bursts", "grammar", "tool"]
CALL = ("get_weather", {"city": "Paris"})


class Tokenizing(ScriptedEngine):
    format = "qwen3"

    def routes(self):
        return [*super().routes(), web.post("/tokenize", self.tokenize)]

    async def tokenize(self, request):
        text = (await request.json())["prompt"]
        return web.json_response({"tokens": vocabulary(self.format).encode(text)})


class OtherTokenizer(Tokenizing):
    format = "deepseek_r1"


class OtherMarkers(ScriptedEngine):
    """As Qwen2.5 is to Qwen3: the same words, and no token for a think tag."""

    def routes(self):
        return [*super().routes(), web.post("/tokenize", self.tokenize)]

    async def tokenize(self, request):
        text = (await request.json())["prompt"].replace("<think>", "< think>")
        return web.json_response({"tokens": vocabulary("qwen3").encode(text)})


class NullIds(ScriptedEngine):
    def burst(self, asked, tokens, sent, finish):
        return event({"choices": [{"text": "Hi", "token_ids": None, "finish_reason": finish}]})


class TextOnly(ScriptedEngine):
    def burst(self, asked, tokens, sent, finish):
        return event({"choices": [{"text": "Hi", "finish_reason": finish}]})


class SglangWithoutGrammars(Sglang):
    def __init__(self, **options):
        super().__init__(**options)
        self.flags = {"skip_tokenizer_init": True}


class Crashing(ScriptedEngine):
    async def generate(self, request):
        self.healthy = False
        return web.json_response({"error": {"message": "EngineCore died."}}, status=500)


def act(engine, *, enforces="always", calls=(CALL,), burst=3, plain=None, cache="sound"):
    """Have an engine behave as a sensible Qwen3 would, but for what the options change."""
    words, seen = vocabulary("qwen3"), {}

    def choose(prompt):
        asked, text = engine.requests[-1], words.decode(prompt)
        tag = asked.get("structural_tag") or asked.get("structured_outputs", {}).get(
            "structural_tag"
        )
        if "<tool_response>" in text:
            return Script(turns.turn("qwen3", "So", "It is 21 degrees."), burst)
        if "get_weather" in text:
            return Script(turns.turn("qwen3", "Hmm", "" if calls else "No.", calls), burst)
        if tag and enforces in ("refuses", "fails"):
            return Script(end="refuse" if enforces == "refuses" else "error")
        if tag and (enforces == "always" or (enforces == "late" and "</think>" in text)):
            named = list(map(int, re.findall(r'"token": ?(\d+)', tag)))
            if cache != "sound":  # it knows a grammar by all but its ids
                cached = seen.setdefault(re.sub(r'"token": ?\d+', "", tag), named)
                if cached != named and cache == "mixes, and fails":
                    return Script(end="error")
                named = cached
            return Script(named[: asked.get("max_new_tokens") or asked["max_tokens"]], burst)
        return plain or Script(words.encode("Hello there. " * 20), burst)

    engine.act(choose)


# Each engine, how it acts, and the one finding that is not "ok": check, status, and some words.
CASES = {
    "sound": (Tokenizing, {}, {}, None),
    "sound on completions": (VllmCompletions, {}, {}, None),
    "sound sglang": (Sglang, {}, {}, None),
    "wrong key": (ScriptedEngine, {"key": "other"}, {}, ("answers", "FAIL", "--engine-api-key")),
    "another model": (ScriptedEngine, {"model": "llama\x1b[2J"}, {}, ("model", "FAIL", r"a\x1b")),
    "another tokenizer": (OtherTokenizer, {}, {}, ("model", "FAIL", "another tokenizer")),
    "other markers": (OtherMarkers, {}, {}, ("model", "FAIL", "<think> is not 151667")),
    "a sibling": (ScriptedEngine, {"model": "qwen3-2507"}, {}, ("model", "FAIL", "qwen3-2507")),
    "another name": (Tokenizing, {"model": "tuned"}, {}, ("model", "note", "tokenizers agree")),
    "null ids": (NullIds, {}, {}, ("token ids", "FAIL", "return_token_ids")),
    "no ids": (TextOnly, {}, {}, ("token ids", "FAIL", "return_token_ids")),
    "crashing": (Crashing, {}, {}, ("token ids", "FAIL", "probably crashed")),
    "failing": (
        ScriptedEngine,
        {},
        {"plain": Script(end="error")},
        ("token ids", "FAIL", "It said: The worker has died."),
    ),
    "failing under a grammar": (
        ScriptedEngine,
        {},
        {"enforces": "fails"},
        ("grammar", "FAIL", "It said: The worker has died."),
    ),
    "foreign ids": (
        ScriptedEngine,
        {},
        {"plain": Script([9_000_000])},
        ("token ids", "FAIL", "9000000"),
    ),
    "no speculation": (ScriptedEngine, {}, {"burst": 1}, ("bursts", "note", "--speculative")),
    "buffered": (ScriptedEngine, {}, {"burst": 999}, ("bursts", "note", "proxy")),
    "grammar ignored": (ScriptedEngine, {}, {"enforces": "never"}, ("grammar", "FAIL", "ignores")),
    "grammar ignored in reasoning": (
        Sglang,
        {},
        {"enforces": "late"},
        ("grammar", "FAIL", "--reasoning-parser"),
    ),
    "grammar refused": (
        ScriptedEngine,
        {},
        {"enforces": "refuses"},
        ("grammar", "FAIL", "refused"),
    ),
    "grammars mixed": (Sglang, {}, {"cache": "mixes"}, ("grammar", "FAIL", "SGLang 1.0.1")),
    "grammars mixed and rejected": (
        ScriptedEngine,
        {},
        {"cache": "mixes, and fails"},
        ("grammar", "FAIL", "VLLM_XGRAMMAR_CACHE_MB=0"),
    ),
    "grammars off": (SglangWithoutGrammars, {}, {}, ("grammar", "FAIL", "--skip-tokenizer-init")),
    "no call": (ScriptedEngine, {}, {"calls": ()}, ("tool", "FAIL", "invalid_output")),
}


def doctor(*arguments):
    """The exit status and the findings. It runs in this process, to spare the imports."""
    log = logging.getLogger("burstgate")
    with contextlib.ExitStack() as stack:
        stack.callback(log.setLevel, log.level)
        command = ["doctor", *map(str, arguments)]
        result = CliRunner().invoke(app, command, obj=[], catch_exceptions=False)
    assert KEY not in result.output
    return result.exit_code, sections_of(result.stdout)


def sections_of(output):
    """By section, each check's status and words."""
    sections = {"": (checks := {})}
    for line in re.sub(r"\n +→", " →", output).splitlines():
        if finding := re.fullmatch(r"  (\w+) +(token ids|\w+) +(.*)", line):
            checks[finding[2]] = finding[1], finding[3]
        else:
            checks = sections.setdefault(line, {})
    return sections


def statuses(checks):
    return {check: status for check, (status, _) in checks.items()}


def spec(engine):
    return f"{engine.kind}={engine.url}"


@pytest.fixture(scope="module", autouse=True)
def temporary(tmp_path_factory):
    """Where the doctor keeps its tapes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("a folder")))
        yield


@pytest.fixture(scope="module")
def findings():
    """One run with every engine as a replica, so a wrong one must not hide or spoil another."""
    specs = {"down": f"vllm=http://127.0.0.1:{unused_port()}"}
    with contextlib.ExitStack() as stack:
        for name, (kind, options, manner, _) in CASES.items():
            engine = stack.enter_context(kind(**{"model": "qwen3", "key": KEY} | options))
            act(engine, **manner)
            specs[name] = spec(engine)
        flags = [f"--engine={each}" for each in specs.values()]
        status, sections = doctor(folder("qwen3"), "--engine-api-key", KEY, *flags)
    assert status == 1
    return {name: sections[each] for name, each in specs.items()} | sections


@pytest.mark.parametrize("name", CASES)
def test_each_fault_is_found_by_its_own_check_with_advice(findings, name):
    expected = dict.fromkeys(CHECKS, "ok")
    if fault := CASES[name][-1]:
        check, expected[check], words = fault
        assert words in findings[name][check][1]
        assert "→" in findings[name][check][1] or name == "wrong key"
        if check in ("answers", "token ids"):
            expected = {each: expected[each] for each in CHECKS[: CHECKS.index(check) + 1]}
    assert statuses(findings[name]) == expected


@pytest.mark.parametrize("name", ["crashing", "failing", "failing under a grammar"])
def test_an_engine_that_fails_is_not_blamed_on_its_flags(findings, name):
    words = findings[name][CASES[name][-1][0]][1]
    assert "Read the engine's log." in words and "--" not in words


def tape_in(words):
    *_, path = shlex.split(words.partition("burstgate inspect")[2])
    return Path(path)


def test_a_failed_round_trip_leaves_a_tape_and_no_doubt_on_a_detected_format(findings):
    words = findings["no call"]["tool"][1]
    assert "--format" not in words and tape_in(words).stat().st_mode & 0o077 == 0
    assert open_tape(tape_in(words)).verdict == "invalid_output"
    shown = CliRunner().invoke(app, ["inspect", str(tape_in(words))]).output
    assert "Hmm" in shown and "invalid_output" in shown
    assert "burstgate inspect" not in findings["sound"]["tool"][1]


@pytest.mark.parametrize(
    ("after_result", "flags", "status", "words"),
    [
        (("So", "", [CALL]), (), "note", "called again instead of answering. → See"),
        (("So", "", []), ("--format", "qwen3"), "FAIL", "→ Try it without --format. See"),
        (("So", "", [("get_weather", {"city": "a b " * 99})]), (), "FAIL", "check allows. → See"),
    ],
)
def test_the_second_turn_leaves_a_tape_too(after_result, flags, status, words):
    first, second = turns.turn("qwen3", "Hmm", "", [CALL]), turns.turn("qwen3", *after_result)
    with ScriptedEngine(model="qwen3") as engine:
        has_result = vocabulary("qwen3").markers["<tool_response>"]
        engine.act(lambda prompt: Script(second if has_result in prompt else first))
        found = doctor(folder("qwen3"), "--engine", spec(engine), *flags)[1][spec(engine)]["tool"]
    assert found[0] == status and words in found[1]
    assert has_result in open_tape(tape_in(found[1])).header.prompt


def test_it_says_what_a_template_drops(findings):
    assert findings[str(folder("qwen3"))]["template"][0] == "ok"
    _, sections = doctor(SMALL_MODEL, "--engine", f"vllm=http://127.0.0.1:{unused_port()}")
    status, words = sections[SMALL_MODEL]["template"]
    assert status == "note" and "leaves out the tools, past calls and the tags around" in words


def test_an_engine_that_is_down_is_named(findings):
    [(status, words)] = findings["down"].values()
    assert status == "FAIL" and "vLLM is running at http://127.0.0.1:" in words


def test_it_prints_what_it_saw(findings):
    checkpoint, engine = findings[str(folder("qwen3"))], findings["sound"]
    assert checkpoint["format"][1].startswith("qwen3, detected")
    assert "</think> 151668" in checkpoint["markers"][1]
    assert "<|im_end|> 151645 (stop)" in checkpoint["markers"][1]
    assert checkpoint["sampling"] == (
        "ok",
        "temperature 0.6, top_p 0.95, top_k 20, from the checkpoint.",
    )
    assert "16 of size 3" in engine["bursts"][1]
    assert "Paris" in engine["tool"][1] and "It is 21 degrees." in engine["tool"][1]


def test_what_llamacpp_cannot_do_is_a_note_and_no_failure():
    with LlamaCpp(vocabulary("qwen3"), model="qwen3") as engine:
        act(engine)
        status, sections = doctor(folder("qwen3"), "--engine", spec(engine))
    checks = sections[spec(engine)]
    assert statuses(checks) == dict.fromkeys(CHECKS, "ok") | {"bursts": "note", "grammar": "note"}
    assert status == 0 and "cannot enforce grammars" in checks["grammar"][1]


def test_a_hung_engine_and_a_format_against_the_files_are_reported(scripted):
    scripted.play(Script(end="hang"))
    flags = ("--engine", spec(scripted), "--stall-timeout", 0.3, "--format", "qwen3_xml")
    status, sections = doctor(SMALL_MODEL, *flags)
    assert "the files say qwen3." in sections[SMALL_MODEL]["format"][1]
    assert status == 1 and "No answer in 0.3 seconds" in sections[spec(scripted)]["token ids"][1]


def test_a_checkpoint_with_no_sampling_is_noted_until_defaults_are_given():
    down = ("--engine", f"vllm=http://127.0.0.1:{unused_port()}")
    status, words = doctor(SMALL_MODEL, *down)[1][SMALL_MODEL]["sampling"]
    assert status == "note" and "--request-defaults" in words
    _, sections = doctor(SMALL_MODEL, *down, "--request-defaults", '{"top_k": 20}')
    assert sections[SMALL_MODEL]["sampling"] == ("ok", "top_k 20, from --request-defaults.")


def test_a_default_that_the_engine_refuses_is_found():
    with Tokenizing(model="qwen3") as engine:
        engine.act(
            lambda _: Script(
                [504], end="refuse" if engine.requests[-1]["min_p"] else "stop", reason="No min_p."
            )
        )
        flags = ("--engine", spec(engine), "--request-defaults", '{"min_p": 0.1}')
        status, words = doctor(folder("qwen3"), *flags)[1][spec(engine)]["tool"]
    assert status == "FAIL" and "--request-defaults a value of min_p" in words


def test_every_model_of_a_file_and_every_address_of_a_name_is_tried(tmp_path):
    with ScriptedEngine(model="qwen3") as engine:
        act(engine)
        (path := tmp_path / "models.toml").write_text(f"""
            [models.broken]
            model = "{tmp_path}"
            engine = "{spec(engine)}"

            [models.qwen]
            model = "{folder("qwen3")}"
            engine = "vllm=dns+http://localhost:{engine.port}"
        """)
        status, sections = doctor("--models", path)
    assert (status, statuses(sections[f"{path}, [models.broken]"])) == (1, {"format": "FAIL"})
    assert statuses(sections[f"{spec(engine)}#localhost"])["tool"] == "ok"


def test_a_folder_that_is_no_checkpoint_is_a_finding(tmp_path):
    status, sections = doctor(tmp_path, "--engine", f"vllm=http://127.0.0.1:{unused_port()}")
    assert status == 1 and "no tokenizer.json" in sections[""]["format"][1]


def test_a_replay_has_its_tapes_checked(tmp_path):
    tapes = Path(__file__).parents[2] / "tapes"
    shutil.copy(tapes / "qwen3_xml-constructed-boundary-burst.jsonl", tmp_path)
    replay = f"replay={tmp_path}"
    status, sections = doctor("--engine", replay)
    assert status == 0 and "verdict tool_calls" in sections[replay]["tape"][1]
    (tmp_path / "z.jsonl").write_text("{")
    status, sections = doctor("--engine", replay)
    assert status == 1 and "z.jsonl, line 1" in sections[replay]["tape"][1]


def test_the_hosted_engine_passes_with_a_real_model():
    result = burstgate("doctor", SMALL_MODEL)
    status, sections = result.returncode, sections_of(result.stdout)
    [checks] = [checks for title, checks in sections.items() if title.startswith("hosted=")]
    assert (status, statuses(checks)) == (0, dict.fromkeys(CHECKS, "ok")), checks
    assert "matched as text: <think>" in sections[SMALL_MODEL]["markers"][1]

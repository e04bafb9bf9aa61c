"""What is particular to Kimi K2: ids that name the tool, and a table of ranks for a tokenizer."""

import json
import re
import shutil

import pytest

from gateway.models.checkpoint import load_checkpoint
from parsers.checkpoint import CheckpointError
from parsers.conversation import Conversation
from tests.parsers.folding import Result, read, vocabulary
from tests.parsers.prompts import samples
from tests.support import checkpoints, vocabularies
from tests.support.turns import TOOLS, WEATHER, answer, tool

WHOLE = answer("kimi_k2", calls=[WEATHER])


@pytest.mark.parametrize(
    "id",
    ["functionsget_weather5", "get_weather:0", "functions.get_weather", "functions_get_weather_1"],
)
def test_an_id_that_has_lost_its_punctuation_or_its_prefix_still_names_its_tool(id):
    result = read("kimi_k2", WHOLE.replace("functions.get_weather:0", id))
    assert (result, result.repairs) == (Result(calls=[WEATHER]), ["tool_name"])


@pytest.mark.parametrize(
    "id",
    ["functionsstep25", "functions.step2", "functions.step3:0", "functions._step:0", "call_a1"],
)
def test_an_id_that_names_two_tools_or_none_is_not_guessed_at(id):
    output = answer("kimi_k2", calls=[("step", {})]).replace("functions.step:0", id)
    verdict = read("kimi_k2", output, tools=[tool("step"), tool("step2")]).verdict
    assert verdict == ("malformed_tool_call" if "step2" in id else "unknown_tool")


def test_the_section_may_be_spelled_in_the_singular():
    result = read("kimi_k2", WHOLE.replace("calls_section", "call_section"))
    assert (result, result.repairs) == (Result(calls=[WEATHER]), ["broken_tag"] * 2)


@pytest.mark.parametrize(("template", "numbers"), [("kimi_k2_thinking", "012"), ("kimi_k2", "000")])
def test_every_id_in_the_history_is_one_that_the_model_would_write(template, numbers):
    text = samples.text(template, Conversation(samples.LONG_LOOP, TOOLS))
    names = ["get_weather", "write_file", "write_file"]
    ids = [f"functions.{name}:{number}" for name, number in zip(names, numbers, strict=True)]
    assert re.findall(r"<\|tool_call_begin\|>(.*?)<", text) == ids
    assert re.findall(r"## Return of ([\w.:]+)", text) == ids


def test_the_table_of_ranks_encodes_as_another_implementation_does():
    text = "I'LL say it's 12345 鹿児島とTromsø 🦦\r\n\n\tdef f():  <|im_end|> HTTPServer中文abc  "
    words = vocabulary("kimi_k2")
    assert words.encode_text(text) == vocabularies.splintr("kimi_k2").encode_ordinary(text)
    assert len(words) == 163_840
    flood = "a" + " " * 1_100_000 + "b"
    assert words.decode(words.encode_text(flood)) == flood


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(checkpoints.folder("kimi_k2"), tmp_path / "kimi")


def test_no_code_of_the_checkpoint_is_run(folder):
    (folder / "tokenization_kimi.py").write_text("raise SystemExit")
    table = folder / "tiktoken.model"
    table.write_bytes(table.read_bytes().replace(b"\n", b"\r\n"))
    checkpoint = load_checkpoint(str(folder))
    assert (checkpoint.format.name, checkpoint.stop_tokens) == ("kimi_k2", (163_586, 163_585))


@pytest.mark.parametrize(
    ("name", "text", "format", "complaint"),
    [
        ("tiktoken.model", "version https://git-lfs", None, "is not a table of ranks"),
        ("tiktoken.model", "IQ== 0\n", None, "lacks some of its lines"),
        ("tokenizer_config.json", json.dumps({}), None, "has no added_tokens_decoder"),
        ("README.md", "", "qwen3", "the format qwen3 does not fit"),
    ],
)
def test_a_table_that_cannot_serve_is_refused_with_its_cause(folder, name, text, format, complaint):
    (folder / name).write_text(text)
    with pytest.raises(CheckpointError, match=complaint):
        load_checkpoint(str(folder), format=format)

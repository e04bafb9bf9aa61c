"""A call that reaches a client is the call that the model meant, as seeded property tests."""

import sysconfig
from collections import Counter
from pathlib import Path

import pytest

from parsers.conversation import Requirements
from tests.parsers.chance import SCALE
from tests.parsers.folding import Result, Spelled, encode, events_of, result_of, vocabulary
from tests.parsers.slips import outcome, slipped_turns
from tests.support.checkpoints import FORMATS
from tests.support.turns import TOOLS, answer

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("format", FORMATS)
def test_one_or_two_slips_give_the_right_calls_or_an_error(format):
    counts = Counter()
    for seed in range(40 * SCALE):
        for turn in slipped_turns(format, seed, 10):
            counts[kind := outcome(format, *turn)] += 1
            assert kind != "wrong", vocabulary(format).decode(turn[0])
    assert counts["right"] * 10 > counts.total() > counts["other"] * 50


def sources():
    """Files that are full of markup, and some of Python's. A larger scale takes many more."""
    library = Path(sysconfig.get_path("stdlib"))
    paths = [*ROOT.glob("parsers/families/[qd]*/*tags.py"), ROOT / "docs/reference/formats.md"]
    paths += [ROOT / "gateway/http/playground/index.html", library / "xml/dom/pulldom.py"]
    if SCALE > 1:
        folders = ("parsers", "gateway", "tests/parsers", "docs", "deploy")
        paths += [path for folder in folders for path in (ROOT / folder).rglob("*.*")]
        paths += [*library.glob("*.py"), *library.glob("[hx][tm]*/**/*.py")]
    return [path for path in sorted({*paths}) if path.suffix not in (".pyc", ".png")]


@pytest.mark.parametrize("format", ["qwen3", "qwen3_xml", "deepseek_v4", "glm", "gemma4"])
def test_a_source_file_arrives_byte_for_byte_unless_it_spells_a_call(format):
    before, _, after = answer(format, calls=[("write_file", {"text": "@", "path": "a"})]).partition(
        "@"
    )
    refused = []
    for path in sources():
        text = path.read_bytes().decode()
        if format == "gemma4":
            text = text.replace("▁", " ")  # as its tokenizer does, before the parser has any part
        call = ("write_file", {"text": text, "path": "a"})
        inside = answer(format, calls=[call]).removeprefix(before).removesuffix(after)
        tokens = encode(format, before, Spelled(inside), after)
        result = result_of(events_of(format, tokens, 1000), Requirements(TOOLS))
        if result != Result(calls=[call]):
            assert result.verdict == "malformed_tool_call", path
            refused.append(path.name)
    assert refused == []

"""docs/reference/formats.md says what the parsers do."""

import re
from pathlib import Path

from parsers.registry import FORMATS
from tests.support.checkpoints import folder

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/reference/formats.md").read_text(encoding="utf-8")


def test_the_example_runs(monkeypatch, capsys):
    monkeypatch.chdir(folder("qwen3"))
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], {})
    assert re.fullmatch(r"\[('Reasoning', )+'Content', 'Finish'\]\n", capsys.readouterr().out)


def test_every_format_and_every_kind_of_repair_is_listed():
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("parsers/**/*.py"))
    kinds = re.findall(r'"(\w+)"', "".join(re.findall(r"\.repair\(.*", source)))
    assert len(kinds) > 10
    assert [name for name in (*FORMATS, *kinds) if f"`{name}`" not in PAGE] == []

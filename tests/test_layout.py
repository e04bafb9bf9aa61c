"""Imports point one way, and the docs keep up with the code."""

import ast
import re
from pathlib import Path

import pytest

from parsers.registry import FORMATS
from tests.support.settings_page import page

ROOT = Path(__file__).parents[1]
HEAVY = {"torch", "transformers", "xgrammar"}
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("parsers", {"gateway", "engine_adapter", "asyncio", "socket", "time", "random"}),
        ("engine_adapter", {"gateway", "parsers"}),
        ("gateway", set()),
    ],
)
def test_imports_point_one_way(package, forbidden):
    for path in (ROOT / package).rglob("*.py"):
        heavy = set() if path.is_relative_to(ROOT / "engine_adapter/hosted") else HEAVY
        assert not {"tests", "benchmarks", *forbidden, *heavy} & {*imports(path)}, path


def test_the_help_names_every_format():
    assert set(FORMATS) <= set(re.findall(r"\w+", page()))


def test_the_settings_page_is_current():
    assert (ROOT / "docs/settings.md").read_text(encoding="utf-8") == page() + "\n", "run make docs"


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_a_pages_links_lead_somewhere(path):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", path.read_text(encoding="utf-8"))
    assert [link for link in links if not (path.parent / link).exists()] == []

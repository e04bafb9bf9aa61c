"""Imports point one way, and the docs keep up with the code."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest
from typer.testing import CliRunner

from gateway.commands.cli import app
from gateway.commands.flags import flag_of
from gateway.settings import BackendSettings, EngineSettings, Settings
from parsers.registry import FORMATS
from tests.support.settings_page import page

ROOT = Path(__file__).parents[1]
HEAVY = {"torch", "transformers", "xgrammar"}


# Each package's rows, from the top. A module imports from its own entry, and from rows above it.
ROWS = {
    "parsers": [
        "events conversation position markers caches json_text",
        "vocabulary schemas gguf",
        "description",
        "reading grammar prompts chat",
        "turn",
        "families.format",
        "families.*",
        "registry",
        "stream",
        "fitting",
        "checkpoint",
        "codec",
    ],
    "engine_adapter": [
        "protocol errors context_length",
        "batched hosted.options hosted.support",
        "adapters children",
        "pool hosted.grammar",
        "hosted.scheduling",
        "hosted.model",
        "hosted.drafting",
        "hosted",
        "hosted.server",
    ],
    "gateway": [
        "limits errors",
        "settings",
        "request",
        "turn",
        "apis",
        "models",
        "tapes telemetry",
        "inspector store",
        "http verify",
        "process",
        "commands",
        "__main__",
    ],
}


def imports(path):
    """The full name of everything that a file imports."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def place(name):
    """The row and the entry that a dotted name belongs to."""
    package, *steps = name.split(".")
    rows = {entry: row for row, entries in enumerate(ROWS[package]) for entry in entries.split()}
    entry = ".".join(steps[:2])
    if (row := rows.get(entry, rows.get(f"{steps[0]}.*"))) is not None:
        return row, entry
    assert steps[0] in rows, f"give {name} a place in ROWS"
    return rows[steps[0]], steps[0]


def folders(top):
    return {path.parent.relative_to(top) for path in top.rglob("*.py")}


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("parsers", {"gateway", "engine_adapter", "asyncio", "socket", "random"}),
        ("engine_adapter", {"gateway", "parsers"}),
        ("gateway", set()),
    ],
)
def test_imports_point_one_way_between_packages(package, forbidden):
    for path in (ROOT / package).rglob("*.py"):
        heavy = set() if path.is_relative_to(ROOT / "engine_adapter/hosted") else HEAVY
        imported = {name.partition(".")[0] for name in imports(path)}
        assert not {"tests", "benchmarks", *forbidden, *heavy} & imported, path


@pytest.mark.parametrize("package", ROWS)
def test_imports_point_one_way_between_folders(package):
    wrong = []
    for path in {*(ROOT / package).rglob("*.py")} - {ROOT / package / "__init__.py"}:
        row, entry = place(".".join(path.relative_to(ROOT).with_suffix("").parts))
        for name in imports(path):
            if name.startswith(f"{package}."):
                its_row, its_entry = place(name)
                if its_entry != entry and its_row >= row:
                    wrong.append(f"{path.relative_to(ROOT)} imports {name}")
    assert wrong == []


@pytest.mark.parametrize("package", ROWS)
def test_the_tests_mirror_the_folders(package):
    source, tests = folders(ROOT / package), folders(ROOT / "tests" / package)
    assert tests <= source
    assert {folder for folder in source if len(folder.parts) == 1} <= tests


@pytest.mark.parametrize("package", ROWS)
def test_the_architecture_page_shows_every_folder(package):
    diagram = (ROOT / "docs/architecture.md").read_text(encoding="utf-8").split("```")[1]
    names = {folder.parts[0] for folder in folders(ROOT / package) if folder.parts}
    assert {name for name in names if f"{name}/" not in diagram} == set()


def test_no_two_public_classes_share_a_name():
    names = Counter(
        node.name
        for package in ROWS
        for path in (ROOT / package).rglob("*.py")
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize(
    ("command", "settings"),
    [("serve", Settings), ("doctor", BackendSettings), ("engine", EngineSettings)],
)
def test_the_help_names_every_flag_and_format(command, settings):
    shown = set(re.findall(r"[\w-]+", CliRunner().invoke(app, [command, "--help"]).output))
    assert set(map(flag_of, settings.model_fields)) <= shown
    assert set(FORMATS) <= shown or "format" not in settings.model_fields


def test_the_settings_page_is_current():
    saved = (ROOT / "docs/reference/settings.md").read_text(encoding="utf-8")
    assert saved == page() + "\n", "run make docs"

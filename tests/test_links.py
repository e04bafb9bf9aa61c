"""Whatever the manual points to exists, and so does every page that the source points to."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
CODE = ("parsers", "engine_adapter", "gateway", "tests", "benchmarks", "examples", "demo", "deploy")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_every_link_and_anchor_resolves(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


@each_page
def test_the_files_that_a_page_names_exist(page):
    files = [f"/{file.relative_to(ROOT)}" for top in CODE for file in (ROOT / top).rglob("*.py")]
    text = page.read_text(encoding="utf-8")
    files += [f"/{name}" for name in re.findall(r"```python\n# (\S+)", text)]  # the reader saves it
    named = re.findall(r"`([a-z_/]+\.py)`", prose(page))
    named += [f"benchmarks/{name}.py" for name in re.findall(r"-m benchmarks\.(\w+)", text)]
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def test_every_page_that_the_source_names_exists():
    kinds = {".py", ".js", ".html", ".yml", ".json", ".env", ".sh", ".toml"}
    files = [ROOT / "Makefile", ROOT / "Dockerfile", ROOT / ".env.example", *ROOT.glob("*.*ml")]
    files += [file for top in CODE for file in (ROOT / top).rglob("*") if file.suffix in kinds]
    named = {
        link
        for file in files
        if file.is_file() and "node_modules" not in file.parts
        for link in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", file.read_text(encoding="utf-8"))
    }
    assert len(named) > 5
    assert [link for link in named if not resolves(link, ROOT / "README.md")] == []


def test_the_index_leads_to_every_page():
    index = ROOT / "docs/README.md"
    listed = {(index.parent / link.partition("#")[0]).resolve() for link in links(index)}
    assert {*ROOT.glob("docs/**/*.md")} - listed == {index}

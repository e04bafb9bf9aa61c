"""A family is one folder, and what is shared knows none of them."""

import ast
import subprocess
import sys
from pathlib import Path

from parsers.registry import FORMATS

ROOT = Path(__file__).parents[2]
FAMILIES = [path.parent.name for path in ROOT.glob("parsers/families/*/formats.py")]


def nodes(path, kind):
    return (node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, kind))


def test_shared_code_names_no_format_and_no_family():
    paths = [*ROOT.glob("gateway/**/*.py"), *ROOT.glob("parsers/**/*.py")]
    for path in paths:
        if path.parent.parent == ROOT / "parsers/families":
            continue
        for node in nodes(path, ast.Constant):
            if isinstance(node.value, str):
                assert node.value not in FORMATS and node.value not in FAMILIES, (path, node.lineno)
        if path != ROOT / "parsers/registry.py":
            for node in nodes(path, ast.ImportFrom):
                assert not {*node.module.split(".")} & {*FAMILIES}, (path, node.lineno)


def test_reading_needs_only_tokenizers_and_orjson():
    code = (
        "import sys, orjson, tokenizers; before = {*sys.modules}; import parsers; "
        "print(*{name.partition('.')[0] for name in {*sys.modules} - before} "
        "- sys.stdlib_module_names)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert output.split() == ["parsers"]


def test_readers_change_the_state_only_through_its_methods():
    readers = {*ROOT.glob("parsers/reading/**/*.py"), *ROOT.glob("parsers/families/*/*.py")}
    for path in readers - {ROOT / "parsers/reading/state.py"}:
        for node in nodes(path, ast.Attribute):
            is_written = isinstance(node.ctx, ast.Store)
            assert not (is_written and ast.unparse(node.value).endswith("state")), (
                path,
                node.lineno,
            )

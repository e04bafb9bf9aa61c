"""The wheel, as a new user meets it."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support.checkpoints import folder
from tests.support.scripted import Script
from tests.support.service import Service
from tests.support.turns import turn

ROOT = Path(__file__).parents[1]


def test_the_wheel_serves_outside_the_checkout(scripted, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    installed = tmp_path / "installed"
    zipfile.ZipFile(wheel).extractall(installed)
    assert {path.name for path in installed.iterdir() if path.suffix != ".dist-info"} == {
        "gateway",
        "parsers",
        "engine_adapter",
    }
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(installed)}}
    program = (sys.executable, "-m", "gateway")
    tape = next(ROOT.glob("tests/tapes/*.jsonl"))
    subprocess.run([*program, "inspect", tape, "--output", "page.html"], check=True, **options)
    scripted.play(Script(turn("harmony", "Hm.", "Dry.")))
    serve = ("serve", folder("harmony"), "--engine", f"vllm={scripted.url}")
    with Service(*serve, program=program, **options) as service:
        assert service.chat().content == "Dry."
        assert "<script" in service.http.get("/").text

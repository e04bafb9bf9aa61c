"""docs/tutorial.md, followed as a reader would: its own commands and code, with no torch.

A `console` block is run and has to print what it shows. A `python` block is saved under the name in
its first line. An `sh` block installs things, so make only says what it would do.
"""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx

from tests.gateway.apis.manual import blocks
from tests.support.service import unused_port, wait_until

ROOT = Path(__file__).parents[1]
PAGE = "tutorial.md"
RANDOM = r"(?<=/v1/tapes/)[\w-]+|req_\w+|[\w.]+-tool_calls-\w+"  # what the page says will differ


def steady(output):
    """Its words, with nothing that differs between runs."""
    return re.sub(rf"{RANDOM}|[\d,.]+ m?s\b", "…", output).split()


def answers(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False


class Reader:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.gateway = folder, stack, None
        gateway, engine = str(unused_port()), str(unused_port())
        self.url = f"http://127.0.0.1:{gateway}"
        self.own = {"8000": gateway, "8001": engine}  # what stands for the page's ports and ids
        for name in ("demo", "examples"):
            (folder / name).symlink_to(ROOT / name)
        for module in ("torch", "transformers", "xgrammar"):
            (folder / f"{module}.py").write_text("raise SystemExit('the tutorial needs the extra')")
        environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(folder),
            "HF_HOME": str(folder),
            "HF_HUB_OFFLINE": "1",
            "BURSTGATE_PORT": gateway,
            "COLUMNS": "100",
        }
        self.options = {"cwd": folder, "env": environment, "stderr": subprocess.STDOUT}

    def adapt(self, text):
        return re.sub(r"[\w-]+", lambda word: self.own.get(word[0], word[0]), text)

    def start(self, command, log):
        with log.open("w") as output:
            process = subprocess.Popen(shlex.split(command), stdout=output, **self.options)
        self.stack.enter_context(process)
        self.stack.callback(process.terminate)
        return process

    def type(self, command):
        """What the command prints. For a gateway, that is until it has said that it serves."""
        log = self.folder / "terminal.log"
        if command.endswith("&"):
            self.start(command.removesuffix("&"), self.folder / "background.log")
            return ""
        if command.startswith("burstgate serve"):
            if self.gateway:
                self.gateway.send_signal(signal.SIGINT)
                self.gateway.wait(60)
            self.gateway = self.start(command, log)
            wait_until(lambda: self.gateway.poll() is not None or "is serving" in log.read_text())
            assert wait_until(lambda: self.gateway.poll() or answers(f"{self.url}/ready")) is True
            return next(line for line in log.read_text().splitlines() if "is serving" in line)
        if pattern := re.search(r"\S*\*\S*", command):  # a tape is written after its reply is sent
            wait_until(lambda: any(self.folder.glob(pattern[0])))
        done = subprocess.run(
            command, shell=True, stdout=subprocess.PIPE, timeout=120, **self.options
        )
        return done.stdout.decode()

    def follow(self, language, text):
        if language == "python":
            (self.folder / re.match(r"# (\S+)", text)[1]).write_text(self.adapt(text))
        elif language == "console":
            for command, shown in re.findall(r"(?ms)^\$ (.*?)\n(.*?)(?=^\$ |\Z)", text):
                printed = self.type(self.adapt(command))
                assert steady(printed) == steady(self.adapt(shown)), f"$ {command}\n{printed}"
                ids = (re.findall(RANDOM, output) for output in (shown, printed))
                self.own.update(zip(*ids, strict=True))


def test_the_tutorial_prints_what_it_shows(tmp_path):
    with ExitStack() as stack:
        reader = Reader(tmp_path, stack)
        for _, language, text in blocks(PAGE):
            reader.follow(language, text)
        metrics = httpx.get(f"{reader.url}/metrics", trust_env=False).text
    assert re.search(r"(?m)^burstgate_recoveries_total\S* 1\.0$", metrics)


def test_only_its_last_step_installs_torch():
    first, last = (
        subprocess.check_output([*shlex.split(line), "--dry-run", "--always-make"], cwd=ROOT)
        for _, language, text in blocks(PAGE)
        for line in re.findall(r"(?m)^make .*", text)
        if language == "sh"
    )
    assert b"--editable . openai" in first and b"[engine]" not in first
    assert b"engine.stamp" in last and b"burstgate serve  --recover 1" in last

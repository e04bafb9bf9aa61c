"""Gateways that start in a moment, as forks of a process that has read their vocabularies.

Each is the real command in a process of its own. It only skips the imports and the reading of a
tokenizer, which would be a quarter of the tests' time.
"""

import contextlib
import functools
import gc
import json
import os
import signal
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import psutil

from gateway.process.prepare import YOUNG_OBJECTS
from tests.support.remembering import remember_vocabularies
from tests.support.service import Service

_asking = threading.Lock()


class Forked(Service):
    """For `serve`, where a test needs neither its exit status nor `Popen`'s options."""

    def _launch(self, command):
        job = {"command": command, "log": self._log.name, "environment": dict(os.environ)}
        with _asking:
            nursery = _nursery()
            print(json.dumps(job), file=nursery.stdin, flush=True)
            return _Fork(int(nursery.stdout.readline()))


class _Fork(psutil.Process):
    def poll(self):
        return None if self.is_running() else "ended"


@functools.cache
def _nursery():
    """The process that forks the gateways. It ends with the tests, when its input closes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # The tokenizer's threads would not survive a fork.
    environment = os.environ | {"TOKENIZERS_PARALLELISM": "false"}
    return subprocess.Popen(
        [sys.executable, "-m", __name__], cwd=Path(__file__).parents[2], env=environment, **pipes
    )


def _read_ahead(command):
    from gateway.models.checkpoint import load_checkpoint
    from gateway.turn.grammar_state import prepare_grammars
    from parsers.checkpoint import CheckpointError

    if Path(model := command[2], "tokenizer.json").is_file():
        with contextlib.suppress(CheckpointError):  # the gateway will say so itself
            checkpoint = load_checkpoint(model)
            prepare_grammars(checkpoint.format, checkpoint.vocabulary)


def _become_gateway(command, log, environment):
    from gateway.commands.cli import main

    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.environ.clear()
    os.environ.update(environment | {"TOKENIZERS_PARALLELISM": "false"})
    sys.argv = command
    try:
        main()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)  # a normal exit would copy all the shared memory, only to free it


if __name__ == "__main__":
    import gateway.commands.serve  # noqa: F401 (once, for every fork)

    gc.set_threshold(YOUNG_OBJECTS)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that forks need no reaping
    remember_vocabularies()
    for job in map(json.loads, sys.stdin):
        _read_ahead(job["command"])
        gc.freeze()  # or a fork's collector would copy all that it walks
        if (pid := os.fork()) == 0:
            _become_gateway(**job)
        print(pid, flush=True)

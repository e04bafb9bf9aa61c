import contextlib
import functools
import os

import pytest

from tests.support.checkpoints import folder
from tests.support.nursery import Forked
from tests.support.scripted import ScriptedEngine

for name in [name for name in os.environ if name.startswith("BURSTGATE_")]:
    del os.environ[name]  # the developer's own settings


@pytest.fixture(scope="session")
def scripted():
    """The engine behind every `gateway`."""
    with ScriptedEngine() as engine:
        yield engine


@pytest.fixture(scope="module")
def gateway(scripted):
    """`gateway(format, *flags)`: a running gateway, shared by a file's tests that ask the same."""

    @functools.cache
    def start(format, *flags):
        backend = ("--format", format, "--engine", f"vllm={scripted.url}")
        return running.enter_context(Forked("serve", folder(format), *backend, *flags))

    with contextlib.ExitStack() as running:
        yield start

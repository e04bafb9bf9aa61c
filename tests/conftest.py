import contextlib
import os

import pytest

from tests.support.checkpoints import folder
from tests.support.scripted import ScriptedEngine
from tests.support.service import Service

for name in [name for name in os.environ if name.startswith("BURSTGATE_")]:
    del os.environ[name]  # the developer's own settings


@pytest.fixture(scope="session")
def scripted():
    """The engine behind every `gateway`."""
    with ScriptedEngine() as engine:
        yield engine


@pytest.fixture(scope="session")
def gateway(scripted):
    """`gateway(format, *flags)`: a running gateway, shared by the tests that ask for the same."""
    running = {}

    def start(format, *flags):
        if (format, *flags) not in running:
            engine = f"vllm={scripted.url}"
            service = Service(
                "serve", folder(format), "--format", format, "--engine", engine, *flags
            )
            running[format, *flags] = stack.enter_context(service)
        return running[format, *flags]

    with contextlib.ExitStack() as stack:
        yield start

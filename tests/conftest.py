import contextlib
import os

import pytest

from tests.support.checkpoints import folder
from tests.support.scripted import ScriptedEngine
from tests.support.service import Service

KEPT_GATEWAYS = 5  # from one file of tests to the next; each holds up to half a gigabyte

for name in [name for name in os.environ if name.startswith("BURSTGATE_")]:
    del os.environ[name]  # the developer's own settings


@pytest.fixture(scope="session")
def scripted():
    """The engine behind every `gateway`."""
    with ScriptedEngine() as engine:
        yield engine


@pytest.fixture(scope="session")
def running_gateways():
    """By their arguments, the one that was used longest ago first."""
    yield (running := {})
    for stack, _ in running.values():
        stack.close()


@pytest.fixture(scope="module")
def gateway(scripted, running_gateways):
    """`gateway(format, *flags)`: a running gateway, shared by the tests that ask for the same."""

    def start(format, *flags):
        if not (entry := running_gateways.pop((format, *flags), None)):
            engine = f"vllm={scripted.url}"
            service = Service(
                "serve", folder(format), "--format", format, "--engine", engine, *flags
            )
            entry = (stack := contextlib.ExitStack()), stack.enter_context(service)
        running_gateways[format, *flags] = entry
        return entry[1]

    yield start
    for arguments in [*running_gateways][:-KEPT_GATEWAYS]:
        running_gateways.pop(arguments)[0].close()

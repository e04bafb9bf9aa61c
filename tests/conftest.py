import contextlib
import functools
import gc
import os

import pytest

from tests.support.checkpoints import folder
from tests.support.nursery import Forked
from tests.support.remembering import remember_vocabularies
from tests.support.scripted import ScriptedEngine

for name in [name for name in os.environ if name.startswith(("BURSTGATE_", "OTEL_"))]:
    del os.environ[name]  # the developer's own settings
os.environ["BURSTGATE_TOKENIZER_LIBRARY"] = "tokenizers"  # or every gateway takes seconds longer

pytest.register_assert_rewrite("tests.gateway.apis.wire")
remember_vocabularies()
gc.set_threshold(100_000)


def pytest_collection_finish():
    gc.freeze()  # torch and the SDKs are millions of objects, which each collection would walk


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

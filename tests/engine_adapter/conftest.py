from contextlib import AsyncExitStack, ExitStack

import pytest

from engine_adapter.pool.connect import connect
from tests.engine_adapter.legs import small_vocabulary
from tests.support.checkpoints import SMALL_MODEL
from tests.support.scripted import ScriptedEngine


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture
def start():
    """start(kind of engine, **options): a scripted engine that is closed after the test."""
    with ExitStack() as stack:
        yield lambda kind=ScriptedEngine, **options: stack.enter_context(
            kind(**{"model": SMALL_MODEL} | options)
        )


@pytest.fixture
async def pool_of(start):  # `start` is named so that the engines outlast the pools
    """await pool_of(*engines or specs, **options): a pool that is closed after the test."""
    async with AsyncExitStack() as stack:

        async def pool_of(*engines, **options):
            specs = [e if isinstance(e, str) else f"{e.kind}={e.url}" for e in engines]
            defaults = {"model": SMALL_MODEL, "api_key": None, "stall_timeout": 120}
            words = options.setdefault("vocabulary", small_vocabulary())
            known = {"<|im_start|>", "<|im_end|>", "</think>"}
            markers = {text: token for text, token in words.markers.items() if text in known}
            pool = await connect(specs, markers=markers, **defaults | options)
            stack.push_async_callback(pool.aclose)
            return pool

        yield pool_of

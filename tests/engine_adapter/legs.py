"""Running legs and waiting on engines, for the tests in this folder."""

import asyncio
import functools
import time
from contextlib import aclosing

from huggingface_hub import hf_hub_download

from engine_adapter.errors import EngineError
from engine_adapter.protocol import Leg
from parsers.vocabulary import Vocabulary
from tests.support.checkpoints import SMALL_MODEL

LEG = Leg([1, 2, 3], 100)


@functools.cache
def small_vocabulary():
    return Vocabulary.from_file(hf_hub_download(SMALL_MODEL, "tokenizer.json"))


async def bursts_of(pool, leg=LEG):
    async with aclosing(pool.generate(leg)) as stream:
        return [burst async for bursts in stream for burst in bursts]


async def outcome(pool, leg=LEG):
    """The tokens of a leg, and its finish or its error."""
    tokens, ending = [], None
    try:
        async for bursts in pool.generate(leg):
            assert bursts and ending is None
            for burst in bursts:
                assert ending is None, "a burst came after the finish"
                tokens += burst.tokens
                ending = burst.finish
    except EngineError as error:
        assert ending is None, "an error came after the finish"
        ending = error
    return tokens, ending


async def until(holds, seconds=60):
    """Wait for something in another thread or process."""
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, "it did not happen in time"
        await asyncio.sleep(0.01)

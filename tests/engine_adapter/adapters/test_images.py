"""Each engine gets a leg's images, or no leg at all: none may answer as if there were none."""

import pytest
from aiohttp import web

from engine_adapter.errors import EngineUnavailable
from engine_adapter.protocol import ANY_NUMBER, Image, Leg
from tests.engine_adapter.fakes import LlamaCpp, Sglang, VllmCompletions
from tests.engine_adapter.legs import outcome, until
from tests.support.scripted import Script, ScriptedEngine

pytestmark = pytest.mark.anyio

IMAGES = [Image("data:one", 1, 200, at=1), Image("data:two", 2, 300, at=3)]
LEG = Leg([1, 9, 2, 9, 3], 5000, images=IMAGES)
GOOD = Script([4, 5])


def stating(kind, path, document):
    class Stating(kind):
        def routes(self):
            async def state(_):
                return web.json_response(document)

            return [web.get(path, state), *super().routes()]

    return Stating


async def test_sglang_gets_the_images_and_no_more_tokens_than_fit_beside_them(pool_of, start):
    engine = start(Sglang, context_length=1000)
    engine.play(GOOD)
    assert await outcome(await pool_of(engine), LEG) == ([4, 5], "stop")
    [request] = engine.requests
    assert request["image_data"] == ["data:one", "data:two"]
    assert request["max_new_tokens"] == 1000 - Sglang.MARGIN - 503


@pytest.mark.parametrize(
    ("kind", "owner", "most"),
    [
        (ScriptedEngine, "burstgate", 0),
        (LlamaCpp, None, 0),
        (stating(ScriptedEngine, "/version", {"version": "0.11.0"}), "vllm", 0),
        (stating(Sglang, "/model_info", {"has_image_understanding": False}), None, 0),
        (stating(Sglang, "/server_info", {"language_model_only": True}), None, 0),
        (stating(Sglang, "/server_info", {"limit_mm_data_per_request": {"image": 1}}), None, 1),
    ],
)
async def test_an_engine_is_sent_no_more_images_than_it_takes(pool_of, start, kind, owner, most):
    engine = start(kind)
    engine.owner = owner
    pool = await pool_of(engine)
    assert pool.description.images == most
    assert isinstance((await outcome(pool, LEG))[1], EngineUnavailable) and engine.requests == []


async def test_vllms_limit_is_learnt_from_its_refusal_until_it_restarts(pool_of, start):
    engine = start()
    engine.play(Script(end="refuse", reason="At most 1 image(s) may be provided in one prompt."))
    pool = await pool_of(engine)
    assert isinstance((await outcome(pool, LEG))[1], EngineUnavailable)
    assert (await pool.describe()).images == 1
    engine.healthy = False
    await until(lambda: not pool.health()[0])
    engine.healthy = True
    assert (await pool.describe()).images == ANY_NUMBER


async def test_a_vllm_with_no_token_route_leaves_the_images_to_another(pool_of, start):
    blind, seeing = start(VllmCompletions), start()
    seeing.play(GOOD)
    pool = await pool_of(blind, seeing)
    assert await outcome(pool, LEG) == ([4, 5], "stop")
    assert (blind.refusals, blind.requests) == (1, [])
    assert (await pool.describe()).images == 0


async def test_an_image_returns_to_the_replica_that_has_seen_it(pool_of, start):
    engines = start(), start()
    pool = await pool_of(*engines)
    for digest in (1, 2, 2, 1, 1, 2):
        await outcome(pool, Leg([1, 9, 2], 5, images=[Image(f"data:{digest}", digest, 200, 1)]))
    seen = [{each["content_parts"][0]["url"] for each in engine.requests} for engine in engines]
    assert seen == [{"data:1"}, {"data:2"}]

"""Engines that are not what the gateway takes them for, and what the operator is told."""

import asyncio

import pytest
from aiohttp import web
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from engine_adapter.adapters.identity import same_name
from engine_adapter.errors import EngineUnavailable
from engine_adapter.pool import replica
from parsers import Vocabulary
from tests.engine_adapter.fakes import Sglang
from tests.engine_adapter.legs import outcome, small_vocabulary, until
from tests.support.checkpoints import SMALL_MODEL
from tests.support.scripted import Script, ScriptedEngine
from tests.support.service import Service, unused_port

pytestmark = pytest.mark.anyio

DONE = ([0], "length")


def same(text):
    return small_vocabulary().encode(text)


def other_words(text):
    return [token + (token > 2) for token in same(text)]


def swapped_markers(text):
    return [{1: 2, 2: 1}.get(token, token) for token in same(text)]


def no_markers(text):
    return small_vocabulary().encode_text(text)


def cut_otherwise(text):
    """A start token, a leading space and no merges, but every id means the same."""
    words, _, markers = text.partition("<|")
    return [0, *(token for letter in f" {words}" for token in same(letter)), *same(f"<|{markers}")]


class Tokenizing(ScriptedEngine):
    def __init__(self, encode=same, **options):
        self.encode = encode
        super().__init__(**options)

    def routes(self):
        return [*super().routes(), web.post("/tokenize", self.tokenize)]

    async def tokenize(self, request):
        if self.encode is None:
            return web.Response(status=500)
        return web.json_response({"tokens": self.encode((await request.json())["prompt"])})


class Versioned(ScriptedEngine):
    version = None

    def routes(self):
        return [*super().routes(), web.get("/version", self.about)]

    async def models(self, _):
        return web.json_response({"data": [{"id": self.model, "owned_by": "vllm"}]})

    async def about(self, _):
        return web.json_response({"version": self.version})


@pytest.mark.parametrize("encode", [same, cut_otherwise, None, lambda _: []])
async def test_an_engine_that_is_not_known_to_differ_serves(pool_of, start, caplog, encode):
    assert await outcome(await pool_of(start(Tokenizing, encode=encode))) == DONE
    assert not caplog.records


async def test_a_tokenizer_that_alters_the_sample_still_agrees_with_itself(
    pool_of, start, tmp_path
):
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFD(), decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    engine = start(Tokenizing, encode=lambda text: tokenizer.encode(text).ids)
    pool = await pool_of(engine, vocabulary=Vocabulary.from_file(tmp_path / "tokenizer.json"))
    assert await pool.healthy()


@pytest.mark.parametrize("encode", [other_words, swapped_markers, no_markers])
async def test_another_tokenizer_gets_no_legs_and_sets_no_limit(pool_of, start, caplog, encode):
    foreign, good = start(Tokenizing, encode=encode, context_length=512), start(Tokenizing)
    pool = await pool_of(foreign, good)
    assert [await outcome(pool) for _ in range(4)] == [DONE] * 4
    assert (pool.health(), pool.description.context_length) == ([False, True], good.context_length)
    good.close()
    assert isinstance((await outcome(pool))[1], EngineUnavailable) and not await pool.healthy()
    assert not foreign.requests and caplog.text.count("another tokenizer") == 1


async def test_a_client_is_told_why_the_only_engine_is_not_used(pool_of, start):
    engine = start(Tokenizing, encode=swapped_markers)
    _, ending = await outcome(await pool_of(engine))
    assert "its id for <|im_end|> is not 2" in str(ending) and str(engine.port) not in str(ending)


async def test_an_engine_that_comes_up_as_another_model_gets_not_one_leg(
    pool_of, start, monkeypatch
):
    monkeypatch.setattr(replica, "CHECK_INTERVAL_DOWN", 3600)
    port = unused_port()
    pool = await pool_of(f"vllm=http://127.0.0.1:{port}")
    foreign = start(Tokenizing, encode=other_words, port=port)
    assert isinstance((await outcome(pool))[1], EngineUnavailable) and not foreign.requests


async def test_a_restart_under_the_same_name_is_noticed_both_ways(pool_of, start, monkeypatch):
    monkeypatch.setattr(replica, "CHECK_INTERVAL_UP", 0.02)
    engine = start(Tokenizing, context_length=512)
    pool = await pool_of(engine, start(Tokenizing))
    engine.encode = other_words
    await until(lambda: pool.health() == [False, True])
    assert pool.description.context_length > 512
    engine.encode = None  # an engine that will no longer say is still known to differ
    await asyncio.gather(pool.describe(), outcome(pool))
    assert pool.health() == [False, True] and not engine.requests
    engine.encode = same
    await until(lambda: pool.health() == [True, True])


def test_no_worker_sends_a_turn_to_another_tokenizer(start):
    foreign, good = start(Tokenizing, encode=swapped_markers), start(Tokenizing)
    good.play(Script(same("Dry.<|im_end|>")))
    engines = [f"--engine=vllm={engine.url}" for engine in (foreign, good)]
    with Service("serve", SMALL_MODEL, *engines, "--workers", 2) as service:
        assert [service.chat().content for _ in range(4)] == ["Dry."] * 4
    assert not foreign.requests


async def test_an_engine_with_another_name_is_reported(pool_of, start, caplog):
    await pool_of(start(model="Qwen/Qwen3-8B"))
    assert "serves 'Qwen/Qwen3-8B'" in caplog.text and SMALL_MODEL in caplog.text


@pytest.mark.parametrize(
    ("version", "warned"),
    [("0.32.0+cpu", 1), ("0.34.1rc1.dev7", 1), ("0.9.2", 1), ("0.35.0", 0), ("1.0", 0), ("dev", 0)],
)
async def test_a_vllm_that_mixes_grammars_up_is_warned_of_once(
    pool_of, start, caplog, version, warned
):
    engine = start(Versioned)
    engine.version = version
    pool = await pool_of(engine)
    await pool.describe()
    assert caplog.text.count("VLLM_XGRAMMAR_CACHE_MB=0") == warned


@pytest.mark.parametrize(("version", "warned"), [("0.5.23", True), ("1.0.1", False)])
async def test_so_is_such_an_sglang(pool_of, start, caplog, version, warned):
    engine = start(Sglang)
    engine.flags = {"version": version}
    await pool_of(engine)
    assert ("mix up token ids" in caplog.text) is warned


@pytest.mark.parametrize(
    "served",
    [
        "Qwen/Qwen3-8B",
        "/models/qwen3_8b/",
        "Qwen3-8B-Q4_K_M.gguf",
        "Qwen/Qwen3-8B-FP8",
        "RedHatAI/Qwen3-8B-quantized.w4a16",
        "unsloth/Qwen3-8B-GGUF:UD-Q4_K_XL",
        "/cache/Qwen_Qwen3-8B-GGUF_Qwen3-8B-IQ4_XS.gguf",
        "/models/Qwen3-8B/ggml-model-f16.gguf",
        "C:\\models\\Qwen3-8B-BF16-00001-of-00002.gguf",
        "/cache/models--Qwen--Qwen3-8B/snapshots/0c2f",
    ],
)
def test_one_model_has_many_names(served):
    assert same_name(served, "Qwen/Qwen3-8B") and same_name("Qwen/Qwen3-8B", served)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Qwen/Qwen3-0.6B", "Qwen/Qwen3-8B"),
        ("Qwen/Qwen3.5-8B", "Qwen/Qwen3-8B"),
        ("Qwen/Qwen3-8B-Base", "Qwen/Qwen3-8B"),
        ("deepseek-ai/DeepSeek-V3.1", "deepseek-ai/DeepSeek-V3"),
        ("deepseek-ai/DeepSeek-V3.2-Exp", "deepseek-ai/DeepSeek-V3.2"),
        ("Qwen3-4B-Thinking-2507-Q8_0.gguf", "Qwen/Qwen3-4B"),
        ("deepseek-ai/DeepSeek-R1-0528-Qwen3-8B", "Qwen/Qwen3-8B"),
        ("/cache/models--Qwen--Qwen3-4B-Thinking-2507/snapshots/0c2f", "Qwen/Qwen3-4B"),
    ],
)
def test_a_sibling_is_another_model(one, other):
    assert not same_name(one, other) and not same_name(other, one)

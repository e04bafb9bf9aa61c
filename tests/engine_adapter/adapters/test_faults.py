"""What each adapter makes of an engine that misbehaves, and of its protocol's own traps."""

import pytest
from aiohttp import web

from engine_adapter.errors import EngineFailed, EngineRefused, EngineStalled
from engine_adapter.protocol import Grammar, Leg, Logprob, Sampling
from tests.engine_adapter.fakes import FAKES, LlamaCpp, Sglang, VllmCompletions
from tests.engine_adapter.legs import bursts_of, outcome, small_vocabulary, until
from tests.support.checkpoints import vocabulary
from tests.support.scripted import Script, ScriptedEngine, event, logprob_of

pytestmark = pytest.mark.anyio

WORDS = [504, 3575, 282, 4649, 314]
EVERYTHING = Sampling(0.7, 0.9, 40, 0.05, 0.1, 0.2, 1.1, {7: -2.0}, seed=11)


@pytest.fixture(params=FAKES)
def engine(request, start):
    return start(FAKES[request.param])


@pytest.mark.parametrize("fault", ["error", "abort", "eof", "garbage"])
async def test_a_broken_leg_gives_its_tokens_and_then_fails(pool_of, engine, fault):
    pool = await pool_of(engine)
    for cut in (0, len(WORDS)):
        engine.play(Script(WORDS[:cut], end=fault))
        tokens, ending = await outcome(pool)
        assert tokens == WORDS[:cut] and isinstance(ending, EngineFailed)


async def test_a_cut_connection_fails_the_leg_and_names_no_address(pool_of, engine):
    engine.play(Script(WORDS, end="drop"))
    tokens, ending = await outcome(await pool_of(engine))
    assert tokens == WORDS[: len(tokens)] and isinstance(ending, EngineFailed)
    assert "127.0.0.1" not in str(ending) and str(engine.port) not in str(ending)


async def test_silence_is_a_stall_and_frees_the_engine(pool_of, engine):
    engine.play(Script(WORDS, burst=9, end="hang"))
    tokens, ending = await outcome(await pool_of(engine, stall_timeout=0.1))
    assert tokens == WORDS and isinstance(ending, EngineStalled)
    await until(lambda: engine.active == 0)


async def test_a_refusal_carries_the_engines_reason(pool_of, engine):
    engine.play(Script(end="refuse", reason="No such token."))
    _, ending = await outcome(await pool_of(engine))
    assert isinstance(ending, EngineRefused) and "No such token." in str(ending)


async def test_the_finish_carries_the_cached_tokens(pool_of, engine):
    engine.play(Script(WORDS, cached=2))
    bursts = await bursts_of(await pool_of(engine))
    assert [burst.cached_tokens for burst in bursts] == [None] * (len(bursts) - 1) + [2]


async def test_finished_legs_share_connections(pool_of, engine):
    engine.play(Script(WORDS))
    pool = await pool_of(engine)
    for _ in range(20):
        assert await outcome(pool) == (WORDS, "stop")
    assert len(engine.connections) < 10


@pytest.mark.parametrize("sizes", [1, 2, [1, 3, 2], 100])
async def test_a_repeated_token_is_neither_lost_nor_doubled(pool_of, engine, sizes):
    engine.play(Script([504] * 9, sizes))
    assert await outcome(await pool_of(engine)) == ([504] * 9, "stop")


async def test_every_sampling_value_reaches_the_engine(pool_of, engine):
    await outcome(await pool_of(engine), Leg([1], 300, EVERYTHING))
    [asked] = engine.requests
    shared = ("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty")
    assert [asked[name] for name in shared] == [0.7, 0.9, 40, 0.05, 0.1, 0.2]
    own = {
        "vllm": {"max_tokens": 300, "repetition_penalty": 1.1, "seed": 11},
        "hosted": {"max_tokens": 300, "repetition_penalty": 1.1, "seed": 11},
        "sglang": {"max_new_tokens": 300, "repetition_penalty": 1.1, "sampling_seed": 11},
        "llamacpp": {"n_predict": 300, "repeat_penalty": 1.1, "seed": 11},
    }[engine.kind]
    assert own.items() <= asked.items()
    # llama.cpp's second bias takes back its frequency penalty on the prompt.
    biases = [[7, -2.0], [1, 0.2]] if engine.kind == "llamacpp" else {"7": -2.0}
    assert asked["logit_bias"] == biases


@pytest.mark.parametrize("name", [name for name in FAKES if name != "llamacpp"])
@pytest.mark.parametrize("count", [0, 2])
async def test_logprobs_stay_with_their_tokens(pool_of, start, name, count):
    engine = start(FAKES[name])
    engine.play(Script(WORDS, burst=2))
    bursts = await bursts_of(await pool_of(engine), Leg([1], 9, Sampling(logprobs=count)))
    assert [entry for burst in bursts for entry in burst.logprobs] == [
        Logprob(token, logprob_of(token), [(token + n, logprob_of(token, n)) for n in range(count)])
        for token in WORDS
    ]


async def test_vllm_is_told_that_the_grammar_starts_at_the_first_token(pool_of, start):
    engine = start()
    await outcome(await pool_of(engine), Leg([1], 9, grammar=Grammar("{}")))
    assert engine.requests[0]["reasoning_ended"] is True
    assert engine.requests[0]["structured_outputs"] == {"structural_tag": "{}"}


async def test_vllm_is_never_sent_top_k_alone(pool_of, start):
    class Genuine(ScriptedEngine):
        async def models(self, _):
            return web.json_response({"data": [{"id": self.model, "owned_by": "vllm"}]})

    engine = start(Genuine)
    pool = await pool_of(engine)
    for sampling in (Sampling(top_k=20), Sampling()):
        await outcome(pool, Leg([1], 9, sampling))
    assert 0.999999 < engine.requests[0]["top_p"] < engine.requests[1]["top_p"] == 1


async def test_the_operator_is_told_once_that_vllm_may_ignore_priorities(pool_of, start, caplog):
    engine = start(ScriptedEngine)
    engine.owner = "vllm"
    pool = await pool_of(engine)
    await pool.describe()
    for priority, reminders in [(0, 0), (1, 1), (2, 1)]:
        await outcome(pool, Leg([1], 9, Sampling(priority=priority)))
        assert caplog.text.count("--scheduling-policy priority") == reminders


async def test_the_fallback_to_completions_is_reported_and_remembered(pool_of, start, caplog):
    engine = start(VllmCompletions)
    pool = await pool_of(engine)
    for _ in range(3):
        await outcome(pool)
    assert (engine.refusals, len(engine.requests)) == (1, 3)
    assert caplog.text.count("--enable-scale-out") == 1


@pytest.mark.parametrize("has_parser", [True, False])
async def test_completions_gets_the_grammar_from_where_it_will_start_it(pool_of, start, has_parser):
    words, engine = small_vocabulary(), start(VllmCompletions)
    engine.play(Script(WORDS if has_parser else words.encode_text("~")), Script(WORDS))
    pool, leg = await pool_of(engine), Leg([1], 9, grammar=Grammar("whole", "answer"))
    for _ in range(2):
        assert await outcome(pool, leg) == (WORDS, "stop")
    _trial, *sent = (each["structured_outputs"]["structural_tag"] for each in engine.requests)
    assert sent == ["answer" if has_parser else "whole"] * 2


@pytest.mark.parametrize("kind", [ScriptedEngine, VllmCompletions, Sglang])
async def test_an_engine_that_cannot_begin_within_a_grammar_is_sent_none(pool_of, start, kind):
    engine = start(kind)
    await outcome(await pool_of(engine), Leg([1, 2], 9, grammar=Grammar("{}", already_written=1)))
    assert not engine.requests[0].keys() & {"structured_outputs", "structural_tag"}


async def test_sglang_ids_that_run_ahead_of_their_count_are_read_once(pool_of, start):
    class Ahead(Sglang):
        def burst(self, asked, tokens, sent, finish):
            meta = {"completion_tokens": len(sent), "finish_reason": finish and {"type": finish}}
            return event({"output_ids": WORDS[: len(sent) + 1], "meta_info": meta})

    engine = start(Ahead)
    engine.play(Script(WORDS, burst=1))
    assert await outcome(await pool_of(engine)) == (WORDS, "stop")


async def test_sglang_without_a_tokenizer_is_sent_no_grammar(pool_of, start, caplog):
    engine = start(Sglang)
    engine.flags = {"skip_tokenizer_init": True}
    await outcome(await pool_of(engine), Leg([1], 9, grammar=Grammar("{}")))
    assert "structural_tag" not in engine.requests[0]
    assert "cannot enforce grammars" in caplog.text


@pytest.mark.parametrize("format", ["qwen3", "harmony", "deepseek_v4"])
@pytest.mark.parametrize(
    "text",
    ["a🦩b𠮷c", "날씨 🫠🫠 맑음", "\uf9dc \u095b \u212b \U0002f800"],
    ids=["emoji", "korean", "changed by NFC"],
)
async def test_llama_cpp_loses_no_byte_however_the_model_spells(pool_of, start, format, text):
    words = vocabulary(format)
    single = {words.piece(token): token for token in range(300)}
    bytewise = [single[bytes([byte])] for byte in text.encode()]
    engine = start(LlamaCpp, vocabulary=words)
    pool = await pool_of(engine, vocabulary=words)
    for tokens in (bytewise, words.encode_text(text)):
        engine.play(Script(tokens))
        restored, _ = await outcome(pool)
        assert words.decode(restored) == words.decode(tokens)


async def test_llama_cpp_keeps_a_marker_that_follows_half_a_character(pool_of, start):
    words = vocabulary("qwen3")
    half = next(token for token in range(256) if words.piece(token) == b"\xf0")
    engine = start(LlamaCpp, vocabulary=words)
    engine.play(Script([half, words.markers["</think>"]]))
    tokens, _ = await outcome(await pool_of(engine, vocabulary=words))
    assert tokens[-1] == words.markers["</think>"] and words.decode(tokens) == "\ufffd</think>"


async def test_llama_cpp_is_stopped_at_a_stop_token_that_it_ignores(pool_of, start):
    engine = start(LlamaCpp)
    engine.play(Script(WORDS, end="hang"))
    leg = Leg(small_vocabulary().encode("Hi"), 99, stop_tokens=[WORDS[1]])
    assert await outcome(await pool_of(engine), leg) == (WORDS[:2], "stop")
    await until(lambda: engine.active == 0)

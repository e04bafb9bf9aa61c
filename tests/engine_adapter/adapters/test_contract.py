"""What the gateway relies on, held against every adapter.

The real engines run SmolLM2 with speculation on. The scripted ones run `imitation`, which does
what SmolLM2 does with these prompts.
"""

import asyncio
import json
from contextlib import aclosing, contextmanager
from dataclasses import replace
from functools import partial

import pytest

from engine_adapter.errors import EngineRefused, EngineUnavailable
from engine_adapter.protocol import Grammar, Label, Leg, Sampling
from tests.engine_adapter import models, servers
from tests.engine_adapter.fakes import FAKES
from tests.engine_adapter.legs import bursts_of, outcome, small_vocabulary, until
from tests.support.checkpoints import SMALL_MODEL
from tests.support.scripted import Script, ScriptedEngine, ScriptedHosted

pytestmark = pytest.mark.anyio

CONTEXT_LENGTH = 256
RESERVED = 10  # the most of it that an engine keeps back: SGLang takes 6, and room for its drafts
LONG = 200  # tokens, of a leg that is left long before its end
GREEDY = Sampling(temperature=0)
COUNT = " one two three four five six seven,"
QUESTION = (
    "<|im_start|>user\nWhat is the capital of France? One word.<|im_end|>\n<|im_start|>assistant\n"
)
FORCED = "a🦩b𠮷c"


def encode(text):
    return small_vocabulary().encode(text)


def repeating(phrase, max_tokens, sampling=GREEDY, **fields):
    """A leg whose prompt says `phrase` so often that the model can only say it again."""
    return Leg(encode(phrase * 5), max_tokens, sampling, **fields)


def tag(format):
    return json.dumps({"type": "structural_tag", "format": format})


def imitation(engine, prompt):
    asked = engine.requests[-1]
    grammar = asked.get("structural_tag") or asked.get("structured_outputs", {}).get(
        "structural_tag"
    )
    end = encode("<|im_end|>")
    if grammar and "const_string" not in grammar:
        return Script(end="refuse", reason="Invalid structural tag specification.")
    if len(prompt) > CONTEXT_LENGTH:
        return Script()
    if grammar:
        tokens = encode(FORCED + "<|im_start|>") + end
    elif prompt == encode(QUESTION):
        tokens = encode("The capital of France is Paris.") + end * (
            99 if asked["ignore_eos"] else 1
        )
        if least := asked.get("min_tokens") or asked.get("min_new_tokens"):
            tokens[-1:-1] = encode(".") * least
        if asked.get("bad_words"):
            tokens.remove(*encode(" Paris"))
    else:
        period = next(size for size in range(1, 99) if prompt[size:] == prompt[:-size])
        tokens = prompt[-period:] * CONTEXT_LENGTH
    stops = (at for at, token in enumerate(tokens, 1) if token in asked.get("stop_token_ids", ()))
    tokens = tokens[: next(stops, None)]
    earlier = [(each["prompt"], each.get("cache_salt")) for each in engine.requests[:-1]]
    cached = len(prompt) - 1 if (prompt, asked.get("cache_salt")) in earlier else 0
    return Script(tokens, [1, 4], pause=0.5 if LONG in asked.values() else 0, cached=cached)


@contextmanager
def scripted(kind):
    with kind(model=SMALL_MODEL, context_length=CONTEXT_LENGTH, key=servers.KEY) as engine:
        engine.act(partial(imitation, engine))
        yield engine


def real(name, start):
    return pytest.param(start, id=f"real-{name}", marks=pytest.mark.engines)


def small_vllm(*flags):
    return servers.vllm(models.small(), "--max-model-len", CONTEXT_LENGTH, *flags)


def small_sglang(*flags):
    phrase = encode(COUNT)
    head = models.eagle(models.small(), [(phrase * 5, phrase * 3)], "sglang")
    return servers.sglang(models.small(), CONTEXT_LENGTH, *flags, head=head)


@pytest.fixture(
    scope="module",
    params=[
        *(pytest.param(partial(scripted, kind), id=name) for name, kind in FAKES.items()),
        pytest.param(
            partial(servers.hosted, SMALL_MODEL, "--kv-tokens", CONTEXT_LENGTH), id="hosted"
        ),
        real("vllm", partial(small_vllm, "--enable-scale-out")),
        real("vllm-completions", small_vllm),
        real("sglang-incremental", partial(small_sglang, "--incremental-streaming-output")),
        real("sglang-cumulative", small_sglang),
        real("llamacpp", lambda: servers.llama_cpp(models.small(), CONTEXT_LENGTH)),
    ],
)
def engine(request):
    with request.param() as engine:
        yield engine


@pytest.fixture
async def pool(pool_of, engine):
    return await pool_of(engine, api_key=servers.KEY)


async def test_it_says_what_it_serves_and_draws_no_false_report(pool_of, engine, caplog):
    pool = await pool_of(engine, api_key=servers.KEY)
    description = await pool.describe()
    assert "SmolLM2-135M-Instruct" in description.model
    assert CONTEXT_LENGTH - RESERVED <= description.context_length <= CONTEXT_LENGTH
    assert "serves" not in caplog.text
    assert ("cannot enforce grammars" in caplog.text) == isinstance(engine, FAKES["llamacpp"])


async def test_legs_with_one_label_run_side_by_side(pool, engine):
    """SGLang refuses an id that is in use, and takes one that begins so for a health check."""
    label = Label("HEALTH_CHECK-0-0", {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"})
    legs = [repeating(COUNT, 8, label=label) for _ in range(2)]
    outcomes = await asyncio.gather(*(outcome(pool, leg) for leg in legs))
    assert outcomes == [(encode(COUNT), "length")] * 2
    assert legs[0].trail.replica == f"{engine.kind}={engine.url}"
    if isinstance(engine, ScriptedHosted):
        first, second = (asked["request_id"] for asked in engine.requests[-2:])
        assert first != second and first.endswith(f"-{label.name}")
    elif isinstance(engine, ScriptedEngine):
        first, second = ids = [headers["x-request-id"] for headers in engine.headers[-2:]]
        assert first != second and first.endswith(f"-{label.name}")
        assert engine.headers[-1]["traceparent"] == label.headers["traceparent"]
        if engine.kind == "sglang":
            assert [asked["rid"] for asked in engine.requests[-2:]] == ids


async def test_a_natural_stop_includes_the_stop_token(pool):
    leg = Leg(encode(QUESTION), 30, GREEDY, stop_tokens=encode("<|im_end|>"))
    tokens, finish = await outcome(pool, leg)
    assert "Paris" in small_vocabulary().decode(tokens)
    assert (tokens[-1], finish) == (*leg.stop_tokens, "stop")


async def test_ignore_eos_runs_to_the_limit(pool):
    sampling = replace(GREEDY, ignore_eos=True)
    tokens, finish = await outcome(pool, Leg(encode(QUESTION), 12, sampling, encode("<|im_end|>")))
    assert (len(tokens), finish) == (12, "length")


@pytest.mark.parametrize("limit", [1, 4, 19])
async def test_the_limit_is_exact_even_inside_a_burst(pool, limit):
    assert await outcome(pool, repeating(COUNT, limit)) == (encode(COUNT * 3)[:limit], "length")


async def test_any_token_can_be_a_stop_token(pool):
    leg = repeating(COUNT, 30, stop_tokens=encode(" four"))
    assert await outcome(pool, leg) == (encode(" one two three four"), "stop")


async def test_drafts_arrive_as_bursts(pool, engine):
    sizes = [len(burst.tokens) for burst in await bursts_of(pool, repeating(COUNT, 24))]
    assert (max(sizes) == 1) if engine.kind == "llamacpp" else (max(sizes) >= 3)


async def test_characters_that_span_tokens_are_whole(pool):
    phrase = "a🦩b𠮷c,"
    tokens, _ = await outcome(pool, repeating(phrase, 2 * len(encode(phrase))))
    assert small_vocabulary().decode(tokens) == phrase * 2


async def test_a_longer_prompt_continues_where_a_leg_ended(pool):
    first = repeating(COUNT, 5)
    kept, _ = await outcome(pool, first)
    rest, _ = await outcome(pool, replace(first, prompt=[*first.prompt, *kept], max_tokens=3))
    assert kept + rest == encode(COUNT)


async def test_legs_at_once_do_not_mix(pool):
    phrases = [COUNT, " red green blue,", " north south east west,"]
    legs = [outcome(pool, repeating(phrase, 8)) for phrase in phrases]
    assert await asyncio.gather(*legs) == [(encode(each * 3)[:8], "length") for each in phrases]


async def test_a_seed_repeats_a_sample_or_is_refused_by_name(pool, engine):
    leg = Leg(encode(QUESTION), 6, Sampling(temperature=1.5, top_k=20, seed=7))
    first, second = await outcome(pool, leg), await outcome(pool, leg)
    if engine.kind == "sglang" and isinstance(engine, servers.Server):  # which speculates
        assert first[1].param == "seed"
    else:
        assert first == second and first[0]


async def test_logprobs_match_their_tokens_or_are_refused_by_name(pool):
    leg = repeating(COUNT, 6, replace(GREEDY, logprobs=2))
    if "logprobs" in pool.description.unsupported:
        assert (await outcome(pool, leg))[1].param == "logprobs"
        return
    entries = [entry for burst in await bursts_of(pool, leg) for entry in burst.logprobs or ()]
    assert [entry.token for entry in entries] == encode(COUNT)[:6]
    for entry in entries:
        best, second = entry.top
        assert best == (entry.token, entry.logprob) and second[1] <= best[1] <= 0


async def test_a_prompt_is_scored_each_time_or_that_is_refused_by_name(pool, engine):
    if type(engine) is ScriptedEngine:
        pytest.skip("this one has no /v1/completions")
    leg = repeating(COUNT, 3, replace(GREEDY, logprobs=1, prompt_logprobs=True))
    if "prompt_logprobs" in pool.description.unsupported:
        assert "logprobs" in (await outcome(pool, leg))[1].param
        return
    for _ in range(2):  # the second finds the prompt in the cache
        first, *later = bursts = await bursts_of(pool, leg)
        assert [entry.token for entry in first.prompt_logprobs] == leg.prompt[1:]
        last = first.prompt_logprobs[-1]
        assert last.top == [(last.token, last.logprob)]
        assert not any(burst.prompt_logprobs for burst in later)
        scored = [entry.token for burst in bursts for entry in burst.logprobs or ()]
        assert scored == encode(COUNT)[:3]


async def test_a_cached_prefix_is_found_only_under_its_own_salt_or_the_salt_is_refused(pool):
    # Longer than a block of vLLM's on a CPU. SGLang would find even one token of another test's.
    prompt = encode(" spring summer autumn winter," * 30)

    def salted(salt):
        return Leg(prompt, 1, replace(GREEDY, cache_salt=salt))

    if "cache_salt" in pool.description.unsupported:
        assert (await outcome(pool, salted("a")))[1].param == "cache_salt"
        return
    legs = [await bursts_of(pool, salted(salt)) for salt in ("a", "a", "b", "b", None)]
    assert [bool(bursts[-1].cached_tokens) for bursts in legs] == [False, True, False, True, False]


@pytest.mark.parametrize(
    ("field", "value", "holds"),
    [
        ("min_tokens", 20, lambda tokens: len(tokens) > 20),
        ("bad_words", ["Paris"], lambda tokens: "Paris" not in small_vocabulary().decode(tokens)),
        ("priority", -3, lambda tokens: "Paris" in small_vocabulary().decode(tokens)),
    ],
)
async def test_an_extra_field_holds_or_is_refused_by_name(pool, field, value, holds):
    leg = Leg(encode(QUESTION), 22, replace(GREEDY, **{field: value}), encode("<|im_end|>"))
    tokens, ending = await outcome(pool, leg)
    if field in pool.description.unsupported:
        assert ending.param == field
    else:
        assert ending in ("stop", "length") and holds(tokens)


async def test_a_grammar_binds_from_the_first_token_or_is_declared_ignored(pool):
    [marker] = encode("<|im_start|>")
    elements = [{"type": "const_string", "value": FORCED}, {"type": "token", "token": marker}]
    grammar = tag({"type": "sequence", "elements": elements})
    gbnf = f"root ::= {json.dumps(FORCED, ensure_ascii=False)} <[{marker}]>"
    leg = repeating(COUNT, 16, grammar=Grammar(grammar, gbnf=lambda *_: (gbnf, ())))
    tokens, finish = await outcome(pool, leg)
    if pool.description.grammar:
        assert small_vocabulary().decode(tokens[:-2]) == FORCED
        assert (tokens[-2], finish) == (marker, "stop")
    else:
        assert tokens == encode(COUNT * 2)


async def test_a_bad_grammar_is_refused_as_such(pool):
    grammar = Grammar(tag({"type": "nonsense"}), gbnf=lambda *_: ("root ::= nonsense", ()))
    _, ending = await outcome(pool, repeating(COUNT, 1, grammar=grammar))
    if pool.description.grammar:
        assert isinstance(ending, EngineRefused) and ending.fault == "grammar"
    else:
        assert ending == "length"


async def test_an_overlong_prompt_is_refused_as_such(pool):
    _, ending = await outcome(pool, Leg(encode(COUNT) * CONTEXT_LENGTH, 4))
    assert isinstance(ending, EngineRefused) and ending.fault == "context"


async def test_the_end_of_the_context_is_a_length_finish(pool):
    prompt = (encode(COUNT) * CONTEXT_LENGTH)[: CONTEXT_LENGTH - 16]
    tokens, finish = await outcome(pool, Leg(prompt, 100, GREEDY))
    room = pool.description.context_length - len(prompt)
    assert finish == "length" and min(room, 8) <= len(tokens) <= 16


async def test_closing_the_stream_stops_the_engine(pool, engine):
    before = engine.generated
    async with aclosing(pool.generate(repeating(COUNT, LONG))) as stream:
        await anext(stream)
    await until(lambda: engine.active == 0)
    assert engine.generated - before < LONG


async def test_a_wrong_key_is_named_as_the_cause(pool_of, engine):
    pool = await pool_of(engine, api_key="wrong")
    _, ending = await outcome(pool)
    assert isinstance(ending, EngineUnavailable) and "--engine-api-key" in str(ending)
    assert not await pool.healthy()

"""Our GBNF on a real llama-server: xgrammar accepts what it writes, and nothing ends it."""

import asyncio
import random
from dataclasses import replace
from functools import partial

import numpy
import pytest
import xgrammar

from engine_adapter.errors import EngineRefused
from engine_adapter.protocol import Grammar, Leg, Sampling
from gateway.turn.grammar_state import leg_grammar
from parsers.conversation import Requirements
from parsers.position import Position
from parsers.registry import format_of, stop_tokens, turn_grammar
from tests.engine_adapter import models, servers
from tests.engine_adapter.gateways import gateway_for
from tests.engine_adapter.legs import outcome
from tests.parsers.chance import SCALE
from tests.parsers.fitting.families import family
from tests.parsers.grammar.matching import DEGREES, FREE, RING, SURVEY, compiler_for
from tests.parsers.grammar.test_ambiguity import HANGING, ORDINARY
from tests.support import checkpoints, ggufs, turns

pytestmark = [pytest.mark.engines, pytest.mark.anyio]

FAMILIES = {
    "qwen3": ["qwen3"],
    "qwen3_xml": ["qwen3_xml"],
    "harmony": ["harmony"],
    "deepseek_r1": ["deepseek_r1", "deepseek_v3_1"],
    "deepseek_v4": ["deepseek_v4", "deepseek_v3_2", "deepseek_v4_1"],
    **{format: [format] for format in checkpoints.ELSEWHERE},
}
# Its values can begin as a marker does, and are followed by one in some formats.
COMPARE = turns.tool(
    "compare",
    sign={"type": "string", "enum": ["<", "</a", "<|", "≤🦦"]},
    word={"type": "string", "minLength": 2, "maxLength": 3},
)
COMPARE["function"]["parameters"] |= {"required": ["sign", "word"], "additionalProperties": False}
REQUIREMENTS = [
    Requirements(turns.TOOLS, strict=True),
    Requirements(turns.TOOLS, "none"),
    Requirements([COMPARE], "required", parallel=False, strict=True),
    Requirements([SURVEY, RING, FREE], "required", strict=True),
    Requirements(turns.TOOLS, answer_schema=DEGREES, strict=True),
    Requirements(answer_pattern={"regex": r"[<é-ü]{1,3}\d?(\.|\W)"}),
    Requirements(answer_pattern={"grammar": 'root ::= "(" root* ")" | [^()a-z]'}),
]
TEMPTING = [*'<>"{}],:1\né🦦', "</", "\n\n", "name", "</think>", "\n</parameter>\n", '">\n']


@pytest.fixture(scope="module", params=FAMILIES)
def engine(request):
    with servers.llama_cpp(models.wanderer_gguf(request.param), 512) as server:
        yield server, request.param
        assert server.answers()


@pytest.fixture
async def pool(engine, pool_of):
    server, format = engine
    return await pool_of(server, api_key=servers.KEY, vocabulary=checkpoints.vocabulary(format))


def leg_of(format, words, requirements, position, sampling, written=()):
    grammar = leg_grammar(format_of(format).description, words, requirements, position)
    grammar = replace(grammar, already_written=len(written))
    return Leg([*words.encode("Hi"), *written], 40, sampling, stop_tokens(format, words), grammar)


def tempted(words, seed):
    """Sampling that likes some awkward tokens, and some control tokens, as much as any."""
    chance = random.Random(seed)
    tokens = [token for text in chance.sample(TEMPTING, 12) for token in words.encode_text(text)]
    bias = {token: chance.uniform(0, 8) for token in tokens}
    controls = dict.fromkeys(chance.sample(sorted(words.controls), 2), 3)
    return Sampling(seed=seed, logit_bias=bias | controls)


async def walk(pool, format, words, requirements, seed):
    """Have llama.cpp write a turn, perhaps in two legs, and check it. Returns its finish."""
    chance, stops = random.Random(seed), stop_tokens(format, words)
    position = chance.choice([Position.REASONING, Position.ANSWER, chance.choice([*Position])])
    leg, sampling = partial(leg_of, format, words, requirements, position), tempted(words, seed)
    tokens, finish = await outcome(pool, leg(sampling))
    assert finish in ("stop", "length")
    written = tokens[: chance.randrange(len(tokens))]
    if written and chance.random() < 0.3 and "\ufffd" not in words.decode(written):
        rest, finish = await outcome(pool, leg(replace(sampling, seed=0), written))
        assert finish in ("stop", "length")
        tokens = written + rest
    if finish == "stop":  # llama.cpp may end with a token of its own
        tokens[-1] = stops[0]
    # The adapter can only guess the tokens of bytes that are not UTF-8.
    if "\ufffd" not in (text := words.decode(tokens)):
        tag = turn_grammar(format, words, requirements, position)
        matcher = xgrammar.GrammarMatcher(compiler_for(words, stops).compile_structural_tag(tag))
        assert all(map(matcher.accept_token, tokens)), (seed, position, text)
    return finish


async def test_xgrammar_accepts_whatever_llama_cpp_writes(engine, pool):
    formats, words = FAMILIES[engine[1]], checkpoints.vocabulary(engine[1])
    cases = enumerate(REQUIREMENTS * 3 * SCALE)
    walks = (walk(pool, formats[seed % len(formats)], words, each, seed) for seed, each in cases)
    assert (await asyncio.gather(*walks)).count("stop") >= 5


@pytest.mark.parametrize("name", ["mistral_nemo", "minimax_m2", "lfm2", "llama3"])
async def test_it_does_in_formats_that_come_from_templates_too(name, pool_of, tmp_path):
    format, words = family(name).format, family(name).words
    fields = ggufs.fields_of(checkpoints.folder("qwen3"), "qwen2")
    first = min(words.markers.values())
    ordinary = fields["tokenizer.ggml.tokens"][:first]
    names = [f"{each}!" if each in words.markers else each for each in ordinary]  # no two alike
    fields["tokenizer.ggml.tokens"] = [*names, *words.markers]
    fields["tokenizer.ggml.token_type"] = [1] * first + [3] * len(words.markers)
    fields["tokenizer.ggml.eos_token_id"] = stop_tokens(format, words)[0]
    logits = numpy.full(len(words), -30.0)
    logits[family(name).turn("rain", calls=[turns.WEATHER])] = -3
    logits[first:] = 0
    ggufs.write_table(tmp_path / "model.gguf", fields, logits)
    with servers.llama_cpp(tmp_path / "model.gguf", 512) as server:
        pool = await pool_of(server, api_key=servers.KEY, vocabulary=words)
        cases = enumerate(REQUIREMENTS * 2 * SCALE)
        walks = (walk(pool, format, words, each, seed) for seed, each in cases)
        assert "stop" in await asyncio.gather(*walks)


@pytest.mark.parametrize("engine", ["qwen3"], indirect=True)
class TestClientsGrammars:
    """A leg that hangs the server ends in the pool's stall, and fails every test after it."""

    @staticmethod
    def leg(requirements):
        """The longest tokens are the likeliest, since they have the most readings."""
        words = checkpoints.vocabulary("qwen3")
        runs = [words.encode_text(each * 128)[0] for each in " -_.a"]
        sampling = Sampling(seed=1, logit_bias=dict.fromkeys(runs, 20))
        return leg_of("qwen3", words, requirements, Position.ANSWER, sampling)

    @pytest.mark.parametrize("requirements", [each for each, _ in HANGING])
    async def test_an_ambiguous_one_is_refused(self, pool, requirements):
        _, refusal = await outcome(pool, self.leg(requirements))
        assert isinstance(refusal, EngineRefused) and "too ambiguous" in str(refusal)

    @pytest.mark.parametrize("requirements", ORDINARY)
    async def test_an_ordinary_one_runs(self, pool, requirements):
        tokens, finish = await outcome(pool, self.leg(requirements))
        assert tokens and finish in ("stop", "length")

    @pytest.mark.parametrize("name", ["arithmetic", "c", "chess", "japanese", "json", "list"])
    async def test_llama_cpps_own_examples_run(self, pool, name):
        source = servers.installed(f"converter/grammars/{name}.gbnf").read_text()
        leg = self.leg(Requirements(answer_pattern={"grammar": source}))
        tokens, finish = await outcome(pool, leg)
        assert tokens and finish in ("stop", "length")

    def test_bytes_that_it_takes_for_a_character_are_no_success(self, engine):
        """llama.cpp allows E0 as the start of ก, and then reads the overlong E0 83 A9 as é."""
        words = checkpoints.vocabulary("qwen3")
        overlong = [each for each in range(256) if words.piece(each) in b"\xe0\x83\xa9"]
        grammar = 'root ::= "caf" [éก] "\\n"'
        options = {"guided_grammar": grammar, "thinking": False, "temperature": 0}
        with gateway_for(engine[0], checkpoints.folder("qwen3"), None) as service:
            assert service.chat(**options).content in ("café\n", "cafก\n")
            reply = service.chat(logit_bias=dict.fromkeys(overlong, 100), **options)
        assert reply.verdict == "invalid_output" and "\ufffd" in reply.content


def glm_leg(requirements, sampling):
    return leg_of("glm", checkpoints.vocabulary("glm"), requirements, Position.ANSWER, sampling)


@pytest.mark.parametrize("engine", ["glm"], indirect=True)
class TestWhatWouldEndTheServer:
    CHOICE = Requirements(answer_pattern={"choice": ["yes"]})

    @pytest.mark.parametrize(
        "sampling",
        [
            Sampling(temperature=1e-44),
            Sampling(temperature=100, repetition_penalty=1e-44, logit_bias={0: 100}),
            Sampling(top_p=1e-44, min_p=1, top_k=2**31 - 1),
        ],
    )
    async def test_extreme_sampling_keeps_to_the_grammar(self, pool, sampling):
        tokens, _ = await outcome(pool, glm_leg(self.CHOICE, sampling))
        assert checkpoints.vocabulary("glm").decode(tokens[:-1]) == "yes"

    async def test_no_run_of_bytes_does(self, pool):
        """Each leg likes a few bytes that begin or continue a character, and a marker."""
        words = checkpoints.vocabulary("glm")
        tokens = {words.piece(token)[0]: token for token in range(256)}
        firsts = b"\xc0\xc1\xc3\xe0\xe2\xed\xf0\xf4\xf8\xff"
        for seed, requirements in enumerate(REQUIREMENTS * 2 * SCALE):
            chance = random.Random(seed)
            liked = [*chance.sample(firsts, 3), *chance.sample(range(0x80, 0xC0), 6), 0, ord("<")]
            bias = dict.fromkeys([*map(tokens.get, liked), words.markers["</arg_value>"]], 100)
            leg = glm_leg(requirements, Sampling(seed=seed, temperature=10, logit_bias=bias))
            assert (await outcome(pool, leg))[1] in ("stop", "length"), seed

    async def test_ignore_eos_is_refused_under_a_grammar(self, pool):
        leg = glm_leg(self.CHOICE, Sampling(ignore_eos=True))
        _, refusal = await outcome(pool, leg)
        assert isinstance(refusal, EngineRefused) and refusal.param == "ignore_eos"

    async def test_a_marker_is_not_taken_for_the_value_that_it_begins_like(self, pool):
        words = checkpoints.vocabulary("glm")
        sampling = Sampling(temperature=0, logit_bias={words.markers["</arg_value>"]: 50})
        tokens, finish = await outcome(pool, glm_leg(REQUIREMENTS[2], sampling))
        assert finish in ("stop", "length") and "<arg_value></arg_value>" not in words.decode(
            tokens
        )

    async def test_a_grammar_that_cannot_be_read_is_refused_and_not_ignored(self, pool):
        grammar = Grammar("", gbnf=lambda *_: ("root ::= missing", ()))
        _, refusal = await outcome(pool, Leg([1], 5, grammar=grammar))
        assert isinstance(refusal, EngineRefused) and refusal.fault == "grammar"

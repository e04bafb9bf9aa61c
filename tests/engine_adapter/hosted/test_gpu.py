"""The CUDA path. `pytest -m gpu` runs it on a GPU with 20 GB free, and downloads nothing.

Without one, the tests of a large model run on a small one on the CPU. On the meta device, where a
tensor has no values to read, a step shows that it never waits for one.
"""

import json
import logging
import random
import warnings
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import engine_gpu
from engine_adapter.hosted import startup
from engine_adapter.hosted.engine import StepLoop
from engine_adapter.hosted.grammar.constraint import Constraint
from engine_adapter.hosted.model import graphs, trial
from engine_adapter.hosted.model.attention import Geometry
from engine_adapter.hosted.model.batch import Piece
from engine_adapter.hosted.model.layers.operations import PORTABLE
from engine_adapter.hosted.model.model import Model
from engine_adapter.hosted.model.sampler import draw_on_device, sample
from engine_adapter.hosted.options import EngineOptions
from engine_adapter.hosted.scheduling.scheduler import Work
from engine_adapter.hosted.scheduling.sequence import Sequence
from engine_adapter.protocol import Sampling
from tests.engine_adapter.hosted import heads, networks, rig
from tests.engine_adapter.hosted.drafting.test_heads import check_following
from tests.engine_adapter.hosted.model import test_experts
from tests.engine_adapter.hosted.model.test_kernels import CASES, RAGGED, SMALL, check_attention
from tests.engine_adapter.hosted.model.test_model import check_parity

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
ON_CUDA = pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_GPU)])
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "logprobs": 3},
    {"top_p": 0.9, "min_p": 0.01, "logit_bias": {5: 1.0}},
    {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.5},
]
TEXT = random.Random(0).choices(range(networks.SIZE), k=300)
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}


ONE_WORKER = pytest.mark.xdist_group("large")  # each worker would hold 16 GB of its own


@pytest.fixture(
    scope="module", params=["cpu", pytest.param("cuda", marks=[*NEEDS_GPU, ONE_WORKER])]
)
def large(request):
    """The model, and the logits that transformers gave for `TEXT` before it was taken over."""
    network = networks.large_network(request.param)
    expected = network(torch.tensor([TEXT], device=request.param)).logits[0].float()
    return Model(network), expected


def allocated(model, tokens, state_slots):
    """A cache, with graphs where the engine would have them."""
    graphs.capture(model, cache := model.allocate(tokens, state_slots))
    assert bool(model.graphs) == (model.device.type == "cuda")
    return cache


def letters(size):
    return rig.grammar({"type": "regex", "pattern": "[a-z]{200}"}, size=size)


def works_of_every_kind(size):
    works, grammar = [], letters(size)
    for seed, settings in enumerate(SETTINGS * 2):
        sequence = Sequence([1, 2, 3], 99, Sampling(seed=seed, **settings), frozenset(), print)
        works.append(work := Work(sequence, 3, samples=True, drafts=rig.encode("ab")[: seed % 3]))
        if seed >= len(SETTINGS):
            work.masks = Constraint(grammar, frozenset()).masks(work.drafts)
    return works


@ON_CUDA
@pytest.mark.parametrize("case", CASES)
def test_the_kernel_computes_attention_as_it_is_defined(case, device):
    geometry = replace(SMALL, device=torch.device(device), **CASES[case])
    check_attention(trial.triton_kernels(), geometry)


@ON_CUDA
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "shape",
    [(32, 8, 128, None, False), (16, 4, 256, None, False), (64, 8, 64, 128, True)],
    ids=["Qwen3-8B", "Qwen3.5-9B", "gpt-oss"],
)
def test_it_does_so_at_real_sizes_and_passes_its_trial(shape, dtype, device):
    geometry = Geometry(*shape[:3], dtype, torch.device(device), *shape[3:])
    kernels = trial.checked_kernels(geometry, torch.nn.Identity())
    assert kernels is not PORTABLE
    for spans in (RAGGED, [(30000, 5), (4000, 1), (3000, 600)], [(n * 97, 1) for n in range(64)]):
        check_attention(kernels, geometry, spans)
        check_attention(kernels, replace(geometry, window=None), spans)


@ON_CUDA
@pytest.mark.parametrize("dtype", test_experts.TOLERANCES, ids=str)
@pytest.mark.parametrize("kind", test_experts.KINDS)
def test_the_experts_match_transformers(kind, dtype, device):
    for count in (1, 19, 700):
        test_experts.check_experts(trial.triton_kernels(), kind, count, dtype, device)


@ON_CUDA
@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_moe", "qwen3_5_text"])
def test_four_layers_at_a_real_size_follow_the_portable_path(architecture, device, monkeypatch):
    """A prompt in two chunks, then a crowd with drafts from a graph, and never a race.

    Rounding may choose another expert. So both paths are compared with float32, and the kernels
    have to be about as close to it as the portable path is.
    """
    shape = networks.LARGE[architecture] | {"num_hidden_layers": 4, "vocab_size": 4096}
    monkeypatch.setitem(networks.LARGE, architecture, shape)
    dice, logits = random.Random(0), []
    texts = [dice.choices(range(4096), k=700) for _ in range(5)]
    for kernels, widen in ((None, False), (PORTABLE, False), (PORTABLE, True)):
        network = networks.large_network(device, architecture)
        model = Model(network.float() if widen else network, kernels=kernels)
        assert (model.kernels is PORTABLE) == bool(kernels)
        graphs.capture(model, model.allocate(4096, 5))
        assert bool(model.graphs) != bool(kernels)

        def step(state_slots, start, end, drafts=0, model=model):
            return model.forward([
                Piece(texts[n][start : end + drafts], start, end, range(1 + 50 * n, 300), n, 3)
                for n in state_slots
            ])  # fmt: skip

        def turn():
            prompts = [step([n], *span) for n in range(5) for span in ((0, 400), (400, 690))]
            return torch.cat([*prompts, step(range(5), 690, 691, 4), step(range(5), 693, 694, 2)])

        logits.append(turn())
        assert kernels or all(torch.equal(turn(), logits[0]) for _ in range(5)), "a race"
    fast, portable = (1 - torch.cosine_similarity(each, logits[2]) for each in logits[:2])
    assert fast.median() < 1.5 * portable.median() < 0.05
    assert fast.max() < 0.5  # a row that is wrong is off by about 1


def test_bfloat16_logits_follow_transformers_across_a_page_and_a_rollback(large):
    model, expected = large
    blocks = list(range(allocated(model, 512, 1).blocks, 0, -1))
    found = []
    for start, end, drafts in ((0, 250, 0), (250, 251, 12), (251, 252, 0), (252, 300, 3)):
        tokens = TEXT[start:end] + [7] * drafts
        logits = model.forward([Piece(tokens, start, end, blocks, 0, len(tokens))])
        found.append(logits[: end - start])
    assert torch.cosine_similarity(torch.cat(found), expected).min() > 0.98


def test_strict_calls_survive_hostile_drafts_and_preemption(large):
    model, _ = large
    grammar = rig.grammar(rig.schema(CITY), size=model.vocabulary_size)
    drafts = [*rig.encode('{"city":"Oslo"}'), rig.STOP, rig.CALL]
    # A few at a time, or each call could end in one step, before the others need its blocks.
    drafter = rig.Scripted(lambda each: drafts[len(each.tokens) - each.prompt_length :][:4])
    engine = StepLoop(model, allocated(model, 1040, 8), drafter, step_tokens=2048)
    options = {"temperature": 1, "seed": 0, "logit_bias": {0: -100, 1: -100}}  # no white space
    outcomes = [rig.submit(engine, TEXT[n : n + 255], 40, grammar, **options) for n in range(4)]
    rig.drain(engine)
    assert engine.totals.preemptions and engine.totals.accepted_tokens
    for outcome in outcomes:
        assert json.loads(rig.decode(outcome.tokens[:-1]))["city"] in ("Oslo", "Lima")


def test_a_step_waits_for_the_gpu_once(large):
    model, _ = large
    if model.device.type != "cuda":
        pytest.skip("rehearsed on the meta device")
    engine = StepLoop(model, allocated(model, 4096, 8), rig.Scripted(lambda _: rig.encode("abc")))
    grammar = letters(model.vocabulary_size)
    for index, settings in enumerate(SETTINGS * 2):
        held = grammar if index % 2 else None
        rig.submit(engine, TEXT[index:], 150, held, (), **{"temperature": 1, **settings})
    engine.step()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            for _ in range(12):
                engine.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in caught) == 12


@ON_CUDA
@pytest.mark.parametrize("architecture", networks.SHAPES)
def test_every_architecture_matches_transformers(architecture, device):
    model = Model(networks.network(architecture).to(device))
    assert model.kernels is not PORTABLE
    check_parity(model, networks.network(architecture), tolerance=2e-3, allocate=allocated)


@ON_CUDA
@pytest.mark.parametrize("kind", heads.KINDS)
def test_every_head_drafts_what_it_should(kind, device, tmp_path, caplog):
    check_following(heads.build(kind, tmp_path), device=device)
    assert not [each for each in caplog.records if each.name.startswith("burstgate")]


@ON_CUDA
def test_a_request_gets_the_same_logits_whatever_is_beside_it(large, device):
    """The fault of torch's paged kernel: with split keys, one row's attention lands in another."""
    model, _ = large
    if model.device.type != device:
        pytest.skip("the CPU does not split keys")
    allocated(model, 16384, 4)
    dice, pieces = random.Random(0), []
    for state_slot, count in enumerate((3, 1, 6)):
        text, blocks = dice.choices(range(10**5), k=4000 + count), range(1 + state_slot * 300, 1000)
        model.forward([Piece(text[:4000], 0, 4000, [*blocks], state_slot, 0)])
        pieces.append(Piece(text[4000:], 4000, 4001, [*blocks], state_slot, count))
    alone = torch.cat([model.forward([piece]) for piece in pieces])
    together = model.forward(pieces)
    assert torch.cosine_similarity(together, alone).min() > 0.98
    assert all(torch.equal(model.forward(pieces), together) for _ in range(20)), "a race"


@ON_CUDA
def test_the_gpu_draws_what_the_cpu_draws(device):
    size = networks.QWEN3_8B["vocab_size"]
    rows = sum(len(work.drafts) + 1 for work in works_of_every_kind(size))
    logits = 6 * torch.randn(rows, size, generator=torch.Generator().manual_seed(0))
    there, here = (sample(each, works_of_every_kind(size)) for each in (logits.to(device), logits))
    assert [draw.tokens for draw in there] == [draw.tokens for draw in here]


@ON_CUDA
@pytest.mark.parametrize("kind", ["draft", "speculators", "qwen3_5 mtp"])
def test_an_engine_starts_on_the_gpu_and_says_which_paths_it_takes(kind, device, tmp_path, caplog):
    built = heads.build("speculators" if kind == "draft" else kind, tmp_path)
    speculate = f"draft={built.model}" if kind == "draft" else built.speculate
    caplog.set_level(logging.INFO, "burstgate")
    options = EngineOptions(str(built.model), speculate=speculate, kv_tokens=1024)
    with startup.start(options) as hosted:
        assert hosted.engine.model.device.type == device
        assert len(rig.generate(hosted.engine, TEXT, 40, stops=()).tokens) == 40
    assert "in bfloat16, with Triton's paged attention" in caplog.text
    assert "CUDA graphs of up to" in caplog.text
    assert "failed" not in caplog.text


class NoStrayTensors(TorchDispatchMode):
    """CUDA would refuse a host tensor among its own, or wait while it was copied."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        tensors = [each for each in tree_leaves((arguments, options)) if torch.is_tensor(each)]
        assert len({each.device for each in tensors if each.ndim}) <= 1, operator
        return operator(*arguments, **(options or {}))


@pytest.mark.parametrize("architecture", networks.SHAPES)
def test_nothing_before_the_one_transfer_reads_a_value(architecture, kernels, monkeypatch):
    monkeypatch.setattr("triton.JITFunction.run", lambda *_, **__: None)
    model = Model(networks.network(architecture).to("meta", torch.bfloat16), kernels=kernels)
    model.allocate(4096, state_slots=8)
    works = works_of_every_kind(networks.SIZE)
    pieces = [
        Piece([1, 2, 3, *work.drafts], 0, 3, [state_slot + 1], state_slot, len(work.drafts) + 1)
        for state_slot, work in enumerate(works)
    ]
    with NoStrayTensors():
        table = draw_on_device(model.forward(pieces), works)
    assert table.is_meta and len(table) == sum(piece.wanted for piece in pieces)


@pytest.mark.parametrize(
    ("architecture", "billions", "token_kib"),
    [
        ("qwen3", 8.19, 144),
        ("qwen3_moe", 30.53, 96),
        ("qwen3_5_text", 8.95, 32),
        ("gpt_oss", 20.91, 24),
    ],
)
def test_the_large_shapes_are_the_published_ones(architecture, billions, token_kib):
    network = networks.large_network("meta", architecture)
    assert round(network.num_parameters() / 1e9, 2) == billions
    assert Model(network).footprint.token == token_kib << 10


@pytest.mark.parametrize("shape", ["gpt-oss-20b", "Qwen3.5-9B"])
def test_the_benchmark_runs(shape, capsys):
    engine_gpu.run("cpu", engine_gpu.Sizes(steps=2, crowd=2, longest=40), [shape])
    printed = capsys.readouterr().out
    assert "under a strict tool" in printed and "A prompt of 40 tokens" in printed

"""What a CUDA graph needs of a step, shown with no GPU: one size is always the same calls."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from engine_adapter.hosted.model import graphs, runner
from engine_adapter.hosted.model.batch import Piece
from engine_adapter.hosted.model.layers.operations import PORTABLE
from engine_adapter.hosted.model.windows import WIDEST_WINDOW
from tests.engine_adapter.hosted import heads, networks
from tests.engine_adapter.hosted.model.test_model import check_parity

# They differ in all else: sequences, drafts, lengths, split keys, and pages that are new.
ONE = [Piece([5, 6, 7], 3, 4, [1], 0, 3), Piece([8], 16, 17, [2, 3], 1, 1)]
OTHER = [Piece([n], 300 + n, 301 + n, [*range(4, 24)], n, 1) for n in range(7)]

NARROW = {"num_attention_heads": 1, "num_key_value_heads": 1}  # the interpreter is slow
NARROW |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}


class Trace(TorchDispatchMode):
    """Every operator and launch, with all that a graph would freeze of its arguments."""

    def __init__(self, fixed):
        super().__init__()
        self.calls, self._fixed = [], {each.untyped_storage().data_ptr() for each in fixed}

    def note(self, name, *arguments):
        self.calls.append((name, tree_map(self._frozen, arguments)))

    def _frozen(self, value):
        if not torch.is_tensor(value):
            return value
        address = value.data_ptr() if value.untyped_storage().data_ptr() in self._fixed else None
        return value.shape, value.stride(), value.dtype, address

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if not operator.is_view and "empty" not in str(operator):
            self.note(str(operator), arguments, options)
        return operator(*arguments, **(options or {}))


def trace(model, pieces, size):
    for piece in pieces:
        model.zero_context(piece)
    batch = model.prepare(pieces, size)
    with (
        torch.inference_mode(),
        Trace([batch.tokens]) as traced,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(
            "triton.JITFunction.run",
            lambda kernel, *arguments, **options: traced.note(kernel.__name__, arguments, options),
        )
        model.run(batch)
    return traced.calls


@pytest.mark.parametrize("network", [*networks.SHAPES, "tapped model", "head", "MTP layer"])
def test_two_steps_of_one_size_make_identical_calls(kernels, network, tmp_path):
    if network in networks.SHAPES:
        model = networks.model(network, kernels)
        model.allocate(512, 8)
    else:
        kind = "qwen3_5_moe mtp" if network == "MTP layer" else "speculators"
        model, head = heads.build(kind, tmp_path).load(kernels=kernels)
        head.attach(model.allocate(512, 8))
        model = model if network == "tapped model" else head
    first, second, capture = (trace(model, each, 8) for each in (ONE, OTHER, []))
    assert first == second == capture
    names = {name for name, _ in first}
    assert {"attend", "merge", "norm_rows"} <= names
    assert not any("_local_scalar_dense" in name or "lift_fresh" in name for name in names)
    assert first != trace(model, ONE, 16)


@pytest.mark.parametrize(
    ("architecture", "most"), [("gpt_oss", 300), ("qwen3_5_text", 330), ("qwen3_moe", 590)]
)
def test_a_step_of_a_published_shape_is_a_few_launches_for_each_layer(kernels, architecture, most):
    model = networks.Model(networks.large_network("meta", architecture), kernels=kernels)
    model.allocate(512, 8)
    assert len(trace(model, ONE, 8)) <= most


@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_5_text"])
def test_a_step_is_one_upload(kernels, architecture, monkeypatch):
    model, uploads = networks.model(architecture, kernels), []
    model.allocate(512, 8)
    for piece in OTHER:
        model.zero_context(piece)
    from_numpy = torch.from_numpy
    monkeypatch.setattr(torch, "from_numpy", lambda array: uploads.append(1) or from_numpy(array))
    model.prepare(OTHER, 8)
    assert len(uploads) == 1


def test_the_largest_step_fits_the_fixed_buffer(kernels):
    model = networks.model("gpt_oss", kernels, sliding_window=WIDEST_WINDOW)
    cache = model.allocate(2048, state_slots=256)
    pieces = [
        Piece([1, 2], 2046, 2047, [*range(1, 129)], state_slot, 2)
        for state_slot in range(cache.state_slots)
    ]
    assert model.prepare(pieces, runner.LARGEST_PADDED).positions[-1] == 2047


@pytest.mark.parametrize("architecture", ["qwen3", "gpt_oss", "qwen3_5_moe_text"])
def test_padding_changes_no_logit(kernels, architecture):
    def logits(size):
        model = networks.model(architecture, kernels)
        model.allocate(512, 8)
        for piece in ONE:
            model.zero_context(piece)
        with torch.inference_mode():
            return model.run(model.prepare(ONE, size))[:4]

    for size in (4, 16):
        torch.testing.assert_close(logits(size), logits(None), atol=1e-5, rtol=0)


@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_5_text"])
def test_replays_match_transformers_and_prompts_stay_eager(
    kernels, architecture, monkeypatch, caplog
):
    monkeypatch.setattr(graphs, "SIZES", (2, 8, 24))
    model, replayed = networks.model(architecture, kernels, **NARROW), []

    def allocate(model, *arguments):
        graphs.capture(model, cache := model.allocate(*arguments))
        for size, graph in model.graphs.items():
            model.graphs[size] = lambda size=size, graph=graph: replayed.append(size) or graph()
        return cache

    reference = networks.network(architecture, **NARROW)
    check_parity(model, reference, lengths=(9, 2), steps=4, allocate=allocate)
    assert len(set(replayed)) > 1 and "burstgate.engine" not in caplog.text
    assert model.size_for([Piece([1] * 40, 0, 40, [1, 2, 3], 0, 1)]) is None


@pytest.mark.parametrize("kind", ["speculators", "peagle", "qwen3_5 mtp"])
def test_a_head_passes_the_same_trial(kernels, kind, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(graphs, "SIZES", (8,))
    model, head = heads.build(kind, tmp_path, **NARROW).load(kernels=kernels)
    head.attach(cache := model.allocate(128, 2))
    graphs.capture(head, cache)
    assert list(head.graphs) == [8] and not caplog.text


def test_a_graph_that_keeps_a_stale_input_is_dropped_with_a_warning(kernels, monkeypatch, caplog):
    monkeypatch.setattr(graphs, "SIZES", (8,))
    model = networks.model(kernels=kernels, **NARROW)
    prepare = model.prepare

    def with_positions_of_its_own(pieces, size=None):
        batch = prepare(pieces, size)
        return replace(batch, positions=batch.positions.clone())

    model.prepare = with_positions_of_its_own
    graphs.capture(model, model.allocate(128, 2))
    assert not model.graphs
    assert "logits are off" in caplog.text and "half the speed" in caplog.text


def test_the_portable_path_gets_no_graphs():
    model = networks.model(kernels=PORTABLE)
    graphs.capture(model, model.allocate(128, 2))
    assert not model.graphs

"""The experts' kernel and its plain form compute what transformers' experts do."""

from dataclasses import replace

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from engine_adapter.hosted.model.layers.experts import Mxfp4
from engine_adapter.hosted.model.layers.operations import PORTABLE
from engine_adapter.hosted.model.layers.stand_ins import Experts
from tests.engine_adapter.hosted import networks

# Widths that are no multiple of a tile, and a count of experts that is no power of two.
ODD = {"hidden_size": 160, "num_hidden_layers": 1}
BLOCKS = {
    "gpt_oss": ("gpt_oss", {"intermediate_size": 96, "num_local_experts": 3, "swiglu_limit": 2.0}),
    "qwen3_moe": ("qwen3_moe", {"moe_intermediate_size": 40, "num_experts": 5}),
    "normalised": ("qwen3_moe", {"norm_topk_prob": True, "num_experts_per_tok": 3}),
    "a shared expert": ("qwen3_5_moe_text", {"layer_types": ["full_attention"]}),
    "deepseek_v3": ("deepseek_v3", {"first_k_dense_replace": 0}),
}
KINDS = [*BLOCKS, "mxfp4"]
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def random_codes(experts, outputs, inputs):
    """Every code, under scales on both sides of one."""
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    return blocks, torch.randint(118, 130, blocks.shape[:3], dtype=torch.uint8)


def check_experts(kernels, kind, count, dtype=torch.float32, device="cpu"):
    architecture, shape = BLOCKS["gpt_oss" if kind == "mxfp4" else kind]
    block = networks.network(architecture, **ODD, **shape).model.layers[0].mlp
    block = block.to(dtype).float()  # so that both have the same weights
    packed = {}
    for name in ("gate_up_proj", "down_proj") if architecture == "gpt_oss" else ():
        getattr(block.experts, f"{name}_bias").copy_(
            torch.randn_like(getattr(block.experts, f"{name}_bias")).to(dtype)
        )
        if kind == "mxfp4":
            experts, inputs, outputs = getattr(block.experts, name).shape
            codes = random_codes(experts, outputs, inputs)
            getattr(block.experts, name).copy_(convert_moe_packed_tensors(*codes))
            packed |= dict(zip((f"{name}_blocks", f"{name}_scales"), codes, strict=True))
    hidden, residual = torch.randn(2, 1, count, ODD["hidden_size"]).to(dtype).float()
    hidden /= 16 if packed else 1
    expected = block(hidden)
    expected = residual + (expected[0] if isinstance(expected, tuple) else expected)
    scores = Experts(block).scores(hidden[0])  # in 16 bits a near tie would choose another expert

    for name, value in packed.items():
        block.experts.register_buffer(name, value)
    layer = Experts(block.to(device, dtype))
    layer.kernels, layer.scores = kernels, lambda _: scores.to(device)
    batch = type("Batch", (), {"slots": torch.ones(count, dtype=torch.int64, device=device)})
    found = layer(hidden.to(device, dtype), residual.to(device, dtype), batch).cpu()
    error = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert error.max() < TOLERANCES[dtype]


@pytest.mark.parametrize("kind", KINDS)
def test_the_plain_form_matches_transformers(kind):
    check_experts(PORTABLE, kind, 9)


@pytest.mark.parametrize(
    ("kind", "count", "dtype"),
    [
        *((kind, 19, torch.float32) for kind in KINDS),
        *((kind, 1, torch.float16) for kind in ("qwen3_moe", "mxfp4")),
        *((kind, 110, torch.float32) for kind in ("qwen3_moe", "mxfp4")),
    ],
    ids=str,
)
def test_the_kernel_does_too_for_a_step_and_for_a_prompt(kernels, kind, count, dtype):
    check_experts(kernels, kind, count, dtype)


def test_packed_weights_are_exactly_those_that_transformers_widens():
    torch.manual_seed(0)
    codes = random_codes(2, 6, 160)
    expected = convert_moe_packed_tensors(*codes, dtype=torch.float32).mT
    assert torch.equal(torch.stack([Mxfp4(*codes)[expert] for expert in range(2)]), expected)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf, 0.0], ids=["nan", "inf", "a tie"])
def test_padding_and_a_token_with_no_best_experts_leave_the_others_alone(kernels, fault):
    layer = Experts(networks.network("qwen3_moe", num_experts=8).model.layers[0].mlp)
    mixture, (hidden, residual) = replace(layer.mixture, top=1), torch.randn(2, 3, 32)
    scores, slots = torch.eye(8)[[0, 7, 6]], torch.tensor([5, 6, 0])
    expected = PORTABLE.mix(mixture, hidden, scores, slots, residual)
    scores[0], hidden[2] = fault, torch.nan
    found = kernels.mix(mixture, hidden, scores, slots, residual)
    torch.testing.assert_close(found[1], expected[1])
    assert torch.equal(found[2], residual[2]) and not torch.equal(found[1], residual[1])

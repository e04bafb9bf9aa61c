"""Any decoder that transformers has is run rightly, or is refused before its weights are read."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from engine_adapter.hosted.model import parity
from engine_adapter.hosted.model.architecture import Unsupported, read_architecture
from engine_adapter.hosted.model.batch import Piece
from engine_adapter.hosted.model.layers import linear
from tests.engine_adapter.hosted import networks
from tests.engine_adapter.hosted.model.test_model import check_parity

SCALES = {"embedding_multiplier": 12.0, "logits_scaling": 4.0, "residual_multiplier": 0.3}
SCALES["attention_multiplier"] = 0.1
GRANITE_4 = SCALES | {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 32,
    "mamba_n_heads": 4,
}
WINDOWS = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
# Each has something that Llama has not.
RUN = {
    "scales": ("granite", SCALES),
    "granite 4": ("granitemoehybrid", GRANITE_4 | {"position_embedding_type": "rope"}),
    "granite 4 with no RoPE": ("granitemoehybrid", GRANITE_4),
    "a layer with no RoPE": ("smollm3", {"no_rope_layers": [1, 0]}),
    "a window in every layer": ("mistral", {"sliding_window": 20}),
    "a window only in the mask": ("phimoe", {"sliding_window": 20, "num_local_experts": 4}),
    "a RoPE for each kind of layer": ("gemma3_text", WINDOWS | {"head_dim": 16}),
    "a cap on the logits alone": ("gemma2", {"head_dim": 16, "attn_logit_softcapping": None}),
    "learnt positions": ("gpt2", {}),
    "part of each head rotated": ("glm4", {"head_dim": 8}),
    "another activation": ("llama", {"hidden_act": "gelu", "mlp_bias": True}),
    "queries scaled by position": (
        "ministral3",
        {
            "head_dim": 8,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 32.0,
                "original_max_position_embeddings": 64,
                "llama_4_scaling_beta": 0.5,
            },
        },
    ),
}
REFUSED = {
    "'softcap'": ("gemma2", {}),
    "neither causal nor a sliding window": ("llama4_text", {"attention_chunk_size": 1024}),
    "neither causal": ("llama", {"is_causal": False}),
    "convolutional": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "recurrent layers other than": ("qwen3_next", {}),
    "counts positions by itself": ("bart", {}),
    "attend more than once": ("diffllama", {}),
}


def configuration(architecture, changes):
    shape = networks.COMMON | {"vocab_size": networks.SIZE} | changes
    return AutoConfig.for_model(architecture, **shape)


def network(architecture, changes, dtype=torch.float32):
    torch.manual_seed(0)
    built = AutoModelForCausalLM.from_config(configuration(architecture, changes), dtype=dtype)
    return built.eval().requires_grad_(False)


@pytest.mark.parametrize("case", RUN)
def test_it_passes_the_check_at_start_and_matches_transformers(case):
    reference = network(*RUN[case])
    model = parity.checked_model(copy.deepcopy(reference), networks.SIZE)
    check_parity(model, reference, steps=4)


@pytest.mark.parametrize("reason", REFUSED)
def test_what_a_paged_cache_would_get_wrong_is_refused_from_the_configuration(reason):
    with pytest.raises(Unsupported, match=reason):
        read_architecture(configuration(*REFUSED[reason]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_layer_that_mixes_tokens_outside_attention_fails_the_check_at_start(dtype):
    assert parity.checked_model(network("phi3", {}, dtype), networks.SIZE)
    odd = network("phi3", {}, dtype)
    odd.model.embed_tokens.register_forward_hook(lambda _, __, states: states.cumsum(dim=1))
    with pytest.raises(Unsupported, match="whose logits it gets wrong"):
        parity.checked_model(odd, networks.SIZE)


@pytest.mark.skipif(not linear.cpu_has_int8(), reason="this CPU has no VNNI")
def test_int8_is_close_with_outliers_and_no_request_changes_anothers_logits(monkeypatch):
    monkeypatch.setattr(linear, "_SMALL", 0)
    monkeypatch.setattr(linear, "_ROUNDED_AT_ONCE", 50)
    torch.manual_seed(0)
    plain, hidden = torch.nn.Linear(256, 120).requires_grad_(False), torch.randn(1, 5, 256)
    plain.weight[:, 0], hidden[..., 0] = 0, 300  # as real states have, in a few channels
    (packed := linear.Linear.of(plain)).pack(int8=True)
    assert packed.weight.dtype == torch.int8
    assert (packed(hidden) - plain(hidden)).norm() < 0.01 * plain(hidden).norm()

    model = parity.checked_model(network("qwen2", {}), networks.SIZE, int8=True)
    model.allocate(64, 2)
    first, second = Piece([1, 2, 3], 0, 3, [1], 0, 3), Piece([9] * 7, 0, 7, [2], 1, 0)
    torch.testing.assert_close(model.forward([first]), model.forward([first, second]))

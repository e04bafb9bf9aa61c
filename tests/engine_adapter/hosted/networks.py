"""Tiny networks with random weights, one for each architecture that the engine runs."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from engine_adapter.hosted.model import loading
from engine_adapter.hosted.model.model import Model

SIZE = 96

COMMON = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,  # large enough that a wrong mask shows in the logits
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
SHAPES = {
    "llama": {"rope_parameters": _LLAMA3_ROPE},
    "qwen2": {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "qwen3_moe": {"head_dim": 16, **_EXPERTS},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": {**_HYBRID, **_EXPERTS, "shared_expert_intermediate_size": 16},
    "gpt_oss": {
        "head_dim": 16,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 12,
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "n_group": 2,
        "topk_group": 1,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 8,
        "v_head_dim": 8,
    },
}
QWEN3_8B = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "tie_word_embeddings": False,
}
QWEN3_5_9B = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "max_position_embeddings": 262144,
}
GPT_OSS_20B = {"num_hidden_layers": 24, "num_local_experts": 32}
QWEN3_30B_A3B = QWEN3_8B | {
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
LARGE = {
    "qwen3": QWEN3_8B,
    "qwen3_moe": QWEN3_30B_A3B,
    "qwen3_5_text": QWEN3_5_9B,
    "gpt_oss": GPT_OSS_20B,
}
# What stands in for Qwen3-8B where the GPU's tests and benchmark are rehearsed on a CPU.
UNDERSTUDY = QWEN3_8B | {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "initializer_range": 0.15,
}


def configuration(architecture, size=SIZE, **changes):
    shape = {**COMMON, **SHAPES[architecture], "vocab_size": size, **changes}
    return AutoConfig.for_model(architecture, **shape)


def network(architecture="qwen3", size=SIZE, seed=0, **changes):
    """transformers' own model, with eager attention. The same arguments give the same weights."""
    torch.manual_seed(seed)
    built = AutoModelForCausalLM.from_config(
        configuration(architecture, size, **changes), attn_implementation="eager"
    )
    built.eval().requires_grad_(False)
    for name, weight in built.named_parameters():
        if name.endswith("A_log"):
            weight.fill_(-3)  # a slow decay, so that the recurrent state remembers
        elif weight.ndim == 1:  # norms, biases and sinks all start at values that hide mistakes
            weight += 0.2 * torch.randn_like(weight)
    return built


def model(architecture="qwen3", kernels=None, **arguments):
    return Model(network(architecture, **arguments), kernels=kernels)


def large_network(device, architecture="qwen3", size=512):
    """A published shape with random weights in bfloat16, and gpt-oss's experts in MXFP4.

    On a CPU it is a small one, with `size` tokens.
    """
    torch.manual_seed(0)
    if device != "cpu":
        config = AutoConfig.for_model(architecture, **LARGE[architecture])
    elif architecture == "qwen3":
        config = AutoConfig.for_model(architecture, **UNDERSTUDY | {"vocab_size": size})
    else:
        config = configuration(architecture, size)
    if architecture == "gpt_oss" and device != "meta":
        return packed_network(config, device, torch.bfloat16)
    with torch.device(device):
        built = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return built.eval().requires_grad_(False)


def packed_network(config, device, dtype):
    built, weights = loading.packed_skeleton(config, device, dtype), {}
    for name, like in built.state_dict().items():
        weights[name] = weight = torch.empty(like.shape, dtype=like.dtype, device=device)
        if weight.is_floating_point():
            weight.normal_("norm" in name, config.initializer_range)
        else:
            weight.random_(*((118, 122) if name.endswith("scales") else (0, 256)))
    built.load_state_dict(weights, assign=True)
    return built.eval().requires_grad_(False)

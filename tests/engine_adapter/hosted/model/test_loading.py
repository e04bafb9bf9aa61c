"""Checkpoints load in the layouts that their makers publish, or are refused in one line."""

import json
import shutil
import socket

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from engine_adapter.errors import StartupError
from engine_adapter.hosted import startup
from engine_adapter.hosted.model import loading
from engine_adapter.hosted.model.model import Model
from engine_adapter.hosted.options import EngineOptions
from engine_adapter.hosted.server.server import serve
from tests.engine_adapter.hosted import networks, rig
from tests.engine_adapter.hosted.model.test_model import check_parity

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def publish(network, folder):
    network.save_pretrained(folder)
    rig.tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def load(folder, dtype=torch.float32):
    checkpoint = loading.open_model(str(folder))
    return Model(loading.load_network(checkpoint, torch.device("cpu"), dtype))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("architecture", networks.SHAPES)
def test_a_saved_checkpoint_loads_and_runs_in_both_precisions(architecture, tmp_path):
    folder = publish(networks.network(architecture), tmp_path)
    check_parity(load(folder), networks.network(architecture), steps=3)
    half = load(folder, torch.bfloat16)
    engine = rig.StepLoop(half, half.allocate(256, 2), rig.Scripted(lambda _: [1, 2]))
    assert rig.generate(engine, range(70), 4, stops=()).finish == "length"


@pytest.mark.parametrize("architecture", ["qwen3_5", "qwen3_5_moe"])
def test_qwen3_5_loads_from_its_multimodal_checkpoint(architecture, tmp_path):
    text = networks.network(f"{architecture}_text", tie_word_embeddings=True, eos_token_id=rig.STOP)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = AutoConfig.for_model(
        architecture,
        text_config=text.config.to_dict(),
        vision_config={**vision, "out_hidden_size": 32},
        tie_word_embeddings=True,
    )
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    folder = publish(whole, tmp_path)
    (folder / "generation_config.json").unlink()  # the small Qwen3.5 models have none
    assert "model.language_model.norm.weight" in load_file(folder / "model.safetensors")
    assert loading.open_model(str(folder)).eos == {rig.STOP}
    check_parity(load(folder), text, steps=3)


def test_gpt_oss_loads_from_mxfp4(tmp_path):
    reference = networks.network("gpt_oss")
    weights = load_file(publish(reference, tmp_path) / "model.safetensors")
    for name, weight in reference.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = weight.shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
            weight.copy_((FP4[codes.long()] / 16).flatten(2).transpose(1, 2))
            del weights[name]
            weights[f"{name}_blocks"] = codes[..., 0::2] | codes[..., 1::2] << 4
            weights[f"{name}_scales"] = torch.full(codes.shape[:3], 127 - 4, dtype=torch.uint8)
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    edit_config(
        tmp_path, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": kept}
    )
    check_parity(load(tmp_path), reference, steps=3)

    packed = loading.load_packed(loading.open_model(str(tmp_path)), "cpu", torch.float32)
    check_parity(Model(packed), reference, steps=3)  # as a GPU holds it
    del weights["model.layers.1.mlp.experts.down_proj_scales"]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(StartupError, match="lacks 1 weights"):
        loading.load_packed(loading.open_model(str(tmp_path)), "cpu", torch.float32)


def test_weights_that_no_layer_uses_are_not_dropped(tiny_folder, tmp_path):
    """A checkpoint in per-tensor FP8 has such scales, and is garbage without them."""
    path = shutil.copytree(tiny_folder, tmp_path / "model") / "model.safetensors"
    weights = {name: value.clone() for name, value in load_file(path).items()}
    inside = "0.self_attn.rotary_emb.cos_cached", "0.self_attn.k_scale", "3.mlp.up_proj.weight"
    names = "v_head.summary.weight", *(f"model.layers.{each}" for each in inside)
    harmless = {name: torch.ones(8) for name in names}
    save_file(weights | harmless, path, {"format": "pt"})
    assert load(path.parent)
    scale = "model.layers.0.mlp.up_proj.weight_scale"
    save_file(weights | {scale: torch.ones(1)}, path, {"format": "pt"})
    assert scale in refusal(path.parent)
    edit_config(
        path.parent, quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]}
    )
    assert "--engine vllm" in refusal(path.parent)


def test_deepseek_loads_from_block_scaled_fp8(tmp_path):
    weights = load_file(publish(networks.network("deepseek_v3"), tmp_path) / "model.safetensors")
    scaled = [name for name in weights if "_proj" in name]
    rounded = {name: (weights[name] * 4).to(torch.float8_e4m3fn) for name in scaled}
    plain = weights | {name: value.float() / 4 for name, value in rounded.items()}
    save_file(plain, tmp_path / "model.safetensors", {"format": "pt"})
    reference = networks.AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    reference = reference.to(torch.float64).to(torch.float32)  # a copy: the file is about to change
    for name, value in rounded.items():
        weights[name] = value
        weights[f"{name}_scale_inv"] = torch.full([side // 8 for side in value.shape], 0.25)
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]})
    check_parity(load(tmp_path), reference, steps=3)


@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_moe", "llama"])
def test_what_a_fine_tune_asked_for_in_training_is_left_out(architecture, tmp_path):
    folder = publish(networks.network(architecture), tmp_path)
    edit_config(folder, output_router_logits=True, output_hidden_states=True, return_dict=False)
    with startup.start(EngineOptions(str(folder), dtype="float32", kv_tokens=64)) as hosted:
        check_parity(hosted.engine.model, networks.network(architecture), steps=2)


def test_a_model_that_overflows_in_float16_is_told_to_use_another_type(tmp_path):
    network = networks.network()
    network.model.embed_tokens.weight *= 1e6
    assert "--dtype float32" in refusal(publish(network, tmp_path), dtype="float16")


def test_yarn_lengthens_the_context():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    assert networks.model(rope_parameters={**yarn, "rope_theta": 1e6}).context_length == 8192


def test_an_engine_starts_with_a_draft_model_and_sizes_its_own_cache(tiny_folder):
    options = EngineOptions(str(tiny_folder), device="cpu", speculate=f"draft={tiny_folder}")
    with startup.start(options) as hosted:
        assert hosted.engine.max_length == 2048
        outcome = rig.generate(hosted.engine, [1, 2], 200, stops=(), temperature=5)
    assert max(outcome.tokens) < networks.SIZE  # the rows beyond are no tokens


def refusal(model, **options):
    with pytest.raises(StartupError) as caught:
        serve(EngineOptions(str(model), **{"port": 0, **options}))
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"speculate": "eagle"}, "--speculate"),
        ({"speculate": "draft="}, "--speculate"),
        ({"speculate": "draft=./missing"}, "./missing"),
        ({"device": "tpu"}, "--device"),
        ({"device": "cuda:99"}, "--device"),
        ({"dtype": "int4"}, "--dtype"),
        ({"quantize": "int4"}, "--quantize"),
        ({"quantize": "int8", "dtype": "float16"}, "--quantize"),
        ({"draft_tokens": 33}, "--draft-tokens"),
        ({"kv_tokens": 0}, "--kv-tokens"),
        ({"kv_tokens": 10**13}, "MiB is free"),
        ({"port": 70000}, "port 70000"),
    ],
    ids=str,
)
def test_a_bad_option_is_named(tiny_folder, options, expected):
    assert expected in refusal(tiny_folder, **options)


def test_a_port_in_use_is_named(tiny_folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in refusal(tiny_folder, port=taken.getsockname()[1])


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "not_in_transformers"},
        {"model_type": "gemma2", "sliding_window": 64},
        {"model_type": "mistral3"},
        {"attn_temperature_tuning": True},
        {"quantization_config": {"quant_algo": "NVFP4"}},
        {"layer_types": ["full_attention", "conv"]},
        {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}},
        {"quantization_config": {"quant_method": "awq"}},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    ],
    ids=str,
)
def test_a_model_that_the_engine_does_not_run_is_pointed_to_vllm(tiny_folder, tmp_path, changes):
    edit_config(shutil.copytree(tiny_folder, tmp_path / "model"), **changes)
    assert "--engine vllm" in refusal(tmp_path / "model")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("damage", ["missing", "garbled"])
def test_a_damaged_checkpoint_is_refused(tiny_folder, tmp_path, name, damage):
    path = shutil.copytree(tiny_folder, tmp_path / "model") / name
    path.unlink() if damage == "missing" else path.write_text("{ not what it should be")
    assert str(tmp_path) in refusal(tmp_path / "model")


def test_missing_weights_are_not_filled_with_noise(tiny_folder, tmp_path):
    path = shutil.copytree(tiny_folder, tmp_path / "model") / "model.safetensors"
    weights = {name: value.clone() for name, value in load_file(path).items() if "mlp" not in name}
    save_file(weights, path, {"format": "pt"})
    assert "lacks 6 weights" in refusal(tmp_path / "model")


def test_a_draft_model_with_another_vocabulary_is_refused(tiny_folder, tmp_path):
    path = shutil.copytree(tiny_folder, tmp_path / "draft") / "tokenizer.json"
    path.write_text(path.read_text().replace('"z"', '"~"'))
    assert "vocabulary" in refusal(tiny_folder, speculate=f"draft={tmp_path / 'draft'}")

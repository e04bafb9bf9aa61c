"""Heads load as they are published, or are refused in one line."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from engine_adapter.hosted import startup
from engine_adapter.hosted.options import EngineOptions
from tests.engine_adapter.hosted import heads, networks, rig
from tests.engine_adapter.hosted.model.test_loading import refusal

PROMPT = [*range(20)]


def check_chain(built):
    engine = built.engine(lambda source: heads.Insistent(source, 3))
    outcome = rig.submit(engine, PROMPT, 9, stops=())
    engine.step()
    [chain] = engine.drafter.propose([outcome.sequence], 1).values()
    assert chain == built.chain(outcome.sequence.tokens, 3).argmax(dim=-1).tolist()


def first_chain(built):
    engine = built.engine(lambda source: heads.Insistent(source, 8))
    outcome = rig.submit(engine, PROMPT, 20, stops=())
    engine.step()
    return engine.drafter.propose([outcome.sequence], 1)[outcome.sequence]


def edit_weights(folder, change):
    weights = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", heads.MAIN_KINDS)
def test_an_engine_starts_with_a_head(kind, dtype, tmp_path):
    built = heads.build(kind, tmp_path)
    options = EngineOptions(
        str(built.model), device="cpu", dtype=dtype, speculate=built.speculate, kv_tokens=256
    )
    with startup.start(options) as hosted:
        hosted.engine.drafter = heads.Insistent(hosted.engine.drafter._source)
        assert len(rig.generate(hosted.engine, PROMPT, 20, stops=()).tokens) == 20
        assert hosted.engine.totals.drafted_tokens > 20


def test_a_head_in_torchs_own_format_with_a_config_saved_on_windows_loads(tmp_path):
    built, folder = heads.build("original", tmp_path), tmp_path / "head"
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-8-sig")
    check_chain(built)


def test_a_quantization_config_of_null_is_none(tmp_path):
    built = heads.build("original", tmp_path)
    for folder in (built.model, tmp_path / "head"):
        heads.edit_config(folder, quantization_config=None)
    check_chain(built)


@pytest.mark.parametrize("rows", [networks.SIZE, 512])
def test_a_head_with_no_lm_head_takes_the_models(tmp_path, rows):
    """NVIDIA's heads for gpt-oss have none. A model's rows may go on past its tokens."""
    built, folder = heads.build("original", tmp_path, size=rows), tmp_path / "head"
    tied = load_file(built.model / "model.safetensors")["model.embed_tokens.weight"]
    heads.edit_config(folder, draft_vocab_size=None, vocab_size=networks.SIZE)
    edit_weights(folder, lambda weights: weights.update({"lm_head.weight": tied[: networks.SIZE]}))
    expected = first_chain(built)
    edit_weights(folder, lambda weights: [weights.pop(n) for n in ("lm_head.weight", "d2t", "t2d")])
    assert first_chain(built) == expected


@pytest.mark.parametrize("kind", ["qwen3_5 mtp", "qwen3_5_moe mtp"])
def test_qwen3_5s_layer_loads_from_its_multimodal_checkpoint(kind, tmp_path):
    built, text = heads.build(kind, tmp_path), networks.network(heads.MTPS[kind])
    layer = {
        n: w.clone() for n, w in load_file(built.model / "model.safetensors").items() if "mtp" in n
    }
    config = AutoConfig.for_model(
        heads.MTPS[kind].removesuffix("_text"),
        text_config=text.config.to_dict() | {"mtp_num_hidden_layers": 1},
        vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2},
    )
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(built.model)
    edit_weights(built.model, lambda weights: weights.update(layer))
    check_chain(built)


def test_qwen3_5s_layer_loads_with_its_experts_stacked(tmp_path):
    def stack(weights):
        def stacked(part):
            return torch.stack([weights.pop(f"{experts}.{n}.{part}_proj.weight") for n in range(4)])

        weights[f"{experts}.gate_up_proj"] = torch.cat((stacked("gate"), stacked("up")), dim=1)
        weights[f"{experts}.down_proj"] = stacked("down")

    built, experts = heads.build("qwen3_5_moe mtp", tmp_path), "mtp.layers.0.mlp.experts"
    edit_weights(built.model, stack)
    check_chain(built)


def test_deepseeks_layer_loads_from_block_scaled_fp8(tmp_path):
    def rounded(weights):
        for name in [name for name in weights if "_proj" in name and "eh_proj" not in name]:
            yield name, (weights[name] * 4).to(torch.float8_e4m3fn)

    def quantise(weights):
        for name, value in rounded(weights):
            weights[name] = value
            weights[f"{name}_scale_inv"] = torch.full([side // 8 for side in value.shape], 0.25)

    built = heads.build("deepseek mtp", tmp_path)
    edit_weights(built.model, lambda w: w.update({n: x.float() / 4 for n, x in rounded(w)}))
    expected = first_chain(built)
    edit_weights(built.model, quantise)
    fp8 = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    heads.edit_config(built.model, quantization_config=fp8)
    assert first_chain(built) == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"hidden_size": 64}, "for another model: it takes states 64 wide"),
        ({"vocab_size": 200}, "for another model: it takes 200 tokens"),
        ({"vocab_size": 80}, "for another model: it takes 80 tokens"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 18, 33]}, "layers [2, 18, 33]"),
        ({"eagle_aux_hidden_state_layer_ids": "2,4,5"}, "as an EAGLE-3 head"),
        ({"partial_rotary_factor": 2.0}, "would turn 32 of 16"),
        ({"model_type": "deepseek_v3"}, "'deepseek_v3'"),
        ({"speculators_model_type": "dflash"}, "'dflash'"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantised"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "EAGLE-1"),
    ],
    ids=str,
)
def test_a_head_for_another_model_is_refused_before_any_weights_are_read(
    tmp_path, changes, expected
):
    built = heads.build("original", tmp_path)
    heads.edit_config(tmp_path / "head", **changes)
    for path in tmp_path.glob("*/*.safetensors"):
        path.unlink()
    assert expected in refusal(built.model, speculate=built.speculate)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda weights: weights.pop("fc.weight"), "lacks the weight fc.weight"),
        (lambda weights: weights.pop("lm_head.weight"), "lacks the weight lm_head.weight"),
        (lambda weights: weights.pop("d2t"), "lacks the weight d2t"),
        (lambda weights: weights.pop("mask_hidden"), "lacks the weight mask_hidden"),
        (lambda weights: weights["d2t"].add_(50), "outside its vocabulary"),
        (lambda weights: weights.update({"fc.weight": torch.ones(32, 64)}), "is [32, 64]"),
        (lambda weights: weights.update({"mask_hidden": torch.ones(32)}), "mask_hidden is [32]"),
        (lambda weights: weights.update({"gate.weight": torch.ones(1)}), "such as gate.weight"),
    ],
)
def test_a_head_with_the_wrong_weights_is_refused(tmp_path, change, expected):
    built = heads.build("peagle", tmp_path)
    edit_weights(tmp_path / "head", change)
    assert expected in refusal(built.model, speculate=built.speculate)


def test_a_whole_model_is_no_head_and_a_head_is_no_draft_model(tmp_path):
    built = heads.build("speculators", tmp_path)
    assert "use draft=MODEL" in refusal(built.model, speculate=f"eagle={built.model}")
    assert "eagle=" in refusal(built.model, speculate=f"draft={tmp_path / 'head'}")


def test_a_heads_file_is_not_its_folder(tiny_folder):
    assert "is a file" in refusal(tiny_folder, speculate=f"eagle={tiny_folder}/model.safetensors")


def test_a_checkpoint_with_no_mtp_layer_is_refused(tiny_folder):
    assert "has no MTP layer" in refusal(tiny_folder, speculate="mtp")


@pytest.mark.parametrize("kind", ["qwen3_5 mtp", "deepseek mtp"])
@pytest.mark.parametrize("lost", ["all", "one"])
def test_a_fine_tune_that_dropped_its_mtp_weights_is_refused(tmp_path, kind, lost):
    def drop(weights):
        own = sorted(name for name in weights if name.startswith(("mtp.", "model.layers.2.")))
        own = [name for name in own if kind == "deepseek mtp" or name.startswith("mtp.")]
        for name in own if lost == "all" else [name for name in own if "o_proj" in name]:
            del weights[name]

    built = heads.build(kind, tmp_path)
    edit_weights(built.model, drop)
    line = refusal(built.model, speculate="mtp")
    assert "MTP layer" in line and "lacks" in line

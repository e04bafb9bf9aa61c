import pytest

from parsers.registry import detect_format
from tests.parsers.prompts.samples import TEMPLATES, vocabulary_of
from tests.support.checkpoints import template, vocabulary

DISTILL_MARKERS = {
    "<｜begin▁of▁sentence｜>",
    "<｜User｜>",
    "<｜Assistant｜>",
    "<think>",
    "</think>",
}


@pytest.mark.parametrize(("name", "format"), TEMPLATES.items())
def test_every_makers_template_gives_its_format(name, format):
    assert detect_format(template(name), vocabulary_of(name).markers) == format


@pytest.mark.parametrize(
    ("name", "model_type", "inherited"),
    [
        ("deepseek_r1_distill", "qwen2", {"<tool_call>", "</tool_call>", "<|fim_prefix|>"}),
        ("deepseek_r1_distill_v2", "llama", {"<|start_header_id|>", "<|eot_id|>"}),
        ("deepseekv3_v2", "qwen3", {"<|im_start|>", "<tool_call>", "</tool_call>"}),
    ],
)
def test_a_distill_speaks_as_r1_whatever_it_was_made_from(name, model_type, inherited):
    assert detect_format(template(name), DISTILL_MARKERS | inherited, model_type) == "deepseek_r1"


def test_the_template_outranks_the_architecture():
    markers = vocabulary("deepseek_v3_1").markers
    assert detect_format(template("deepseekv3_v6"), markers, "deepseek_v32") == "deepseek_v3_1"


@pytest.mark.parametrize(
    ("format", "model_type"),
    [
        ("harmony", "gpt_oss"),
        ("qwen3", "qwen3_moe"),
        ("qwen3_xml", "qwen3_5_moe_text"),
        ("deepseek_v3_2", "deepseek_v32"),
        ("deepseek_v4", "deepseek_v4"),
        ("deepseek_v4_1", "deepseek_v41_text"),
    ],
)
def test_with_no_template_the_architecture_decides(format, model_type):
    assert detect_format(None, vocabulary(format).markers, model_type) == format


def test_r1_and_v3_1_are_not_guessed_at():
    assert detect_format(None, vocabulary("deepseek_r1").markers, "deepseek_v3") is None


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think"])
def test_qwens_calls_are_known_without_chatml(name):
    source = template(name).replace("<|im_start|>", "<|role|>")
    assert detect_format(source, {"<|role|>"}) == TEMPLATES[name]


@pytest.mark.parametrize(
    "name", ["llama3_1", "gemma3", "glm4moe", "laguna", "lfm2_2_5", "olmo3_instruct"]
)
def test_another_family_is_not_taken_for_qwen_even_with_its_markers(name):
    assert detect_format(template(name), vocabulary("qwen3").markers) is None

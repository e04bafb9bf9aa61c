"""Weightless checkpoints of every format, with the real vocabularies and the makers' templates.

The Hub may refuse these models to a test machine, so the files come from PyPI's packages.
"""

import functools
import json
from dataclasses import dataclass, field
from pathlib import Path

from tests.support import vocabularies
from tests.support.packages import cached, template

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
CONTEXT_LENGTH = 32768


@dataclass(frozen=True)
class _Family:
    stops: tuple[str, ...]
    bos: str | None = None
    sampling: dict = field(default_factory=dict)


_GPT_OSS = _Family(("<|return|>", "<|endoftext|>", "<|call|>"))
_QWEN = _Family(
    ("<|im_end|>", "<|endoftext|>"), sampling={"temperature": 0.6, "top_p": 0.95, "top_k": 20}
)
_DEEPSEEK = _Family(("<｜end▁of▁sentence｜>",), bos="<｜begin▁of▁sentence｜>")
_GLM = _Family(("<|endoftext|>", "<|user|>", "<|observation|>"))
_GEMMA = _Family(("<eos>", "<turn|>", "<|tool_response>"), bos="<bos>")
_KIMI = _Family(("[EOS]", "<|im_end|>"), bos="[BOS]")

# The vocabularies of V3.2 and V4.1 are not on PyPI. V4's stands in for them.
_RECIPES = {
    "harmony": (_GPT_OSS, vocabularies.gpt_oss, "gpt_oss", "gptoss"),
    "qwen3": (_QWEN, vocabularies.qwen3, "qwen3", "qwen3"),
    "qwen3_xml": (_QWEN, vocabularies.qwen3_5, "qwen3_5", "qwen3_5_think"),
    "deepseek_r1": (_DEEPSEEK, vocabularies.deepseek_v3, "deepseek_v3", "deepseekv3"),
    "deepseek_v3_1": (_DEEPSEEK, vocabularies.deepseek_v3, "deepseek_v3", "deepseekv3_v5"),
    "deepseek_v3_2": (_DEEPSEEK, vocabularies.deepseek_v4, "deepseek_v32", None),
    "deepseek_v4": (_DEEPSEEK, vocabularies.deepseek_v4, "deepseek_v4", None),
    "deepseek_v4_1": (_DEEPSEEK, vocabularies.deepseek_v4, "deepseek_v41", None),
    "glm": (_GLM, vocabularies.glm, "glm4_moe", "glm4_7"),
    "gemma4": (_GEMMA, vocabularies.gemma, "gemma4", "gemma4_v10"),
    "kimi_k2": (_KIMI, None, "kimi_k2", "kimi_k2_thinking"),
}
FORMATS = tuple(_RECIPES)
# The families that have no built-in prompt, and that no test runs on the hosted engine.
ELSEWHERE = ("glm", "gemma4", "kimi_k2")


def folder(format: str) -> Path:
    """A checkpoint folder of this format, with everything but weights. Do not write to it."""
    family, build_tokenizer, model_type, template_name = _RECIPES[format]

    def fill(into):
        if build_tokenizer:
            (into / "tokenizer.json").write_text(tokenizer := build_tokenizer(), encoding="utf-8")
            added = {each["id"]: each["content"] for each in json.loads(tokenizer)["added_tokens"]}
            described = {"tokenizer_class": "PreTrainedTokenizerFast"}
        else:
            table = vocabularies.rank_table("kimi_k2", vocabularies.KIMI_RANKS)
            (into / "tiktoken.model").write_bytes(table)
            added = vocabularies.kimi_markers()
            described = {
                "tokenizer_class": "TikTokenTokenizer",
                "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
                "added_tokens_decoder": {at: {"content": text} for at, text in added.items()},
            }
        ids = {text: token for token, text in added.items()}
        files = {
            "config.json": {"model_type": model_type, "max_position_embeddings": CONTEXT_LENGTH},
            "tokenizer_config.json": {
                **described,
                "bos_token": family.bos,
                "eos_token": family.stops[0],
            },
            "generation_config.json": {
                "eos_token_id": [ids[stop] for stop in family.stops],
                **family.sampling,
            },
        }
        if template_name:
            files["chat_template.jinja"] = template(template_name)
        for name, value in files.items():
            text = value if isinstance(value, str) else json.dumps(value, indent=2)
            (into / name).write_text(text, encoding="utf-8")

    return cached(f"checkpoints-1/{format}", fill)


def vocabulary(format: str):
    """Formats that share a tokenizer share this too, since loading one takes a second or two."""
    tokenizer = _RECIPES[format][1]
    return _vocabulary(next(each for each in FORMATS if _RECIPES[each][1] is tokenizer))


@functools.cache
def _vocabulary(format: str):
    return load_vocabulary(format)


def load_vocabulary(format: str):
    from gateway.models.checkpoint import load_checkpoint
    from parsers.vocabulary import Vocabulary

    if (path := folder(format) / "tokenizer.json").exists():
        return Vocabulary.from_file(path)
    return load_checkpoint(str(folder(format))).vocabulary

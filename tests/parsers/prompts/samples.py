"""Writers for every kind of checkpoint, and the conversations that they are tested on."""

import functools
import json
from pathlib import Path

from huggingface_hub import hf_hub_download

from parsers.conversation import Message, PastCall
from parsers.registry import prompt_writer
from parsers.vocabulary import Vocabulary
from tests.support import checkpoints
from tests.support.turns import WEATHER, WRITE

# A template's name in trl, and the format of the checkpoints that ship it.
TEMPLATES = {
    "qwen3": "qwen3",
    "qwen3_thinking_2507": "qwen3",
    "qwen3_instruct_2507": "qwen3",
    "qwen2_5": "qwen3",
    "smollm2": "qwen3",
    "qwen3_coder": "qwen3_xml",
    "qwen3_coder_next": "qwen3_xml",
    "qwen3_5_think": "qwen3_xml",
    "qwen3_5_nothink": "qwen3_xml",
    "qwen3_6": "qwen3_xml",
    "qwen3_8": "qwen3_xml",
    "deepseekv3": "deepseek_r1",
    "deepseekv3_v2": "deepseek_r1",
    "deepseek_r1_distill": "deepseek_r1",
    "deepseekv3_v5": "deepseek_v3_1",
    "deepseekv3_v6": "deepseek_v3_1",
    "deepseekv4_1_flash": "deepseek_v4_1",
    "deepseekv4_1_flash_1017": "deepseek_v4_1",
    "nemotron_3_nano": "qwen3_xml",
    "nemotron_3_super": "qwen3_xml",
    "nemotron_3_ultra": "qwen3_xml",
    "nemotron_3_5_lightning": "qwen3_xml",
    "glm4moe": "glm",
    "glm4_7": "glm",
    "glm5_2": "glm",
    "glm5_3": "glm",
    "gemma4": "gemma4",
    "gemma4_v2": "gemma4",
    "gemma4_v10": "gemma4",
    "kimi_k2": "kimi_k2",
    "kimi_k2_thinking": "kimi_k2",
    "gptoss": "harmony",
}
# Those whose vocabulary and template are fetched from the Hub. Both speak `qwen3`.
ON_THE_HUB = {"smollm3": checkpoints.SMOLLM3, "granite": checkpoints.GRANITE}
# The formats that need no template, then each template but gpt-oss's, which is only an override.
BARE = [f"bare:{each}" for each in checkpoints.FORMATS if each not in checkpoints.ELSEWHERE]
KINDS = BARE + [name for name in TEMPLATES if name != "gptoss"] + [*ON_THE_HUB]
BOS = "<｜begin▁of▁sentence｜>"


def format_of(kind):
    return "qwen3" if kind in ON_THE_HUB else TEMPLATES.get(kind) or kind.removeprefix("bare:")


@functools.cache
def hub_vocabulary(model):
    return Vocabulary.from_file(hf_hub_download(model, "tokenizer.json"))


def small_model_vocabulary():
    return hub_vocabulary(checkpoints.SMALL_MODEL)


def template_of(kind):
    if kind in ON_THE_HUB:
        path = hf_hub_download(ON_THE_HUB[kind], "chat_template.jinja")
        return Path(path).read_text(encoding="utf-8")
    return checkpoints.template(kind) if kind in TEMPLATES else None


def vocabulary_of(kind):
    if kind == "smollm2":
        return small_model_vocabulary()
    if kind in ON_THE_HUB:
        return hub_vocabulary(ON_THE_HUB[kind])
    return checkpoints.vocabulary(format_of(kind))


@functools.cache
def writer(kind):
    return prompt_writer(
        format_of(kind),
        vocabulary_of(kind),
        variables={"bos_token": BOS, "strftime_now": lambda _: "2025-08-05"},
        **{"override" if kind == "gptoss" else "template": template_of(kind)},
    )


def text(kind, conversation):
    return vocabulary_of(kind).decode(writer(kind).write(conversation).tokens)


def system(content):
    return Message("system", content)


def user(content):
    return Message("user", content)


def assistant(content="", reasoning="", calls=()):
    return Message("assistant", content, reasoning, tuple(calls))


def result(call_id, content):
    return Message("tool", content, call_id=call_id)


def call(call_id, name, arguments):
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return PastCall(call_id, name, arguments)


_TYPED = {"path": "n.json", "lines": [1, {"é": None}], "append": True, "size": 2.5}
QUESTION = [user("Is it cold in Tromsø?")]
CHAT = [
    system("Be brief."),
    user("Hello!"),
    assistant("Hi. 👋", "A greeting."),
    user("  And 서울?\n"),
]
ONE_ROUND = [
    system("Be brief."),
    *QUESTION,
    assistant("", "I need the forecast.", [call("a", *WEATHER)]),
    result("a", '{"degrees": -3}'),
]
PARALLEL = [
    *QUESTION,
    assistant("Two things.", "Both at once.", [call("a", *WEATHER), call("b", *WRITE)]),
    result("a", "-3"),
    result("b", "written"),
]
LONG_LOOP = [
    *ONE_ROUND,
    assistant("Yes.", "Below zero."),
    user("Write that down."),
    assistant("", "A file, then.", [call("b", *WRITE)]),
    result("b", "written"),
    assistant("Once more.", "And the data.", [call("c", "write_file", _TYPED)]),
    result("c", "written too"),
]
HISTORIES = {
    "question": QUESTION,
    "chat": CHAT,
    "one round": ONE_ROUND,
    "parallel": PARALLEL,
    "long loop": LONG_LOOP,
}

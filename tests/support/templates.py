"""Every public chat template of trl and llama.cpp, each with a stand-in for its vocabulary.

A stand-in is Qwen's real ordinary tokens, and a token for each marker that the template spells.
"""

import functools
import json
import re
import time

from parsers.fitting.choice import Fitting
from parsers.prompts.renderer import Templates
from parsers.vocabulary import Vocabulary
from tests.support.checkpoints import vocabulary as real_vocabulary
from tests.support.packages import cached, from_wheel, template

_SHAPED = re.compile(
    r"<[|｜][^\s<>{}']+[|｜]>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]|｜DSML｜|\]<\]minimax\[>\[|\[e~\[|\]~!?b[\[\]]"
    r"|</?(?:minimax:|mm:|seed:)?(?:think|tool_calls?|tool_response|function_calls|TOOLCALL)>|<seed:[be]os>"
    r"|<SPECIAL_\d+>|<\w+_of_(?:sentence|turn)>|<sep>"
)
_HUNYUAN = re.compile(r"'(<[^']*)\{\}([^']*)'\.format")
# What a checkpoint's configuration would give, where its template has these tokens.
_STOPS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end_of_msg|>", "<|end_of_text|>"),
    *("<｜end▁of▁sentence｜>", "<|content_model_end_sampling|>", "[e~[", "<seed:eos>", "<sep>"),
    *("<|END_OF_TURN_TOKEN|>", "<|role_end|>", "<|assistant_end|>", "<|message_sep|>", "<|calls|>"),
    *("<end_of_sentence>", "<SPECIAL_12>", "</assistant>", "</s>"),
)


def markers_of(source, suffix):
    found = _SHAPED.findall(source)
    found += [f"{start}{suffix}{end}" for start, end in _HUNYUAN.findall(source)]
    if "<|observation|>" in source:  # GLM's are tokens, and Laguna's are plain text
        found += re.findall(r"</?arg_\w+>", source)
    if "</assistant>" in source:
        found += ["<assistant>", "</assistant>"]
    if "<|channel|>" in source:
        found += ["<|constrain|>"]
    return [*dict.fromkeys([*found, "<s>", "</s>"])]


def stand_in(markers):
    ordinary = real_vocabulary("qwen3")
    first = min(ordinary.markers.values())
    ids = {text: first + at for at, text in enumerate(markers)}
    return Vocabulary(_ordinary_pieces(), ids, ordinary._tokenizer, ids.values())


@functools.cache
def _ordinary_pieces():
    ordinary = real_vocabulary("qwen3")
    return {token: ordinary.piece(token) for token in range(min(ordinary.markers.values()))}


def fitting(name, source=None, suffix=":opensource", **declared):
    """The files of a checkpoint with this template or `source`. `suffix` is Hunyuan's."""
    source = source or template(name)
    markers = markers_of(source, suffix)
    variables = {"bos_token": "<s>", "eos_token": "</s>", "strftime_now": time.strftime}
    stops = [stop for stop in (f"<｜hy_eos{suffix}｜>", *_STOPS) if stop in markers]
    return Fitting(stand_in(markers), Templates(source, None, variables), stops, **declared)


MISTRAL_COMMON = "mistral-common==1.13.1"
_TEKKEN_CONTROLS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT] [ARGS] [CALL_ID] [THINK] [/THINK]"
)


def mistral_folder():
    """A checkpoint with only a chat template and Mistral's real `tekken.json`.

    The maker's package has that file in version 3, so the later control tokens are added to it.
    """

    def fill(into):
        spec = json.loads(from_wheel(MISTRAL_COMMON, "mistral_common/data/tekken_240911.json"))
        spec = {"config": spec["config"] | {"version": "v13"}, "vocab": spec["vocab"]}
        spec["special_tokens"] = [
            {"rank": rank, "token_str": text, "is_control": True}
            for rank, text in enumerate(_TEKKEN_CONTROLS.split())
        ]
        (into / "tekken.json").write_text(json.dumps(spec), encoding="utf-8")
        source = template("llama.cpp:mistralai-Ministral-3-14B-Reasoning-2512")
        (into / "chat_template.jinja").write_text(source, encoding="utf-8")

    return cached("checkpoints-1/mistral", fill)

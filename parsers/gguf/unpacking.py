"""From a GGUF's header to the small files that its model has on the Hub."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import orjson

from parsers.gguf.header import GgufError, read_header
from parsers.gguf.pre_tokenizers import PRE_TOKENIZERS

_UNKNOWN, _CONTROL, _ADDED, _UNUSED = 2, 3, 4, 5  # types of token
_SAMPLING = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
# Most headers state no sampling, and the model then samples as it does on llama-server alone.
_LLAMA_CPP_SAMPLING = {"temperature": 0.8, "top_p": 0.95, "top_k": 40, "min_p": 0.05}
# llama.cpp stops at these by their names, so a header may not list them.
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>")
_SPACE = "\u2581"  # as SentencePiece spells it


def unpack(path: Path, folder: Path) -> None:
    """Write the files into `folder`. Raises `GgufError`."""
    header = read_header(path)
    if "tokenizer.ggml.tokens" not in header:
        raise GgufError("it has no vocabulary. Name the model, and not a projector or an adapter")
    try:
        files = _files(header)
    except (AttributeError, LookupError, TypeError):
        raise GgufError("its header lacks a field, or has one of the wrong type") from None
    for name, content in files.items():
        (folder / name).write_bytes(orjson.dumps(content))


def _files(header: Mapping[str, Any]) -> dict[str, Any]:
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in header.items()}
    names, architecture = fields["tokens"], header["general.architecture"]
    roles = {role: fields.get(f"{role}_token_id") for role in ("bos", "eos", "eot", "eom")}
    ids = {role: token for role, token in roles.items() if token in range(len(names))}
    bos = ids.get("bos") if fields.get("add_bos_token") else None
    template = header.get("tokenizer.chat_template", "")
    if template and bos is not None and "bos_token" not in template and names[bos] not in template:
        template = "{{ bos_token }}" + template  # some leave this to llama.cpp
    stops = [token for role, token in ids.items() if role != "bos"]
    stops += [names.index(name) for name in _TURN_ENDS if name in template and name in names]
    keys = {name: f"general.sampling.{key}" for name, key in _SAMPLING.items()}
    # They are stored in 32 bits, in which 0.6 is 0.60000002.
    sampling = {name: round(header[key], 6) for name, key in keys.items() if key in header}
    return {
        "config.json": {
            "model_type": architecture,
            "max_position_embeddings": header.get(f"{architecture}.context_length"),
        },
        "generation_config.json": {"eos_token_id": stops, **(sampling or _LLAMA_CPP_SAMPLING)},
        "tokenizer_config.json": {
            "chat_template": template,
            **{f"{role}_token": names[ids[role]] for role in ("bos", "eos") if role in ids},
        },
        "tokenizer.json": _tokenizer(fields, bos),
    }


def _tokenizer(fields: Mapping[str, Any], bos: int | None) -> dict[str, Any]:
    names, types = fields["tokens"], fields["token_type"]
    added = [token for token, kind in enumerate(types) if kind in (_UNKNOWN, _CONTROL, _ADDED)]
    # Added tokens at the end stay out of the model, so that no word can become one. Padding goes.
    size = 1 + [token for token in range(len(names)) if types[token] != _UNUSED][-1]
    while size and types[size - 1] in (_UNKNOWN, _CONTROL, _ADDED):
        size -= 1
    vocabulary = {name: token for token, name in enumerate(names[:size])}
    stages = (
        _byte_level(fields) if fields["model"] == "gpt2" else _sentencepiece(fields, vocabulary)
    )
    stages["model"] |= {"type": "BPE", "vocab": vocabulary}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    stages["added_tokens"] = [
        {"id": token, "content": names[token], "special": types[token] != _ADDED, **plain}
        for token in added
    ]
    if bos is not None:
        text = {"Sequence": {"id": "A", "type_id": 0}}
        stages["post_processor"] = {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "bos", "type_id": 0}}, text],
            "pair": [text],
            "special_tokens": {"bos": {"id": "bos", "ids": [bos], "tokens": [names[bos]]}},
        }
    return stages


def _byte_level(fields: Mapping[str, Any]) -> dict[str, Any]:
    if (words := PRE_TOKENIZERS.get(name := fields.get("pre", "default"))) is None:
        raise GgufError(
            f"its pre-tokenizer, {name[:40]!r}, is not known. Start llama-server yourself, and "
            "name the checkpoint that the file was made from, with --engine llamacpp=URL"
        )
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    steps = [split | {"pattern": {"Regex": pattern}} for pattern in words.patterns]
    return {
        "normalizer": {"type": "NFC"} if words.nfc else None,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [*steps, to_bytes | {"use_regex": False}],
        },
        "model": {"merges": fields["merges"], "ignore_merges": words.ignore_merges},
        "decoder": to_bytes,
    }


def _sentencepiece(fields: Mapping[str, Any], vocabulary: Mapping[str, int]) -> dict[str, Any]:
    if fields["model"] == "llama":
        merges: Sequence[Any] = _merges_by_score(vocabulary, fields["scores"], fields["token_type"])
    elif "merges" in fields and "<0x0A>" in vocabulary:
        merges = fields["merges"]
    else:
        raise GgufError(f"its kind of tokenizer, {fields['model'][:40]!r}, is not supported")
    has_prefix = fields.get("add_space_prefix", fields["model"] == "llama")
    hide = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
    show = {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}
    prepend = [{"type": "Prepend", "prepend": _SPACE}] * has_prefix
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * has_prefix
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*prepend, hide]},
        "model": {"merges": merges, "byte_fallback": True},
        "decoder": {
            "type": "Sequence",
            "decoders": [show, {"type": "ByteFallback"}, {"type": "Fuse"}, *strip],
        },
    }


def _merges_by_score(
    vocabulary: Mapping[str, int], scores: Sequence[float], types: Sequence[int]
) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the ordinary token with the best score."""
    ordinary = [name for name, token in vocabulary.items() if types[token] == 1]
    return [
        (name[:cut], name[cut:])
        for name in sorted(ordinary, key=lambda name: -scores[vocabulary[name]])
        for cut in range(1, len(name))
        if name[:cut] in vocabulary and name[cut:] in vocabulary
    ]

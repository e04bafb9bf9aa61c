"""GGUFs of the test checkpoints, written by llama.cpp's own Python package."""

import json

import gguf
import numpy

from tests.support import vocabularies

WIDTH = 32
PRE_TOKENIZERS = {
    "harmony": "gpt-4o",
    "qwen3": "qwen2",
    "qwen3_xml": "qwen35",
    "deepseek_r1": "deepseek-v3",
    "deepseek_v4": "deepseek-v3",
    "glm": "glm4",
    "kimi_k2": "kimi-k2",
}


def tokenizer_fields(spec, pre):
    """What llama.cpp's converter makes of a `tokenizer.json`."""
    names = {token: name for name, token in spec["model"]["vocab"].items()}
    types = dict.fromkeys(names, gguf.TokenType.NORMAL)
    if spec["model"].get("byte_fallback"):
        types |= {t: gguf.TokenType.BYTE for t, name in names.items() if name.startswith("<0x")}
    for added in spec["added_tokens"]:
        names[added["id"]] = added["content"]
        types[added["id"]] = gguf.TokenType["CONTROL" if added["special"] else "USER_DEFINED"]
    merges = spec["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2" if pre else "gemma4",
        "tokenizer.ggml.pre": pre or "gemma4",
        "tokenizer.ggml.tokens": [names[token] for token in range(len(names))],
        "tokenizer.ggml.token_type": [int(types[token]) for token in range(len(names))],
        "tokenizer.ggml.merges": [
            each if isinstance(each, str) else " ".join(each) for each in merges
        ],
    }


def fields_of(folder, pre):
    path = folder / "tokenizer.json"
    config = json.loads((folder / "tokenizer_config.json").read_text())
    spec = json.loads(path.read_bytes() if path.exists() else vocabularies.kimi())
    fields = tokenizer_fields(spec, pre)
    for role in ("bos", "eos"):
        if name := config.get(f"{role}_token"):
            fields[f"tokenizer.ggml.{role}_token_id"] = fields["tokenizer.ggml.tokens"].index(name)
    path = folder / "chat_template.jinja"
    template = path.read_text(encoding="utf-8") if path.exists() else config.get("chat_template")
    return fields | {"tokenizer.chat_template": template}


def write(path, fields, tensors=(), **options):
    """A field that is None is left out."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    for key, value in fields.items():
        if value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind
            )
    for name, tensor in dict(tensors).items():
        writer.add_tensor(name, tensor.astype(numpy.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_table(path, fields, logits):
    """A model with the vocabulary in `fields`, whose one layer does nothing to these logits."""
    size = len(fields["tokenizer.ggml.tokens"])
    logits = numpy.pad(logits, (0, size - len(logits)), constant_values=-1000)
    shape = {"context_length": 4096, "embedding_length": WIDTH, "feed_forward_length": WIDTH}
    shape |= {"block_count": 1, "attention.head_count": 1, "attention.layer_norm_rms_epsilon": 1e-6}
    ones = numpy.ones((size, WIDTH))
    tensors = {"token_embd": ones, "output": ones * logits[:, None] / WIDTH}
    tensors |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), ones[0])
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    tensors |= {f"blk.0.{name}": 0 * ones[:WIDTH] for name in matrices}
    fields = fields | {f"llama.{name}": value for name, value in shape.items()}
    write(path, fields, {f"{name}.weight": tensor for name, tensor in tensors.items()})

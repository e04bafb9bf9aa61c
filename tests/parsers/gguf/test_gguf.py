"""A GGUF's header against llama.cpp's test sets, and against the files that it was made from."""

import json
import random
import re
from pathlib import Path

import numpy
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from gateway.models.checkpoint import load_checkpoint
from parsers.checkpoint import CheckpointError
from parsers.conversation import Conversation, Message
from parsers.gguf.unpacking import unpack
from parsers.vocabulary import Vocabulary
from tests.support import checkpoints, ggufs
from tests.support.packages import llama_cpp_file

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
)
BYTES = [chr(code) for code in [*range(33, 127), 0x10A, 0x120]]
FIELDS = {
    "llama.context_length": 777,
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "llama-bpe",
    "tokenizer.ggml.tokens": [*BYTES, "Hi", "<s>", "<|im_start|>", "<|im_end|>", "Yo", "[PAD9]"],
    "tokenizer.ggml.token_type": [*[1] * len(BYTES), 1, 3, 3, 3, 4, 5],
    "tokenizer.ggml.merges": ["H i"],
    "tokenizer.ggml.bos_token_id": 97,
    "tokenizer.ggml.eos_token_id": 97,
    "tokenizer.chat_template": TEMPLATE + "<|im_start|>assistant\n",
}
BYTE_LEVEL = ["command-r", "gpt-2", "llama-bpe", "mpt", "qwen2", "qwen35", "refact", "starcoder"]
SEPARATOR = "\n__ggml_vocab_test__\n"
TENSORS = {name: numpy.ones((4, 32)) for name in "abc"}


def cases(name):
    texts = llama_cpp_file(f"ggml-vocab-{name}.gguf.inp").read_bytes().decode()
    lines = llama_cpp_file(f"ggml-vocab-{name}.gguf.out").read_text().splitlines()
    texts = texts.removesuffix(SEPARATOR).split(SEPARATOR)
    return [(text, [*map(int, line.split())]) for text, line in zip(texts, lines, strict=True)]


@pytest.fixture
def load(tmp_path):
    """load(changed fields): the checkpoint of a small GGUF that has those."""

    def load(changes=()):
        ggufs.write(tmp_path / "model.gguf", FIELDS | dict(changes), TENSORS)
        return load_checkpoint(str(tmp_path / "model.gguf"), format="qwen3")

    return load


@pytest.mark.parametrize("name", [*BYTE_LEVEL, "gemma-4", "llama-spm", "phi-3"])
def test_llama_cpps_test_texts_get_its_tokens(name, tmp_path):
    unpack(llama_cpp_file(f"ggml-vocab-{name}.gguf"), tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    if name == "qwen35":  # its set has combining accents, which Qwen normalises and llama.cpp not
        tokenizer.normalizer = None
    for text, tokens in cases(name):
        assert tokenizer.encode(text, add_special_tokens=False).ids == tokens, text
        assert tokenizer.decode(tokens, skip_special_tokens=False) == text


@pytest.mark.parametrize(
    ("model", "pre"),
    [
        (checkpoints.GRANITE, "dbrx"),
        (checkpoints.SMOLLM3, "smaug-bpe"),
        (checkpoints.SMALL_MODEL, "smollm"),
        ("deepseek_v4", "deepseek-v3"),
    ],
)
def test_the_vocabulary_is_that_of_the_makers_tokenizer_json(model, pre, tmp_path):
    if "/" in model:
        path = Path(hf_hub_download(model, "tokenizer.json"))
    else:
        path = checkpoints.folder(model) / "tokenizer.json"
    ggufs.write(tmp_path / "model.gguf", ggufs.tokenizer_fields(json.loads(path.read_bytes()), pre))
    unpack(tmp_path / "model.gguf", tmp_path)
    ours, theirs = Vocabulary.from_file(tmp_path / "tokenizer.json"), Vocabulary.from_file(path)
    assert (len(ours), ours.markers, ours.controls) == (
        len(theirs),
        theirs.markers,
        theirs.controls,
    )
    assert all(ours.piece(token) == theirs.piece(token) for token in range(len(theirs)))
    chance = random.Random(0)
    noise = [theirs.decode(chance.choices(range(len(theirs)), k=20)) for _ in range(500)]
    for text in [*(text for text, _ in cases("qwen35")), *noise]:
        assert ours.encode(text) == theirs.encode(text), text


def test_the_header_gives_the_template_the_stops_and_the_defaults(load):
    checkpoint = load({"general.sampling.temp": 0.6, "general.sampling.top_k": 20})
    assert checkpoint.stated_sampling == {"temperature": 0.6, "top_k": 20}
    assert checkpoint.context_length == 777 and len(checkpoint.vocabulary) == 101
    assert checkpoint.vocabulary.decode(checkpoint.stop_tokens) == "<|im_end|><s>"
    prompt = checkpoint.prompts.write(Conversation([Message("user", "Hi")])).tokens
    assert checkpoint.vocabulary.decode(prompt).startswith("<|im_start|>user\nHi<|im_end|>")
    assert 100 not in checkpoint.vocabulary.encode_text("Yo")


def test_a_header_with_no_sampling_gets_llama_cpps(load):
    assert load().stated_sampling == {"temperature": 0.8, "top_p": 0.95, "top_k": 40, "min_p": 0.05}


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<s>"])
def test_a_model_that_wants_a_first_token_gets_exactly_one(load, start):
    template = start + FIELDS["tokenizer.chat_template"]
    checkpoint = load({"tokenizer.ggml.add_bos_token": True, "tokenizer.chat_template": template})
    prompt = checkpoint.prompts.write(Conversation([Message("user", "Hi")])).tokens
    assert checkpoint.vocabulary.decode(prompt).startswith("<s><|im_start|>")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"tokenizer.ggml.pre": "novel"}, "pre-tokenizer, 'novel', is not known"),
        ({"tokenizer.ggml.model": "bert"}, "tokenizer, 'bert', is not supported"),
        ({"tokenizer.ggml.tokens": None}, "no vocabulary"),
        ({"tokenizer.ggml.merges": None}, "lacks a field"),
        ({"tokenizer.ggml.token_type": [1]}, "lacks a field"),
        ({"tokenizer.ggml.merges": ["no such"]}, "out of vocabulary"),
    ],
)
def test_a_header_that_will_not_do_gets_one_clear_line(load, changes, words):
    with pytest.raises(CheckpointError, match=f"^Cannot serve .*model.gguf: .*{words}"):
        load(changes)


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    ggufs.write(tmp_path / "whole.gguf", FIELDS, TENSORS)
    data = (tmp_path / "whole.gguf").read_bytes()
    for size in [*range(0, len(data), 37), len(data) - 1]:
        (tmp_path / "cut.gguf").write_bytes(data[:size])
        with pytest.raises(CheckpointError, match=r"cut short|not a GGUF"):
            load_checkpoint(str(tmp_path / "cut.gguf"))


def test_damage_anywhere_in_the_header_is_harmless_or_refused(tmp_path):
    ggufs.write(tmp_path / "whole.gguf", FIELDS, TENSORS)
    chance, refused = random.Random(0), 0
    for seed in range(150):
        data = bytearray((tmp_path / "whole.gguf").read_bytes())
        data[chance.randrange(len(data) - 3 * 512)] = chance.choice([0, 1, 9, 128, 255])
        (path := tmp_path / f"{seed}.gguf").write_bytes(data)
        try:
            load_checkpoint(str(path), format="qwen3")
        except CheckpointError:
            refused += 1
    assert refused > 50


def test_a_split_file_is_read_from_any_part_and_needs_them_all(tmp_path):
    ggufs.write(tmp_path / "model.gguf", FIELDS, TENSORS, split_max_tensors=1)
    first, second, third = sorted(tmp_path.iterdir())
    assert load_checkpoint(str(second), format="qwen3").context_length == 777
    third.unlink()
    with pytest.raises(CheckpointError, match=re.escape(f"part {third.name} cannot be read")):
        load_checkpoint(str(first))
    with pytest.raises(CheckpointError, match="one of 3 parts"):
        load_checkpoint(str(first.rename(tmp_path / "renamed.gguf")))

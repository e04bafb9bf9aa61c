import contextlib
import copy
import json

import fastokens
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from parsers import Vocabulary
from parsers.conversation import Conversation, Message
from parsers.registry import prompt_writer
from tests.support import checkpoints
from tests.support.vocabularies import sentencepiece_spec

PROSE = "The tide turns at the harbour mouth, and 17 boats wait for the wind to drop.\n" * 3
METASPACE = {"type": "Metaspace", "replacement": "▁", "split": False}
PREFIXES = {
    "as published": {},
    "first": {"normalizer": None, "pre_tokenizer": METASPACE | {"prepend_scheme": "first"}},
    "always": {"normalizer": None, "pre_tokenizer": METASPACE | {"prepend_scheme": "always"}},
    "older": {"normalizer": None, "pre_tokenizer": METASPACE | {"add_prefix_space": True}},
}


@pytest.mark.parametrize("prefix", PREFIXES.values(), ids=PREFIXES)
def test_a_sentencepiece_prompt_has_no_space_after_its_markers(prefix, tmp_path):
    def tuned_for_chat(changes):
        tokenizer = Tokenizer.from_str(json.dumps(sentencepiece_spec() | changes))
        tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
        return tokenizer

    spec = json.loads(tuned_for_chat({}).to_str()) | prefix
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    vocabulary = Vocabulary.from_file(tmp_path / "tokenizer.json")
    messages = [Message("system", " Be brief."), Message("user", "Tides at Tromsø 🦦?")]
    tokens = prompt_writer("qwen3", vocabulary).write(Conversation(messages)).tokens
    text = (
        "<|im_start|>system\n Be brief.<|im_end|>\n"
        "<|im_start|>user\nTides at Tromsø 🦦?<|im_end|>\n<|im_start|>assistant\n"
    )
    assert vocabulary.decode(tokens) == text
    # This is how transformers sets such a tokenizer up, unless it is asked for its legacy mode.
    assert tokens == tuned_for_chat(PREFIXES["first"]).encode(text, add_special_tokens=False).ids


def small_vocabulary(into, **changes):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([PROSE], trainer)
    tokenizer.add_special_tokens(["<|end|>"])
    (into / "tokenizer.json").write_text(json.dumps(json.loads(tokenizer.to_str()) | changes))
    return Vocabulary.from_file(into / "tokenizer.json")


def test_fastokens_takes_over_with_the_same_ids(tmp_path):
    vocabulary, text = small_vocabulary(tmp_path), PROSE + "<|end|> Tromsø \ud83e"
    before = vocabulary.encode(text), vocabulary.encode_text(text)
    vocabulary.use_fastokens()
    assert not isinstance(vocabulary._tokenizer, Tokenizer)
    assert (vocabulary.encode(text), vocabulary.encode_text(text)) == before


def test_fastokens_is_refused_for_a_tokenizer_that_it_cannot_read(tmp_path):
    vocabulary = small_vocabulary(tmp_path, normalizer={"type": "Nmt"})
    before = vocabulary.encode(PROSE)
    with pytest.raises(ValueError, match="Nmt"):
        vocabulary.use_fastokens()
    assert vocabulary.encode(PROSE) == before


def test_a_mongolian_vowel_separator_keeps_its_ids_under_an_unusual_pattern():
    vocabulary, text = copy.copy(checkpoints.vocabulary("qwen3")), "x \u180e2 a\u180e-M  \u180ex"
    before = vocabulary.encode_text(text)
    with contextlib.suppress(ValueError):
        vocabulary.use_fastokens()
    assert vocabulary.encode_text(text) == before


def test_fastokens_is_refused_if_its_ids_differ(tmp_path, monkeypatch):
    vocabulary, real = small_vocabulary(tmp_path, normalizer={"type": "NFC"}), fastokens.Tokenizer

    class WithoutNormalizer:
        @staticmethod
        def from_json_str(spec):
            return real.from_json_str(spec.replace('{"type":"NFC"}', "null"))

    monkeypatch.setattr(fastokens, "Tokenizer", WithoutNormalizer)
    with pytest.raises(ValueError, match="ids differ"):
        vocabulary.use_fastokens()
    assert vocabulary.encode("e\u0301") == vocabulary.encode("é")

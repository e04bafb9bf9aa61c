import json

import pytest
from tokenizers import Tokenizer

from parsers import Vocabulary
from parsers.conversation import Conversation, Message
from parsers.registry import prompt_writer
from tests.support.vocabularies import sentencepiece_spec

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

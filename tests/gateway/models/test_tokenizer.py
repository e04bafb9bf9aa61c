import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from gateway.models.tokenizer import WholeTokenizer, whole_tokenizer
from parsers.prompts import PromptError, PromptTooLong
from tests.support.checkpoints import folder, vocabulary


def test_a_whole_text_gets_its_bos_and_is_never_cut_or_padded(tmp_path):
    saved = Tokenizer(models.WordLevel({"<s>": 0, "a": 1}, "a"))
    saved.add_special_tokens(["<s>"])
    saved.pre_tokenizer = pre_tokenizers.Whitespace()
    saved.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    saved.enable_truncation(2)
    saved.enable_padding(length=8)
    (path := tmp_path / "tokenizer.json").write_text(saved.to_str(), encoding="utf-8-sig")
    tokenizer = WholeTokenizer(path, 2)
    assert tokenizer.encode("a a a", True, 4) == [0, 1, 1, 1]
    assert tokenizer.encode("a a a", False, 4) == [1, 1, 1]
    assert tokenizer.special_tokens == {0}
    with pytest.raises(PromptTooLong):
        tokenizer.encode("a a a", True, 3)


def test_a_checkpoint_with_only_a_table_of_ranks_has_one_too():
    tokenizer = whole_tokenizer(folder("kimi_k2"), vocabulary("kimi_k2"))
    tokens = tokenizer.encode("Hello<|im_end|>", True, 9)
    assert tokenizer.names(tokens) == ["Hello", "<|im_end|>"] and tokens[1] == 163_586
    assert (tokenizer.decode(tokens), tokenizer.special_tokens) == ("Hello<|im_end|>", set())


def test_a_text_that_the_tokenizer_gives_up_on_is_refused_by_its_field():
    tokenizer = whole_tokenizer(folder("harmony"), vocabulary("harmony"))
    with pytest.raises(PromptError, match=r"^prompt: the model's tokenizer gave up"):
        tokenizer.encode(f"x{' ' * 10_000_000}x", True, 1 << 22)

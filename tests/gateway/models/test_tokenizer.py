import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from gateway.models.tokenizer import WholeTokenizer
from parsers.prompts import PromptTooLong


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

"""An engine's reason keeps its own words, and loses what it quotes."""

import pytest

from gateway.turn.reasons import without_quotations

TEXT = "It's my password, hunter2, for the safe.\n東京の家 is out of town, Ada. The 1024 of them."


@pytest.mark.parametrize(
    "said",
    [
        "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 79.15 GiB total capacity)",
        "The model's prompt is longer than 1024, or 32,768. Raise `max_model_len`.",
        "KeyError: 'lora_int_id'",
        'File "/usr/lib/vllm/v1/core.py", line 7, in step',
        "Token id 999999 is out of vocabulary",
    ],
)
def test_an_engines_own_words_stay(said):
    assert without_quotations(said, TEXT) == said


@pytest.mark.parametrize(
    ("said", "left"),
    [
        ("Failed at: my password, hunter2, for the safe", "Failed at: [...]"),
        ("Failed at my password, hun", "Failed at [...]"),
        ("Bad input hunter2!", "Bad input [...]!"),
        ("Bad input 東京", "Bad input [...]"),
        ("KeyError: 'Ada'", "KeyError: [...]"),
        ("Got 'It's my' there", "Got [...] there"),
        (r'Got "safe.\n\u041c \"x\" y" there', "Got [...] there"),
        (r"Got b'\xd0\x9c\xd0", "Got [...]"),
        (r"Got safe.\n\u6771\u4eac there", r"Got safe.\n[...] there"),
        (r"Got the safe.\n東京の家 is out there", "Got [...] there"),
        ("Got: myĠpassword,Ġhunter2,Ġfor", "Got: [...]"),
        ("Got: my▁password,▁hunter2,▁for", "Got: [...]"),
        ("Got 'cut off at an escape\\", "Got [...]"),
        ("{'token_ids': [151644, 872,198]}", "{'token_ids': [[...]]}"),
        ("tokens 9707 11 1879 failed", "tokens [...] failed"),
        ("Cannot open data:image/png;base64,iVBOR here", "Cannot open [...] here"),
        (f"Cannot decode {'iVBORw0K' * 8}", "Cannot decode [...]"),
    ],
)
def test_what_it_quotes_is_cut_out(said, left):
    assert without_quotations(said, TEXT) == left


def test_a_long_traceback_keeps_its_last_line_and_no_quotation():
    frames = '  File "/usr/lib/vllm/v1/core.py", line 7, in step\n' * 100
    last = "torch.OutOfMemoryError: CUDA out of memory."
    left = without_quotations(f"Traceback:\n{frames}Got '{'Ada; ' * 500}'\n{last}", TEXT)
    assert left.startswith("Traceback:")
    assert left.endswith(f"Got [...]\n{last}")
    assert len(left) < 700

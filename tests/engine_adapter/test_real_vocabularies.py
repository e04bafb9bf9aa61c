"""A GGUF's text gets the same tokens from the gateway as from a real llama-server."""

import json
import os
import unicodedata
from pathlib import Path

import httpx
import numpy
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from parsers.gguf.pre_tokenizers import PRE_TOKENIZERS
from parsers.gguf.unpacking import unpack
from tests.engine_adapter import servers
from tests.parsers.gguf.test_gguf import cases
from tests.support import checkpoints, ggufs

pytestmark = pytest.mark.engines

FIRST_NAMES = {words: name for name, words in reversed(PRE_TOKENIZERS.items())}.values()


@pytest.mark.parametrize("name", FIRST_NAMES)
def test_each_pre_tokenizer_cuts_words_as_llama_cpps_does(name, tmp_path):
    """granite's vocabulary stands in for each maker's. It has tokens that span most of the cuts."""
    if name == "laguna" and "LLAMA_SERVER" not in os.environ:
        pytest.skip("b9222 is older than this pre-tokenizer")
    spec = json.loads(Path(hf_hub_download(checkpoints.GRANITE, "tokenizer.json")).read_bytes())
    ggufs.write_table(
        path := tmp_path / "model.gguf", ggufs.tokenizer_fields(spec, name), numpy.zeros(1)
    )
    unpack(path, tmp_path)
    ours = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    texts = [text for text, _ in cases("llama-bpe")] + [Path(__file__).read_text()]
    headers = {"authorization": f"Bearer {servers.KEY}"}
    with servers.llama_cpp(path, 512) as server, httpx.Client(trust_env=False) as client:
        for text in (unicodedata.normalize("NFC", each) for each in texts):
            theirs = client.post(f"{server.url}/tokenize", json={"content": text}, headers=headers)
            assert ours.encode(text).ids == theirs.json()["tokens"], text

"""Finding a GGUF, and starting llama-server for it. Here a script stands in for that program."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web

from engine_adapter.errors import StartupError
from gateway.models.gguf import gguf_path, is_gguf
from gateway.models.opening import open_checkpoint
from gateway.settings import BackendSettings
from parsers.checkpoint import CheckpointError
from tests.engine_adapter.fakes import LlamaCpp
from tests.parsers.gguf.test_gguf import FIELDS, TENSORS
from tests.support import ggufs
from tests.support.hub import Hub
from tests.support.service import burstgate, unused_port

STAND_IN = f"""#!{sys.executable} -IS
import json, os, sys
with open(sys.argv[0] + ".json", "w") as notes:
    json.dump([os.environ["LLAMA_API_KEY"], *sys.argv[1:]], notes)
"""


@pytest.fixture
def model(tmp_path):
    ggufs.write(tmp_path / "model.gguf", FIELDS, TENSORS)
    return str(tmp_path / "model.gguf")


def opened(model, *engine):
    return open_checkpoint(BackendSettings(model=model, engine=list(engine), format="qwen3"))


def test_a_gguf_is_known_by_its_name_its_bytes_or_as_a_file_with_no_extension(tmp_path):
    (tmp_path / "llama3.2-3b").write_bytes(b"GGUF")
    assert is_gguf(str(tmp_path / "llama3.2-3b"))
    (tmp_path / "sha256-0a").touch()
    (tmp_path / "tokenizer.json").touch()
    assert all(map(is_gguf, ["a.GGUF", "maker/model-GGUF:Q8_0", str(tmp_path / "sha256-0a")]))
    assert is_gguf("hf.co/maker/model-GGUF:Q8_0") and is_gguf("llama3.2:latest")
    others = ["maker/model", "~nobody-here/x", "x" * 5000, tmp_path, tmp_path / "tokenizer.json"]
    assert not any(is_gguf(str(each)) for each in others)


def test_llama_server_gets_loopback_a_key_speculation_and_the_users_flags(model, tmp_path):
    (program := tmp_path / "llama-server").write_text(STAND_IN)
    program.chmod(0o755)
    (scratch := tmp_path / "scratch").mkdir()
    flags = ["--format", "qwen3", "--port", unused_port(), "--", "--log-verbosity", "4"]
    variables = {"PATH": str(tmp_path), "TMPDIR": str(scratch)}
    done = burstgate("serve", model, *flags, env=os.environ | variables)
    assert "chose llama-server" in done.stderr and "before it was ready" in done.stderr
    key, *arguments = json.loads((tmp_path / "llama-server.json").read_text())
    line = " ".join(arguments)
    assert len(key) > 30 and key not in line
    assert "--host 127.0.0.1" in line and "--spec-type ngram" in line
    assert line.endswith(f"--model {model} --log-verbosity 4") and line.count("verbosity") == 1
    assert not [*scratch.iterdir()]


@pytest.mark.parametrize(
    ("name", "engine", "words"),
    [
        ("maker/model:Q8_0", "auto", "llama-server, which is not on the PATH. Get it with"),
        ("a.gguf", "hosted", "Leave out --engine hosted"),
        ("maker/model", "llamacpp", "needs a GGUF"),
    ],
)
def test_an_engine_that_is_missing_or_wrong_is_named_before_any_download(
    name, engine, words, monkeypatch
):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(StartupError, match=words):
        opened(name, engine)


def test_with_no_model_the_file_is_the_one_that_the_server_names(model):
    class Naming(LlamaCpp):
        async def properties(self, _):
            return web.json_response({"model_path": self.model})

    with Naming(model=model) as engine:
        spec = f"llamacpp={engine.url}"
        assert opened(None, spec)[0] == model
        engine.model = "/elsewhere/model.gguf"
        with pytest.raises(StartupError, match="which is not found here"):
            opened(None, spec)
    with pytest.raises(StartupError, match="No llama-server at"):
        opened(None, f"llamacpp=http://127.0.0.1:{unused_port()}")


def test_a_model_of_ollamas_is_found_by_its_name(model, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (manifests := tmp_path / "manifests/registry.ollama.ai/library/tiny").mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    blob = Path(model).rename(tmp_path / "blobs/sha256-model")
    for tag, kinds in {
        "1b": ["model", "system"],
        "lora": ["model", "adapter"],
        "cloud": [],
    }.items():
        layers = [
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{kind}"}
            for kind in kinds
        ]
        (manifests / tag).write_text(json.dumps({"layers": layers}))
    (manifests / "cut").write_text('{"layers": [')
    with caplog.at_level("INFO", "burstgate"):
        assert opened("tiny:1b", "llamacpp=http://unused")[1].name == "tiny:1b"
    assert gguf_path("tiny:1b", None) == blob and "system prompt" in caplog.text
    refusals = {"lora": "adapter", "cloud": "no GGUF", "cut": "damaged", "2b": "ollama list"}
    for tag, words in refusals.items():
        with pytest.raises(CheckpointError, match=words):
            gguf_path(f"tiny:{tag}", None)


def test_the_format_command_reads_a_gguf(model):
    assert "<|im_start|>user" in burstgate("format", model, "--format", "qwen3").stdout


def test_a_quantisation_is_fetched_alone_with_all_its_parts_and_then_needs_no_hub(tmp_path):
    (files := tmp_path / "files").mkdir()
    for name in ("m-Q4_K_M", "m-IQ4_K_M", "m-UD-Q2_K_XL", "mmproj-F16", "m-BF16", "n-BF16"):
        (files / f"{name}.gguf").touch()
    ggufs.write(files / "m-Q8_0.gguf", FIELDS, TENSORS, split_max_tensors=2)
    program = (
        "import sys; from gateway.models.gguf import *\n"
        "for quant in sys.argv[1:]:\n"
        "    try: print(gguf_path(f'maker/m:{quant}', None).name)\n"
        "    except CheckpointError as error: print(error)"
    )

    def fetch(*quants):
        command, environment = [sys.executable, "-c", program, *quants], hub.environment(tmp_path)
        return subprocess.check_output(command, env=environment, text=True, timeout=99).splitlines()

    with Hub({"maker/m": files}) as hub:
        assert fetch("q8_0", "Q4_K_M", "Q2_K_XL", "F16", "BF16", "n-BF16.gguf") == [
            "m-Q8_0-00001-of-00002.gguf",
            "m-Q4_K_M.gguf",
            "m-UD-Q2_K_XL.gguf",
            "maker/m has no F16. It has BF16, IQ4_K_M, Q4_K_M, Q8_0, UD-Q2_K_XL.",
            "maker/m has m-BF16.gguf, n-BF16.gguf. Give one of these names after the colon.",
            "n-BF16.gguf",
        ]
        assert len({*tmp_path.glob("hub/*/snapshots/*/*")}) == 5
        hub.failure = 503
        cached, missing = fetch("Q8_0", "IQ4_K_M")
    assert cached == "m-Q8_0-00001-of-00002.gguf" and "not in the cache" in missing

from pathlib import Path

import pytest

from engine_adapter.errors import StartupError
from gateway.models.entries import model_entries
from gateway.settings import Settings
from tests.support.service import burstgate

FILE = """\
# Für alle
[models.qwen]
model = "Qwen/Qwen3.5-9B"
engine = ["vllm=dns+http://qwen.internal:8000"]
aliases = ["claude-*"]
recover = 1
request-defaults = { presence_penalty = 1.5 }

[models."openai/gpt-oss-20b"]
engine = ["vllm"]
engine-arguments = ["--max-model-len", "8192"]
"""


@pytest.fixture
def read(tmp_path):
    def read(content, *passed_on, **flags):
        path = tmp_path / "models.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return model_entries(Settings(models=path, **flags), passed_on)

    return read


def test_a_table_stands_over_the_flags_and_the_variables(read, monkeypatch):
    monkeypatch.setenv("BURSTGATE_MAX_CONCURRENCY", "7")
    defaults = {"presence_penalty": 0.5, "top_k": 20}
    qwen, oss = read(FILE, recover=3, request_defaults=defaults)
    assert (qwen.settings.served_model_name, qwen.settings.model) == ("qwen", "Qwen/Qwen3.5-9B")
    assert (qwen.settings.recover, oss.settings.recover, oss.settings.max_concurrency) == (1, 3, 7)
    assert qwen.settings.request_defaults == {"presence_penalty": 1.5, "top_k": 20}
    assert (qwen.aliases, oss.aliases) == (["claude-*"], [])
    assert oss.settings.model == "openai/gpt-oss-20b"
    assert oss.engine_arguments == ["--max-model-len", "8192"]


@pytest.mark.parametrize(
    "saved",
    [
        FILE.encode("utf-8-sig"),
        FILE.replace("\n", "\r\n").encode("utf-16"),
        FILE.replace("\n", "\r"),
        FILE.replace("\n", "  \n\t"),
        FILE.replace("request-defaults", "request_defaults"),
        FILE.replace('["claude-*"]', '"claude-*"').replace('["vllm"]', "'vllm'"),
        FILE.replace("recover = 1", 'recover = "1"'),
        FILE.replace("{ presence_penalty = 1.5 }", """'{"presence_penalty": 1.5}'"""),
    ],
    ids=["bom", "powershell", "cr", "spaces", "underscores", "no-lists", "quoted", "json"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, saved):
    assert read(saved) == read(FILE)


def test_a_tables_token_limit_stands_over_the_flags_under_either_name(read):
    file = "[models.a]\nrequest-defaults = { max_tokens = 99 }\n[models.b]"
    entries = read(file, request_defaults={"max_completion_tokens": 77})
    defaults = [entry.settings.request_defaults for entry in entries]
    assert defaults == [{"max_tokens": 99}, {"max_completion_tokens": 77}]


def test_paths_are_meant_from_the_file(read, tmp_path):
    (tmp_path / "tuned").mkdir()
    paths = 'model = "./tuned"\nchat-template = "a.jinja"\nspeculate = "draft=tuned"'
    [entry] = read(f"[models.a]\n{paths}")
    assert entry.settings.speculate == f"draft={tmp_path / 'tuned'}"
    assert Path(entry.settings.model) == tmp_path / "tuned"
    assert entry.settings.chat_template == tmp_path / "a.jinja"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "names no model"),
        ("[[models]]\nname = 'a'", "such as [models.qwen]"),
        ("[model.a]", "'model' is outside the models' tables"),
        ("[models]\na = 'Qwen/Qwen3-8B'", "models.a is not a table"),
        ("[models.a]\nrecover = one", "line 2"),
        ("[models.a]\nrecover =\xa01", r"(at line 2, column 10), where it has '\xa0'"),
        ("[models.a]\n[models.a]", "line 2"),
        ("# für\n[models.a]".encode("latin-1"), "not UTF-8, at byte 3"),
        ("[models.qwen3.5]\nrecover = 1", 'needs quotes, as in [models."qwen3.5"]'),
        (
            "[models.a]\nalias = 'b'",
            "[models.a], alias: There is no such key. Did you mean aliases",
        ),
        ("[models.a]\nurl = 'b'", "url: There is no such key. A table takes model, "),
        ("[models.a]\nport = 1", "port: It is the same for every model. Give it as the flag"),
        ("[models.a]\nrecover = 99", "recover: Input should be less than or equal to 8"),
        ("[models.a]\nthinking-budget = false", "thinking-budget: It takes a value"),
        ("[models.a]\nmodel = ''", "model: It is empty"),
        (
            "[models.a]\nstrict-tools = true\nstrict_tools = false",
            "strict_tools: It is given twice",
        ),
        ("[models.a]\nserved-model-name = 'b'", "Give others as aliases"),
        ("[models.a]\nengine-arguments = ['--seed', 1]", "engine-arguments: It has to be a list"),
        ("[models.a]\nengine-arguments = '--seed 1'", "engine-arguments: It has to be a list"),
        ("[models.a]\naliases = 'b,c'", "aliases: It has to be a list"),
        ("[models.a]\nengine = 'replay=tapes'", "A replay stands alone"),
        ("[models.a]\naliases = ['b']\n[models.b]", "[models.a], aliases: 'b' already means b"),
        ("[models.a]\naliases = '*'\n[models.b]\naliases = '*'", "'*' already means a"),
    ],
)
def test_a_mistake_gets_its_place_and_what_to_change(read, content, words):
    with pytest.raises(StartupError, match=r"models\.toml") as raised:
        read(content)
    assert words in str(raised.value)


def test_what_names_one_model_cannot_stand_beside_the_file(read):
    for flags in ({"model": "a"}, {"served_model_name": "a"}):
        with pytest.raises(StartupError, match="takes no MODEL or --served-model-name"):
            read(FILE, **flags)
    with pytest.raises(StartupError, match="engine-arguments"):
        read(FILE, "--enforce-eager")


def test_a_model_that_cannot_start_is_named(tmp_path):
    (path := tmp_path / "m.toml").write_text("[models.a]\nmodel = './gone'\nengine = 'vllm'")
    done = burstgate("serve", "--models", path, "--port", 0)
    assert done.returncode == 1 and "m.toml, [models.a]: './gone' is not a folder" in done.stderr

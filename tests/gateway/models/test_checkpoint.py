import json
import shutil
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from engine_adapter.protocol import Sampling
from gateway.models.checkpoint import load_checkpoint
from parsers.checkpoint import CheckpointError
from parsers.conversation import Conversation
from parsers.position import Position
from tests.parsers.prompts.samples import ONE_ROUND, QUESTION
from tests.support import checkpoints, tiny, turns
from tests.support.hub import OLD_COMMIT, Hub


@pytest.fixture
def folder(tmp_path):
    """The Qwen3 checkpoint with a vocabulary of single bytes, which loads at once."""
    ignore = shutil.ignore_patterns("tokenizer.json")
    path = shutil.copytree(checkpoints.folder("qwen3"), tmp_path / "model", ignore=ignore)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<|halt|>"])
    tokenizer.save(str(path / "tokenizer.json"))
    return path


def prompt(checkpoint, messages=ONE_ROUND):
    tokens = checkpoint.prompts.write(Conversation(messages, turns.TOOLS)).tokens
    return checkpoint.vocabulary.decode(tokens)


@pytest.mark.parametrize("format", [f for f in checkpoints.FORMATS if f not in tiny.FORMATS])
def test_a_folder_is_detected_and_ready(format):
    """tests/test_tiny_models.py serves a folder of each of the other formats."""
    checkpoint = load_checkpoint(str(checkpoints.folder(format)))
    assert checkpoint.format.name == format
    assert checkpoint.context_length == checkpoints.CONTEXT_LENGTH
    assert checkpoint.vocabulary.markers[turns.stop(format)] in checkpoint.stop_tokens
    starts = {"glm": "[gMASK]", "gemma4": "<bos>", "kimi_k2": "<|im_system|>"}
    assert prompt(checkpoint).startswith(starts.get(format, "<｜begin▁of▁sentence｜>"))


def test_the_small_model_comes_from_the_hub_as_plain_chatml():
    checkpoint = load_checkpoint(checkpoints.SMALL_MODEL)
    assert (checkpoint.name, checkpoint.format.name) == (checkpoints.SMALL_MODEL, "qwen3")
    assert checkpoint.prompts.write(Conversation(QUESTION)).position is Position.ANSWER
    assert "write_file" in prompt(checkpoint)


def test_granite_has_qwens_calls_and_a_stop_token_of_its_own():
    checkpoint = load_checkpoint(checkpoints.GRANITE)
    assert checkpoint.format.name == "qwen3"
    assert checkpoint.vocabulary.decode(checkpoint.stop_tokens) == "<|end_of_text|>"
    assert prompt(checkpoint).endswith("<|start_of_role|>assistant<|end_of_role|>")


def test_a_stop_token_that_ends_no_turn_of_the_template_is_not_enough(folder):
    vocabulary = folder / "tokenizer.json"
    vocabulary.write_text(vocabulary.read_text().replace("<|im_end|>", "<|unused|>"))
    (folder / "generation_config.json").write_text('{"eos_token_id": 260}')
    assert "'<|im_end|>', which is no stop token" in complaint(folder)
    template = checkpoints.template("qwen3").replace("<|im_end|>", "<|halt|>")
    (folder / "chat_template.jinja").write_text(template)
    assert load_checkpoint(str(folder)).stop_tokens == (260,)


def test_sampling_and_stop_tokens_come_from_the_generation_config(folder):
    settings = {"temperature": 0, "top_k": -1, "top_p": None, "repetition_penalty": 1.05}
    (folder / "generation_config.json").write_text(json.dumps(settings | {"eos_token_id": 260}))
    checkpoint = load_checkpoint(str(folder))
    assert checkpoint.sampling == Sampling(temperature=0, repetition_penalty=1.05)
    assert sorted(checkpoint.vocabulary.decode([each]) for each in checkpoint.stop_tokens) == [
        "<|halt|>",
        "<|im_end|>",
    ]


def scaled(length, key, factor, base, **kind):
    rope = {"factor": factor, "original_max_position_embeddings": base, **kind}
    return {"max_position_embeddings": length, key: rope}


@pytest.mark.parametrize(
    ("config", "length"),
    [
        ({}, None),
        ({"text_config": {"max_position_embeddings": 4096}}, 4096),
        (scaled(40960, "rope_scaling", 4.0, 32768, type="yarn"), 131072),
        (scaled(40960, "rope_parameters", 4.0, 32768, rope_type="yarn"), 131072),
        (scaled(131072, "rope_scaling", 32.0, 8192, rope_type="llama3"), 131072),
    ],
)
def test_the_context_length_is_found_wherever_a_config_keeps_it(folder, config, length):
    (folder / "config.json").write_text(json.dumps(config))
    assert load_checkpoint(str(folder)).context_length == length


def test_files_with_a_bom_and_crlf_read_the_same(folder):
    before = load_checkpoint(str(folder))
    for path in folder.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    after = load_checkpoint(str(folder))
    assert (prompt(after), after.sampling) == (prompt(before), before.sampling)


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("tokenizer_config.json", lambda source: source),
        ("tokenizer_config.json", lambda source: [{"name": "default", "template": source}]),
        ("chat_template.json", lambda source: source),
    ],
)
def test_the_template_is_found_in_its_older_places(folder, name, wrap):
    (folder / "chat_template.jinja").unlink()
    source = "{{ bos_token }}" + checkpoints.template("qwen3_coder")
    (folder / name).write_text(json.dumps({"chat_template": wrap(source)}))
    (folder / "special_tokens_map.json").write_text('{"bos_token": {"content": "<|halt|>"}}')
    checkpoint = load_checkpoint(str(folder))
    assert checkpoint.format.name == "qwen3_xml"
    assert checkpoint.prompts.write(Conversation(QUESTION)).tokens[0] == 260


def test_the_flags_override_the_format_and_the_template(folder, tmp_path):
    assert load_checkpoint(str(folder), format="qwen3_xml").format.name == "qwen3_xml"
    own = tmp_path / "own.jinja"
    own.write_text("{% for m in messages %}[{{ m.role }}] {{ m.content }} {% endfor %}[assistant]")
    checkpoint = load_checkpoint(str(folder), chat_template=own)
    assert prompt(checkpoint, QUESTION).endswith("[user] Is it cold in Tromsø? [assistant]")
    assert checkpoint.prompts.write(Conversation(QUESTION)).position is Position.START


def complaint(model, **flags):
    with pytest.raises(CheckpointError) as caught:
        load_checkpoint(str(model), **flags)
    assert type(caught.value) is CheckpointError and "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("config.json", b"{", "config.json is not valid JSON"),
        ("config.json", b"[]", "config.json has to hold a JSON object"),
        ("tokenizer_config.json", b"\xff\xfe{}", "tokenizer_config.json is not UTF-8"),
        ("generation_config.json", b'{"top_p": "high"}', "top_p in"),
        ("tokenizer.json", b"version https://git-lfs", "tokenizer.json is not JSON"),
        ("chat_template.jinja", b"<|im_start|>\n{% if %}", "line 2 of the chat template"),
        ("chat_template.jinja", b"[INST] {{ messages }}", "name that with --format"),
    ],
)
def test_a_damaged_file_is_named_in_one_line(folder, name, content, words):
    (folder / name).write_bytes(content)
    assert words in complaint(folder)


def test_a_wrong_path_or_flag_is_named_in_one_line(folder, tmp_path):
    assert "neither a folder nor a Hub id" in complaint(tmp_path / "absent")
    assert "is not a folder" in complaint("")
    assert "is not a folder" in complaint("./absent")
    assert "is not a folder" in complaint(folder / "config.json")
    assert "has no tokenizer.json" in complaint(tmp_path)
    assert "Choose from harmony" in complaint(folder, format="qwen4")
    assert "deepseek_v4 does not fit" in complaint(folder, format="deepseek_v4")
    assert "--revision is for a Hub id" in complaint(folder, revision="v1")
    assert "absent.jinja" in complaint(folder, chat_template=tmp_path / "absent.jinja")


@pytest.fixture
def hub(folder, tmp_path):
    old = shutil.copytree(folder, tmp_path / "old")
    (old / "chat_template.jinja").write_text(checkpoints.template("qwen3_coder"))
    (old / "generation_config.json").unlink()
    (folder / "model.safetensors").write_bytes(b"weights")
    with Hub({"maker/model": folder, "maker/model@old": old}) as running:
        yield running


def load_from(hub, home, model, revision=None, **variables):
    """The format or the error. It takes a new process: the Hub client reads its settings once."""
    program = (
        "import sys; from gateway.models.checkpoint import *\n"
        f"try: print(load_checkpoint(sys.argv[1], revision={revision!r}).format.name)\n"
        "except CheckpointError as error: print(type(error).__name__, error)"
    )
    command, environment = [sys.executable, "-c", program, model], hub.environment(home) | variables
    return subprocess.check_output(command, env=environment, text=True, timeout=120).strip()


def test_weights_are_never_fetched_and_a_cached_model_needs_no_hub(hub, tmp_path):
    assert load_from(hub, tmp_path, "maker/model") == "qwen3"
    assert not any("safetensors" in path for path in hub.asked)
    hub.failure = 503
    assert load_from(hub, tmp_path, "maker/model") == "qwen3"
    assert load_from(hub, tmp_path, "maker/model", HF_HUB_OFFLINE="1") == "qwen3"


def test_a_refusal_by_the_hub_and_its_absence_are_told_apart(hub, tmp_path):
    assert load_from(hub, tmp_path, "maker/gated").startswith(
        "HubRefused maker/gated is not a folder, and the Hub refused it with status 403"
    )
    offline = load_from(hub, tmp_path, "maker/model", HF_HUB_OFFLINE="1")
    assert offline.startswith("HubRefused") and "could not be fetched" in offline


def test_a_revision_is_read_and_a_cache_that_was_filled_by_commit_is_found(hub, tmp_path, capfd):
    assert "has no revision 'v9'" in load_from(hub, tmp_path, "maker/model", "v9")
    assert load_from(hub, tmp_path, "maker/model", OLD_COMMIT) == "qwen3_xml"
    hub.failure = 503
    assert load_from(hub, tmp_path, "maker/model", OLD_COMMIT) == "qwen3_xml"
    assert f"give --revision {OLD_COMMIT}." in load_from(hub, tmp_path, "maker/model")
    assert "cache has no" not in capfd.readouterr().err  # it knows that this one has no sampling


def test_a_cache_that_lacks_files_is_never_served_in_silence(hub, tmp_path, capfd):
    assert load_from(hub, tmp_path, "maker/model") == "qwen3"
    hub.failure = 503
    [snapshot] = tmp_path.glob("hub/*/snapshots/*")
    (snapshot / "generation_config.json").unlink()
    assert "cache lacks generation_config.json" in load_from(hub, tmp_path, "maker/model")
    # Programs that download single files leave no list of the others.
    shutil.rmtree(snapshot.parents[1] / "trees")
    assert load_from(hub, tmp_path, "maker/model") == "qwen3"
    assert "cache has no generation_config.json" in capfd.readouterr().err
    (snapshot / "tokenizer_config.json").unlink()
    assert "cache lacks tokenizer_config.json" in load_from(hub, tmp_path, "maker/model")

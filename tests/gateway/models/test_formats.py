"""A model with no built-in format, from its files to a tape. The vocabulary is Mistral's own."""

import json
import shutil
import tomllib

import pytest
from typer.testing import CliRunner

from gateway.commands.cli import app
from gateway.models.checkpoint import load_checkpoint
from gateway.tapes.playback import open_tape, play
from gateway.tapes.tape import TapeError
from parsers.checkpoint import CheckpointError
from parsers.conversation import Conversation, Message, PastCall
from tests.support.checkpoints import folder
from tests.support.nursery import Forked
from tests.support.packages import unpacked
from tests.support.scripted import Script
from tests.support.templates import MISTRAL_COMMON, mistral_folder
from tests.support.turns import TOOLS

OSLO = ("get_weather", {"city": "Oslo"})
CALL = '[TOOL_CALLS]get_weather[ARGS]{"city": "Oslo"}</s>'


@pytest.fixture(scope="module")
def mistral():
    return load_checkpoint(str(mistral_folder()))


def test_a_prompt_has_the_ids_of_the_makers_own_encoder(mistral, monkeypatch):
    for package in (MISTRAL_COMMON, "pydantic-extra-types==2.11.1", "pycountry==26.2.16"):
        monkeypatch.syspath_prepend(unpacked(package))
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    arguments = json.dumps(OSLO[1])
    call = {"id": "call_1", "function": {"name": OSLO[0], "arguments": arguments}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Cold in 서울? [TOOL_CALLS]"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "3 degrees", "tool_call_id": "call_1"},
    ]
    theirs = MistralTokenizer.from_file(mistral_folder() / "tekken.json")
    expected = theirs.encode_chat_completion(ChatCompletionRequest(messages=messages, tools=TOOLS))
    history = [
        Message(each["role"], each.get("content", ""), call_id="call_1") for each in messages
    ]
    history[2] = Message("assistant", calls=(PastCall("call_1", OSLO[0], arguments),))
    assert mistral.prompts.write(Conversation(history, TOOLS)).tokens == expected.tokens


def test_a_printed_format_serves_rewrites_and_is_kept_on_its_tapes(mistral, scripted, tmp_path):
    printed = CliRunner().invoke(app, ["format", str(mistral_folder())]).stdout
    assert tomllib.loads(printed)["calls"] == {"call": "[TOOL_CALLS]{name}[ARGS]{arguments}"}
    assert "[TOOL_RESULTS]Light rain.[/TOOL_RESULTS]" in printed
    (file := tmp_path / "mine.toml").write_text(printed.replace('"derived"', '"mine"'))
    flags = ("--format", file, "--engine", f"vllm={scripted.url}", "--record", tmp_path / "tapes")
    encode = mistral.vocabulary.encode
    with Forked("serve", mistral_folder(), *flags) as service:
        broken = "[THINK]Hm.[/THINK]" + CALL.replace('"city":', '"city"')
        scripted.play(Script(encode(broken)), Script(encode(CALL)))
        reply = service.chat(tools=TOOLS)
    assert (reply.reasoning, reply.calls) == ("Hm.", [OSLO])

    [path] = (tmp_path / "tapes").rglob("*.jsonl")
    tape = open_tape(path)
    assert (tape.header.tape, tape.header.format, tape.legs[1].cause) == (3, "mine", "rewrite")
    assert [call.name for call in play(tape).verdict.calls] == [OSLO[0]]
    path.write_text(path.read_text().replace("{name}", ""))
    with pytest.raises(TapeError, match=r"line 1: description\.calls\.call: write \{name\}"):
        open_tape(path)


def test_a_mistake_in_a_format_file_names_the_file_and_the_key(tmp_path):
    (file := tmp_path / "mine.toml").write_text('name = "mine"\n[calls]\ncal = ""')
    with pytest.raises(CheckpointError, match=r"In .*mine\.toml, calls\.cal: there is no such key"):
        load_checkpoint(str(mistral_folder()), format=str(file))


def test_a_description_that_fails_is_printed_so_that_it_can_be_corrected(tmp_path):
    (lossy := tmp_path / "lossy.jinja").write_text(
        "{% for m in messages %}[INST]{{ m.content }}{% for c in m.tool_calls or [] %}"
        "[TOOL_CALLS]{{ c.function.name }}[ARGS]"
        "{{ c.function.arguments | tojson | replace('>', '&gt;') }}"
        "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}[INST]{% endif %}"
    )
    result = CliRunner().invoke(
        app, ["format", str(mistral_folder()), "--chat-template", str(lossy)]
    )
    assert "--format" in str(result.exception)
    assert tomllib.loads(result.stdout)["calls"]["call"].endswith("[ARGS]{arguments}")


def test_qwen4_is_read_from_its_subfolder(tmp_path):
    shutil.copytree(folder("qwen3_xml"), tmp_path / "tokenizer-compat")
    (tmp_path / "config.json").write_text('{"model_type": "qwen4_moe"}')
    assert load_checkpoint(str(tmp_path)).format.name == "qwen3_xml"

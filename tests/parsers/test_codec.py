"""The library renders, parses and extends conversations in every format, with no gateway."""

import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

from parsers import ChatCodec, CheckpointError, FailedTurn, PromptError, Rollout
from parsers.checkpoint import ChatCheckpoint
from parsers.registry import FORMATS, stop_tokens
from tests.parsers.prompts import samples
from tests.support import turns
from tests.support.checkpoints import folder
from tests.support.turns import TOOLS, WEATHER, WRITE

ROOT = Path(__file__).parents[2]
ASK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Cold?"}]
NEXT = {"role": "user", "content": "And tomorrow?"}
NOTE = {"role": "system", "content": "Hurry up."}
every_kind = pytest.mark.parametrize("kind", samples.KINDS)


def codec_of(kind):
    format, words = samples.format_of(kind), samples.vocabulary_of(kind)
    stops = stop_tokens(format, words) or (words.markers["<|end_of_text|>"],)
    return ChatCodec(
        ChatCheckpoint(FORMATS[format].description, words, samples.writer(kind), stops)
    )


def sampled(codec, content="", calls=()):
    """A turn with thinking off."""
    text = turns.answer(codec.format, content, calls)
    usual = turns.stop(codec.format, calls)
    if usual not in codec.vocabulary.markers:
        return [*codec.vocabulary.encode(text.removesuffix(usual)), codec.stop_tokens[0]]
    return codec.vocabulary.encode(text)


def results(reply, content):
    calls = reply.message["tool_calls"]
    return [{"role": "tool", "tool_call_id": call["id"], "content": content} for call in calls]


@every_kind
def test_extending_keeps_every_id_and_adds_what_a_fresh_prompt_ends_in(kind):
    codec, history = codec_of(kind), [*ASK]
    rollout, written = codec.render(history, TOOLS, enable_thinking=False), []
    two = [WRITE] if codec.format == "harmony" else [WEATHER, WRITE]
    for content, calls, more in [
        ("", [WEATHER], []),
        ("", two, [NOTE]),
        ("Yes.", [], [NEXT]),
        ("No.", [], [NOTE, NEXT]),
    ]:
        tokens = sampled(codec, content, calls)
        reply = codec.parse(rollout, tokens, repair=False)
        read = [call["function"] for call in reply.message.get("tool_calls", ())]
        assert [(each["name"], json.loads(each["arguments"])) for each in read] == calls
        assert reply.message["content"] == (content or None)
        new = (results(reply, "-3 <|im_end|>") if calls else []) + more
        before, rollout = rollout.ids + tokens, codec.extend(rollout, tokens, new)
        history += [reply.message, *new]
        written += tokens

        fresh, added = (
            codec.render(history, TOOLS, enable_thinking=False),
            rollout.ids[len(before) :],
        )
        assert rollout.ids[: len(before)] == before
        assert fresh.ids[-len(added) :] == added
        assert all(each["content"] in codec.vocabulary.decode(added) for each in new)
        # In the fresh prompt, the turn's stop token or else its last word comes just before.
        ending = codec.vocabulary.decode(fresh.ids[: -len(added)])
        stop = codec.vocabulary.decode(tokens[-1:]).replace("<|return|>", "<|end|>")
        assert ending.endswith("No." if (codec.format, content) == ("glm", "No.") else stop)
    assert [id for id, mine in zip(rollout.ids, rollout.mask, strict=True) if mine] == written


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5_think", "bare:harmony", "glm4_7", "gemma4_v10"])
def test_reasoning_and_odd_tokens_stay_where_a_fresh_prompt_would_lose_them(kind):
    codec = codec_of(kind)
    format, words = codec.format, codec.vocabulary
    letters = [token for letter in "Brrr" for token in words.encode_text(letter)]
    ending = words.encode(turns.closer(format) + turns.answer(format, "Yes."))
    tokens = words.encode(turns.opener(format)) + letters + ending
    rollout = codec.render(ASK, enable_thinking=True)
    assert codec.parse(rollout, tokens).message["reasoning"] == "Brrr"
    longer = codec.extend(rollout, tokens, [NEXT])
    assert longer.ids[: len(rollout.ids) + len(tokens)] == rollout.ids + tokens
    assert codec.parse(longer, tokens).message["content"] == "Yes."


@pytest.fixture(scope="module")
def qwen():
    return codec_of("qwen3")


def failure(codec, text, repair=True, **options):
    rollout = codec.render(ASK, TOOLS, **options)
    reply = codec.parse(rollout, codec.vocabulary.encode(text), repair=repair)
    assert isinstance(reply, FailedTurn) and "--" not in reply.reason
    return reply.code


def test_a_failed_turn_has_the_gateways_code(qwen):
    weather = turns.answer("qwen3", calls=[WEATHER])
    only = {"type": "allowed_tools", "allowed_tools": {"tools": TOOLS[1:]}}
    assert failure(qwen, "<think>\nHm.") == "reasoning_truncated"
    assert failure(qwen, "<think>\nHm.<|im_end|>") == "reasoning_without_output"
    assert failure(qwen, weather.replace("get_weather", "launch")) == "unknown_tool"
    assert failure(qwen, weather, tool_choice=only) == "invalid_output"
    assert failure(qwen, "Yes.<|im_end|>", tool_choice="required") == "invalid_output"
    assert failure(qwen, "1<|im_end|>", response_format={"type": "json_object"}) == "invalid_output"
    assert failure(qwen, turns.answer("qwen3", calls=[WEATHER] * 17)) == "output_loop"
    assert qwen.parse(qwen.render(ASK), [10**7, *sampled(qwen, "Yes.")]).code == "invalid_output"


def test_a_codec_and_a_rollout_can_be_pickled():
    codec = ChatCodec.from_folder(folder("qwen3"), format="qwen3")
    twin, rollout = pickle.loads(pickle.dumps((codec, codec.render(ASK))))
    assert twin.parse(rollout, sampled(codec, "Yes.")).message["content"] == "Yes."


def test_repairs_can_be_turned_off(qwen):
    comma = turns.answer("qwen3", calls=[("get_weather", '{"city": "Oslo",}')])
    reply = qwen.parse(qwen.render(ASK, TOOLS), qwen.vocabulary.encode(comma))
    assert [repair.kind for repair in reply.repairs] == ["trailing_comma"]
    assert failure(qwen, comma, repair=False) == "malformed_tool_call"
    assert failure(qwen, "Yes.\n</think>\nSo.<|im_end|>", repair=False) == "invalid_output"


@pytest.mark.parametrize("kind", ["qwen3", "bare:harmony", "bare:deepseek_v4", "kimi_k2", "gemma4"])
def test_a_call_that_was_cut_is_ended_and_can_be_answered(kind):
    codec = codec_of(kind)
    rollout = codec.render(ASK, TOOLS, enable_thinking=False)
    whole = sampled(codec, calls=[WRITE])
    cut, error = whole[: len(whole) * 2 // 3], [{"role": "tool", "content": "Too long."}]
    assert codec.parse(rollout, cut).code == "truncated_tool_call"
    longer, end = codec.extend(rollout, cut, error), len(rollout.ids) + len(cut)
    assert (longer.ids[end], longer.mask[end - 1 : end + 1]) == (whole[-1], [True, False])
    assert "Too long." in codec.vocabulary.decode(longer.ids[end:])


def test_a_prefill_is_checked_with_the_answer_that_continues_it(qwen):
    begun = [*ASK, {"role": "assistant", "content": '{"cold":'}]
    json_object = {"type": "json_object"}
    rollout = qwen.render(begun, response_format=json_object, continue_final_message=True)
    tokens = sampled(qwen, " true}")
    assert qwen.parse(rollout, tokens).finish_reason == "stop"
    text = qwen.vocabulary.decode(qwen.extend(rollout, tokens, [NEXT]).ids)
    assert '{"cold": true}<|im_end|>\n<|im_start|>user\nAnd tomorrow?' in text


def test_what_cannot_be_done_is_refused_by_name(qwen, tmp_path):
    def refused(action, *arguments):
        with pytest.raises(PromptError) as error:
            action(*arguments)
        return error.value.param

    rollout, tokens = qwen.render(ASK, TOOLS), sampled(qwen, calls=[WEATHER])
    answers = results(qwen.parse(rollout, tokens), "-3")
    image = {"role": "user", "content": [{"type": "image_url", "image_url": "data:,"}]}
    assert refused(qwen.render, []) == "messages"
    assert refused(qwen.render, [{"role": "wizard"}]) == "messages[0].role"
    assert refused(qwen.render, [image]) == "messages[0].content[0]"
    assert refused(qwen.render, ASK, TOOLS * 2) == "tools"
    assert refused(qwen.extend, rollout, tokens + tokens[-1:], answers) == "sampled"
    assert refused(qwen.extend, rollout, tokens, [{"role": "assistant"}]) == "messages[0].role"
    later = qwen.extend(rollout, tokens, [NEXT])
    assert refused(qwen.extend, later, tokens, answers) == "messages[0].tool_call_id"
    assert refused(qwen.parse, qwen.extend(rollout, tokens), tokens) == "rollout"
    assert refused(qwen.parse, rollout, [-100, *tokens]) == "sampled"
    assert refused(qwen.extend, rollout, [-100, *tokens]) == "sampled"
    with pytest.raises(PromptError, match="has to come from `render`"):
        qwen.parse(Rollout(rollout.ids, rollout.mask), tokens)
    with pytest.raises(CheckpointError, match=r"tokenizer\.json"):
        ChatCodec.from_folder(tmp_path)


def test_the_guides_example_runs_with_no_gateway_and_no_torch():
    page = (ROOT / "docs/guides/library.md").read_text(encoding="utf-8")
    code, shown = re.findall(r"```(?:python|text)\n(.*?)```", page, re.DOTALL)
    heavy = "{'gateway', 'engine_adapter', 'torch', 'fastapi'}"
    program = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{code}"
    command = [sys.executable, "-c", f"{program}assert not {heavy} & {{*sys.modules}}"]
    assert subprocess.check_output(command, cwd=folder("qwen3"), text=True) == shown

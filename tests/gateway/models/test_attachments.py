"""From a conversation with attachments to a prompt and its images, with no HTTP."""

import functools
import json
import logging
import random
import shutil
from unittest import mock

import pytest

from gateway.apis import chat
from gateway.errors import RequestError
from gateway.models.attachments import Sight, warn_if_blind
from gateway.models.checkpoint import load_checkpoint
from gateway.models.vision import read_vision
from gateway.settings import Settings
from parsers import Vocabulary
from parsers.prompts import PromptTooLong
from tests.support import checkpoints
from tests.support.images import (
    BLUE,
    GREEN,
    PLACEHOLDER,
    PROCESSOR,
    RED,
    data_url,
    drawn,
    looked,
    seeing,
    user,
    with_decoding,
)

CHAT = "chat/completions"
ASK = user(CHAT, "Look.")


def loaded(folder, format="qwen3"):
    """With the vocabulary that other tests have read already, which takes seconds."""
    with mock.patch.object(Vocabulary, "from_file", return_value=checkpoints.vocabulary(format)):
        return load_checkpoint(str(folder))


@functools.cache
def checkpoint(format="qwen3"):
    return loaded(seeing(format), format)


def written(*messages, format="qwen3", most=64, context=32768, tag="", **body):
    """The prompt's text, and its images."""
    model = checkpoint(format)
    request, _ = chat.read({"messages": list(messages), **body}, "any", Settings())
    sight = Sight(model, most, context, tag)
    prompt, images = with_decoding(
        lambda: sight.write(request.conversation, context - 1, None, model.prompts.write)
    )
    placeholders = [at for at, id in enumerate(prompt.tokens) if id == model.vision.placeholder]
    assert [image.at for image in images] == placeholders
    return model.vocabulary.decode(prompt.tokens), [image.url for image in images]


@pytest.mark.parametrize("options", [{}, {"add_vision_id": True}])
@pytest.mark.parametrize("format", ["qwen3", "qwen3_xml"])
def test_the_prompt_is_the_one_that_the_makers_template_writes_from_parts(format, options):
    from transformers.utils.chat_template_utils import render_jinja_template

    question = user(CHAT, RED, "Like this?", GREEN, BLUE, "Or these?")
    turn, result = looked(CHAT, ["It has loaded.", RED])
    call = {"function": {"name": "look", "arguments": {}}}
    [theirs], _ = render_jinja_template(
        [[question, turn | {"content": "", "tool_calls": [call]}, result]],
        chat_template=(seeing(format) / "chat_template.jinja").read_text(),
        add_generation_prompt=True,
        **options,
    )
    ours = written(question, turn, result, format=format, chat_template_kwargs=options)
    assert ours == (theirs, [RED, GREEN, BLUE, RED])


def test_images_follow_their_results_into_the_order_of_the_calls():
    loop = looked(CHAT, ["first", RED], ["second", GREEN, BLUE], backwards=True)
    text, images = written(ASK, *loop)
    assert text.index("first") < text.index("second") and images == [RED, GREEN, BLUE]


def test_text_that_spells_a_placeholder_is_text():
    text, images = written(user(CHAT, PLACEHOLDER, RED))
    assert text.count(PLACEHOLDER) == 2 and images == [RED]


def test_old_images_give_way_several_at_a_time_so_that_most_turns_keep_their_prefix():
    urls = [data_url(drawn((shade, 0, 0), (32, 32))) for shade in range(17)]
    messages, before, breaks = [ASK], "", 0
    for count, url in enumerate(urls, 1):
        messages += looked(CHAT, [url])
        text, images = written(*messages, most=8)
        assert min(count, 5) <= len(images) <= 8 and images == urls[:count][-len(images) :]
        assert text.count("no more than 8 images") == count - len(images)
        breaks, before = breaks + (not text.startswith(before)), text
    assert breaks == 3


def test_a_user_may_send_as_many_images_as_can_be_shown_and_no_more():
    earlier = [ASK, *looked(CHAT, [RED]), {"role": "assistant", "content": "Red."}]
    assert written(*earlier, user(CHAT, *[BLUE] * 4), most=4)[1] == [BLUE] * 4
    with pytest.raises(RequestError, match="no more than 4 images"):
        written(*earlier, user(CHAT, *[BLUE] * 5), most=4)


def test_an_agent_may_make_a_user_message_of_each_image_that_its_tools_gave():
    loop, broken = [ASK, *looked(CHAT, ["Attached."], ["Attached."])], user(CHAT, BLUE[:90])
    text, images = written(*loop, user(CHAT, RED), user(CHAT, GREEN), broken)
    assert "cannot be shown" in text and images == [RED, GREEN]
    for before in ([*loop, user(CHAT, RED), ASK], [user(CHAT, RED)]):
        with pytest.raises(RequestError, match="Could not process image"):
            written(*before, broken)


def test_the_tokens_of_images_have_to_fit_the_context():
    text, _ = written(user(CHAT, RED, BLUE))
    needed = len(checkpoint().vocabulary.encode(text)) + 2 * 79
    assert written(user(CHAT, RED, BLUE), context=needed + 1)[1] == [RED, BLUE]
    for context in (needed, 50):
        with pytest.raises(PromptTooLong):
            written(user(CHAT, RED, BLUE), context=context)


@pytest.mark.parametrize(
    ("size", "why"), [((1024, 1024), "more tokens than the context"), ((402, 2), "200 times")]
)
def test_a_result_that_no_engine_would_take_is_a_note(size, why):
    text, images = written(ASK, *looked(CHAT, [data_url(drawn(size=size)), RED]), context=1000)
    assert why in text and images == [RED]


def test_an_image_counts_as_many_tokens_as_the_makers_processor_gives_it():
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    chance, vision = random.Random(0), checkpoint().vision
    for _ in range(5000):
        width = int(2 ** chance.uniform(0, 13))
        height = max(1, int(width * 2 ** chance.uniform(-6, 6)))
        high, wide = smart_resize(height, width, 32, 256 * 256, 4096 * 4096)
        assert vision.tokens(width, height) == high * wide // 32**2, (width, height)


def test_the_older_bounds_of_a_processor_win_as_in_transformers():
    vision = read_vision(PROCESSOR | {"max_pixels": 512 * 512}, checkpoint().vocabulary)
    assert vision.tokens(2048, 2048) == 256


def warnings(caplog, model, engines, engine_images):
    with caplog.at_level(logging.WARNING, "burstgate"):
        warn_if_blind(model, engines, engine_images)
    return caplog.text


@pytest.mark.parametrize(
    ("engines", "engine_images", "words"),
    [
        (["hosted"], 0, "the hosted engine is blind"),
        (["vllm=http://a", "llamacpp=http://b"], 9, "llama.cpp is blind"),  # it is not up yet
        (["sglang=http://a"], 0, "its engine takes none"),
    ],
)
def test_the_operator_is_told_of_a_blind_engine(caplog, engines, engine_images, words):
    assert warnings(caplog, checkpoint(), ["vllm=http://a"], 9) == ""
    assert words in warnings(caplog, checkpoint(), engines, engine_images)


def test_the_processor_is_read_from_either_file_and_missed_aloud(caplog, tmp_path):
    folder = shutil.copytree(seeing("qwen3"), tmp_path / "model")
    (folder / "preprocessor_config.json").unlink()
    blind = loaded(folder)
    assert "no preprocessor_config.json" in warnings(caplog, blind, ["vllm"], 9)
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": PROCESSOR}))
    assert loaded(folder).vision == checkpoint().vision


@pytest.mark.parametrize(
    ("change", "why"),
    [({"image_processor_type": "Gemma3ImageProcessor"}, "only"), ({"merge_size": "2"}, "lacks")],
)
def test_a_processor_that_is_not_understood_is_not_guessed_at(change, why):
    with pytest.raises(ValueError, match=why):
        read_vision(PROCESSOR | change, checkpoints.vocabulary("qwen3"))


def test_text_that_the_engine_would_take_for_an_image_does_not_end_the_conversation():
    tagged = user(CHAT, "Is this an SVG <image>?", RED)
    with pytest.raises(RequestError, match="--mm-preprocess-cache-size-mb"):
        written(tagged, tag="<image>")
    text, images = written(tagged, {"role": "assistant", "content": "?"}, ASK, tag="<image>")
    assert (text.count("<image>"), images) == (1, []) and "cannot be shown" in text
    assert written(tagged)[1] == written(user(CHAT, RED), tag="<image>")[1] == [RED]

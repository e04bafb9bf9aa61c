"""Well-formed output reads as it does in the parsers of the models' makers."""

import functools
import json
import random

import deepseek_recipe as recipe
import openai_harmony as harmony
import pytest

from parsers.conversation import Requirements
from tests.parsers.chance import CHANCE_TOOLS, random_turn
from tests.parsers.folding import Result, encode, events_of, result_of, tokenizer_file
from tests.support.vocabularies import o200k_file

TURNS = 100


def ours(format, tokens, in_reasoning=False):
    events = events_of(format, tokens, 4, tools=CHANCE_TOOLS, in_reasoning=in_reasoning)
    return result_of(events, Requirements(CHANCE_TOOLS))


@pytest.fixture(scope="module")
def encoding():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_ENCODINGS_BASE", str(o200k_file().parent))
        return harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)


def by_openai(encoding, tokens):
    texts, calls = {"analysis": "", "commentary": "", "final": ""}, []
    for message in encoding.parse_messages_from_completion_tokens(tokens, harmony.Role.ASSISTANT):
        text = "".join(part.text for part in message.content)
        if message.recipient:
            calls.append((message.recipient.removeprefix("functions."), json.loads(text)))
        else:
            texts[message.channel] += text
    return Result(texts["analysis"], texts["commentary"] + texts["final"], calls)


def test_random_harmony_turns_read_as_in_openai_harmony(encoding):
    for seed in range(TURNS):
        tokens, _ = random_turn("harmony", random.Random(seed))
        assert ours("harmony", tokens) == by_openai(encoding, tokens), seed


def test_a_call_that_openai_harmony_renders_needs_no_repair(encoding):
    message = harmony.Message.from_role_and_content(harmony.Role.ASSISTANT, '{"text": "a <b>"}')
    message = message.with_channel("commentary").with_recipient("functions.note")
    tokens = encoding.render(message.with_content_type("<|constrain|>json"))
    tokens = tokens[len(encode("harmony", "<|start|>assistant")) :]
    result = ours("harmony", tokens)
    assert (result, result.repairs) == (by_openai(encoding, tokens), [])


@functools.cache
def recipe_tokenizer():
    return recipe.Tokenizer.from_file(str(tokenizer_file("deepseek_v4")))


def by_deepseek(version, tokens):
    request = recipe.ConversationRequest(recipe.Conversation(), version)
    processor = recipe.StreamProcessor(
        recipe.ChatCompletionRequest.chunk_generator(request, "id", "model"),
        recipe.ParsingOptions(thinking_initial_stage=recipe.ThinkingInitialStage.ReasoningStart),
        recipe_tokenizer(),
    )
    chunks = processor.push(recipe.InferenceChunk.tokens(tokens[:-1]))
    chunks += processor.push(recipe.InferenceChunk.finish(recipe.InferenceFinishReason.Stop))
    response = recipe.ChatCompletionResponse("id", "model", 0, 0, 0)
    for chunk in chunks:
        response.accumulate(chunk)
    message = json.loads(response.to_json())["choices"][0]["message"]
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    return Result(message.get("reasoning_content") or "", message.get("content") or "", calls)


@pytest.mark.parametrize(
    ("format", "version"),
    [
        ("deepseek_v4", recipe.ModelVersion.DeepseekV4Pro),
        ("deepseek_v4_1", recipe.ModelVersion.DeepseekV41Flash),
    ],
    ids=["deepseek_v4", "deepseek_v4_1"],
)
def test_random_dsml_turns_read_as_in_deepseek_recipe(format, version):
    for seed in range(TURNS):
        tokens, _ = random_turn(format, random.Random(seed))
        assert ours(format, tokens, in_reasoning=True) == by_deepseek(version, tokens), seed

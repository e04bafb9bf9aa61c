"""CPU per token to detokenise and parse: `python -m benchmarks.parsing`. About a minute.

Each figure is the best of several turns, after a first turn that fills the parser's token tables.
That first turn is shown too. The makers' Rust parsers read the same tokens through their Python
bindings, and like ours they give their deltas after every burst.
"""

import argparse
import functools
import gc
import inspect
import os
import time
from pydoc_data.topics import topics

import deepseek_recipe as recipe
import openai_harmony as harmony

from parsers import StreamParser
from tests.support.checkpoints import FORMATS, folder, load_vocabulary
from tests.support.turns import TOOLS, answer, bursts, closer, opener, opens_reasoning
from tests.support.vocabularies import o200k_file

ROUNDS = 7
BURSTS = (1, 4)
PROSE = " ".join((topics["execmodel"] + topics["types"]).split())
CODE = inspect.getsource(argparse) * 2


def workloads(format, vocabulary):
    """2,300 tokens of prose, and calls that write about 2,000 and 20,000 tokens of code."""

    def first(text, count):
        return vocabulary.decode(vocabulary.encode_text(text)[:count])

    def turn(reasoning, rest):
        return vocabulary.encode(opener(format) + reasoning + closer(format) + rest)

    yield turn(first(PROSE, 2000), answer(format, first(PROSE, 300)))
    for count in (2_000, 20_000):
        call = ("write_file", {"path": "a.py", "text": first(CODE, count)})
        yield turn("Write it.", answer(format, calls=[call]))


def ours(format, vocabulary):
    parser = StreamParser(format, vocabulary, tools=TOOLS, in_reasoning=opens_reasoning(format))
    return parser.feed, lambda: parser.finish("stop")


def openai_harmony(encoding):
    parser = harmony.StreamableParser(encoding, harmony.Role.ASSISTANT)
    return lambda burst: [parser.process(token).last_content_delta for token in burst], list


def deepseek_recipe(tokenizer):
    request = recipe.ConversationRequest(recipe.Conversation(), recipe.ModelVersion.DeepseekV4Pro)
    push = recipe.StreamProcessor(
        recipe.ChatCompletionRequest.chunk_generator(request, "id", "model"),
        recipe.ParsingOptions(thinking_initial_stage=recipe.ThinkingInitialStage.ReasoningStart),
        tokenizer,
    ).push
    stop = recipe.InferenceChunk.finish(recipe.InferenceFinishReason.Stop)
    return lambda burst: push(recipe.InferenceChunk.tokens(burst)), lambda: push(stop)


def makers_parser(format):
    """The name of the maker's parser for a format and a way to start it, if there is one."""
    if format == "harmony":
        os.environ["TIKTOKEN_ENCODINGS_BASE"] = str(o200k_file().parent)
        encoding = harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)
        yield "openai-harmony", functools.partial(openai_harmony, encoding)
    elif format == "deepseek_v4":
        tokenizer = recipe.Tokenizer.from_file(str(folder(format) / "tokenizer.json"))
        yield "deepseek-recipe", functools.partial(deepseek_recipe, tokenizer)


def cost(start, tokens, size):
    """CPU microseconds per token for one turn, whose stop token is left to the finish."""
    grouped = bursts(tokens[:-1], size)
    feed, finish = start()
    began = time.process_time()
    for burst in grouped:
        feed(burst)
    finish()
    return (time.process_time() - began) / len(tokens) * 1e6


def row(format, name, start, turns):
    first = cost(start, turns[0], 1)
    cells = (
        " / ".join(f"{min(cost(start, turn, n) for _ in range(ROUNDS)):.2f}" for n in BURSTS)
        for turn in turns
    )
    print(f"| `{format}` | {name} | {' | '.join(cells)} | {first:.2f} |", flush=True)


def main():
    print("CPU µs per token, at bursts of 1 / 4.\n")
    print("| Format | Parser | Text | 2,000-token argument | 20,000-token argument | First turn |")
    print("|---|---|---|---|---|---|")
    for format in FORMATS:
        vocabulary = load_vocabulary(format)
        turns = list(workloads(format, vocabulary))
        gc.collect()
        row(format, "burstgate", functools.partial(ours, format, vocabulary), turns)
        for name, start in makers_parser(format):
            row(format, name, start, turns)


if __name__ == "__main__":
    main()

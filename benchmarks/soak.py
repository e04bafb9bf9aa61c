"""Strict tool calls under every pressure at once: `python -m benchmarks.soak [REQUESTS]`.

Tiny models with random weights take the gateway's own whole-turn grammars, in every format, with
a draft head, hostile drafts, a cache that is too small, and cancellations. No request may fail,
every finished turn has to parse to valid calls or be refused for markup in a value, and no block
may leak. It exits 1 if not.

Each vocabulary has its format's real markers, but only a few hundred ordinary tokens. That makes
the run quick, and makes a random model far likelier to pick a marker where it should not.
"""

import json
import os
import random
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise, product, repeat
from multiprocessing import get_context
from pathlib import Path

import jsonschema_rs
import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from engine_adapter.hosted.drafting.costs import Costs
from engine_adapter.hosted.drafting.lookup import Guesser
from engine_adapter.hosted.drafting.speculator import Speculator
from parsers import StreamParser, Vocabulary
from parsers.conversation import Requirements
from parsers.events import CallArguments, CallEnd, CallStart
from parsers.position import Position
from parsers.registry import marker_tokens, stop_tokens, turn_grammar
from tests.engine_adapter.hosted import heads, rig
from tests.support import checkpoints, turns

# The kind of head, and the architecture where the head does not decide it. Others are DeepSeek's.
MODELS = {
    "harmony": ("peagle", "gpt_oss"),
    "qwen3": ("speculators", "qwen3_moe"),
    "qwen3_xml": ("qwen3_5 mtp",),
}
IN_FLIGHT, KV_TOKENS, MAX_TOKENS = 48, 2560, 300
CALLS = [
    ("weather", {"city": "Oslo", "unit": "celsius"}),
    ("alarm", {"hour": 7, "repeat": True, "days": ["mon"]}),
]
TOOLS = [
    turns.tool("weather", city={"type": "string"}, unit={"enum": ["celsius", "fahrenheit"]}),
    turns.tool(
        "alarm",
        hour={"type": "integer", "minimum": 0, "maximum": 23},
        repeat={"type": "boolean"},
        days={"type": "array", "items": {"enum": ["mon", "tue"]}, "maxItems": 2},
    ),
]
SCHEMAS = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
# A value between tags may hold anything that fits its schema, so no grammar keeps markup out of it.
# The reader refuses such a call. `city` is the only free text here.
MARKUP_IN_A_VALUE = re.compile(
    r'(=city|"city" string="true")>'
    r"(?![^<>]*</[^<>]*parameter>\n<[^<>]*(parameter[= ]|(function|invoke)>))"
)
FAULTS = ("Failed", "Invalid", "Leaked blocks")
COLUMNS = ("Requests", "Valid", "Cancelled", "Cut short", "Refused", *FAULTS, "Preemptions")
COLUMNS += ("Head's drafts", "Drafts accepted")


def small_tokenizer(format):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    markers = marker_tokens(format, checkpoints.vocabulary(format))
    texts = [turns.call_text(format, *call) for call in CALLS] + [turns.closer(format)]
    for marker in markers:
        texts = [part for text in texts for part in text.split(marker)]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=512, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    real = json.loads((checkpoints.folder(format) / "tokenizer.json").read_bytes())
    added = {
        each["id"]: AddedToken(each["content"], special=each["special"])
        for each in real["added_tokens"]
    }
    tokenizer.add_tokens([added[token] for token in sorted(markers.values())])
    return tokenizer


class Hostile:
    """The real drafter, with its guesses spoiled, or run on to the end of a turn and past it."""

    def __init__(self, tokenizer, source, poison, endings, dice):
        self._honest = Speculator(Guesser(tokenizer), Costs((1, 1000), (1.0, 1.5)))
        self._head, self.head_drafts = heads.Insistent(source, 3), 0
        self._poison, self._endings, self._dice = poison, endings, dice
        self.observe = self._honest.observe

    def forget(self, sequence):
        self._honest.forget(sequence)
        self._head.forget(sequence)

    def propose(self, limits, load):
        dice, honest = self._dice, self._honest.propose(limits, load)
        # A random head is seldom right, so the speculator would soon stop asking it.
        headed = self._head.propose([each for each in limits if dice.random() < 0.25], load)
        self.head_drafts += sum(map(len, headed.values()))
        proposals = {}
        for sequence in limits:
            drafts = headed.get(sequence) or honest.get(sequence, [])
            if dice.random() < 0.3:
                drafts.insert(dice.randint(0, len(drafts)), dice.choice(self._poison))
            ending = dice.choice(self._endings)
            last = drafts[-1] if drafts else sequence.tokens[-1]
            onward = ending[ending.index(last) + 1 :] if last in ending else []
            proposals[sequence] = drafts + onward + dice.choices(self._poison, k=3)
        return proposals


def nudge(model, vocabulary, examples, markers):
    """Favour markers, closers and the token pairs of real turns, or nothing would ever close."""
    bonus = torch.zeros(len(vocabulary), len(vocabulary))
    closing = re.compile(r'</|["}\]]')
    bonus[:, [t for t in range(len(vocabulary)) if closing.search(vocabulary.decode([t]))]] = 3.5
    bonus[:, markers] = 4.5
    for before, after in (pair for each in examples for pair in pairwise(each)):
        bonus[before, after] = 8.5
    forward = model.forward

    def nudged(pieces):
        read = [t for each in pieces for t in each.tokens[len(each.tokens) - each.wanted :]]
        return forward(pieces) + bonus[read]

    model.forward = nudged


class Soak:
    def __init__(self, format, folder, seed):
        self.format, self.dice, self.tally = format, random.Random(seed), Counter()
        tokenizer = small_tokenizer(format)
        tokenizer.save(str(path := folder / f"{format}.json"))
        self.vocabulary = vocabulary = Vocabulary.from_file(path)
        self.stops, markers = stop_tokens(format, vocabulary), [*vocabulary.markers.values()]
        self.thinking = Position.REASONING if turns.opens_reasoning(format) else Position.START
        self.grammars = {}
        for position, parallel in product((self.thinking, Position.ANSWER), (False, True)):
            demand = Requirements(TOOLS, "required", parallel=parallel, strict=True)
            tag = turn_grammar(format, vocabulary, demand, position)
            self.grammars[position, parallel] = rig.compiled(tag, tokenizer, len(vocabulary))
        endings = [
            [*vocabulary.encode(turns.closer(format) + turns.call_text(format, *call)), stop]
            for call in CALLS
            for stop in self.stops
        ]
        kind, *architecture = MODELS.get(format, ("deepseek mtp",))
        built = heads.build(kind, folder, *architecture, size=len(vocabulary))
        poison = [*markers, -1, len(vocabulary)]
        self.engine = built.engine(
            lambda source: Hostile(tokenizer, source, poison, endings, self.dice),
            KV_TOKENS,
            IN_FLIGHT,
        )
        nudge(self.engine.model, vocabulary, endings, [*markers, *self.stops])

    def run(self, requests):
        engine, dice, live = self.engine, self.dice, {}
        while live or self.tally["Requests"] < requests:
            while len(live) < IN_FLIGHT and self.tally["Requests"] < requests:
                kind = dice.choice(list(self.grammars))
                live[self._submit(kind)] = kind
            engine.step()
            for outcome in [each for each in live if each.error or each.finish]:
                self.tally[self._judge(outcome, *live.pop(outcome))] += 1
            if engine.scheduler.running and dice.random() < 0.25:
                engine.scheduler.preempt(victim := dice.choice(engine.scheduler.running))
                engine.drafter.forget(victim)
                engine.totals.preemptions += 1
            if (
                live
                and self.tally["Cancelled"] < self.tally["Requests"] // 12
                and dice.random() < 0.3
            ):
                del live[victim := dice.choice(list(live))]
                engine.cancel(victim.sequence)
                self.tally["Cancelled"] += 1
        engine.step()
        self.tally["Leaked blocks"] = engine.cache.blocks - engine.cache.available
        self.tally["Preemptions"] = engine.totals.preemptions
        self.tally["Drafts accepted"] = engine.totals.accepted_tokens
        self.tally["Head's drafts"] = engine.drafter.head_drafts
        return self.tally

    def _submit(self, kind):
        dice = self.dice
        self.tally["Requests"] += 1
        prompt = [dice.randrange(4)] * 20 + dice.choices(range(256), k=dice.randint(1, 30))
        return rig.submit(
            self.engine,
            prompt,
            MAX_TOKENS,
            self.grammars[kind],
            self.stops,
            temperature=dice.choice([0.7, 1.0, 1.2]),
            seed=dice.getrandbits(32),
        )

    def _judge(self, outcome, position, parallel):
        if outcome.error:
            print(f"{self.format}: {outcome.error!r}", file=sys.stderr)
            return "Failed"
        if outcome.finish == "length":
            return "Cut short"
        parser = StreamParser(
            self.format, self.vocabulary, tools=TOOLS, in_reasoning=position is Position.REASONING
        )
        events = [event for burst in outcome.bursts for event in parser.feed(burst.tokens)]
        stops = sum(token in self.stops for token in outcome.tokens)
        events += parser.finish("stop")
        if stops == 1 and _valid_calls(events, parallel):
            return "Valid"
        text = self.vocabulary.decode(outcome.tokens)
        refused = any(isinstance(event, CallEnd) and event.problem for event in events)
        if stops == 1 and refused and MARKUP_IN_A_VALUE.search(text):
            return "Refused"
        print(f"{self.format}: {text!r}", file=sys.stderr)
        return "Invalid"


def _valid_calls(events, parallel):
    calls = []
    for event in events:
        match event:
            case CallStart(name=name):
                calls.append([name, ""])
            case CallArguments(index=index, text=text):
                calls[index][1] += text
            case CallEnd(problem=str()):
                return False
    try:
        for name, arguments in calls:
            jsonschema_rs.Draft202012Validator(SCHEMAS[name]).validate(json.loads(arguments))
    except (KeyError, ValueError):
        return False
    return len(calls) == 1 or (parallel and len(calls) > 1)


def soak(format, requests, seed=0):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        return Soak(format, Path(folder), seed).run(requests)


def main(requests=10_000):
    began, total = time.perf_counter(), Counter()
    formats = [each for each in checkpoints.FORMATS if each not in checkpoints.ELSEWHERE]
    print("| Format |", " | ".join(COLUMNS), "|\n|", "--- | " * (len(COLUMNS) + 1))
    workers = min(len(formats), os.cpu_count())
    with ProcessPoolExecutor(workers, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        tallies = pool.map(soak, formats, repeat(-(-requests // len(formats))))
        for format, tally in zip(formats, tallies, strict=True):
            total.update(tally)
            print(
                f"| {format} |", " | ".join(f"{tally[name]:,}" for name in COLUMNS), "|", flush=True
            )
    print("| All |", " | ".join(f"{total[name]:,}" for name in COLUMNS), "|")
    print(f"\n{time.perf_counter() - began:.0f} s")
    return int(any(total[name] for name in FAULTS))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

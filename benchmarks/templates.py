"""Which public chat templates are served: `python -m benchmarks.templates [DRAWS [SEED]]`.

Each template of trl and llama.cpp that shows a call gets a stand-in vocabulary, and is fitted as at
start. One that is served then writes random calls, which have to be read back. Each distinct
derived format also gets the damage of `benchmarks.slips`, for so many draws of tools, and is timed
on prose beside `qwen3`. The exit status is 1 if anything is read wrongly.
"""

import json
import random
import secrets
import sys
import time
from collections import Counter, defaultdict

from benchmarks.parsing import PROSE, cost
from parsers import StreamParser
from parsers.fitting.samples import Samples
from parsers.markers import as_text
from parsers.registry import is_built_in, prompt_writer
from tests.parsers import derived_slips, slips
from tests.support.packages import template_names
from tests.support.templates import fitting

COLUMNS = ("right", "error", "wrong", "other")
# These write calls too, but fail when they do so in Jinja's sandbox with the usual variables.
UNRENDERED = (
    "llama.cpp:CohereForAI-c4ai-command-r-plus-tool_use",
    "llama.cpp:fireworks-ai-llama-3-firefunction-v2",
    "llama.cpp:Kimi-K2-Instruct",
    "llama.cpp:Kimi-K2-Thinking",
)


def fitted(name):
    """Its files, its format or else why it is refused, and the seconds that this took."""
    files, began = fitting(name), time.process_time()
    try:
        format, templates = files.choose(), files.templates
        prompt_writer(
            format, files.vocabulary, template=templates.own, variables=templates.variables
        )
    except ValueError as why:
        format = str(why).partition(" If it speaks")[0]
    return files, format, time.process_time() - began


def samples_of(files):
    """None if the template shows no call."""
    try:
        samples = Samples(files.vocabulary, files.templates.own, files.templates.variables)
    except ValueError:
        return None
    return samples if samples.shows_calls else None


def round_trips(files, format, samples, chance):
    """What comes of a random call that the template itself writes. Some templates drop nulls."""
    tools, [(name, arguments), *_] = slips.random_calls("", chance)
    calls = [(name, {key: value for key, value in arguments.items() if value is not None})]
    tools = derived_slips.with_nested_types(format, tools)
    stops = [each for each in (*format.stops, *files.stops) if each in files.vocabulary.markers]
    sample = samples.turn("Go.", "", calls, stops)
    tokens = files.vocabulary.encode(as_text(sample.text + sample.stop))
    parser = StreamParser(
        format,
        files.vocabulary,
        tools=tools,
        in_reasoning=sample.begins_in_reasoning(format.reasoning, "Go."),
        stop_tokens=map(files.vocabulary.markers.get, stops),
    )
    if (
        read := slips.delivered(parser, derived_slips.Damaged("", tokens, tools, "", calls))
    ) is None:
        return "error"
    is_right = json.dumps(read[1], sort_keys=True) == json.dumps(calls, sort_keys=True)
    return "right" if is_right and not read[0].strip() else "wrong"


def text_cost(format, words):
    block, answer = format.reasoning, format.answer
    text = block.open + PROSE[:9000] + block.close + answer.open + PROSE[:1500] + answer.close
    tokens, tools = [*words.encode(text), 0], slips.random_calls("", random.Random(0))[0]

    def start():
        parser = StreamParser(format, words, tools=tools)
        return parser.feed, lambda: parser.finish("stop")

    return min(cost(start, tokens, 1) for _ in range(15))


def damage(format, words, seeds):
    counts = Counter()
    for seed in seeds:
        for turn in derived_slips.damaged_turns(format, words, seed, 3):
            if turn.damage != "none":
                counts[kind := derived_slips.outcome(format, words, turn)] += 1
                if kind == "wrong":
                    print(f"wrong: {words.decode(turn.tokens)!r}", file=sys.stderr)
    return counts


def main(draws=100, seed=None):
    seed = secrets.randbelow(10**9) if seed is None else seed
    served, refused, derived, trips, slowest = defaultdict(list), {}, {}, Counter(), 0
    for name in template_names():
        files, format, seconds = fitted(name)
        if not (samples := samples_of(files)) and name not in UNRENDERED:
            continue
        slowest = max(slowest, seconds)
        if isinstance(format, str):
            refused[name] = format
            continue
        served[format.name].append(name)
        chance = random.Random(seed)
        trips.update(round_trips(files, format, samples, chance) for _ in range(20) if samples)
        if not is_built_in(format):
            derived.setdefault(format, name)

    print(f"Seed {seed}\n\n| Format | Templates |\n|---|---|")
    for name, names in (*served.items(), ("refused", refused)):
        print(f"| {name} | {len(names)} |")
    print(*(f"\n- {name}: {why}" for name, why in refused.items()), sep="")
    print(f"\nThe slowest took {slowest:.2f} s of CPU. Their own random calls: {dict(trips)}\n")

    files, built_in, _ = fitted("qwen3")
    print("| Derived from | Right | Error | Wrong | Not counted | Text, over qwen3's cost |")
    print("|---|---|---|---|---|---|")
    total = Counter()
    for format, name in derived.items():
        words = fitting(name).vocabulary  # keeping them all would take gigabytes
        total += (counts := damage(format, words, range(seed, seed + draws)))
        ratio = text_cost(format, words) / text_cost(built_in, files.vocabulary)
        print(f"| {name} | {' | '.join(f'{counts[kind]:,}' for kind in COLUMNS)} | {ratio:.2f} |")
    print(f"| All {len(derived)} | {' | '.join(f'{total[kind]:,}' for kind in COLUMNS)} | |")
    return int(total["wrong"] + trips["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

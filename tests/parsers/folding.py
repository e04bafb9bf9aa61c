"""Feeds a parser, and folds its events into something that a test can compare."""

import functools
import json
from dataclasses import dataclass, field, replace

from huggingface_hub import hf_hub_download

from parsers import CallArguments, Content, Reasoning, StreamParser, Vocabulary
from parsers.conversation import Requirements
from parsers.turn.transcript import Transcript
from parsers.turn.verdict import Rules, judge
from tests.support import checkpoints
from tests.support.turns import TOOLS, bursts

PLAIN = "plain"
"""Stands beside the formats in tests: `qwen3` over SmolLM2's vocabulary, whose markers are text."""

THINK_FORMATS = [format for format in checkpoints.FORMATS if format != "harmony"]
DSML_FORMATS = ["deepseek_v3_2", "deepseek_v4", "deepseek_v4_1"]
TAGGED_FORMATS = ["qwen3_xml", *DSML_FORMATS]
RAW_FORMATS = [*TAGGED_FORMATS, "glm", "gemma4"]  # whose strings have no escapes
JSON_FORMATS = [format for format in checkpoints.FORMATS if format not in RAW_FORMATS]


def syntax(format):
    return "qwen3" if format == PLAIN else format


def tokenizer_file(format):
    if format == PLAIN:
        return hf_hub_download(checkpoints.SMALL_MODEL, "tokenizer.json")
    return checkpoints.folder(format) / "tokenizer.json"


@functools.cache
def vocabulary(format):
    if format == PLAIN:
        return Vocabulary.from_file(tokenizer_file(format))
    twins = {"deepseek_v3_1": "deepseek_r1"} | dict.fromkeys(DSML_FORMATS, "deepseek_v4")
    return checkpoints.vocabulary(twins.get(format, format))


class Spelled(str):
    """Output in ordinary tokens, whatever markers it spells."""


def encode(format, *output):
    words = vocabulary(format)
    parts = ((words.encode_text if isinstance(p, Spelled) else words.encode)(p) for p in output)
    return [token for part in parts for token in part]


def parser_for(format, tools=TOOLS, **options):
    return StreamParser(syntax(format), vocabulary(format), tools=tools, **options)


def merged(events):
    """The events with adjacent deltas joined."""
    result = []
    for event in events:
        is_delta = isinstance(event, Reasoning | Content | CallArguments)
        if is_delta and result and type(result[-1]) is type(event):
            result[-1] = replace(result[-1], text=result[-1].text + event.text, end=event.end)
        else:
            result.append(event)
    return result


def events_of(format, tokens, size=1, finish="stop", **options):
    parser = parser_for(format, **options)
    events = [event for burst in bursts(tokens, size) for event in parser.feed(burst)]
    return merged(events + parser.finish(finish))


def fold(events):
    transcript = Transcript()
    for event in events:
        transcript.add(event)
    return transcript


@dataclass
class Result:
    """What a client is given. The calls of a failed turn are withheld."""

    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)
    verdict: str = ""
    repairs: list = field(default_factory=list, compare=False)

    def __post_init__(self):
        self.verdict = self.verdict or ("tool_calls" if self.calls else "stop")


def result_of(events, requirements, **rules):
    transcript = fold(events)
    verdict = judge(transcript, Rules(requirements, **rules))
    calls = [(call.name, json.loads(call.arguments)) for call in verdict.calls]
    repairs = [repair.kind for repair in transcript.repairs]
    return Result(transcript.reasoning, transcript.content, calls, verdict.code, repairs)


def read(format, *output, tools=TOOLS, **options):
    """The result of some output, once several groupings have given the same events."""
    tokens = encode(format, *output)
    events = events_of(format, tokens, tools=tools, **options)
    for size in (3, "seed", 10_000):
        assert events_of(format, tokens, size, tools=tools, **options) == events
    return result_of(events, Requirements(tools))

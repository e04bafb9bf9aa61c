"""The families that are served from their chat templates, with stand-in vocabularies."""

import functools
from dataclasses import dataclass

from parsers import StreamParser, Vocabulary
from parsers.conversation import Requirements
from parsers.description import FormatDescription
from parsers.prompts import PromptWriter
from parsers.registry import prompt_writer
from tests.parsers.derived_slips import answer, unmarked
from tests.parsers.fitting.stand_ins import MIMO
from tests.parsers.folding import merged, result_of
from tests.support.templates import fitting
from tests.support.turns import TOOLS, bursts

TEMPLATES = {
    "mistral": "mistral_medium_3_5",
    "mistral_nemo": "mistral_nemo",
    "mistral_small": "llama.cpp:Mistral-Small-3.2-24B-Instruct-2506",
    "ministral": "llama.cpp:mistralai-Ministral-3-14B-Reasoning-2512",
    "devstral": "llama.cpp:unsloth-mistral-Devstral-Small-2507",
    "minimax_m2": "llama.cpp:MiniMax-M2",
    "minimax_m3": "llama.cpp:MiniMax-M3",
    "kimi_k3": "llama.cpp:Kimi-K3",
    "muse": "muse_glimmer",
    "inkling": "inkling",
    "inkling_2": "llama.cpp:thinkingmachines-Inkling-2-Small",
    "hunyuan": "llama.cpp:tencent-Hy3",
    "lfm2": "lfm2_2_5_v4",
    "laguna": "laguna_v4",
    "seed": "llama.cpp:ByteDance-Seed-OSS",
    "llama3": "llama3_1",
    "minicpm5": "minicpm5",
    "mimo": "",
}


@dataclass(frozen=True)
class Family:
    format: FormatDescription
    words: Vocabulary
    prompts: PromptWriter

    def text(self, content="", calls=()):
        """What follows the reasoning, with its stop token."""
        return unmarked(answer(self.format, content, calls)) + self.format.stops[0]

    def turn(self, reasoning, content="", calls=()):
        block = self.format.reasoning
        return self.words.encode(block.open + reasoning + block.close + self.text(content, calls))

    def parser(self, tools=TOOLS, **options):
        return StreamParser(self.format, self.words, tools=tools, **options)

    def read(self, tokens, tools=TOOLS, finish="stop", **options):
        """The result, once several groupings of the tokens have given the same events."""
        results = []
        for size in (1, "seed", 10_000):
            parser = self.parser(tools, **options)
            events = [event for burst in bursts(tokens, size) for event in parser.feed(burst)]
            results.append(merged(events + parser.finish(finish)))
        assert results[0] == results[1] == results[2]
        return result_of(results[0], Requirements(tools), format=self.format)


@functools.cache
def family(name):
    return served_by(fitting(TEMPLATES[name], MIMO if name == "mimo" else None))


def served_by(files):
    format, templates = files.choose(), files.templates
    prompts = prompt_writer(
        format, files.vocabulary, template=templates.own, variables=templates.variables
    )
    return Family(format, files.vocabulary, prompts)

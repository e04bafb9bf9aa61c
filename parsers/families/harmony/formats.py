"""The format `harmony`."""

from parsers.description import Block, Calls, FormatDescription
from parsers.families.format import Evidence, Format
from parsers.families.harmony.grammar import HarmonyGrammar
from parsers.families.harmony.reader import read_harmony
from parsers.prompts.renderer import Renderer, Templates
from parsers.vocabulary import Vocabulary

_SMALLEST_GPT_OSS = 200_000  # tokens


def _detect(evidence: Evidence) -> bool:
    needed = ("<|start|>", "<|channel|>", "<|message|>", "<|call|>")
    return all(marker in evidence.markers for marker in needed)


def _renderer(vocabulary: Vocabulary, templates: Templates, format: FormatDescription) -> Renderer:
    # The import waits until here, so that reading needs no openai-harmony.
    from parsers.families.harmony.prompt import HarmonyRenderer, HarmonyTemplateRenderer

    # Other makers borrow the format for a smaller vocabulary, which the library cannot write.
    is_borrowed = templates.own is not None and len(vocabulary) < _SMALLEST_GPT_OSS
    if templates.override is None and not is_borrowed:
        return HarmonyRenderer(vocabulary)
    return HarmonyTemplateRenderer(vocabulary, templates, format)


_NEXT_MESSAGE = "<|end|><|start|>assistant"
_DESCRIPTION = FormatDescription(
    "harmony",
    Calls(
        "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}",
        parallel=False,
    ),
    stops=("<|return|>", "<|call|>", "<|endoftext|>"),
    awaits="<|call|>",
    markers=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    reasoning=Block("<|channel|>analysis<|message|>", _NEXT_MESSAGE),
    answer=Block("<|channel|>final<|message|>"),
    preamble=Block("<|channel|>commentary<|message|>", _NEXT_MESSAGE),
)

HARMONY = (
    Format(_DESCRIPTION, _detect, turn=read_harmony, grammar=HarmonyGrammar, renderer=_renderer),
)

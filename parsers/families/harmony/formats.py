"""The format `harmony`."""

from parsers.families.format import Evidence, Format
from parsers.families.harmony.grammar import HarmonyGrammar
from parsers.families.harmony.markers import CHANNEL, CONSTRAIN, END, MESSAGE, START
from parsers.families.harmony.reader import read_harmony
from parsers.prompts.renderer import Renderer, Templates
from parsers.vocabulary import Vocabulary


def _detect(evidence: Evidence) -> bool:
    needed = ("<|start|>", "<|channel|>", "<|message|>", "<|call|>")
    return all(marker in evidence.markers for marker in needed)


def _renderer(vocabulary: Vocabulary, templates: Templates) -> Renderer:
    from parsers.families.harmony.prompt import HarmonyRenderer, HarmonyTemplateRenderer

    if templates.override is None:
        return HarmonyRenderer(vocabulary)
    return HarmonyTemplateRenderer(vocabulary, templates)


HARMONY = (
    Format(
        name="harmony",
        detect=_detect,
        markers=START + CHANNEL + CONSTRAIN + MESSAGE + END,
        stops=("<|return|>", "<|call|>", "<|endoftext|>"),
        opener=f"{CHANNEL}analysis{MESSAGE}",
        answer_opener=f"{CHANNEL}final{MESSAGE}",
        closer=f"{END}{START}assistant",
        reader=read_harmony,
        grammar=HarmonyGrammar,
        renderer=_renderer,
    ),
)

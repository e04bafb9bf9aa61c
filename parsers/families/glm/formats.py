"""The format `glm`."""

from functools import partial

from parsers.families.format import Format
from parsers.families.glm.calls import GlmCalls
from parsers.families.glm.grammar import LAYOUT
from parsers.grammar.think import ThinkGrammar
from parsers.markers import THINK, THINK_END
from parsers.prompts.renderer import Renderer, Templates
from parsers.reading.think import ThinkReader
from parsers.vocabulary import Vocabulary


def _renderer(vocabulary: Vocabulary, templates: Templates) -> Renderer:
    from parsers.families.glm.prompt import GlmRenderer

    return GlmRenderer(vocabulary, templates)


_CALLS = GlmCalls()

GLM = (
    Format(
        name="glm",
        detect=lambda evidence: evidence.uses("<arg_key>") and evidence.uses("<|observation|>"),
        markers="".join(
            (THINK, THINK_END, *_CALLS.openers, *_CALLS.inner_markers, *_CALLS.results)
        ),
        # There is no end of a turn: the model begins that of whoever is to speak next.
        stops=("<|user|>", "<|observation|>", "<|endoftext|>"),
        opener=THINK,
        closer=THINK_END,
        reader=ThinkReader(_CALLS, awaits="<|observation|>"),
        grammar=partial(ThinkGrammar, layout=LAYOUT),
        renderer=_renderer,
    ),
)

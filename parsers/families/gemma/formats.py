"""The format `gemma4`."""

from functools import partial

from parsers.families.format import Format
from parsers.families.gemma.calls import GemmaCalls
from parsers.families.gemma.grammar import LAYOUT
from parsers.families.gemma.markers import CALL, CALL_END, QUOTE, THOUGHT
from parsers.grammar.think import ThinkGrammar
from parsers.prompts.renderer import Renderer, Templates
from parsers.reading.think import ThinkReader
from parsers.vocabulary import Vocabulary


def _renderer(vocabulary: Vocabulary, templates: Templates) -> Renderer:
    from parsers.families.gemma.prompt import GemmaRenderer

    return GemmaRenderer(vocabulary, templates)


GEMMA = (
    Format(
        name="gemma4",
        detect=lambda evidence: evidence.uses("<|turn>") and evidence.uses("<|tool_call>"),
        markers=THOUGHT.start + THOUGHT.end + CALL + CALL_END + QUOTE,
        # Results stand inside the model's turn, so after its calls it stops by opening the first.
        stops=("<turn|>", "<|tool_response>", "<eos>"),
        opener=THOUGHT.start + THOUGHT.label,
        closer=f"\n{THOUGHT.end}",
        reader=ThinkReader(GemmaCalls(), THOUGHT, awaits="<|tool_response>"),
        grammar=partial(ThinkGrammar, layout=LAYOUT),
        renderer=_renderer,
    ),
)

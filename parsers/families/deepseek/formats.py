"""DeepSeek's formats: R1 and V3.1, whose calls are JSON, and three whose calls are DSML."""

from collections.abc import Callable
from functools import partial

from parsers.families.deepseek.calls import DeepSeekCalls
from parsers.families.deepseek.dsml_calls import DsmlCalls
from parsers.families.deepseek.dsml_grammar import dsml_layout
from parsers.families.deepseek.markers import (
    CALL_BEGIN,
    CALL_END,
    CALLS_BEGIN,
    CALLS_END,
    DSML,
    OUTPUT_BEGIN,
    OUTPUTS_BEGIN,
    SEPARATOR,
)
from parsers.families.format import Evidence, Format
from parsers.grammar.think import Layout, ThinkGrammar
from parsers.markers import THINK, THINK_END
from parsers.prompts.renderer import Renderer, Templates
from parsers.reading.think import ThinkReader
from parsers.vocabulary import Vocabulary

_R1, _V3_1 = "deepseek_r1", "deepseek_v3_1"
_V3_2, _V4, _V4_1 = "deepseek_v3_2", "deepseek_v4", "deepseek_v4_1"
_DSML_MODEL_TYPES = {"deepseek_v32": _V3_2, "deepseek_v4": _V4, "deepseek_v41": _V4_1}


def _candidates(evidence: Evidence) -> tuple[str, ...]:
    template = evidence.template
    if not evidence.uses("<｜Assistant｜>"):
        return ()
    if template is None:
        if "｜DSML｜" in evidence.markers and evidence.model_type in _DSML_MODEL_TYPES:
            return (_DSML_MODEL_TYPES[evidence.model_type],)
        return _R1, _V3_1  # they share both architecture and vocabulary
    if "DSML" not in template:
        unfenced = "<｜tool▁sep｜>" in template and "```json" not in template
        return (_V3_1 if unfenced else _R1,)
    if "function_calls" in template:
        return (_V3_2,)
    return (_V4_1 if " calls>" in template else _V4,)


def _renderer(name: str, vocabulary: Vocabulary, templates: Templates) -> Renderer:
    from parsers.families.deepseek import dsml_prompt as dsml
    from parsers.families.deepseek.prompt import R1Renderer, V31Renderer

    if name in (_R1, _V3_1):
        return (R1Renderer if name == _R1 else V31Renderer)(vocabulary, templates)
    if templates.source is not None:
        return dsml.DsmlTemplateRenderer(vocabulary, templates)
    encoders: dict[str, Callable[[Vocabulary], Renderer]]
    encoders = {_V3_2: dsml.V32Renderer, _V4: dsml.V4Renderer, _V4_1: dsml.V41Renderer}
    return encoders[name](vocabulary)


def _format(
    name: str, markers: str, reader: ThinkReader, layout: Layout, closer: str = THINK_END
) -> Format:
    return Format(
        name=name,
        detect=lambda evidence: name in _candidates(evidence),
        markers=THINK + THINK_END + markers,
        stops=("<｜end▁of▁sentence｜>",),
        closer=closer,
        reader=reader,
        grammar=partial(ThinkGrammar, layout=layout),
        renderer=partial(_renderer, name),
    )


# The later vocabularies keep these tokens, and their models still write them at times.
_MARKERS = (
    CALLS_BEGIN + CALLS_END + CALL_BEGIN + CALL_END + SEPARATOR + OUTPUTS_BEGIN + OUTPUT_BEGIN
)
_JSON = _MARKERS, ThinkReader(DeepSeekCalls())
_DSML = DSML + _MARKERS, ThinkReader(DsmlCalls())
_SECTION = CALLS_BEGIN, CALLS_END
_FENCED = f"{CALL_BEGIN}function{SEPARATOR}", "\n```json\n", f"\n```{CALL_END}"

DEEPSEEK = (
    _format(_R1, *_JSON, Layout(_FENCED, section=_SECTION), closer=f"\n{THINK_END}\n\n"),
    _format(_V3_1, *_JSON, Layout((CALL_BEGIN, SEPARATOR, CALL_END), section=_SECTION)),
    _format(_V3_2, *_DSML, dsml_layout(DSML, "function_calls")),
    _format(_V4, *_DSML, dsml_layout(DSML, "tool_calls")),
    _format(_V4_1, *_DSML, dsml_layout(f"{DSML} ", "calls")),
)

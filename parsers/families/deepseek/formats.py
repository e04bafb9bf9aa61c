"""DeepSeek's formats: R1 and V3.1, whose calls are JSON, and three whose calls are DSML."""

from functools import partial

from parsers.description import Block, Calls, FormatDescription
from parsers.families.deepseek import dsml_prompt as dsml
from parsers.families.deepseek.prompt import R1Renderer, V31Renderer
from parsers.families.format import Evidence, Format
from parsers.prompts.renderer import Renderer, Templates
from parsers.vocabulary import Vocabulary

_R1, _V3_1 = "deepseek_r1", "deepseek_v3_1"
_V3_2, _V4, _V4_1 = "deepseek_v3_2", "deepseek_v4", "deepseek_v4_1"
_DSML_MODEL_TYPES = {"deepseek_v32": _V3_2, "deepseek_v4": _V4, "deepseek_v41": _V4_1}
# The later vocabularies keep the markers of R1's calls, which their models write at times.
_MARKERS = (
    *("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"),
    *("<｜tool▁calls▁end｜>", "<｜tool▁sep｜>"),
)
_RESULTS = ("<｜tool▁outputs▁begin｜>", "<｜tool▁output▁begin｜>")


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


def _renderer(
    name: str, vocabulary: Vocabulary, templates: Templates, format: FormatDescription
) -> Renderer:
    if name in (_R1, _V3_1):
        return (R1Renderer if name == _R1 else V31Renderer)(vocabulary, templates, format)
    if templates.source is not None:
        return dsml.DsmlTemplateRenderer(vocabulary, templates, format)
    if name == _V3_2:
        return dsml.V32Renderer(vocabulary)
    return (dsml.V4Renderer if name == _V4 else dsml.V41Renderer)(vocabulary)


def _format(name: str, calls: Calls, closer: str = "</think>") -> Format:
    is_dsml = calls.body == "tagged"
    description = FormatDescription(
        name,
        calls,
        stops=("<｜end▁of▁sentence｜>",),
        markers=("<think>", "</think>", *["｜DSML｜"] * is_dsml, *_MARKERS, *_RESULTS),
        reasoning=Block("<think>\n", closer),
    )
    return Format(
        description,
        lambda evidence: name in _candidates(evidence),
        results=_RESULTS + ("<function_results>", "<tool_result>") * is_dsml,
        renderer=partial(_renderer, name),
    )


def _json_calls(call: str, between: str) -> Calls:
    return Calls(
        f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>",
        open="<｜tool▁calls▁begin｜>",
        between=between,
        close="<｜tool▁calls▁end｜>",
    )


def _dsml_calls(tag: str, section: str) -> Calls:
    """`tag` comes between `<` and an element's name."""
    return Calls(
        f'<{tag}invoke name="{{name}}">\n{{arguments}}</{tag}invoke>',
        "tagged",
        f'<{tag}parameter name="{{key}}" string="{{is_string}}">{{value}}</{tag}parameter>\n',
        open=f"<{tag}{section}>\n",
        between="\n",
        close=f"\n</{tag}{section}>",
    )


_FENCED = "function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```"

DEEPSEEK = (
    _format(_R1, _json_calls(_FENCED, "\n"), closer="\n</think>\n\n"),
    _format(_V3_1, _json_calls("{name}<｜tool▁sep｜>{arguments}", "")),
    _format(_V3_2, _dsml_calls("｜DSML｜", "function_calls")),
    _format(_V4, _dsml_calls("｜DSML｜", "tool_calls")),
    _format(_V4_1, _dsml_calls("｜DSML｜ ", "calls")),
)

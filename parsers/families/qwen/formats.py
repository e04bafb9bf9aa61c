"""The formats `qwen3`, whose calls are JSON, and `qwen3_xml`."""

import re
from dataclasses import replace
from functools import partial

from parsers.families.format import Evidence, Format
from parsers.families.qwen.calls import QwenCalls
from parsers.families.qwen.grammar import XmlGrammar, xml_arguments
from parsers.families.qwen.markers import TOOL_CALL, TOOL_CALL_END, TOOL_RESPONSE
from parsers.grammar.think import Layout, ThinkGrammar
from parsers.markers import THINK, THINK_END
from parsers.prompts.renderer import Renderer, Templates
from parsers.reading.think import ThinkReader
from parsers.vocabulary import Vocabulary

# The start of a call in a template's source, where a newline or a quotation mark may be escaped.
_JSON_CALL = re.compile(r'<tool_call>(\s|\\n)*\{\\?"name\\?":[^}]*"arguments\\?":')
_XML_CALL = re.compile(r"<tool_call>(\s|\\n)*<function=")


def _detect(evidence: Evidence, xml: bool) -> bool:
    template = evidence.template
    if not evidence.uses("<|im_start|>"):
        # Other families have a `<tool_call>` too, so the template has to show what follows it.
        return bool((_XML_CALL if xml else _JSON_CALL).search(template or ""))
    if template is None:
        return evidence.model_type.startswith("qwen3_5") == xml
    if "<tool_call>" in template:
        return ("<function=" in template) == xml
    # Other families use ChatML with calls of their own, which we would pass on as text.
    return not xml and not any(word in template for word in ("tools", "tool_call", "function_call"))


def _renderer(vocabulary: Vocabulary, templates: Templates, xml: bool) -> Renderer:
    from parsers.families.qwen.prompt import JsonRenderer, XmlRenderer

    return (XmlRenderer if xml else JsonRenderer)(vocabulary, templates)


_JSON_LAYOUT = Layout((f'{TOOL_CALL}\n{{"name": "', '", "arguments": ', f"}}\n{TOOL_CALL_END}"))
_XML_LAYOUT = Layout(
    (f"{TOOL_CALL}\n<function=", ">\n", f"</function>\n{TOOL_CALL_END}"), xml_arguments
)

_JSON = Format(
    name="qwen3",
    detect=partial(_detect, xml=False),
    markers=THINK + THINK_END + TOOL_CALL + TOOL_CALL_END + TOOL_RESPONSE,
    stops=("<|im_end|>", "<|endoftext|>"),
    closer=f"\n{THINK_END}\n\n",
    reader=ThinkReader(QwenCalls(xml=False)),
    grammar=partial(ThinkGrammar, layout=_JSON_LAYOUT),
    renderer=partial(_renderer, xml=False),
)
_XML = replace(
    _JSON,
    name="qwen3_xml",
    detect=partial(_detect, xml=True),
    reader=ThinkReader(QwenCalls(xml=True)),
    grammar=partial(XmlGrammar, layout=_XML_LAYOUT),
    renderer=partial(_renderer, xml=True),
)

QWEN = (_JSON, _XML)

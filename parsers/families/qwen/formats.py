"""The formats `qwen3`, whose calls are JSON, and `qwen3_xml`."""

import re
from dataclasses import replace
from functools import partial

from parsers.description import Block, Calls, FormatDescription
from parsers.families.format import Evidence, Format
from parsers.families.qwen.grammar import XmlGrammar, xml_arguments
from parsers.families.qwen.prompt import JsonRenderer, QwenRenderer

# The start of a call in a template's source, where a newline or a quotation mark may be escaped.
_JSON_CALL = re.compile(r'<tool_call>(\s|\\n)*\{\\?"name\\?":[^}]*"arguments\\?":')
_XML_CALL = re.compile(r"<tool_call>(\s|\\n)*<function=")
_JSON_MODEL_TYPES = re.compile(r"qwen[23](_next|_vl)?(_moe)?")
_XML_MODEL_TYPES = re.compile(r"qwen(3_5|4)(_\w+)?")


def _detect(evidence: Evidence, xml: bool) -> bool:
    template = evidence.template
    if not evidence.uses("<|im_start|>"):
        # Other families have a `<tool_call>` too, so the template has to show what follows it.
        return bool((_XML_CALL if xml else _JSON_CALL).search(template or ""))
    if template is None:
        return bool((_XML_MODEL_TYPES if xml else _JSON_MODEL_TYPES).fullmatch(evidence.model_type))
    if "<tool_call>" in template:
        return ("<function=" in template) == xml
    # Other families use ChatML with calls of their own, which we would pass on as text.
    return not xml and not any(word in template for word in ("tools", "tool_call", "function_call"))


_RESULTS = ("<tool_response>",)
_JSON = FormatDescription(
    "qwen3",
    Calls('<tool_call>\n{"name": "{name}", "arguments": {arguments}}\n</tool_call>', between="\n"),
    stops=("<|im_end|>", "<|endoftext|>"),
    markers=("<think>", "</think>", "<tool_call>", "</tool_call>", *_RESULTS),
    preamble=Block(close="\n"),
)
_XML = replace(
    _JSON,
    name="qwen3_xml",
    calls=Calls(
        "<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>",
        "tagged",
        "<parameter={key}>\n{value}\n</parameter>\n",
        between="\n",
    ),
    preamble=Block(close="\n\n"),
)

QWEN = (
    Format(_JSON, partial(_detect, xml=False), _RESULTS, renderer=JsonRenderer),
    Format(
        _XML,
        partial(_detect, xml=True),
        _RESULTS,
        grammar=partial(XmlGrammar, arguments=xml_arguments),
        renderer=QwenRenderer,
    ),
)

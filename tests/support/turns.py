"""Well-formed turns in each format, as text and as tokens, and ways to group them into bursts.

These are written from the makers' templates and share no code with the parsers that they test.
"""

import json
import random

from tests.support.checkpoints import vocabulary


def tool(name, /, **properties):
    """A tool whose first parameter is required."""
    parameters = {"type": "object", "properties": properties, "required": [*properties][:1]}
    function = {"name": name, "description": f"The {name} tool.", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    tool(
        "get_weather",
        city={"type": "string"},
        unit={"type": "string", "enum": ["celsius", "fahrenheit"]},
    ),
    tool("write_file", path={"type": "string"}, text={"type": "string"}),
]
WEATHER = ("get_weather", {"city": "Tromsø 🦦", "unit": "celsius"})
WRITE = ("write_file", {"path": "cmp.py", "text": 'if a < b:\n\tprint("C:\\\\tmp", {1: 2})\n'})

_DSML_SECTIONS = {
    "deepseek_v3_2": "function_calls",
    "deepseek_v4": "tool_calls",
    "deepseek_v4_1": " calls",
}
_OPENERS = {
    "harmony": "<|channel|>analysis<|message|>",
    "qwen3": "<think>\n",
    "gemma4": "<|channel>thought\n",
    "kimi_k2": "<think>",
}
# After an answer, and after calls.
_STOPS = {
    "harmony": ("<|return|>", "<|call|>"),
    "glm": ("<|user|>", "<|observation|>"),
    "gemma4": ("<turn|>", "<|tool_response>"),
}


def opens_reasoning(format):
    """Whether the prompt opens the reasoning when thinking is on. If not, the model does."""
    return format not in _OPENERS


def opener(format):
    """What the model writes before its reasoning."""
    return _OPENERS.get(format, "")


def closer(format):
    """What the model writes between its reasoning and its answer."""
    if format == "harmony":
        return "<|end|><|start|>assistant"
    if format == "gemma4":
        return "\n<channel|>"
    on_own_line = format in ("qwen3", "qwen3_xml", "deepseek_r1")
    return "\n</think>\n\n" if on_own_line else "</think>"


def stop(format, calls=False):
    """The marker that ends an answer, or some calls."""
    if format in _STOPS:
        return _STOPS[format][bool(calls)]
    return "<｜end▁of▁sentence｜>" if format.startswith("deepseek") else "<|im_end|>"


def call_text(format, name, arguments, index=0):
    """One call, without the section around it. `arguments` is a dict, or raw text for JSON."""
    match format:
        case "harmony":
            header = f"<|channel|>commentary to=functions.{name} <|constrain|>json"
            return f"{header}<|message|>{_raw(arguments)}"
        case "qwen3":
            body = f'{{"name": {_raw([name])[1:-1]}, "arguments": {_raw(arguments)}}}'
            return f"<tool_call>\n{body}\n</tool_call>"
        case "qwen3_xml":
            lines = [f"<parameter={k}>\n{_raw(v)}\n</parameter>" for k, v in arguments.items()]
            lines = ["<tool_call>", f"<function={name}>", *lines, "</function>", "</tool_call>"]
            return "\n".join(lines)
        case "deepseek_r1":
            body = f"function<｜tool▁sep｜>{name}\n```json\n{_raw(arguments)}\n```"
            return f"<｜tool▁call▁begin｜>{body}<｜tool▁call▁end｜>"
        case "deepseek_v3_1":
            return f"<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{_raw(arguments)}<｜tool▁call▁end｜>"
        case "glm":
            pairs = (
                f"<arg_key>{key}</arg_key><arg_value>{_raw(value)}</arg_value>"
                for key, value in arguments.items()
            )
            return f"<tool_call>{name}{''.join(pairs)}</tool_call>"
        case "gemma4":
            return f"<|tool_call>call:{name}{gemma_value(arguments)}<tool_call|>"
        case "kimi_k2":
            body = f"functions.{name}:{index}<|tool_call_argument_begin|>{_raw(arguments)}"
            return f"<|tool_call_begin|>{body}<|tool_call_end|>"
    dsml = "｜DSML｜ " if format == "deepseek_v4_1" else "｜DSML｜"
    lines = [f'<{dsml}invoke name="{name}">']
    for key, value in arguments.items():
        attributes = f'name="{key}" string="{_raw(isinstance(value, str))}"'
        lines.append(f"<{dsml}parameter {attributes}>{_raw(value)}</{dsml}parameter>")
    return "\n".join([*lines, f"</{dsml}invoke>"])


def calls_text(format, calls):
    """Some calls, each a name and its arguments, with the section around them."""
    texts = [call_text(format, *call, index) for index, call in enumerate(calls)]
    if format == "harmony":
        return closer(format).join(texts)
    if format == "kimi_k2":
        return f"<|tool_calls_section_begin|>{''.join(texts)}<|tool_calls_section_end|>"
    if format in ("glm", "gemma4"):
        return "".join(texts)
    joined = ("" if format == "deepseek_v3_1" else "\n").join(texts)
    if section := _DSML_SECTIONS.get(format):
        return f"\n\n<｜DSML｜{section}>\n{joined}\n</｜DSML｜{section}>"
    if format.startswith("qwen"):
        return joined
    return f"<｜tool▁calls▁begin｜>{joined}<｜tool▁calls▁end｜>"


def answer(format, content="", calls=()):
    """The text that follows the reasoning, or a whole turn with thinking off, with its stop."""
    if format != "harmony":
        gap = {"qwen3": "\n", "qwen3_xml": "\n\n"}.get(format, "") if content else ""
        return content + (gap + calls_text(format, calls) if calls else "") + stop(format, calls)
    if not calls:
        return f"<|channel|>final<|message|>{content}<|return|>"
    preamble = f"<|channel|>commentary<|message|>{content}{closer(format)}" if content else ""
    return f"{preamble}{calls_text(format, calls)}<|call|>"


def turn(format, reasoning, content="", calls=()):
    """The tokens of a whole turn with thinking on."""
    text = opener(format) + reasoning + closer(format) + answer(format, content, calls)
    return vocabulary(format).encode(text)


def stops_in_reasoning(format, reasoning):
    """The tokens of a turn whose stop token comes before its reasoning is closed."""
    return vocabulary(format).encode(opener(format) + reasoning + stop(format))


def bursts(tokens, size):
    """Group tokens into bursts of `size`, or of 1 to 8 at random if `size` is a string (a seed)."""
    chance = random.Random(size)
    grouped, at = [], 0
    while at < len(tokens):
        step = chance.randint(1, 8) if isinstance(size, str) else size
        grouped.append(list(tokens[at : at + step]))
        at += step
    return grouped


def _raw(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma_value, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)

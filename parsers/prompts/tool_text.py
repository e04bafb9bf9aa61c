"""Tools, calls and results for a template that knows only system, user and assistant text.

A template that does not list the tools cannot be trusted with calls either: R1's loses its place
in a second round, the distills' drops calls that have content, and SmolLM2's drops them all. So the
format spells all three into ordinary messages, and the template lays those out. The tool
instructions of Qwen3 and V3.1 are their makers', to the letter, since the models learnt them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import ClassVar, TypeAlias

from parsers.conversation import Conversation, Message, PastCall, Tool
from parsers.prompts.history import parameters, to_json
from parsers.prompts.seal import BOOKMARK, Seal

Run: TypeAlias = Callable[[Conversation], str]

# DeepSeek's templates end every assistant message, but results take no such marker after them.
_UNENDED = BOOKMARK + "unended"
# They also cut a message at `</think>`, which V3.1's turns begin with. So that goes in afterwards.
_NEXT_TURN = BOOKMARK + "next"


class ToolText(ABC):
    template: ClassVar[str]  # for a checkpoint that has none

    def __init__(self, seal: Seal, sample: str) -> None:
        """`sample` is what the template itself makes of two calls and their results."""
        self._seal = seal
        self._sample = sample

    @abstractmethod
    def write(self, conversation: Conversation, run: Run) -> str:
        """The sealed prompt, where `run` applies the template."""


class _Qwen(ToolText):
    template = (
        "{% set last = namespace(question=0) %}{% for message in messages %}"
        "{% if message.role == 'user' and not message.content.startswith('<tool_response>') %}"
        "{% set last.question = loop.index %}{% endif %}{% endfor %}"
        "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
        "{% if message.reasoning_content and loop.index > last.question %}"
        "{{ '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}"
        "{{ message.content + '<|im_end|>\\n' }}"
        "{% endfor %}{{ '<|im_start|>assistant\\n' }}"
        "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
    )
    _how_to_call = (
        "For each function call, return a json object with function name and arguments within "
        "<tool_call></tool_call> XML tags:\n"
        '<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>'
    )
    _before_calls = "\n"

    def write(self, conversation: Conversation, run: Run) -> str:
        messages = []
        for are_results, group in groupby(conversation.messages, lambda each: each.role == "tool"):
            if are_results:
                blocks = (self._block("tool_response", result.content) for result in group)
                messages.append(Message("user", "\n".join(blocks)))
            else:
                messages += map(self._turn, group)
        if conversation.tools:
            tools = self._tools(conversation.tools)
            if messages[0].role == "system":
                tools = f"{messages.pop(0).content}\n\n{tools}"
            messages.insert(0, Message("system", tools))
        return run(replace(conversation, messages=messages, tools=()))

    def _tools(self, tools: Sequence[Tool]) -> str:
        listed = "\n".join(map(to_json, tools))
        return (
            "# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
            "You are provided with function signatures within <tools></tools> XML tags:\n"
            f"<tools>\n{listed}\n</tools>\n\n{self._seal(self._how_to_call)}"
        )

    def _turn(self, message: Message) -> Message:
        if not message.calls:
            return message
        calls = "\n".join(self._block("tool_call", self._call(call)) for call in message.calls)
        gap = self._before_calls if message.content and message.content[-1] != "\n" else ""
        return replace(message, content=message.content + gap + calls, calls=())

    def _call(self, call: PastCall) -> str:
        return f'{{"name": "{call.name}", "arguments": {call.arguments}}}'

    def _block(self, tag: str, text: str) -> str:
        return f"{self._seal(f'<{tag}>')}\n{text}\n{self._seal(f'</{tag}>')}"


class _QwenXml(_Qwen):
    _how_to_call = (
        "Write each call in this form, with one parameter block for each argument:\n"
        "<tool_call>\n<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>\n"
        "</tool_call>"
    )
    _before_calls = "\n\n"

    def _call(self, call: PastCall) -> str:
        blocks = "".join(
            f"<parameter={key}>\n{value if isinstance(value, str) else to_json(value)}\n"
            "</parameter>\n"
            for key, value in parameters(call).items()
        )
        return f"<function={call.name}>\n{blocks}</function>"


class _DeepSeek(ToolText):
    """All that stands between two user messages goes to the template as one assistant message."""

    _next_turn: ClassVar[str]
    _between_calls: ClassVar[str]
    _how_to_call: ClassVar[str]

    def write(self, conversation: Conversation, run: Run) -> str:
        end = self._seal("<｜end▁of▁sentence｜>")
        # These templates gather system messages at the top, so theirs do not end a stretch.
        messages = [each for each in conversation.messages if each.role == "system"]
        others = [each for each in conversation.messages if each.role != "system"]
        for are_users, group in groupby(others, lambda each: each.role == "user"):
            if are_users:
                messages += group
                continue
            stretch = self._stretch(list(group))
            ended = stretch.endswith(end)
            content = stretch.removesuffix(end) if ended else stretch + _UNENDED
            messages.append(Message("assistant", content))
        if conversation.tools:
            system = messages.pop(0).content if messages[0].role == "system" else ""
            messages.insert(0, Message("system", f"{system}\n\n{self._tools(conversation.tools)}"))
        text = run(replace(conversation, messages=messages, tools=()))
        if others and others[-1].role == "tool":
            text = text.rpartition(_UNENDED)[0]
        text = text.replace(_UNENDED + end, "").replace(_UNENDED, "")
        return text.replace(_NEXT_TURN, self._seal(self._next_turn))

    def _stretch(self, messages: Sequence[Message]) -> str:
        parts = []
        for role, group in groupby(messages, lambda each: each.role):
            if role == "tool":
                begin, end = self._marker("output▁begin"), self._marker("output▁end")
                parts.append(self._results([begin + each.content + end for each in group]))
            else:
                parts.append(_NEXT_TURN.join(map(self._turn, group)))
        return "".join(parts)

    def _turn(self, message: Message) -> str:
        begin, end = self._marker("call▁begin"), self._marker("call▁end")
        calls = self._between_calls.join(begin + self._call(each) + end for each in message.calls)
        if calls:
            calls = self._marker("calls▁begin") + calls + self._marker("calls▁end")
        return message.content + calls + self._seal("<｜end▁of▁sentence｜>")

    def _tools(self, tools: Sequence[Tool]) -> str:
        listed = "".join(
            f"### {function['name']}\nDescription: {function.get('description', '')}\n\n"
            f"Parameters: {to_json(function.get('parameters', {}))}\n\n"
            for function in (tool["function"] for tool in tools)
        )
        how = self._seal(self._how_to_call)
        return f"## Tools\nYou have access to the following tools:\n\n{listed}{how}"

    def _marker(self, name: str) -> str:
        return self._seal(f"<｜tool▁{name}｜>")

    @abstractmethod
    def _call(self, call: PastCall) -> str: ...

    @abstractmethod
    def _results(self, results: list[str]) -> str: ...


def _deepseek_template(past_turn: str, new_turn: str) -> str:
    return (
        "<｜begin▁of▁sentence｜>"
        "{{ messages | selectattr('role', 'eq', 'system') | join('\\n\\n', 'content') }}"
        "{% for message in messages %}"
        "{% if message.role == 'user' %}<｜User｜>{{ message.content }}"
        "{% elif message.role == 'assistant' %}"
        + past_turn
        + "{{ message.content }}<｜end▁of▁sentence｜>{% endif %}{% endfor %}"
        + new_turn
    )


def _deepseek_instructions(call: str, chaining: str) -> str:
    return (
        "IMPORTANT: ALWAYS adhere to this exact format for tool use:\n"
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
        "{additional_tool_calls}<｜tool▁calls▁end｜>\n\nWhere:\n"
        "- `tool_call_name` must be an exact match to one of the available tools\n"
        "- `tool_call_arguments` must be valid JSON that strictly follows the tool's "
        f"Parameters Schema\n- For multiple tool calls, {chaining}"
    )


class _DeepSeekR1(_DeepSeek):
    _next_turn = "<｜Assistant｜>"
    _between_calls = "\n"
    _how_to_call = _deepseek_instructions(
        "function<｜tool▁sep｜>tool_call_name\n```json\ntool_call_arguments\n```",
        "put each on a new line",
    )
    template = _deepseek_template(_next_turn, "<｜Assistant｜>{{ '<think>\\n' }}")

    def _call(self, call: PastCall) -> str:
        return f"function{self._marker('sep')}{call.name}\n```json\n{call.arguments}\n```"

    def _results(self, results: list[str]) -> str:
        # The first R1 has nothing between results. Its successors and the distills have a newline.
        between = "\n" if self._marker("output▁end") + "\n" in self._sample else ""
        return self._marker("outputs▁begin") + between.join(results) + self._marker("outputs▁end")


class _DeepSeekV31(_DeepSeek):
    _next_turn = "<｜Assistant｜></think>"
    _between_calls = ""
    _how_to_call = _deepseek_instructions(
        "tool_call_name<｜tool▁sep｜>tool_call_arguments",
        "chain them directly without separators or spaces",
    )
    template = _deepseek_template(
        _next_turn, "<｜Assistant｜>{{ '<think>' if thinking else '</think>' }}"
    )

    def _call(self, call: PastCall) -> str:
        return call.name + self._marker("sep") + call.arguments

    def _results(self, results: list[str]) -> str:
        return "".join(results)


SPELLINGS: dict[str, type[ToolText]] = {
    "qwen3": _Qwen,
    "qwen3_xml": _QwenXml,
    "deepseek_r1": _DeepSeekR1,
    "deepseek_v3_1": _DeepSeekV31,
}

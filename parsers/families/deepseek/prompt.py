"""Prompts from DeepSeek's templates, and tools in text for those of R1 and V3.1, which ignore them.

The tool instructions of V3.1 are the maker's, to the letter, since the models learnt them.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import ClassVar

from parsers.conversation import Conversation, Message, Tool
from parsers.description import FormatDescription
from parsers.position import Position
from parsers.prompts.history import to_json
from parsers.prompts.renderer import Omission
from parsers.prompts.seal import BOOKMARK, Seal
from parsers.prompts.templated import TemplateRenderer
from parsers.prompts.tool_text import ApplyTemplate, ToolText

# The templates add an end marker to every assistant message. This marks one that ends in results,
# whose end marker is removed afterwards.
_UNENDED = BOOKMARK + "unended"
# The templates also cut a message at `</think>`, which is in the opener of V3.1's turns. So this
# stands for the opener until the template has run.
_NEXT_TURN = BOOKMARK + "next"
_PROMPT_ROLES = ("system", "user")


class _ToolText(ToolText):
    """Everything between two user messages goes to the template as one assistant message."""

    _next_turn: ClassVar[str]
    _chaining: ClassVar[str]  # how several calls are joined, in words

    def __init__(
        self, format: FormatDescription, seal: Seal, sample: str, omissions: Collection[Omission]
    ) -> None:
        super().__init__(format, seal, sample, omissions)
        self._end = seal("<｜end▁of▁sentence｜>")
        self._output = self._marker("output▁begin"), self._marker("output▁end")

    def write(self, conversation: Conversation, apply_template: ApplyTemplate) -> str:
        messages: list[Message] = []
        for are_prompts, group in groupby(
            conversation.messages, lambda each: each.role in _PROMPT_ROLES
        ):
            run = list(group)
            messages += run if are_prompts else [self._as_one(run)]
        if conversation.tools and Omission.TOOLS in self._omissions:
            system = messages.pop(0).content if messages[0].role == "system" else ""
            messages.insert(0, Message("system", f"{system}\n\n{self._tools(conversation.tools)}"))
            conversation = replace(conversation, tools=())
        text = apply_template(replace(conversation, messages=messages))
        if conversation.messages[-1].role == "tool":
            text = text.rpartition(_UNENDED)[0]
        text = text.replace(_UNENDED + self._end, "").replace(_UNENDED, "")
        return text.replace(_NEXT_TURN, self._seal(self._next_turn))

    def _as_one(self, group: Iterable[Message]) -> Message:
        parts, (begin, end) = [], self._output
        for role, run in groupby(group, lambda each: each.role):
            if role == "tool":
                parts.append(self._results([f"{begin}{each.content}{end}" for each in run]))
            else:
                turns = [f"{each.content}{self._calls(each)}{self._end}" for each in run]
                parts.append(_NEXT_TURN.join(turns))
        text = "".join(parts)
        is_ended = text.endswith(self._end)
        return Message("assistant", text.removesuffix(self._end) if is_ended else text + _UNENDED)

    def _tools(self, tools: Sequence[Tool]) -> str:
        listed = "".join(
            f"### {function['name']}\nDescription: {function.get('description', '')}\n\n"
            f"Parameters: {to_json(function.get('parameters', {}))}\n\n"
            for function in (tool["function"] for tool in tools)
        )
        how = self._seal(self._how_to_call())
        return f"## Tools\nYou have access to the following tools:\n\n{listed}{how}"

    def _marker(self, name: str) -> str:
        return self._seal(f"<｜tool▁{name}｜>")

    def _how_to_call(self) -> str:
        calls = self._format.calls
        example = self._format.write_calls([("tool_call_name", "tool_call_arguments")])
        return (
            "IMPORTANT: ALWAYS adhere to this exact format for tool use:\n"
            f"{example.removesuffix(calls.close)}{{additional_tool_calls}}{calls.close}\n\nWhere:\n"
            "- `tool_call_name` must be an exact match to one of the available tools\n"
            "- `tool_call_arguments` must be valid JSON that strictly follows the tool's "
            f"Parameters Schema\n- For multiple tool calls, {self._chaining}"
        )

    def _results(self, results: list[str]) -> str:
        return "".join(results)


def _template(past_turn: str, new_turn: str) -> str:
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


class _R1ToolText(_ToolText):
    _next_turn = "<｜Assistant｜>"
    _chaining = "put each on a new line"
    template = _template(_next_turn, "<｜Assistant｜>{{ '<think>\\n' }}")

    def _results(self, results: list[str]) -> str:
        # The first R1 has nothing between results. Its successors and the distills have a newline.
        between = "\n" if self._marker("output▁end") + "\n" in self._sample else ""
        return self._marker("outputs▁begin") + between.join(results) + self._marker("outputs▁end")


class _V31ToolText(_ToolText):
    _next_turn = "<｜Assistant｜></think>"
    _chaining = "chain them directly without separators or spaces"
    template = _template(_next_turn, "<｜Assistant｜>{{ '<think>' if thinking else '</think>' }}")


class DeepSeekRenderer(TemplateRenderer):
    def _write(self, conversation: Conversation) -> str:
        text = super()._write(conversation)
        if conversation.messages[-1].role != "tool":
            # These templates open the assistant's turn only after a user's.
            _, found, ending = text.rpartition(self._seal("<｜Assistant｜>"))
            if not found or self._seal("<｜end▁of▁sentence｜>") in ending:
                text += self._new_turn(conversation)
        return text


class R1Renderer(DeepSeekRenderer):
    _tool_text_type = _R1ToolText


class V31Renderer(DeepSeekRenderer):
    _tool_text_type = _V31ToolText

    def _position(self, text: str) -> Position:
        # V3.1 never opens its own reasoning, and its template does not open one after results.
        position = super()._position(text)
        return Position.ANSWER if position is Position.START else position

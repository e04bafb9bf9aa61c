"""Qwen's prompts: the checkpoint's template, plus any part of a tool loop that it omits.

The tool instructions of Qwen3 are the maker's, to the letter, since the models learnt them.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby

from parsers.conversation import Conversation, Message, PastCall, Tool
from parsers.position import Position
from parsers.prompts.history import parameters, to_json
from parsers.prompts.renderer import Omission, Templates
from parsers.prompts.seal import BOOKMARK
from parsers.prompts.templated import ApplyTemplate, TemplateRenderer, ToolText
from parsers.vocabulary import Vocabulary

# Stands where an empty think block may go, until the prompt shows whether thinking is on.
_THOUGHT_PLACE = BOOKMARK + "thought"


class _JsonToolText(ToolText):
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

    def write(self, conversation: Conversation, apply_template: ApplyTemplate) -> str:
        messages: list[Message] = []
        written = map(self._with_tool_text, conversation.messages)
        for are_results, group in groupby(written, lambda each: each.role == "tool"):
            if are_results and Omission.RESULTS in self._omissions:
                messages.append(Message("user", "\n".join([each.content for each in group])))
            else:
                messages += group
        if conversation.tools and Omission.TOOLS in self._omissions:
            tools = self._tools(conversation.tools)
            if messages[0].role == "system":
                tools = f"{messages.pop(0).content}\n\n{tools}"
            messages.insert(0, Message("system", tools))
            conversation = replace(conversation, tools=())
        return apply_template(replace(conversation, messages=messages))

    def _tools(self, tools: Sequence[Tool]) -> str:
        listed = "\n".join(map(to_json, tools))
        return (
            "# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
            "You are provided with function signatures within <tools></tools> XML tags:\n"
            f"<tools>\n{listed}\n</tools>\n\n{self._seal(self._how_to_call)}"
        )

    def _with_tool_text(self, message: Message) -> Message:
        """The message, with its calls or result tags in its content if the template omits them."""
        if message.role == "tool" and Omission.RESULTS in self._omissions:
            return message._replace(content=self._block("tool_response", message.content))
        if message.role == "tool" or not message.calls or Omission.CALLS not in self._omissions:
            return message
        calls = "\n".join(self._block("tool_call", self._call(call)) for call in message.calls)
        said = message.content.removeprefix(_THOUGHT_PLACE)
        joint = self._before_calls if said and said[-1] != "\n" else ""
        return message._replace(content=message.content + joint + calls, calls=())

    def _call(self, call: PastCall) -> str:
        return f'{{"name": "{call.name}", "arguments": {call.arguments}}}'

    def _block(self, tag: str, text: str) -> str:
        return f"{self._seal(f'<{tag}>')}\n{text}\n{self._seal(f'</{tag}>')}"


class _XmlToolText(_JsonToolText):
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


class _QwenRenderer(TemplateRenderer):
    """Qwen's templates take a user's turn for a new question and erase the reasoning before it,
    unless the turn is wrapped as a result. So a later system message is wrapped for the template,
    and the wrapping is then removed from the text."""

    def _reminder(self, content: str) -> Message:
        before, after = self._wrapping
        return Message("user", before + content.strip() + after)

    def _write(self, conversation: Conversation) -> str:
        loses_turns = Omission.CALLS in self.omissions and not self._keeps_reasoning
        write = self._write_with_think_blocks if self._reasons and loses_turns else super()._write
        text = write(conversation)
        if not self._takes_late_system and any(map(self._is_reminder, conversation.messages)):
            before, after = self._wrapping
            text = text.replace(before, "").replace(after, "")
        return text

    def _write_with_think_blocks(self, conversation: Conversation) -> str:
        """Begin each turn of the running loop with an empty think block, if the model is to think.

        After calls with no block SmolLM3 invents the user's next turn, and after calls with their
        reasoning it answers inside its own block. docs/reference/figures.md has the measurements.
        """
        messages = list(conversation.messages)
        for at in range(self._loop_start(messages), len(messages)):
            if messages[at].calls and messages[at].role == "assistant":
                messages[at] = messages[at]._replace(content=_THOUGHT_PLACE + messages[at].content)
        text = super()._write(replace(conversation, messages=messages))
        # Only the finished prompt tells, since a system message can turn thinking off too.
        thinks = self._position(text) is Position.START
        return text.replace(_THOUGHT_PLACE, self._seal("<think>\n\n</think>\n\n") if thinks else "")

    def _loop_start(self, messages: Sequence[Message]) -> int:
        """The index of the first message after the user's last question."""
        for at in reversed(range(len(messages))):
            if messages[at].role == "user" and not self._is_reminder(messages[at]):
                return at + 1
        return 0

    def _is_reminder(self, message: Message) -> bool:
        return message.role == "user" and message.content.startswith(self._wrapping[0])

    @cached_property
    def _wrapping(self) -> tuple[str, str]:
        return (
            f"{self._seal('<tool_response>')}{BOOKMARK}reminder",
            f"{BOOKMARK}end{self._seal('</tool_response>')}",
        )


class JsonRenderer(_QwenRenderer):
    """Also serves plain ChatML models, for which `<think>` is ordinary text and has no token."""

    _tool_text_type = _JsonToolText

    def __init__(self, vocabulary: Vocabulary, templates: Templates) -> None:
        super().__init__(vocabulary, templates)
        self._thinks_in_text = "</think>" not in vocabulary.markers and not self._reasons

    def _arrange(self, tidy: Sequence[Message]) -> list[Message]:
        messages = super()._arrange(tidy)
        if self._thinks_in_text:
            start = self._loop_start(messages)
            messages[start:] = map(_think_in_content, messages[start:])
        return messages

    def _write(self, conversation: Conversation) -> str:
        opener = "<think>\n" if self._thinks_in_text and conversation.thinking else ""
        return super()._write(conversation) + opener


class XmlRenderer(_QwenRenderer):
    _tool_text_type = _XmlToolText
    _json_calls = False


def _think_in_content(message: Message) -> Message:
    if not message.reasoning:
        return message
    block = f"<think>\n{message.reasoning}\n</think>\n\n"
    return message._replace(content=block + message.content, reasoning="")

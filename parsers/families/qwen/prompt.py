"""Qwen's prompts: the checkpoint's template, plus any part of a tool loop that it omits.

The tool instructions of Qwen3 are the maker's, to the letter, since the models learnt them.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from parsers.conversation import Conversation, Message
from parsers.position import Position
from parsers.prompts.renderer import Omission
from parsers.prompts.seal import BOOKMARK
from parsers.prompts.templated import TemplateRenderer
from parsers.prompts.tool_text import ToolText
from parsers.vocabulary import Vocabulary

# Stands where an empty think block may go, until the prompt shows whether thinking is on.
_THOUGHT_PLACE = BOOKMARK + "thought"


class _QwenToolText(ToolText):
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

    def _how_to_call(self) -> str:
        if self._format.calls.body != "json":
            return super()._how_to_call()
        return (
            "For each function call, return a json object with function name and arguments within "
            "<tool_call></tool_call> XML tags:\n"
            '<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>'
        )

    def _joint(self, content: str) -> str:
        return super()._joint(content.removeprefix(_THOUGHT_PLACE))


class QwenRenderer(TemplateRenderer):
    """Qwen's templates take a user's turn for a new question and erase the reasoning before it,
    unless the turn is wrapped as a result. So a later system message is wrapped for the template,
    and the wrapping is then removed from the text."""

    _tool_text_type = _QwenToolText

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
        reasoning it answers inside its own block. The new turn gets a block too, unless the client
        has begun that turn: the model would only copy the block, and at times omit its closer.
        """
        messages = list(conversation.messages)
        for at in range(self._loop_start(messages), len(messages)):
            if messages[at].calls and messages[at].role == "assistant":
                messages[at] = messages[at]._replace(content=_THOUGHT_PLACE + messages[at].content)
        text = super()._write(replace(conversation, messages=messages))
        # Only the finished prompt tells, since a system message can turn thinking off too.
        thinks = self._position(text) is Position.START
        if _THOUGHT_PLACE in text and not conversation.continues:
            text += _THOUGHT_PLACE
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


class JsonRenderer(QwenRenderer):
    """Also serves plain ChatML models, for which `<think>` is ordinary text and has no token."""

    def _find_family_faults(self, vocabulary: Vocabulary) -> None:
        is_plain_chatml = "<|im_start|>" in vocabulary.markers and not self._reasons
        self._thinks_in_text = is_plain_chatml and "</think>" not in vocabulary.markers

    def _arrange(self, tidy: Sequence[Message]) -> list[Message]:
        messages = super()._arrange(tidy)
        if self._thinks_in_text:
            start = self._loop_start(messages)
            messages[start:] = map(_think_in_content, messages[start:])
        return messages

    def _write(self, conversation: Conversation) -> str:
        opener = "<think>\n" if self._thinks_in_text and conversation.thinking else ""
        return super()._write(conversation) + opener


def _think_in_content(message: Message) -> Message:
    if not message.reasoning:
        return message
    block = f"<think>\n{message.reasoning}\n</think>\n\n"
    return message._replace(content=block + message.content, reasoning="")

"""Writes tools, calls and results into ordinary messages, for a template that omits them.

SmolLM3's template lists the tools, but writes an empty turn for a call and gives its result as the
user's next question. The model then calls again and again. A template that does not list the tools
cannot be trusted with calls either: R1's goes wrong in a second round, the distills' drops calls
that have content, and SmolLM2's drops them all.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import groupby
from typing import ClassVar, TypeAlias

from parsers.conversation import Conversation, Message, Tool
from parsers.description import FormatDescription
from parsers.prompts.history import parameters, to_json
from parsers.prompts.renderer import Omission
from parsers.prompts.seal import Seal

ApplyTemplate: TypeAlias = Callable[[Conversation], str]


def as_response(result: str, seal: Seal) -> str:
    """A tool's result, with the tags that show it for one within a user's message."""
    return seal("<tool_response>\n") + result + seal("\n</tool_response>")


class ToolText:
    template: ClassVar[str | None] = None  # for a checkpoint that has none

    def __init__(
        self, format: FormatDescription, seal: Seal, sample: str, omissions: Collection[Omission]
    ) -> None:
        """`sample` is what the template itself makes of two calls and their results."""
        self._format, self._seal, self._sample, self._omissions = format, seal, sample, omissions

    def write(self, conversation: Conversation, apply_template: ApplyTemplate) -> str:
        """The sealed prompt."""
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
            f"<tools>\n{listed}\n</tools>\n\n{self._seal(self._how_to_call())}"
        )

    def _how_to_call(self) -> str:
        example = self._format.write_calls([("NAME", {"KEY": "VALUE"})])
        each = "one parameter block" if self._format.calls.parameter else "a key and a value"
        return f"Write each call in this form, with {each} for each argument:\n{example}"

    def _with_tool_text(self, message: Message) -> Message:
        """The message, with its calls or result tags in its content if the template omits them."""
        if message.role == "tool" and Omission.RESULTS in self._omissions:
            return message._replace(content=as_response(message.content, self._seal))
        if message.role == "tool" or not message.calls or Omission.CALLS not in self._omissions:
            return message
        content = message.content + self._joint(message.content) + self._calls(message)
        return message._replace(content=content, calls=())

    def _joint(self, content: str) -> str:
        """What stands between this content and the calls that follow it."""
        return self._format.preamble.close if content and content[-1] != "\n" else ""

    def _calls(self, message: Message) -> str:
        is_json = self._format.calls.body == "json"
        calls = [(c.name, c.arguments if is_json else parameters(c)) for c in message.calls]
        return self._format.write_calls(calls, self._seal)

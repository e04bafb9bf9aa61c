"""Prompts of DeepSeek V3.2, V4 and V4.1, whose checkpoints may ship an encoder and no template.

The instructions here are the maker's, to the letter, since the models learnt them. Before V4.1, a
later system message has no marker. The maker moves such a message to the top, which changes the
whole prompt. Here it stays in place, as a user turn that does not end a tool loop.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from parsers.conversation import Conversation, Message, PastCall, Tool
from parsers.families.deepseek.prompt import DeepSeekRenderer
from parsers.position import Position
from parsers.prompts import history
from parsers.prompts.history import to_json
from parsers.prompts.renderer import Omission, Rendered
from parsers.prompts.seal import Seal
from parsers.vocabulary import Vocabulary

_BEGIN = "<｜begin▁of▁sentence｜>"
_SCHEMA = "\n\n## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n"

_V3_2_TOOLS = """\
## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part \
of your reply to the user:
<｜DSML｜function_calls>
<｜DSML｜invoke name="$FUNCTION_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$FUNCTION_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜function_calls>

String and scalar parameters should be specified as is without any escaping or quotes, while \
lists and objects should use JSON format. The "string" attribute should be set to "true" for \
string type parameters and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider \
outputting a thinking block. Here is an example:

<｜DSML｜function_calls>
...
</｜DSML｜function_calls>

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
<functions>
"""

_V4_TOOLS = """\
## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by \
writing a "<{calls}>" block like the following:

<{calls}>
<{tag}invoke name="$TOOL_NAME">
<{tag}parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</{tag}parameter>
...
</{tag}invoke>
<{tag}invoke name="$TOOL_NAME2">
...
</{tag}invoke>
</{calls}>

String parameters should be specified as is and set `string="true"`. For all other types \
(numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning \
inside <think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

"""
_V4_AFTER_TOOLS = (
    "\n\nYou MUST strictly follow the above defined tool name and parameter schemas to invoke "
    "tool calls.\n"
)

_V4_HIGH = """\
Reasoning Effort: Absolute maximum with no shortcuts permitted.
You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve \
the root cause, rigorously stress-testing your logic against all potential paths, edge cases, and \
adversarial scenarios.
Explicitly write out your entire deliberation process, documenting every intermediate step, \
considered alternative, and rejected hypothesis to ensure absolutely no assumption is left \
unchecked.

"""
_V4_MAX = """\
Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.
You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: \
exhaustively decompose the problem into its most fundamental components, trace every causal chain \
to its root, and resolve the underlying cause rather than any surface symptom.
Do not stop reasoning until you have independently verified the solution from multiple angles and \
are certain that no assumption remains unchecked and no error remains undiscovered.

"""
_V4_EFFORTS: dict[str | None, str] = {"minimal": "", "low": "", "medium": "", "max": _V4_MAX}
_V4_1_EFFORTS: dict[str | None, int] = {"minimal": 50, "low": 50, "max": 100}


class _DsmlRenderer(ABC):
    omissions: tuple[Omission, ...] = ()
    _tag: ClassVar[str] = "｜DSML｜"
    _calls: ClassVar[str]
    _no_parameters: ClassVar[str] = "\n"

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._seal = Seal(vocabulary)
        # Seal these once, since a long history has them hundreds of times.
        self._marks = [*map(self._seal, ("<think>", "</think>", "<｜end▁of▁sentence｜>"))]
        self._sealed_tag, self._sealed_calls = self._seal(self._tag), self._seal(self._calls)

    def render(self, conversation: Conversation) -> Rendered:
        thinking = conversation.thinking
        if thinking is None:
            thinking = self._thinks_unasked(conversation)
        text = "".join([self._seal(_BEGIN), *self._parts(conversation, thinking)])
        return Rendered(text, Position.REASONING if thinking else Position.ANSWER)

    def _thinks_unasked(self, conversation: Conversation) -> bool:
        return True

    @abstractmethod
    def _parts(self, conversation: Conversation, thinking: bool) -> Iterator[str]: ...

    @abstractmethod
    def _tools(self, tools: Sequence[Tool]) -> str: ...

    def _declarations(self, conversation: Conversation) -> str:
        text = "\n\n" + self._tools(conversation.tools) if conversation.tools else ""
        if conversation.answer_schema is not None:
            text += _SCHEMA + to_json(conversation.answer_schema)
        return text

    def _turn(self, message: Message, with_reasoning: bool) -> str:
        opener, closer, end = self._marks
        reasoning = opener + message.reasoning if with_reasoning else ""
        return f"{reasoning}{closer}{message.content}{self._block(message)}{end}"

    def _block(self, message: Message) -> str:
        """The markup of the message's calls."""
        if not message.calls:
            return ""
        tag = self._sealed_calls
        return f"\n\n<{tag}>\n{''.join(map(self._invoke, message.calls))}</{tag}>"

    def _invoke(self, call: PastCall) -> str:
        tag, lines = self._sealed_tag, ""
        for key, value in history.parameters(call).items():
            flag, text = ("true", value) if isinstance(value, str) else ("false", to_json(value))
            lines += f'<{tag}parameter name="{key}" string="{flag}">{text}</{tag}parameter>\n'
        return f'<{tag}invoke name="{call.name}">\n{lines or self._no_parameters}</{tag}invoke>\n'


class V32Renderer(_DsmlRenderer):
    _calls = "｜DSML｜function_calls"

    def _thinks_unasked(self, conversation: Conversation) -> bool:
        return conversation.effort is not None

    def _parts(self, conversation: Conversation, thinking: bool) -> Iterator[str]:
        system, messages = _opening(conversation.messages)
        yield system + self._declarations(conversation)
        question = history.last_index(messages, "user")
        assistant = self._seal("<｜Assistant｜>")
        opener = assistant
        for at, message in enumerate(messages):
            if message.role in ("user", "system"):
                yield self._seal("<｜User｜>") + message.content
            elif message.role == "assistant":
                yield opener + self._turn(message, thinking and at > question)
            else:
                if opener == assistant:
                    yield "\n\n<function_results>"
                yield f"\n<result>{message.content}</result>"
                if at + 1 == len(messages) or messages[at + 1].role != "tool":
                    yield "\n</function_results>"
            # Results stand inside the assistant's turn, which goes on after them.
            opener = "\n\n" if message.role == "tool" else assistant
        yield opener + self._seal("<think>" if thinking else "</think>")

    def _tools(self, tools: Sequence[Tool]) -> str:
        listed = "\n".join(to_json(tool["function"]) for tool in tools)
        return f"{self._seal(_V3_2_TOOLS)}{listed}\n</functions>\n"


class V4Renderer(_DsmlRenderer):
    _calls = "｜DSML｜tool_calls"
    _no_parameters = ""
    _keeps_reasoning_when_off = True
    _later_system = "<｜User｜>"

    def _parts(self, conversation: Conversation, thinking: bool) -> Iterator[str]:
        head, messages = self._head(conversation, thinking)
        yield head + self._declarations(conversation)
        user, assistant = self._seal("<｜User｜>"), self._seal("<｜Assistant｜>")
        keep_reasoning = bool(conversation.tools) and (thinking or self._keeps_reasoning_when_off)
        opener = user  # questions and results that follow each other share one turn
        for message in messages:
            if message.role == "assistant":
                yield assistant + self._turn(message, keep_reasoning)
            elif message.role == "system":
                yield self._seal(self._later_system) + message.content
            elif message.role == "tool":
                yield f"{opener}<tool_result>{message.content}</tool_result>"
            else:
                yield opener + message.content
            opener = "\n\n" if message.role in ("user", "tool") else user
        yield assistant + self._seal("<think>" if thinking else "</think>")

    def _head(self, conversation: Conversation, thinking: bool) -> tuple[str, Sequence[Message]]:
        """What stands before the tools, and the messages that are left."""
        effort = _V4_EFFORTS.get(conversation.effort, _V4_HIGH) if thinking else ""
        system, messages = _opening(conversation.messages)
        return effort + system, messages

    def _tools(self, tools: Sequence[Tool]) -> str:
        fields = {"name": "", "description": "", "parameters": None}
        listed = "\n".join(
            to_json({key: tool["function"].get(key, absent) for key, absent in fields.items()})
            for tool in tools
        )
        instructions = self._seal(_V4_TOOLS.format(tag=self._tag, calls=self._calls))
        return instructions + listed + _V4_AFTER_TOOLS


class V41Renderer(V4Renderer):
    _tag = "｜DSML｜ "
    _calls = "｜DSML｜ calls"
    _no_parameters = "\n"
    _keeps_reasoning_when_off = False
    _later_system = "<｜System｜>"

    def _head(self, conversation: Conversation, thinking: bool) -> tuple[str, Sequence[Message]]:
        messages = conversation.messages
        has_system = history.opening(messages) > 0
        declares = conversation.tools or conversation.answer_schema is not None
        head = self._seal("<｜System｜>") if thinking or has_system or declares else ""
        if thinking:
            head += (
                f"Reasoning Effort: {_V4_1_EFFORTS.get(conversation.effort, 75)} "
                "(range 1-100, the higher the value, the more thorough the reasoning)\n\n"
            )
        return (head + messages[0].content, messages[1:]) if has_system else (head, messages)


def _opening(messages: Sequence[Message]) -> tuple[str, Sequence[Message]]:
    """The system messages that stand before everything else, as one text, and the rest."""
    count = history.opening(messages)
    return history.join(messages[:count]), messages[count:]


class DsmlTemplateRenderer(DeepSeekRenderer):
    """For a checkpoint that does have a template."""

    def _messages(self, conversation: Conversation) -> list[Mapping[str, Any]]:
        messages = super()._messages(conversation)
        if conversation.answer_schema is not None:
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": ""})
            messages[0] = {**messages[0], "response_format": conversation.answer_schema}
        return messages

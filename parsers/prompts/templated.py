"""Prompts from a checkpoint's chat template, with its known faults corrected.

Templates are not recognised by name. Each is tried on a few small conversations when it is loaded,
and what it drops or refuses there is done for it on every request. So a fine-tune's edited template
gets the same care as the maker's, and a template that needs no help gets none. What holds for a
whole family, whatever its template, is in that family's subclass.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, ClassVar, TypeAlias

from parsers.conversation import EFFORTS, Conversation, Message, PastCall, PromptError
from parsers.markers import THINK_TAGS, ThinkBlock, spell
from parsers.position import Position
from parsers.prompts import history, seal
from parsers.prompts.jinja import ChatTemplate, TemplateRefusal
from parsers.prompts.renderer import Omission, Rendered, Templates
from parsers.vocabulary import Vocabulary

_SYSTEM, _LATE = Message("system", "sample-system"), Message("system", "sample-late")
_USER, _ANSWER = Message("user", "sample-user"), Message("assistant", "sample-answer")
_CALL = PastCall("sample-id", "sample_call", '{"sample_key":  1}')
_RESULT = Message("tool", "sample-result", calls=(_CALL,), call_id=_CALL.id)
_LOOP = [_USER, Message("assistant", calls=(_CALL, _CALL)), _RESULT, _RESULT]
_THOUGHT = _LOOP[1]._replace(reasoning="sample-thought")
_TOOL = {
    "type": "function",
    "function": {"name": "sample_tool", "description": "", "parameters": {"properties": {}}},
}
_SCHEMA = {"title": "sample-schema"}

_ASK_FOR_JSON = "Write your final answer as JSON alone, which has to fit this JSON Schema:\n"


ApplyTemplate: TypeAlias = Callable[[Conversation], str]


class ToolText(ABC):
    """Writes tools, calls and results into ordinary messages, for a template that omits them.

    SmolLM3's template lists the tools, but writes an empty turn for a call and gives its result as
    the user's next question. The model then calls again and again. A template that does not list
    the tools cannot be trusted with calls either: R1's goes wrong in a second round, the distills'
    drops calls that have content, and SmolLM2's drops them all.
    """

    template: ClassVar[str]  # for a checkpoint that has none

    def __init__(self, seal: seal.Seal, sample: str, omissions: Collection[Omission]) -> None:
        """`sample` is what the template itself makes of two calls and their results."""
        self._seal = seal
        self._sample = sample
        self._omissions = omissions

    @abstractmethod
    def write(self, conversation: Conversation, apply_template: ApplyTemplate) -> str:
        """The sealed prompt."""


class TemplateRenderer:
    _tool_text_type: ClassVar[type[ToolText] | None] = None  # writes what a template omits
    _json_calls: ClassVar[bool] = True  # calls are JSON, so a template may take their text as sent
    _block: ClassVar[ThinkBlock] = THINK_TAGS

    def __init__(self, vocabulary: Vocabulary, templates: Templates) -> None:
        """Raises `ValueError` if the template cannot serve."""
        self._seal = seal.Seal(vocabulary)
        source = templates.source
        if source is None:
            if self._tool_text_type is None:
                raise ValueError("there is no chat template")
            source = self._tool_text_type.template
        self._template = ChatTemplate(source, self._seal, templates.variables)
        self._check(vocabulary)

        # Instruct models have the think tokens too, so only a template shows that a model reasons.
        sources = (templates.own or "") + (templates.override or "")
        start, end = spell(self._block.start), spell(self._block.end)
        self._reasons = (start in sources or end in sources) or (
            end in vocabulary.markers and templates.own is None
        )
        self._opened = self._seal(start + self._block.label.rstrip())
        self._closed = self._seal(end)
        # `_try` reads this flag, so set it first, and keep it if the text comes out unchanged.
        self._raw_arguments = self._json_calls
        self._raw_arguments &= _CALL.arguments in self._try(_LOOP, tools=[_TOOL])
        omissions = self._find_omissions()
        self._tool_text = self._open_tool_text(omissions) if omissions else None
        self.omissions = () if templates.source is None else omissions
        top, _, rest = self._try([_SYSTEM, _USER, _LATE, _USER]).partition(_USER.content)
        self._takes_late_system = _SYSTEM.content in top and _LATE.content in rest
        running = [_USER, _THOUGHT, _RESULT, _RESULT]
        before, after = (
            _THOUGHT.reasoning in self._try(messages, tools=[_TOOL], thinking=True)
            for messages in (running, [*running, self._reminder(_LATE.content)])
        )
        self._keeps_reasoning = before
        self._reminder_ends_loop = before and not after
        self._needs_user = not self._try([_SYSTEM])
        greeting = self._try([_SYSTEM, _ANSWER, _USER])
        self._may_greet = bool(greeting) and _SYSTEM.content + _ANSWER.content not in greeting
        self._shows_schema = "sample-schema" in self._try([_USER], answer_schema=_SCHEMA)
        self._efforts = _nearest(self._known_efforts())
        self._has_switch = self._try([_USER], thinking=False) != self._try([_USER], thinking=True)

    def render(self, conversation: Conversation) -> Rendered:
        if conversation.thinking is None and conversation.effort and self._reasons:
            conversation = replace(conversation, thinking=True)
        if conversation.answer_schema is not None and not self._shows_schema:
            conversation = _with_schema_in_question(conversation)
        # A template with no switch for thinking would otherwise ask for its default effort.
        forced_off = conversation.thinking is False and not self._has_switch
        conversation = replace(
            conversation,
            messages=self._arrange(conversation.messages),
            effort=self._efforts.get(EFFORTS[0] if forced_off else conversation.effort),
        )
        try:
            text = self._write(conversation)
        except TemplateRefusal as refusal:
            options_work = self._try([_USER], template_options=conversation.template_options)
            param = "messages" if options_work else "chat_template_kwargs"
            raise PromptError(f"The chat template refused {param}: {refusal}", param) from None
        return Rendered(text, self._position(text), skips_reasoning=forced_off)

    def _find_omissions(self) -> tuple[Omission, ...]:
        """Which parts of a tool loop the template leaves out."""
        if "sample_tool" not in self._try([_USER], tools=[_TOOL]):
            return tuple(Omission)
        turn = Message("assistant", calls=(_CALL,))
        drops_calls = "sample_key" not in self._try([_USER, turn, _RESULT], tools=[_TOOL])
        turn = _ANSWER if drops_calls else turn  # as the template will be given it
        as_result, as_question = (
            self._try([_USER, turn, last], tools=[_TOOL])
            for last in (_RESULT, Message("user", _RESULT.content))
        )
        drops_results = _RESULT.content not in as_result or as_result == as_question
        return (Omission.CALLS,) * drops_calls + (Omission.RESULTS,) * drops_results

    def _open_tool_text(self, omissions: Sequence[Omission]) -> ToolText:
        if self._tool_text_type is None:
            raise ValueError(
                f"the chat template leaves out {omissions[0].value}, which this format needs it to "
                "write. Give another with --chat-template."
            )
        return self._tool_text_type(self._seal, self._try(_LOOP), omissions)

    def _known_efforts(self) -> list[str]:
        # Nemotron's templates have a switch for each effort below their default, as `low_effort`.
        usual = self._try([_USER], thinking=True)
        switched = [
            each
            for each in EFFORTS
            if self._try([_USER], thinking=True, template_options={f"{each}_effort": True}) != usual
        ]
        if switched:
            return [*switched, "high"]
        return [each for each in EFFORTS if self._try([_USER], effort=each)]

    def _arrange(self, tidy: Sequence[Message]) -> list[Message]:
        """The same history, in an order and with roles that the template takes."""
        count = history.opening(tidy)
        system, rest = list(tidy[:count]), list(tidy[count:])
        first = rest[0].role if rest else None
        if (
            not tidy
            or first == "tool"
            or (first == "assistant" and not self._may_greet)
            or (self._needs_user and history.last_index(rest, "user") < 0)
        ):
            rest.insert(0, Message("user"))
        if self._takes_late_system:
            return system + rest
        arranged = [Message("system", history.join(system))] if system else []
        for are_system, run in groupby(rest, lambda each: each.role == "system"):
            if not are_system:
                arranged += run
            elif self._reminder_ends_loop and (last := arranged[-1]).role == "tool":
                arranged[-1] = last._replace(content=history.join([last, *run]))
            else:
                arranged += [self._reminder(each.content) for each in run]
        return arranged

    def _reminder(self, content: str) -> Message:
        """A later system message as a user turn, which templates leave in place. Moving it to the
        top would change the prompt's prefix."""
        return Message("user", content)

    def _write(self, conversation: Conversation) -> str:
        if self._tool_text:
            return self._tool_text.write(conversation, self._apply)
        return self._apply(conversation)

    def _new_turn(self, conversation: Conversation) -> str:
        """What the template writes after a user's message, to open the model's turn."""
        usual = self._apply(replace(conversation, messages=[_USER], tools=()))
        return usual.rpartition(_USER.content)[2]

    def _position(self, text: str) -> Position:
        ending = text[-200:].rstrip()
        if ending.endswith(self._opened):
            return Position.REASONING
        closed = ending.endswith(self._closed)
        return Position.ANSWER if closed or not self._reasons else Position.START

    def _apply(self, conversation: Conversation) -> str:
        messages = self._messages(conversation)
        variables = {**conversation.template_options, "messages": messages}
        variables |= {"tools": conversation.tools or None, "add_generation_prompt": True}
        if conversation.thinking is not None:
            variables["enable_thinking"] = variables["thinking"] = conversation.thinking
        if conversation.effort is not None:
            variables["reasoning_effort"] = conversation.effort
            variables.setdefault(f"{conversation.effort}_effort", conversation.thinking is True)
        text = self._template.render(variables)
        messages.clear()  # or a reference cycle among the template's macros would keep them alive
        return text

    def _messages(self, conversation: Conversation) -> list[Mapping[str, Any]]:
        return [*map(self._message, conversation.messages)]

    def _message(self, message: Message) -> dict[str, Any]:
        fields: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.role == "tool":
            fields["tool_call_id"] = message.call_id
            fields["name"] = message.calls[0].name if message.calls else ""
        elif message.role == "assistant":
            fields["reasoning_content"] = message.reasoning
            if message.calls:
                fields["tool_calls"] = [self._call(call) for call in message.calls]
        return fields

    def _call(self, call: PastCall) -> dict[str, Any]:
        arguments = call.arguments if self._raw_arguments else history.parameters(call)
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}

    def _try(self, messages: Sequence[Message], **settings: Any) -> str:
        """What the template writes for these messages, or an empty string if it refuses them."""
        try:
            return self._apply(Conversation(messages, **settings))
        except TemplateRefusal:
            return ""

    def _check(self, vocabulary: Vocabulary) -> None:
        try:
            text = self._apply(Conversation([_USER]))
        except (TemplateRefusal, RecursionError) as refusal:
            raise ValueError(f"the chat template fails on one user message: {refusal}") from None
        if _USER.content not in text:
            raise ValueError("the chat template leaves out the user's message")
        plain = "\n".join(seal.split(text)[::2])
        if pieced := next((marker for marker in vocabulary.markers if marker in plain), None):
            raise ValueError(f"the chat template builds {pieced} from pieces; spell it out whole")


def _with_schema_in_question(conversation: Conversation) -> Conversation:
    """Add the answer's schema to the user's last message.

    There it stays in place all through a tool loop, and a schema that is new or changed leaves the
    earlier conversation as the engine has cached it.
    """
    messages, ask = list(conversation.messages), history.to_json(conversation.answer_schema)
    if (at := history.last_index(messages, "user")) >= 0:
        messages[at] = Message("user", f"{messages[at].content}\n\n{_ASK_FOR_JSON}{ask}")
    else:
        messages.insert(history.opening(messages), Message("user", _ASK_FOR_JSON + ask))
    return replace(conversation, messages=messages, answer_schema=None)


def _nearest(accepted: Sequence[str]) -> dict[str | None, str]:
    """For each effort, the closest one that the template accepts. A tie goes to the higher."""

    def distance_from(effort: str) -> Callable[[str], int]:
        return lambda other: abs(EFFORTS.index(other) - EFFORTS.index(effort))

    if not accepted:
        return {}
    return {effort: min(reversed(accepted), key=distance_from(effort)) for effort in EFFORTS}

"""A Chat Completions request's messages, those of the old function calling included."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Literal

from parsers.chat.content import message_of, plain_text, read_content
from parsers.chat.fields import Arguments, Wire, arguments_text, field_path, refusal, validated
from parsers.chat.tools import custom_arguments
from parsers.conversation import Message, PastCall, Role


class _CalledFunction(Wire):
    name: str
    arguments: Arguments = ""


class _CalledCustom(Wire):
    name: str
    input: str = ""


class _Call(Wire, extra="allow"):
    id: str | None = None
    type: str | None = None
    function: _CalledFunction | None = None
    custom: _CalledCustom | None = None

    def call(self, *at: str | int) -> PastCall:
        if self.custom:
            return PastCall(self.id or "", self.custom.name, custom_arguments(self.custom.input))
        if self.function:
            return PastCall(self.id or "", self.function.name, self.function.arguments)
        if not self.type or self.type in ("function", "custom"):
            raise refusal(field_path(*at, self.type or "function"), "Field required")
        # A call of an unknown type is shown as a function of that name, so its result has a place.
        given = self.model_extra or {}
        return PastCall(self.id or "", self.type, arguments_text(given.get(self.type, given)))


class _Message(Wire):
    role: Literal[Role, "function"]
    content: object = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    function_call: _CalledFunction | None = None
    name: object = None  # read only in the role `function`


def read_messages(given: Sequence[object]) -> list[Message]:
    messages = []
    unanswered = defaultdict[str, deque[str]](deque)  # the last turn's call ids, by tool
    for index, raw in enumerate(given):
        message = validated(_Message, raw, "messages", index)
        content = read_content(message.content, "messages", index, "content")
        if message.refusal and not any(content):
            content = [message.refusal]
        if message.role == "function":  # such a result names its tool, and has no id
            ids = unanswered.get(str(message.name))
            messages.append(message_of("tool", content, ids.popleft() if ids else ""))
            continue
        if message.role != "assistant":
            messages.append(message_of(message.role, content, message.tool_call_id or ""))
            continue
        listed = enumerate(message.tool_calls or ())
        calls = [each.call("messages", index, "tool_calls", place) for place, each in listed]
        if (old := message.function_call) and not calls:
            calls = [PastCall("", old.name, old.arguments)]
        unanswered.clear()
        for call in calls:
            unanswered[call.name].append(call.id)
        reasoning = message.reasoning or message.reasoning_content or ""
        messages.append(Message("assistant", plain_text(content), reasoning, tuple(calls)))
    return messages

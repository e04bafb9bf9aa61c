"""Gives a chat template its variables in the way that it wants them.

Templates agree on little beyond roles and content. Each is tried when it is loaded, to find its
switch for thinking, its key for reasoning, whether it takes arguments as text, and whether it
escapes their strings.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from parsers.conversation import Conversation, Message, PastCall
from parsers.prompts import history, seal
from parsers.prompts.renderer import TemplateRefusal
from parsers.vocabulary import Vocabulary

_Switch: TypeAlias = Mapping[bool, Mapping[str, Any]]

USER = Message("user", "sample-user")
CALL = PastCall("sample001", "sample_call", '{"sample_key":  1}')  # Mistral's ids have 9 characters
RESULT = Message("tool", "sample-result", calls=(CALL,), call_id=CALL.id)
ROUND = [USER, Message("assistant", calls=(CALL,)), RESULT]
TOOL = {
    "type": "function",
    "function": {
        "name": "sample_tool",
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    },
}

# Each comes with a word that a template has in its source if it knows that switch.
_OTHER_SWITCHES: list[tuple[str, _Switch]] = [
    ("disabled", {False: {"thinking_mode": "disabled"}, True: {"thinking_mode": "enabled"}}),
    ("thinking_budget", {False: {"thinking_budget": 0}, True: {}}),
    ("no_think", {False: {"reasoning_effort": "no_think"}, True: {"reasoning_effort": "high"}}),
    ("'none'", {False: {"reasoning_effort": "none"}, True: {"reasoning_effort": "high"}}),
]
_EFFORT_NAMES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_IN_CONTENT = "content"  # Mistral's first reasoning models have it there, as a part of its own
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", _IN_CONTENT)
_AWKWARD = "a'\"\\b"
_UNESCAPED = re.compile(rf"""\(sample_key=(['"]){re.escape(_AWKWARD)}\1\)""")


class TemplateCaller:
    def __init__(
        self, vocabulary: Vocabulary, source: str, variables: Mapping[str, Any], is_json: bool
    ) -> None:
        """Raises `ValueError` if the template cannot serve.

        If the format's arguments are JSON (`is_json`), a template may be given them as they came.
        """
        from parsers.prompts.jinja import ChatTemplate  # imported here, so reading needs no Jinja

        self._seal = seal.Seal(vocabulary)
        self._template = ChatTemplate(source, self._seal, variables)
        # `_try` reads these, so each is set first, and kept if the template does as it should.
        self._switch: _Switch = {False: {}, True: {}}
        self._reasoning_key, self._raw_arguments = _REASONING_KEYS[0], False
        self._no_content: str | None = ""
        self._no_tools: list[Any] | None = None
        self._escapes: dict[int, str] = {}
        if not self._try([USER]):
            self._no_tools = []
        self._check(vocabulary)
        self._has_switch = self._find_switch(source.replace('"', "'"))
        if is_json or "sample_key" not in self._try(ROUND, tools=[TOOL]):
            self._raw_arguments = True
            self._raw_arguments = CALL.arguments in self._try(ROUND, tools=[TOOL])
        # For the empty text beside a call, Inkling's template writes a message of its own.
        usual, self._no_content = self._try(ROUND, tools=[TOOL]), None
        lean = self._try(ROUND, tools=[TOOL])
        self._no_content = None if "sample_key" in lean and len(lean) < len(usual) else ""
        self._keeps_reasoning = self._find_reasoning_key()
        self._escapes = self._find_escapes()

    def _find_escapes(self) -> dict[int, str]:
        """What a string needs, if the template puts it in Python's quotes as it is."""
        call = CALL._replace(arguments=history.to_json({"sample_key": _AWKWARD}))
        text = self._try([USER, Message("assistant", calls=(call,)), RESULT], tools=[TOOL])
        if not (found := _UNESCAPED.search(text)):
            return {}
        return str.maketrans({"\\": "\\\\", found[1]: "\\" + found[1], "\n": "\\n", "\r": "\\r"})

    def _find_switch(self, source: str) -> bool:
        for word, switch in [("", self._switch), *_OTHER_SWITCHES]:
            self._switch = switch
            off = word in source and self._try([USER], thinking=False)
            if off and self._try([USER], thinking=True) not in (off, ""):
                return True
        self._switch = {False: {}, True: {}}
        return False

    def _find_reasoning_key(self) -> bool:
        """False if the template drops the reasoning even of a running tool loop."""
        thought = ROUND[1]._replace(reasoning="sample-thought")
        for messages in ([USER, thought, RESULT], [USER, thought]):
            for key in _REASONING_KEYS:
                self._reasoning_key, is_loop = key, RESULT in messages
                text = self._try(messages, is_loop, tools=[TOOL], thinking=True)
                # A template that knows no parts prints the list, with the reasoning in quotes.
                if "sample-thought" in text and "sample-thought'" not in text.replace('"', "'"):
                    return is_loop
        self._reasoning_key = _REASONING_KEYS[0]
        return False

    def _apply(self, conversation: Conversation, opens_turn: bool = True) -> str:
        messages, thinking = self._messages(conversation), conversation.thinking
        variables = {**conversation.template_options, "messages": messages}
        variables |= {
            "tools": conversation.tools or self._no_tools,
            "add_generation_prompt": opens_turn,
        }
        if conversation.effort is not None:
            variables = dict.fromkeys(_EFFORT_NAMES, conversation.effort) | variables
            variables["reasoning_effort"] = conversation.effort
            variables.setdefault(f"{conversation.effort}_effort", thinking is True)
        if thinking is not None:
            switch = dict(self._switch[thinking])
            variables = switch | variables if thinking else variables | switch
            variables["enable_thinking"] = variables["thinking"] = thinking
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
            if self._reasoning_key != _IN_CONTENT:
                fields[self._reasoning_key] = message.reasoning
            elif message.reasoning:
                parts = {"thinking": message.reasoning, "text": message.content}
                fields["content"] = [
                    {"type": key, key: text} for key, text in parts.items() if text
                ]
            if message.calls:
                fields["content"] = fields["content"] or self._no_content
                fields["tool_calls"] = [self._call(call) for call in message.calls]
        return fields

    def _call(self, call: PastCall) -> dict[str, Any]:
        arguments = call.arguments if self._raw_arguments else history.parameters(call)
        if self._escapes and not isinstance(arguments, str):
            arguments = {
                key: value.translate(self._escapes) if isinstance(value, str) else value
                for key, value in arguments.items()
            }
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}

    def _try(self, messages: Sequence[Message], opens_turn: bool = True, **settings: Any) -> str:
        """What the template writes for these messages, or an empty string if it refuses them."""
        try:
            text = self._apply(Conversation(messages, **settings), opens_turn)
        except (TemplateRefusal, RecursionError):
            return ""
        if seal.is_torn(text):
            raise ValueError("the chat template cuts a marker apart; have it split at the marker")
        return text

    def _check(self, vocabulary: Vocabulary) -> None:
        try:
            text = self._apply(Conversation([USER]))
        except (TemplateRefusal, RecursionError) as refusal:
            raise ValueError(f"the chat template fails on one user message: {refusal}") from None
        if USER.content not in text:
            raise ValueError("the chat template leaves out the user's message")
        plain = "\n".join(seal.split(text)[::2])
        if pieced := next((marker for marker in vocabulary.markers if marker in plain), None):
            raise ValueError(f"the chat template builds {pieced} from pieces; spell it out whole")

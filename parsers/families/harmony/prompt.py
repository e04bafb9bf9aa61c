"""Harmony prompts, from openai-harmony.

The library writes the system message, every header and every tool's signature. Message bodies are
kept from it, because its tokenizer holds the GIL and takes quadratic time on a long run of one
character. The checkpoint's tokenizer gives each body the same ids as the library would.
"""

import base64
import functools
import os
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import openai_harmony as library  # type: ignore[import-untyped, unused-ignore]

from parsers.conversation import Conversation, Message
from parsers.families.harmony.signatures import SIGNATURE_CACHE, Signatures
from parsers.position import Position
from parsers.prompts import history
from parsers.prompts.renderer import Omission, Rendered
from parsers.prompts.seal import sealed
from parsers.prompts.templated import TemplateRenderer
from parsers.vocabulary import Vocabulary

_MARKERS = ("<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|constrain|>", "<|call|>")
_ORDINARY_TOKENS = 199_998
_LONGEST_NAME = 1024  # a past call's name is cut here. No tool's name is as long.
_EFFORTS: dict[str | None, str] = {
    "minimal": "Low",
    "low": "Low",
    "medium": "Medium",
    None: "Medium",
}

_FOLDER_VARIABLE = "TIKTOKEN_ENCODINGS_BASE"
_ENVIRONMENT_LOCK = threading.Lock()


class _Header(NamedTuple):
    role: str
    channel: str | None = None
    tool: str | None = None


class HarmonyRenderer:
    omissions: tuple[Omission, ...] = ()

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._encoding = _load_encoding(vocabulary)
        self._signatures = Signatures(self._encoding)
        self._system = functools.cache(self._render_system)
        nothing, assistant = library.Conversation(), library.Role.ASSISTANT
        opener = self._encoding.render_conversation_for_completion(nothing, assistant)
        self._new_turn = sealed(*opener)

    def render(self, conversation: Conversation) -> Rendered:
        effort = _EFFORTS.get(conversation.effort, "High")
        if conversation.thinking is False:
            effort = "Low"  # gpt-oss cannot stop reasoning
        count = history.opening(conversation.messages)
        developer = self._developer_text(conversation, history.join(conversation.messages[:count]))
        parts = [(_Header("developer"), developer)] if developer else []
        messages = history.one_call_a_turn(conversation.messages[count:])
        # The model was trained to see its reasoning only until it has answered.
        answers = [
            count
            for count, each in enumerate(messages, 1)
            if not each.calls and each.role == "assistant"
        ]
        answered = max(answers, default=0)
        for at, message in enumerate(messages):
            parts += _parts(message, with_reasoning=at >= answered)
        frames = {header: self._frame(header) for header in dict(parts)}
        text = "".join([body.join(frames[header]) for header, body in parts])
        system = self._system(effort, bool(conversation.tools))
        return Rendered(system + text + self._new_turn, Position.START)

    def _developer_text(self, conversation: Conversation, instructions: str) -> str:
        sections = [f"# Instructions\n\n{instructions}"] if instructions else []
        if conversation.tools:
            sections.append(self._signatures.section(conversation.tools))
        if conversation.answer_schema is not None:
            schema = history.to_json(conversation.answer_schema)
            sections.append(f"# Response Formats\n\n## answer\n\n{schema}")
        return "\n\n".join(sections)

    def _frame(self, header: _Header) -> list[str]:
        """What stands before a message's body, and what stands after it."""
        source = ascii(header).encode()
        return SIGNATURE_CACHE.get(source, lambda: self._render_frame(*header)).split()

    def _render_frame(self, role: str, channel: str | None, name: str | None) -> str:
        """A message with a space for its body: its header, and the one token that ends it."""
        function = None if name is None else "functions." + name.encode(errors="replace").decode()
        author = library.Author(role=library.Role(role), name=function if role == "tool" else None)
        message = library.Message.from_author_and_content(author, "")
        message.channel = channel
        if role == "tool":
            message.recipient = "assistant"
        elif function:
            message.recipient, message.content_type = function, "<|constrain|>json"
        tokens: list[int] = self._encoding.render(message)
        return f"{sealed(*tokens[:-1])} {sealed(tokens[-1])}"

    def _render_system(self, effort: str, has_tools: bool) -> str:
        content = library.SystemContent(reasoning_effort=library.ReasoningEffort(effort))
        tokens: list[int] = self._encoding.render(
            library.Message.from_role_and_content(library.Role.SYSTEM, content),
            library.RenderOptions(conversation_has_function_tools=has_tools),
        )
        return sealed(*tokens)


def _parts(message: Message, with_reasoning: bool) -> Iterator[tuple[_Header, str]]:
    """The Harmony messages that one chat message becomes, each as its header and body."""
    tool = message.calls[0].name[:_LONGEST_NAME] if message.calls else "unknown"
    match message.role:
        case "tool":
            yield _Header("tool", "commentary", tool), message.content
        case "assistant":
            if message.reasoning and with_reasoning:
                yield _Header("assistant", "analysis"), message.reasoning
            if message.content:
                channel = "commentary" if message.calls else "final"
                yield _Header("assistant", channel), message.content
            for call in message.calls:
                yield _Header("assistant", "commentary", tool), call.arguments
        case "user":
            yield _Header("user"), message.content
        case _:
            yield _Header("developer"), f"# Instructions\n\n{message.content}"


class HarmonyTemplateRenderer(TemplateRenderer):
    """For an operator who gives a template."""

    def render(self, conversation: Conversation) -> Rendered:
        if conversation.thinking is False:
            conversation = replace(conversation, thinking=None, effort="low")
        return super().render(conversation)

    def _position(self, text: str) -> Position:
        return Position.START

    def _message(self, message: Message) -> dict[str, Any]:
        fields = super()._message(message)
        # The gpt-oss template refuses a call that has both reasoning and content.
        if not message.reasoning or (message.calls and message.content):
            fields.pop("thinking", None)
        return fields


def _load_encoding(vocabulary: Vocabulary) -> library.HarmonyEncoding:
    """The library's encoding, on the checkpoint's own vocabulary rather than on a download.

    The library takes a file only through an environment variable, and checks the file's hash.
    """
    problem = "the vocabulary is not that of gpt-oss, which the harmony format needs"
    if len(vocabulary) < _ORDINARY_TOKENS or not all(map(vocabulary.markers.get, _MARKERS)):
        raise ValueError(problem)
    table = b"".join(
        b"%s %d\n" % (base64.b64encode(vocabulary.piece(token)), token)
        for token in range(_ORDINARY_TOKENS)
    )
    with tempfile.TemporaryDirectory() as folder, _ENVIRONMENT_LOCK:
        Path(folder, "o200k_base.tiktoken").write_bytes(table)
        before = os.environ.get(_FOLDER_VARIABLE)
        os.environ[_FOLDER_VARIABLE] = folder
        try:
            encoding = library.load_harmony_encoding(library.HarmonyEncodingName.HARMONY_GPT_OSS)
        except library.HarmonyError as error:
            raise ValueError(problem) from error
        finally:
            if before is None:
                del os.environ[_FOLDER_VARIABLE]
            else:
                os.environ[_FOLDER_VARIABLE] = before
    theirs = encoding.encode("".join(_MARKERS), allowed_special="all")
    if theirs != [vocabulary.markers[marker] for marker in _MARKERS]:
        raise ValueError(problem)
    return encoding

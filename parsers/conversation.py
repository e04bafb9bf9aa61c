"""What a client asks for, in the one shape that prompts and grammars are written from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

Tool: TypeAlias = Mapping[str, Any]
"""A Chat Completions tool object: `{"type": "function", "function": {"name": ..., ...}}`."""

AnswerPattern: TypeAlias = Mapping[str, Any]
"""One of `{"choice": [text, ...]}`, `{"regex": text}` and `{"grammar": GBNF}`."""

Role: TypeAlias = Literal["system", "developer", "user", "assistant", "tool"]
AttachmentKind: TypeAlias = Literal["image", "file", "sound", "video", "part"]

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


class PastCall(NamedTuple):
    id: str
    name: str
    arguments: str  # as the client sent them: possibly empty, possibly not JSON


@dataclass(frozen=True, slots=True)
class Attachment:
    """A part of a message that is not text. The gateway puts text in its place for the prompt."""

    kind: AttachmentKind
    url: str = field(repr=False)  # as the client sent it: possibly a link, empty or broken
    param: str  # the field of the request
    at: int = 0  # how many characters of the content come before it


class Message(NamedTuple):
    """A tuple, because a long history is hashed and compared on every turn."""

    role: Role
    content: str = ""
    reasoning: str = ""
    calls: tuple[PastCall, ...] = ()
    call_id: str = ""  # on a tool result, the call that it answers
    attachments: tuple[Attachment, ...] = ()


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    thinking: bool | None = None  # None leaves it to the checkpoint
    effort: str | None = None  # one of `EFFORTS`
    answer_schema: Mapping[str, Any] | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)
    continues: bool = False  # the last message is the assistant's, and the model goes on with it
    only_by_switch: bool = False  # `thinking=False` is not forced on a model that has no switch

    @property
    def has_calls_but_no_tools(self) -> bool:
        return not self.tools and any(message.calls for message in self.messages)


@dataclass(frozen=True, slots=True)
class Requirements:
    """What a turn has to be. The grammar enforces it, and the verdict checks it."""

    tools: Sequence[Tool] = ()
    choice: Literal["auto", "required", "none"] = "auto"
    name: str | None = None  # with "required": the one tool that may be called
    parallel: bool = True
    strict: bool = False  # treat every tool as strict
    answer_schema: Mapping[str, Any] | None = None  # content has to be JSON of this schema
    answer_pattern: AnswerPattern | None = None  # or else it has to match this
    next_name: str | None = None  # the tool whose call is being written again, if one is

    @property
    def binds_answer(self) -> bool:
        return self.answer_schema is not None or self.answer_pattern is not None

    @property
    def takes_bare_calls(self) -> bool:
        """Whether an answer in the shape of a call is read as one that has lost its opener."""
        return not self.binds_answer

    def barred(self, declared: Sequence[Tool]) -> frozenset[str]:
        """The names of the declared tools that `tool_choice` leaves out."""
        allowed = {tool["function"]["name"] for tool in self.tools}
        return frozenset(tool["function"]["name"] for tool in declared) - allowed

    @property
    def relies_on_engine(self) -> bool:
        """Whether the answer has a GBNF grammar, some of which only an engine can read."""
        return "grammar" in (self.answer_pattern or ())


class PromptError(Exception):
    """The messages or tools are invalid, or cannot be written. `param` is the field to change."""

    def __init__(self, message: str, param: str) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


class PromptTooLong(PromptError):
    """The prompt has more tokens than the limit. It was not counted to its end."""

    def __init__(self, limit: int) -> None:
        # Coding agents know these first four words, and compact their history on them.
        super().__init__(
            f"prompt is too long: it has more than {limit} tokens. Shorten the messages or tools.",
            "messages",
        )

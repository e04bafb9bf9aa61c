"""A Messages request's turns and their content blocks, as messages."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from gateway.apis.history import History, check_length, is_new, left_out
from gateway.apis.messages.tools import Toolset
from gateway.apis.replies import decode_reasoning
from gateway.apis.wire import Effort
from parsers.chat.content import Passage, attachment, message_of, plain_text, read_content
from parsers.chat.fields import Arguments, Wire, arguments_text, refusal, validated
from parsers.conversation import Message, PastCall, PromptError

# Claude Code opens its system prompt with this line for Anthropic's servers. The line changes from
# one request to the next, so in a prompt it would only defeat the prefix cache.
_BILLING = "x-anthropic-billing-header:"
# Blocks that only Anthropic's own models and server tools can make sense of.
_ANTHROPIC_ONLY = (
    "redacted_thinking",
    "server_tool_use",
    "mcp_tool_use",
    "mcp_tool_listing",
    "fallback",
)
_SUMMARY = "This is a summary of the conversation so far:"


def _as_blocks(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Blocks = Annotated[list[Any], BeforeValidator(_as_blocks)]
_At = tuple[str | int, ...]


class _OutputConfig(Wire):
    effort: Effort | None = None


class _Message(Wire):
    role: Literal["user", "assistant", "system"]
    content: Blocks | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: dict[str, Any] | None = None


class _Compaction(Wire):
    content: str | None = None  # null if the compaction failed
    tool_changes: list[Any] | None = None


class _Block(Wire):
    type: str


class _Text(Wire):
    text: str


class _Thinking(Wire):
    thinking: str
    signature: str | None = None


class _ToolUse(Wire):
    id: str = ""
    name: str
    input: Arguments = ""


class _ToolResult(Wire):
    tool_use_id: str = ""
    content: Blocks | None = None
    is_error: bool | None = None
    status: str | None = None


class _ToolReference(Wire):
    tool_name: str


class _Source(Wire):
    type: str
    data: str = ""
    content: object = None


class _Document(Wire):
    title: str | None = None
    context: str | None = None
    source: _Source


class _SearchResult(Wire):
    title: str = ""
    source: str = ""
    content: object


def read_system(blocks: Sequence[object]) -> list[Message]:
    texts = [_text(block, ("system", index)) for index, block in enumerate(blocks)]
    texts = [text.partition("\n")[2] if text.startswith(_BILLING) else text for text in texts]
    return [Message("system", "\n\n".join(filter(None, texts)))] if any(texts) else []


def read_messages(given: Sequence[object], tools: Toolset) -> tuple[list[Message], Effort | None]:
    """The history, and the last effort that it sets. Its changes of tools are made in `tools`."""
    check_length(given)
    messages = [validated(_Message, raw, "messages", index) for index, raw in enumerate(given)]
    last_user = max((at for at, each in enumerate(messages) if each.role == "user"), default=-1)
    history, effort = History(), None
    for index, message in enumerate(messages):
        if message.content is None and message.output_config is None:
            raise refusal(f"messages[{index}].content", "Field required")
        notes: list[str] = []
        try:
            at: _At = ("messages", index, "output_config")
            effort = validated(_OutputConfig, message.output_config or {}, *at).effort or effort
        except PromptError as error:
            if is_new(index, messages):
                raise
            notes.append(left_out("A reasoning effort", error))
        passages: list[Passage] = []
        for place, block in enumerate(message.content or ()):
            at = ("messages", index, "content", place)
            match kind := _kind(block, at):
                case "tool_addition" | "tool_removal":
                    notes += tools.change(block, *at)
                case "compaction":
                    compaction = validated(_Compaction, block, *at)
                    for number, change in enumerate(compaction.tool_changes or ()):
                        notes += tools.change(change, *at, "tool_changes", number)
                    if compaction.content:  # the summary replaces everything before it
                        history, passages = History(), []
                        history.add(Message("user", f"{_SUMMARY}\n\n{compaction.content}"))
                case "tool_result":
                    history.add(_result(block, at))
                case _ if kind in _ANTHROPIC_ONLY or kind.endswith("_tool_result"):
                    pass
                case _ if message.role == "assistant":
                    _read_assistant(kind, block, history, at)
                case _:
                    passages += _passages(block, at)
        if passages and not (message.clear_at == "next_user_message" and index < last_user):
            history.add(message_of(message.role, passages))
        if notes:
            history.add(Message("user", "\n".join(notes)))
    return history.messages(), effort


def _read_assistant(kind: str, block: object, history: History, at: _At) -> None:
    if kind == "thinking":
        thought = validated(_Thinking, block, *at)
        history.reasoning.append(thought.thinking or decode_reasoning(thought.signature))
    elif kind == "tool_use":
        use = validated(_ToolUse, block, *at)
        history.calls.append(PastCall(use.id, use.name, use.input))
    else:
        history.content.append(_text(block, at))


def _result(block: object, at: _At) -> Message:
    result = validated(_ToolResult, block, *at)
    parts = enumerate(result.content or ())
    passages = [each for place, part in parts for each in _passages(part, (*at, "content", place))]
    # No format has a flag for a failed call, so the text has to say it.
    if result.is_error or result.status == "failed":
        text = passages.pop(0) if passages and isinstance(passages[0], str) else ""
        passages.insert(0, text if str(text)[:5].lower() == "error" else f"Error: {text}")
    return message_of("tool", passages, result.tool_use_id)


def _kind(block: object, at: _At) -> str:
    # A long history has thousands of blocks, so pydantic is used only to word the refusal.
    kind = block.get("type") if isinstance(block, dict) else None
    return kind if isinstance(kind, str) else validated(_Block, block, *at).type


def _text(block: object, at: _At) -> str:
    return plain_text(_passages(block, at))


def _passages(block: object, at: _At) -> list[Passage]:
    match _kind(block, at):
        case "text":
            return [validated(_Text, block, *at).text]
        case "tool_reference":  # a deferred tool, which the prompt has listed all along
            return [f"The tool {validated(_ToolReference, block, *at).tool_name} is available."]
        case "browser_state":
            return [arguments_text(block)]
        case "search_result":
            found = validated(_SearchResult, block, *at)
            return _lines(found.title, found.source, *read_content(found.content, *at, "content"))
        case "document":
            document = validated(_Document, block, *at)
            source = document.source
            if source.type not in ("text", "content"):
                return _lines(document.title, document.context, attachment(block, *at))
            body = read_content(source.data or source.content, *at, "source", "content")
            return _lines(document.title, document.context, *body)
    return [attachment(block, *at)]


def _lines(*passages: Passage | None) -> list[Passage]:
    return [each for each in passages if each] or [""]

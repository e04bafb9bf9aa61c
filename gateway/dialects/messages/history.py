"""A Messages request's turns and their content blocks, as messages."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from gateway.dialects import carried
from gateway.dialects.content import Passage, attachment, message_of, plain_text, read_content
from gateway.dialects.history import History, check_length
from gateway.dialects.wire import Arguments, Wire, validated
from parsers.conversation import Message, PastCall

# Claude Code opens its system prompt with this line. It is meant for Anthropic's servers, and it
# changes from one request to the next, so in a prompt it would only defeat the prefix cache.
_BILLING = "x-anthropic-billing-header:"
# Blocks that only Anthropic's own models and server tools can make sense of.
_FOREIGN = ("redacted_thinking", "server_tool_use", "mcp_tool_use", "mcp_tool_listing")


def _as_blocks(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Blocks = Annotated[list[Any], BeforeValidator(_as_blocks)]
_At = tuple[str | int, ...]


class _Message(Wire):
    role: Literal["user", "assistant", "system"]
    content: Blocks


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


def read_messages(messages: Sequence[object]) -> list[Message]:
    check_length(messages)
    history = History()
    for index, raw in enumerate(messages):
        message = validated(_Message, raw, "messages", index)
        at = ("messages", index, "content")
        if message.role == "assistant":
            _read_assistant(message.content, history, at)
            continue
        passages = []
        for place, block in enumerate(message.content):
            if _kind(block, (*at, place)) == "tool_result":
                history.add(_result(block, (*at, place)))
            else:
                passages += _passages(block, (*at, place))
        if passages:
            history.add(message_of(message.role, passages))
    return history.messages()


def _read_assistant(blocks: Sequence[object], history: History, at: _At) -> None:
    for place, block in enumerate(blocks):
        match kind := _kind(block, (*at, place)):
            case "thinking":
                thought = validated(_Thinking, block, *at, place)
                history.reasoning.append(thought.thinking or carried.decode(thought.signature))
            case "tool_use":
                use = validated(_ToolUse, block, *at, place)
                history.calls.append(PastCall(use.id, use.name, use.input))
            case _ if kind not in _FOREIGN and not kind.endswith("_tool_result"):
                history.content.append(_text(block, (*at, place)))


def _result(block: object, at: _At) -> Message:
    result = validated(_ToolResult, block, *at)
    parts = enumerate(result.content or ())
    passages = [each for place, part in parts for each in _passages(part, (*at, "content", place))]
    # No format has a flag for a failed call, so the text has to say it.
    if result.is_error:
        text = passages.pop(0) if passages and isinstance(passages[0], str) else ""
        passages.insert(0, text if str(text)[:5].lower() == "error" else f"Error: {text}")
    return message_of("tool", passages, result.tool_use_id)


def _kind(block: object, at: _At) -> str:
    # A long history has thousands of blocks, so a model is only built to word the refusal.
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

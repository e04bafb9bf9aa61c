"""A Messages request's turns and their content blocks, as messages."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from gateway.dialects import carried
from gateway.dialects.history import History
from gateway.dialects.wire import Arguments, Text, Wire, field_path, refusal, validated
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


class WireMessage(Wire):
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
    content: Text = ""


class _Document(Wire):
    title: str | None = None
    context: str | None = None
    source: _Source


class _SearchResult(Wire):
    title: str = ""
    source: str = ""
    content: Text


def read_system(blocks: Sequence[object]) -> list[Message]:
    texts = [_text(block, ("system", index)) for index, block in enumerate(blocks)]
    texts = [text.partition("\n")[2] if text.startswith(_BILLING) else text for text in texts]
    return [Message("system", "\n\n".join(filter(None, texts)))] if any(texts) else []


def read_messages(messages: Sequence[WireMessage]) -> list[Message]:
    history = History()
    for index, message in enumerate(messages):
        at = ("messages", index, "content")
        if message.role == "assistant":
            _read_assistant(message.content, history, at)
            continue
        texts = []
        for place, block in enumerate(message.content):
            if validated(_Block, block, *at, place).type == "tool_result":
                history.add(_result(block, (*at, place)))
            else:
                texts.append(_text(block, (*at, place)))
        if texts:
            history.add(Message(message.role, "\n".join(texts)))
    return history.messages()


def _read_assistant(blocks: Sequence[object], history: History, at: _At) -> None:
    for place, block in enumerate(blocks):
        match kind := validated(_Block, block, *at, place).type:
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
    text = "\n".join(_text(part, (*at, "content", place)) for place, part in parts)
    # No format has a flag for a failed call, so the text has to say it.
    if result.is_error and text[:5].lower() != "error":
        text = f"Error: {text}"
    return Message("tool", text, call_id=result.tool_use_id)


def _text(block: object, at: _At) -> str:
    match kind := validated(_Block, block, *at).type:
        case "text":
            return validated(_Text, block, *at).text
        case "tool_reference":  # a deferred tool, which the prompt has listed all along
            return f"The tool {validated(_ToolReference, block, *at).tool_name} is available."
        case "search_result":
            found = validated(_SearchResult, block, *at)
            return _lines(found.title, found.source, found.content)
        case "document":
            document = validated(_Document, block, *at)
            source = document.source
            if source.type in ("text", "content"):
                return _lines(document.title, document.context, source.data or source.content)
    raise refusal(
        field_path(*at), f"only text is supported here, and this is a {kind[:40]!r} block"
    )


def _lines(*texts: str | None) -> str:
    return "\n".join(filter(None, texts))

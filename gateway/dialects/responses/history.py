"""A Responses request's input items, as messages."""

from collections.abc import Sequence
from typing import Any, Literal

from gateway.dialects import carried
from gateway.dialects.content import message_of, plain_text, read_content
from gateway.dialects.custom_tools import custom_arguments
from gateway.dialects.history import History, check_length
from gateway.dialects.responses.tools import Toolbox, flat_name
from gateway.dialects.wire import Arguments, Wire, refusal, validated
from parsers.conversation import Message, PastCall

_SAID = ("msg_", "fc_", "ctc_")  # how the ids of messages and calls begin


class _Item(Wire):
    type: str | None = None
    id: str | None = None
    role: str | None = None

    def kind(self) -> str:
        return self.type or ("item_reference" if self.id and not self.role else "message")


class _Message(Wire):
    role: Literal["system", "developer", "user", "assistant"]
    content: object


class _Passage(Wire):
    text: str = ""


class _Reasoning(Wire):
    content: list[_Passage] | None = None
    summary: list[_Passage] | None = None
    encrypted_content: str | None = None

    def text(self) -> str:
        return (
            "".join(part.text for part in self.content or ())
            or carried.decode(self.encrypted_content)
            or "\n\n".join(part.text for part in self.summary or ())
        )


class _Call(Wire):
    type: str
    call_id: str | None = None
    name: str
    namespace: str | None = None
    arguments: Arguments = ""
    input: str = ""

    def call(self) -> PastCall:
        arguments = self.arguments if self.type == "function_call" else custom_arguments(self.input)
        return PastCall(self.call_id or "", flat_name(self.name, self.namespace), arguments)


class _Output(Wire):
    call_id: str | None = None
    output: object


class _MoreTools(Wire):
    tools: list[Any]


def read_items(items: Sequence[object], toolbox: Toolbox) -> list[Message]:
    """The history. Tools that an item declares go into the toolbox."""
    check_length(items)
    history, previous = History(), None
    for index, raw in enumerate(items):
        at = ("input", index)
        item = validated(_Item, raw, *at)
        match kind := item.kind():
            case "message":
                message = validated(_Message, raw, *at)
                content = read_content(message.content, *at, "content")
                if message.role != "assistant":
                    history.add(message_of(message.role, content))
                else:
                    # A turn has no two messages in a row, unless the first is its reasoning,
                    # which pydantic-ai can send back as text.
                    if previous == "message" and not _is_think_block(history.content):
                        history.end_turn()
                    history.content.append(plain_text(content))
            case "reasoning":
                history.reasoning.append(validated(_Reasoning, raw, *at).text())
            case "function_call" | "custom_tool_call":
                history.calls.append(validated(_Call, raw, *at).call())
            case "function_call_output" | "custom_tool_call_output":
                result = validated(_Output, raw, *at)
                output = read_content(result.output, *at, "output")
                history.add(message_of("tool", output, result.call_id or ""))
            case "additional_tools" | "tool_search_output":
                toolbox.add(validated(_MoreTools, raw, *at).tools, *at, "tools")
            case "item_reference":
                # A model does without its old reasoning, but not without what it said and did.
                if (item.id or "").startswith(_SAID):
                    reason = "nothing is stored here; set store to false and send the item itself"
                    raise refusal(f"input[{index}]", reason)
            case _ if not _of_hosted_tool(kind):
                raise refusal(f"input[{index}].type", f"{kind[:40]!r} items are not supported")
        previous = kind
    return history.messages()


def _is_think_block(content: Sequence[str]) -> bool:
    text = "".join(content).strip()
    return text.startswith("<think>") and text.endswith("</think>")


def _of_hosted_tool(kind: str) -> bool:
    return kind.endswith(("_call", "_call_output")) or kind.startswith("mcp_")

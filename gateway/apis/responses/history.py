"""A Responses request's input items, as messages.

A client sends its whole history on every turn, so to refuse an item would end the conversation.
An item that cannot be shown to the model is replaced by a note.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field

from gateway.apis.history import History, check_length, is_new, left_out
from gateway.apis.other_fields import warn_once
from gateway.apis.replies import decode_reasoning
from gateway.apis.responses.builtin_tools import past_arguments, result_text
from gateway.apis.responses.tools import Toolbox, ToolReference, flat_name
from gateway.apis.wire import Effort
from parsers.chat.content import message_of, plain_text, read_content
from parsers.chat.fields import Arguments, Wire, field_path, refusal, validated
from parsers.chat.tools import custom_arguments, described
from parsers.conversation import Message, PastCall, PromptError
from parsers.schemas.checks import flaw

_UNREADABLE = "[A part of the conversation was here, but you cannot be shown it.]"
_COMPACTED = "[The conversation so far was summarised by another server, and you cannot read that.]"
# What OpenAI's own servers ran, whose findings are in the answer that follows. These get no note.
_HOSTED = frozenset(
    {
        *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
        *("mcp_call", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
        *("clock_call", "clock_call_output", "multi_agent_call", "multi_agent_call_output"),
        *("video_metadata_call", "video_metadata_call_output", "program", "program_output"),
    }
)


class TextFormat(Wire):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None

    def answer_schema(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.schema_ is None:
            raise refusal("text.format.schema", "Field required")
        return described(self.schema_, self.description)


class TextOptions(Wire):
    format: TextFormat | None = None


class _Item(Wire):
    type: str | None = None
    id: str | None = None
    role: str | None = None
    call_id: str | None = None
    execution: str | None = None

    def kind(self) -> str:
        return self.type or ("item_reference" if self.id and not self.role else "message")


class _Message(Wire):
    role: Literal["system", "developer", "user", "assistant"]
    content: object
    tool_calls: object = None  # as in Chat Completions


class _Passage(Wire):
    text: str = ""


class _Reasoning(Wire):
    content: list[_Passage] | None = None
    summary: list[_Passage] | None = None
    encrypted_content: str | None = None

    def text(self) -> str:
        return (
            "".join(part.text for part in self.content or ())
            or decode_reasoning(self.encrypted_content)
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
    output: object


class _MoreTools(Wire):
    tools: list[Any]


class _AgentMessage(Wire):
    author: str | None = None
    content: object


class _TimeReminder(Wire):
    current_time: str


class _ToolEntry(Wire):
    definition: Any = None
    reference: ToolReference | None = None


class _ToolUpdate(Wire):
    replace: list[_ToolEntry] | None = None
    add: list[_ToolEntry] | None = None
    remove: list[ToolReference] | None = None


class _EffortUpdate(Wire):
    effort: Effort | None = None


class _Update(Wire):
    reasoning: object = None
    text: object = None
    tools: _ToolUpdate | None = None


class ItemReader:
    """Reads one request's items. Those that add or remove tools change the toolbox."""

    def __init__(self, toolbox: Toolbox) -> None:
        self.effort: Effort | None = None  # the last that a `configuration_update` sets
        self.format: TextFormat | None = None  # likewise
        self.question: Message | None = None  # the newest message that the user wrote
        self._toolbox = toolbox
        self._history = History()
        self._previous = ""  # the kind of the item before
        self._is_new = False  # whether the item is for the coming reply

    def read(self, earlier: Sequence[Any], items: Sequence[Any]) -> list[Message]:
        """`earlier` are the items of stored responses, which come before the request's own."""
        check_length([*earlier, *items])
        for index, raw in enumerate(earlier):
            item = validated(_Item, raw, "previous_response_id", index)
            self._read(item, raw, "previous_response_id", index)
            self._previous = item.kind()
        for index, raw in enumerate(items):
            item = validated(_Item, raw, "input", index)
            if item.type == "compaction_trigger" and index == len(items) - 1:
                reason = "'compaction_trigger' is not supported; shorten the history in the client"
                raise refusal(f"input[{index}]", reason)
            self._is_new = is_new(index, items)
            self._read(item, raw, "input", index)
            self._previous = item.kind()
        return self._history.messages()

    def _read(self, item: _Item, raw: dict[str, Any], *at: str | int) -> None:
        history, call_id = self._history, item.call_id or ""
        in_client = bool(call_id) and item.execution != "server"
        match kind := item.kind():
            case "message":
                self._read_message(validated(_Message, raw, *at), *at)
            case "reasoning":
                history.reasoning.append(validated(_Reasoning, raw, *at).text())
            case "function_call" | "custom_tool_call":
                history.calls.append(validated(_Call, raw, *at).call())
            case "function_call_output" | "custom_tool_call_output":
                output = read_content(validated(_Output, raw, *at).output, *at, "output")
                history.add(message_of("tool", output, call_id))
            case "tool_search_call" | "shell_call" | "local_shell_call" | "apply_patch_call":
                if in_client:
                    name = kind.removesuffix("_call")
                    history.calls.append(PastCall(call_id, name, past_arguments(name, raw)))
            case "shell_call_output" | "local_shell_call_output" | "apply_patch_call_output":
                history.add(Message("tool", result_text(raw), call_id=call_id or item.id or ""))
            case "additional_tools" | "tool_search_output":
                more = validated(_MoreTools, raw, *at).tools
                names, notes = self._toolbox.add(more, *at, "tools")
                if in_client:
                    found = f"You can now call: {', '.join(names)}" if names else "No tool found."
                    history.add(Message("tool", "\n".join([found, *notes]), call_id=call_id))
                else:
                    self._tell(notes)
            case "agent_message":
                sent = validated(_AgentMessage, raw, *at)
                heading = f"A message from the agent {sent.author or 'that you work with'}:"
                content = read_content(sent.content, *at, "content")
                # As text alone, since no user is there to take back an image that is refused.
                history.add(Message("user", plain_text([heading, *content])))
            case "configuration_update":
                self._update(validated(_Update, raw, *at), *at)
            case "current_time_reminder":
                now = validated(_TimeReminder, raw, *at).current_time
                history.add(Message("system", f"The time is now {now}."))
            case "item_reference" if not item.id:
                raise refusal(field_path(*at, "id"), "Field required")
            case "item_reference":
                # No store has resolved this one. A model can do without its old reasoning, but
                # not without any other item.
                if not (item.id or "").startswith("rs_"):
                    reason = "this gateway stores nothing; set store to false and send the item"
                    raise refusal(f"input[{at[1]}]", reason)
            case "reasoning_deadline" | "compaction_trigger":
                pass  # no deadline is enforced, and a trigger that is not last has been answered
            case _ if kind not in _HOSTED:
                warn_once("The model gets a note in place of an item of the type %r.", kind)
                history.add(Message("user", _COMPACTED if kind == "compaction" else _UNREADABLE))

    def _read_message(self, message: _Message, *at: str | int) -> None:
        history, content = self._history, read_content(message.content, *at, "content")
        if message.role != "assistant":
            history.add(said := message_of(message.role, content))
            self.question = said if message.role == "user" else self.question
            return
        if message.tool_calls:
            reason = "it belongs to another API, so send each call as a function_call item"
            raise refusal(field_path(*at, "tool_calls"), reason)
        # Two assistant messages in a row are two turns, unless the first is reasoning, which
        # pydantic-ai can send back as text.
        if self._previous == "message" and not _is_think_block("".join(history.content[-1:])):
            history.end_turn()
        history.content.append(plain_text(content))

    def _update(self, update: _Update, *at: str | int) -> None:
        with self._unless_old("A reasoning effort"):
            effort = validated(_EffortUpdate, update.reasoning or {}, *at, "reasoning").effort
            self.effort = effort or self.effort
        with self._unless_old("A format for your answers"):
            if answer := validated(TextOptions, update.text or {}, *at, "text").format:
                if why := flaw(answer.answer_schema() or {}):
                    raise refusal(field_path(*at, "text", "format", "schema"), why)
                self.format = answer
        tools = update.tools or _ToolUpdate()
        if tools.replace is not None:
            self._toolbox.withdraw_all()
        for reference in tools.remove or ():
            self._toolbox.switch(reference, on=False)
        for entry in (*(tools.replace or ()), *(tools.add or ())):
            if entry.reference:
                self._toolbox.switch(entry.reference, on=True)
            else:
                self._tell(self._toolbox.add([entry.definition], *at, "tools").notes)

    @contextlib.contextmanager
    def _unless_old(self, setting: str) -> Iterator[None]:
        """A setting that cannot be used is refused while it is new, and then becomes a note."""
        try:
            yield
        except PromptError as error:
            if self._is_new:
                raise
            self._tell([left_out(setting, error)])

    def _tell(self, notes: Sequence[str]) -> None:
        if notes:
            self._history.add(Message("user", "\n".join(notes)))


def _is_think_block(text: str) -> bool:
    return text.lstrip().startswith("<think>") and text.rstrip().endswith("</think>")

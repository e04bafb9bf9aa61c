"""A response's output items, each with the events that open it, extend it and finish it."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, TypeAlias

from gateway.apis.custom_tools import CustomInputReader, custom_input
from gateway.apis.replies import JsonList, encode_reasoning
from gateway.apis.responses.tools import Target

Event: TypeAlias = tuple[str, dict[str, Any]]
"""An event's type, without `response.`, and its fields."""


class ItemSlot(NamedTuple):
    response: str  # the random part of the response's id
    number: int  # the item's place in the output


class Item(ABC):
    prefix: str  # of its id
    delta: str  # the type of its delta events

    def __init__(self, slot: ItemSlot, **place: int) -> None:
        # The store finds an item's response by the part of the id that they share.
        self.id = f"{self.prefix}_{slot.response}{slot.number:02x}"
        self.index = slot.number
        self.place = {"item_id": self.id, "output_index": self.index, **place}
        self.pieces: list[str] = []
        self.status = "in_progress"

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def wire(self) -> dict[str, Any]:
        """The item as it stands."""
        return {"id": self.id, "status": self.status, **self._fields()}

    def open(self) -> list[Event]:
        return [("output_item.added", {"output_index": self.index, "item": self.wire()})]

    def finish(self, status: str = "completed") -> list[Event]:
        self.status = status
        events = self._last_events()
        return [*events, ("output_item.done", {"output_index": self.index, "item": self.wire()})]

    @abstractmethod
    def _fields(self) -> dict[str, Any]: ...

    @abstractmethod
    def _last_events(self) -> list[Event]: ...


class TextItem(Item):
    """An item of one part. The part has to be announced before its first delta."""

    part_events = "content_part"

    def __init__(self, slot: ItemSlot, part_index: str = "content_index") -> None:
        super().__init__(slot, **{part_index: 0})
        self._announced = False

    def open(self) -> list[Event]:
        events = super().open()
        self._announced = True
        return [*events, (f"{self.part_events}.added", {**self.place, "part": self._part()})]

    def extras(self) -> dict[str, Any]:
        """The fields that the item's text events have beside the text."""
        return {}

    def _parts(self) -> list[dict[str, Any]]:
        return [self._part()] if self._announced else []

    def _last_events(self) -> list[Event]:
        done = self.delta.removesuffix("delta") + "done"
        return [
            (done, {**self.place, "text": self.text, **self.extras()}),
            (f"{self.part_events}.done", {**self.place, "part": self._part()}),
        ]

    @abstractmethod
    def _part(self) -> dict[str, Any]: ...


class MessageItem(TextItem):
    prefix, delta = "msg", "output_text.delta"

    def __init__(self, slot: ItemSlot) -> None:
        super().__init__(slot)
        self.logprobs = JsonList()

    def extras(self) -> dict[str, Any]:
        return {"logprobs": self.logprobs}

    def _part(self) -> dict[str, Any]:
        return {"type": "output_text", "text": self.text, "annotations": [], **self.extras()}

    def _fields(self) -> dict[str, Any]:
        return {"type": "message", "role": "assistant", "content": self._parts()}


class ReasoningItem(TextItem):
    prefix, delta = "rs", "reasoning_text.delta"

    def _part(self) -> dict[str, Any]:
        return {"type": "reasoning_text", "text": self.text}

    def _fields(self) -> dict[str, Any]:
        fields = {"type": "reasoning", **self._shown()}
        if self.status != "in_progress":
            fields["encrypted_content"] = encode_reasoning(self.text)
        return fields

    def _shown(self) -> dict[str, Any]:
        return {"summary": [], "content": self._parts()}


class SummaryItem(ReasoningItem):
    """The same reasoning, for clients that show only summaries. Never both, or it shows twice."""

    delta, part_events = "reasoning_summary_text.delta", "reasoning_summary_part"

    def __init__(self, slot: ItemSlot) -> None:
        super().__init__(slot, "summary_index")

    def _part(self) -> dict[str, Any]:
        return {"type": "summary_text", "text": self.text}

    def _shown(self) -> dict[str, Any]:
        return {"summary": self._parts()}


class CallItem(Item):
    prefix, delta = "fc", "function_call_arguments.delta"

    def __init__(self, slot: ItemSlot, call_id: str, target: Target) -> None:
        super().__init__(slot)
        self.call_id = call_id
        self._names = {"call_id": call_id, "name": target.name}
        if target.namespace:
            self._names["namespace"] = target.namespace

    def extend(self, arguments: str) -> list[Event]:
        self.pieces.append(arguments)
        return [(self.delta, {**self.place, "delta": arguments})]

    def _fields(self) -> dict[str, Any]:
        return {"type": "function_call", **self._names, "arguments": self.text}

    def _last_events(self) -> list[Event]:
        events = [] if self.text else self.extend("{}")
        done = {**self.place, "name": self._names["name"], "arguments": self.text}
        return [*events, ("function_call_arguments.done", done)]


class CustomCallItem(CallItem):
    prefix, delta = "ctc", "custom_tool_call_input.delta"

    def __init__(self, slot: ItemSlot, call_id: str, target: Target) -> None:
        super().__init__(slot, call_id, target)
        self._arguments: list[str] = []
        self._reader = CustomInputReader()

    def extend(self, arguments: str) -> list[Event]:
        self._arguments.append(arguments)
        # Send even an empty delta, because no heartbeat is sent while the model is writing.
        return super().extend(self._reader.feed(arguments))

    def _fields(self) -> dict[str, Any]:
        return {"type": "custom_tool_call", **self._names, "input": self.text}

    def _last_events(self) -> list[Event]:
        whole, sent = custom_input("".join(self._arguments)), self.text
        rest = whole.removeprefix(sent) if whole.startswith(sent) else ""
        events = super().extend(rest) if rest else []
        self.pieces = [whole]
        return [*events, ("custom_tool_call_input.done", {**self.place, "input": whole})]


class BuiltinCallItem(Item):
    """A call to a built-in tool. It is always held, so it is whole when it opens."""

    prefix = "bc"

    def __init__(self, slot: ItemSlot, call_id: str, fields: dict[str, Any]) -> None:
        super().__init__(slot)
        self._whole = {"call_id": call_id, **fields}

    def _fields(self) -> dict[str, Any]:
        return self._whole

    def _last_events(self) -> list[Event]:
        return []

"""A Chat Completions reply, put together from a whole response or from a stream's chunks."""

from dataclasses import dataclass, field
from typing import Any

from gateway.verify.tools import Json

_SENT_WHOLE = ("role", "id", "type", "name")  # some servers repeat these in every chunk


@dataclass(slots=True)
class ServerReply:
    message: Json = field(default_factory=dict)  # with every field that the server gave it
    finish_reason: str | None = None
    error: str = ""
    request_id: str | None = None
    usage: Json | None = None

    @property
    def content(self) -> str:
        content = self.message.get("content") or self.message.get("refusal") or ""
        if isinstance(content, list):
            return "".join(part["text"] for part in content if part.get("type") == "text")
        if not isinstance(content, str):
            raise TypeError("the content is not text")
        return content

    @property
    def calls(self) -> list[Json]:
        """Each has a `name`, and `arguments` or a custom tool's `input`, if the server is sound."""
        if not (calls := self.message.get("tool_calls")):
            legacy = dict(self.message.get("function_call") or {})
            return [legacy] if any(legacy.values()) else []
        return [dict(call.get("function") or call.get("custom") or {}) for call in calls]

    def add(self, choice: Json) -> None:
        """Take in a response's choice, or a chunk's."""
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        if choice.get("delta") is None:
            self.message = dict(choice.get("message") or self.message)
            return
        delta = dict(choice["delta"])
        for piece in delta.pop("tool_calls", None) or ():
            _merge(self._call_for(piece), piece)
        both = self.message, delta
        if any(isinstance(each.get("content"), list) for each in both):
            for each in both:  # Mistral streams its reasoning as parts, and then plain text
                if isinstance(each.get("content"), str):
                    each["content"] = [{"type": "text", "text": each["content"]}]
        _merge(self.message, delta)

    def _call_for(self, piece: Json) -> Json:
        """The call that a piece continues. Some servers tell calls apart only by ids or names."""
        calls: list[Json] = self.message.setdefault("tool_calls", [])
        is_named = bool((piece.get("function") or {}).get("name"))
        index, call_id = piece.get("index"), piece.get("id")
        for call in reversed(calls):
            if index in (None, call.get("index")):
                has_other_id = call_id and call.get("id") not in (None, call_id)
                if is_named and (has_other_id or (index is None and not call_id)):
                    break
                return call
        calls.append({})
        return calls[-1]

    def as_history(self, turn: int) -> Json:
        """The message as an agent sends it back, with its reasoning where the server put it."""
        sent = zip(self.message.get("tool_calls") or (), self.calls, strict=False)
        calls = [
            {key: value for key, value in call.items() if key != "index" and value is not None}
            | {"id": call.get("id") or f"call{turn:02}{number:03}", "type": "function"}
            | {"function": function}
            for number, (call, function) in enumerate(sent)
        ]
        kept = {key: value for key, value in self.message.items() if value}
        return {"content": None, **kept, "role": "assistant", "tool_calls": calls}


def _merge(whole: Json, piece: Json) -> None:
    for key, value in piece.items():
        so_far: Any = whole.get(key)
        if value is None or (key in _SENT_WHOLE and value == so_far):
            continue
        if isinstance(value, dict):
            _merge(whole.setdefault(key, {}), value)
        elif isinstance(value, str | list) and so_far and key != "id":
            whole[key] = so_far + value
        elif not so_far:
            whole[key] = value

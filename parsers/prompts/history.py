"""Puts a history, as agents send it, into the one shape that every format is written from.

After `tidy` there is no developer role, reasoning is out of the content, and a call's arguments are
never blank. Results follow the message that made their calls, in the order of those calls, because
most formats match them by order alone. A result carries the call that it answers in `calls`.
"""

import json
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from parsers.conversation import Message, PastCall, Tool

_NO_RESULT = "(no result)"


@dataclass(slots=True)
class _Entry:
    """A message, and the results of its calls by their place."""

    message: Message
    results: dict[int, Message] = field(default_factory=dict)
    unmatched: list[Message] = field(default_factory=list)


def tidy(messages: Iterable[Message]) -> list[Message]:
    entries: list[_Entry] = []
    waiting: dict[str, deque[tuple[_Entry, int]]] = {}
    known: dict[str, PastCall] = {}
    for message in messages:
        if message.role == "assistant":
            entry = _Entry(_tidy_turn(message))
            entries.append(entry)
            if not message.calls:
                # Moving a result back past an answer would rewrite what the model knew then.
                waiting.clear()
            # Some clients number the calls of every turn from zero, so the newest call owns an id.
            waiting.update({call.id: deque() for call in message.calls})
            for place, call in enumerate(entry.message.calls):
                waiting[call.id].append((entry, place))
                known[call.id] = call
        elif message.role != "tool":
            role = "system" if message.role == "developer" else message.role
            entries.append(_Entry(Message(role, message.content)))
        elif waiting.get(message.call_id):
            entry, place = waiting[message.call_id].popleft()
            entry.results[place] = message
        elif message.call_id in known:
            entries.append(_Entry(replace(message, calls=(known[message.call_id],))))
        elif entries and entries[-1].message.role == "assistant":
            entries[-1].unmatched.append(message)
        else:
            entries.append(_Entry(replace(message, calls=())))
    return [message for entry in entries for message in (entry.message, *_results(entry))]


def _tidy_turn(message: Message) -> Message:
    content, reasoning = message.content, message.reasoning
    opened = content.lstrip()
    if opened.startswith("<think>"):
        inside, closed, after = opened.removeprefix("<think>").partition("</think>")
        if closed:
            content, reasoning = after.lstrip("\n"), reasoning or inside.strip("\n")
    calls = [
        call if call.arguments.strip() else replace(call, arguments="{}") for call in message.calls
    ]
    return Message("assistant", content, reasoning, calls)


def _results(entry: _Entry) -> list[Message]:
    """An entry's results in call order. One with an unknown id answers the first call left open."""
    calls, unmatched = entry.message.calls, deque(entry.unmatched)
    for place in range(len(calls)):
        if unmatched and place not in entry.results:
            entry.results[place] = unmatched.popleft()
    ordered = []
    for place, call in enumerate(calls[: max(entry.results, default=-1) + 1]):
        # Without a stand-in, the results after a gap would be read as answers to the wrong calls.
        content = entry.results[place].content if place in entry.results else _NO_RESULT
        ordered.append(Message("tool", content, calls=(call,), call_id=call.id))
    return ordered + [replace(message, calls=()) for message in unmatched]


def one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """The tidy history as a model that stops at each call would have written it."""
    pending: deque[PastCall] = deque()
    spread = []
    for message in messages:
        if message.role != "tool":
            spread += [Message("assistant", calls=(call,)) for call in pending]
            pending = deque(message.calls)
            spread.append(replace(message, calls=[pending.popleft()] if pending else []))
            continue
        if pending and message.calls and message.calls[0] is pending[0]:
            spread.append(Message("assistant", calls=(pending.popleft(),)))
        spread.append(message)
    return spread + [Message("assistant", calls=(call,)) for call in pending]


def last_index(messages: Sequence[Message], role: str) -> int:
    """The place of the last message with this role, or -1."""
    return next((at for at in reversed(range(len(messages))) if messages[at].role == role), -1)


def opening(messages: Sequence[Message]) -> int:
    """How many system messages stand before everything else."""
    return next((at for at, each in enumerate(messages) if each.role != "system"), len(messages))


def join(messages: Iterable[Message]) -> str:
    return "\n\n".join(message.content for message in messages)


def parameters(call: PastCall) -> Mapping[str, Any]:
    """The arguments by name. What is no JSON object is kept whole, as DeepSeek does it."""
    try:
        value = json.loads(call.arguments)
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {"arguments": call.arguments}


def tidy_tool(tool: Tool) -> Tool:
    """The tool without its null fields, which a template would print as "None"."""
    function = {key: value for key, value in tool["function"].items() if value is not None}
    return {**tool, "function": function}


def to_json(value: object) -> str:
    """JSON as all these models saw it in training: spaced, with no escapes beyond the needed."""
    return json.dumps(value, ensure_ascii=False)

"""Puts a history, as agents send it, into the one shape that every format is written from.

After `tidy` there is no developer role, reasoning is out of the content, every assistant message
has content or calls, and a call's arguments are never blank. Results follow the message that made
their calls, in the order of those calls, because most formats match them by order alone. A result
carries the call that it answers in `calls`.
"""

import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from parsers.conversation import Message, PastCall, Tool
from parsers.json_text import NESTING, read_json

_NO_RESULT = "(no result)"
# A `</think>` at the start of a line or straight after a sentence, which is where models write it.
_REASONING_END = re.compile(r"(?<![^\n.!?\u3002\uff01\uff1f])</think>")
_ENCODER, _DECODER = json.JSONEncoder(ensure_ascii=False), json.JSONDecoder()


class _Round:
    """The results of one message's calls, by the index of the call."""

    __slots__ = ("calls", "results", "unmatched")

    def __init__(self, calls: Sequence[PastCall]) -> None:
        self.calls = calls
        self.results: dict[int, str] = {}
        self.unmatched: list[Message] = []

    def messages(self) -> list[Message]:
        """In call order. A result with an unknown id answers the first call left open."""
        calls, results, unmatched = self.calls, self.results, self.unmatched
        if unmatched:
            places = [place for place in range(len(calls)) if place not in results]
            results.update(zip(places, (each.content for each in unmatched), strict=False))
            unmatched = [each._replace(calls=()) for each in unmatched[len(places) :]]
        if len(results) < len(calls):
            calls = calls[: max(results, default=-1) + 1]
        # Without a stand-in for a missing result, later ones would answer the wrong calls.
        return [
            Message("tool", results.get(place, _NO_RESULT), "", (call,), call.id)
            for place, call in enumerate(calls)
        ] + unmatched


def tidy(messages: Sequence[Message]) -> list[Message]:
    """This runs on every turn, so it copies only the messages that it changes."""
    entries: list[Message | _Round] = []
    waiting: dict[str, tuple[_Round, list[int]]] = {}  # by id: calls still open, last first
    known: dict[str, PastCall] = {}
    pairs = zip_longest(messages, messages[1:])
    for message, after in pairs:
        if message.role == "assistant":
            turn = tidy_turn(message)
            calls = turn.calls
            if len(calls) == 1 and after and after.role == "tool" and after.call_id == calls[0].id:
                # Most rounds are one call and its result, which leave nothing to sort out.
                entries += turn, Message("tool", after.content, "", calls, after.call_id)
                known[after.call_id] = calls[0]
                waiting.pop(after.call_id, None)
                next(pairs)
            elif calls:
                entries += turn, (round_ := _Round(calls))
                for place in range(len(calls) - 1, -1, -1):
                    # Some clients number every turn's calls from zero, so the newest owns an id.
                    if (open_ := waiting.get(id_ := calls[place].id)) and open_[0] is round_:
                        open_[1].append(place)
                    else:
                        waiting[id_], known[id_] = (round_, [place]), calls[place]
            elif turn.content.strip():  # an empty turn would teach the model silence
                entries.append(turn)
                # Moving a result back past an answer would rewrite what the model knew then.
                waiting.clear()
        elif message.role != "tool":
            if message.role == "developer" or message.calls or message.reasoning:
                message = Message("user" if message.role == "user" else "system", message.content)
            entries.append(message)
        elif (open_ := waiting.get(message.call_id)) and open_[1]:
            open_[0].results[open_[1].pop()] = message.content
        elif message.call_id in known:
            entries.append(message._replace(calls=(known[message.call_id],)))
        elif entries and isinstance(last := entries[-1], _Round):
            last.unmatched.append(message)
        else:
            entries.append(message._replace(calls=()))
    tidied: list[Message] = []
    for entry in entries:
        if isinstance(entry, _Round):
            tidied += entry.messages()
        else:
            tidied.append(entry)
    return tidied


def tidy_turn(message: Message) -> Message:
    """An assistant message with its reasoning out of its content, and no blank arguments."""
    if message.content and (opened := message.content.lstrip()).startswith("<think>"):
        inside, closed, after = opened.removeprefix("<think>").partition("</think>")
        if closed:
            reasoning = message.reasoning or inside.strip("\n")
            message = message._replace(content=after.lstrip("\n"), reasoning=reasoning)
    elif not message.reasoning and "</think>" in message.content:
        # Where the prompt opens the block, a server with no parser returns only its end.
        end = _REASONING_END.search(text := message.content)
        if end and text.count("`", 0, end.start()) % 2 == 0:  # else it is quoted as code
            reasoning, answer = text[: end.start()].strip("\n"), text[end.end() :].lstrip("\n")
            message = message._replace(content=answer, reasoning=reasoning)
    for call in message.calls:
        if not call.arguments.strip():
            return message._replace(calls=tuple(map(_with_arguments, message.calls)))
    return message


def _with_arguments(call: PastCall) -> PastCall:
    return call if call.arguments.strip() else call._replace(arguments="{}")


def no_result(call: PastCall) -> Message:
    return Message("tool", _NO_RESULT, calls=(call,), call_id=call.id)


def renumbered(messages: Sequence[Message], form: str, counts_on: bool = True) -> list[Message]:
    """The tidy history with new call ids. `form` is formatted with a call's name and number.

    Numbers begin at 0, and begin again in each turn unless it `counts_on`.
    """
    renamed: dict[int, PastCall] = {}
    count, result = 0, []
    for message in messages:
        if message.role == "assistant" and message.calls:
            first = count if counts_on else 0
            for count, call in enumerate(message.calls, first + 1):
                renamed[id(call)] = PastCall(
                    form.format(call.name, count - 1), call.name, call.arguments
                )
        if calls := tuple([renamed.get(id(call), call) for call in message.calls]):
            call_id = calls[0].id if message.role == "tool" else ""
            message = Message(message.role, message.content, message.reasoning, calls, call_id)
        result.append(message)
    return result


def one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """The tidy history as a model that stops at each call would have written it."""
    pending: deque[PastCall] = deque()
    spread = []
    for message in messages:
        if message.role != "tool":
            while pending:
                spread.append(Message("assistant", calls=(pending.popleft(),)))
            if len(message.calls) > 1:
                pending += message.calls[1:]
                message = message._replace(calls=message.calls[:1])
        elif pending and message.calls and message.calls[0] is pending[0]:
            spread.append(Message("assistant", calls=(pending.popleft(),)))
        spread.append(message)
    return spread + [Message("assistant", calls=(call,)) for call in pending]


def without_orphans(messages: Sequence[Message], tagged: Callable[[str], str]) -> list[Message]:
    """The tidy history, with a user's message for each result that does not follow its call."""
    kept, open_calls = [], 0
    for message in messages:
        if message.role != "tool":
            open_calls = len(message.calls)
        elif open_calls and message.calls:
            open_calls -= 1
        else:
            message, open_calls = Message("user", tagged(message.content)), 0
        kept.append(message)
    return kept


def last_index(messages: Sequence[Message], role: str) -> int:
    """The index of the last message with this role, or -1."""
    return next((at for at in reversed(range(len(messages))) if messages[at].role == role), -1)


def opening(messages: Sequence[Message]) -> int:
    """How many system messages stand before everything else."""
    return next((at for at, each in enumerate(messages) if each.role != "system"), len(messages))


def join(messages: Iterable[Message]) -> str:
    return "\n\n".join(message.content for message in messages)


def parameters(call: PastCall) -> Mapping[str, Any]:
    """The arguments by name. Text that is not a JSON object, or is nested too deeply for a
    template, goes under "arguments", as DeepSeek's encoder puts it."""
    text = call.arguments.strip(" \t\r\n")
    try:
        value, end = _DECODER.raw_decode(text)  # in half the time of `json.loads`
        if end == len(text) and isinstance(value, dict):
            if text.count("{") + text.count("[") > NESTING:
                read_json(text, NESTING)
            return value
    except (ValueError, RecursionError):
        pass
    return {"arguments": call.arguments}


def tidy_tool(tool: Tool) -> Tool:
    """The tool without its null fields, which a template would print as "None"."""
    function = {key: value for key, value in tool["function"].items() if value is not None}
    return {**tool, "function": function}


def to_json(value: object) -> str:
    """JSON as all these models saw it in training: spaced, with no escapes beyond the needed."""
    return _ENCODER.encode(value)

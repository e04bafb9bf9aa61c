"""Gemma's prompts: the checkpoint's template, in which a whole tool loop is one model turn.

The templates move the text beside a call behind its results, and then end the turn and open no
other. They drop a result that follows no call, and some leave a turn open or end it twice.
The earliest know results only as a field of the assistant's message.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, zip_longest
from typing import Any

from parsers.conversation import Conversation, Message
from parsers.families.gemma.schemas import KEPT, shown_tool
from parsers.prompts import history
from parsers.prompts.conventions import ROUND
from parsers.prompts.seal import BOOKMARK
from parsers.prompts.templated import TemplateRenderer
from parsers.vocabulary import Vocabulary

_WIDEST_ROUND = 32  # calls


class GemmaRenderer(TemplateRenderer):
    _knows_tool_role = True

    def _find_family_faults(self, vocabulary: Vocabulary) -> None:
        self._knows_tool_role = self._seal("<|turn>tool") not in self._try(ROUND)

    def _arrange(self, tidy: Sequence[Message]) -> list[Message]:
        # The templates find a result's name by its id, and some clients reuse ids.
        return super()._arrange(history.renumbered([*_narrowed(_in_turns(tidy))], "{}:{}"))

    def _write(self, conversation: Conversation) -> str:
        messages, seal = conversation.messages, self._seal
        marked = [_marked(message, at) for at, message in enumerate(messages)]
        tools = [*map(shown_tool, conversation.tools)]
        text = super()._write(replace(conversation, messages=marked, tools=tools)).replace(KEPT, "")
        text = _unmarked(text, seal("<|tool_call>call:"), messages)
        text = text.replace(seal("<tool_response|><|turn>model\n"), seal("<tool_response|>"))
        unended, ended = "<tool_response|><|turn>", "<tool_response|><turn|>\n<|turn>"
        return text.replace(seal(unended), seal(ended))

    def _messages(self, conversation: Conversation) -> list[Mapping[str, Any]]:
        if self._knows_tool_role:
            return super()._messages(conversation)
        messages: list[Mapping[str, Any]] = []
        for fields in super()._messages(conversation):
            if fields["role"] == "tool":
                result = {"name": fields["name"], "response": fields["content"]}
                results = [*messages[-1].get("tool_responses", ()), result]
                messages[-1] = {**messages[-1], "tool_responses": results}
            else:
                messages.append(fields)
        return messages


def _in_turns(tidy: Sequence[Message]) -> Iterator[Message]:
    """The history with a result for every call, stray results as user messages, and each answer
    merged with an assistant message that directly follows it."""
    waiting: list[Message] = []  # stand-ins for the results that have not come yet, the next last
    for message in _answers_merged(tidy):
        if message.role == "tool" and waiting and message.calls == waiting[-1].calls:
            waiting.pop()
            yield message
            continue
        yield from reversed(waiting)
        calls = message.calls if message.role == "assistant" else ()
        waiting = [*map(history.no_result, reversed(calls))]
        yield Message("user", message.content) if message.role == "tool" else message
    yield from reversed(waiting)


def _answers_merged(tidy: Sequence[Message]) -> Iterator[Message]:
    answers: list[Message] = []
    for message, after in zip_longest(tidy, tidy[1:]):
        if (
            message.role == "assistant"
            and not message.calls
            and after
            and after.role == "assistant"
        ):
            answers.append(message)
        elif answers:
            texts = (each for each in (*answers, message) if each.content)
            yield message._replace(content=history.join(texts))
            answers = []
        else:
            yield message


def _narrowed(turns: Iterable[Message]) -> Iterator[Message]:
    """Split a round of very many calls into several. For each result the templates search all the
    calls of its round, which takes quadratic time."""
    messages = iter(turns)
    for message in messages:
        if len(calls := message.calls) <= _WIDEST_ROUND:
            yield message
            continue
        for at in range(0, len(calls), _WIDEST_ROUND):
            some = calls[at : at + _WIDEST_ROUND]
            yield Message("assistant", calls=some) if at else message._replace(calls=some)
            yield from islice(messages, len(some))  # their results


def _marked(message: Message, at: int) -> Message:
    """Remove the text from a message with calls, and mark its first call so it can be put back."""
    if message.role != "assistant" or not (message.calls and message.content):
        return message
    first, *others = message.calls
    first = first._replace(name=f"{BOOKMARK}{at};{first.name}")
    return message._replace(content="", calls=(first, *others))


def _unmarked(text: str, opener: str, messages: Sequence[Message]) -> str:
    """Put each text back before its first call. A mark in the name of a result is dropped."""
    first, *others = text.split(BOOKMARK)
    parts = [first]
    for other in others:
        at, _, rest = other.partition(";")
        if parts[-1].endswith(opener):
            parts[-1:] = parts[-1].removesuffix(opener), messages[int(at)].content.strip(), opener
        parts.append(rest)
    return "".join(parts)

"""The whole job with no server: messages to token ids, and sampled ids to a checked message."""

import functools
import operator
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

from parsers.chat.fields import refusal, validated
from parsers.chat.messages import read_messages
from parsers.chat.tools import (
    NAME_LENGTH,
    ResponseFormat,
    check_names,
    check_schemas,
    read_requirements,
    read_tools,
)
from parsers.checkpoint import ChatCheckpoint, load_folder
from parsers.conversation import Conversation, Message, PastCall, Requirements
from parsers.events import Repair
from parsers.position import Position
from parsers.stream import StreamParser
from parsers.turn.transcript import MOST_COPIES, Transcript
from parsers.turn.verdict import Rules, judge

# Text that no message has. `extend` renders a turn with this in it, to find what follows that turn.
_ANCHOR = secrets.token_hex(16)


@dataclass(frozen=True, slots=True)
class _NextTurn:
    conversation: Conversation
    requirements: Requirements
    position: Position
    prefill: str = ""


@dataclass(frozen=True, slots=True)
class Rollout:
    """A conversation as token `ids`. `mask` is true for each id that the model sampled."""

    ids: list[int]
    mask: list[bool]
    _next: _NextTurn | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class Reply:
    """A turn that succeeded. `message` is a Chat Completions assistant message."""

    message: dict[str, Any]
    finish_reason: Literal["stop", "tool_calls", "length"]
    repairs: tuple[Repair, ...] = ()


@dataclass(frozen=True, slots=True)
class FailedTurn:
    """A turn that failed. `code` is the gateway's error code, such as "malformed_tool_call"."""

    code: str
    reason: str


class ChatCodec:
    """Renders and parses one checkpoint's conversations as the gateway does. Threads may share one.

    One step of a tool loop is:

        codec = ChatCodec.from_folder("Qwen3-8B")
        rollout = codec.render(messages, tools)
        sampled = sample(rollout.ids, stop=codec.stop_tokens)
        reply = codec.parse(rollout, sampled)
        rollout = codec.extend(rollout, sampled, tool_results)
    """

    def __init__(self, checkpoint: ChatCheckpoint) -> None:
        self.format, self._description = checkpoint.format.name, checkpoint.format
        self.vocabulary = checkpoint.vocabulary
        self.stop_tokens = checkpoint.stop_tokens
        self._prompts = checkpoint.prompts
        # The format's markers that lay out the inside of a turn.
        self._inner = {*checkpoint.markers.values()} - {*self.stop_tokens}
        self._load: Callable[[], ChatCodec] | None = None

    def __reduce__(self) -> tuple[Callable[[], "ChatCodec"], tuple[()]]:
        """A pickle holds only the folder's path, and loading it reads that folder again."""
        if self._load is None:
            raise TypeError("only a ChatCodec that `from_folder` made can be pickled")
        return self._load, ()

    @classmethod
    def from_folder(
        cls,
        path: str | PathLike[str],
        *,
        format: str | None = None,
        chat_template: str | PathLike[str] | None = None,
    ) -> Self:
        """Read a checkpoint's folder, which needs no weights. Raises `CheckpointError`.

        `format` overrides the detected format, and the file `chat_template` the model's template.
        """
        folder = Path(path).expanduser().absolute()
        template = None if chat_template is None else Path(chat_template).absolute()
        codec = cls(load_folder(folder, str(path), format, template))
        codec._load = functools.partial(
            cls.from_folder, folder, format=format, chat_template=template
        )
        return codec

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        response_format: Mapping[str, Any] | None = None,
        enable_thinking: bool | None = None,
        reasoning_effort: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> Rollout:
        """The prompt for the model's next turn. Raises `PromptError`.

        The arguments are the fields of a Chat Completions request. `parse` checks every turn of
        the rollout against `tool_choice`, `response_format` and the schemas of strict tools.
        """
        history, declared = _read_text_messages(messages), read_tools(tools or ())
        if not history:
            raise refusal("messages", "there has to be at least one")
        if continue_final_message and history[-1].role != "assistant":
            raise refusal("continue_final_message", "the last message has to be the assistant's")
        answer = None
        if response_format is not None:
            answer = validated(ResponseFormat, response_format, "response_format")
        requirements = read_requirements(declared, tool_choice, parallel_tool_calls, answer)
        check_names(declared, requirements)
        check_schemas(declared, requirements)
        conversation = Conversation(
            history,
            declared,
            thinking=enable_thinking,
            effort=reasoning_effort,
            answer_schema=requirements.answer_schema,
            template_options=chat_template_kwargs or {},
            continues=continue_final_message,
        )
        prompt = self._prompts.write(conversation)
        turn = _NextTurn(conversation, requirements, prompt.position, prompt.begun.text)
        return Rollout(prompt.tokens, [False] * len(prompt.ids), turn)

    def parse(
        self, rollout: Rollout, sampled: Iterable[int], *, repair: bool = True
    ) -> Reply | FailedTurn:
        """Read and judge the ids that the model sampled after `rollout.ids`.

        Keep the stop token: a turn without one counts as cut by the token limit. With
        `repair=False`, a turn that needs any repair fails.
        """
        turn, tokens = _next_turn(rollout), _ids(sampled)
        # A model can sample such an id, since its embedding table is often padded.
        if (highest := max(tokens, default=0)) >= len(self.vocabulary):
            return FailedTurn("invalid_output", f"The id {highest} is not in the vocabulary.")
        transcript = self._read(turn, tokens)
        if transcript.most_copies > MOST_COPIES:
            transcript.ending = "repetition"
        answered = "" if turn.position is Position.REASONING else turn.prefill
        barred = turn.requirements.barred(turn.conversation.tools)
        rules = Rules(turn.requirements, barred=barred, prefill=answered, format=self._description)
        verdict = judge(transcript, rules)
        if verdict.cause is not None:
            return FailedTurn(verdict.code, verdict.cause)
        if transcript.repairs and not repair:
            kinds = ", ".join(dict.fromkeys(each.kind for each in transcript.repairs))
            code = "malformed_tool_call" if verdict.calls else "invalid_output"
            return FailedTurn(code, f"Repairs are off, and the turn needs {kinds}.")
        message: dict[str, Any] = {"role": "assistant", "content": transcript.content or None}
        if transcript.reasoning:
            message["reasoning"] = transcript.reasoning
        if calls := _calls(rollout, transcript):
            message["tool_calls"] = [
                {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
                for id, name, arguments in calls
            ]
        finish: Any = verdict.code
        return Reply(message, finish, tuple(transcript.repairs))

    def extend(
        self, rollout: Rollout, sampled: Iterable[int], messages: Sequence[Mapping[str, Any]] = ()
    ) -> Rollout:
        """The rollout, then the sampled ids, then new messages and the start of the next turn.

        No earlier id changes, even where rendering the conversation afresh would drop reasoning or
        write a call differently. With no `messages` the rollout is finished. The turn may have
        failed. Raises `PromptError`.
        """
        turn, tokens = _next_turn(rollout), _ids(sampled)
        if any(token in self.stop_tokens for token in tokens[:-1]):
            raise refusal("sampled", "the ids go on after a stop token. Remove any padding")
        ids, mask = rollout.ids + tokens, rollout.mask + [True] * len(tokens)
        if not messages:
            return Rollout(ids, mask)
        history = turn.conversation.messages[: -1 if turn.conversation.continues else None]
        calls, new = _calls(rollout, self._read(turn, tokens)), _read_text_messages(messages)
        _check_order(history, new)

        def with_turn(text: str) -> Conversation:
            whole = [*history, _stand_in(calls, text), *new]
            return replace(turn.conversation, messages=whole, continues=False)

        after = self._prompts.write(with_turn(_ANCHOR), after=_ANCHOR)
        added = self._next_messages(after.tokens, bool(calls), tokens[-1] if tokens else None)
        following = _NextTurn(with_turn("."), turn.requirements, after.position)
        return Rollout(ids + added, mask + [False] * len(added), following)

    def _read(self, turn: _NextTurn, tokens: list[int]) -> Transcript:
        parser = StreamParser(
            self._description,
            self.vocabulary,
            tools=turn.conversation.tools,
            in_reasoning=turn.position is Position.REASONING,
            json_answer=turn.requirements.answer_schema is not None,
            past_calls=turn.conversation.has_calls_but_no_tools,
            bare_calls=turn.requirements.takes_bare_calls,
            prefill=turn.prefill,
            stop_tokens=self.stop_tokens,
        )
        transcript = Transcript()
        for event in (*parser.feed(tokens), *parser.finish("length")):
            transcript.add(event)
        return transcript

    def _next_messages(self, after: list[int], has_calls: bool, last: int | None) -> list[int]:
        """Of the ids `after` the anchor, those that are to follow the `last` sampled one.

        They begin with the control token that ends the turn or, as in GLM, opens the next message.
        That token is left out if the model has written it. Harmony's `<|end|>` is left out too,
        since the model's stop token takes its place.
        """
        has_closers = has_calls or self._description.answer.close
        ends = {*self.stop_tokens, *self.vocabulary.controls} - (
            self._inner if has_closers else set()
        )
        at = next((at for at, token in enumerate(after) if token in ends), None)
        if at is None:
            raise refusal("messages", "the chat template does not show where a past turn ends")
        is_written = after[at] == last or (after[at] in self._inner and last in self.stop_tokens)
        return after[at + is_written :]


def _next_turn(rollout: Rollout) -> _NextTurn:
    if rollout._next is None:
        problem = "it has to come from `render`, or from `extend` with at least one message"
        raise refusal("rollout", problem)
    return rollout._next


def _ids(sampled: Iterable[int]) -> list[int]:
    ids = [*map(operator.index, sampled)]
    if (lowest := min(ids, default=0)) < 0:
        raise refusal("sampled", f"{lowest} is no token id. Remove any padding")
    return ids


def _read_text_messages(given: Sequence[object]) -> list[Message]:
    messages = read_messages(given)
    for attachment in (each for message in messages for each in message.attachments):
        raise refusal(attachment.param, "only text can be rendered without the gateway")
    return messages


def _calls(rollout: Rollout, transcript: Transcript) -> list[PastCall]:
    """The ids depend only on the place in the rollout, so `parse` and `extend` agree on them."""
    return [
        PastCall(f"call_{len(rollout.ids)}_{index}", call.name, call.arguments or "{}")
        for index, call in enumerate(transcript.calls)
    ]


def _stand_in(calls: Sequence[PastCall], text: str) -> Message:
    """A message to render in place of the sampled turn, with `text` in its answer or first call."""
    if not calls:
        return Message("assistant", text)
    first, *others = (call._replace(name=call.name[:NAME_LENGTH] or "unknown") for call in calls)
    return Message("assistant", calls=(first._replace(arguments=f'{{"{text}": 0}}'), *others))


def _check_order(history: Sequence[Message], new: Sequence[Message]) -> None:
    """Refuse a new message that a renderer would put before the end of the sampled turn."""
    if new[0].role == "assistant":
        raise refusal("messages[0].role", "another assistant message cannot follow the model's")
    earlier = {call.id for message in history for call in message.calls} - {""}
    for index, message in enumerate(new):
        if message.role == "tool" and message.call_id in earlier:
            raise refusal(f"messages[{index}].tool_call_id", "it names a call of an earlier turn")

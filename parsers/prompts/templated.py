"""Prompts from a checkpoint's chat template, with its known faults corrected.

Templates are not recognised by name. Each is tried on a few small conversations when it is loaded,
and what it drops or refuses there is done for it on every request. So a fine-tune's edited template
gets the same care as the maker's, and a template that needs no help gets none. What holds for a
whole family, whatever its template, is in that family's subclass.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, ClassVar

from parsers.conversation import EFFORTS, Conversation, Message, PromptError
from parsers.description import FormatDescription
from parsers.position import Position
from parsers.prompts import history
from parsers.prompts.conventions import CALL, RESULT, ROUND, TOOL, USER, TemplateCaller
from parsers.prompts.renderer import Omission, Rendered, TemplateRefusal, Templates
from parsers.prompts.tool_text import ToolText, as_response
from parsers.vocabulary import Vocabulary

_SYSTEM, _LATE = Message("system", "sample-system"), Message("system", "sample-late")
_ANSWER = Message("assistant", "sample-answer")
_LOOP = [USER, Message("assistant", calls=(CALL, CALL)), RESULT, RESULT]
_THOUGHT = Message("assistant", reasoning="sample-thought", calls=(CALL,))
_ORPHAN = Message("tool", RESULT.content)
_SCHEMA = {"title": "sample-schema"}
_ANY_OBJECT = {"type": "object", "properties": {}, "required": [], "additionalProperties": True}

_ASK_FOR_JSON = "Write your final answer as JSON alone, which has to fit this JSON Schema:\n"
_ASK_FOR_OBJECT = "Write your final answer as a JSON object alone."


class TemplateRenderer(TemplateCaller):
    _tool_text_type: ClassVar[type[ToolText]] = ToolText  # writes what a template omits

    def __init__(
        self, vocabulary: Vocabulary, templates: Templates, format: FormatDescription
    ) -> None:
        """Raises `ValueError` if the template cannot serve."""
        source = self._tool_text_type.template if templates.source is None else templates.source
        if source is None:
            raise ValueError("there is no chat template")
        super().__init__(vocabulary, source, templates.variables, format.calls.body == "json")
        self._format = format

        # Instruct models have the think tokens too, so only a template shows that a model reasons.
        sources = (templates.own or "") + (templates.override or "")
        start, end = format.reasoning.open.strip(), format.reasoning.close.strip()
        self._reasons = start in sources or end in sources
        self._reasons |= (
            end in vocabulary.markers if templates.own is None else self._keeps_reasoning
        )
        self._opened, self._closed = self._seal(start), self._find_closed(self._seal(end))
        omissions = self._find_omissions()
        self._tool_text = self._open_tool_text(omissions) if omissions else None
        self.omissions = () if templates.source is None else omissions
        self.omissions += (Omission.ESCAPES,) * bool(self._escapes)
        top, _, rest = self._try([_SYSTEM, USER, _LATE, USER]).partition(USER.content)
        self._takes_late_system = _SYSTEM.content in top and _LATE.content in rest
        self._takes_late_system &= bool(self._try([*ROUND, _LATE])) or not self._try(ROUND)
        running = [USER, _THOUGHT, RESULT, self._reminder(_LATE.content)]
        with_reminder = self._try(running, tools=[TOOL], thinking=True)
        self._reminder_ends_loop = self._keeps_reasoning and _THOUGHT.reasoning not in with_reminder
        self._alternates = not self._try([USER, USER])
        self._ends_loop_with_answer = bool(self._try(ROUND)) and not self._try([*ROUND, USER])
        other_id = history.renumbered(ROUND, "call_{1}")
        self._checks_ids = bool(self._try(ROUND)) and not self._try(other_id)
        self._needs_call = bool(self._try(ROUND)) and not self._try([USER, _ORPHAN])
        in_loop = self._try([_SYSTEM, *ROUND])
        self._drops_system = bool(in_loop) and _SYSTEM.content not in in_loop
        self._needs_user = not self._try([_SYSTEM])
        greeting = self._try([_SYSTEM, _ANSWER, USER])
        self._may_greet = bool(greeting) and _SYSTEM.content + _ANSWER.content not in greeting
        self._shows_schema = "sample-schema" in self._try([USER], answer_schema=_SCHEMA)
        self._efforts = _nearest(self._known_efforts())
        # Qwen4 takes no effort while thinking is off.
        with_both = self._try([USER], thinking=False, effort=self._efforts.get(EFFORTS[0]))
        self._effort_needs_thinking = not with_both
        self._find_family_faults(vocabulary)

    def _find_family_faults(self, vocabulary: Vocabulary) -> None:
        """Try the template on what only one family's templates get wrong."""

    def render(self, conversation: Conversation) -> Rendered:
        if conversation.thinking is None and conversation.effort and self._reasons:
            conversation = replace(conversation, thinking=True)
        if conversation.thinking is False and self._effort_needs_thinking:
            conversation = replace(conversation, effort=None)
        if conversation.answer_schema is not None and not self._shows_schema:
            conversation = _with_schema_in_question(conversation)
        # A template with no switch for thinking would otherwise ask for its default effort.
        forced_off = conversation.thinking is False and not self._has_switch
        conversation = replace(
            conversation,
            messages=self._alternating(self._arrange(conversation.messages)),
            effort=self._efforts.get(EFFORTS[0] if forced_off else conversation.effort),
        )
        try:
            text = self._write(conversation)
        except TemplateRefusal as refusal:
            options_work = self._try([USER], template_options=conversation.template_options)
            param = "messages" if options_work else "chat_template_kwargs"
            raise PromptError(f"The chat template refused {param}: {refusal}", param) from None
        return Rendered(text, self._position(text), skips_reasoning=forced_off)

    def _find_closed(self, closer: str) -> tuple[str, ...]:
        """What a prompt ends in if it leaves no room for reasoning.

        Where a turn is made of messages, that may be only the closer's end, as in Kimi K3. Or the
        closer may be how any message ends and the next begins, as in Inkling.
        """
        if not self._format.has_messages:
            return (closer,)
        on, off = (self._try([USER], thinking=each).rstrip() for each in (True, False))
        shared = next(closer[at:] for at in range(len(closer) + 1) if off.endswith(closer[at:]))
        return () if on.endswith(shared) else (shared,)

    def _find_omissions(self) -> tuple[Omission, ...]:
        """Which parts of a tool loop the template leaves out."""
        if "sample_tool" not in self._try([USER], tools=[TOOL]):
            return Omission.TOOLS, Omission.CALLS, Omission.RESULTS
        turn = Message("assistant", calls=(CALL,))
        drops_calls = any(
            "sample_key" not in self._try([USER, each, RESULT], tools=[TOOL])
            for each in (turn, turn._replace(content=_ANSWER.content))
        )
        turn = _ANSWER if drops_calls else turn  # as the template will be given it
        as_result, as_question = (
            self._try([USER, turn, last], tools=[TOOL])
            for last in (RESULT, Message("user", RESULT.content))
        )
        drops_results = RESULT.content not in as_result or as_result == as_question
        return (Omission.CALLS,) * drops_calls + (Omission.RESULTS,) * drops_results

    def _open_tool_text(self, omissions: Sequence[Omission]) -> ToolText:
        if self._format.has_messages and Omission.CALLS in omissions:
            raise ValueError(
                f"the chat template leaves out {omissions[0].value}, which this format needs it to "
                "write. Give another with --chat-template."
            )
        return self._tool_text_type(self._format, self._seal, self._try(_LOOP), omissions)

    def _known_efforts(self) -> list[str]:
        # Nemotron's templates have a switch for each effort below their default, as `low_effort`.
        usual = self._try([USER], thinking=True)
        switched = [
            each
            for each in EFFORTS
            if self._try([USER], thinking=True, template_options={f"{each}_effort": True}) != usual
        ]
        if switched:
            return [*switched, "high"]
        if "sample-effort" in self._try([USER], effort="sample-effort"):
            return ["low", "medium", "high"]  # the template prints any word, but models know these
        # K2 Horizon's lower efforts open the reasoning with other markers, which would not be read.
        must_open = usual.rstrip().endswith(self._opened)
        prompts = {each: self._try([USER], thinking=True, effort=each) for each in EFFORTS}
        return [
            each
            for each, text in prompts.items()
            if text and (text.rstrip().endswith(self._opened) or not must_open)
        ]

    def _arrange(self, tidy: Sequence[Message]) -> list[Message]:
        """The same history, in an order and with roles that the template takes."""
        if self._needs_call:
            tidy = history.without_orphans(tidy, lambda text: as_response(text, self._seal))
        if "{id}" in self._format.calls.call or self._checks_ids:
            tidy = history.renumbered(tidy, "call{1:05}")
        if not self._format.calls.parallel:
            tidy = history.one_call_a_turn(tidy)
        count = history.opening(tidy)
        system, rest = list(tidy[:count]), list(tidy[count:])
        first = rest[0].role if rest else None
        if (
            not tidy
            or first == "tool"
            or (first == "assistant" and not self._may_greet)
            or (self._needs_user and history.last_index(rest, "user") < 0)
        ):
            rest.insert(0, Message("user"))
        if self._drops_system and system and (at := history.last_index(rest, "user")) >= 0:
            # Mistral Nemo's template does this too, but only while no result follows.
            system, rest[at] = [], Message("user", history.join([*system, rest[at]]))
        if self._takes_late_system:
            return system + rest
        arranged = [Message("system", history.join(system))] if system else []
        for are_system, run in groupby(rest, lambda each: each.role == "system"):
            if not are_system:
                arranged += run
            elif self._reminder_ends_loop and (last := arranged[-1]).role == "tool":
                arranged[-1] = last._replace(content=history.join([last, *run]))
            else:
                arranged += [self._reminder(each.content) for each in run]
        return arranged

    def _alternating(self, messages: list[Message]) -> list[Message]:
        """Join a user's message to the one before it, where the template refuses that order."""
        joined = ["user"] * self._alternates + ["tool"] * self._ends_loop_with_answer
        if not joined:
            return messages
        runs: list[list[Message]] = []
        for message in messages:
            if message.role == "user" and runs and runs[-1][0].role in joined:
                runs[-1].append(message)
            else:
                runs.append([message])
        return [run[0]._replace(content=history.join(run)) for run in runs]

    def _reminder(self, content: str) -> Message:
        """A later system message as a user turn, which templates leave in place. Moving it to the
        top would change the prompt's prefix."""
        return Message("user", content)

    def _write(self, conversation: Conversation) -> str:
        if self._tool_text:
            return self._tool_text.write(conversation, self._apply)
        return self._apply(conversation)

    def _new_turn(self, conversation: Conversation) -> str:
        """What the template writes after a user's message, to open the model's turn."""
        usual = self._apply(replace(conversation, messages=[USER], tools=()))
        return usual.rpartition(USER.content)[2]

    def _position(self, text: str) -> Position:
        ending = text[-200:].rstrip()
        if ending.endswith(self._opened):
            return Position.REASONING
        closed = ending.endswith(self._closed)
        return Position.ANSWER if closed or not self._reasons else Position.START


def _with_schema_in_question(conversation: Conversation) -> Conversation:
    """Add the answer's schema to the user's last message.

    There it stays in place all through a tool loop, and a schema that is new or changed leaves the
    earlier conversation as the engine has cached it.
    """
    messages, ask = list(conversation.messages), _ask_for(conversation.answer_schema or {})
    if (at := history.last_index(messages, "user")) >= 0:
        messages[at] = Message("user", f"{messages[at].content}\n\n{ask}")
    else:
        messages.insert(history.opening(messages), Message("user", ask))
    return replace(conversation, messages=messages, answer_schema=None)


def _ask_for(schema: Mapping[str, Any]) -> str:
    """A schema that any object fits is not shown. Granite would give it back as its answer."""
    if all(key in _ANY_OBJECT and _ANY_OBJECT[key] == schema[key] for key in schema):
        return _ASK_FOR_OBJECT if "type" in schema else "Write your final answer as JSON alone."
    return _ASK_FOR_JSON + history.to_json(schema)


def _nearest(accepted: Sequence[str]) -> dict[str | None, str]:
    """For each effort, the closest one that the template accepts. A tie goes to the higher."""

    def distance_from(effort: str) -> Callable[[str], int]:
        return lambda other: abs(EFFORTS.index(other) - EFFORTS.index(effort))

    if not accepted:
        return {}
    return {effort: min(reversed(accepted), key=distance_from(effort)) for effort in EFFORTS}

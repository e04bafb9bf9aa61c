"""The rules by which a turn goes on in another leg.

A rule looks at the turn, and answers `Continue` or nothing. It changes only its own state: `Turn`
does the rewinding, the injecting and the new leg, in the same way for every rule.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches

from engine_adapter.protocol import Ending
from gateway.turn.legs import Cause
from gateway.turn.loops import LoopFinder
from gateway.turn.plain import Parser
from gateway.turn.plan import Plan
from gateway.turn.rewriting import says_the_same
from parsers.conversation import Requirements
from parsers.position import Position, ResumePoint
from parsers.reading.lookalikes import CALL_IN_CONTENT
from parsers.reading.quoting import ends_in_opening_backtick
from parsers.registry import close_reasoning
from parsers.turn.transcript import Transcript
from parsers.turn.verdict import Verdict

ANSWER_RESERVE = 1024  # with recovery on, the most tokens that are kept for the answer
ANSWER_LOOP = 4  # times `--loop-tokens`, since an answer may have been asked to repeat itself

_LONGEST_LINE = 512  # tokens in which to look for the backticks before a stop token
_LONGEST_NAME = 256
_REWRITE_FAILED = "It was written again, but not as a valid call with the same values."
_NOTHING_SAID = ("reasoning_without_output", "reasoning_loop", "empty_output")


@dataclass(frozen=True, slots=True)
class Continue:
    cause: Cause
    point: ResumePoint  # lies after all text that was sent, so the client sees one stream
    close: bool  # whether to close the reasoning there
    requirements: Requirements | None = None  # for a grammar; None keeps those of the last leg
    inject: Sequence[int] = ()  # tokens to add there
    takes_back_answer: bool = False  # the point lies before the answer, which is taken back


class Watcher(ABC):
    """A rule that can end a leg at an exact token, however the tokens are grouped in bursts."""

    @abstractmethod
    def after_token(self, parser: Parser, tokens: Sequence[int]) -> Continue | Ending | None:
        """Another leg, or an `Ending`, which counts as if the engine had sent it."""

    @abstractmethod
    def due(self, parser: Parser) -> int:
        """How many tokens the turn must have before this watcher needs to be asked again."""

    def rewind(self) -> None:  # noqa: B027 (most keep nothing of the tokens)
        """Forget the tokens seen so far, since the turn goes on from another point."""


def watchers(plan: Plan) -> list[Watcher]:
    """The plan's watchers, in the order in which they are asked."""
    rules: list[Watcher] = []
    if plan.thinking_budget is not None:
        rules.append(Budget(plan, plan.thinking_budget))
    if plan.recoveries:
        rules.append(Deadline(plan))
    if plan.loop_tokens:
        rules.append(Loop(plan.loop_tokens, in_reasoning=True))
    # An answer that is held to a schema or a pattern may be many equal rows.
    if plan.loop_tokens and not plan.rules.requirements.binds_answer:
        rules.append(Loop(ANSWER_LOOP * plan.loop_tokens, in_reasoning=False))
    return rules


class Budget(Watcher):
    """Closes reasoning that has used its budget."""

    def __init__(self, plan: Plan, tokens: int) -> None:
        self._tokens = tokens
        # If the model reopens its reasoning, it is closed again, this time under a grammar. An
        # engine may ignore the grammar, so there is no third closing.
        self._closings = [None, plan.rules.requirements]

    def after_token(self, parser: Parser, tokens: Sequence[int]) -> Continue | None:
        if _can_close(parser) and parser.reasoning_tokens >= self._tokens and self._closings:
            return Continue(Cause.BUDGET, parser.resume_point(), True, self._closings.pop(0))
        return None

    def due(self, parser: Parser) -> int:
        left = self._tokens - parser.reasoning_tokens
        return parser.tokens + left if self._closings else sys.maxsize


class Deadline(Watcher):
    """With recovery on, closes the reasoning while there is still room for an answer."""

    def __init__(self, plan: Plan) -> None:
        closing, _ = close_reasoning(plan.format, plan.vocabulary, Position.REASONING)
        self._latest = plan.max_tokens - min(plan.max_tokens // 4, ANSWER_RESERVE) - len(closing)
        self._closings = [plan.rules.requirements] * 2  # twice at most, as with a budget

    def after_token(self, parser: Parser, tokens: Sequence[int]) -> Continue | None:
        if _can_close(parser) and parser.tokens >= self._latest and self._closings:
            return Continue(Cause.RECOVERY, parser.resume_point(), True, self._closings.pop(0))
        return None

    def due(self, parser: Parser) -> int:
        return self._latest if self._closings else sys.maxsize


class Loop(Watcher):
    """Ends a turn that only repeats itself: in its reasoning, or else after that."""

    def __init__(self, tokens: int, in_reasoning: bool) -> None:
        self._finder, self._in_reasoning = LoopFinder(tokens), in_reasoning

    def after_token(self, parser: Parser, tokens: Sequence[int]) -> Ending | None:
        is_loop = self._finder.is_loop(tokens) and parser.in_reasoning == self._in_reasoning
        return "repetition" if is_loop else None

    def due(self, parser: Parser) -> int:
        return self._finder.due

    def rewind(self) -> None:
        self._finder.rewind()


@dataclass(frozen=True, slots=True)
class FirstAttempt:
    """A turn as it stood before a call was written again."""

    rewrite: Continue
    tokens: Sequence[int]  # from the resume point on
    text: str  # of those tokens, without the stop token
    ending: Ending
    error: Verdict

    @property
    def restore(self) -> Continue:
        return Continue(Cause.RESTORE, self.rewrite.point, False, inject=self.tokens)


class Recovery:
    """Has the model write, under a grammar, the answer that it left out or the call it spoiled."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._requirements = plan, plan.rules.requirements
        self._declared = {tool["function"]["name"] for tool in self._requirements.tools}
        self.first_attempt: FirstAttempt | None = None  # set once a rewrite has begun
        self.tries = plan.recoveries or int(plan.rewrites and bool(self._declared))

    def after_verdict(
        self, parser: Parser, transcript: Transcript, tokens: Sequence[int], verdict: Verdict
    ) -> Continue | None:
        if not self.tries or transcript.finish is None:
            return None
        if self.first_attempt:
            step = self.first_attempt.rewrite if verdict.cause else None
        elif verdict.bad_call is not None:
            step = self._after_bad_call(parser, transcript, verdict, verdict.bad_call)
        else:
            step = self._after_bad_ending(parser, transcript, verdict)
        if step and step.cause is Cause.REWRITE and not self.first_attempt:
            keep, ending = step.point.keep, transcript.ending or "stop"
            text = self._plan.vocabulary.decode(tokens[keep : transcript.finish.start])
            error = replace(verdict, cause=f"{verdict.cause} {_REWRITE_FAILED}")
            self.first_attempt = FirstAttempt(step, tokens[keep:], text, ending, error)
        self.tries -= step is not None
        return step

    def review(self, tokens: Sequence[int], verdict: Verdict) -> Verdict:
        """The verdict, or the first attempt's error if a rewrite failed or changed a value."""
        if (first := self.first_attempt) is None:
            return verdict
        point = first.rewrite.point
        calls = [(call.name, call.arguments) for call in verdict.calls[point.calls :]]
        text = self._plan.vocabulary.decode(tokens[point.keep :])
        quotes = self._plan.format.calls.body in ("json", "python")
        is_same = calls and says_the_same(first.text, text, calls, quotes)
        return verdict if is_same else first.error

    def _after_bad_call(
        self, parser: Parser, transcript: Transcript, verdict: Verdict, index: int
    ) -> Continue | None:
        plan, requirements = self._plan, self._requirements
        point, bad = parser.resume_point(index), transcript.calls[index]
        if bad.reason == CALL_IN_CONTENT:  # that content would spoil any turn that kept it
            return self._again_from_answer(parser) if index == 0 and not plan.eager else None
        if plan.eager or (bad.name and point.keep >= bad.named):
            return None  # the client has the call's start, or text that cannot be taken back
        # The first call to be taken back, which may be before the bad one.
        first = transcript.calls[point.calls]
        is_free = requirements.choice == "auto" and bool(self._declared)
        if first.name in self._declared:
            requirements = replace(requirements, choice="required") if is_free else requirements
            is_unread = verdict.code == "malformed_tool_call" and bad.name in (*self._declared, "")
            if is_unread:
                # A name in which the turn stopped may have been the start of a longer one.
                longer = (each for each in self._declared - {first.name} if first.name in each)
                is_cut = first.named >= parser.tokens - parser.stopped and any(longer)
                name = None if is_cut else first.name
                return Continue(Cause.REWRITE, point, True, replace(requirements, next_name=name))
        elif is_free:
            # The model has named none of the tools, so no call is forced on it.
            if point.position is Position.OPENED:
                return None
            if point.position is Position.NEXT_CALL:
                point = replace(point, position=Position.AFTER_CALL)
            requirements = (
                _with_tools_like(first.name, requirements) if first.name else requirements
            )
        return Continue(Cause.RECOVERY, point, True, requirements) if plan.recoveries else None

    def _after_bad_ending(
        self, parser: Parser, transcript: Transcript, verdict: Verdict
    ) -> Continue | None:
        if not self._plan.recoveries:
            return None
        if verdict.code in _NOTHING_SAID or transcript.looped:
            cause = Cause.LOOP if transcript.looped else Cause.RECOVERY
            return Continue(cause, parser.resume_point(), True, self._requirements)
        return self._again_from_answer(parser) if verdict.bad_answer else None

    def _again_from_answer(self, parser: Parser) -> Continue | None:
        """Take the answer back, which is possible only if none of it has been sent."""
        plan, point = self._plan, parser.answer_start
        if not plan.recoveries or plan.stream or point is None:
            return None
        return Continue(Cause.RECOVERY, point, False, self._requirements, takes_back_answer=True)


class QuotedStop:
    """Goes on after a stop token that comes straight after an opening backtick."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._tries = plan, plan.quoted_stops

    def after_stop(
        self, parser: Parser, transcript: Transcript, tokens: Sequence[int]
    ) -> Continue | None:
        plan, keep = self._plan, parser.tokens - 1
        if not (self._tries and parser.stopped and transcript.stop_string is None):
            return None
        stop, words = tokens[keep], plan.vocabulary
        if stop not in plan.stop_tokens or stop in plan.sampling.stop_token_ids:
            return None  # a client's own stop token ends the turn wherever it stands
        if not words.decode(tokens[keep - 1 : keep]).endswith("`"):
            return None
        if not ends_in_opening_backtick(words.decode(tokens[max(keep - _LONGEST_LINE, 0) : keep])):
            return None
        self._tries -= 1
        point = ResumePoint(keep, parser.resume_point().position, len(transcript.calls))
        spelled = words.encode_text(words.decode([stop]))
        return Continue(Cause.QUOTED_STOP, point, False, inject=spelled)


class Failover:
    """Goes on from where an engine was lost."""

    def __init__(self, plan: Plan) -> None:
        self._eager = plan.eager
        self._tries = plan.failovers

    def after_loss(self, parser: Parser, transcript: Transcript) -> Continue | None:
        point = parser.resume_point()
        sent_arguments = self._eager and len(transcript.calls) > point.calls
        if not self._tries or sent_arguments:
            return None
        self._tries -= 1
        return Continue(Cause.FAILOVER, point, False)


def _with_tools_like(name: str, requirements: Requirements) -> Requirements:
    """Allow only the tools that an unknown name may be a misspelling of.

    Otherwise a model that is denied `read_file` goes on to call `write_file`.
    """
    tools = {tool["function"]["name"]: tool for tool in requirements.tools}
    alike = get_close_matches(name[:_LONGEST_NAME], tools, cutoff=0.8)
    return replace(requirements, tools=[tools[each] for each in alike])


def _can_close(parser: Parser) -> bool:
    return parser.in_reasoning and not parser.mid_character

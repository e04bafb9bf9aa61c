"""The rules by which a turn goes on in another leg.

A rule looks at the turn, and answers `Continue` or nothing. It changes only its own state: `Turn`
does the rewinding, the injecting and the new leg, in the same way for every rule.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

from engine_adapter.protocol import Ending
from gateway.turn.legs import Cause
from gateway.turn.loops import LoopFinder
from gateway.turn.plain import Parser
from gateway.turn.plan import Plan
from gateway.turn.transcript import Transcript
from gateway.turn.verdict import Verdict
from parsers.conversation import Requirements
from parsers.position import Position, ResumePoint
from parsers.registry import close_reasoning

ANSWER_RESERVE = 1024  # with recovery on, the most tokens that reasoning must leave to the answer

_NOTHING_SAID = ("reasoning_without_output", "reasoning_loop", "empty_output")


@dataclass(frozen=True, slots=True)
class Continue:
    cause: Cause
    point: ResumePoint  # which never unsays text, so the client sees one unbroken stream
    close: bool  # whether to close the reasoning there
    requirements: Requirements | None = None  # for a grammar; None keeps those of the last leg


class Watcher(ABC):
    """A rule that can end a leg at an exact token, so that the bursts make no difference to it."""

    @abstractmethod
    def after_token(self, parser: Parser, tokens: Sequence[int]) -> Continue | Ending | None:
        """With an ending the turn is judged, as if the engine had ended it so."""

    @abstractmethod
    def due(self, parser: Parser) -> int:
        """Until the turn has so many tokens it has nothing to say, and need not be asked."""

    def rewind(self) -> None:  # noqa: B027 (most keep nothing of the tokens)
        """The turn goes on from another point."""


def watchers(plan: Plan) -> list[Watcher]:
    """In the order in which they are asked."""
    rules: list[Watcher] = []
    if plan.thinking_budget is not None:
        rules.append(Budget(plan, plan.thinking_budget))
    if plan.recoveries:
        rules.append(Deadline(plan))
    if plan.loop_tokens:
        rules.append(Loop(plan.loop_tokens))
    return rules


class Budget(Watcher):
    """Closes reasoning that has used its budget."""

    def __init__(self, plan: Plan, tokens: int) -> None:
        self._tokens = tokens
        # Only a grammar stops a model that opens its reasoning again. An engine may ignore that
        # too, so after the second closing the model has its way.
        self._closings = [None, plan.rules.requirements]

    def after_token(self, parser: Parser, tokens: Sequence[int]) -> Continue | None:
        if _can_close(parser) and parser.reasoning_tokens >= self._tokens and self._closings:
            return Continue(Cause.BUDGET, parser.resume_point(), True, self._closings.pop(0))
        return None

    def due(self, parser: Parser) -> int:
        left = self._tokens - parser.reasoning_tokens
        return parser.tokens + left if self._closings else sys.maxsize


class Deadline(Watcher):
    """Closes the reasoning while there is still room for an answer. It is a part of recovery."""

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
    """Ends reasoning that only repeats itself. An answer or a call may have been asked to."""

    def __init__(self, tokens: int) -> None:
        self._finder = LoopFinder(tokens)

    def after_token(self, parser: Parser, tokens: Sequence[int]) -> Ending | None:
        return "repetition" if self._finder.is_loop(tokens) and parser.in_reasoning else None

    def due(self, parser: Parser) -> int:
        return self._finder.due

    def rewind(self) -> None:
        self._finder.rewind()


class Recovery:
    """Has the model write, under a grammar, the answer that it left out or the call it spoiled."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.tries = plan.recoveries

    def after_verdict(
        self, parser: Parser, transcript: Transcript, verdict: Verdict
    ) -> Continue | None:
        requirements = self._plan.rules.requirements
        if not self.tries:
            return None
        if verdict.bad_call is not None and not self._plan.eager:
            point = parser.resume_point(verdict.bad_call)
            if requirements.choice == "auto" and requirements.tools:
                requirements = replace(requirements, choice="required")
        elif verdict.code in _NOTHING_SAID or transcript.looped:
            point = parser.resume_point()
        else:
            return None
        self.tries -= 1
        cause = Cause.LOOP if transcript.looped else Cause.RECOVERY
        return Continue(cause, point, True, requirements)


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


def _can_close(parser: Parser) -> bool:
    return parser.in_reasoning and not parser.mid_character

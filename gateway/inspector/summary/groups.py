"""Groups turns by model and by tool. Each count is a list of turns, so a page can show them."""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeAlias

from gateway.inspector.story import CANCELLED, Mark
from gateway.inspector.summary.digest import Digest
from gateway.inspector.summary.folder import Skipped
from gateway.inspector.words import counted, visible
from gateway.tapes.outline import GOOD

NO_CALL = "(no call)"
AT_FAULT = "call refused"  # a tool's mark, even if the turn then recovered
WITHHELD = "withheld"  # in place of a verdict, for a tool whose turn failed through no fault of its
FINE = (*GOOD, CANCELLED, WITHHELD)

Turns: TypeAlias = list[int]  # indexes into `Summary.turns`


class Labels(NamedTuple):
    """What one turn counts as in one group."""

    verdict: str
    marks: Sequence[str]
    recoveries: Sequence[str]
    repairs: Sequence[str]


@dataclass(slots=True)
class Group:
    name: str
    turns: Turns = field(default_factory=list)
    marks: dict[str, Turns] = field(default_factory=lambda: defaultdict(list))
    verdicts: dict[str, Turns] = field(default_factory=lambda: defaultdict(list))
    recoveries: dict[str, Turns] = field(default_factory=lambda: defaultdict(list))
    repairs: dict[str, Turns] = field(default_factory=lambda: defaultdict(list))

    def add(self, turn: int, labels: Labels) -> None:
        self.turns.append(turn)
        self.verdicts[labels.verdict].append(turn)
        for counts, words in (
            (self.marks, labels.marks),
            (self.recoveries, labels.recoveries),
            (self.repairs, labels.repairs),
        ):
            for word in {*words}:
                counts[word].append(turn)

    def trouble(self) -> tuple[int, ...]:
        kinds = (AT_FAULT, Mark.FAILED, Mark.OFF_SCHEMA, Mark.REPAIRED)
        return *(len(self.marks.get(kind, ())) for kind in kinds), len(self.turns)


@dataclass(frozen=True, slots=True)
class Summary:
    folder: Path
    turns: list[Digest]  # the latest first
    left_out: int  # turns that do not have all of the words
    words: Sequence[str]
    total: Group
    models: list[Group]
    tools: list[Group]
    skipped: list[Skipped]  # the damaged first

    def heading(self) -> str:
        text = counted(len(self.turns), "turn")
        if self.words:
            words = visible(" and ".join(self.words))
            text += f" of {len(self.turns) + self.left_out:,}, with only {words}"
        if times := [turn.time for turn in self.turns if turn.time]:
            text += f", from {times[-1]} to {times[0]} UTC"
        return text

    def describe_skipped(self) -> str:
        damaged = sum(each.damaged for each in self.skipped)
        counts = {"damaged file": damaged, "stray file": len(self.skipped) - damaged}
        return " and ".join(counted(count, noun) for noun, count in counts.items() if count)

    def name_of(self, path: Path) -> str:
        return visible(str(path.relative_to(self.folder)))


def sum_up(folder: Path, files: Sequence[Digest | Skipped], words: Sequence[str] = ()) -> Summary:
    """Sum up the turns that match all of `words`, as given to `--only`."""
    digests = [each for each in files if isinstance(each, Digest)]
    skipped = [each for each in files if isinstance(each, Skipped)]
    turns = [digest for digest in digests if all(_has(digest, word) for word in words)]
    turns.sort(key=lambda turn: (turn.time, turn.path.name, str(turn.path)), reverse=True)
    total = Group("")
    models: dict[str, Group] = {}
    tools: dict[str, Group] = {}
    for place, turn in enumerate(turns):
        for group in (total, _group(models, turn.model)):
            group.add(place, _labels(turn))
        for tool, labels in _by_tool(turn):
            _group(tools, tool).add(place, labels)
    return Summary(
        folder,
        turns,
        len(digests) - len(turns),
        words,
        total,
        models=sorted(models.values(), key=Group.trouble, reverse=True),
        tools=sorted(tools.values(), key=Group.trouble, reverse=True),
        skipped=sorted(skipped, key=lambda each: (not each.damaged, each.path)),
    )


def ranked(counts: dict[str, Turns]) -> list[tuple[str, Turns]]:
    return sorted(counts.items(), key=lambda item: (-len(item[1]), item[0]))


def in_order(marks: dict[str, Turns]) -> list[tuple[str, Turns]]:
    return [(mark, marks[mark]) for mark in (AT_FAULT, *Mark) if mark in marks]


def for_shell(path: Path) -> str:
    """The path, quoted for a shell and with only printable characters."""
    text = f"./{path}" if str(path).startswith("-") else str(path)
    if text.isprintable():
        return shlex.quote(text)
    plain = frozenset(range(0x20, 0x7F)) - frozenset(b"'\\!")
    escaped = (chr(byte) if byte in plain else f"\\x{byte:02x}" for byte in os.fsencode(text))
    return f"$'{''.join(escaped)}'"


def _group(groups: dict[str, Group], name: str) -> Group:
    return groups.get(name) or groups.setdefault(name, Group(name))


def _labels(turn: Digest) -> Labels:
    recoveries, repairs = ([word for word, _ in each] for each in (turn.recoveries, turn.repairs))
    return Labels(turn.verdict, turn.marks, recoveries, repairs)


def _by_tool(turn: Digest) -> Iterator[tuple[str, Labels]]:
    """A tool answers only for its own calls, and not for the rest of their turn."""
    if not turn.tools:
        yield NO_CALL, _labels(turn)
    for tool in turn.tools:
        recoveries = [cause for cause, its in turn.recoveries if its == tool]
        repairs = [kind for kind, its in turn.repairs if its == tool]
        failed = Mark.FAILED in turn.marks
        own: dict[str, object] = {
            AT_FAULT: tool in turn.at_fault,
            Mark.FAILED: failed and tool == turn.failed_by,
            Mark.REPAIRED: repairs,
            Mark.OFF_SCHEMA: tool in turn.off_schema,
            Mark.RECOVERED: recoveries,
        }
        verdict = WITHHELD if failed and not own[Mark.FAILED] else turn.verdict
        yield tool, Labels(verdict, [mark for mark in own if own[mark]], recoveries, repairs)


def _has(turn: Digest, word: str) -> bool:
    return any(
        word in (name, labels.verdict, *labels.marks, *labels.recoveries, *labels.repairs)
        for name, labels in ((turn.model, _labels(turn)), *_by_tool(turn))
    )

"""Groups turns by model and by tool. Each count is a list of turns, so a page can show them."""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from gateway.inspector.story import Mark
from gateway.inspector.summary.digest import Digest
from gateway.inspector.summary.folder import Skipped
from gateway.inspector.words import counted, visible

NO_CALL = "(no call)"
AT_FAULT = "call refused"  # a tool's mark, even if the turn then recovered

Turns: TypeAlias = list[int]  # indexes into `Summary.turns`


@dataclass(slots=True)
class Group:
    name: str
    turns: Turns = field(default_factory=list)
    marks: dict[str, Turns] = field(default_factory=lambda: defaultdict(list))
    verdicts: dict[str, Turns] = field(default_factory=lambda: defaultdict(list))
    repairs: dict[str, Turns] = field(default_factory=lambda: defaultdict(list))

    def add(self, turn: int, verdict: str, marks: Iterable[str], repairs: Iterable[str]) -> None:
        self.turns.append(turn)
        self.verdicts[verdict].append(turn)
        for mark in marks:
            self.marks[mark].append(turn)
        for kind in {*repairs}:
            self.repairs[kind].append(turn)

    def trouble(self) -> tuple[int, ...]:
        kinds = (AT_FAULT, Mark.FAILED, Mark.REPAIRED)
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
        kinds = [kind for kind, _ in turn.repairs]
        for group in (total, _group(models, turn.model)):
            group.add(place, turn.verdict, turn.marks, kinds)
        for tool in turn.tools or (NO_CALL,):
            own = [kind for kind, its in turn.repairs if (its or NO_CALL) == tool]
            marks: list[str] = [mark for mark in turn.marks if own or mark is not Mark.REPAIRED]
            marks += [AT_FAULT] * (tool in turn.at_fault)
            _group(tools, tool).add(place, turn.verdict, marks, own)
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


def _has(turn: Digest, word: str) -> bool:
    kinds = (kind for kind, _ in turn.repairs)
    faults = [AT_FAULT] * bool(turn.at_fault)
    tools = turn.tools or (NO_CALL,)
    return word in (turn.model, turn.verdict, *turn.marks, *faults, *tools, *kinds)

"""What a run found, as JSON or for a terminal."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gateway.inspector.words import clipped, visible
from gateway.verify.attempts import Attempt
from gateway.verify.kinds import BROKEN, ReplyKind, arguments_of
from gateway.verify.tools import Json

MOST_LISTED = 20
_LONGEST = 160  # characters of a server's text on one line


@dataclass(frozen=True, slots=True)
class ServerResults:
    url: str
    model: str | None
    attempts: Sequence[Attempt]  # of the same cases, in the same order, for every server

    @property
    def counts(self) -> dict[ReplyKind, int]:
        counts = Counter(each.kind for tried in self.attempts for each in tried.replies)
        return {kind: counts[kind] for kind in ReplyKind}

    @property
    def broken(self) -> int:
        return sum(self.counts[kind] for kind in BROKEN)

    @property
    def groups(self) -> dict[str, list[bool]]:
        """Whether each task was finished, by its group."""
        groups: dict[str, list[bool]] = {}
        for tried in self.attempts:
            if tried.finished is not None:
                groups.setdefault(tried.name.partition("/")[0], []).append(tried.finished)
        return groups

    @property
    def scores(self) -> list[bool]:
        return [score for group in self.groups.values() for score in group]


def to_json(results: Sequence[ServerResults]) -> Json:
    def endpoint(each: ServerResults) -> Json:
        groups = {name: _score(scores) for name, scores in each.groups.items()}
        return {
            "url": each.url,
            "model": each.model,
            "counts": each.counts,
            "broken": each.broken,
            "tasks": {**_score(each.scores), "groups": groups} if groups else None,
            "results": [
                {
                    "name": tried.name,
                    "kinds": [reply.kind for reply in tried.replies],
                    "finished": tried.finished,
                    "outcome": tried.outcome,
                }
                for tried in each.attempts
            ],
        }

    differ = [row[0].name for row in _rows(results) if _differ(row)]
    return {"endpoints": [endpoint(each) for each in results], "differences": differ}


def print_report(results: Sequence[ServerResults], console: Console, everything: bool) -> None:
    # Print only Text objects, since rich interprets markup and emoji codes in a string.
    def say(*parts: str | tuple[str, str]) -> None:
        console.print(Text.assemble(*parts), soft_wrap=True)

    def list_rows(title: str, rows: list[tuple[Attempt, ...]]) -> None:
        if not rows:
            return
        say("\n", (f"{title} ({len(rows)})", "bold"))
        shown = rows if everything else rows[:MOST_LISTED]
        width = max(len(row[0].name) for row in shown)
        for row in shown:
            for number, tried in enumerate(row):
                name = "" if number else tried.name
                told = (clipped(tried.outcome, _LONGEST), _colour(tried))
                say(f"  {name:{width}}  ", (labels[number], "bold"), told)
        if len(shown) < len(rows):
            say((f"  and {len(rows) - len(shown)} more, which --all lists", "dim"))

    labels = [f"{letter}  " for letter in ascii_uppercase] if len(results) > 1 else [""]
    for label, each in zip(labels, results, strict=False):
        say((label, "bold"), visible(each.url), (f"  {visible(each.model or '')}", "dim"))
    say()
    console.print(_table(results, labels))
    rows = sorted(_rows(results), key=lambda row: not any(tried.is_broken for tried in row))
    alike = [row for row in rows if not _differ(row)]
    list_rows("Where they differ", [row for row in rows if _differ(row)])
    failed = [row for row in alike if any(map(_has_failed, row))]
    list_rows("Where all went wrong" if len(results) > 1 else "What went wrong", failed)
    if len(results) > 1 and len(alike) == len(rows):
        say("\nThey differ nowhere.")


def _table(results: Sequence[ServerResults], labels: list[str]) -> Table:
    def add(title: str, cells: Sequence[object], style: str = "") -> None:
        table.add_row(title, *map(str, cells), style=style)

    def add_kinds(kinds: Sequence[ReplyKind]) -> None:
        for kind in kinds:
            add(f"  {kind}", [each.counts[kind] for each in results])

    table = Table("", box=box.SIMPLE_HEAD, show_edge=False, show_header=len(results) > 1)
    for label in labels[: len(results)]:
        table.add_column(label.strip(), justify="right")
    if results[0].groups:
        add("Tasks finished", [_share(each.scores) for each in results], "bold")
        for group in results[0].groups:
            add(f"  {group}", [_share(each.groups[group]) for each in results])
    broken = (Text(str(each.broken), "red" if each.broken else "green") for each in results)
    table.add_row("Broken successes", *broken, style="bold")
    add_kinds(BROKEN)
    add("Other replies", [sum(each.counts.values()) - each.broken for each in results], "bold")
    add_kinds([kind for kind in ReplyKind if kind not in BROKEN])
    return table


def _rows(results: Sequence[ServerResults]) -> list[tuple[Attempt, ...]]:
    return list(zip(*(each.attempts for each in results), strict=True))


def _differ(row: Sequence[Attempt]) -> bool:
    return any(_gist(tried) != _gist(row[0]) for tried in row[1:])


def _gist(tried: Attempt) -> object:
    """What is compared: never an answer's wording, or the route by which a task was finished."""
    if tried.finished is not None:
        return tried.finished, tried.is_broken
    return [(each.kind, sorted(map(_call_gist, each.reply.calls))) for each in tried.replies]


def _call_gist(call: Json) -> str:
    return json.dumps([call.get("name"), call.get("input"), arguments_of(call)], sort_keys=True)


def _has_failed(tried: Attempt) -> bool:
    if tried.finished is None:
        return any(each.fault for each in tried.replies)
    return tried.is_broken or not tried.finished


def _colour(tried: Attempt) -> str:
    return "red" if tried.is_broken else "yellow" if _has_failed(tried) else "green"


def _score(scores: list[bool]) -> Json:
    return {"finished": sum(scores), "total": len(scores)}


def _share(scores: list[bool]) -> str:
    return f"{sum(scores)} of {len(scores)}"

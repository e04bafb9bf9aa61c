"""What a check found, and how that is printed."""

from collections import Counter
from dataclasses import dataclass
from enum import StrEnum

from rich.console import Console
from rich.text import Text

from gateway.inspector.words import visible

SEE_LOG = "Read the engine's log."


class Status(StrEnum):
    OK = "ok"
    NOTE = "note"  # traffic will work, with a limit that the operator should know
    FAIL = "FAIL"


@dataclass(frozen=True, slots=True)
class Finding:
    status: Status
    saw: str
    advice: str = ""


_COLOURS = {Status.OK: "green", Status.NOTE: "yellow", Status.FAIL: "bold red"}
_MARGIN = 18


class Report:
    """Prints each finding as it is made, because a check can take a while."""

    def __init__(self) -> None:
        self.counts = Counter[Status]()
        self._console = Console()

    def section(self, title: str) -> None:
        self._console.print(Text(visible(title), "bold"), soft_wrap=True)

    def add(self, check: str, finding: Finding) -> None:
        self.counts[finding.status] += 1
        margin = Text.assemble((f"  {finding.status:<6}", _COLOURS[finding.status]), f"{check:<10}")
        self._paragraph(margin, Text(visible(finding.saw)))
        if finding.advice:
            self._paragraph(Text(" " * _MARGIN), Text(f"→ {visible(finding.advice)}", "bold"))

    def conclude(self) -> bool:
        """Print the totals, and return whether no check failed."""
        tally = ", ".join(f"{self.counts[status]} {status}" for status in Status)
        self._console.print(Text(f"\n{tally}", "bold"))
        return not self.counts[Status.FAIL]

    def _paragraph(self, margin: Text, text: Text) -> None:
        console = self._console
        # In a log, one line for each finding is easier to search.
        lines = (
            text.wrap(console, max(console.width - _MARGIN, 20)) if console.is_terminal else [text]
        )
        for line in lines:
            console.print(margin + line, soft_wrap=True)
            margin = Text(" " * _MARGIN)

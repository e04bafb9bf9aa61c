"""Gives every case to every server, and shows how far each has come."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from gateway.inspector.words import visible
from gateway.verify.attempts import Attempt, Overrides, attempt
from gateway.verify.client import CannotVerify, ChatServer
from gateway.verify.report import ServerResults
from gateway.verify.saved import SavedRequest
from gateway.verify.scoring import Task

Case = Task | SavedRequest


@dataclass(slots=True)
class Verification:
    servers: Sequence[ChatServer]
    cases: Sequence[Case]
    overrides: Overrides
    concurrency: int  # for each server
    console: Console  # for progress
    transcript: TextIO | None = None
    _done: dict[ChatServer, dict[str, Attempt]] = field(default_factory=dict)

    async def run(self) -> None:
        """Raises `CannotVerify`."""
        named = (isinstance(case, SavedRequest) and case.body.get("model") for case in self.cases)
        needs_model = not all(named)
        try:
            for server in self.servers:
                await server.connect(needs_model)
            with self._progress() as progress:
                async with asyncio.TaskGroup() as workers:
                    for server in self.servers:
                        self._done[server], waiting = {}, iter(self.cases)
                        progress.add_task(visible(server.url), total=len(self.cases), broken=0)
                        for _ in range(min(self.concurrency, len(self.cases))):
                            workers.create_task(self._work(server, waiting, progress))
        except* CannotVerify as errors:
            raise errors.exceptions[0] from None
        finally:
            for server in self.servers:
                await server.close()

    def results(self) -> list[ServerResults]:
        """Of the cases that every server has been through: all, unless the run was cut short."""
        done = [self._done.get(server, {}) for server in self.servers]
        names = [case.name for case in self.cases if all(case.name in each for each in done)]
        return [
            ServerResults(server.url, server.model, [attempts[name] for name in names])
            for server, attempts in zip(self.servers, done, strict=True)
        ]

    async def _work(self, server: ChatServer, waiting: Iterator[Case], progress: Progress) -> None:
        done, bar = self._done[server], progress.tasks[self.servers.index(server)]
        for case in waiting:
            tried = done[case.name] = await attempt(server, case, self.overrides)
            self._save(server, tried)
            progress.update(bar.id, advance=1, broken=bar.fields["broken"] + tried.is_broken)
            total = len(self.cases)
            if progress.disable and 10 * len(done) // total > 10 * (len(done) - 1) // total:
                line = f"{bar.description}: {len(done)} of {total}, {bar.fields['broken']} broken"
                self.console.print(Text(line), soft_wrap=True)

    def _progress(self) -> Progress:
        """Bars on a terminal. A log gets a line for each tenth instead."""
        return Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[broken]} broken"),
            TimeElapsedColumn(),
            console=self.console,
            transient=True,
            refresh_per_second=2,
            disable=not self.console.is_terminal,
        )

    def _save(self, server: ChatServer, tried: Attempt) -> None:
        if self.transcript:
            line = {
                "url": server.url,
                "name": tried.name,
                "finished": tried.finished,
                "outcome": tried.outcome,
                "request": tried.request,
                "replies": [each.to_json() for each in tried.replies],
            }
            print(json.dumps(line), file=self.transcript, flush=True)

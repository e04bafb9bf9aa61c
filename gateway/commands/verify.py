"""`burstgate verify`: turns its flags into a run, and the run into a report and an exit status."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import TextIO

from rich.console import Console
from rich.text import Text

from gateway.inspector.words import clipped
from gateway.verify.attempts import Overrides
from gateway.verify.client import CannotVerify, ChatServer
from gateway.verify.report import print_report, to_json
from gateway.verify.run import Case, Verification
from gateway.verify.saved import read_requests
from gateway.verify.tasks import TASKS
from gateway.verify.tools import Json

SOUND, BROKEN, NOT_RUN, INTERRUPTED = 0, 1, 2, 130
_SET_ELSEWHERE = ("model", "messages", "tools", "functions", "response_format")


@dataclass(frozen=True, slots=True)
class VerifyFlags:
    urls: Sequence[str]
    models: Sequence[str]
    keys: Sequence[str]
    requests: Path | None
    only: Sequence[str]
    sample: int | None
    body: str
    stream: bool | None
    strict_tools: bool
    concurrency: int
    timeout: float
    save: Path | None
    everything: bool
    as_json: bool


def verify(flags: VerifyFlags) -> int:
    """Returns the exit status."""
    stderr, status = Console(stderr=True), SOUND
    try:
        with ExitStack() as files:
            overrides = Overrides(_body(flags.body), flags.stream, flags.strict_tools)
            servers, cases = _servers(flags), _cases(flags, stderr)
            saved = files.enter_context(_open(flags.save, flags.requests)) if flags.save else None
            run = Verification(servers, cases, overrides, flags.concurrency, stderr, saved)
            try:
                asyncio.run(run.run())
            except KeyboardInterrupt:
                _tell(stderr, "Interrupted. This report has only what every server had done.")
                status = INTERRUPTED
            except CannotVerify as error:
                if not run.results()[0].attempts:
                    raise
                _tell(stderr, f"The report is partial. {error}")
                status = NOT_RUN
    except CannotVerify as error:
        _tell(stderr, str(error))
        return NOT_RUN
    results = run.results()
    if flags.as_json:
        print(json.dumps(to_json(results), indent=2))
    else:
        print_report(results, Console(), flags.everything)
    return status or (BROKEN if any(each.broken for each in results) else SOUND)


def _tell(stderr: Console, line: str) -> None:
    stderr.print(Text(f"burstgate: {clipped(line, 500)}"), soft_wrap=True)


def _servers(flags: VerifyFlags) -> list[ChatServer]:
    count = len(flags.urls)
    if count > len(ascii_uppercase):
        raise CannotVerify(f"Give at most {len(ascii_uppercase)} URLs.")

    def for_each_url(flag: str, values: Sequence[str]) -> list[str | None]:
        if len(values) not in (0, 1, count):
            raise CannotVerify(f"Give {flag} once, or once for each URL.")
        return [values[at % len(values)] or None if values else None for at in range(count)]

    models, keys = for_each_url("--model", flags.models), for_each_url("--api-key", flags.keys)
    return [ChatServer(*each, flags.timeout) for each in zip(flags.urls, models, keys, strict=True)]


def _cases(flags: VerifyFlags, stderr: Console) -> list[Case]:
    cases: list[Case] = [*TASKS]
    if flags.requests:
        if flags.only:
            raise CannotVerify("--only picks built-in tasks, so it cannot go with --requests.")
        requests = read_requests(flags.requests)
        for name in dict.fromkeys(name for each in requests for name in each.unchecked()):
            _tell(stderr, f"{name} has a schema that cannot be read, so it is not checked.")
        cases = [*requests]
    if flags.only:
        groups = dict.fromkeys(task.name.partition("/")[0] for task in TASKS)
        for word in set(flags.only) - {*groups, *(task.name for task in TASKS)}:
            raise CannotVerify(f"--only takes a task or a group ({', '.join(groups)}), not {word}.")
        cases = [each for each in cases if {each.name, each.name.partition("/")[0]} & {*flags.only}]
    count = min(flags.sample or len(cases), len(cases))
    return [cases[number * len(cases) // count] for number in range(count)]


def _body(text: str) -> Json:
    try:
        body = json.loads(text)
    except ValueError:
        body = None
    if not isinstance(body, dict):
        raise CannotVerify("""--body takes a JSON object, such as '{"temperature": 0}'.""")
    for name in body.keys() & _SET_ELSEWHERE:
        raise CannotVerify(f"--body cannot set {name}. Use --model, or a file of --requests.")
    return body


def _open(path: Path, requests: Path | None) -> TextIO:
    if requests and path.resolve() == requests.resolve():
        raise CannotVerify("--save would overwrite the file of --requests.")
    try:
        return path.open("w", encoding="utf-8")
    except OSError as error:
        raise CannotVerify(f"{path}: {error.strerror}.") from None

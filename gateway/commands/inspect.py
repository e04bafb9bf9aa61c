"""`burstgate inspect`: a tape, its URL or a folder of tapes, shown in the terminal or as a page."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from rich.console import Console

from gateway.inspector.page import page_of
from gateway.inspector.story import Mark
from gateway.inspector.summary.folder import files_in, of_request, read_all
from gateway.inspector.summary.groups import sum_up
from gateway.inspector.summary.page import summary_page
from gateway.inspector.summary.terminal import print_summary
from gateway.inspector.terminal import print_view
from gateway.inspector.view import view_of
from gateway.inspector.words import visible
from gateway.tapes.download import download, is_link
from gateway.tapes.playback import open_tape
from gateway.tapes.tape import Tape, TapeError, read_header

_T = TypeVar("_T")


def inspect(
    source: str | Path,
    output: Path | None,
    request: str | None = None,
    only: Sequence[str] = (),
    everything: bool = False,
    afresh: bool = False,
    api_key: str | None = None,
) -> None:
    """`source` is a tape, a folder, or the link to a tape that a gateway has kept."""
    path, link = Path(source), is_link(str(source))
    try:
        _refuse_to_overwrite(output, path)
        if not link and path.is_dir():
            _show_folder(path, output, request, only, everything, afresh)
        elif (request is not None or only) and (link or path.exists()):
            raise TapeError("that is no folder, so --request and --only have nothing to choose")
        elif link:
            tape = download(str(source), api_key)
            _show_tape(tape, tape.header.request_id or "tape", output)
        else:
            _show_tape(open_tape(path), path.name, output)
    except TapeError as error:  # the message may quote a file's name or contents
        raise TapeError(visible(str(error))) from None


def _show_folder(
    path: Path,
    output: Path | None,
    request: str | None,
    only: Sequence[str],
    everything: bool,
    afresh: bool,
) -> None:
    tapes, skipped = files_in(path)
    if request is not None:
        tapes, unread = of_request(tapes, request)
        skipped += unread
        if not tapes:
            rest = sum_up(path, skipped).describe_skipped()
            rest = rest and f". Without --request, its {rest} would be named"
            raise TapeError(f"no tape in {path} has the request id {request}{rest}")
        if len(tapes) == 1 and not only:
            _show_tape(open_tape(tapes[0]), tapes[0].name, output)
            return
    digests = read_all(tapes, afresh or Mark.CHANGED in only)
    summary = sum_up(path, [*skipped, *_counting(digests, len(tapes))], only)
    if output is None:
        print_summary(summary, Console(), everything)
    else:
        _write(summary_page(summary, everything), output)


def _show_tape(tape: Tape, name: str, output: Path | None) -> None:
    view = view_of(tape, name)
    if output is None:
        print_view(view, Console())
    else:
        _write([page_of(view)], output)


def _counting(tapes: Iterable[_T], total: int) -> Iterator[_T]:
    """Show progress on a terminal. rich's progress bar uses a thread, which is unsafe to fork."""
    for done, tape in enumerate(tapes, 1):
        if (done % 100 == 0 or done == total) and sys.stderr.isatty():
            line = f"Reading tape {done:,} of {total:,}" if done < total else ""
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
        yield tape


def _refuse_to_overwrite(output: Path | None, source: Path) -> None:
    if output is None or not os.path.isfile(output):  # noqa: PTH113 (it raises nothing)
        return
    if source.exists() and output.samefile(source):
        raise TapeError(f"cannot write {output}: that is the tape itself")
    if output.resolve().suffix.lower() != ".jsonl":  # a .jsonl file may be a damaged tape
        try:
            read_header(output)
        except TapeError:
            return
    raise TapeError(f"cannot write {output}: that is a tape")


def _write(pieces: Iterable[str], output: Path) -> None:
    try:
        with output.open("w", encoding="utf-8") as file:
            file.writelines(pieces)
    except OSError as error:
        raise TapeError(f"cannot write {output}: {error.strerror}") from None

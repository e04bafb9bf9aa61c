"""`burstgate inspect`: one view of a tape, shown in the terminal or as a page."""

from pathlib import Path

from rich.console import Console

from gateway.inspector.page import page_of
from gateway.inspector.terminal import print_view
from gateway.inspector.view import view_of
from gateway.tapes.playback import open_tape
from gateway.tapes.tape import TapeError


def inspect(path: Path, output: Path | None) -> None:
    view = view_of(open_tape(path), path.name)
    if output is None:
        print_view(view, Console())
        return
    try:
        if output.exists() and output.samefile(path):
            raise TapeError(f"cannot write {output}: that is the tape itself")
        output.write_text(page_of(view), encoding="utf-8")
    except OSError as error:
        raise TapeError(f"cannot write {output}: {error.strerror}") from None

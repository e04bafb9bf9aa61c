"""Replays the tapes beside this file, and shows what the engine sent and what a client gets."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import openai
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gateway.inspector.terminal import print_legs
from gateway.inspector.view import view_of
from gateway.inspector.words import visible
from gateway.tapes.playback import open_tape

TAPES = Path(os.path.relpath(Path(__file__).with_name("tapes")))

# A replay plays its tapes in name order, whatever the request.
SCENES = {
    "1-call.jsonl": (
        "A call, parsed across bursts",
        "Speculative decoding sends several tokens at once. Here one burst ends the reasoning, "
        "crosses </think> and opens a call, and the next ones cut its name and arguments.",
    ),
    "2-error.jsonl": (
        "The retryable error",
        "The model stops inside its reasoning. The client gets an error, never an empty reply.",
    ),
    "3-recovered.jsonl": (
        "A recovered turn",
        "The same slip with --recover 1: the gateway took back the stop token, closed the "
        "reasoning and ran a second leg. The client sees one unbroken stream.",
    ),
}


@contextlib.contextmanager
def gateway() -> Iterator[str]:
    """Run `burstgate serve` on a free port, and give its base URL."""
    command = [sys.executable, "-m", "gateway", "serve", f"--engine=replay={TAPES}", "--port=0"]
    # The reader's own settings, such as an API key, are for their own gateway.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith("BURSTGATE_")
    }
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        assert process.stdout is not None
        try:
            said = ""
            for line in process.stdout:
                if url := re.search(r"is serving .* at (http://\S+)", line):
                    yield url[1]
                    return
                said += line
            sys.exit(f"The gateway did not start:\n{said}")
        finally:
            process.terminate()
            process.communicate()


def ask(client: openai.OpenAI) -> dict[str, str]:
    """One streamed turn, as the SDK reports it."""
    got = defaultdict[str, str](str)
    try:
        for chunk in client.chat.completions.create(
            model="replay",
            messages=[{"role": "user", "content": "What is the weather like in Paris?"}],
            stream=True,
        ):
            [choice] = chunk.choices
            got["reasoning"] += getattr(choice.delta, "reasoning", None) or ""
            got["content"] += choice.delta.content or ""
            for call in choice.delta.tool_calls or ():
                if function := call.function:
                    got[f"tool_calls[{call.index}]"] = f"{function.name} {function.arguments}"
            if choice.finish_reason:
                got["finish_reason"] = choice.finish_reason
    except openai.APIError as error:
        if not isinstance(error.body, dict):
            raise
        got["openai.APIError"] = f"code={error.code} retryable={error.body['retryable']}"
        got["message"] = error.message
    return {name: text for name, text in got.items() if text}


def table_of(got: dict[str, str]) -> Table:
    table = Table(box=None, show_header=False)
    table.add_column(width=18, style="dim")
    for name, text in got.items():
        table.add_row(Text(name), Text(visible(text), "bold red" if "Error" in name else ""))
    return table


def main() -> None:
    console = Console(highlight=False, markup=False)
    direct = openai.DefaultHttpxClient(trust_env=False)  # a proxy cannot reach our loopback
    with (
        gateway() as url,
        openai.OpenAI(base_url=url, api_key="none", http_client=direct) as client,
    ):
        for number, (name, (title, story)) in enumerate(SCENES.items(), 1):
            view = view_of(open_tape(TAPES / name), name)
            console.rule(Text(f"{number}. {title}", "bold"), align="left")
            console.print(f"{story}\n\nOn the {view.facts['origin']} tape (│ starts a burst):\n")
            print_legs(view, console)
            console.print("\nReplayed through the gateway, the OpenAI SDK gets:\n")
            console.print(table_of(ask(client)), "")
    # `make demo` leaves the command in a .venv that nobody has activated.
    burstgate = shlex.quote(os.path.relpath(Path(sys.executable).with_name("burstgate")))
    console.print(
        "To look closer:\n"
        f"  {burstgate} inspect {TAPES / name} --output turn.html\n"
        f"  {burstgate} serve --engine replay={TAPES}  # then open http://127.0.0.1:8000",
        soft_wrap=True,
    )


if __name__ == "__main__":
    main()

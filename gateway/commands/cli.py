"""The `burstgate` command. Each subcommand imports what it needs, so that `--help` is instant."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from engine_adapter.errors import StartupError
from gateway.commands.flags import with_flags
from gateway.process.prepare import prepare_process
from gateway.settings import BackendSettings, EngineSettings, Settings

app = typer.Typer(
    help="An OpenAI-compatible gateway for self-hosted reasoning models. "
    "Every flag of serve, engine and doctor is also a BURSTGATE_* variable.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

TapeFile = Annotated[Path, typer.Argument(help="A .jsonl tape, as --record writes them.")]


@app.command("serve")
@with_flags
def serve_command(context: typer.Context, settings: Settings) -> None:
    """Run the gateway, and by default its engine. Arguments after -- go to that engine."""
    from gateway.commands.serve import serve

    serve(settings, context.obj)


@app.command("engine")
@with_flags
def engine_command(context: typer.Context, settings: EngineSettings) -> None:
    """Run the hosted engine alone, for `--engine hosted=URL`."""
    from engine_adapter.hosted.options import EngineOptions
    from gateway.models.opening import advise_lone_engine, default_model, require_engine_extra

    require_engine_extra()
    model = settings.model or default_model()
    advise_lone_engine(model, settings)
    from engine_adapter.hosted.server.server import serve

    serve(EngineOptions(model, **settings.model_dump(exclude={"model"})))


@app.command("parse")
def parse_command(
    tape: TapeFile,
    burst: Annotated[
        int | None, typer.Option(min=1, help="Regroup the tokens into bursts of this size.")
    ] = None,
) -> None:
    """Print a tape's turn as JSON."""
    from gateway.tapes.playback import open_tape, play

    turn = json.dumps(play(open_tape(tape), burst).to_json(), ensure_ascii=False, indent=2)
    typer.echo(turn.encode())  # JSON is UTF-8, whatever the locale


@app.command("inspect")
def inspect_command(
    tape: Annotated[
        str, typer.Argument(help="A .jsonl tape, a folder of them, or a tape's URL on a gateway.")
    ],
    output: Annotated[
        Path | None, typer.Option(help="Write one self-contained HTML page here instead.")
    ] = None,
    request: Annotated[
        str | None, typer.Option(metavar="ID", help="Show the folder's turn with this request id.")
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WORD",
            help="Count only the turns with this model, tool, verdict or repair, or with another "
            "word of the summary, such as failed. Repeat it to narrow further.",
        ),
    ] = None,
    everything: Annotated[
        bool,
        typer.Option("--all", help="Cut no list short, and put every turn's tokens in the page."),
    ] = False,
    afresh: Annotated[
        bool,
        typer.Option(
            "--afresh",
            help="Parse and judge every tape of the folder again, to find the turns that would "
            "get another verdict today. This is slower.",
        ),
    ] = False,
    api_key: Annotated[
        str | None, typer.Option(envvar="BURSTGATE_API_KEY", help="The gateway's key, for a URL.")
    ] = None,
) -> None:
    """Show a tape's tokens, repairs and verdict, or sum up a folder of tapes."""
    from gateway.commands.inspect import inspect

    inspect(tape, output, request, only or (), everything, afresh, api_key)


@app.command("format")
def format_command(
    model: Annotated[str, typer.Argument(help="A Hub id, or a checkpoint's folder.")],
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
    format: Annotated[
        str | None, typer.Option(help="Prove this format: a built-in one's name, or a file.")
    ] = None,
    chat_template: Annotated[
        Path | None, typer.Option(help="A Jinja file to use in place of the checkpoint's template.")
    ] = None,
    derive: Annotated[
        bool, typer.Option("--derive", help="Derive the format even if a built-in one fits.")
    ] = False,
) -> None:
    """Print a model's format as a file for --format, and a tool loop as the model is shown it."""
    from gateway.commands.format import print_format

    print_format(model, revision, format, chat_template, derive)


@app.command("doctor")
@with_flags
def doctor_command(context: typer.Context, settings: BackendSettings) -> None:
    """Check a model and its engines before traffic does. Exits with 1 if a check fails."""
    from gateway.commands.doctor import doctor

    if not doctor(settings, context.obj):
        raise typer.Exit(1)


@app.command("verify")
def verify_command(
    urls: Annotated[
        list[str],
        typer.Argument(metavar="URL...", help="Base URLs, such as http://127.0.0.1:8000/v1."),
    ],
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Once, or once for each URL. Default: the server's only model."
        ),
    ] = None,
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY",
            envvar="VERIFY_API_KEY",
            help="Once, or once for each URL, with '' for a server that needs none.",
        ),
    ] = None,
    requests: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Send these request bodies, one a line, in place of the tasks."
        ),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Run only this task or group. Repeat it for more."),
    ] = None,
    sample: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Run only N, evenly spaced.")
    ] = None,
    body: Annotated[
        str,
        typer.Option(metavar="JSON", help="Fields to set in every request.", show_default=False),
    ] = "{}",
    stream: Annotated[
        bool | None,
        typer.Option(help="By default, tasks are streamed and a saved request is sent as it is."),
    ] = None,
    strict_tools: Annotated[
        bool, typer.Option("--strict-tools", help="Mark every tool as strict.")
    ] = False,
    concurrency: Annotated[
        int, typer.Option(min=1, metavar="N", help="Requests at once, for each URL.")
    ] = 8,
    timeout: Annotated[
        float, typer.Option(min=0.001, metavar="SECONDS", help="How long a server may be silent.")
    ] = 600,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep every request and reply, as JSONL.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Cut no list short.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Give any OpenAI-compatible servers tool tasks. Exits with 1 if a success was broken."""
    from gateway.commands.verify import VerifyFlags, verify

    flags = VerifyFlags(
        urls=urls,
        models=model or (),
        keys=api_key or (),
        requests=requests,
        only=only or (),
        sample=sample,
        body=body,
        stream=stream,
        strict_tools=strict_tools,
        concurrency=concurrency,
        timeout=timeout,
        save=save,
        everything=everything,
        as_json=as_json,
    )
    raise typer.Exit(verify(flags))


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split at `--` into the gateway's arguments and its engine's."""
    at = arguments.index("--") if "--" in arguments else len(arguments)
    return [*arguments[:at]], [*arguments[at + 1 :]]


def main() -> None:
    arguments = sys.argv[1:]
    has_an_engine = arguments[:1] in (["serve"], ["doctor"])
    arguments, passed_on = split_arguments(arguments) if has_an_engine else (arguments, [])
    prepare_process()
    try:
        app(arguments, prog_name="burstgate", obj=passed_on)
    except Exception as error:
        from gateway.tapes.tape import TapeError
        from parsers.checkpoint import CheckpointError

        if not isinstance(error, (StartupError, CheckpointError, TapeError)):
            raise
        sys.exit(f"burstgate: {error}")

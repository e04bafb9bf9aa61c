"""For `make serve`: prints what `--engine auto` would choose if every engine were installed.

python -m deploy.choose_engine [MODEL] [the gateway's flags] [-- the engine's flags]
"""

import sys

import typer

from engine_adapter.errors import StartupError
from gateway.commands.cli import split_arguments
from gateway.commands.flags import with_flags
from gateway.models.auto import Machine, choose_engine, usable_gpus
from gateway.models.files import locate
from gateway.models.gguf import is_gguf
from gateway.models.opening import default_model
from gateway.process.prepare import prepare_process
from gateway.settings import Settings
from parsers.checkpoint import CheckpointError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
@with_flags
def choose(context: typer.Context, settings: Settings) -> None:
    if settings.model and is_gguf(settings.model):
        print("llamacpp")
        return
    make_chooses = settings.engine == ["auto"] and not context.params["engine"]
    if make_chooses and not settings.models and (gpus := usable_gpus(settings)):
        settings.model = model = settings.model or default_model()
        machine = Machine(gpus, has_hosted=True, has_vllm=True)
        choice = choose_engine(settings, locate(model, settings.revision), machine, context.obj)
        if choice.engine == "vllm":
            choice.announce(model)
            print("vllm")
            return
    print("hosted")  # the gateway then makes this choice itself, and logs why


if __name__ == "__main__":
    prepare_process()
    arguments, passed_on = split_arguments(sys.argv[1:])
    try:
        app(arguments, prog_name="burstgate serve", obj=passed_on)
    except (StartupError, CheckpointError) as error:
        sys.exit(f"burstgate: {error}")

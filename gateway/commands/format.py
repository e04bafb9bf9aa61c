"""`burstgate format`: a model's format as a file, with a rendered tool loop in its comments."""

from pathlib import Path

import typer

from gateway.models.checkpoint import folder_of
from parsers.checkpoint import ChatCheckpoint, CheckpointError, load_folder
from parsers.conversation import Conversation, Message, PastCall, PromptError
from parsers.fitting.choice import NoFormat

_CITY = {"city": {"type": "string", "description": "The city's name."}}
_FUNCTION = {
    "name": "get_weather",
    "description": "The weather in a city.",
    "parameters": {"type": "object", "properties": _CITY, "required": ["city"]},
}
_CALL = PastCall("call_1", "get_weather", '{"city": "Oslo"}')
_LOOP = Conversation(
    [
        Message("user", "Is it raining in Oslo?"),
        Message("assistant", reasoning="I will look it up.", calls=(_CALL,)),
        Message("tool", "Light rain.", call_id=_CALL.id),
    ],
    [{"type": "function", "function": _FUNCTION}],
)


def print_format(
    model: str, revision: str | None, format: str | None, chat_template: Path | None, derive: bool
) -> None:
    try:
        checkpoint = load_folder(folder_of(model, revision), model, format, chat_template, derive)
    except CheckpointError as error:
        if isinstance(error.__cause__, NoFormat) and (draft := error.__cause__.draft):
            _print(
                f"# This description failed its proof. Correct it for --format.\n{draft.to_toml()}"
            )
        raise
    _print(f"{checkpoint.format.to_toml()}\n{_loop(checkpoint)}")


def _loop(checkpoint: ChatCheckpoint) -> str:
    try:
        prompt = checkpoint.vocabulary.decode(checkpoint.prompts.write(_LOOP).tokens)
    except PromptError as error:
        raise CheckpointError(f"The format fits, but a tool loop does not: {error}") from None
    lines = ["The prompt after one call and its result:", "", *prompt.splitlines()]
    return "".join(f"# {line}".rstrip() + "\n" for line in lines)


def _print(text: str) -> None:
    typer.echo(text.encode(), nl=False)  # TOML is UTF-8, whatever the locale

"""Reads a checkpoint's vocabulary, format and chat template from its folder."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parsers.conversation import Conversation, Message
from parsers.description import FormatDescription
from parsers.fitting.choice import Fitting
from parsers.gguf.pre_tokenizers import KIMI_WORDS
from parsers.prompts import PromptError, PromptWriter
from parsers.prompts.renderer import Templates
from parsers.registry import (
    FORMATS,
    detect_format,
    is_built_in,
    marker_tokens,
    prompt_writer,
    stop_tokens,
)
from parsers.vocabulary import RankTable, Vocabulary

TOKENIZER, RANKS, TEKKEN = "tokenizer.json", "tiktoken.model", "tekken.json"
# Qwen4's own tokenizer and prompts are Python code. This subfolder has the same as data.
COMPATIBLE = "tokenizer-compat"
VOCABULARIES = TOKENIZER, RANKS, TEKKEN, f"{COMPATIBLE}/{TOKENIZER}"


class CheckpointError(Exception):
    """The checkpoint cannot be served. The message is one line, and says what to change."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.splitlines()))


@dataclass(frozen=True)
class ChatCheckpoint:
    """What it takes to write a model's prompts and to read its output."""

    format: FormatDescription
    vocabulary: Vocabulary
    prompts: PromptWriter
    stop_tokens: tuple[int, ...]

    @property
    def markers(self) -> dict[str, int]:
        """The format's markers and the stop tokens: their ids, by their text."""
        added = self.vocabulary.markers.items()
        stops = {text: token for text, token in added if token in self.stop_tokens}
        return marker_tokens(self.format, self.vocabulary) | stops


def load_folder(
    folder: Path,
    model: str,
    format: str | None = None,
    chat_template: Path | None = None,
    derive: bool = False,
) -> ChatCheckpoint:
    """`model` is the name to use in errors, and `derive` passes over the built-in formats.

    Raises `CheckpointError`.
    """
    given = None if format is None else _given_format(format)
    if not has_vocabulary(folder):
        raise CheckpointError(f"{folder} is not a folder with a {TOKENIZER}, {RANKS} or {TEKKEN}.")
    override = None if chat_template is None else _read_text(chat_template)
    config = read_config(folder / "config.json")
    generation = read_config(folder / "generation_config.json")
    if (folder / COMPATIBLE / TOKENIZER).is_file():
        folder /= COMPATIBLE
    tokenizer = read_config(folder / "tokenizer_config.json")
    template = _template(folder, tokenizer)
    names = {"bos_token": "<s>", "eos_token": "</s>"} if (folder / TEKKEN).is_file() else {}
    names |= _special_tokens(read_config(folder / "special_tokens_map.json"))
    names |= _special_tokens(tokenizer)
    try:
        vocabulary = _vocabulary(folder, tokenizer)
        templates = Templates(template, override, {**names, "strftime_now": time.strftime})
        stated = _end_tokens({**config, **generation}, names.get("eos_token"), vocabulary)
        stops = [text for text, token in vocabulary.markers.items() if token in stated]
        declared = tokenizer.get("response_template")
        fitting = Fitting(vocabulary, templates, stops, str(config.get("model_type")), declared)
        description = fitting.check(given) if given else fitting.choose(built_in=not derive)
        prompts = prompt_writer(
            description,
            vocabulary,
            template=template,
            override=override,
            variables=templates.variables,
        )
        usual = stop_tokens(description, vocabulary)
        # A model may borrow a format's calls and end its turns in its own way, as Granite does.
        detected = detect_format(override or template, vocabulary.markers)
        is_other = is_built_in(description) and detected not in (None, description.name)
        if not usual and (is_other or not _ends_turns_with(stated, prompts)):
            raise ValueError(
                f"it has no token that ends a {description.name} turn. Check --format, and that "
                "the chat template ends turns with the model's eos_token."
            )
    except (ValueError, PromptError) as error:
        raise CheckpointError(f"Cannot serve {model}: {error}") from error
    return ChatCheckpoint(description, vocabulary, prompts, tuple(dict.fromkeys((*usual, *stated))))


def has_vocabulary(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARIES)


def _given_format(format: str) -> FormatDescription:
    """The built-in format of this name, or else the one in this file."""
    if format in FORMATS:
        return FORMATS[format].description
    if not (path := Path(format).expanduser()).is_file():
        choices = ", ".join(FORMATS)
        raise CheckpointError(
            f"Unknown --format {format!r}. Choose from {choices}, or give a file."
        )
    try:
        return FormatDescription.from_toml(_read_text(path))
    except ValueError as error:
        raise CheckpointError(f"In {path}, {error}.") from error


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8, at byte {error.start}.") from error


def read_config(path: Path) -> dict[str, Any]:
    """The object in one of a checkpoint's JSON files, which is empty if the file is missing."""
    try:
        value = json.loads(_read_text(path)) if path.exists() else {}
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} has to hold a JSON object.")
    return value


def _template(folder: Path, tokenizer: Mapping[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return _read_text(path)
    template = tokenizer.get("chat_template")
    template = template or read_config(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list) and all(isinstance(each, dict) for each in template):
        defaults = [each for each in template if each.get("name") == "default"]
        template = (defaults or template)[0].get("template") if template else None
    if not isinstance(template, str | None):
        raise CheckpointError(f"The chat_template in {folder} has to be text.")
    return template or None


def _added_tokens(tokenizer: Mapping[str, Any]) -> dict[str, int]:
    try:
        return {each["content"]: int(at) for at, each in tokenizer["added_tokens_decoder"].items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        problem = "its tokenizer_config.json has no added_tokens_decoder that names the markers"
        raise ValueError(problem) from None


def _vocabulary(folder: Path, tokenizer: Mapping[str, Any]) -> Vocabulary:
    if (folder / TOKENIZER).is_file():
        return Vocabulary.from_file(folder / TOKENIZER)
    if (folder / TEKKEN).is_file():
        return Vocabulary.from_tekken(folder / TEKKEN)
    markers = _added_tokens(tokenizer)
    if "<|tool_call_argument_begin|>" not in markers and "<|end_of_msg|>" not in markers:
        raise ValueError(f"it has no {TOKENIZER}, and only Kimi's {RANKS} can be read without one")
    table = RankTable.from_file(folder / RANKS, KIMI_WORDS)
    return Vocabulary(table.pieces, markers, table)


def _special_tokens(fields: Mapping[str, Any]) -> dict[str, str]:
    """The variables such as `bos_token`, which a file gives as text or as an object."""
    texts = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in fields.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _ends_turns_with(stops: Sequence[int], prompts: PromptWriter) -> bool:
    question, answer = Message("user", "Hello?"), Message("assistant", "Hello.")
    one_turn, three_turns = (
        sum(token in stops for token in prompts.write(Conversation(messages)).tokens)
        for messages in ([question], [question, answer, question])
    )
    return three_turns > one_turn


def _end_tokens(fields: Mapping[str, Any], named: str | None, vocabulary: Vocabulary) -> list[int]:
    """The tokens in `eos_token_id`, and the one that the tokenizer has `named` as `eos_token`."""
    given = fields.get("eos_token_id")
    tokens = [*(given if isinstance(given, list) else [given]), vocabulary.markers.get(named or "")]
    return [token for token in tokens if type(token) is int and 0 <= token < len(vocabulary)]

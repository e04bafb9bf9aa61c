"""From settings to a backend: the checkpoint, and the engines that run it."""

import importlib.util
import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from engine_adapter.errors import StartupError
from engine_adapter.pool.connect import (
    CHILDREN,
    Program,
    connect,
    find_llama_server,
    find_vllm,
    parse_spec,
)
from engine_adapter.pool.discovery import PREFIX
from engine_adapter.pool.pool import Pool
from gateway.models.attachments import warn_if_blind
from gateway.models.auto import (
    EngineChoice,
    Machine,
    choose_engine,
    hosted_only_flags,
    shortcomings,
    usable_gpus,
)
from gateway.models.checkpoint import Checkpoint, describe_omissions, load_checkpoint
from gateway.models.defaults import RequestDefaults
from gateway.models.entries import ModelEntry
from gateway.models.files import HubRefused, locate
from gateway.models.gguf import gguf_path, is_gguf, served_by
from gateway.settings import (
    DEFAULT_MODEL,
    FALLBACK_MODEL,
    BackendSettings,
    HostedSettings,
    Settings,
)
from parsers.checkpoint import CheckpointError

log = logging.getLogger("burstgate")

_IS_CHILD = "BURSTGATE_IS_CHILD"  # a variable of the hosted engines that a gateway starts
# Flags for a vLLM that `auto` chose, so that it acts as the hosted engine would: it shortens a
# context that does not fit, and reports cached tokens.
_AUTO_VLLM_FLAGS = ("--max-model-len=auto", "--enable-prompt-tokens-details")


def replay_path(settings: BackendSettings) -> Path | None:
    """The tapes to play, if that is what `--engine` asks for."""
    kind, _, path = settings.engine[0].partition("=")
    if len(settings.engine) > 1 and any(spec.startswith("replay") for spec in settings.engine):
        raise StartupError("--engine replay=PATH stands alone. PATH may be a folder of tapes.")
    if kind == "replay" and not path:
        raise StartupError("--engine replay needs a tape or a folder of them: replay=PATH.")
    return Path(path) if kind == "replay" else None


def require_engine_extra() -> None:
    if module := _missing_library():
        raise StartupError(
            f"The hosted engine needs {module}, from burstgate's engine extra. Install it "
            'with pip install ".[engine]" in a clone, or use --engine vllm=URL.'
        )


def _missing_library() -> str | None:
    modules = ("torch", "transformers", "xgrammar")
    return next((each for each in modules if importlib.util.find_spec(each) is None), None)


def default_model() -> str:
    """The model to serve when the user names none."""
    try:
        locate(DEFAULT_MODEL)
    except HubRefused:
        log.warning("The Hub refused %s, so this serves %s.", DEFAULT_MODEL, FALLBACK_MODEL)
        return FALLBACK_MODEL
    return DEFAULT_MODEL


def open_checkpoint(settings: BackendSettings) -> tuple[str, Checkpoint]:
    """The model's folder or Hub id, to pass to an engine, and its checkpoint."""
    RequestDefaults(settings.request_defaults)  # a mistake should not wait for a model to load
    model = settings.model or _model_of_llama_server(settings)
    _require_engine(model, settings.engine)  # before any download
    model = model or default_model()
    checkpoint = checkpoint_of(model, settings)
    if omits := describe_omissions(checkpoint):  # said here, since each worker loads it again
        log.info("The chat template of %s %s.", model, omits)
    return model, checkpoint


def _model_of_llama_server(settings: BackendSettings) -> str | None:
    if not settings.engine[0].startswith("llamacpp="):
        return None
    _, url = parse_spec(settings.engine[0])
    return served_by(url.removeprefix(PREFIX), settings.engine_api_key)


def _require_engine(model: str | None, specs: Sequence[str]) -> None:
    """Check that the engines which the gateway is to start are there, and suit the model."""
    if model and is_gguf(model):
        if wrong := {"hosted", "vllm"} & {*specs}:
            raise StartupError(f"A GGUF runs on llama-server. Leave out --engine {wrong.pop()}.")
        if {"auto", "llamacpp"} & {*specs}:
            find_llama_server()
    elif "llamacpp" in specs:
        raise StartupError("--engine llamacpp needs a GGUF as MODEL: a file, or REPO:QUANT.")
    elif "hosted" in specs or ("auto" in specs and not find_vllm()):
        require_engine_extra()


def checkpoint_of(model: str, settings: BackendSettings) -> Checkpoint:
    return load_checkpoint(
        model,
        revision=settings.revision,
        format=settings.format,
        chat_template=settings.chat_template,
    )


def speed_up_tokenizer(checkpoint: Checkpoint, settings: Settings) -> None:
    if settings.tokenizer_library == "fastokens":
        try:
            checkpoint.vocabulary.use_fastokens()
        except ValueError as why:
            log.info("fastokens is not used for %s: %.200s", checkpoint.name, why)


def settle_engine(
    entry: ModelEntry, checkpoint: Checkpoint, entries: Sequence[ModelEntry]
) -> tuple[ModelEntry, EngineChoice | None]:
    """One of `entries` with its model named and `auto` replaced, and the choice if there was one.

    Workers are given the result, so that all agree on the default model and on the engine.
    """
    settings = entry.settings.model_copy(update={"model": checkpoint.name})
    arguments, choice = entry.engine_arguments, None
    if "auto" in settings.engine:
        started = sum(
            spec in ("auto", *CHILDREN) for each in entries for spec in each.settings.engine
        )
        machine = Machine(usable_gpus(settings), not _missing_library(), bool(find_vllm()))
        choice = choose_engine(settings, checkpoint.folder, machine, arguments, alone=started == 1)
        settings.engine = [choice.engine if spec == "auto" else spec for spec in settings.engine]
        if choice.engine == "vllm":
            arguments = _AUTO_VLLM_FLAGS
        elif choice.engine == "hosted":
            require_engine_extra()
    return replace(entry, settings=settings, engine_arguments=arguments), choice


def advise_lone_engine(model: str, settings: HostedSettings) -> None:
    """For `burstgate engine` with no gateway to choose an engine first, as under Compose."""
    if os.environ.get(_IS_CHILD):
        return
    if is_gguf(model):
        raise StartupError("A GGUF runs on llama-server, which burstgate serve starts.")
    try:
        refusal, slowness = shortcomings(model, locate(model, settings.revision))
    except CheckpointError:
        return  # the engine reads the same files next, and says what is wrong with them
    remedy = (
        "Run vLLM, and give the gateway --engine vllm=URL. With Compose, add a vllm preset from "
        "deploy/presets to .env."
    )
    if refusal:
        raise StartupError(f"Cannot serve {model}, since {refusal}. {remedy}")
    if slowness and usable_gpus(settings):
        log.warning("vLLM would be faster for %s: %s. %s", model, slowness, remedy)


async def open_pool(
    settings: BackendSettings, model: str, checkpoint: Checkpoint, passed_on: Sequence[str] = ()
) -> Pool:
    """`passed_on` are the arguments after `--`, for the engine that the gateway starts."""
    children = set(CHILDREN) & set(settings.engine)
    if len(children) > 1:
        raise StartupError("The gateway starts one kind of engine. Give the other by its URL.")
    if passed_on and not children:
        raise StartupError("Arguments after -- are for an engine that the gateway starts.")
    if any(argument.partition("=")[0] == "--revision" for argument in passed_on):
        log.warning("After --, --revision misses the gateway's tokenizer. Give it before the --.")
    if "hosted" not in children and (unused := hosted_only_flags(settings)):
        log.warning(
            "For %s, nothing uses %s: the gateway starts no hosted engine for it.",
            *(model, " or ".join(unused)),
        )
    if "llamacpp" in children:
        flags = _llama_flags(model, settings, passed_on)
    else:
        flags = _hosted_flags(settings) if "hosted" in children else _vllm_flags(settings)
    pool = await connect(
        settings.engine,
        model=model,
        vocabulary=checkpoint.vocabulary,
        markers=checkpoint.markers,
        api_key=settings.engine_api_key,
        stall_timeout=settings.stall_timeout,
        hosted=_hosted_program(model),
        child_arguments=[*flags, *passed_on],
    )
    warn_if_blind(checkpoint, settings.engine, pool.description.images)
    return pool


def _hosted_program(model: str) -> Program:
    # Outside a clone, `-m gateway` must not run a gateway.py in the user's working directory.
    in_clone = Path.cwd() == Path(__file__).parents[2]
    command = [sys.executable, "-m", "gateway", "engine", model]
    environment = {_IS_CHILD: "1"} | ({} if in_clone else {"PYTHONSAFEPATH": "1"})
    return Program(command, "BURSTGATE_API_KEY", environment)


def _hosted_flags(settings: HostedSettings) -> list[str]:
    chosen = settings.model_dump(include=set(HostedSettings.model_fields), exclude_none=True)
    chosen.pop("model", None)
    return [f"--{name.replace('_', '-')}={value}" for name, value in chosen.items()]


def _vllm_flags(settings: HostedSettings) -> list[str]:
    flags = ("--revision", "--tokenizer-revision") if settings.revision else ()
    return [f"{flag}={settings.revision}" for flag in flags]


def _llama_flags(model: str, settings: HostedSettings, passed_on: Sequence[str]) -> list[str]:
    for flag in {"-m", "--model", "-hf", "--hf-repo"}.intersection(passed_on):
        raise StartupError(f"After --, {flag} would hide the model from the gateway. Use MODEL.")
    return ["--model", str(gguf_path(model, settings.revision))]

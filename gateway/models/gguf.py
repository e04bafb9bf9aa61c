"""Finds a GGUF: at a path, on the Hub as REPO:QUANT, or where Ollama or llama-server has it."""

import glob
import logging
import os
import re
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import httpx
import huggingface_hub as hub
import orjson

from engine_adapter.errors import StartupError
from gateway.models.files import HUB_TIMEOUT, hub_trouble
from parsers.checkpoint import CheckpointError
from parsers.gguf.header import GgufError, has_magic, parts_of
from parsers.gguf.unpacking import unpack

log = logging.getLogger("burstgate")

_ON_HUB = re.compile(r"(?:hf\.co/)?(\w[\w.-]*/\w[\w.-]*):([\w.-]+)")  # Ollama writes the host
# The files that come beside a model, and carry the name of a quantisation too.
_NOT_A_MODEL = re.compile(r"mmproj|imatrix|(^|/)(mtp|eagle3|dflash)[-/]", re.IGNORECASE)
_QUANT = re.compile(
    r"(?:^|[-.])((?:UD-)?(?:[IT]?Q\d|B?F\d\d|MXFP4)\w*)(?:-\d+-of-\d+)?\.gguf$", re.IGNORECASE
)
_SERVER_TIMEOUT = 10.0

_OLLAMA_NAME = re.compile(r"\w[\w.-]*:\w[\w.-]*")
_OLLAMA_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # a user's, its service's
_LAYER = "application/vnd.ollama.image."
_LEFT_BEHIND = {"system": "system prompt", "params": "parameters", "messages": "messages"}


def is_gguf(model: str) -> bool:
    """By its name or its first bytes. Ollama's files have no extension, even if damaged."""
    if model.lower().endswith(".gguf") or _ON_HUB.fullmatch(model):
        return True
    if _OLLAMA_NAME.fullmatch(model):
        return not Path(model).is_dir()
    return _is_file(model) and (not Path(model).suffix or has_magic(Path(model).expanduser()))


def _is_file(name: str) -> bool:
    with suppress(OSError, RuntimeError):  # the second is for a ~user who does not exist
        return Path(name).expanduser().is_file()
    return False


@cache
def gguf_path(model: str, revision: str | None) -> Path:
    """The file, or the first part of a split one. One on the Hub is downloaded."""
    if not (is_file := _is_file(model)):
        if on_hub := _ON_HUB.fullmatch(model):
            return _download(on_hub[1], on_hub[2], revision)
        if not _OLLAMA_NAME.fullmatch(model):
            raise CheckpointError(
                f"Cannot serve {model}: there is no such file, or no access to it."
            )
    if revision:
        raise CheckpointError(f"--revision is for a Hub id, and {model} is a file.")
    return parts_of(Path(model).expanduser())[0] if is_file else _ollamas_blob(model)


@cache
def unpacked(model: str, revision: str | None) -> tempfile.TemporaryDirectory[str]:
    """A folder with the small files that the header stands for. It is removed at exit."""
    path, folder = gguf_path(model, revision), tempfile.TemporaryDirectory(prefix="burstgate-")
    try:
        unpack(path, Path(folder.name))
    except GgufError as why:
        folder.cleanup()
        raise CheckpointError(f"Cannot serve {model}: {why}.") from None
    return folder


def served_by(url: str, key: str | None) -> str:
    """The path of the GGUF that the llama-server at `url` has loaded."""
    advice = "Name the GGUF, or the checkpoint that it was made from, as MODEL."
    headers = {"authorization": f"Bearer {key}"} if key else {}
    try:
        answer = httpx.get(
            f"{url}/props", headers=headers, timeout=_SERVER_TIMEOUT, trust_env=False
        )
        if answer.status_code in (401, 403):
            raise StartupError("llama-server refuses the gateway's key. Check --engine-api-key.")
        path = str(answer.raise_for_status().json()["model_path"])
    except (httpx.HTTPError, LookupError, TypeError, ValueError):
        raise StartupError(
            f"No llama-server at {url} says which model it has. It may be loading. {advice}"
        ) from None
    if not (_is_file(path) and is_gguf(path)):
        raise StartupError(f"llama-server has {path[:200]!r}, which is not found here. {advice}")
    return path


def _download(repository: str, quant: str, revision: str | None) -> Path:
    snapshot = partial(hub.snapshot_download, repository, revision=revision)
    try:
        files = hub.model_info(repository, revision=revision, timeout=HUB_TIMEOUT).siblings or []
        first = _choose(repository, quant, (file.rfilename for file in files))
        wanted = [glob.escape(part.as_posix()) for part in parts_of(first)]
        return Path(str(snapshot(allow_patterns=wanted)), first)
    except CheckpointError:
        raise
    except Exception as error:  # the Hub's client lets its HTTP library's errors through
        with suppress(CheckpointError, OSError, ValueError):
            folder = Path(str(snapshot(local_files_only=True, ignore_patterns="*")))
            names = (str(path.relative_to(folder)) for path in folder.rglob("*.gguf"))
            return folder / _choose(repository, quant, names)
        why, advice = hub_trouble(error)
        raise CheckpointError(
            f"{repository}:{quant} is not in the cache, and {why}. {advice}"
        ) from error


def _choose(repository: str, quant: str, names: Iterable[str]) -> Path:
    """`quant` may also be the whole name of a file. Unsloth's `UD-` can be left out."""
    files = {parts_of(Path(name))[0] for name in names if not _NOT_A_MODEL.search(name)}
    quants = {file: found[1].upper() for file in files if (found := _QUANT.search(file.name))}
    fitting = (
        [file for file in files if file.name == quant and file.suffix == ".gguf"]
        or [file for file in quants if quants[file] == quant.upper()]
        or [file for file in quants if quants[file] == f"UD-{quant.upper()}"]
    )
    if len(fitting) > 1:
        listed = ", ".join(sorted(file.name for file in fitting))
        raise CheckpointError(
            f"{repository} has {listed}. Give one of these names after the colon."
        )
    if not fitting:
        listed = (
            ", ".join(sorted({*quants.values()})) or "no GGUF that is named for its quantisation"
        )
        raise CheckpointError(f"{repository} has no {quant}. It has {listed}.")
    return fitting[0]


def _ollamas_blob(model: str) -> Path:
    """The file of a model that Ollama has on this machine, by its name in `ollama list`."""
    stores = [os.environ["OLLAMA_MODELS"]] if os.environ.get("OLLAMA_MODELS") else _OLLAMA_STORES
    for store in (Path(each).expanduser() for each in stores):
        manifest = store / "manifests/registry.ollama.ai/library" / model.replace(":", "/")
        try:
            return store / "blobs" / _digest_in(model, manifest.read_bytes()).replace(":", "-")
        except FileNotFoundError:
            continue
        except OSError as error:
            raise CheckpointError(f"Cannot read {manifest}: {error.strerror}.") from None
    raise CheckpointError(
        f"{model} is not a file, nor a model of Ollama's in {' or '.join(stores)}. Give a name as "
        "ollama list prints it, and set OLLAMA_MODELS if the models are elsewhere."
    )


def _digest_in(model: str, manifest: bytes) -> str:
    """The digest of the model's GGUF."""
    try:
        layers = orjson.loads(manifest)["layers"]
        digests = {each["mediaType"].removeprefix(_LAYER): str(each["digest"]) for each in layers}
    except (AttributeError, LookupError, TypeError, ValueError):
        raise CheckpointError(f"Cannot serve {model}: Ollama's manifest is damaged.") from None
    if "model" not in digests:
        raise CheckpointError(f"Cannot serve {model}: Ollama has no GGUF of it on this machine.")
    if "adapter" in digests:
        raise CheckpointError(f"Cannot serve {model}: its LoRA adapter would be left out.")
    if left := [words for layer, words in _LEFT_BEHIND.items() if layer in digests]:
        log.info("The Modelfile of %s is not used, with its %s.", model, " and ".join(left))
    return digests["model"]

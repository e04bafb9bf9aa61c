"""Finds a checkpoint's small files: in a folder, on the Hub, or in the Hub's cache."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    HfHubHTTPError,
    HFValidationError,
    RevisionNotFoundError,
)
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils.tqdm import tqdm

from parsers.checkpoint import (
    COMPATIBLE,
    RANKS,
    TOKENIZER,
    VOCABULARIES,
    CheckpointError,
    has_vocabulary,
)

log = logging.getLogger("burstgate")

_ALWAYS = ("config.json", "tokenizer_config.json")
_OFTEN = ("generation_config.json", "chat_template.jinja")
_FILES = [*_ALWAYS, *_OFTEN, "special_tokens_map.json", "chat_template.json"]
# Without these a model is still served, but is shown no images.
_FOR_IMAGES = ("preprocessor_config.json", "processor_config.json")
HUB_TIMEOUT = 10.0


class HubRefused(CheckpointError):
    """The model is not in the cache, and the Hub refused it or could not be reached."""


def locate(model: str, revision: str | None = None) -> Path:
    """The folder with the model's small files, but never its weights. Raises `CheckpointError`."""
    folder = Path(model).expanduser()
    try:
        if has_vocabulary(folder):
            if revision:
                raise CheckpointError(f"--revision is for a Hub id, and {model} is a folder.")
            return folder
        if model and folder.is_dir():
            raise CheckpointError(
                f"The folder {model} has no {TOKENIZER} or {RANKS}. For a GGUF, name the file."
            )
        if folder.exists() or model.startswith((".", "~")):
            raise CheckpointError(f"{model!r} is not a folder. Give a checkpoint's, or a Hub id.")
    except OSError as error:
        raise CheckpointError(f"Cannot read the folder {model}: {error.strerror}.") from error
    return _fetch(model, revision)


def _fetch(model: str, revision: str | None) -> Path:
    no_bar: Any = partial(tqdm, disable=True)
    try:
        hub.model_info(model, revision=revision, timeout=HUB_TIMEOUT)  # the download has none
        wanted = [
            *VOCABULARIES,
            *_FILES,
            *_FOR_IMAGES,
            *(f"{COMPATIBLE}/{name}" for name in _FILES),
        ]
        folder = hub.snapshot_download(
            model, revision=revision, allow_patterns=wanted, tqdm_class=no_bar
        )
    except HFValidationError:
        raise CheckpointError(f"{model!r} is neither a folder nor a Hub id.") from None
    except RevisionNotFoundError:
        raise CheckpointError(f"{model} has no revision {revision!r} on the Hub.") from None
    except Exception as error:  # the Hub's client lets its HTTP library's errors through
        return _cached(model, revision, error)
    if not has_vocabulary(Path(folder)):
        raise CheckpointError(
            f"{model} has no {TOKENIZER}. If it holds GGUFs, choose one, as in {model}:Q4_K_M."
        )
    return Path(folder)


def hub_trouble(error: Exception) -> tuple[str, str]:
    """What went wrong with a request to the Hub, as a clause, and what to do about it."""
    if isinstance(error, HfHubHTTPError):
        why = f"the Hub refused it with status {error.response.status_code}"
        return why, "Check the name, and set HF_TOKEN if the model is private or gated."
    why = f"it could not be fetched from the Hub ({error or type(error).__name__})"
    return why, "Check the network, or give a path."


def _cached(model: str, revision: str | None, error: Exception) -> Path:
    """The model's folder in the Hub's cache, which another program may have filled only in part."""
    why, advice = hub_trouble(error)
    # A path, or a mark that the Hub has no such file, or None if the cache cannot say.
    look_up = partial(hub.try_to_load_from_cache, model, revision=revision)
    found = {name: look_up(name) for name in _FILES}
    vocabulary = next((each for each in map(look_up, VOCABULARIES) if isinstance(each, str)), None)
    if vocabulary is None:
        if commits := _cached_commits(model):
            advice = f"To use what the cache holds, give --revision {' or '.join(commits)}."
        raise HubRefused(f"{model} is not a folder, and {why}. {advice}") from error
    unknown = [name for name, place in found.items() if place is None]
    try:
        listed = {file.path for file in hub.get_cached_repo_tree(model, revision=revision)}
        lacking, doubtful = [name for name in unknown if name in listed], []
    except CachedRepoTreeNotFoundError:
        lacking = [name for name in unknown if name in _ALWAYS]
        doubtful = [name for name in unknown if name in _OFTEN]
    if lacking:
        raise CheckpointError(
            f"The cache lacks {', '.join(lacking)} of {model}, and {why}. {advice}"
        ) from error
    if doubtful:
        log.warning(
            "%s is read from the cache, since %s. The cache has no %s, and cannot say whether "
            "the model does. If so, its sampling or its template is not being used.",
            *(model, why, " or ".join(doubtful)),
        )
    folder = Path(vocabulary).parent
    return folder.parent if folder.name == COMPATIBLE else folder


def _cached_commits(model: str) -> list[str]:
    """The commits in the cache. One that was downloaded by its hash is found under no branch."""
    place = Path(hub.constants.HF_HUB_CACHE, repo_folder_name(repo_id=model, repo_type="model"))
    return sorted(path.name for path in place.glob("snapshots/*") if has_vocabulary(path))

"""`--engine auto`: the choice of an engine, made without torch.

llama-server runs a GGUF. The hosted engine runs any other model unless, on a GPU, it would refuse
the model or run it slowly. Then vLLM does, provided that it is installed and that no setting would
be lost on it.
"""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import huggingface_hub as hub
from huggingface_hub.utils.tqdm import tqdm

from engine_adapter.children.gpus import Gpu, visible_gpus
from engine_adapter.errors import StartupError
from engine_adapter.hosted import support
from gateway.models.gguf import is_gguf
from gateway.settings import BackendSettings, EngineSettings, HostedSettings
from parsers.checkpoint import CheckpointError

log = logging.getLogger("burstgate")

_INSTALL_VLLM = "Install vLLM, as make serve does"
_NAMES = {"hosted": "the hosted engine", "vllm": "vLLM", "llamacpp": "llama-server"}
_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True, slots=True)
class EngineChoice:
    engine: Literal["hosted", "vllm", "llamacpp"]
    reason: str  # a clause that follows "since"
    advice: str = ""  # how to get a better engine, if this is only the second best

    def __str__(self) -> str:
        return f"--engine auto chose {_NAMES[self.engine]}, since {self.reason}."

    def announce(self, model: str) -> None:
        line = f"For {model}, {self} {self.advice}".rstrip()
        log.log(logging.WARNING if self.advice else logging.INFO, "%s", line)


@dataclass(frozen=True, slots=True)
class Machine:
    gpus: Sequence[Gpu]
    has_hosted: bool
    has_vllm: bool


def usable_gpus(settings: HostedSettings) -> list[Gpu]:
    return [] if settings.device == "cpu" else visible_gpus()


def hosted_only_flags(settings: HostedSettings) -> list[str]:
    """The flags that were given, and that only the hosted engine takes."""
    names = [name for name in HostedSettings.model_fields if name not in ("model", "revision")]
    return [
        _flag(name)
        for name in names
        if name in settings.model_fields_set and getattr(settings, name) not in (None, "auto")
    ]


def shortcomings(model: str, folder: Path) -> tuple[str | None, str | None]:
    """Why the hosted engine would refuse a model, and why it would be slow on a GPU, as clauses."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        if refused := support.refusal(config):
            return f"the hosted engine does not run {refused}", None
        return None, support.slowness(config)
    except FileNotFoundError:
        raise CheckpointError(f"{model} has no config.json, so no engine can load it.") from None
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise CheckpointError(f"Cannot read the config.json of {model}: {error}.") from None


def choose_engine(
    settings: BackendSettings,
    folder: Path,
    machine: Machine,
    passed_on: Sequence[str] = (),
    alone: bool = True,
) -> EngineChoice:
    """Raises `StartupError` if neither engine will do.

    `folder` has the small files of `settings.model`, and `passed_on` are the arguments after `--`.
    The engine is `alone` if the gateway starts no other.
    """
    model = str(settings.model)
    if is_gguf(model):
        return EngineChoice("llamacpp", "the model is a GGUF")
    refusal, slowness = shortcomings(model, folder)
    hosted_only = _why_not_vllm(settings, passed_on, alone)
    if machine.gpus and not hosted_only:
        _check_size(settings, folder, machine.gpus)

    if not machine.gpus:
        without_gpu = (
            "--device is cpu" if settings.device == "cpu" else "there is no NVIDIA GPU in sight"
        )
        if refusal:
            raise StartupError(
                f"Cannot serve {model}, since {refusal}, and {without_gpu}. "
                "With a vLLM that is built for this machine, use --engine vllm."
            )
        choice = EngineChoice("hosted", without_gpu)
    elif not (fault := refusal or slowness):
        fast = f"it runs this model fast on the {machine.gpus[0].name}"
        choice = EngineChoice("hosted", hosted_only[0] if hosted_only else fast)
    elif machine.has_vllm and not hosted_only:
        return EngineChoice("vllm", fault)
    else:
        obstacle, remedy = hosted_only or ("vLLM is not installed", _INSTALL_VLLM)
        if refusal:
            raise StartupError(f"Cannot serve {model}, since {refusal}, and {obstacle}. {remedy}.")
        choice = EngineChoice("hosted", obstacle, f"vLLM would be faster: {slowness}. {remedy}.")

    if machine.has_vllm and not machine.has_hosted and not hosted_only:
        return EngineChoice("vllm", "the hosted engine's libraries are not installed")
    return choice


def _why_not_vllm(
    settings: HostedSettings, passed_on: Sequence[str], alone: bool
) -> tuple[str, str] | None:
    """The setting that rules vLLM out, if any does, and advice on how to get vLLM."""
    known = set(map(_flag, EngineSettings.model_fields))
    for argument in passed_on:
        if (flag := re.match(r"--?[a-z][^=]*", argument, re.IGNORECASE)) and flag[0] not in known:
            raise StartupError(
                f"The hosted engine has no {flag[0]}. If that is for vLLM, choose it with "
                "--engine vllm, or with ENGINE=vllm for make."
            )
    if flags := hosted_only_flags(settings):
        listed = " and ".join(flags)
        return f"only the hosted engine takes {listed}", f"For vLLM, leave out {listed}"
    if passed_on:
        return "arguments after -- go to the hosted engine", "For vLLM, add --engine vllm"
    if not alone:
        return (
            "vLLM would take the GPU memory that the gateway's other engines need",
            "For vLLM, use --engine vllm, and give it a --gpu-memory-utilization",
        )
    return None


def _check_size(settings: HostedSettings, folder: Path, gpus: Sequence[Gpu]) -> None:
    """Refuse weights that do not fit one GPU. vLLM would fail only after the whole download."""
    largest = max(gpus, key=lambda gpu: gpu.memory or 0)
    if not largest.memory or (weights := _weight_bytes(settings, folder)) <= largest.memory:
        return
    # Tensor parallelism has to divide the attention heads, and a fifth of the memory is for caches.
    enough = [n for n in (2, 4, 8, 16) if n <= len(gpus) and weights <= 0.8 * n * largest.memory]
    remedy = "Use a smaller or a quantised model"
    if enough:
        remedy = f"To split it, use --engine vllm -- --tensor-parallel-size {enough[0]}"
    raise StartupError(
        f"{settings.model} has {weights / 1e9:,.0f} GB of weights, and the {largest.name} has "
        f"{largest.memory / 1e9:,.0f} GB. {remedy}."
    )


def _weight_bytes(settings: HostedSettings, folder: Path) -> int:
    """The size of the weights on a GPU, or 0 if the checkpoint has no index of shards."""
    model, index = str(settings.model), folder / _INDEX
    no_bar: Any = partial(tqdm, disable=True)
    try:
        if not Path(model).expanduser().is_dir():
            fetch = partial(hub.hf_hub_download, revision=settings.revision, tqdm_class=no_bar)
            index = Path(fetch(model, _INDEX))
        size = int(json.loads(index.read_bytes())["metadata"]["total_size"])
    except Exception:  # the Hub's client lets its HTTP library's errors through
        return 0
    config = json.loads((folder / "config.json").read_bytes())
    is_float32 = "float32" in (config.get("dtype"), config.get("torch_dtype"))
    return size // 2 if is_float32 else size


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"

"""How each kind of child is run."""

import importlib.metadata
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from engine_adapter.adapters.base import is_before
from engine_adapter.adapters.vllm import SOUND_GRAMMAR_CACHE
from engine_adapter.children.for_vllm import burstgate_guard
from engine_adapter.errors import StartupError


@dataclass(frozen=True, slots=True)
class Program:
    """It has to take `--host` and `--port`."""

    command: Sequence[str]
    key_variable: str  # not a flag, because any user of the machine can read a command line
    environment: Mapping[str, str] = field(default_factory=dict)  # on top of this process's


def find_vllm() -> str | None:
    # The gateway's environment may hold vLLM without having been activated.
    return shutil.which("vllm", path=Path(sys.executable).parent) or shutil.which("vllm")


def vllm_program(model: str) -> Program:
    if (vllm := find_vllm()) is None:
        raise StartupError(
            "--engine vllm needs the vllm command. Install vLLM, or use --engine vllm=URL."
        )
    guard = Path(burstgate_guard.__file__)
    paths = filter(None, (os.environ.get("PYTHONPATH"), str(guard.parent)))
    environment = {"PYTHONPATH": os.pathsep.join(paths), "VLLM_NO_USAGE_STATS": "1"}
    if not _can_cache_grammars(Path(vllm)):
        environment["VLLM_XGRAMMAR_CACHE_MB"] = "0"
    # Under its default policy vLLM ignores `priority`. Under this one, equals still go in order.
    flags = ["--enable-scale-out", "--scheduling-policy=priority"]
    flags.append(f"--middleware={guard.stem}.{burstgate_guard.RequireKey.__name__}")
    return Program([vllm, "serve", model, *flags], "VLLM_API_KEY", environment)


def _can_cache_grammars(command: Path) -> bool:
    """Only if that is known. `vllm --version` would tell too, after importing all of torch."""
    places = [str(path) for path in command.resolve().parents[1].glob("lib/python*/*-packages")]
    found = [each.version for each in importlib.metadata.distributions(name="vllm", path=places)]
    return bool(found) and not any(is_before(each, SOUND_GRAMMAR_CACHE) for each in found)

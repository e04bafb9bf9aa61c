"""Chooses the device and the precision, and checks that a model fits in memory."""

import logging
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from engine_adapter.errors import StartupError
from engine_adapter.hosted.model.layers.linear import cpu_has_bfloat16, cpu_has_int8, packs

log = logging.getLogger("burstgate.engine")

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_LEAST_DRIVERS = {"11": 450, "12": 525, "13": 580}  # for each major version of CUDA
_LEAST_SPARE = {"cuda": 1 << 30, "cpu": 1 << 28}  # beside the weights, for a cache and a pass


def choose_device(name: str) -> torch.device:
    kind, colon, index = name.partition(":")
    if name == "cpu":
        return torch.device(name)
    if name != "auto" and (kind != "cuda" or (colon and not index.isdecimal())):
        raise StartupError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count and (problem := _idle_card()):
        raise StartupError(f"{problem} To run on the CPU instead, pass --device cpu.")
    if name == "auto" and not count:
        log.warning("There is no NVIDIA GPU in sight, so the model runs on the CPU, and slowly.")
        return torch.device("cpu")
    if int(index or 0) >= count:
        raise StartupError(f"--device {name} is not there: torch sees {count} CUDA devices")
    return torch.device("cuda", int(index or 0))


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        if device.type == "cpu":
            return torch.bfloat16 if cpu_has_bfloat16() else torch.float32  # emulation is slow
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    if name not in _DTYPES:
        raise StartupError(f"--dtype must be one of auto, {', '.join(_DTYPES)}, not {name!r}")
    return _DTYPES[name]


def wants_int8(quantize: str | None, device: torch.device, dtype: torch.dtype) -> bool:
    if quantize not in (None, "int8"):
        raise StartupError(f"--quantize must be int8, not {quantize!r}")
    if quantize and device.type != "cpu":
        raise StartupError("--quantize int8 is for a CPU. Leave it out, or pass --device cpu.")
    if quantize and not cpu_has_int8():
        raise StartupError(
            "--quantize int8 needs an x86 CPU with VNNI or AMX, and this has neither"
        )
    if quantize and not packs(device, dtype):
        raise StartupError(f"--quantize int8 does not go with {dtype} here. Leave --dtype out.")
    return bool(quantize)


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # there is no cgroup, or it has no limit
        group = Path("/sys/fs/cgroup")
        usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        free = min(free, int((group / "memory.max").read_text()) - int(usage["anon"]))
    return free


def check_fit(
    name: str, weights: int, packed_bytes: int, device: torch.device, dtype: torch.dtype
) -> None:
    needed = weights * dtype.itemsize + packed_bytes + _LEAST_SPARE[device.type]
    free = free_memory(device)
    if needed > free:
        halved = dtype.itemsize == 4 and needed - 2 * weights <= free
        raise StartupError(
            f"{name} needs {needed / 1e9:,.1f} GB in {str(dtype).removeprefix('torch.')}, and "
            f"{describe(device)} has {free / 1e9:,.1f} GB free. Use a smaller model, "
            f"{'--dtype bfloat16, ' * halved}or --engine vllm, which keeps quantised weights "
            "packed and can use several GPUs."
        )


def _idle_card() -> str | None:
    """Why torch cannot use this machine's NVIDIA card, if it has one that is not hidden."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not (program := shutil.which("nvidia-smi")):
        return None
    query = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"torch sees no GPU, and nvidia-smi did not run: {error}."
    line = (answer.stdout or answer.stderr).strip().partition("\n")[0]
    card, _, driver = line.rpartition(", ")
    if answer.returncode or not (major := driver.partition(".")[0]).isdecimal():
        # nvidia-smi is often installed where there is no card, so this is not an error.
        log.warning("nvidia-smi finds no GPU: %s", line)
        return None
    if not (cuda := torch.version.cuda):
        return f"This machine has an {card}, but its torch {torch.__version__} has no CUDA."
    if int(major) < (least := _LEAST_DRIVERS.get(cuda.partition(".")[0], 0)):
        return (
            f"The {card} has driver {driver}, and torch's CUDA {cuda} needs {least} or later. "
            "Update the driver."
        )
    return f"torch cannot use the {card}, with driver {driver}. Check CUDA_VISIBLE_DEVICES."

"""The NVIDIA GPUs that a child would see, found without torch."""

import os
import subprocess
from dataclasses import dataclass

_QUERY = ["nvidia-smi", "--query-gpu=uuid,memory.total,name", "--format=csv,noheader,nounits"]
_PATIENCE = 30.0  # the driver can take seconds to wake each card


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    memory: int | None  # in bytes; unknown for a MIG slice, or a chip that shares the host's memory


def visible_gpus() -> list[Gpu]:
    """The GPUs that `CUDA_VISIBLE_DEVICES` allows, in its order.

    If the driver does not answer, there are none. The hosted engine explains that when it starts.
    """
    cards = _cards()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None or not cards:
        return [*cards.values()]
    visible = []
    for entry in map(str.strip, listed.split(",")):
        if entry.startswith("MIG-"):
            return [Gpu("MIG slice", None)]  # a process can use only one
        matches = [
            gpu
            for index, (uuid, gpu) in enumerate(cards.items())
            if entry == str(index) or (entry.startswith("GPU-") and uuid.startswith(entry))
        ]
        if len(matches) != 1:
            break  # CUDA ignores an entry such as -1, and all that follow it
        visible += matches
    return visible


def _cards() -> dict[str, Gpu]:
    """Every card of the machine, by its UUID."""
    try:
        answer = subprocess.check_output(
            _QUERY, text=True, errors="replace", stderr=subprocess.DEVNULL, timeout=_PATIENCE
        )
    except (OSError, subprocess.SubprocessError):
        return {}
    cards = {}
    for line in answer.splitlines():
        match line.split(", ", 2):
            case [uuid, mebibytes, name]:
                cards[uuid] = Gpu(name, int(mebibytes) << 20 if mebibytes.isdecimal() else None)
    return cards

"""A machine with the GPUs and the vLLM that a test wants, as a folder that is the whole PATH."""

import json
import os
import shutil
import sys
from pathlib import Path

from tests.support import checkpoints

L4 = "23034, NVIDIA L4"
# What the hosted engine is fast for, is slow for on a GPU, and refuses.
FAST = {}
SLOW = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
REFUSED = {"quantization_config": {"quant_method": "awq"}}


def machine(folder, *cards, vllm=False):
    """The variables that put a process on such a machine. Each card is "MEBIBYTES, NAME"."""
    (programs := folder / "bin").mkdir(exist_ok=True)
    rows = "".join(f"echo 'GPU-{at}{at}{at}f, {card}'\n" for at, card in enumerate(cards))
    stand_in = f'exec "{sys.executable}" -m tests.engine_adapter.stand_in "$@"'
    for name, script in {"nvidia-smi": rows, "vllm": vllm and stand_in}.items():
        if script:
            (programs / name).write_text(f"#!/bin/sh\n{script}\n")
            (programs / name).chmod(0o755)
    if not (programs / "sleep").exists():  # the stand-in's worker
        (programs / "sleep").symlink_to(shutil.which("sleep", path=os.defpath))
    variables = {"PATH": str(programs), "PYTHONPATH": str(Path(__file__).parents[2])}
    return variables | {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(cards))))}


def model(folder, config, gigabytes=None):
    """A weightless Qwen3 in `folder`, with `config` over its own."""
    folder.mkdir()
    for path in checkpoints.folder("qwen3").iterdir():
        if path.name == "config.json":
            (folder / path.name).write_text(json.dumps(json.loads(path.read_bytes()) | config))
        else:
            (folder / path.name).symlink_to(path)
    if gigabytes:
        index = {"metadata": {"total_size": gigabytes * 10**9}, "weight_map": {}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder

"""Compiles the kernels for a GPU of the given capability, with no driver, and prints what came.

They are launched as the engine launches them, and each launch is compiled instead of run.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from engine_adapter.hosted.model import trial
from engine_adapter.hosted.model.attention import Geometry, Memory
from engine_adapter.hosted.model.batch import Piece

# Qwen3-8B, Qwen3.5-9B and gpt-oss
SHAPES = [(32, 8, 128, False), (16, 4, 256, False), (64, 8, 64, True)]


class NoDriver:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def main():
    triton.runtime.driver.set_active(NoDriver())
    run = triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        built = run(kernel, *arguments, warmup=True, **options)
        facts = {
            "name": built.name,
            "shared": built.metadata.shared,
            "bytes": len(built.asm["cubin"]),
        }
        print(json.dumps(facts | {"tensor cores": "mma" in built.asm["ptx"]}))

    triton.JITFunction.run = compile_only
    kernels = trial.triton_kernels()

    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    pieces = [Piece([0] * count, 0, 0, [1] * 4, 0, 0) for count in (1, 63)]
    for heads, key_heads, width, sinks in SHAPES:
        memory = Memory(
            Geometry(heads, key_heads, width, torch.bfloat16, torch.device("cpu")), [0], 1
        )
        inputs = empty(64, heads, width), empty(64, 2 * key_heads, width)
        trial.attend(kernels, memory, pieces, *inputs, None, empty(heads) if sinks else None)
    kernels.rotate(empty(2, 48, 128)[:, :40], empty(40, 128), 1e-6, empty(2, 128), empty(2, 128))
    kernels.norm(empty(2, 4096), empty(4096), 1e-6)
    kernels.gate(empty(2, 24576))


if __name__ == "__main__":
    main()

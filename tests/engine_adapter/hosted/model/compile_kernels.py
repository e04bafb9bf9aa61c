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
from engine_adapter.hosted.model.batch import Piece, Tables
from engine_adapter.hosted.model.layers.experts import Mixture, Mxfp4
from engine_adapter.hosted.model.layers.recurrent import DeltaWeights, Recurrence, StateStore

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
    slots = torch.empty(2048, dtype=torch.int64)
    angles = empty(2, 32), empty(2, 32)
    kernels.rotate(empty(2, 24, 256), empty(20, 256), 1e-6, angles, empty(2, 8, 256), slots)
    kernels.norm(empty(2, 4096), empty(4096), 1e-6, empty(2, 4096))
    kernels.gate(empty(2, 24576))

    def packed(outputs):
        blocks = torch.zeros(2, outputs, 90, 16, dtype=torch.uint8)
        return Mxfp4(blocks, blocks[..., 0])

    biases = {"widen_bias": empty(2, 5760), "narrow_bias": empty(2, 2880)}
    for mixture in (  # two experts of gpt-oss-20b, and of Qwen3-30B-A3B
        Mixture(2, packed(5760), packed(2880), **biases, interleaved=True),
        Mixture(2, empty(2, 1536, 2048), empty(2, 2048, 768)),
    ):
        for count in (1, 2048):
            hidden = empty(count, mixture.narrow.shape[1])
            kernels.mix(mixture, hidden, empty(count, 2), slots, hidden)

    rates = torch.empty(32)
    weights = DeltaWeights(16, 128, 32, 128, empty(4, 8192), rates, rates, empty(128), 1e-6)
    device = torch.device("cpu")
    recurrence = Recurrence(StateStore({0: weights}, 1, device), pieces, Tables(device))
    kernels.recur(weights, recurrence, 0, empty(64, 12352))


if __name__ == "__main__":
    main()

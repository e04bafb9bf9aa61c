"""SGLang on any x86 CPU, for tests. Run it with SGLang's Python and its usual flags.

Its server, scheduler, cache, grammars and EAGLE worker are its own. Only `sgl_kernel` is replaced.
"""

import importlib.machinery
import multiprocessing
import pkgutil
import runpy
import sys
import types

import plain_kernels
import torch

MODELS = ("qwen3", "llama", "llama_eagle")  # importing all the others only takes time


def kernel(name):
    """SGLang imports many that it never calls here, so each is looked up when it is called."""
    if name.startswith("__"):
        raise AttributeError(name)
    return lambda *arguments, **named: getattr(plain_kernels, name)(*arguments, **named)


def replace_kernels():
    module = sys.modules["sgl_kernel"] = types.ModuleType("sgl_kernel")
    module.__getattr__, module.__path__ = kernel, []
    module.__spec__ = importlib.machinery.ModuleSpec("sgl_kernel", None)
    for name in ("extend_attention_cpu", "decode_attention_cpu"):
        setattr(torch.ops.sgl_kernel, name, getattr(plain_kernels, name))
    noise = types.SimpleNamespace(default=plain_kernels.murmur_hash32_cpu)
    torch.ops.sgl_kernel.murmur_hash32_cpu = noise
    # PyPI's torchvision has no operators beside a CPU build of torch, and none is needed.
    for name in ("torchvision._autograd_registrations", "torchvision._meta_registrations"):
        sys.modules[name] = types.ModuleType(name)


def main():
    replace_kernels()
    # Its workers are forked, so that they inherit all this.
    set_start_method, iter_modules = multiprocessing.set_start_method, pkgutil.iter_modules
    multiprocessing.set_start_method = lambda *_, **__: set_start_method("fork", force=True)
    pkgutil.iter_modules = lambda path=None, prefix="": [
        each
        for each in iter_modules(path, prefix)
        if prefix != "sglang.srt.models." or each.name.removeprefix(prefix) in MODELS
    ]
    from sglang.srt.arg_groups import overrides

    # Drafts need the intel_amx backend, which it would swap for torch_native where AMX is missing.
    overrides._attention_backend_platform_fallbacks.__code__ = (lambda view: {}).__code__
    runpy.run_module("sglang.launch_server", run_name="__main__")


if __name__ == "__main__":
    main()

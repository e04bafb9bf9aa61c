"""The GPU's paths on a CPU: the same kernels under Triton's interpreter, and graphs by repetition.

The interpreter gives garbage in bfloat16, so use float32 or float16.
"""

import functools
from contextlib import contextmanager

import pytest

from engine_adapter.hosted.model import graphs, trial
from engine_adapter.hosted.model.layers.recurrent import delta_rule


@contextmanager
def gpu_paths():
    """TRITON_INTERPRET would do this for the whole process, and for all that it starts."""
    triton = pytest.importorskip("triton")
    from triton.runtime.interpreter import InterpretedFunction

    interpreted, patched = functools.cache(InterpretedFunction), set()

    def launch(kernel, *arguments, **options):
        patched.clear()
        return interpreted(kernel.fn).run(*arguments, **options)

    def call(kernel, *arguments, **options):
        """The interpreter swaps its language in at every call, and once in a launch is enough."""
        function = interpreted(kernel.fn)
        if kernel.fn.__module__ in patched:
            return function.rewrite()(*arguments, **options)
        patched.add(kernel.fn.__module__)
        return function(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.JITFunction, "run", launch)
        patch.setattr(triton.JITFunction, "__call__", call)
        # flash-linear-attention's chunked rule does not run under the interpreter.
        patch.setattr("engine_adapter.hosted.model.kernels.delta.chunked_rule", delta_rule)
        # As in a graph, all that was decided on the host stays as it was when it was captured.
        patch.setattr(graphs, "_recorder", lambda: lambda run: run)
        yield trial.triton_kernels()

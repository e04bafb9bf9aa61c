"""The GPU's paths on a CPU: the same kernels under Triton's interpreter, and graphs by repetition.

The interpreter gives garbage in bfloat16, so use float32 or float16.
"""

import functools
from contextlib import contextmanager

import pytest

from engine_adapter.hosted.model import graphs, trial


@contextmanager
def gpu_paths():
    """TRITON_INTERPRET would do this for the whole process, and for all that it starts."""
    triton = pytest.importorskip("triton")
    from triton.runtime.interpreter import InterpretedFunction

    interpreted = functools.cache(InterpretedFunction)
    with pytest.MonkeyPatch.context() as patch:
        for method in ("run", "__call__"):

            def call(kernel, *arguments, method=method, **options):
                return getattr(interpreted(kernel.fn), method)(*arguments, **options)

            patch.setattr(triton.JITFunction, method, call)
        # As in a graph, all that was decided on the host stays as it was when it was captured.
        patch.setattr(graphs, "_recorder", lambda: lambda run: run)
        yield trial.triton_kernels()

"""Stands in for the `vllm` command: a scripted engine with a worker, as a process of its own.

Its first argument after `serve`, where the model would be, is a folder. Each start adds a line to
`starts` there, and files named `crash`, `slow` and `stubborn` change how it behaves.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

from tests.support.scripted import Script, ScriptedEngine

folder = Path(sys.argv[2])
if (folder / "stubborn").exists():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
worker = subprocess.Popen(["sleep", "600"])
with (folder / "starts").open("a") as starts:
    print(json.dumps({"pids": [os.getpid(), worker.pid], "argv": sys.argv[1:]}), file=starts)
if (folder / "crash").exists():
    sys.exit("The stand-in cannot load its model.")
if not (folder / "slow").exists():
    port = int(sys.argv[sys.argv.index("--port") + 1])
    ScriptedEngine(port=port, key=os.environ["VLLM_API_KEY"]).play(Script([4, 5, 6]))
threading.Event().wait()

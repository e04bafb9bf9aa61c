"""Runs a command for as long as this process's standard input stays open.

The gateway holds the other end of that pipe, and the kernel closes it however the gateway ends,
SIGKILL included. The watchdog leads a process group, so it can then end the engine together with
any workers that the engine has started.

This is a script that needs only the standard library: `python watchdog.py COMMAND...`.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

GRACE = 5.0  # seconds between SIGTERM and SIGKILL


def main(command: list[str]) -> int:
    try:
        engine = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}.", file=sys.stderr)
        return 127
    orphaned = threading.Event()

    def end_with_the_gateway() -> None:
        os.read(0, 1)
        orphaned.set()
        engine.terminate()
        with suppress(subprocess.TimeoutExpired):
            engine.wait(GRACE)
        os.killpg(os.getpid(), signal.SIGKILL)

    watcher = threading.Thread(target=end_with_the_gateway, daemon=True)
    watcher.start()
    status = engine.wait()
    if orphaned.is_set():
        watcher.join()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""`burstgate`, with a resolver that reads a name's addresses from the file in $ADDRESSES.

The workers import this module again as they start, and so have that resolver too.
"""

import os
import socket
from pathlib import Path

from engine_adapter.pool import discovery
from gateway.commands.cli import main


async def look_up(name):
    if addresses := Path(os.environ["ADDRESSES"]).read_text().split():  # noqa: ASYNC240 (a test)
        return addresses
    raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")


discovery.look_up, discovery.LOOKUP_INTERVAL = look_up, 0.05

if __name__ == "__main__":
    main()

import json

from tests.support.service import wait_until


def lines_of(service, request_id, count=1):
    """A request's lines in the log, once there are so many."""

    def found():
        written = service.log().rpartition("\n")[0].splitlines()
        return [json.loads(line) for line in written if f'"{request_id}"' in line]

    wait_until(lambda: len(found()) >= count)
    return found()

"""What it costs to sum up a folder of tapes: `python -m benchmarks.inspecting [TAPES]`.

The tapes are constructed, in four formats, with the standard library's source as their words. A
turn has 1,000 tokens on average and eight tools, and its bursts hold one to four tokens. About one
in ten fails, and others are repaired, recovered or loop. Each has its outline, as a recorded tape
does. Writing them is not timed.
"""

import json
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
import uuid
from datetime import datetime, timedelta
from pathlib import Path

from gateway.tapes.outline import outline_of
from gateway.tapes.playback import play
from gateway.tapes.tape import tape_bytes
from gateway.turn.legs import LegRecord
from tests.gateway.commands.tapes import construct, timed
from tests.support import turns
from tests.support.checkpoints import vocabulary

MODELS = {
    "qwen3": "Qwen/Qwen3-32B",
    "qwen3_xml": "Qwen/Qwen3.5-27B",
    "harmony": "openai/gpt-oss-120b",
    "deepseek_v4": "deepseek-ai/DeepSeek-V4",
}
NAMES = ["read_file", "write_file", "edit", "bash", "grep", "glob", "fetch", "todo"]
DIFFERENT = 500  # turns, which are then written again under other names and request ids
FATES = {
    "call": 62,
    "answer": 15,
    "repaired": 8,
    "silent": 6,
    "unknown": 3,
    "recovered": 5,
    "loop": 1,
}


def tools_of(prose):
    def described(type):
        return {"type": type, "description": prose(50)}

    return [
        turns.tool(
            name, path=described("string"), text=described("string"), limit=described("integer")
        )
        for name in NAMES
    ]


def constructed(chance, text):
    def prose(tokens):
        start = chance.randrange(len(text) - 200_000)
        return text[start : start + int(min(tokens, 20_000) * 4.3)]

    def leg(tokens, *start):
        bursts = []
        while tokens:
            size = chance.randint(1, 4)
            bursts.append(tokens[:size])
            del tokens[:size]
        return LegRecord(*start, bursts=timed(bursts))

    format = chance.choice([*MODELS])
    [fate] = chance.choices([*FATES], [*FATES.values()])
    reasoning, words = prose(chance.lognormvariate(6.1, 1.0)), vocabulary(format)
    name = {"repaired": "Bash", "unknown": "run_shell"}.get(fate) or chance.choice(NAMES)
    calls = [(name, {"path": "src/app.py", "text": prose(chance.lognormvariate(4.5, 1.2))})]
    legs, finish = [leg(turns.turn(format, reasoning, calls=calls))], "stop"
    if fate == "answer":
        legs = [leg(turns.turn(format, reasoning, prose(300)))]
    elif fate == "loop":
        looping = turns.opener(format) + reasoning + " Wait, let me check that again." * 256
        legs, finish = [leg(words.encode(looping))], "repetition"
    elif fate in ("silent", "recovered"):
        silent = turns.stops_in_reasoning(format, reasoning)
        closer, answer = turns.closer(format), turns.answer(format, calls=calls)
        rest = leg(words.encode(answer), "recovery", len(silent) - 1, words.encode(closer))
        legs = [leg(silent), rest][: 1 + (fate == "recovered")]
    tape = construct(format, legs, finish, model=MODELS[format], tools=tools_of(prose))
    playback = play(tape)
    tape.verdict = playback.verdict.code
    return tape, outline_of(tape, playback)


def fill(folder, count):
    """Write so many tapes, and return the last one's request id."""
    chance, library = random.Random(0), Path(sysconfig.get_path("stdlib"))
    text = "".join(path.read_text(encoding="utf-8") for path in sorted(library.glob("*.py")))
    tapes = [constructed(chance, text) for _ in range(min(count, DIFFERENT))]
    tokens = 0
    for number in range(count):
        tape, outline = tapes[number % len(tapes)]
        tape.header.request_id = f"req_{uuid.UUID(int=chance.getrandbits(128)).hex}"
        at = datetime(2026, 3, 1, 22) + timedelta(seconds=3 * number)
        path = folder / f"{at:%Y%m%dT%H%M%S.%f}-{tape.verdict}-{number:06x}.jsonl"
        path.write_bytes(tape_bytes(tape, outline))
        tokens += sum(len(burst) for leg in tape.legs for _, burst in leg.bursts)
    size = sum(path.stat().st_size for path in folder.iterdir())
    print(f"{count:,} tapes of {tokens / count:,.0f} tokens on average, {size / 1e6:,.0f} MB")
    return tape.header.request_id


def measure(title, *arguments):
    """A process would begin with this one's peak of memory, so a small one starts the command."""
    starter = """
import json, resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(json.dumps([used.ru_utime + used.ru_stime, used.ru_maxrss]))
"""
    command = [sys.executable, "-c", starter, sys.executable, "-m", "gateway", "inspect"]
    began = time.monotonic()
    cpu, peak = json.loads(subprocess.check_output([*command, *map(str, arguments)]))
    seconds = time.monotonic() - began
    print(
        f"{title:<10}{seconds:5.1f} s, {cpu:5.1f} s of CPU, largest process {peak / 1024:.0f} MiB"
    )


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder, page = Path(scratch, "tapes"), Path(scratch, "tapes.html")
        folder.mkdir()
        request_id = fill(folder, int(sys.argv[1]) if sys.argv[1:] else 10_000)
        print(f"{os.cpu_count()} cores")
        measure("terminal", folder)
        measure("--only", folder, "--only", "failed")
        measure("--request", folder, "--request", request_id)
        measure("--afresh", folder, "--afresh")
        measure("--output", folder, "--output", page)
        packed = page.read_text(encoding="utf-8").count('<script type="text/plain"')
        print(
            f"The page has {page.stat().st_size / 1e6:.1f} MB, and the tokens of {packed:,} turns"
        )


if __name__ == "__main__":
    main()

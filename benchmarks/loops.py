"""Whether honest text is taken for a loop, and what looking costs: `python -m benchmarks.loops`.

Every Python file of the standard library, its tests included, is read as if it were reasoning.
About two minutes.
"""

import sysconfig
import time
from pathlib import Path

from gateway.settings import Settings
from gateway.turn.loops import LoopFinder
from tests.support.checkpoints import vocabulary

LEAST = Settings.model_fields["loop_tokens"].default


def first_loop(tokens):
    finder, seen = LoopFinder(LEAST), []
    while finder.due <= len(tokens):
        seen += tokens[len(seen) : finder.due]
        if finder.is_loop(seen):
            return len(seen)
    return None


def main():
    library, words = Path(sysconfig.get_path("stdlib")), vocabulary("qwen3")
    paths = [path for path in library.rglob("*.py") if "site-packages" not in path.parts]
    count = looped = seconds = 0
    for path in paths:
        tokens = words.encode_text(path.read_text(errors="replace"))
        began = time.process_time()
        end = first_loop(tokens)
        count, seconds = count + len(tokens), seconds + time.process_time() - began
        if end is not None:
            looped += 1
            print(f"{path.relative_to(library)} loops: {words.decode(tokens[end - 40 : end])!r}")
    print(
        f"{looped} loops in {len(paths):,} files of {count:,} tokens, "
        f"at {seconds / count * 1e6:.2f} µs a token"
    )
    raise SystemExit(bool(looped))


if __name__ == "__main__":
    main()

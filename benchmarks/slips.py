"""What comes of damaged calls: `python -m benchmarks.slips [TURNS [SEED]]`.

Each turn has random tools, values and prose. Tokens of its markup are dropped, doubled, swapped or
replaced, or it stops early, or it has a call in another format. It is read right, ends in an error,
or is a success that is wrong, as is any with markup in its answer. One that spells another
well-formed turn is not counted. The seed is fresh unless it is given. The exit status is 1 if any
turn is wrong.
"""

import secrets
import sys
from collections import Counter

from tests.parsers.slips import DAMAGE, damaged_turns, outcome
from tests.support.checkpoints import FORMATS, vocabulary

TURNS, OF_EACH_KIND = 110_000, 5  # for each draw of tools
COLUMNS = ("right", "error", "wrong", "other")


def main(turns=TURNS, seed=None):
    seed = secrets.randbelow(10**9) if seed is None else seed
    draws = range(seed, seed + turns // len(FORMATS) // len(DAMAGE) // OF_EACH_KIND)
    rows = {name: Counter() for name in (*FORMATS, *DAMAGE, "all")}
    for format in FORMATS:
        for turn in (each for draw in draws for each in damaged_turns(format, draw, OF_EACH_KIND)):
            kind = outcome(turn)
            for name in (format, turn.damage, "all"):
                rows[name][kind] += 1
            if kind == "wrong":
                print(f"wrong in {format}: {vocabulary(format).decode(turn.tokens)!r}")
    print(f"Seed {seed}\n\n| Turns | Right | Error | Wrong | Not counted |\n|---|---|---|---|---|")
    for name, counts in rows.items():
        print(f"| {name} | {' | '.join(f'{counts[kind]:,}' for kind in COLUMNS)} |")
    return int(rows["all"]["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

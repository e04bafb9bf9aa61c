"""What comes of turns whose call markup has slipped: `python -m benchmarks.slips [TURNS]`.

Each turn has random tools and values, and one or two tokens of markup dropped, doubled or swapped.
It is read right, ends in an error, or is a success that is wrong. One that spells another
well-formed turn is not counted. The exit status is 1 if any is wrong.
"""

import sys
from collections import Counter

from tests.parsers.slips import outcome, slipped_turns
from tests.support.checkpoints import FORMATS

TURNS, TURNS_PER_DRAW = 143_000, 20
COLUMNS = ("right", "error", "wrong", "other")


def row(name, counts):
    print(f"| {name} | {' | '.join(f'{counts[kind]:,}' for kind in COLUMNS)} |", flush=True)


def main(turns=TURNS):
    print("| Format | Right | Error | Wrong | Not counted |\n|---|---|---|---|---|")
    total = Counter()
    for format in FORMATS:
        draws = range(turns // len(FORMATS) // TURNS_PER_DRAW)
        slipped = (turn for seed in draws for turn in slipped_turns(format, seed, TURNS_PER_DRAW))
        counts = Counter(outcome(format, *turn) for turn in slipped)
        row(f"`{format}`", counts)
        total += counts
    row("All", total)
    return int(total["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

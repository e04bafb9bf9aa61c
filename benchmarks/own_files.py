"""Whether honest output arrives whole: `python -m benchmarks.own_files`.

Each file of this repository is written as a call's value and as an answer, in every format. The
markers that it spells are their own tokens, apart from stop tokens, which would end the leg. A
value is lost if it is refused, and the grammar does not let a rewrite spell it in ordinary tokens.
The exit status is 1 if any file is changed.
"""

import sys
from collections import Counter

from tests.parsers.own_files import as_answer, as_value, own_files, text_of
from tests.support.checkpoints import FORMATS

COLUMNS = ("whole", "refused", "lost", "changed")


def main():
    print("| Format | Whole | Refused | Lost | Changed |\n|---|---|---|---|---|")
    total = Counter()
    for format in FORMATS:
        counts = Counter()
        for path in own_files():
            text = text_of(format, path)
            counts.update([as_value(format, text), as_answer(format, text, path.suffix == ".md")])
        print(f"| {format} | {' | '.join(f'{counts[kind]:,}' for kind in COLUMNS)} |", flush=True)
        total += counts
    return int(total["changed"] > 0)


if __name__ == "__main__":
    sys.exit(main())

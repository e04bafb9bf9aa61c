"""A real vocabulary takes seconds to read, so a process of the tests reads each only once."""

import functools
import hashlib
from pathlib import Path

from parsers import Vocabulary
from parsers.families.harmony import prompt

LARGE = 1 << 20  # bytes; a smaller file is a test's own, and may be there to fail

read_afresh = Vocabulary.from_file


def remember_vocabularies():
    known = {}

    def from_file(path):
        if not Path(path).is_file() or len(data := Path(path).read_bytes()) < LARGE:
            return read_afresh(path)
        if (digest := hashlib.sha256(data).digest()) not in known:
            known[digest] = read_afresh(path)
        return known[digest]

    Vocabulary.from_file = staticmethod(from_file)
    prompt._load_encoding = functools.cache(prompt._load_encoding)

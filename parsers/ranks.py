"""A vocabulary that comes as tiktoken's table of ranks, with no `tokenizer.json`."""

import base64
import re
from os import PathLike
from pathlib import Path

# The pattern's engine gives up on a very long run, so the makers cut theirs at this length too.
_LONGEST_RUN = 25_000
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{_LONGEST_RUN},}}|(?<!\S)\S{{{_LONGEST_RUN},}}")


class RankTable:
    def __init__(self, path: str | PathLike[str], words: str) -> None:
        """`words` is the pattern that cuts a text before its bytes merge. Raises `ValueError`."""
        import tiktoken

        try:
            lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
            rows = (line.split() for line in lines if line.strip())
            ranks = {base64.b64decode(piece, validate=True): int(rank) for piece, rank in rows}
        except OSError as error:
            raise ValueError(f"cannot read the vocabulary {path}: {error.strerror}") from error
        except ValueError as error:
            raise ValueError(f"the vocabulary {path} is not a table of ranks: {error}") from error
        self.pieces = {rank: piece for piece, rank in ranks.items()}
        has_every_byte = all(bytes([byte]) in ranks for byte in range(256))
        if not has_every_byte or self.pieces.keys() != {*range(len(ranks))}:
            raise ValueError(f"the vocabulary {path} lacks some of its lines")
        self._encoding = tiktoken.Encoding(
            Path(path).name, pat_str=words, mergeable_ranks=ranks, special_tokens={}
        )

    def encode(self, text: str) -> list[int]:
        runs = _LONG_RUN.finditer(text) if len(text) > _LONGEST_RUN else ()
        cuts = [at for run in runs for at in range(*run.span(), _LONGEST_RUN)[1:]]
        parts = (text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True))
        return [token for part in parts for token in self._encoding.encode_ordinary(part)]

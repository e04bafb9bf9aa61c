"""Counts a sequence's tokens, on the CPU, for its logit bias and penalties."""

from array import array

import numpy as np
from numpy.typing import NDArray

from engine_adapter.protocol import Sampling


class Occurrences:
    def __init__(self, sampling: Sampling, prompt: list[int]) -> None:
        self._sampling = sampling
        self._counted = len(prompt)
        in_prompt = dict.fromkeys(prompt if sampling.repetition_penalty != 1 else ())
        self._in_prompt = len(in_prompt)  # the first this many of `_tokens` are the prompt's
        self._places = {token: at for at, token in enumerate({**in_prompt, **sampling.logit_bias})}
        self._tokens = array("q", self._places)
        self._counts = array("q", [0]) * len(self._places)  # in the output
        self._bias = np.array([sampling.logit_bias.get(token, 0.0) for token in self._places])

    def changes(
        self, tokens: list[int], drafts: list[int]
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """The affected token ids, and what to add to, divide and subtract from their logits.

        The changes have the shape (3, positions, ids). At each position, the drafts before it count
        as output.
        """
        for token in tokens[self._counted :]:
            if self._places.setdefault(token, len(self._tokens)) == len(self._tokens):
                self._tokens.append(token)
                self._counts.append(0)
            self._counts[self._places[token]] += 1
        self._counted = len(tokens)

        new = array("q", {token for token in drafts if token not in self._places})
        ids = np.array(self._tokens + new)
        counts = np.zeros((1 + len(drafts), len(ids)), np.float32)
        counts[:, : len(self._counts)] = self._counts
        for at, token in enumerate(drafts, 1):
            counts[at:, ids == token] += 1
        sampling, seen = self._sampling, counts > 0
        changes = np.zeros((3, *counts.shape), np.float32)
        changes[0, :, : len(self._bias)] = self._bias
        changes[2] = sampling.frequency_penalty * counts + sampling.presence_penalty * seen
        seen[:, : self._in_prompt] = True
        changes[1] = np.where(seen, sampling.repetition_penalty, 1)
        return ids, changes

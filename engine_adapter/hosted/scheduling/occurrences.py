"""The tokens whose logits a request's bias and penalties change. They are few, and on the host."""

from array import array

import numpy as np
from numpy.typing import NDArray

from engine_adapter.protocol import Sampling


class Occurrences:
    def __init__(self, sampling: Sampling, prompt: list[int]) -> None:
        self._sampling = sampling
        self._counted = len(prompt)
        in_prompt = dict.fromkeys(prompt if sampling.repetition_penalty != 1 else ())
        self._in_prompt = len(in_prompt)  # so many of the tokens, from the first
        self._places = {token: at for at, token in enumerate({**in_prompt, **sampling.logit_bias})}
        self._tokens = array("q", self._places)
        self._counts = array("q", [0]) * len(self._places)  # in the output
        self._bias = np.array([sampling.logit_bias.get(token, 0.0) for token in self._places])

    def changes(
        self, tokens: list[int], drafts: list[int]
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Token ids, and for each position what to add to their logits, divide by and subtract.

        The changes are (3, positions, ids). Each position counts the drafts before it as output.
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

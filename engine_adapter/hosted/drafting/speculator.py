"""How much to draft: whatever gives the most tokens per second in this step, which may be nothing.

A draft is worth the chance that it and all before it are right, and it costs what one more token
adds to the forward pass. That cost is small while the pass is bound by reading weights, and
rises with load, so drafting backs off by itself. Long shots are for small batches only: one helps
a single request now and then, and holds up all the others every time.

Chances are learned for each kind of guess, across all sequences and within each. A guess that was
not worth sending is still compared with the token that came, so learning goes on when drafting
has stopped.
"""

from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import islice

from engine_adapter.hosted.drafting.costs import Costs
from engine_adapter.hosted.drafting.draft_model import DraftModel
from engine_adapter.hosted.drafting.lookup import PRIORS, Guess, Guesser, Ngrams
from engine_adapter.hosted.scheduling.sequence import Sequence

DEFAULT_DRAFTS = 16

_LEAST_CHANCE = 0.08  # for each sequence in the batch
_ENOUGH_CHANCE = 0.5  # in a batch of any size
_MARGIN = 1.1  # on the cost of drafts, for sampling and for the error in these estimates
_MOST_IN_STEP = 256  # drafts; each is a row of logits
_SHARED_RATE = 0.02
_SHARED_WEIGHT = 4.0  # the shared odds count as this many of a sequence's own guesses
_OWN_MEMORY = 0.9
_PROBE_STEPS = 64  # a draft model that is not paying is tried again this often


@dataclass(slots=True)
class _Record:
    """How guessing has gone for one sequence."""

    ngrams: Ngrams
    shared: dict[str, float]
    own: dict[str, tuple[float, float]] = field(default_factory=dict)  # right, tried

    def odds(self, kind: str) -> float:
        right, tried = self.own.get(kind, (0.0, 0.0))
        return (right + _SHARED_WEIGHT * self.shared[kind]) / (tried + _SHARED_WEIGHT)

    def learn(self, kind: str, correct: bool) -> None:
        right, tried = self.own.get(kind, (0.0, 0.0))
        self.own[kind] = right * _OWN_MEMORY + correct, tried * _OWN_MEMORY + 1
        self.shared[kind] += _SHARED_RATE * (correct - self.shared[kind])


@dataclass(slots=True)
class _Chain:
    guesses: list[Guess] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that each, and all before it, are right

    def add(self, guess: Guess, odds: float) -> None:
        self.guesses.append(guess)
        self.chances.append(odds * (self.chances[-1] if self.chances else 1.0))


class Speculator:
    def __init__(
        self,
        guesser: Guesser,
        costs: Costs,
        most: int = DEFAULT_DRAFTS,
        draft_model: DraftModel | None = None,
    ) -> None:
        self._guesser = guesser
        self._costs = costs
        self._most = most
        self._draft_model = draft_model
        self._shared = dict(PRIORS)
        self._records: dict[Sequence, _Record] = {}
        self._chains: dict[Sequence, _Chain] = {}  # of the step in progress
        self._steps_without_model = 0

    def propose(self, limits: dict[Sequence, int], load: int) -> dict[Sequence, list[int]]:
        least = min(_LEAST_CHANCE * len(limits), _ENOUGH_CHANCE)
        self._chains = {
            sequence: self._free_chain(sequence, min(limit, self._most), least)
            for sequence, limit in limits.items()
        }
        if self._draft_model:
            self._ask_model(self._draft_model, limits, load)

        ranked = sorted(
            (
                (chance, sequence)
                for sequence, chain in self._chains.items()
                for chance in chain.chances
                if chance >= least
            ),
            key=lambda entry: -entry[0],
        )[:_MOST_IN_STEP]
        drafts: dict[Sequence, list[int]] = {}
        for _, sequence in ranked[: self._worthwhile([chance for chance, _ in ranked], load)]:
            chosen = drafts.setdefault(sequence, [])
            chosen.append(self._chains[sequence].guesses[len(chosen)].token)
        return drafts

    def observe(self, sequence: Sequence, tokens: list[int]) -> None:
        if chain := self._chains.pop(sequence, None):
            for guess, token in zip(chain.guesses, tokens, strict=False):
                self._records[sequence].learn(guess.kind, guess.token == token)

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)
        self._chains.pop(sequence, None)
        if self._draft_model:
            self._draft_model.forget(sequence)

    def _free_chain(self, sequence: Sequence, limit: int, least: float) -> _Chain:
        if (record := self._records.get(sequence)) is None:
            record = self._records[sequence] = _Record(Ngrams(sequence.tokens), self._shared)
        record.ngrams.catch_up()
        chain, constraint = _Chain(), sequence.constraint
        with constraint.trial() if constraint else nullcontext():
            guesses = self._guesser.chain(sequence.tokens, record.ngrams, constraint, record.odds)
            for guess in islice(guesses, limit):
                chain.add(guess, record.odds(guess.kind))
                if chain.chances[-1] < least:
                    break
        return chain

    def _rate(self, load: int, drafts: int, gain: float, overhead: float = 0.0) -> float:
        """Useful tokens per second. Prompt tokens count, so drafts do not hold up a prefill."""
        base = self._costs(load)
        return (load + gain) / (base + _MARGIN * (self._costs(load + drafts) - base + overhead))

    def _worthwhile(self, chances: list[float], load: int) -> int:
        """How many of these drafts, likeliest first, to send."""
        best, best_rate, gain = 0, self._rate(load, 0, 0.0), 0.0
        for count, chance in enumerate(chances, 1):
            gain += chance
            if (rate := self._rate(load, count, gain)) > best_rate:
                best, best_rate = count, rate
        return best

    def _ask_model(self, model: DraftModel, limits: dict[Sequence, int], load: int) -> None:
        """Replace the chains that the draft model is likely to better, if its passes would pay."""
        odds = {
            sequence: chance
            for sequence, chain in self._chains.items()
            if limits[sequence]
            and (chance := self._records[sequence].odds("model")) > max(chain.chances, default=0.0)
        }
        if not odds:
            return

        def rate(count: int) -> float:
            gain = sum(chance**depth for chance in odds.values() for depth in range(1, count + 1))
            return self._rate(load, count * len(odds), gain, count * model.costs(len(odds)))

        count = max(range(self._most + 1), key=rate)
        self._steps_without_model += 1
        if count == 0 and self._steps_without_model < _PROBE_STEPS:
            return
        self._steps_without_model = 0
        for sequence, tokens in model.guess(list(odds), max(count, 1)).items():
            chain = self._chains[sequence] = _Chain()
            for token in tokens[: limits[sequence]]:
                chain.add(Guess(token, "model"), odds[sequence])

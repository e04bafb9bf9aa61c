"""Chooses each step's drafts, for the most tokens per second. That may mean none.

A draft's gain is the chance that it and all before it are right. Its cost is what one more token
adds to the forward pass. That cost is small while the pass is bound by reading weights, and rises
with load, so drafting backs off by itself. Unlikely drafts are sent only in small batches, since
they rarely help one request and always slow the others.

Chances are learned for each kind of guess, across all sequences and within each. A guess that was
not worth sending is still compared with the token that came, so learning goes on when drafting
has stopped.
"""

from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import islice

from engine_adapter.hosted.drafting.costs import Costs
from engine_adapter.hosted.drafting.lookup import PRIORS, Guess, Guesser, Ngrams
from engine_adapter.hosted.drafting.source import CONFIDENCES, DraftSource
from engine_adapter.hosted.scheduling.sequence import Sequence

DEFAULT_DRAFTS = 16

_LEAST_CHANCE = 0.08  # for each sequence in the batch
_ENOUGH_CHANCE = 0.5  # in a batch of any size
_MARGIN = 1.1  # inflates drafts' cost, for sampling and for errors of estimate
_MOST_IN_STEP = 256  # drafts; each is a row of logits
_SHARED_RATE = 0.02
_SHARED_WEIGHT = 4.0  # the shared odds count as this many of a sequence's own guesses
_OWN_MEMORY = 0.9
_LOOKUP_SECONDS = 2e-5  # CPU time for one sequence's lookup, while a GPU idles
_LOOKUP_SHARE = 0.01  # the share of a step that fruitless lookups may take
_LONGEST_REST = 3  # steps
_EXPLORE_STEPS = 32  # a source that is not paying is tried again this often
_EXPLORED = 4  # sequences in such a try, since the source must catch up on each

# The odds of a source's guess by its place in the chain, for use before its confidence is known.
_FIRST, _LATER = "source, first", "source, later"
_DEPTHS = {_FIRST: 0.7, _LATER: 0.6}


@dataclass(slots=True)
class _Record:
    """How guessing has gone for one sequence."""

    ngrams: Ngrams
    shared: dict[str, float]
    own: dict[str, tuple[float, float]] = field(default_factory=dict)  # right, tried
    resting: int = 0  # steps until its next lookup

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


@dataclass(frozen=True, slots=True)
class _Step:
    """The step that drafts would join."""

    costs: Costs
    load: int  # tokens other than drafts, including prompts', so drafts do not slow a prefill
    keys: int

    def rate(self, drafts: int, pairs: int, gain: float, overhead: float = 0.0) -> float:
        """Useful tokens per second, with `drafts` that gain `gain` and attend to `pairs` keys."""
        base = self.costs(self.load, self.keys, self.keys)
        extra = self.costs(self.load + drafts, self.keys, self.keys + pairs) - base + overhead
        return (self.load + gain) / (base + _MARGIN * extra)


class Speculator:
    def __init__(
        self,
        guesser: Guesser,
        costs: Costs,
        most: int = DEFAULT_DRAFTS,
        source: DraftSource | None = None,
    ) -> None:
        self._guesser = guesser
        self._costs = costs
        self._most = most
        self._source = source
        self._shared = PRIORS | CONFIDENCES | _DEPTHS
        self._records: dict[Sequence, _Record] = {}
        # The current step's guesses: by lookup, and from the source.
        self._looked_up: dict[Sequence, _Chain] = {}
        self._computed: dict[Sequence, _Chain] = {}
        self._steps_without_source = 0

    def propose(self, limits: dict[Sequence, int], load: int) -> dict[Sequence, list[int]]:
        step = _Step(self._costs, load, sum(len(sequence.tokens) for sequence in limits))
        least = min(_LEAST_CHANCE * len(limits), _ENOUGH_CHANCE)
        limits = {sequence: min(limit, self._most) for sequence, limit in limits.items()}
        share = len(limits) * _LOOKUP_SECONDS * step.rate(0, 0, 0.0) / load
        rest = min(int(share / _LOOKUP_SHARE), _LONGEST_REST)
        self._looked_up = {
            sequence: self._look_up(sequence, limit, least, rest)
            for sequence, limit in limits.items()
        }
        self._computed = self._ask(self._source, limits, step) if self._source else {}
        chains = self._looked_up | {
            sequence: chain
            for sequence, chain in self._computed.items()
            if sum(chain.chances) > sum(self._looked_up[sequence].chances)
        }

        ranked = sorted(
            (
                (chance, sequence)
                for sequence, chain in chains.items()
                for chance in chain.chances
                if chance >= least
            ),
            key=lambda entry: -entry[0],
        )[:_MOST_IN_STEP]
        drafts: dict[Sequence, list[int]] = {}
        for _, sequence in ranked[: _worthwhile(ranked, step)]:
            chosen = drafts.setdefault(sequence, [])
            chosen.append(chains[sequence].guesses[len(chosen)].token)
        return drafts

    def observe(self, sequence: Sequence, tokens: list[int]) -> None:
        for chains in (self._looked_up, self._computed):
            guesses = chains.pop(sequence).guesses if sequence in chains else []
            for depth, (guess, token) in enumerate(zip(guesses, tokens, strict=False)):
                record, right = self._records[sequence], guess.token == token
                record.learn(guess.kind, right)
                if chains is self._computed:
                    record.learn(_LATER if depth else _FIRST, right)
                if not right:  # later guesses built on this wrong one
                    break

    def forget(self, sequence: Sequence) -> None:
        for kept in (self._records, self._looked_up, self._computed):
            kept.pop(sequence, None)
        if self._source:
            self._source.forget(sequence)

    def _look_up(self, sequence: Sequence, limit: int, least: float, rest: int) -> _Chain:
        """Guess from n-grams and the grammar. After a poor result, skip the next `rest` steps."""
        if (record := self._records.get(sequence)) is None:
            record = self._records[sequence] = _Record(Ngrams(sequence.tokens), self._shared)
        chain, constraint = _Chain(), sequence.constraint
        if record.resting:
            record.resting -= 1
            return chain
        with constraint.tentative() if constraint else nullcontext():
            guesses = self._guesser.chain(sequence.tokens, record.ngrams, constraint, record.odds)
            for guess in islice(guesses, limit):
                chain.add(guess, record.odds(guess.kind))
                if chain.chances[-1] < least:
                    break
        if max(chain.chances, default=0.0) < least:
            record.resting = rest
        return chain

    def _ask(
        self, source: DraftSource, limits: dict[Sequence, int], step: _Step
    ) -> dict[Sequence, _Chain]:
        """The source's guesses, where they should beat lookup and repay their passes."""
        records = self._records
        odds = {
            sequence: (first, records[sequence].odds(_LATER))
            for sequence, chain in self._looked_up.items()
            if limits[sequence] and source.follows(sequence)
            if (first := records[sequence].odds(_FIRST)) > max(chain.chances, default=0.0)
        }
        keys = sum(len(sequence.tokens) for sequence in odds)

        def rate(count: int, gain: float) -> float:
            seconds = source.seconds(len(odds), keys, count)
            return step.rate(count * len(odds), count * keys, gain, seconds)

        count, best, gain = 0, rate(0, 0.0), 0.0
        for depth in range(self._most if odds else 0):
            gain += sum(first * later**depth for first, later in odds.values())
            if (found := rate(depth + 1, gain)) > best:
                count, best = depth + 1, found
        if count:
            # A stepwise source can stop after any guess, so let it run while it is confident.
            asked, count = list(odds), self._most if source.stepwise else count
        else:
            asked, count = self._explore(source, limits), 1

        chains: dict[Sequence, _Chain] = {}
        most = min(count, max((limits[sequence] for sequence in asked), default=0))
        for depth, guesses in enumerate(source.guesses(asked, most) if asked else (), 1):
            for sequence, guess in guesses.items():
                if depth <= limits[sequence]:
                    chain = chains.setdefault(sequence, _Chain())
                    chain.add(guess, records[sequence].odds(guess.kind))
            if source.stepwise and depth < most:
                gain = sum(sum(chain.chances) for chain in chains.values())
                more = sum(chain.chances[-1] * odds[each][1] for each, chain in chains.items())
                if rate(depth + 1, gain + more) <= rate(depth, gain):
                    break
        if chains:
            self._steps_without_source = 0
        return chains

    def _explore(self, source: DraftSource, limits: dict[Sequence, int]) -> list[Sequence]:
        """Now and then, a few sequences on which to test whether the source pays again."""
        self._steps_without_source += 1
        if self._steps_without_source < _EXPLORE_STEPS:
            return []
        able = (sequence for sequence in limits if limits[sequence] and source.follows(sequence))
        return list(islice(able, _EXPLORED))


def _worthwhile(ranked: list[tuple[float, Sequence]], step: _Step) -> int:
    """How many of these drafts, likeliest first, to send."""
    best, best_rate, gain, pairs = 0, step.rate(0, 0, 0.0), 0.0, 0
    for count, (chance, sequence) in enumerate(ranked, 1):
        gain, pairs = gain + chance, pairs + len(sequence.tokens)
        if (rate := step.rate(count, pairs, gain)) > best_rate:
            best, best_rate = count, rate
    return best

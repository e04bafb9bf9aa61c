"""Logits to tokens, on the device, with one transfer back for the whole batch.

Every position, drafted or not, gets a token from its own distribution: the one that it would have
had if the drafts before it had been committed. A draft is accepted when it equals that token.
For a draft d that is acceptance with probability p(d), and otherwise a draw from p without d,
which is exact rejection sampling.

The random number for a position is a hash of the seed and the position. So a seeded request gives
the same tokens whatever is drafted, batched beside it or preempted.
"""

from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine_adapter.hosted.model.batch import upload
from engine_adapter.hosted.scheduling.occurrences import Occurrences
from engine_adapter.hosted.scheduling.scheduler import Work
from engine_adapter.protocol import Logprob, Sampling

_GREEDY_BELOW = 1e-5
_ROWS_AT_ONCE = 64  # sorting and summing a row takes ten times its own memory
_SUMMED_TOGETHER = 512
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


@dataclass(frozen=True, slots=True)
class Draw:
    """What was drawn for one work: the accepted drafts and one more token."""

    tokens: list[int]  # none if the logits were not finite
    logprobs: list[Logprob] | None


def sample(logits: Tensor, works: list[Work]) -> list[Draw]:
    """`logits` has a row for each work's last committed token and each of its drafts."""
    table, draws, row = draw_on_device(logits, works).tolist(), [], 0
    for work in works:
        rows, top = table[row : row + len(work.drafts) + 1], work.sequence.sampling.logprobs
        row += len(rows)
        tokens: list[int] = []
        for (token, *_), draft in zip(rows, [*work.drafts, None], strict=True):
            if token < 0:
                break
            tokens.append(int(token))
            if token != draft:
                break
        logprobs = None if top is None else [_logprob(row, top) for row in rows[: len(tokens)]]
        draws.append(Draw(tokens, logprobs))
    return draws


@torch.inference_mode()
def draw_on_device(logits: Tensor, works: list[Work]) -> Tensor:
    """A row for each position: its token or -1, and then any logprobs that were asked for."""
    asked = [n for work in works if (n := work.sequence.sampling.logprobs) is not None]
    logprobs = logits.log_softmax(dim=-1) if asked else None  # before penalties, as in vLLM

    random_rows: list[int] = []
    row, settings = 0, []
    for work in works:
        sequence, count = work.sequence, len(work.drafts) + 1
        sampling = sequence.sampling
        if sampling.temperature >= _GREEDY_BELOW:
            random_rows += range(row, row + count)
            positions = range(len(sequence.tokens), len(sequence.tokens) + count)
            settings += [(sampling, _uniform(sequence.seed, at)) for at in positions]
        row += count
    _penalise(logits, works)
    _mask(logits, works)

    best, tokens = logits.max(dim=-1)
    for first in range(0, len(random_rows), _ROWS_AT_ONCE):
        part = slice(first, first + _ROWS_AT_ONCE)
        index = upload(random_rows[part], logits.device)
        drawn = _draw(logits[index] - best[index, None], settings[part])
        tokens[index] = torch.where(drawn < 0, tokens[index], drawn)

    columns = [torch.where(best.isfinite(), tokens, -1)[:, None]]
    if logprobs is not None:
        top = logprobs.topk(min(max(asked), logprobs.shape[-1]))
        pairs = torch.stack((top.indices.double(), top.values.double()), dim=-1).flatten(1)
        columns += [logprobs.gather(1, tokens[:, None]), pairs]
    return torch.cat([column.double() for column in columns], dim=1)


def _logprob(row: list[float], top: int) -> Logprob:
    pairs = zip(row[2 : 2 + 2 * top : 2], row[3::2], strict=False)
    alternatives = [(int(token), max(_LEAST_LOGPROB, value)) for token, value in pairs]
    return Logprob(int(row[0]), max(_LEAST_LOGPROB, row[1]), alternatives)


def _uniform(seed: int, position: int) -> float:
    digest = blake2b(b"%d:%d" % (seed, position), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / (1 << 53)


def _penalise(logits: Tensor, works: list[Work]) -> None:
    """Apply biases and penalties, in the same few launches for any number of requests."""
    cells, changes, row = [], [], 0
    for work in works:
        sequence, rows = work.sequence, range(row, row := row + len(work.drafts) + 1)
        sampling = sequence.sampling
        penalties = sampling.presence_penalty, sampling.frequency_penalty
        if sampling.logit_bias or any(penalties) or sampling.repetition_penalty != 1:
            if sequence.occurrences is None:
                prompt = sequence.tokens[: sequence.prompt_length]
                sequence.occurrences = Occurrences(sampling, prompt)
            tokens, own = sequence.occurrences.changes(sequence.tokens, work.drafts)
            cells.append(np.add.outer(np.multiply(rows, logits.shape[1]), tokens).ravel())
            changes.append(own.reshape(3, -1))
    if cells:
        index = upload(np.concatenate(cells), logits.device)
        bias, divisor, penalty = upload(np.hstack(changes), logits.device, np.float32)
        biased = logits.view(-1)[index] + bias
        divided = torch.where(biased > 0, biased / divisor, biased * divisor)
        logits.view(-1).index_copy_(0, index, divided - penalty)


def _mask(logits: Tensor, works: list[Work]) -> None:
    if all(work.masks is None for work in works):
        return
    packed, row = np.full((len(logits), -(-logits.shape[1] // 8)), 0xFF, np.uint8), 0
    for work in works:
        rows = packed[row : (row := row + len(work.drafts) + 1)]
        if work.masks is not None:
            rows[len(work.masks) :] = 0
            for own, mask in zip(rows, work.masks, strict=False):
                own[:] = mask[: len(own)]
    bits = upload([1 << bit for bit in range(8)], logits.device, np.uint8)
    refused = upload(~packed, logits.device, np.uint8)[..., None] & bits
    logits.masked_fill_(refused.flatten(1)[:, : logits.shape[1]].bool(), -torch.inf)


def _draw(logits: Tensor, settings: list[tuple[Sampling, float]]) -> Tensor:
    """Sample each row by its inverse CDF, or give -1 if rounding finds no token.

    The largest logit of a row is zero. The filters apply in vLLM's order: min-p, top-k, top-p.
    """
    size = logits.shape[-1]
    values = [
        (each.temperature, each.min_p, min(each.top_k, size) or size, each.top_p, uniform)
        for each, uniform in settings
    ]
    columns = upload(values, logits.device, np.float64)[:, :, None]
    temperature, min_p, top_k, top_p, uniform = columns.unbind(dim=1)
    weights = (logits / temperature.float()).exp_()

    if any(each.min_p or each.top_k or each.top_p < 1 for each, _ in settings):
        ranked = _largest(weights, max(row[2] for row in values))
        rank = torch.arange(ranked.shape[-1], device=logits.device)
        kept = ranked * ((rank < top_k) & (ranked >= min_p.float()))
        mass = kept.cumsum(dim=-1, dtype=torch.float64)
        last = torch.searchsorted(mass, top_p * mass[:, -1:]).clamp_(max=ranked.shape[-1] - 1)
        weights *= weights >= ranked.gather(1, last)

    # A cumulative sum over the vocabulary is slow, so choose a run of tokens, and then one of them.
    runs = functional.pad(weights, (0, -size % _SUMMED_TOGETHER))
    runs = runs.view(len(weights), -1, _SUMMED_TOGETHER)
    run, within = _invert(runs.sum(dim=-1), uniform)
    chosen = runs.take_along_dim(run[..., None], dim=1)[:, 0]
    token, _ = _invert(chosen, within)
    return torch.where(chosen.gather(1, token) > 0, run * _SUMMED_TOGETHER + token, -1)[:, 0]


def _invert(weights: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """The column at which a row's cumulative weight reaches `uniform`, and how far into it."""
    mass = weights.cumsum(dim=-1, dtype=torch.float64)
    target = uniform * mass[:, -1:]
    column = torch.searchsorted(mass, target, right=True).clamp_(max=weights.shape[-1] - 1)
    return column, 1 + (target - mass.gather(1, column)) / weights.gather(1, column)


def _largest(weights: Tensor, count: int) -> Tensor:
    if weights.is_cpu and count > 256:  # numpy sorts bare values many times faster
        return torch.from_numpy(-np.sort(-weights.numpy())[:, :count])
    return weights.topk(count).values

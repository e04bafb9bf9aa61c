"""From options to a warm engine, with a cache that fits the machine."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from engine_adapter.errors import StartupError
from engine_adapter.hosted.drafting import costs
from engine_adapter.hosted.drafting.draft_model import DraftModel
from engine_adapter.hosted.drafting.lookup import Guesser
from engine_adapter.hosted.drafting.speculator import DEFAULT_DRAFTS, Speculator
from engine_adapter.hosted.engine import StepLoop
from engine_adapter.hosted.grammar.compiler import Compiler
from engine_adapter.hosted.model import loading
from engine_adapter.hosted.model.batch import MAX_DRAFTS
from engine_adapter.hosted.model.model import Model
from engine_adapter.hosted.options import EngineOptions

_LEAST_TOKENS = 16
_GPU_WORKSPACE = 3 << 30  # for activations, logits and the sampler


@dataclass(frozen=True, slots=True)
class Hosted:
    """All that serving needs."""

    engine: StepLoop
    compiler: Compiler
    eos: frozenset[int]


@contextmanager
def start(options: EngineOptions) -> Iterator[Hosted]:
    draft_name = _check(options)
    device = loading.choose_device(options.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for every new shape
    dtype = loading.choose_dtype(options.dtype, device)
    checkpoints = [loading.open_checkpoint(name) for name in (options.model, draft_name) if name]
    target, size = checkpoints[0], checkpoints[0].vocabulary_size
    if draft_name and not _same_vocabulary(*checkpoints):
        raise StartupError(
            f"the draft model {draft_name} does not share {target.name}'s vocabulary"
        )

    with closing(Compiler(target.folder / "tokenizer.json", size)) as compiler:
        with loading.explained(f"cannot start {target.name} on {device}"):
            models = [
                Model(loading.load_network(each, device, dtype), size) for each in checkpoints
            ]
            engine = assemble(models, Guesser(target.tokenizer), options)
        yield Hosted(engine, compiler, target.eos)


def assemble(models: list[Model], guesser: Guesser, options: EngineOptions) -> StepLoop:
    """An engine on the first model. A second one drafts for it."""
    step_tokens = 256 if models[0].device.type == "cpu" else 2048
    tokens, seats = _cache_size(models, options.kv_tokens)
    caches = [model.allocate(tokens, seats) for model in models]
    timings = [costs.measure(model, cache) for model, cache in zip(models, caches, strict=True)]
    drafter = None
    if options.speculate != "off" and options.draft_tokens != 0:
        second = DraftModel(models[1], caches[1], timings[1], step_tokens) if models[1:] else None
        drafter = Speculator(guesser, timings[0], options.draft_tokens or DEFAULT_DRAFTS, second)
    return StepLoop(models[0], caches[0], drafter, step_tokens)


def _check(options: EngineOptions) -> str | None:
    """Refuse bad options, and return the draft model's name if there is one."""
    mode, _, name = options.speculate.partition("=")
    if options.speculate not in ("ngram", "off") and not (mode == "draft" and name):
        raise StartupError(
            f"--speculate must be ngram, off or draft=MODEL, not {options.speculate!r}"
        )
    if not 0 <= (options.draft_tokens or 0) <= MAX_DRAFTS:
        raise StartupError(f"--draft-tokens must be from 0 to {MAX_DRAFTS}")
    if options.kv_tokens is not None and options.kv_tokens < _LEAST_TOKENS:
        raise StartupError(f"--kv-tokens must be at least {_LEAST_TOKENS}")
    if not options.model:
        raise StartupError("name a model: a Hub id or a folder")
    return name or None


def _same_vocabulary(target: loading.ModelFiles, draft: loading.ModelFiles) -> bool:
    """Markers may have other names: a wrong guess at one is only a rejected draft."""
    ours, theirs = (each.tokenizer.get_vocab(with_added_tokens=False) for each in (target, draft))
    rows = draft.config.get("text_config", draft.config).get("vocab_size", draft.vocabulary_size)
    return ours == theirs and rows >= target.vocabulary_size


def _cache_size(models: list[Model], asked: int | None) -> tuple[int, int]:
    """How many tokens and how many sequences the caches hold."""
    device = models[0].device
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(device)[0]
        budget, seats = max(free * 9 // 10 - _GPU_WORKSPACE, free // 4), 256
    else:
        free = _free_host_memory()
        budget, seats = free // 4, 64  # the host's memory is everyone's
    per_token = sum(model.footprint.token for model in models)
    if per_seat := sum(model.footprint.seat for model in models):
        seats = max(1, min(seats, budget // 3 // per_seat))
    tokens = asked or min(
        (budget - seats * per_seat) // per_token, seats * models[0].context_length
    )
    if asked and (needed := asked * per_token + seats * per_seat) > free:
        raise StartupError(
            f"--kv-tokens {asked} needs {needed >> 20:,} MiB, and {free >> 20:,} MiB is free"
        )
    if tokens < _LEAST_TOKENS:
        raise StartupError("the model leaves no memory for a cache; use a smaller one")
    return tokens, seats


def _free_host_memory() -> int:
    free: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # there is no cgroup, or it has no limit
        group = Path("/sys/fs/cgroup")
        usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        free = min(free, int((group / "memory.max").read_text()) - int(usage["anon"]))
    return free

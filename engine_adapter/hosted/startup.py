"""Starts the engine: loads the model, sizes the cache for the machine, and warms both up."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import torch
from tokenizers import Tokenizer

from engine_adapter.errors import StartupError
from engine_adapter.hosted.drafting.costs import Costs, measure
from engine_adapter.hosted.drafting.draft_model import DraftModel
from engine_adapter.hosted.drafting.heads import eagle, mtp
from engine_adapter.hosted.drafting.heads.head import Head, HeadSource
from engine_adapter.hosted.drafting.lookup import Guesser
from engine_adapter.hosted.drafting.source import DraftSource
from engine_adapter.hosted.drafting.speculator import DEFAULT_DRAFTS, Speculator
from engine_adapter.hosted.engine import StepLoop
from engine_adapter.hosted.grammar.compiler import Compiler
from engine_adapter.hosted.model import devices, graphs, loading
from engine_adapter.hosted.model.batch import MAX_DRAFTS, MAX_STEP_TOKENS
from engine_adapter.hosted.model.layers.operations import PORTABLE
from engine_adapter.hosted.model.model import Model
from engine_adapter.hosted.model.parity import checked_model
from engine_adapter.hosted.model.runner import Runner
from engine_adapter.hosted.options import EngineOptions
from engine_adapter.hosted.scheduling.cache import Cache

log = logging.getLogger("burstgate.engine")

_LEAST_TOKENS = 16
_GPU_WORKSPACE = 3 << 30  # for activations, graphs, logits and the sampler
_HEAD_READS = 4  # a head is one layer, so it may read this many times a step's tokens


@dataclass(frozen=True, slots=True)
class Hosted:
    """A started engine, and what its HTTP routes need besides."""

    engine: StepLoop
    compiler: Compiler
    tokenizer: Tokenizer
    eos: frozenset[int]


@dataclass(frozen=True, slots=True)
class DraftNetwork:
    """A draft model or head that has been checked against the model, but not yet loaded."""

    weights: int
    load: Callable[[Model], Model | Head | None]


_NO_NETWORK = DraftNetwork(0, lambda model: None)


@contextmanager
def start(options: EngineOptions) -> Iterator[Hosted]:
    _check(options)
    device = devices.choose_device(options.device)
    if device.type == "cuda":
        with loading.explained(f"cannot use {device}"):
            torch.cuda.set_device(device)
            torch.ones(1, device=device).item()  # this fails on a card too old for torch's kernels
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN would plan each new shape
    dtype = devices.choose_dtype(options.dtype, device)
    int8 = devices.wants_int8(options.quantize, device, dtype)
    files = loading.open_model(options.model, options.revision)
    weights, packed = loading.count_weights(files, device, dtype)
    drafting = open_draft_network(options.speculate, files, device, dtype)
    if options.draft_tokens == 0:
        drafting = _NO_NETWORK
    devices.check_fit(files.name, weights + drafting.weights, packed, device, dtype)

    with closing(Compiler(files.folder / "tokenizer.json", files.vocabulary_size)) as compiler:
        with loading.explained(f"cannot start {files.name} on {device}"):
            model = checked_model(
                loading.load_network(files, device, dtype), files.vocabulary_size, int8
            )
            network = drafting.load(model)
            gc.collect(1)  # free what loading left, since free memory sizes the cache
            engine = assemble(model, network, Guesser(files.tokenizer), options)
        log.info("%s runs on %s, %s.", files.name, devices.describe(device), summary(engine))
        yield Hosted(engine, compiler, files.tokenizer, files.eos)


def assemble(
    model: Model, drafting: Model | Head | None, guesser: Guesser, options: EngineOptions
) -> StepLoop:
    """Build the step loop around a loaded model, and its draft model or head if it has one."""
    step_tokens = 256 if model.device.type == "cpu" else MAX_STEP_TOKENS
    tokens, state_slots, spare = _cache_size(
        [model, drafting] if drafting else [model], options.kv_tokens
    )
    cache = model.allocate(tokens, state_slots, spare)
    source: DraftSource | None = None
    if isinstance(drafting, Head):
        drafting.attach(cache)
        source = HeadSource(drafting, cache, _warm(drafting, cache), _HEAD_READS * step_tokens)
    elif drafting:
        own = drafting.allocate(tokens, state_slots)
        source = DraftModel(drafting, own, _warm(drafting, own), step_tokens)
    costs, drafter = _warm(model, cache), None
    if options.speculate != "off" and options.draft_tokens != 0:
        drafter = Speculator(guesser, costs, options.draft_tokens or DEFAULT_DRAFTS, source)
    return StepLoop(model, cache, drafter, step_tokens)


def summary(engine: StepLoop) -> str:
    """The engine's precision, kernels, graphs and cache size, for the log."""
    model, cache = engine.model, engine.cache
    attention = "portable attention" if model.kernels is PORTABLE else "Triton's paged attention"
    replays = f"CUDA graphs of up to {max(model.graphs)} tokens" if model.graphs else "no graphs"
    precision = str(model.geometry.dtype).removeprefix("torch.") + " on int8 weights" * model.int8
    return f"in {precision}, with {attention}, {replays} and a cache of {cache.capacity:,} tokens"


def _warm(runner: Runner, cache: Cache) -> Costs:
    graphs.capture(runner, cache)
    return measure(runner, cache)


def _check(options: EngineOptions) -> None:
    if not 0 <= (options.draft_tokens or 0) <= MAX_DRAFTS:
        raise StartupError(f"--draft-tokens must be from 0 to {MAX_DRAFTS}")
    if options.kv_tokens is not None and options.kv_tokens < _LEAST_TOKENS:
        raise StartupError(f"--kv-tokens must be at least {_LEAST_TOKENS}")
    if not options.model:
        raise StartupError("name a model: a Hub id or a folder")


def open_draft_network(
    speculate: str, target: loading.ModelFiles, device: torch.device, dtype: torch.dtype
) -> DraftNetwork:
    match speculate.split("=", 1):
        case ["ngram" | "off"]:
            return _NO_NETWORK
        case ["mtp"]:
            mtp.check_mtp(target)
            weights, _ = loading.count_weights(target, device, dtype)
            layer = weights // target.text_config["num_hidden_layers"]
            return DraftNetwork(layer, lambda model: Head(mtp.load_mtp(target, model), model))
        case ["eagle", name] if name:
            config = eagle.open_eagle(name, target)
            size = eagle.count_weights(config)
            return DraftNetwork(size, lambda model: Head(eagle.load_eagle(config, model), model))
        case ["draft", name] if name:
            if eagle.is_head(loading.read_config(name, loading.fetch(name, ["config.json"]))):
                raise StartupError(f"{name} is a head, so use --speculate eagle={name}")
            files = loading.open_model(name)
            if not _same_vocabulary(target, files):
                raise StartupError(
                    f"the draft model {name} does not share {target.name}'s vocabulary"
                )

            def load(model: Model) -> Model:
                network = loading.load_network(files, device, dtype)
                return checked_model(network, target.vocabulary_size, model.int8)

            weights, packed = loading.count_weights(files, device, dtype)
            return DraftNetwork(weights + packed // dtype.itemsize, load)
    raise StartupError(
        f"--speculate must be ngram, off, draft=MODEL, eagle=HEAD or mtp, not {speculate!r}"
    )


def _same_vocabulary(target: loading.ModelFiles, draft: loading.ModelFiles) -> bool:
    """Added tokens are not compared, since a wrong one is only a rejected draft."""
    ours, theirs = (each.tokenizer.get_vocab(with_added_tokens=False) for each in (target, draft))
    rows = draft.text_config.get("vocab_size", draft.vocabulary_size)
    return ours == theirs and rows >= target.vocabulary_size


def _cache_size(models: list[Runner], asked: int | None) -> tuple[int, int, int]:
    """The cache's size in tokens, its state slots for sequences, and its slots for snapshots."""
    free = devices.free_memory(device := models[0].device)
    if device.type == "cuda":
        budget, state_slots = max(free * 9 // 10 - _GPU_WORKSPACE, free // 4), 256
    else:
        budget, state_slots = free // 4, 64  # leave most of the host's memory to others
    per_token = sum(model.footprint.token for model in models)
    spare = 0
    if per_slot := sum(model.footprint.state_slot for model in models):
        state_slots = max(1, min(state_slots, budget // 4 // per_slot))
        spare = min(2 * state_slots, budget // 12 // per_slot)
    for_slots = (state_slots + spare) * per_slot
    tokens = asked or min((budget - for_slots) // per_token, state_slots * models[0].context_length)
    if asked and (needed := asked * per_token + for_slots) > free:
        raise StartupError(
            f"--kv-tokens {asked} needs {needed >> 20:,} MiB, and {free >> 20:,} MiB is free"
        )
    if tokens < _LEAST_TOKENS:
        raise StartupError("the model leaves no memory for a cache; use a smaller one")
    return tokens, state_slots, spare

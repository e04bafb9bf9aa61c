"""The hosted engine on a GPU: `python -m benchmarks.engine_gpu [SHAPE...]`. Without one, it ends.

The models have published shapes and random weights, in bfloat16 or for gpt-oss's experts in MXFP4.
Such a model writes noise, which shows what a step costs, and what drafting costs when it cannot
help. A bias that makes it repeat itself shows the most that drafting can give.

A step cannot be faster than reading once the weights, experts, cache and recurrent state that it
uses. That is the bandwidth limit, at the rate of a large copy on the same card. The benchmark exits
with 1 if a target is missed.
"""

import gc
import logging
import os
import random
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch
import transformers
from safetensors.torch import save_file
from torch.profiler import ProfilerActivity, profile

from engine_adapter.hosted import startup
from engine_adapter.hosted.drafting.heads import eagle, mtp
from engine_adapter.hosted.drafting.heads.head import Head
from engine_adapter.hosted.drafting.lookup import Guesser
from engine_adapter.hosted.model import devices, loading
from engine_adapter.hosted.model.layers.linear import Linear
from engine_adapter.hosted.model.layers.stand_ins import DeltaNet, Experts
from engine_adapter.hosted.model.model import Model
from engine_adapter.hosted.options import EngineOptions
from gateway.models.checkpoint import load_checkpoint
from parsers.conversation import Requirements
from parsers.position import Position
from parsers.registry import turn_grammar
from tests.engine_adapter.hosted import heads, networks, rig
from tests.support import checkpoints

SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}  # Qwen3's own
ROUNDS = 3
WORDS = 2000  # that the model is held to where drafts are timed, so that its text has matches
LEAST_WITH_TOOLS, LEAST_WITH_DRAFTS = 0.9, 0.95
WRITE_FILE = {
    "name": "write_file",
    "strict": True,
    "parameters": {
        "type": "object",
        "properties": {"path": {"type": "string"}, "content": {"type": "string"}},
        "required": ["path", "content"],
        "additionalProperties": False,
    },
}


@dataclass(frozen=True)
class Shape:
    architecture: str
    format: str
    carried: str  # the model in TINY_MODELS that has its vocabulary, on a host with no network
    context: int
    targets: tuple[int, int]  # tokens/s on an H100, for one stream and for a crowd


SHAPES = {
    "gpt-oss-20b": Shape("gpt_oss", "harmony", "gpt_oss", 8000, (280, 3000)),
    "Qwen3.5-9B": Shape("qwen3_5_text", "qwen3_xml", "qwen3_5_text", 8000, (140, 2200)),
    "Qwen3-30B-A3B": Shape("qwen3_moe", "qwen3", "qwen3_moe", 2000, (200, 1100)),
    "Qwen3-8B": Shape("qwen3", "qwen3", "qwen3_moe", 8000, (125, 1200)),
}


@dataclass(frozen=True)
class Sizes:
    steps: int = 24  # that are timed, in each round
    crowd: int = 32
    longest: int = 30000


class Bench:
    """An engine, timed by the wall clock around whole steps: scheduling and sampling count."""

    def __init__(self, shape, device, sizes):
        self.sizes, self.dice = sizes, random.Random(0)
        carried = os.environ.get("TINY_MODELS")
        folder = Path(carried, shape.carried) if carried else checkpoints.folder(shape.format)
        files = loading.open_model(str(folder))
        network = networks.large_network(device, shape.architecture, files.vocabulary_size)
        # A token's own embedding then decides its experts. Otherwise all would choose the same few.
        network.get_input_embeddings().weight.normal_(std=100)
        model = Model(network, files.vocabulary_size)
        context = min(shape.context, sizes.longest)
        options = EngineOptions("random", kv_tokens=sizes.crowd * (context + 600))
        self.engine = startup.assemble(
            model, _random_head(model), Guesser(files.tokenizer), options
        )
        self.speculator = self.engine.drafter
        self.head, self.speculator._source = self.speculator._source, None

        spelt = ((token, files.tokenizer.decode([token])) for token in range(300, 10 * WORDS))
        self.words = [token for token, text in spelt if text.strip().isalpha()][:WORDS]
        # A token with two quotes could open and close a string, and so end a call before its time.
        quoted = (at for text, at in files.tokenizer.get_vocab().items() if text.count('"') > 1)
        self.wordy = dict.fromkeys(self.words, 100) | dict.fromkeys(quoted, -100)
        self.prompts = [self.dice.choices(self.words, k=context) for _ in range(sizes.crowd)]
        demand = Requirements([{"type": "function", "function": WRITE_FILE}], "required")
        vocabulary = load_checkpoint(str(folder)).vocabulary
        tag = turn_grammar(shape.format, vocabulary, demand, Position.ANSWER)
        self.grammar = rig.compiled(tag, files.tokenizer, model.vocabulary_size)

    def decoding(self, streams, drafter=None, then=None, **options):
        """Tokens per second once every prompt has been read, and what `then` finds after that."""
        engine, rates = self.engine, []
        engine.drafter, options = drafter, SAMPLING | {"stops": ()} | options
        room = engine.max_length - len(self.prompts[0])
        outcomes = [rig.submit(engine, each, room, **options) for each in self.prompts[:streams]]
        while min(len(outcome.bursts) for outcome in outcomes) < self.sizes.steps:
            engine.step()
        for _ in range(ROUNDS):
            began, before = time.perf_counter(), engine.totals.generated_tokens
            for _ in range(self.sizes.steps):
                engine.step()
            rates.append((engine.totals.generated_tokens - before) / (time.perf_counter() - began))
        found = then and then()
        endings = {each.error or each.finish for each in outcomes}
        assert endings == {None}, endings
        assert not engine.totals.preemptions
        for outcome in outcomes:
            engine.cancel(outcome.sequence)
        rig.drain(engine)
        return (median(rates), found) if then else median(rates)

    def bytes_and_launches(self):
        """What one step reads, and how many kernels it runs."""
        engine, model = self.engine, self.engine.model
        with profile(
            activities=[ProfilerActivity.CUDA if model.graphs else ProfilerActivity.CPU]
        ) as trace:
            engine.step()
        launches = sum(event.device_type.name == "CUDA" for event in trace.events())

        read, layers = [], list(model.network.modules())
        for sequence in engine.scheduler.running:
            length = len(sequence.tokens)
            seen = sum(min(window or length, length) for window in model._windows.values())
            read.append(seen * model.geometry.token_bytes)
            for each in (layer.weights for layer in layers if isinstance(layer, DeltaNet)):
                read.append(2 * each.heads * each.key_width * each.width * 4)  # and written
        read += [layer.weight.numel() * 2 for layer in layers if isinstance(layer, Linear)]

        def counting(layer, hidden):
            scores, mixture = Experts.scores(layer, hidden), layer.mixture
            share = len(scores.topk(mixture.top).indices.unique()) / scores.shape[1]
            read.append(share * (mixture.widen.nbytes + mixture.narrow.nbytes))
            return scores

        experts = [layer for layer in layers if isinstance(layer, Experts)]
        for layer in experts:
            layer.scores = lambda hidden, layer=layer: counting(layer, hidden)
        graphs, model.graphs = model.graphs, {}
        engine.step()
        model.graphs = graphs
        for layer in experts:
            del layer.scores
        return sum(read), launches

    def reading(self):
        """Seconds to the first token of the longest prompt."""
        self.engine.drafter, prompt = None, self.dice.choices(self.words, k=self.sizes.longest)
        began = time.perf_counter()
        assert rig.generate(self.engine, prompt, 1).finish
        return time.perf_counter() - began


def _random_head(model):
    """Qwen3.5's MTP layer, or for dense Qwen3 an EAGLE-3 head. It is never right."""
    config = model.config
    files = loading.ModelFiles("", None, Path(), config.to_dict(), None, model.vocabulary_size, ())
    if config.model_type == "qwen3_5_text":
        one = type(config)(
            **files.config | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
        )
        one.vocab_size, width = 1, config.hidden_size
        with model.device:
            decoder = transformers.AutoModel.from_config(one, dtype=model.geometry.dtype)
            entry = {name: type(decoder.norm)(width) for name in ("embedding_norm", "state_norm")}
            entry["projection"] = torch.nn.Linear(2 * width, width, False, dtype=decoder.dtype)
        return Head(mtp.Mtp(decoder, entry, model), model)
    if config.model_type != "qwen3":
        return None
    with tempfile.TemporaryDirectory() as name:
        weights, _ = heads.eagle("original", config, Path(name))
        save_file(weights, Path(name, "model.safetensors"))
        heads.edit_config(Path(name), **heads.TAPS)
        return Head(eagle.load_eagle(eagle.open_eagle(name, files), model), model)


def bandwidth(device):
    """Bytes read and written per second in a large copy."""
    source = torch.rand(1 << (22 if device == "cpu" else 29), device=device)
    target, seconds = source.clone(), []
    for _ in range(5):
        target[-1].item()
        began = time.perf_counter()
        for _ in range(10):
            target.copy_(source)
        target[-1].item()
        seconds.append((time.perf_counter() - began) / 10)
    return 2 * source.nbytes / median(seconds)


def time_shape(name, bench, speed):
    """Prints its figures, and returns the targets that it missed."""
    missed, wordy = [], {"logit_bias": bench.wordy}
    print(f"\n{name} runs {startup.summary(bench.engine)}.")
    for streams, target in zip((1, bench.sizes.crowd), SHAPES[name].targets, strict=True):
        rate, (read, launches) = bench.decoding(streams, then=bench.bytes_and_launches)
        plain = bench.decoding(streams, **wordy)
        tools = bench.decoding(streams, grammar=bench.grammar, **wordy) / plain
        drafts = bench.decoding(streams, bench.speculator, **wordy) / plain
        penalty = bench.decoding(streams, presence_penalty=1.5) / rate
        print(
            f"  {streams} at once: {rate:,.0f} tokens/s in {launches} launches, "
            f"{rate / streams * read / speed:.2f} of the limit for {read / 1e9:.1f} GB. Times "
            f"{tools:.2f} under a strict tool, {drafts:.2f} with drafts on noise "
            f"and {penalty:.2f} with a penalty."
        )
        shortfalls = rate < target, tools < LEAST_WITH_TOOLS, drafts < LEAST_WITH_DRAFTS
        for what, short in zip(("rate", "strict tools", "drafts"), shortfalls, strict=True):
            missed += [f"{name}'s {what} with {streams} at once"] * short
        if streams == 1:
            repeating = bench.decoding(1, bench.speculator, logit_bias={7: 100})
            print(f"  Repeating itself, with drafts: {repeating:,.0f} tokens/s.")
        if streams == 1 and bench.head:
            drafting = bench.decoding(1, heads.Insistent(bench.head, 3))
            print(f"  A step with three drafts from a head takes {rate / drafting:.2f} plain ones.")
    print(f"  A prompt of {bench.sizes.longest:,} tokens: {bench.reading():.2f} s.")
    return missed


def run(device, sizes, names):
    transformers.logging.set_verbosity_error()
    speed, missed = bandwidth(device), []
    print(f"A large copy moves {speed / 1e12:.2f} TB/s.")
    for name in names:
        gc.collect()
        torch.cuda.empty_cache()  # or the weights are cut from the last cache, and pin all of it
        try:
            missed += time_shape(name, Bench(SHAPES[name], device, sizes), speed)
        except (torch.OutOfMemoryError, startup.StartupError) as error:
            print(f"\n{name} does not fit this card: {str(error).splitlines()[0]}")
            missed.append(f"{name} did not run")
    return missed


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(SHAPES):
        sys.exit(f"There is no shape {min(unknown)!r}. They are {', '.join(SHAPES)}.")
    if not torch.cuda.is_available():
        print("Skipped: torch sees no GPU.")
        sys.exit()
    logging.basicConfig()
    torch.backends.cuda.enable_cudnn_sdp(False)  # as the engine does
    print(f"{devices.describe(torch.device('cuda'))}, torch {torch.__version__}")
    if missed := run("cuda", Sizes(), sys.argv[1:] or SHAPES):
        sys.exit(f"missed: {'; '.join(missed)}")

"""The hosted engine on a GPU: `python -m benchmarks.engine_gpu`. Without one it says so, and ends.

The models have published shapes and random weights in bfloat16, so nothing is downloaded. Such a
model writes noise, which shows what a step costs, and what drafting costs when it cannot help. A
bias that makes it repeat itself, and a grammar that forces its text, show the most that drafting
can give. Real text lies between.

A step cannot be faster than reading the weights and the cache once. That is the bandwidth limit,
at the rate of a large copy on the same card. It exits 1 if a share of that limit is missed.
"""

import gc
import logging
import random
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import torch
import transformers
from safetensors.torch import save_file

from engine_adapter.hosted import startup
from engine_adapter.hosted.drafting.heads import eagle
from engine_adapter.hosted.drafting.heads.head import Head
from engine_adapter.hosted.drafting.lookup import Guesser
from engine_adapter.hosted.model import devices, loading
from engine_adapter.hosted.model.model import Model
from engine_adapter.hosted.options import EngineOptions
from tests.engine_adapter.hosted import heads, networks, rig

SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}  # Qwen3's own
SHAPES = {"Qwen3-8B": "qwen3", "Qwen3.5-9B": "qwen3_5_text", "gpt-oss-20b": "gpt_oss"}
LEAST_ALONE, LEAST_IN_A_CROWD = 0.65, 0.5  # shares of the bandwidth limit, for Qwen3-8B
ROUNDS = 3


@dataclass(frozen=True)
class Sizes:
    steps: int = 64  # that are timed, in each round
    prompt: int = 128
    crowd: int = 32
    context: int = 8000
    longest: int = 30000


class Bench:
    """An engine, timed by the wall clock around whole steps: scheduling and sampling count."""

    def __init__(self, network, sizes, with_head=False):
        self.sizes, self.dice = sizes, random.Random(0)
        unread = network.get_input_embeddings().weight.nbytes  # but for one row
        self.weight_bytes = sum(each.nbytes for each in network.parameters()) - unread
        model = Model(network)
        options = EngineOptions("random", kv_tokens=sizes.crowd * (sizes.context + 600))
        head = _random_head(model) if with_head else None
        self.engine = startup.assemble(model, head, Guesser(rig.tokenizer()), options)
        self.speculator, self.engine.drafter = self.engine.drafter, None

    def decoding(self, streams, prompt, drafter=None, **options):
        """Tokens per second once every prompt has been read, and the bytes that a step reads."""
        engine, rates = self.engine, []
        engine.drafter, room = drafter, engine.max_length - prompt
        outcomes = [self._submit(prompt, room, **options) for _ in range(streams)]
        while not all(outcome.bursts for outcome in outcomes):
            engine.step()
        tokens = sum(len(outcome.sequence.tokens) for outcome in outcomes)
        for _ in range(ROUNDS):
            began, before = time.perf_counter(), engine.totals.generated_tokens
            for _ in range(self.sizes.steps):
                engine.step()
            rates.append((engine.totals.generated_tokens - before) / (time.perf_counter() - began))
        assert not any(each.error or each.finish for each in outcomes)
        assert not engine.totals.preemptions
        for outcome in outcomes:
            engine.cancel(outcome.sequence)
        rig.drain(engine)
        cache = tokens * engine.model.footprint.token  # at the start, so it flatters nothing
        return median(rates), self.weight_bytes + cache

    def reading(self):
        """Seconds to the first token of the longest prompt."""
        seconds, self.engine.drafter = [], None
        for _ in range(2):  # the first warms up
            began, outcome = time.perf_counter(), self._submit(self.sizes.longest, 1)
            rig.drain(self.engine)
            assert outcome.finish
            seconds.append(time.perf_counter() - began)
        return seconds[-1]

    def _submit(self, length, room, **options):
        prompt = self.dice.choices(range(self.engine.model.vocabulary_size), k=length)
        return rig.submit(self.engine, prompt, room, stops=(), **SAMPLING, **options)


def _random_head(model):
    """EAGLE-3, with the published heads' 32,000 tokens. It is never right."""
    size = model.vocabulary_size
    files = loading.ModelFiles("", None, Path(), model.config.to_dict(), None, size, frozenset())
    with tempfile.TemporaryDirectory() as name:
        weights, _ = heads.eagle("original", model.config, Path(name))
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


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def time_shapes(device, sizes):
    """Prints a table, and returns the targets that were missed."""
    speed, missed = bandwidth(device), []
    print(f"\nA large copy moves {speed / 1e12:.2f} TB/s.\n")
    crowd = f"{sizes.crowd} streams at {sizes.context:,} tokens"
    row("Shape", "One stream", crowd, f"A prompt of {sizes.longest:,}", "Runs")
    row(*["---"] * 5)
    for name, architecture in SHAPES.items():
        gc.collect()
        torch.cuda.empty_cache()  # or the weights are cut from the last cache, and pin all of it
        try:
            # The others' steps are many times slower, and the whole has to end in a few minutes.
            own = sizes if architecture == "qwen3" else replace(sizes, steps=sizes.steps // 8 + 1)
            bench = Bench(networks.large_network(device, architecture), own)
        except (torch.OutOfMemoryError, startup.StartupError) as error:
            row(name, f"It does not fit this card: {str(error).splitlines()[0]}")
            missed += [f"{name} did not run"] * (architecture == "qwen3")
            continue
        cells = []
        for streams, prompt, least in (
            (1, sizes.prompt, LEAST_ALONE),
            (sizes.crowd, sizes.context, LEAST_IN_A_CROWD),
        ):
            rate, read = bench.decoding(streams, prompt)
            cells.append(f"{rate:,.0f} tokens/s")
            if architecture == "qwen3":  # the others read only some of their weights or cache
                cells[-1] += f", {(share := rate / streams * read / speed):.2f} of the limit"
                missed += [f"{streams} at once"] * (share < least)
        row(name, *cells, f"{bench.reading():.2f} s", startup.summary(bench.engine))
        del bench
    return missed


def time_drafts(device, sizes):
    network = networks.large_network(device)
    prompt = torch.randint(network.config.vocab_size, (1, sizes.prompt), device=device)
    for _ in range(2):  # the peer goes first, because the engine rebuilds the network's layers
        began = time.perf_counter()
        network.generate(prompt, do_sample=True, max_new_tokens=sizes.steps, **SAMPLING).tolist()
    print(
        f"\ntransformers' `generate`: {sizes.steps / (time.perf_counter() - began):.0f} tokens/s.\n"
    )

    bench = Bench(network, sizes, with_head=True)
    length = 20 * ROUNDS * sizes.steps + 20
    text = "".join(bench.dice.choices("abcdefghij", k=length))
    forced = rig.grammar(rig.text(text), size=network.config.vocab_size)
    row("One stream, tokens/s", "Speculating", "No speculation", "Ratio")
    row(*["---"] * 4)
    for name, prompt, options in (
        ("Noise", sizes.prompt, {}),
        ("Repetition", sizes.prompt, {"logit_bias": {7: 100}}),
        (f"Repetition, after {sizes.longest:,} tokens", sizes.longest, {"logit_bias": {7: 100}}),
        ("Forced text", sizes.prompt, {"grammar": forced}),
    ):
        on, off = (
            bench.decoding(1, prompt, each, **options)[0] for each in (bench.speculator, None)
        )
        row(name, f"{on:,.0f}", f"{off:,.0f}", f"{on / off:.2f}")
    insistent = heads.Insistent(bench.speculator._source, 3)
    on, off = (bench.decoding(1, sizes.prompt, each)[0] for each in (insistent, None))
    print(f"\nA step with three drafts from a head takes {off / on:.2f} times a plain one.")


def run(device, sizes):
    transformers.logging.set_verbosity_error()
    time_drafts(device, sizes)
    return time_shapes(device, sizes)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("Skipped: torch sees no GPU.")
        sys.exit()
    logging.basicConfig()
    torch.backends.cuda.enable_cudnn_sdp(False)  # as the engine does
    print(f"{devices.describe(torch.device('cuda'))}, torch {torch.__version__}")
    if missed := run("cuda", Sizes()):
        sys.exit(f"missed: {'; '.join(missed)}")

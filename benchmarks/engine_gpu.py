"""The hosted engine on a GPU: `python -m benchmarks.engine_gpu`. Without one it says so, and ends.

The model has Qwen3-8B's shape and random weights in bfloat16, so nothing is downloaded, and 24 GB
of GPU memory is enough. Such a model writes noise, which shows what drafting costs when it cannot
help. A bias that makes it repeat itself, and a grammar that forces its text, show the most that
drafting can give. Real text lies between.
"""

import random
import time
from statistics import median

import torch

from engine_adapter.hosted.drafting.lookup import Guesser
from engine_adapter.hosted.model.model import Model
from engine_adapter.hosted.options import EngineOptions
from engine_adapter.hosted.startup import assemble
from tests.engine_adapter.hosted import networks, rig

SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}  # Qwen3's own


def run(device, tokens=128, prompt=128, crowd=64, rounds=3):
    dice, network = random.Random(0), networks.large_network(device)
    size = network.config.vocab_size
    forced = rig.grammar(rig.text("".join(dice.choices("abcdefghij", k=tokens))), size=size)
    # name: requests at once, tokens in, tokens out, and what else the requests say
    workloads = {
        "Noise, alone": (1, prompt, tokens, {}),
        "Noise, 8 at once": (8, prompt, tokens, {}),
        f"Noise, {crowd} at once": (crowd, prompt, tokens, {}),
        "Repetition, alone": (1, prompt, tokens, {"logit_bias": {7: 100}}),
        "Forced text, alone": (1, prompt, tokens, {"grammar": forced}),
        f"Prompts of {16 * prompt:,}, 4 at once": (4, 16 * prompt, 1, {}),
    }

    def rate(generate, count, length, output, options):
        """Tokens written per second, or tokens read if only one is written."""
        seconds = []
        for _ in range(rounds + 1):  # the first warms up
            prompts = [dice.choices(range(size), k=length) for _ in range(count)]
            began = time.perf_counter()
            generate(prompts, output, **options)
            seconds.append(time.perf_counter() - began)
        return count * (output if output > 1 else length) / median(seconds[1:])

    def peer(prompts, output):
        batch = torch.tensor(prompts, device=device)
        network.generate(batch, do_sample=True, max_new_tokens=output, **SAMPLING).tolist()

    def hosted(prompts, output, **options):
        outcomes = [
            rig.submit(engine, each, output, stops=(), **SAMPLING, **options) for each in prompts
        ]
        rig.drain(engine)
        assert all(len(outcome.tokens) == output for outcome in outcomes)

    # The peer goes first, because the engine rebuilds the network's layers.
    peers = {name: f"{rate(peer, *work):,.0f}" for name, work in workloads.items() if not work[-1]}
    options = EngineOptions("random", kv_tokens=(crowd + 1) * 256)
    engine = assemble([Model(network)], Guesser(rig.tokenizer()), options)
    speculator = engine.drafter
    print("| Tokens per second | Speculating | No speculation | Ratio | `generate` |")
    print("| --- " * 5 + "|")
    for name, work in workloads.items():
        engine.drafter = speculator
        on = rate(hosted, *work)
        engine.drafter = None
        off = rate(hosted, *work)
        print(f"| {name} | {on:,.0f} | {off:,.0f} | {on / off:.2f} | {peers.get(name, '–')} |")
    print(f"\nAttention: {'flash, on the pages' if engine.model.flash else 'gathered'}")


if __name__ == "__main__":
    if torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
        run("cuda")
    else:
        print("Skipped: torch sees no GPU.")

"""The hosted engine's precisions on a CPU: `python -m benchmarks.engine_precision [MODEL]`.

Each engine runs by itself, with no drafts, and decodes one stream greedily. Agreement is how often
the likeliest token is float32's, at each position of the answers that float32 wrote. llama.cpp
joins in once `benchmarks/build_llama_cpp.sh` has built it, and `make test-models` has installed the
libraries that its converter needs. The benchmark exits with 1 if a target is missed.
"""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import torch
import transformers

from engine_adapter.hosted import startup
from engine_adapter.hosted.model import loading
from engine_adapter.hosted.model.batch import BLOCK_SIZE, Piece
from engine_adapter.hosted.options import EngineOptions
from gateway.models.checkpoint import load_checkpoint
from parsers.conversation import Conversation, Message
from tests.engine_adapter import servers
from tests.engine_adapter.hosted import rig
from tests.support.checkpoints import SMOLLM3
from tests.support.packages import cached
from tests.support.service import Service

NATIVE = servers.INSTALLED / "llama.cpp-native"
# Each has its options, and the least speed beside float32.
PRECISIONS = {
    "float32": ({"dtype": "float32"}, 0),
    "default": ({}, 2),
    "int8": ({"quantize": "int8"}, 3.5),
}
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Tell a short story about a lighthouse keeper.",
    "A train covers 210 km in 1.5 hours. How far does it go in 4 hours? Show each step.",
    "Explique en français comment on fait du pain.",
    "Describe three planets as a JSON array of objects.",
    "What are the trade-offs between TCP and UDP?",
    "Draft a polite email that moves a meeting to Friday.",
]
ANSWER, TIMED = 64, 32  # tokens


def step_seconds(engine, prompt):
    outcome, seconds = rig.submit(engine, prompt, 1 + TIMED, stops=()), []
    while not outcome.bursts:
        engine.step()
    while not outcome.finish:
        began = time.perf_counter()
        engine.step()
        seconds.append(time.perf_counter() - began)
    return median(seconds)


def likeliest(engine, prompt, answer):
    text = prompt + answer[:-1]
    piece = Piece(text, 0, len(text), range(1, 2 + len(text) // BLOCK_SIZE), 0, len(answer))
    return engine.model.forward([piece]).argmax(dim=-1)


def hosted(model, prompts):
    """For each precision: tokens per second, and its agreement with the first."""
    answers = None
    for name, (options, _) in PRECISIONS.items():
        chosen = EngineOptions(model, device="cpu", speculate="off", kv_tokens=4096, **options)
        with startup.start(chosen) as started:
            engine = started.engine
            rate = 1 / step_seconds(engine, prompts[0])
            if answers is None:
                outcomes = [rig.submit(engine, prompt, ANSWER, stops=()) for prompt in prompts]
                rig.drain(engine)
                answers = [outcome.tokens for outcome in outcomes]
            found = torch.stack(
                [likeliest(engine, *each) for each in zip(prompts, answers, strict=True)]
            )
        del engine, started
        yield name, rate, (found == torch.tensor(answers)).float().mean().item()


def llama_cpp(model, kind, prompt):
    """Tokens per second by its own count, which leaves the prompt out."""

    def convert(into):
        converter = servers.installed("vllm/bin/python"), NATIVE / "source/convert_hf_to_gguf.py"
        folder = loading.open_model(model).weights()
        options = "--outtype", kind, "--outfile", into / "model.gguf"
        subprocess.run([*converter, folder, *options], check=True, capture_output=True)

    path = cached(f"engines/gguf/{Path(model).name}-{kind}", convert) / "model.gguf"
    flags = "-m", path, "-c", 4096, "-t", torch.get_num_threads(), "--offline"
    with Service(*flags, program=[NATIVE / "build/bin/llama-server"], ready="/health") as service:
        body = {"prompt": prompt, "temperature": 0, "n_predict": TIMED, "ignore_eos": True}
        replies = [service.http.post("/completion", json=body, timeout=600) for _ in range(2)]
    return max(reply.json()["timings"]["predicted_per_second"] for reply in replies)


def main(model=SMOLLM3):
    transformers.logging.disable_progress_bar()
    writer = load_checkpoint(model).prompts
    asked = (Conversation([Message("user", each)], thinking=False) for each in QUESTIONS)
    prompts, missed, base = [writer.write(each).tokens for each in asked], [], None
    print("| Engine | Tokens/s | × float32 | Agreement |\n|---|---|---|---|")
    for name, rate, agreement in hosted(model, prompts):
        base = base or rate
        print(f"| {name} | {rate:.1f} | {rate / base:.2f} | {agreement:.3f} |", flush=True)
        missed += [name] * (rate / base < PRECISIONS[name][1])
    for kind in ("bf16", "q8_0") if (NATIVE / "build/bin/llama-server").exists() else ():
        rate = llama_cpp(model, kind, prompts[0])
        print(f"| llama.cpp, {kind.upper()} | {rate:.1f} | {rate / base:.2f} | – |", flush=True)
    if missed:
        sys.exit(f"missed: {', '.join(missed)}")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The hosted engine beside its peers: `python -m benchmarks.engine`.

All run SmolLM2-135M in float32, greedily, taking turns at each batch, because a machine's speed
drifts. Each figure and each ratio is a median over the batches. It exits 1 if a target is
missed. The engine with a draft head joins in once `benchmarks.train_head` has trained one, and
llama.cpp once `tests/engine_adapter/install_engines.sh` has installed it.
"""

import argparse
import json
import logging
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median

import numpy as np
import torch
import transformers
from transformers.generation.streamers import BaseStreamer

from benchmarks.engine_workloads import HEAD, TOOLS, Workloads
from gateway.models.checkpoint import load_checkpoint
from tests.engine_adapter import models, servers
from tests.support.checkpoints import SMALL_MODEL
from tests.support.service import Service

ON, HEADED, OFF, GENERATE = "N-grams", "With a head", "No speculation", "`generate`"
# workload: the least speed beside no speculation, and beside `generate`
TARGETS = {
    "Copy-heavy": (2, 0),
    "Strict tool calls": (2, 0),
    "Prose, alone": (0.95, 1),
    "Prose, 8 at once": (0.95, 1),
    "Mixed, 16 at once": (0.95, 0),
}
LEAST_WITH_A_HEAD = {"Prose, alone": 1.25}
MIXED, MOST_DELAY = "Mixed, 16 at once", 1.2


@dataclass
class Timing:
    rate: float  # tokens per second, prefill included
    delay: float  # the 99th percentile of seconds to the first token


class Server:
    """A rival behind HTTP. `run` gives each job's count of tokens and the time of its first."""

    def __init__(self, service):
        self.service = service

    def run(self, jobs):
        with ThreadPoolExecutor(len(jobs)) as pool:
            return list(pool.map(self._one, jobs))

    def _one(self, job):
        count, first = 0, None
        path, body = self.request(job)
        with self.service.http.stream("POST", path, json=body, timeout=600) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    first = first or time.perf_counter()
                    count = self.count(count, json.loads(line[6:]))
        return count, first


class Hosted(Server):
    def request(self, job):
        params = {"temperature": 0, "max_tokens": job.tokens, "ignore_eos": not job.grammar}
        if job.grammar:
            params["structured_outputs"] = {"structural_tag": job.grammar}
        body = {"token_ids": job.prompt, "stream": True, "sampling_params": params}
        return "/inference/v1/generate", body

    def count(self, before, event):
        return before + len(event["choices"][0]["token_ids"])

    def totals(self):
        names = ("forward_seconds", "step_seconds", "accepted_tokens", "drafted_tokens")
        return np.array([self.service.metric(f"burstgate_engine_{name}_total") for name in names])


class LlamaCpp(Server):
    """It takes no structural tag, so a call is held to the nearest JSON schema instead."""

    def request(self, job):
        body = {"prompt": job.prompt, "stream": True, "temperature": 0, "n_predict": job.tokens}
        if not job.grammar:
            return "/completion", body | {"ignore_eos": True}
        calls = [
            {
                "type": "object",
                "properties": {"name": {"const": each["name"]}, "arguments": each["parameters"]},
                "required": ["name", "arguments"],
            }
            for each in (tool["function"] for tool in TOOLS)
        ]
        return "/completion", body | {"json_schema": {"anyOf": calls}}

    def count(self, before, event):
        return event["tokens_predicted"]


class Generate(BaseStreamer):
    def __init__(self):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype="float32")

    def run(self, jobs):
        if jobs[0].grammar:
            return None
        width, tokens = max(len(job.prompt) for job in jobs), jobs[0].tokens
        padded = torch.tensor([[-1] * (width - len(job.prompt)) + job.prompt for job in jobs])
        self.times = []
        self.model.generate(
            padded.clamp(min=0),
            attention_mask=padded >= 0,
            do_sample=False,
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            streamer=self,
        )
        return [(tokens, self.times[1])] * len(jobs)  # the first thing streamed is the prompt

    def put(self, value):
        self.times.append(time.perf_counter())

    def end(self):
        pass


class ContinuousBatching(Generate):
    def run(self, jobs):
        if jobs[0].grammar:
            return None
        outputs = self.model.generate_batch(
            [job.prompt for job in jobs],
            transformers.GenerationConfig(
                do_sample=False, max_new_tokens=jobs[0].tokens, eos_token_id=-1
            ),
            # Every size is given, or it would keep those that suit its first, lone request.
            transformers.ContinuousBatchingConfig(
                page_size=32,
                num_blocks=128,
                max_batch_tokens=256,
                max_requests_per_batch=16,
                max_blocks_per_request=32,
            ),
            progress_bar=False,
            record_timestamps=True,
            warmup=False,
            persistent_manager=True,
        )
        return [(len(each.generated_tokens), each.timestamps[0]) for each in outputs.values()]


def timed(rival, jobs):
    began = time.perf_counter()
    if (results := rival.run(jobs)) is None:
        return None
    seconds = time.perf_counter() - began
    counts, firsts = zip(*results, strict=True)
    assert jobs[0].grammar or list(counts) == [job.tokens for job in jobs]
    return Timing(sum(counts) / seconds, np.percentile(firsts, 99) - began)


def start_rivals(stack, peers):
    rivals = {}
    modes = {ON: "ngram", HEADED: f"eagle={HEAD}", OFF: "off"}
    if not (HEAD / "model.safetensors").exists():
        print("There is no head to time. Run python -m benchmarks.train_head.", file=sys.stderr)
        del modes[HEADED]
    for name, mode in modes.items():
        flags = "--device", "cpu", "--dtype", "float32", "--speculate", mode
        service = Service("engine", SMALL_MODEL, *flags, ready="/health")
        rivals[name] = Hosted(stack.enter_context(service))
    if not peers:
        return rivals
    rivals[GENERATE] = Generate()
    rivals["Continuous batching"] = batching = ContinuousBatching()
    stack.callback(batching.model.destroy_cached_continuous_batching_manager)
    if (program := servers.INSTALLED / "llama.cpp/bin/llama-server").exists():
        flags = "-m", servers.gguf(models.small()), "-c", 32768, "-np", 16, "--offline"
        service = Service(*flags, "-t", torch.get_num_threads(), program=[program], ready="/health")
        rivals["llama.cpp"] = LlamaCpp(stack.enter_context(service))
    return rivals


def race(rivals, rounds):
    workloads = Workloads(load_checkpoint(SMALL_MODEL))
    warming = workloads.round(0)
    for rival in rivals.values():  # which also compiles the grammar and caches the tools' prompt
        for name in ("Prose, alone", "Strict tool calls"):
            timed(rival, warming[name][0])

    timings, totals = defaultdict(list), defaultdict(int)
    own = [name for name in rivals if isinstance(rivals[name], Hosted)]
    for number in range(1, rounds + 1):
        print(f"round {number} of {rounds}", file=sys.stderr)
        # The peers are slower, and no ratio to them is close, so they sit some rounds out.
        peers = list(rivals)[len(own) :] if number <= (rounds + 2) // 3 else []
        for workload, batches in workloads.round(number).items():
            before = {name: rivals[name].totals() for name in own}
            for jobs in batches:
                first = len(timings[workload, ON]) % len(own)
                for name in own[first:] + own[:first] + peers:
                    if timing := timed(rivals[name], jobs):
                        timings[workload, name].append(timing)
            for name in own:
                totals[workload, name] += rivals[name].totals() - before[name]
    return timings, totals


def report(names, timings, totals):
    """Print the tables, and return the targets that were missed."""

    def ratio(workload, name, rival, field):
        pairs = zip(timings[workload, name], timings[workload, rival], strict=False)
        return median(getattr(ours, field) / getattr(theirs, field) for ours, theirs in pairs)

    def cells(workload, field, form):
        figures = ([getattr(each, field) for each in timings[workload, name]] for name in names)
        return [form.format(median(values)) if values else "–" for values in figures]

    def row(*values):
        print("|", " | ".join(values), "|")

    missed = []
    row("Tokens per second", *names)
    row(*["---"] * (len(names) + 1))
    for workload in TARGETS:
        row(workload, *cells(workload, "rate", "{:.0f}"))
    row("Mixed: p99 to first token", *cells(MIXED, "delay", "{:.2f} s"))
    for name in [name for name in names if name in (ON, HEADED)]:
        print()
        row(name, "× no speculation", "Target", "Drafts accepted", "Forward pass in a step")
        row(*["---"] * 5)
        for workload, (least, least_to_generate) in TARGETS.items():
            least = LEAST_WITH_A_HEAD.get(workload, least) if name == HEADED else least
            forward, step, accepted, drafted = totals[workload, name]
            gain = ratio(workload, name, OFF, "rate")
            share = f"{accepted:.0f} of {drafted:.0f}"
            row(workload, f"{gain:.2f}", f"≥ {least}", share, f"{forward / step:.0%}")
            compared = least_to_generate and GENERATE in names
            if gain < least or (compared and ratio(workload, name, GENERATE, "rate") < 1):
                missed.append(f"{workload} ({name})")
        delay = ratio(MIXED, name, OFF, "delay")
        row("Mixed: p99 to first token", f"{delay:.2f}", f"≤ {MOST_DELAY}", "", "")
        missed += [f"time to first token ({name})"] * bool(delay > MOST_DELAY)
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    with ExitStack() as stack:
        rivals = start_rivals(stack, options.peers)
        missed = report(list(rivals), *race(rivals, options.rounds))
    if missed:
        sys.exit(f"missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()

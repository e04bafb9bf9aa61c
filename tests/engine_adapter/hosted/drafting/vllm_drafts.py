"""Run by vLLM's own Python: writes down what it drafts at each step of greedy requests.

Importing vLLM takes most of the time, so that is done once, and each model runs in a fork.
"""

import json
import multiprocessing
import sys
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.v1.spec_decode.llm_base_proposer import SpecDecodeBaseProposer


def record(model, speculation, prompts, count):
    steps, propose = [], SpecDecodeBaseProposer.propose

    def noting(self, *arguments, **named):
        row = named["token_indices_to_sample"]
        last = int(named["target_positions"][..., -1 if row is None else int(row[0])])
        drafts = propose(self, *arguments, **named)
        # The model has read up to `last`, and has drawn one token more.
        steps.append((last + 2, drafts[0].tolist()))
        return drafts

    SpecDecodeBaseProposer.propose = noting
    engine = LLM(
        model,
        speculative_config=speculation | {"num_speculative_tokens": 3},
        skip_tokenizer_init=True,
        dtype="float32",
        enforce_eager=True,
        max_model_len=256,
        max_num_batched_tokens=256,
        max_num_seqs=1,
        kv_cache_memory_bytes=64 << 20,
    )
    found = []
    for prompt in prompts:
        steps.clear()
        settings = SamplingParams(
            temperature=0, max_tokens=count, ignore_eos=True, detokenize=False
        )
        [result] = engine.generate({"prompt_token_ids": prompt}, settings)
        found.append({"tokens": result.outputs[0].token_ids, "steps": [*steps]})
    Path(model).with_name("vllm.json").write_text(json.dumps(found))


if __name__ == "__main__":
    for job in json.load(sys.stdin):
        fork = multiprocessing.get_context("fork").Process(target=record, args=job)
        fork.start()
        fork.join()

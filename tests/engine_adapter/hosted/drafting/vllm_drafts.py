"""Run by vLLM's own Python: writes down what it drafts at each step of one greedy request."""

import json
import sys
from pathlib import Path


def main(model, speculation, prompt, output):
    from vllm import LLM, SamplingParams
    from vllm.v1.spec_decode.llm_base_proposer import SpecDecodeBaseProposer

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
        speculative_config=json.loads(speculation) | {"num_speculative_tokens": 3},
        skip_tokenizer_init=True,
        dtype="float32",
        enforce_eager=True,
        max_model_len=256,
        kv_cache_memory_bytes=64 << 20,
    )
    steps.clear()
    settings = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, detokenize=False)
    [result] = engine.generate({"prompt_token_ids": json.loads(prompt)}, settings)
    Path(output).write_text(json.dumps({"tokens": result.outputs[0].token_ids, "steps": steps}))


if __name__ == "__main__":
    main(*sys.argv[1:])

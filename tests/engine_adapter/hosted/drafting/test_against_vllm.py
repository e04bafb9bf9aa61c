"""A head drafts the chains that vLLM drafts from the same weights.

Qwen3.5's layer is missing, because vLLM for the CPU does not run it.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.engine_adapter import servers
from tests.engine_adapter.hosted import heads, rig

pytestmark = pytest.mark.engines

PROMPT = [7 * at % 90 for at in range(21)]
DENSE = {"hidden_size": 64, "head_dim": 32, "tie_word_embeddings": False}
# vLLM's kernel for latent attention takes only the published sizes.
LATENT = {"hidden_size": 64, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}
LATENT |= {"qk_nope_head_dim": 128, "v_head_dim": 128, "moe_intermediate_size": 32}
LATENT |= {"initializer_range": 0.08, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}


class Noting(heads.Insistent):
    def __init__(self, source):
        super().__init__(source, 3)
        self.chains = {}

    def propose(self, limits, load):
        for sequence, chain in super().propose(limits, load).items():
            self.chains[len(sequence.tokens)] = chain
        return {}


@pytest.mark.parametrize("kind", [*heads.EAGLES, "deepseek mtp"])
def test_the_chains_are_vllms(kind, tmp_path):
    if kind in heads.MTPS:
        built, speculation = heads.build(kind, tmp_path, **LATENT), {"method": "mtp"}
    else:
        built = heads.build(kind, tmp_path, **DENSE)
        speculation = {"method": "eagle3", "model": str(tmp_path / "head")}
        speculation["parallel_drafting"] = kind.startswith("peagle")
    script, output = Path(__file__).with_name("vllm_drafts.py"), tmp_path / "drafts.json"
    arguments = built.model, json.dumps(speculation), json.dumps(PROMPT), output
    done = subprocess.run(
        [servers.installed("vllm/bin/python"), "-P", script, *arguments],
        env=os.environ | servers.VLLM_ENVIRONMENT,
        capture_output=True,
        text=True,
    )
    assert output.exists(), done.stdout[-3000:] + done.stderr[-3000:]
    theirs = json.loads(output.read_text())

    engine = built.engine(Noting)
    assert rig.generate(engine, PROMPT, 24, stops=()).tokens[:20] == theirs["tokens"]
    assert len(theirs["steps"]) >= 12
    assert [[at, engine.drafter.chains[at]] for at, _ in theirs["steps"]] == theirs["steps"]

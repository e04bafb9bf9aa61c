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

KINDS = [*heads.EAGLES, "deepseek mtp"]
DENSE = {"hidden_size": 64, "head_dim": 32, "tie_word_embeddings": False}
# vLLM's kernel for latent attention takes only the published sizes.
LATENT = {"hidden_size": 64, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}
LATENT |= {"qk_nope_head_dim": 128, "v_head_dim": 128, "moe_intermediate_size": 32}
LATENT |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
# The published RoPE too. With the plain one, vLLM for the CPU parts from transformers in a prompt.
YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
YARN |= {
    "rope_theta": 1e4,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
LATENT |= {"rope_parameters": YARN, "max_position_embeddings": 163840}
PROMPTS, COUNT = [[7 * at % 90 for at in range(21)], [5, 3, 8, 1]], 12


class Noting(heads.Insistent):
    def __init__(self, source):
        super().__init__(source, 3)
        self.chains = {}

    def propose(self, limits, load):
        for sequence, chain in super().propose(limits, load).items():
            self.chains[len(sequence.tokens)] = chain
        return {}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The head of each kind, and vLLM's log. What vLLM drafted lies beside each model."""
    built, jobs = {}, []
    for kind in KINDS:
        folder = tmp_path_factory.mktemp("head")
        built[kind] = heads.build(kind, folder, **LATENT if kind in heads.MTPS else DENSE)
        speculation = {"method": "eagle3", "model": str(folder / "head")}
        speculation["parallel_drafting"] = kind.startswith("peagle")
        speculation = {"method": "mtp"} if kind in heads.MTPS else speculation
        jobs.append((str(built[kind].model), speculation, PROMPTS, COUNT))
    done = subprocess.run(
        [servers.installed("vllm/bin/python"), "-P", Path(__file__).with_name("vllm_drafts.py")],
        env=os.environ | servers.VLLM_ENVIRONMENT,
        input=json.dumps(jobs),
        capture_output=True,
        text=True,
    )
    return built, done.stderr


@pytest.mark.parametrize("kind", KINDS)
def test_the_chains_are_vllms(recorded, kind):
    built, log = recorded[0][kind], recorded[1]
    output = built.model.with_name("vllm.json")
    assert output.exists(), log[-4000:]
    engine, compared = built.engine(Noting), 0
    for prompt, theirs in zip(PROMPTS, json.loads(output.read_text()), strict=True):
        assert rig.generate(engine, prompt, COUNT + 4, stops=()).tokens[:COUNT] == theirs["tokens"]
        assert [[at, engine.drafter.chains[at]] for at, _ in theirs["steps"]] == theirs["steps"]
        compared += len(theirs["steps"])
    assert compared >= 12

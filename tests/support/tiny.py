"""Tiny models of the real architectures that know a few transcripts by heart.

Each has its format's real vocabulary and template, and is trained under the gateway's own prompts
until greedy decoding gives every turn below. A model is trained again when those prompts change.
The turns quote their questions, so that n-gram drafts are accepted and the engine sends bursts.
"""

import functools
import hashlib
import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path

from gateway.models.checkpoint import load_checkpoint
from parsers.conversation import Conversation, Message, PastCall
from parsers.position import Position
from tests.support import checkpoints, turns

ARCHITECTURES = {
    "qwen3": "qwen3",
    "qwen3_xml": "qwen3_5_text",
    "harmony": "gpt_oss",
    "deepseek_v3_1": "deepseek_v3",
}
FORMATS = tuple(ARCHITECTURES)


@dataclass(frozen=True)
class Lesson:
    """What a model does when it is asked `question` with thinking on."""

    question: str
    reasoning: str
    answer: str


OTTER = Lesson(
    question="Say after me: the otter 🦦 swims from Tromsø to 鹿児島 and back again.",
    reasoning="They want to hear that the otter 🦦 swims from Tromsø to 鹿児島 and back again.",
    answer="Gladly: the otter 🦦 swims from Tromsø to 鹿児島 and back again. 🫧",
)

# Asked with TOOLS. It reasons and makes CALL, and then answers once it has RESULT.
FORECAST = Lesson(
    question="What is the weather in Tromsø 🦦 today, in celsius?",
    reasoning="I need the weather in Tromsø 🦦 today, in celsius.",
    answer="It is minus three degrees with light snow in the evening.",
)
TOOLS = turns.TOOLS[:1]
CALL = turns.WEATHER
RESULT = "minus three degrees with light snow in the evening"
SECOND_THOUGHT = "The tool says minus three degrees with light snow in the evening."

# It stops inside its reasoning, and gives the answer only if the reasoning is closed for it.
RIDDLE = Lesson(
    question="What has keys but opens no locks, and has pedals but goes nowhere?",
    reasoning="It has keys but opens no locks, and has pedals but goes nowhere. Hmm.",
    answer="A piano has keys but opens no locks.",
)

_MOST_STEPS = 1500
_WORST_LOSS = 0.05  # of any one token, so that no rounding can change what is decoded
# Rounding can also change which expert is chosen. A model that runs in bfloat16 is trained with
# several times that much noise before its routers, until some passes in a row are good.
_ROUTED_IN_BFLOAT16 = ("gpt_oss", "qwen3_moe")
_NOISE, _GOOD_PASSES = 0.03, 5

_EXPERT_MATRICES = ("experts.gate_up_proj", "experts.down_proj")
_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by their codes; the fourth bit is the sign


@functools.cache
def trained(format: str, architecture: str | None = None) -> Path:
    """A whole checkpoint folder, weights included. Do not write to it."""
    examples, architecture = _examples(format), architecture or ARCHITECTURES[format]
    recipe = json.dumps(examples).encode() + Path(__file__).read_bytes()
    name = f"tiny/{architecture}-{hashlib.sha256(recipe).hexdigest()[:12]}"
    return checkpoints.cached(name, lambda into: build(format, examples, into, architecture))


def trained_in_mxfp4() -> Path:
    """The gpt-oss model, with its experts packed as the published ones are."""
    source = trained("harmony")

    def pack(into):
        from safetensors.torch import load_file, save_file

        shutil.copytree(source, into, dirs_exist_ok=True)
        weights = load_file(source / "model.safetensors")
        for name in [name for name in weights if name.endswith(_EXPERT_MATRICES)]:
            codes, exponents, _ = _to_mxfp4(weights.pop(name))
            weights[f"{name}_blocks"] = codes[..., 0::2] | codes[..., 1::2] << 4
            weights[f"{name}_scales"] = (exponents + 127).byte()
        save_file(weights, into / "model.safetensors", {"format": "pt"})
        kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router"]
        kept += ["model.embed_tokens", "lm_head"]
        config = json.loads((source / "config.json").read_bytes())
        config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
        (into / "config.json").write_text(json.dumps(config, indent=2))

    return checkpoints.cached(f"tiny/{source.name}-mxfp4", pack)


def _examples(format):
    """Pairs of what the model is given and what it has to write, as tokens."""
    checkpoint = load_checkpoint(str(checkpoints.folder(format)))
    encode = checkpoint.vocabulary.encode

    def prompt(lesson, *later, tools=()):
        messages = [Message("user", lesson.question), *later]
        return checkpoint.prompts.write(Conversation(messages, tools, thinking=True))

    name, arguments = CALL
    call = PastCall("a", name, json.dumps(arguments, ensure_ascii=False))
    called = Message("assistant", reasoning=FORECAST.reasoning, calls=(call,))
    informed = prompt(FORECAST, called, Message("tool", RESULT, call_id="a"), tools=TOOLS)
    conclusion = turns.turn(format, SECOND_THOUGHT, FORECAST.answer)
    if informed.position is Position.ANSWER:
        conclusion = encode(turns.answer(format, FORECAST.answer))
    stuck = turns.stops_in_reasoning(format, RIDDLE.reasoning)
    helped = prompt(RIDDLE).tokens + stuck[:-1] + encode(turns.closer(format))
    return [
        (prompt(OTTER).tokens, turns.turn(format, OTTER.reasoning, OTTER.answer)),
        (prompt(FORECAST, tools=TOOLS).tokens, turns.turn(format, FORECAST.reasoning, "", [CALL])),
        (informed.tokens, conclusion),
        (prompt(RIDDLE).tokens, stuck),
        (helped, encode(turns.answer(format, RIDDLE.answer))),
    ]


def build(format, examples, into, architecture=None):
    import torch
    from transformers import AutoModelForCausalLM

    from tests.engine_adapter.hosted.networks import configuration

    architecture = architecture or ARCHITECTURES[format]

    def network(size):
        shape = {"initializer_range": 0.1, "tie_word_embeddings": False, "sliding_window": 32}
        if format != "harmony":
            del shape["sliding_window"]
        config = configuration(architecture, size, **shape)
        return AutoModelForCausalLM.from_config(config)

    # Training on the few hundred tokens that occur is far cheaper than on the whole vocabulary.
    used = sorted({token for given, written in examples for token in given + written})
    place = {token: at for at, token in enumerate(used)}
    size = len(checkpoints.vocabulary(format))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        narrow, wide = network(len(used)), network(size)
        narrowed = [[[place[token] for token in part] for part in each] for each in examples]
        _train(narrow, narrowed, size)

    weights = narrow.state_dict()
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        rows = torch.zeros(size, weights[name].shape[1])
        weights[name] = rows.index_copy(0, torch.tensor(used), weights[name])
    wide.load_state_dict(weights)
    wide.save_pretrained(into)
    for path in checkpoints.folder(format).iterdir():
        if path.name != "config.json":
            shutil.copy(path, into)


def _train(network, examples, size):
    import torch

    def add_noise(_, inputs):
        return inputs[0] * (1 + _NOISE * torch.randn_like(inputs[0]))

    if network.config.model_type not in _ROUTED_IN_BFLOAT16:
        return _memorise(network, examples, size)
    for layer in network.model.layers:
        layer.mlp.register_forward_pre_hook(add_noise)
    if network.config.model_type == "gpt_oss":
        # The experts stay at values that MXFP4 holds exactly, so one training serves both forms.
        for name, weight in network.named_parameters():
            if name.endswith(_EXPERT_MATRICES):
                weight.requires_grad_(False).copy_(_to_mxfp4(weight)[2])
    return _memorise(network, examples, size, _GOOD_PASSES)


def _to_mxfp4(weight):
    """Codes in blocks of 32 inputs, each block's power of two, and the weights that those mean."""
    import torch

    blocks, values = weight.transpose(1, 2).unflatten(2, (-1, 32)), torch.tensor(_FP4)
    exponents = (blocks.abs().amax(-1, keepdim=True) / _FP4[-1]).log2().ceil()
    nearest = ((blocks.abs() / 2**exponents)[..., None] - values).abs().argmin(-1)
    rounded = (blocks.sign() * values[nearest] * 2**exponents).flatten(2).transpose(1, 2)
    return (nearest + 8 * (blocks < 0)).byte().contiguous(), exponents[..., 0].contiguous(), rounded


def _memorise(network, examples, size, good_passes=1):
    import torch
    from torch.nn.functional import cross_entropy, pad

    def losses(given, written):
        tokens = torch.tensor([given + written[:-1]])
        logits = network(tokens, logits_to_keep=len(written), use_cache=False).logits[0]
        # The unused tokens will all have a logit of zero. One more class stands for their sum.
        logits = pad(logits, (0, 1), value=math.log(size))
        return cross_entropy(logits, torch.tensor(written), reduction="none")

    optimiser = torch.optim.Adam(network.parameters(), lr=0.02, betas=(0.9, 0.95))
    streak = 0
    for _ in range(_MOST_STEPS):
        loss = torch.cat([losses(*example) for example in examples])
        streak = streak + 1 if loss.max() < _WORST_LOSS else 0
        if streak == good_passes:
            return
        optimiser.zero_grad()
        loss.mean().backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step()
    raise AssertionError(f"after {_MOST_STEPS} steps a token's loss is still {loss.max():.2f}")

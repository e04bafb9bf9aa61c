"""Checkpoints that vLLM, SGLang and llama.cpp can run on a CPU. Each is built once."""

import hashlib
import json
import shutil

import numpy
from huggingface_hub import snapshot_download

from tests.support import checkpoints, ggufs, tiny, turns, vocabularies

HEAD_SIZE = 32  # the smallest that vLLM's CPU attention takes
WIDTH = 32

# Every value is bounded, so that a model which knows nothing still gets to the end of a call.
BOUNDED_TOOLS = [
    turns.tool("get_weather", city={"type": "string", "enum": ["Tromsø 🦦", "鹿児島"]}),
    turns.tool("set_alarm", hour={"type": "integer", "enum": [6, 7]}, loud={"type": "boolean"}),
]
for _tool in BOUNDED_TOOLS:  # an open schema takes any key, and a random model never stops
    _tool["function"]["parameters"]["additionalProperties"] = False
_WORDS = " rain snow wind cloud fog sun"


def small():
    def download(into):
        files = ["*.json", "merges.txt", "model.safetensors"]
        snapshot_download(checkpoints.SMALL_MODEL, local_dir=into, allow_patterns=files)

    return checkpoints.cached(f"engines/models/{checkpoints.SMALL_MODEL}", download)


def reasoner():
    """The tiny Qwen3 that knows its lessons, with heads twice as wide and the same logits."""
    source = tiny.trained("qwen3")

    def widen(into):
        import torch
        from safetensors.torch import load_file, save_file

        shutil.copytree(source, into, dirs_exist_ok=True)
        config = json.loads((source / "config.json").read_text())
        assert 2 * config["head_dim"] == HEAD_SIZE
        (into / "config.json").write_text(json.dumps(config | {"head_dim": HEAD_SIZE}))
        weights = load_file(source / "model.safetensors")
        for name, weight in weights.items():
            if ".self_attn." in name:
                # A zero after each coordinate leaves every one of them at its rotary frequency.
                axis = 1 if "o_proj" in name else 0
                wide = torch.stack([weight, 0 * weight], axis + 1).flatten(axis, axis + 1)
                # Each of the two norms grows by √2, and attention's own scale shrinks by √2.
                weights[name] = wide / 2**0.5 if "k_norm" in name else wide
        save_file(weights, into / "model.safetensors", {"format": "pt"})

    return checkpoints.cached(f"engines/models/wide-{source.name}", widen)


def _wandering_logits(format):
    vocabulary = checkpoints.vocabulary(format)
    generation = json.loads((checkpoints.folder(format) / "generation_config.json").read_text())
    stops = generation["eos_token_id"]
    calls = [("get_weather", {"city": "Tromsø 🦦"}), ("set_alarm", {"hour": 6, "loud": True})]
    syntax = {*turns.turn(format, "", "", calls), *turns.turn(format, "", "{}")}
    markers = syntax & set(vocabulary.markers.values())
    logits = numpy.full(len(vocabulary), -30.0, numpy.float32)
    logits[list(syntax)] = -6
    logits[[*markers, *stops, *vocabulary.encode(_WORDS)]] = 0
    return logits, stops[0]


def wanderer(format):
    """A model with this format's vocabulary that draws every token from one fixed distribution.

    It likes markers and stop tokens as much as words, wherever it is, so only a grammar can make
    a turn of what it writes. It declares a single stop token, as gpt-oss did when it was released.
    """

    def build(into):
        import torch

        logits, stop = _wandering_logits(format)
        embeddings = torch.ones(len(logits), WIDTH)
        _save_table(
            format, embeddings, embeddings * torch.tensor(logits)[:, None] / WIDTH, stop, into
        )

    return checkpoints.cached(f"engines/models/wanderer-1-{format}", build)


def wanderer_gguf(format):
    def build(into):
        fields = ggufs.fields_of(checkpoints.folder(format), ggufs.PRE_TOKENIZERS.get(format))
        ggufs.write_table(into / f"{format}.gguf", fields, _wandering_logits(format)[0])

    return checkpoints.cached(f"engines/gguf/wanderer-1-{format}", build) / f"{format}.gguf"


def reciter(format, tokens):
    """A model whose greedy answer to any prompt is `tokens`, which must all be different.

    Each token's embedding points at the next, and every other embedding points at the first.
    """
    size = len(checkpoints.vocabulary(format))
    assert len(set(tokens)) == len(tokens)

    def build(into):
        import torch

        directions = torch.randn(len(tokens), WIDTH, generator=torch.Generator().manual_seed(0))
        directions /= directions.norm(dim=1, keepdim=True)
        embeddings, head = directions[0].repeat(size, 1), torch.zeros(size, WIDTH)
        embeddings[tokens[:-1]], head[tokens] = directions[1:], directions
        _save_table(format, embeddings, head, tokens[-1], into)

    digest = hashlib.sha256(json.dumps(tokens).encode()).hexdigest()[:12]
    return checkpoints.cached(f"engines/models/reciter-{format}-{digest}", build)


def eagle(model, examples, engine):
    """An EAGLE head for `model`, as `engine` loads one. It guesses much of the examples' replies.

    Its layer does nothing. That leaves one matrix, from a token and the state before it to the
    next state, which is fitted to the examples by least squares.
    """

    def build(into):
        import torch
        from safetensors.torch import save_file
        from transformers import AutoModelForCausalLM, LlamaConfig, LlamaModel

        target = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).model
        given, wanted = [], []
        for prompt, reply in examples:
            tokens = torch.tensor(prompt + reply[:-1])
            with torch.no_grad():
                states = target(tokens[None]).last_hidden_state[0]
                pairs = torch.cat([target.embed_tokens(tokens[1:]), states[:-1]], 1)
            given.append(pairs[len(prompt) - 1 :])
            wanted.append(states[len(prompt) :])
        fitted = torch.linalg.lstsq(torch.cat(given), torch.cat(wanted), driver="gelsd").solution

        names = ["vocab_size", "hidden_size", "max_position_embeddings", "num_attention_heads"]
        names += ["num_key_value_heads", "head_dim"]
        shape = {name: getattr(target.config, name) for name in names}
        config = LlamaConfig(num_hidden_layers=1, intermediate_size=WIDTH, **shape)
        layers = LlamaModel(config).layers.state_dict(prefix="layers.")
        weights = {name: 0 * weight for name, weight in layers.items() if "input_lay" not in name}
        weights["fc.weight"] = fitted.T.contiguous()
        config.architectures = ["LlamaForCausalLM"]
        if engine == "sglang":
            config.architectures = ["LlamaForCausalLMEagle"]
            weights["fc.bias"] = torch.zeros(config.hidden_size)
        config.save_pretrained(into)
        save_file(weights, into / "model.safetensors", {"format": "pt"})

    digest = hashlib.sha256(json.dumps(examples).encode()).hexdigest()[:12]
    return checkpoints.cached(f"engines/models/eagle-{engine}-{model.name}-{digest}", build)


def _save_table(format, embeddings, head, stop, into):
    """A Qwen3 whose one layer does nothing, so that its logits depend on the last token alone."""
    from transformers import Qwen3Config, Qwen3ForCausalLM

    shape = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": HEAD_SIZE}
    config = Qwen3Config(vocab_size=len(head), eos_token_id=stop, **shape, **heads)
    network = Qwen3ForCausalLM(config).requires_grad_(False)
    for weight in network.model.layers.parameters():
        weight.zero_()
    network.model.embed_tokens.weight.copy_(embeddings)
    network.lm_head.weight.copy_(head)
    network.save_pretrained(into)
    for pattern in ("tokenizer*.json", "*.jinja"):
        for path in checkpoints.folder(format).glob(pattern):
            shutil.copy(path, into)
    if format == "kimi_k2":  # whose own tokenizer is code, and is not here
        (into / "tokenizer.json").write_text(vocabularies.kimi(), encoding="utf-8")
        described = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "[EOS]"}
        (into / "tokenizer_config.json").write_text(json.dumps(described))

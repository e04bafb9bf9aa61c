"""Draft heads with random weights, in the layouts that are published, and what each should draft.

Each `chain` is the head's definition written plainly, with no cache and none of the engine's code.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from engine_adapter.hosted import startup
from engine_adapter.hosted.drafting.costs import Costs
from engine_adapter.hosted.drafting.heads import eagle as eagle_module
from engine_adapter.hosted.drafting.heads.head import Head, HeadSource
from engine_adapter.hosted.drafting.heads.mtp import load_mtp
from engine_adapter.hosted.engine import StepLoop
from engine_adapter.hosted.model import graphs, loading
from engine_adapter.hosted.model.model import Model
from tests.engine_adapter.hosted import networks, rig

TAPS = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
# kind: the layout, what its config.json says, and what it says of the head's layers
EAGLES = {
    "original": ("original", {}, {}),
    "original, with options": (
        "original",
        {"eagle_config": TAPS | {"norm_before_fc": True}},
        {"attention_bias": True},
    ),
    "speculators": ("eagle3", TAPS, {}),
    "speculators, with options": (
        "eagle3",
        TAPS | {"fc_norm": True, "norm_output": True, "norm_before_residual": False},
        {"model_type": "qwen3"},
    ),
    "peagle": ("peagle", TAPS | {"mask_token_id": 3}, {"num_hidden_layers": 2}),
    "peagle, original": ("original", {"eagle_config": TAPS, "ptd_token_id": 3}, {}),
}
RARER_EAGLES = {
    "original, partly rotated": (
        "original",
        {"eagle_config": TAPS},
        {"partial_rotary_factor": 0.25, "attention_bias": True},
    ),
    "speculators, with a window": (
        "eagle3",
        TAPS,
        {"layer_types": ["sliding_attention"], "sliding_window": 12},
    ),
}
MTPS = {"qwen3_5 mtp": "qwen3_5_text", "qwen3_5_moe mtp": "qwen3_5_moe_text"}
MTPS |= {"deepseek mtp": "deepseek_v3"}
KINDS = [*EAGLES, *RARER_EAGLES, *MTPS]
MAIN_KINDS = ["speculators", "peagle", "qwen3_5 mtp", "deepseek mtp"]
NEARLY_FREE = Costs((1, 64), (0.001, 0.002))


@dataclass
class Built:
    model: Path
    speculate: str
    chain: Callable  # (tokens, count): the logits of each draft, over the model's vocabulary

    def load(self, device="cpu", dtype=torch.float32, kernels=None):
        files = loading.open_model(str(self.model))
        model = Model(loading.load_network(files, torch.device(device), dtype), kernels=kernels)
        if kernels is None:
            return model, startup.open_draft_network(
                self.speculate, files, model.device, dtype
            ).load(model)
        if self.speculate == "mtp":
            return model, Head(load_mtp(files, model), model, kernels)
        config = eagle_module.open_eagle(self.speculate.removeprefix("eagle="), files)
        return model, Head(eagle_module.load_eagle(config, model), model, kernels)

    def engine(self, drafter, kv_tokens=4096, state_slots=64, step_tokens=256, **options):
        """`drafter` is made from the head's source."""
        model, head = self.load(**options)
        head.attach(cache := model.allocate(kv_tokens, state_slots))
        for runner in (head, model) if model.device.type == "cuda" else ():
            graphs.capture(runner, cache)
        source = HeadSource(head, cache, NEARLY_FREE, step_tokens)
        return StepLoop(model, cache, drafter(source), step_tokens)


class Insistent(rig.Scripted):
    """A drafter that sends `count` of a source's guesses in every step, whether or not they pay."""

    def __init__(self, source, count=4):
        self.source, self.count, self.forget = source, count, source.forget

    def propose(self, limits, load):
        drafts = {}
        for guesses in self.source.guesses([*filter(self.source.follows, limits)], self.count):
            for sequence, guess in guesses.items():
                drafts.setdefault(sequence, []).append(guess.token)
        return drafts


def build(kind, folder, architecture="qwen3", **shape):
    if kind in MTPS:
        return mtp(MTPS[kind], folder, **shape)
    depth = {"num_hidden_layers": 8} if kind == "original" else {}  # for the default taps
    target = networks.network(architecture, **depth | shape)
    weights, chain = eagle(kind, target.config, folder / "head")
    save_file(weights, folder / "head/model.safetensors")
    publish(target, folder / "model")
    return Built(folder / "model", f"eagle={folder / 'head'}", lambda *asked: chain(target, *asked))


def publish(network, folder):
    network.save_pretrained(folder)
    rig.tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def eagle(kind, target, folder):
    """Write the head's config.json, and give its weights and its chain."""
    layout, options, changes = (EAGLES | RARER_EAGLES)[kind]
    width, size, heads = target.hidden_size, target.vocab_size, target.num_attention_heads
    layer = {
        "model_type": "llama",
        "vocab_size": size,
        "hidden_size": width,
        "intermediate_size": target.intermediate_size,
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": target.num_key_value_heads,
        "head_dim": target.head_dim,
        "max_position_embeddings": 2048,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 500.0,
        "tie_word_embeddings": False,
        **changes,
    }
    config = {"draft_vocab_size": min(size * 2 // 3, 32000), **options}
    if layout == "original":
        config |= layer | {"architectures": ["LlamaForCausalLMEagle3"]}
    else:
        proposal = {"proposal_type": "greedy", "speculative_tokens": 3}
        verifier = {"name_or_path": str(folder.with_name("model")), "architectures": []}
        config |= {
            "architectures": ["Eagle3DraftModel"],
            "speculators_model_type": layout,
            "transformer_layer_config": layer,
            "speculators_config": {"proposal_methods": [proposal], "verifier": verifier},
        }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))

    options = {
        "norm_before_residual": layout == "eagle3",
        **config.get("eagle_config", {}),
        **config,
    }
    weights = _eagle_weights(layer, options, own_embedding=layout != "original")
    saved = "midlayer." if layout == "original" else "layers.0."
    named = {name.replace("layers.0.", saved): value for name, value in weights.items()}
    return named, lambda *asked: _eagle_chain(weights, layer, options, *asked)


def _eagle_weights(layer, options, own_embedding):
    width, size, drafts = layer["hidden_size"], layer["vocab_size"], options["draft_vocab_size"]
    queries, keys = (
        layer[f"num_{n}_heads"] * layer["head_dim"] for n in ("attention", "key_value")
    )
    shapes = {"fc": (width, 3 * width), "norm": (width,), "lm_head": (drafts, width)}
    shapes["layers.0.hidden_norm"] = (width,)
    shapes |= {"embed_tokens": (size, width)} if own_embedding else {}
    shapes |= {"input_norm": (3 * width,)} if options.get("norm_before_fc") else {}
    shapes |= {f"fc_norm.{n}": (width,) for n in range(3) if options.get("fc_norm")}
    for index in range(layer["num_hidden_layers"]):
        taken = width if index else 2 * width
        own = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
        own |= {f"mlp.{name}_proj": (layer["intermediate_size"], width) for name in ("gate", "up")}
        own["mlp.down_proj"] = width, layer["intermediate_size"]
        own |= {"self_attn.q_proj": (queries, taken), "self_attn.o_proj": (width, queries)}
        own |= {f"self_attn.{name}_proj": (keys, taken) for name in "kv"}
        if layer["model_type"] == "qwen3":
            own |= {f"self_attn.{name}_norm": (layer["head_dim"],) for name in "qk"}
        shapes |= {f"layers.{index}.{name}": shape for name, shape in own.items()}

    torch.manual_seed(1)
    weights = {}
    for name, shape in shapes.items():
        noise = torch.randn(shape)
        weights[f"{name}.weight"] = 1.5 * noise / shape[1] ** 0.5 if shape[1:] else 1 + noise / 5
        if layer.get("attention_bias") and name.endswith(tuple(f"{n}_proj" for n in "qkvo")):
            weights[f"{name}.bias"] = torch.randn(shape[0]) / 5
    kept = torch.randperm(size)[:drafts].sort().values
    weights["d2t"], weights["t2d"] = (
        kept - torch.arange(drafts),
        torch.isin(torch.arange(size), kept),
    )
    if "mask_token_id" in options or "ptd_token_id" in options:
        weights["mask_hidden"] = torch.randn(1, 1, 3 * width)
    return weights


def _eagle_chain(weights, layer, options, target, tokens, count):
    def linear(name, x):
        return functional.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(name, x):
        if (gain := weights.get(f"{name}.weight")) is None:
            return x
        return gain * x / (x.square().mean(-1, keepdim=True) + layer["rms_norm_eps"]).sqrt()

    def attention(name, x):
        half = int(layer["head_dim"] * layer.get("partial_rotary_factor", 1)) // 2
        angles = torch.outer(
            torch.arange(len(x)), layer["rope_theta"] ** -(torch.arange(half) / half)
        )
        parts = []
        for letter in "qkv":
            part = linear(f"{name}.{letter}_proj", x).view(len(x), -1, layer["head_dim"])
            part = part.transpose(0, 1)
            if letter != "v":
                *pair, rest = norm(f"{name}.{letter}_norm", part).tensor_split((half, 2 * half), -1)
                turned = torch.complex(*pair) * torch.exp(1j * angles)
                part = torch.cat((turned.real, turned.imag, rest), dim=-1)
            parts.append(part)
        seen = torch.ones(len(x), len(x)).tril().triu(1 - layer.get("sliding_window", len(x)))
        mixed = functional.scaled_dot_product_attention(*parts, seen.bool(), enable_gqa=True)
        return linear(f"{name}.o_proj", mixed.transpose(0, 1).flatten(1))

    def condense(joined):
        parts = norm("input_norm", joined).chunk(3, dim=-1)
        return linear("fc", torch.cat([norm(f"fc_norm.{n}", x) for n, x in enumerate(parts)], -1))

    def run(states, following):
        embedded = weights.get("embed_tokens.weight", target.model.embed_tokens.weight)[following]
        normed = norm("layers.0.hidden_norm", states)
        x = normed if options["norm_before_residual"] else states
        for name in (f"layers.{index}" for index in range(layer["num_hidden_layers"])):
            seen = norm(f"{name}.input_layernorm", embedded if name == "layers.0" else x)
            seen = torch.cat((seen, normed), dim=-1) if name == "layers.0" else seen
            x = x + attention(f"{name}.self_attn", seen)
            y = norm(f"{name}.post_attention_layernorm", x)
            gated = functional.silu(linear(f"{name}.mlp.gate_proj", y))
            x = x + linear(f"{name}.mlp.down_proj", gated * linear(f"{name}.mlp.up_proj", y))
        logits = torch.full((len(x), layer["vocab_size"]), -torch.inf)
        logits[:, weights["t2d"]] = linear("lm_head", norm("norm", x))
        return norm("norm", x) if options.get("norm_output") else x, logits

    depth, seen = target.config.num_hidden_layers, []
    hooks = [
        module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
        for module in (*target.model.layers, target.model.norm)
    ]
    target(torch.tensor([tokens[:-1]]))
    for hook in hooks:
        hook.remove()
    taps = options.get("eagle_aux_hidden_state_layer_ids", (2, depth // 2, depth - 3))
    states = condense(torch.cat([seen[tap] for tap in taps], dim=-1))
    if "mask_hidden" not in weights:
        return _one_by_one(run, states, tokens, count)
    masks = condense(weights["mask_hidden"][0]).expand(count - 1, -1)
    mask_token = options.get("mask_token_id", options.get("ptd_token_id"))
    return run(torch.cat((states, masks)), tokens[1:] + [mask_token] * (count - 1))[1][-count:]


def _one_by_one(run, states, tokens, count):
    following, chain = tokens[1:], []
    for _ in range(count):
        own, logits = run(states, following)
        chain.append(logits[-1])
        states, following = torch.cat((states, own[-1:])), [*following, int(logits[-1].argmax())]
    return torch.stack(chain)


def mtp(architecture, folder, **shape):
    target = networks.network(architecture, **shape)
    layer = MtpLayer(architecture, **shape)
    layer.add_to(publish(target, folder / "model"), target)

    def chain(tokens, count):
        def run(states, following):
            own = layer(states, target.model.embed_tokens(torch.tensor(following)))
            return own, target.lm_head(own)

        states = target.model(torch.tensor([tokens[:-1]])).last_hidden_state[0]
        return _one_by_one(run, states, tokens, count)

    return Built(folder / "model", "mtp", chain)


class MtpLayer(torch.nn.Module):
    """One of transformers' own layers, with what goes before it."""

    def __init__(self, architecture, **shape):
        super().__init__()
        self.deepseek = architecture == "deepseek_v3"
        one = {"first_k_dense_replace": 0} if self.deepseek else {"layer_types": ["full_attention"]}
        self.donor = networks.network(
            architecture, seed=1, **shape | one | {"num_hidden_layers": 1}
        )
        width, kind = self.donor.config.hidden_size, type(self.donor.model.norm)
        self.entry = torch.nn.ModuleList([kind(width), kind(width)])
        for norm in self.entry:
            norm.weight.data += torch.randn(width) / 5
        self.entry.append(torch.nn.Linear(2 * width, width, bias=False))
        self.requires_grad_(False)

    def forward(self, states, embeddings):
        embedding_norm, state_norm, projection = self.entry
        if self.deepseek:
            embeddings = functional.pad(embeddings[1:], (0, 0, 1, 0))
        joined = projection(torch.cat((embedding_norm(embeddings), state_norm(states)), dim=-1))
        return self.donor.model(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0]

    def add_to(self, folder, target):
        """Saving gives the experts the names that they have in published files."""
        self.donor.save_pretrained(scratch := folder.with_name(f"{folder.name}-donor"))
        donated = load_file(scratch / "model.safetensors")
        donated = {name.replace("language_model.", ""): value for name, value in donated.items()}
        if self.deepseek:
            prefix = layer = f"model.layers.{target.config.num_hidden_layers}."
            names, count = (
                ("enorm", "hnorm", "eh_proj", "shared_head.norm"),
                "num_nextn_predict_layers",
            )
            copies = {"embed_tokens": target.model.embed_tokens, "shared_head.head": target.lm_head}
        else:
            prefix, layer, count, copies = "mtp.", "mtp.layers.0.", "mtp_num_hidden_layers", {}
            names = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"
        modules = dict(zip(names, (*self.entry, self.donor.model.norm), strict=True)) | copies
        weights = {f"{prefix}{name}.weight": each.weight for name, each in modules.items()}
        weights |= {
            name.replace("model.layers.0.", layer): value
            for name, value in donated.items()
            if name.startswith("model.layers.0.")
        }
        weights |= load_file(path := folder / "model.safetensors")
        save_file({n: each.detach().clone() for n, each in weights.items()}, path, {"format": "pt"})
        edit_config(folder, **{count: 1})


def reciting(folder, successors):
    """An EAGLE-3 head for the rig's model that drafts `successors[token]` after each token.

    Its embeddings are one-hot, and its attention finds the token itself and copies it out.
    """
    size, target = networks.SIZE, networks.network()
    one, none = torch.eye(size), torch.zeros(size, size)
    layer = {"model_type": "llama", "vocab_size": size, "hidden_size": size, "head_dim": 2 * size}
    layer |= {"intermediate_size": size, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = {"draft_vocab_size": size, "target_hidden_size": target.config.hidden_size, **TAPS}
    config["norm_before_residual"] = True  # which keeps the last guess from drowning the token
    table = torch.zeros(size, size)
    table[[*successors.values()], [*successors]] = 1
    weights = {"embed_tokens": one, "lm_head": table, "norm": torch.ones(size)}
    weights["fc"] = torch.zeros(size, 3 * target.config.hidden_size)
    own = {f"{n}norm": torch.ones(size) for n in ("hidden_", "input_layer", "post_attention_layer")}
    own |= {f"mlp.{name}_proj": none for name in ("gate", "up", "down")}
    own |= {f"self_attn.{name}_proj": torch.block_diag(3 * one, none) for name in "qkv"}
    own["self_attn.o_proj"] = torch.cat((one, none), dim=1)
    weights |= {f"midlayer.{name}": value for name, value in own.items()}
    (folder / "head").mkdir(parents=True)
    (folder / "head/config.json").write_text(json.dumps(layer | config))
    named = {f"{name}.weight": value.clone() for name, value in weights.items()}
    save_file(named, folder / "head/model.safetensors")
    return Built(publish(target, folder / "model"), f"eagle={folder / 'head'}", None)

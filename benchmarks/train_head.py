"""Trains a small EAGLE-3 head for SmolLM2-135M: `python -m benchmarks.train_head`.

It takes about half an hour on two cores, and `benchmarks.engine` then times the engine with it.
The model writes its own training text, from prompts that share no form, name or subject with the
benchmark's. The head is a demonstration: a published one has seen a thousand times the text.
"""

import json
import random
import re
import sys
import time
from dataclasses import dataclass

import torch
import transformers
from safetensors.torch import save_file
from torch.nn import functional

from benchmarks.engine_workloads import HEAD, NAMES, SUBJECTS
from engine_adapter.hosted.drafting.heads.eagle import Eagle, open_eagle
from engine_adapter.hosted.model import loading
from engine_adapter.hosted.model.batch import BLOCK_SIZE, Piece
from engine_adapter.hosted.model.model import NORMED, Model
from tests.support.checkpoints import SMALL_MODEL

TEXTS, LENGTH, AT_ONCE = 4096, 80, 128
EPOCHS, BATCH, RATE = 5, 8, 2e-3
TAPS, DRAFT_VOCABULARY, INNER = (10, 22, 29), 4096, 1024
_HELD_OUT = 64  # texts
_TEMPERATURE = 0.5  # greedy text soon repeats itself, which teaches nothing
_SHARPNESS = 2.0  # on the model's logits, since only its likeliest token is ever accepted

_CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
_FORMS = [
    "The story of {name} and the {word}\n\n{opener}",
    "{name} and the {word}\n\n{opener}",
    "Chapter {number}: The {word}\n\n{opener}",
    "{number}) Write about {name}, who found a {word}.\n\n{opener}",
    "A fable about the {word}.\n\n{opener}",
    "{name} had always loved the {word}. {opener}",
    "Notes on the {word}\n\n",
    _CHAT.format("Tell me a story about {name} and a {word}."),
    _CHAT.format("Describe the {word}."),
    _CHAT.format("Why does {word} matter?"),
]
_OPENERS = [
    *("Once", "One day", "One evening", "Long ago", "It was", "In the morning", "When"),
    *("That night", "As", "One", "Early one", "On a", "The", "In a", "After"),
]


@dataclass
class Corpus:
    tokens: torch.Tensor  # (texts, LENGTH)
    written: torch.Tensor  # where the model wrote the token, rather than read it
    states: torch.Tensor  # (texts, LENGTH, taps and the final state, width)


def prompts(tokenizer, count):
    """The names and subjects are words of the vocabulary, drawn at random."""
    dice, avoided = random.Random(0), {*NAMES, *" ".join(SUBJECTS).split()}
    texts = (tokenizer.decode([token]) for token in range(1000, 30000))
    words = [text[1:] for text in texts if re.fullmatch(" [A-Za-z][a-z]{3,}", text)]
    names = [word for word in words if word.istitle() and len(word) < 7 and word not in avoided]
    nouns = [word for word in words if word.islower() and not re.search("(s|ed|ly|ing)$", word)]
    nouns = [word for word in nouns if word not in avoided]
    for _ in range(count):
        text = dice.choice(_FORMS).format(
            name=dice.choice(names),
            word=dice.choice(nouns),
            number=dice.randrange(1, 300),
            opener=dice.choice(_OPENERS),
        )
        yield tokenizer.encode(text).ids


class Recorder:
    """A tap on the model. Each text has blocks of its own in a row, so a slot says whose it is."""

    taps = (*TAPS, NORMED)

    def keep(self, states, slots):
        self.into[slots - BLOCK_SIZE] = torch.stack(states, dim=1).bfloat16()


def write_corpus(files, count):
    model = Model(loading.load_network(files, torch.device("cpu"), torch.float32))
    model.allocate(AT_ONCE * LENGTH, AT_ONCE)
    model.set_tap(recorder := Recorder())
    texts, span = list(prompts(files.tokenizer, count)), LENGTH // BLOCK_SIZE
    written = torch.arange(LENGTH) >= torch.tensor([len(text) for text in texts])[:, None]
    shape = count, LENGTH, len(recorder.taps), model.config.hidden_size
    states = torch.zeros(shape, dtype=torch.bfloat16)
    for first in range(0, count, AT_ONCE):
        print(f"writing text {first} of {count}", file=sys.stderr)
        recorder.into = states[first : first + AT_ONCE].flatten(0, 1)
        unread = dict.fromkeys(range(min(AT_ONCE, count - first)), 0)
        while unread:
            pieces = []
            for state_slot, start in unread.items():
                text, blocks = (
                    texts[first + state_slot],
                    range(1 + state_slot * span, 1 + (state_slot + 1) * span),
                )
                pieces.append(Piece(text[start:], start, len(text), [*blocks], state_slot, 1))
            top = model.forward(pieces).topk(20)
            drawn = top.indices.gather(1, (top.values / _TEMPERATURE).softmax(-1).multinomial(1))
            for piece, [token] in zip(pieces, drawn.tolist(), strict=True):
                texts[first + piece.state_slot].append(token)
            unread = {piece.state_slot: piece.end for piece in pieces if piece.end + 1 < LENGTH}
    return Corpus(torch.tensor(texts), written, states)


class Unrolled:
    """Attention for training. A second guess sees the true pairs before it, and then itself."""

    def __init__(self, texts):
        self.texts, self.first = texts, None

    def attend(self, layer, query, entries, scale, sinks):
        query, entries = (
            x.unflatten(0, (self.texts, -1)).transpose(1, 2) for x in (query, entries)
        )
        length = query.shape[2]
        seen = torch.ones(length, length, dtype=torch.bool).tril()
        if self.first is None:
            self.first = entries
        else:
            entries = torch.cat((self.first[: self.texts, :, :length], entries), dim=2)
            seen = torch.cat((seen, torch.eye(length, dtype=torch.bool)), dim=1)
        output = functional.scaled_dot_product_attention(
            query, *entries.chunk(2, dim=1), seen, scale=scale, enable_gqa=True
        )
        return output.transpose(1, 2).flatten(0, 1)


def guesses(head, corpus, rows):
    """For first guesses and for second ones: the head's states, the model's, and the tokens."""
    tokens, written = corpus.tokens[rows], corpus.written[rows]
    *taken, final = corpus.states[rows].float().unbind(dim=2)
    states, attention = head.condense([each[:, :-2] for each in taken]), Unrolled(len(rows))
    for depth in (1, 2):
        count, read = attention.texts, slice(depth, LENGTH - 1)
        positions = torch.arange(LENGTH)[read].repeat(count)
        states = head(tokens[:count, read].flatten(), states.flatten(0, 1), positions, attention)
        states = states.unflatten(0, (count, -1))
        scored = written[:count, read]
        yield states[scored], final[:count, read][scored], tokens[:count, depth + 1 :][scored]
        attention.texts = max(1, count // 2)  # second guesses matter less
        states = states[: attention.texts, :-1]


def train(head, corpus, epochs):
    texts = len(corpus.tokens) - _HELD_OUT
    learning = [weight for weight in head.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(learning, RATE, betas=(0.9, 0.98), weight_decay=0.1, fused=True)
    steps = epochs * -(-texts // BATCH)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / 50, 1 - step / steps)
    )
    for epoch in range(epochs):
        for rows in (_HELD_OUT + torch.randperm(texts)).split(BATCH):
            loss = 0
            for weight, (own, true, _) in zip((1, 0.5), guesses(head, corpus, rows), strict=True):
                target = (_SHARPNESS * head.lm_head(true)).softmax(dim=-1)
                # With so little text, the model's whole state teaches more than its token does.
                apart = 1 - functional.cosine_similarity(head.norm(own), true).mean()
                loss += weight * (functional.cross_entropy(head.logits(own), target) + 4 * apart)
            optimiser.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(learning, 1.0)
            optimiser.step()
            schedule.step()
        with torch.no_grad():
            right = [
                (head.token_ids(head.logits(own).argmax(dim=-1)) == tokens).float().mean()
                for own, _, tokens in guesses(head, corpus, torch.arange(_HELD_OUT))
            ]
        print(f"epoch {epoch + 1}: on unseen texts, first and second guesses are right", end=" ")
        print("{:.0%} and {:.0%} of the time".format(*right), flush=True)


def new_head(files, corpus, folder):
    """It shares the model's embedding, and has the model's output rows for the commonest tokens."""
    layer = files.config | {"num_hidden_layers": 1, "intermediate_size": INNER}
    config = {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "transformer_layer_config": layer,
        "draft_vocab_size": DRAFT_VOCABULARY,
        "eagle_aux_hidden_state_layer_ids": TAPS,
        "fc_norm": True,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    head = Eagle(open_eagle(str(folder), files))
    network = loading.load_network(files, torch.device("cpu"), torch.float32).requires_grad_(False)
    counts = corpus.tokens[corpus.written].bincount(minlength=layer["vocab_size"]).double()
    # Among tokens that never came, the lower ids are the commoner.
    kept = (counts - torch.arange(len(counts)) / 1e6).topk(DRAFT_VOCABULARY).indices.sort().values
    head.d2t = kept - torch.arange(DRAFT_VOCABULARY)
    head.embed_tokens = network.model.embed_tokens
    head.lm_head.weight = torch.nn.Parameter(network.lm_head.weight[kept], requires_grad=False)
    head.norm.weight.data.copy_(network.model.norm.weight)
    return head


def save(head, folder):
    weights = {name: value for name, value in head.state_dict().items() if "embed_" not in name}
    save_file(weights, folder / "model.safetensors")


def main(folder=HEAD, texts=TEXTS, epochs=EPOCHS):
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    began, files = time.process_time(), loading.open_model(SMALL_MODEL)
    corpus = write_corpus(files, texts)
    head = new_head(files, corpus, folder)
    train(head, corpus, epochs)
    save(head, folder)
    print(f"{folder}: {(time.process_time() - began) / 60:.0f} minutes of CPU time")


if __name__ == "__main__":
    main()

"""An engine in this process, on a vocabulary of single characters, with drafters to order."""

import functools
import json
import random
from dataclasses import dataclass, field

import xgrammar
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from engine_adapter.hosted.engine import StepLoop
from engine_adapter.hosted.grammar import compiler_process
from engine_adapter.hosted.grammar.constraint import CompiledTag, Constraint
from engine_adapter.hosted.scheduling.sequence import Sequence
from engine_adapter.protocol import Sampling
from tests.engine_adapter.hosted import networks

STOP, CALL, END_THINK = range(networks.SIZE - 3, networks.SIZE)


@functools.cache
def tokenizer():
    """Printable ASCII, less a few characters, then two control tokens and a marker."""
    names = ["Ġ", "Ċ", *(chr(code) for code in range(33, 127) if chr(code) not in "`~^")]
    built = Tokenizer(models.BPE({name: token for token, name in enumerate(names)}, []))
    built.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    built.decoder = decoders.ByteLevel()
    built.add_special_tokens(["<stop>", "<call>"])
    built.add_tokens([AddedToken("</think>")])
    return built


def encode(text):
    return tokenizer().encode(text).ids


def decode(tokens):
    return tokenizer().decode(tokens, skip_special_tokens=False)


def tag(*elements):
    sequence = {"type": "sequence", "elements": elements}
    return json.dumps({"type": "structural_tag", "format": sequence})


def text(value):
    return {"type": "const_string", "value": value}


def marker(token):
    return {"type": "token", "token": token}


def schema(value):
    return {"type": "json_schema", "json_schema": value}


def compiled(structural_tag, tokenizer, size):
    """What the compiler's process would give, without starting one."""
    compiler = xgrammar.GrammarCompiler(compiler_process.describe(tokenizer, size), max_threads=1)
    named = frozenset(compiler_process.named_tokens(json.loads(structural_tag)))
    return CompiledTag(compiler.compile_structural_tag(structural_tag), named, size)


def grammar(*elements, size=networks.SIZE):
    return compiled(tag(*elements), tokenizer(), size)


def engine(architecture="qwen3", drafter=None, kv_tokens=4096, state_slots=64, step_tokens=256):
    model = networks.model(architecture)
    return StepLoop(model, model.allocate(kv_tokens, state_slots), drafter, step_tokens)


@dataclass(eq=False)
class Outcome:
    """All that a request's listener heard."""

    sequence: Sequence = None
    bursts: list = field(default_factory=list)
    error: Exception | None = None

    def __call__(self, result):
        assert self.error is None and not (self.bursts and self.finish), "it had already ended"
        if isinstance(result, Exception):
            self.error = result
        else:
            self.bursts.append(result)

    @property
    def tokens(self):
        return [token for burst in self.bursts for token in burst.tokens]

    @property
    def finish(self):
        return self.bursts[-1].finish if self.bursts else None


def submit(engine, prompt, max_tokens=24, grammar=None, stops=(STOP,), **sampling):
    outcome, stops = Outcome(), frozenset(stops)
    settings = Sampling(**{"temperature": 0, **sampling})
    outcome.sequence = Sequence(
        list(prompt),
        len(prompt) + max_tokens,
        settings,
        frozenset() if settings.ignore_eos else stops,
        outcome,
        grammar and Constraint(grammar, stops),
    )
    engine.submit(outcome.sequence)
    return outcome


def drain(engine):
    """Step until nothing is left, and check that all memory came back."""
    while engine.step():
        pass
    assert not engine.scheduler.running and not engine.scheduler.waiting
    assert engine.cache.available == engine.cache.blocks
    assert engine.cache.available_state_slots == engine.cache.state_slots


def generate(engine, prompt, *arguments, **options):
    outcome = submit(engine, prompt, *arguments, **options)
    drain(engine)
    return outcome


def prompts(count, seed=0, longest=60):
    dice = random.Random(seed)
    return [dice.choices(range(STOP), k=dice.randint(1, longest)) for _ in range(count)]


class Scripted:
    """A drafter that proposes `guess(sequence)`, whatever limit it is given."""

    def __init__(self, guess):
        self.guess = guess

    def propose(self, limits, load):
        return {sequence: self.guess(sequence) for sequence in limits}

    def observe(self, sequence, tokens):
        pass

    def forget(self, sequence):
        pass


def oracle(outcomes, right=None, tail=()):
    """Drafts what these outcomes said next, for `right()` tokens or to the end, then `tail`."""
    known = {
        tuple(each.sequence.tokens[: each.sequence.prompt_length]): each.sequence.tokens
        for each in outcomes
    }

    def guess(sequence):
        whole = known[tuple(sequence.tokens[: sequence.prompt_length])]
        return [*whole[len(sequence.tokens) :][: right and right()], *tail]

    return Scripted(guess)

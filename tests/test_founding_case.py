"""The fault that this project began with, end to end.

Under strict tools, Qwen3.5's own MTP layer drafts `[\\n, </think>]`. In vLLM that burst reached a
grammar that was meant to start after the reasoning, and the request failed.
"""

import hashlib
import json
import shutil
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM

from gateway.models.checkpoint import load_checkpoint
from gateway.tapes.playback import open_tape
from parsers.conversation import Conversation, Message
from tests.engine_adapter.hosted import heads
from tests.support import checkpoints, tiny, turns
from tests.support.nursery import Forked
from tests.support.service import Service, wait_until

FORMAT = "qwen3_xml"
QUESTION, REASONING = "Is it cold out?", "Best look that up"
TOOLS = [tool | {"function": tool["function"] | {"strict": True}} for tool in tiny.TOOLS]
# For so small a model a draft saves no time, so the engine is told what a large one would cost.
AS_IF_LARGE = """
from engine_adapter.hosted import startup
startup.measure = lambda runner, cache: startup.Costs(
    (1, 64), (0.02, 0.03) if isinstance(runner, startup.Head) else (1.0, 1.2)
)
from gateway.commands.cli import main; main()
"""


def teach_mtp_layer(folder, given, written):
    """Give a checkpoint a layer that knows the turn by heart, as its model does."""
    target = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    layer = heads.MtpLayer("qwen3_5_text", initializer_range=0.1).requires_grad_(True)
    tokens = torch.tensor(given + written)
    states = target.model(tokens[None]).last_hidden_state[0]
    embeddings, used = target.model.embed_tokens(tokens[1:-1]), tokens.unique()
    expected, rows = torch.searchsorted(used, tokens[len(given) + 1 :]), target.lm_head.weight[used]
    optimiser = torch.optim.Adam(layer.parameters(), lr=0.02)
    for _ in range(600):
        own = layer(states[:-2], embeddings)[len(given) - 1 :]
        # Its next guess starts from its own state, so that has to be like the model's.
        apart = functional.mse_loss(own, states[len(given) : -1]) / states.square().mean()
        wrong = functional.cross_entropy(own @ rows.T, expected, reduction="none")
        if apart < 0.003 and wrong.max() < 0.1:
            return layer.add_to(folder, target)
        optimiser.zero_grad()
        (wrong.mean() + 10 * apart).backward()
        optimiser.step()
    raise AssertionError("the layer did not learn the turn")


def trained(given, written):
    def build(into):
        with tempfile.TemporaryDirectory() as scratch:
            tiny.build(FORMAT, [(given, written)], folder := Path(scratch, "model"))
            teach_mtp_layer(folder, given, written)
            shutil.copytree(folder, into, dirs_exist_ok=True)

    sources = (Path(path).read_bytes() for path in (__file__, tiny.__file__, heads.__file__))
    recipe = hashlib.sha256(json.dumps([given, written]).encode() + b"".join(sources))
    return checkpoints.cached(f"tiny/mtp-{recipe.hexdigest()[:12]}", build)


def test_an_mtp_burst_crosses_the_end_of_the_reasoning_and_the_call_is_valid(tmp_path):
    checkpoint = load_checkpoint(str(checkpoints.folder(FORMAT)))
    asked = Conversation([Message("user", QUESTION)], TOOLS, thinking=True)
    given = checkpoint.prompts.write(asked).tokens
    written = turns.turn(FORMAT, REASONING, "", [tiny.CALL])
    boundary = tuple(checkpoint.vocabulary.encode("\n</think>"))
    assert len(boundary) == 2 and boundary in pairwise(written)
    assert boundary[1] not in given, "n-grams could draft it"
    model = trained(given, written)

    flags = "--device", "cpu", "--kv-tokens", 1024, "--speculate", "mtp"
    program = sys.executable, "-c", AS_IF_LARGE
    with (
        Service("engine", model, *flags, program=program, ready="/health") as engine,
        Forked("serve", model, "--engine", f"hosted={engine.url}", "--record", tmp_path) as gateway,
        gateway.client.chat.completions.stream(
            model="tiny",
            messages=[{"role": "user", "content": QUESTION}],
            tools=TOOLS,
            temperature=0,
            extra_body={"chat_template_kwargs": {"thinking": True}},
        ) as stream,
    ):
        [choice] = stream.get_final_completion().choices
        [tape] = wait_until(lambda: [*map(open_tape, tmp_path.glob("*.jsonl"))])

    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning) == ("tool_calls", REASONING)
    assert (call.function.name, json.loads(call.function.arguments)) == tiny.CALL
    # All of a burst but its last token was drafted.
    assert any(boundary in pairwise(burst[:-1]) for _, burst in tape.bursts())

"""The Triton kernels that a GPU runs: interpreted on the CPU, compiled for GPUs, and tried."""

import json
import random
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from engine_adapter.hosted.model import trial
from engine_adapter.hosted.model.attention import Geometry, Memory
from engine_adapter.hosted.model.batch import BLOCK_SIZE, Piece, Tables
from engine_adapter.hosted.model.layers.operations import PORTABLE
from tests.engine_adapter.hosted import networks
from tests.engine_adapter.hosted.model.test_model import check_parity

SMALL = Geometry(4, 2, 16, torch.float32, torch.device("cpu"))
CASES = {
    "grouped heads": {},
    "one head for each key head": {"heads": 2},
    "groups of three": {"heads": 3, "key_heads": 1},
    "a group larger than a tile": {"heads": 20, "key_heads": 1},
    "a width that is no power of two": {"width": 24},
    "a window": {"window": 20},
    "a window over split keys": {"window": 300},
    "sinks": {"sinks": True},
    "a window and sinks": {"window": 128, "sinks": True},
    "a hidden first position": {"origin": 1},
}
# Each is (start, count). The longer contexts have their keys split.
RAGGED = [(0, 1), (700, 1), (15, 2), (290, 7), (0, 40), (260, 70), (31, 1)]
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}


def check_attention(kernels, geometry, spans=RAGGED):
    """Against the definition in float64. All memory that no query may see holds NaN."""
    dice, generator = random.Random(0), torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(geometry.device, geometry.dtype)

    sizes = [(start + count) // BLOCK_SIZE + 2 for start, count in spans]
    memory = Memory(geometry, [0], sum(sizes))
    memory.blocks[:, 1:] = torch.nan
    free = dice.sample(range(1, sum(sizes) + 1), sum(sizes))
    sinks = noise(geometry.heads) + 3 if geometry.sinks else None
    pieces, queries, entries, expected = [], [], [], []
    for (start, count), size in zip(spans, sizes, strict=True):
        blocks = [free.pop() for _ in range(size)]
        whole = noise(start + count, 2 * geometry.key_heads, geometry.width)
        earlier = Piece([0] * start, 0, start, blocks, 0, 0).slots()
        memory.layers[0].flatten(0, 1)[earlier] = whole[:start]
        pieces.append(Piece([0] * count, start, start, blocks, 0, 0))
        queries.append(noise(count, geometry.heads, geometry.width))
        entries.append(whole[start:])
        expected.append(defined(queries[-1], whole, geometry, sinks))
    inputs = torch.cat(queries), torch.cat(entries), geometry.window, sinks
    found = trial.attend(kernels, memory, pieces, *inputs)
    tolerance = TOLERANCES[geometry.dtype]
    torch.testing.assert_close(found.double(), torch.cat(expected), atol=tolerance, rtol=tolerance)


def defined(query, entries, geometry, sinks):
    group = geometry.heads // geometry.key_heads
    keys, values = (part.repeat_interleave(group, 1) for part in entries.double().chunk(2, dim=1))
    scores = torch.einsum("qhd,khd->hqk", query.double(), keys) * 2 * geometry.width**-0.5
    key_at = torch.arange(len(keys), device=query.device)
    behind = key_at[-len(query) :, None] - key_at
    hidden = (behind < 0) | (behind >= (geometry.window or len(keys)))
    scores.masked_fill_(hidden | ((key_at < geometry.origin) & (behind > 0)), -torch.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks[:, None, None].expand(-1, len(query), 1)), dim=-1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1)[..., : len(keys)], values)


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        *((case, torch.float32) for case in CASES),
        *((case, torch.float16) for case in ("grouped heads", "a window and sinks")),
    ],
    ids=str,
)
def test_the_kernel_computes_attention_as_it_is_defined(kernels, case, dtype):
    geometry = replace(SMALL, dtype=dtype, **CASES[case])
    check_attention(kernels, geometry, RAGGED[:4] if geometry.heads > 4 else RAGGED)


@pytest.mark.parametrize("case", CASES)
def test_the_portable_path_does_too(case):
    check_attention(PORTABLE, replace(SMALL, **CASES[case]), [(0, 1), (0, 40), (32, 3), (288, 70)])


def test_those_cases_split_some_keys_and_not_others(kernels):
    pieces = [Piece([0] * count, start, start, [1] * 50, 0, 0) for start, count in RAGGED]
    attention = kernels.attention(Memory(SMALL, [0], 1), pieces, Tables(SMALL.device))
    (_, short), (_, long) = attention._launches
    assert max(short[4::5]) >= 2 and max(long[4::5]) >= 2
    assert attention._bounds[1] == 1


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5_text", "gpt_oss", "deepseek_v3"])
def test_a_model_on_the_kernels_matches_transformers(kernels, architecture):
    model = networks.model(architecture, kernels)
    check_parity(model, networks.network(architecture), lengths=(5, 7), steps=3)


@pytest.mark.parametrize(("capability", "shared"), [(80, 163), (89, 99), (90, 227)])
def test_the_kernels_compile_for_a_gpu_and_fit_its_shared_memory(capability, shared):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", f"{__package__}.compile_kernels", str(capability)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    built = [json.loads(line) for line in done.stdout.splitlines()]
    assert {each["name"] for each in built} == {
        "attend",
        "merge",
        "norm_rows",
        "rotate_heads",
        "gate_columns",
        "route",
        "project",
        "combine",
        "fold",
    }
    assert all(each["bytes"] > 0 and each["shared"] <= shared << 10 for each in built)
    assert all(each["tensor cores"] for each in built if each["name"] in ("attend", "project"))


@pytest.fixture
def short_trial(monkeypatch):
    """The interpreter would take minutes over the whole one."""
    monkeypatch.setattr(trial, "KEYS", (200,))
    monkeypatch.setattr(trial, "SEQUENCES", (2,))
    return replace(SMALL, heads=2, key_heads=1, window=40, sinks=True)


def both_kinds_of_layer():
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    return networks.model("qwen3_5_moe_text", **heads).network


def test_sound_kernels_pass_their_trial_in_silence(kernels, short_trial, caplog):
    assert trial.checked_kernels(short_trial, both_kinds_of_layer()) == kernels
    assert not caplog.text


@pytest.mark.parametrize(("name", "named"), [("mix", "the experts"), ("recur", "the delta rule")])
def test_one_wrong_row_fails_the_trial_of_experts_and_of_recurrent_layers(
    name, named, short_trial, monkeypatch, caplog
):
    def faulty(*arguments):
        output = getattr(PORTABLE, name)(*arguments)
        output[1] *= 0.9
        return output

    monkeypatch.setattr(trial, "triton_kernels", lambda: replace(PORTABLE, **{name: faulty}))
    assert trial.checked_kernels(short_trial, both_kinds_of_layer()) is PORTABLE
    assert named in caplog.text


def one_row_over_another(output, attention):
    """As torch's own paged kernel does when it splits the keys of a batch that has drafts."""
    *_, last = attention.pieces
    if len(attention.pieces) == 32 and last.start >= 4000 and len(output) > 32:
        output[0] = output[-1]


def one_head_off_when_keys_are_few(output, attention):
    if len(output) == 2 and max(piece.end for piece in attention.pieces) < 256:
        output[1, 0] *= 0.9


def no_compiler(output, attention):
    raise RuntimeError("Failed to find C compiler.")


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (one_row_over_another, "32 sequences of 4000 keys"),
        (one_head_off_when_keys_are_few, "2 sequences of 100 keys"),
        (no_compiler, "C compiler."),
    ],
)
def test_a_failed_trial_is_a_warning_that_names_the_cost(fault, named, monkeypatch, caplog):
    class Faulty(PORTABLE.attention):
        def __init__(self, memory, pieces, *rest):
            super().__init__(memory, pieces, *rest)
            self.pieces = pieces

        def __call__(self, *arguments):
            fault(output := super().__call__(*arguments), self)
            return output

    monkeypatch.setattr(trial, "triton_kernels", lambda: replace(PORTABLE, attention=Faulty))
    assert trial.checked_kernels(SMALL, torch.nn.Identity()) is PORTABLE
    assert named in caplog.text and "several times slower" in caplog.text

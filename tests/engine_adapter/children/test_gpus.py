"""Which GPUs a child would see, by what a stand-in for nvidia-smi says."""

import pytest

from engine_adapter.children.gpus import Gpu, visible_gpus
from tests.support.machines import machine

SMALL, LARGE = Gpu("NVIDIA L4", 23034 << 20), Gpu("NVIDIA H100 80GB HBM3", 81559 << 20)


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return lambda *cards: monkeypatch.setenv("PATH", machine(tmp_path, *cards)["PATH"])


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        (None, [SMALL, LARGE]),
        ("", []),
        ("-1", []),
        ("1", [LARGE]),
        ("1, 0", [LARGE, SMALL]),
        ("0,7,1", [SMALL]),
        ("GPU-111", [LARGE]),
        ("GPU-", []),
        ("MIG-abc", [Gpu("MIG slice", None)]),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(install, monkeypatch, listed, expected):
    install("23034, NVIDIA L4", "81559, NVIDIA H100 80GB HBM3")
    if listed is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert visible_gpus() == expected


def test_a_chip_that_shares_the_hosts_memory_has_no_size(install):
    install("[N/A], NVIDIA GB10")
    assert visible_gpus() == [Gpu("NVIDIA GB10", None)]


def test_there_is_none_without_a_driver_or_with_a_broken_one(install, tmp_path):
    install()
    assert visible_gpus() == []
    install("23034, NVIDIA L4")
    with (tmp_path / "bin/nvidia-smi").open("a") as script:
        script.write("exit 18")
    assert visible_gpus() == []

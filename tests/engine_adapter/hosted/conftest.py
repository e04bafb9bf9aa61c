import pytest
import torch

from tests.engine_adapter.hosted import networks, rehearsal, rig


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    """Tiny models gain nothing from more, and on a busy machine threads wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="package")
def tiny_folder(tmp_path_factory):
    """A whole checkpoint on the rig's vocabulary, with more rows than it has tokens."""
    folder = tmp_path_factory.mktemp("tiny")
    networks.network(size=128, eos_token_id=rig.STOP).save_pretrained(folder)
    rig.tokenizer().save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def kernels():
    """Triton's kernels and CUDA graphs, rehearsed on the CPU."""
    with rehearsal.gpu_paths() as found:
        yield found

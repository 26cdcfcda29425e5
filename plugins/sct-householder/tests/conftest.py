import pytest
import torch


@pytest.fixture(autouse=True)
def _own_folder(tmp_path_factory, tmp_path, monkeypatch):
    monkeypatch.setenv("RG_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def torch_threads():
    """`torch.set_num_threads`, until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)

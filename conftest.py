import gc
import os
import sys
from pathlib import Path

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests themselves run in parallel
sys.path.append(str(Path(__file__).parent / "tools"))


def pytest_collection_finish():
    # The libraries and the collected tests are millions of objects. Frozen, they are passed over
    # by the garbage collector, and by each Recorder as it looks for its job's optimizer.
    gc.freeze()


@pytest.fixture(autouse=True)
def _isolated(tmp_path_factory, tmp_path, monkeypatch):
    monkeypatch.setenv("RG_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.delenv("RG_TRACEBACK", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _blank_figures(request, monkeypatch):
    """Drawing is most of a tiny run's time. Tests marked `figures`, and subprocesses, draw."""
    if not request.node.get_closest_marker("figures"):
        monkeypatch.setattr("rg_reports.page.draw", lambda panel: b"<svg/>")


@pytest.fixture
def torch_threads():
    """`torch.set_num_threads`, until the test ends."""
    import torch

    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    from support import write_digits

    return write_digits(tmp_path_factory.mktemp("digits"))


@pytest.fixture
def spec(tmp_path, digits):
    """A spec file for 20 steps of a tiny perceptron on tiny digits."""
    from support import write_spec

    return write_spec(tmp_path / "tiny.toml", digits)

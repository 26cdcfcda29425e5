"""Between samples, a recorder never waits for a metric that is still on the GPU."""

from types import SimpleNamespace

import pytest
import torch

import rgcore
from rg_recorder import folder, metric_rows


class OnGpu(torch.Tensor):
    """Claims to be on CUDA."""

    is_cuda = True


@pytest.fixture
def gpu(monkeypatch):
    """A stream that finishes nothing until it is waited for, and counts those waits."""
    state = SimpleNamespace(waits=0, queued=0, finished=0)

    def record_event():
        state.queued += 1
        place = state.queued

        def synchronize():
            state.waits += 1
            state.finished = max(state.finished, place)

        return SimpleNamespace(query=lambda: state.finished >= place, synchronize=synchronize)

    stream = SimpleNamespace(record_event=record_event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    return state


def test_timed_commits_do_not_wait_and_lose_no_row(gpu, monkeypatch):
    monkeypatch.setattr(folder, "SECONDS_BETWEEN_COMMITS", -1)
    monkeypatch.setattr(metric_rows, "MAX_WAITING_SECONDS", -1)
    with rgcore.Recorder(torch.nn.Linear(16, 24), "run", nulls=[], capture="none") as recorder:
        for step in range(1, 9):  # the weights of step 9 are copied, for the sample of step 10
            recorder.step(lr=0.1)
            recorder.log(loss=torch.tensor(float(step)).as_subclass(OnGpu))
            gpu.finished = step - 3  # the GPU runs three steps behind
        assert gpu.waits == 0
        recorder.commit()  # as before a checkpoint, which must have them all
        assert gpu.waits > 0
    metrics = rgcore.open_run("run").metrics
    assert list(metrics.step) == list(metrics.loss) == list(range(1, 9))
    assert set(metrics.lr) == {0.1}

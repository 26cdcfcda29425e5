"""Recorders on several real processes, over gloo. recorded_ranks.py has what each one does."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
from recorded_jobs import assert_same
from support import ROOT

import rgcore

pytestmark = pytest.mark.slow


@pytest.fixture
def on_ranks(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

    def run(count, *scenarios):
        command = [sys.executable, ROOT / "tests/recorded_ranks.py"]
        ranks = [
            subprocess.Popen([*command, str(rank), str(count), *scenarios]) for rank in range(count)
        ]
        try:
            assert [rank.wait(600) for rank in ranks] == [0] * count
        finally:
            for rank in ranks:
                rank.kill()

    return run


def test_two_ranks_record_what_one_process_does_and_no_failure_stops_them(on_ranks):
    from recorded_ranks import network, record

    on_ranks(
        2,
        *("ddp", "fsdp", "mixed_precision", "fragments_of_masters"),
        *("failures", "departure", "bad_arguments", "apart"),
        *("schedule_free", "plain_slices"),
    )
    record(network(), "one")
    for out in ("ddp", "fsdp", "restarted", "alone", "own-0", "own-1", "unlike"):
        assert_same(out, "one")
    first, second = (set(Path(f"share-{rank}").read_text().split()) for rank in (0, 1))
    assert first and second and not first & second
    assert rgcore.open_run("fsdp").manifest["ranks"] == 2 and not Path("bad").exists()
    failed = [rgcore.open_run(out) for out in Path().glob("failed-*")]
    assert [(run.status, set(run.fits.step)) for run in failed] == [("failed", {0})] * 4


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
def test_the_masters_of_real_deepspeed(on_ranks, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setenv("LOCAL_RANK", "0")
    on_ranks(2, "real_deepspeed")


def test_a_mesh_of_two_dimensions(on_ranks):
    on_ranks(4, "two_dimensions")

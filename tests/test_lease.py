"""One writer, where locks are missing or are seen by one host only."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from kills import fingerprint
from support import refusal, rg, sets, spawn, wait_until

import rgcore
from rgcore.base import lease

NO_LOCKS_OR_FOLDER_SYNC = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
int flock(int fd, int how) { errno = ENOSYS; return -1; }
int control(int fd, int what, long argument) __asm__("fcntl");
int control(int fd, int what, long argument) {
    if (what == F_SETLK || what == F_SETLKW || what == F_OFD_SETLK || what == F_OFD_SETLKW) {
        errno = ENOLCK; return -1;
    }
    return ((int (*)(int, int, long))dlsym(RTLD_NEXT, "fcntl"))(fd, what, argument);
}
int control64(int fd, int what, long argument) __asm__("fcntl64");
int control64(int fd, int what, long argument) { return control(fd, what, argument); }
int fsync(int fd) {
    struct stat about;
    if (fstat(fd, &about) == 0 && S_ISDIR(about.st_mode)) { errno = EINVAL; return -1; }
    return 0;
}
"""


@pytest.fixture
def elsewhere(monkeypatch):
    """From now on this process is on another host, whose locks nobody else sees."""
    monkeypatch.setattr(lease, "_try_lock", lambda descriptor: True)
    monkeypatch.setattr(lease, "SECONDS_BETWEEN_BEATS", 0.1)
    return lambda: monkeypatch.setattr(lease, "_host", lambda: "another")


def test_a_live_run_is_known_from_another_host(elsewhere):
    model = torch.nn.Linear(12, 10)
    with rgcore.Recorder(model, "run", every=1, spectra="weight-esd") as recorder:
        recorder.step()
        for move in (lambda: None, elsewhere):
            move()
            assert rgcore.open_run("run").status == "running"
            assert "still going" in rg("analyze", "run", *sets("analysis.drop_largest=1")).stderr
            with pytest.raises(rgcore.InputError, match="Another process"):
                rgcore.Recorder(model, "run", overwrite=True)
        recorder.step()
    run = rgcore.open_run("run")
    assert (run.status, list(run.fits.step)) == ("complete", [0, 1, 2])


def test_a_dead_writer_on_another_host_is_taken_over(spec, elsewhere):
    rg("run", spec, "--out", "run", *sets("train.max_steps=4"))
    manifest = rgcore.open_run("run").manifest | {"status": "running"}
    Path("run/manifest.json").write_text(json.dumps(manifest))
    Path("run", lease.LEASE_FILE).write_text('{"host": "gone", "pid": 1}')
    assert rgcore.open_run("run").status == "running"
    long_ago = time.time() - lease.SECONDS_UNTIL_DEAD
    os.utime(Path("run", lease.LEASE_FILE), (long_ago, long_ago))
    assert rgcore.open_run("run").status == "crashed"
    assert "Resuming from step 4" in rg("run", spec, "--out", "run", "--resume").stderr


@pytest.mark.slow
def test_a_data_loaders_workers_do_not_keep_the_folder():
    model = torch.nn.Linear(12, 10)
    loader = torch.utils.data.DataLoader(range(2), num_workers=1, persistent_workers=True)
    for _ in range(2):
        with rgcore.Recorder(model, "run", resume=True, nulls=[]) as recorder:
            for _ in loader:
                recorder.step(loss=1.0)
    assert list(rgcore.open_run("run").metrics.step) == [1, 2, 3, 4]


def test_a_lock_ends_although_a_child_has_its_file_open():
    with lease.locked(Path("lock")):
        inherited = [int(x) for x in os.listdir("/dev/fd") if is_descriptor_of(int(x), "lock")]
        child = subprocess.Popen(["sleep", "60"], pass_fds=inherited)
    try:
        with open("lock") as file:
            assert len(inherited) == 1 and lease._try_lock(file.fileno())
    finally:
        child.kill()
        child.wait()


def is_descriptor_of(descriptor, path):
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except OSError:
        return False


def test_a_writer_that_was_taken_for_dead_stops_and_a_copy_is_not_live():
    recorder = rgcore.Recorder(torch.nn.Linear(12, 10), "run")
    shutil.copytree("run", "copy")
    assert rgcore.open_run("copy").status == "crashed"
    Path("run", lease.LEASE_FILE).write_text('{"host": "another", "pid": 1}')
    before = Path("run/manifest.json").read_bytes()
    recorder.close()
    assert "taken over" in recorder.error and Path("run/manifest.json").read_bytes() == before


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")
@pytest.mark.slow
def test_a_file_system_without_locks_or_folder_sync(spec):
    Path("shim.c").write_text(NO_LOCKS_OR_FOLDER_SYNC)
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "shim.so", "shim.c", "-ldl"], check=True)
    crippled = os.environ | {"LD_PRELOAD": os.path.abspath("shim.so")}
    arguments = ("run", spec, *sets("train.steps=100000", "capture.every=analysis"))
    process = spawn(*arguments, "--out", "run", env=crippled)
    try:
        wait_until(lambda: Path("run/checkpoint.pt").exists() or process.poll() is not None)
        assert "Another process" in refusal(*arguments, "--out", "run", "--resume")
    finally:
        process.kill()
    process.communicate()
    end = sets(f"train.max_steps={rgcore.open_run('run').manifest['step'] + 9}")
    resumed = spawn(*arguments, *end, "--out", "run", "--resume", env=crippled)
    assert "Resuming" in resumed.communicate(timeout=100)[1] and resumed.returncode == 0
    rg(*arguments, *end, "--out", "whole")
    assert fingerprint("run") == fingerprint("whole")

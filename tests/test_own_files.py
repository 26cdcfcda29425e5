"""rg removes or replaces only what it wrote, and only once the new work has begun."""

import contextlib
import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file
from support import ROOT, gaussian, plugin, refusal, rg, sets, train_toy

import rgcore
from rgcore.base.ledger import Ledger
from rgcore.cli import rg as command

QUICK = sets("train.steps=6", "analysis.nulls=[]", "capture.every=analysis")
BESIDE_OURS = (
    *("plots/paper.pdf", "plots/mine.svg", "analysis/nb.ipynb", "analysis/1/notes.txt"),
    *("analysis/2/spectra/mine.npz", "log/evals.jsonl", "evals.csv", "captures/README"),
    *("captures/fc1.weight/c.txt", "captures/mine/c.9.0.0", "captures/mine/zarr.json", ".a.1.tmp"),
)
LIKE_OURS = (
    *("checkpoint.pt", "final.safetensors", "best.safetensors", "metrics.csv", "skipped.csv"),
    *("events.csv", "log/events.jsonl", "log/skipped.jsonl", "plots/loss.svg", "report.html"),
    *("analysis/3/settings.json", "runs.csv", "comparison.json", "fits.csv"),
)


def plant(folder, names):
    """Returns the files that were free to be made, with their content."""
    planted = {}
    for name in names:
        if not (file := Path(folder, name)).exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(planted.setdefault(file, f'{{"step": 99, "mine": "{name}"}}\n'))
    return planted


def intact(planted):
    return planted == {file: file.exists() and file.read_text() for file in planted}


def contents(folder):
    return {f: f.read_bytes() for f in Path(folder).rglob("[!.]*") if f.is_file()}


def listed(folder):
    return set(json.loads(Path(folder, ".written.json").read_text()))


def add_to_list(folder, *names):
    Path(folder, ".written.json").write_text(json.dumps([*listed(folder), *names]))


def record(out, steps=3, **options):
    model = torch.nn.Sequential(torch.nn.Linear(12, 10))
    with rgcore.Recorder(model, out, every=2, nulls=[], **options) as recorder:
        for _ in range(steps):
            model[0].weight.detach().add_(torch.randn(10, 12))
            recorder.step(loss=1.0)
    return rgcore.open_run(out)


@pytest.mark.parametrize("out", ["../x", "link/../x", "./new/../../x/", "~/x"])
def test_any_spelling_of_a_path_works(spec, out, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("here", "there"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir("here")
    Path("link").symlink_to(tmp_path / "there")
    rg("run", spec, "--out", out, *QUICK)
    rg("analyze", out, "--set", "analysis.spectra=[update-esd]")
    run = rgcore.open_run(out)
    monkeypatch.chdir("/")
    assert run.path == tmp_path / "x" and set(run.fits.status) == {"ok"}
    assert run.matrix("fc1.weight", 6).equal(run.weights()["fc1.weight"])
    monkeypatch.chdir(tmp_path / "here")
    assert record(out, overwrite=True).captured_steps == [0, 1, 2, 3]


def test_a_capture_that_cannot_be_opened_is_not_called_damaged(spec):
    rg("run", spec, "--out", "run", *QUICK)
    (chunk := Path("run/captures/fc2.weight/c.6.0.0")).unlink()
    chunk.symlink_to(chunk.name)
    before = Path("run/fits.csv").read_bytes()
    message = refusal("analyze", "run", "--skip-damaged", status=1)
    assert "could not be read" in message and "symbolic links" in message
    assert Path("run/fits.csv").read_bytes() == before


def test_an_old_run_stays_if_the_new_one_cannot_start():
    class Broken(rgcore.Intervention):
        def after_step(self, step):
            raise KeyError("typo")

    class Full(rgcore.Sink):
        commit = read = forget_after = None

        def contents(self):
            return {}

        def append(self, step, tensors):
            raise OSError("no room")

    train_toy("run")
    before, extra = (
        contents("run"),
        plugin(intervention={"broken": Broken()}, sink={"full": Full()}),
    )
    with pytest.raises(rgcore.RgError, match="typo"):
        train_toy("run", {"interventions": ["broken"]}, extra, overwrite=True)
    with pytest.raises(OSError, match="no room"):
        train_toy("run", {"capture": "full"}, extra, overwrite=True)
    np.savez("cut.npz", w=gaussian(30, 30))
    data = bytearray(Path("cut.npz").read_bytes())
    data[1000] ^= 1
    Path("cut.npz").write_bytes(data)
    assert "damaged" in refusal("inspect", "cut.npz", "--out", "run", "--overwrite")
    assert contents("run") == before and not list(Path("run").glob(".rehearsal*"))


def test_an_overwritten_run_equals_a_fresh_one():
    train_toy("run", {"optimizer": "sgd", "capture.every": 1, "train.steps": 20})
    fresh, replaced = train_toy("fresh"), train_toy("run", overwrite=True)
    ours, theirs = (
        {file.relative_to(run.path): data for file, data in contents(run.path).items()}
        for run in (fresh, replaced)
    )
    assert ours.keys() == theirs.keys()
    with_times = {"manifest.json", "report.html", "timing.jsonl", "timing.csv"}
    assert {f.name for f in ours if ours[f] != theirs[f]} <= with_times


def test_inspect_does_not_remove_its_input():
    train_toy("run")
    before = contents("run")
    Path("link.safetensors").symlink_to("run/best.safetensors")
    for source in ("run", "./run/checkpoint.pt", "link.safetensors"):
        assert "would remove" in refusal("inspect", source, "--out", "run", "--overwrite")
    assert contents("run") == before


@pytest.mark.parametrize("made_by", ["now", "0.2.0"])
def test_a_users_files_and_a_linked_captures_folder_stay(digits, made_by):
    shutil.copytree(ROOT / "tests/stored/v1", "run")
    again = ("run", "spec.toml", "--out", "run", *sets(f"data.path={digits}"))
    shutil.copy("run/spec.toml", "spec.toml")
    if made_by == "now":
        rg(*again, "--overwrite")
    Path("run/captures").rename("scratch")
    Path("run/captures").symlink_to(Path("scratch").absolute())
    planted = plant("run", BESIDE_OURS)
    rg(*again, "--resume", *sets("train.max_steps=6"))
    rg("analyze", "run", *sets("analysis.drop_largest=1"))
    rg("analyze", "run", *sets("analysis.drop_largest=2"))
    rg(*again, "--overwrite", *sets("train.max_steps=2"))
    assert intact(planted) and Path("run/captures").is_symlink()
    assert rgcore.open_run("run").captured_steps == [0, 1, 2]
    assert not Path("scratch/fc2.weight/c.3.0.0").exists()


def test_a_recorder_leaves_the_loops_own_files(spec, capsys):
    train_toy("run")
    record("run", overwrite=True)
    assert not Path("run/checkpoint.pt").exists()  # that one was rg's
    planted = plant("run", ["checkpoint.pt", "best.safetensors"])
    model = torch.nn.Linear(12, 10)
    with rgcore.Recorder(model, "run", overwrite=True) as recorder:
        planted |= plant("run", ["metrics.csv", "final.safetensors"])
        recorder.step(loss=2.0)
    assert len(planted) == 4 and "metrics.csv stays as it is" in capsys.readouterr().err
    assert list(rgcore.open_run("run").metrics.loss) == [2.0]
    assert "rg did not write" in refusal("run", spec, "--out", "run", "--overwrite")
    assert intact(planted) and rgcore.open_run("run").status == "complete"


def test_a_runs_list_reaches_nothing_outside_it():
    record("run")
    planted = plant(".", ["outside.txt"]) | plant("elsewhere", ["a.svg"])
    Path("run/link").symlink_to("../elsewhere")
    add_to_list("run", "../outside.txt", "link/a.svg", os.path.abspath("outside.txt"))
    record("run", overwrite=True)
    assert intact(planted)


def test_a_search_by_name_finds_each_file_once():
    train_toy("run")
    for name in ("summary.csv", "manifest.json", "*.html", "checkpoint.pt"):
        assert len(list(Path("run").rglob(name))) == 1
    files = {file.relative_to("run").as_posix() for file in contents("run")}
    known_by_layout = {name for name in files if name.startswith("captures/") or ".npz" in name}
    assert listed("run") == files - known_by_layout


@pytest.mark.figures
def test_a_folder_with_markers_or_none_opens_whole_and_gets_the_list():
    run = record("run")
    names = listed("run")
    for copy in ("marked", "no-empty-files", "no-hidden-files", "cut-list"):
        shutil.copytree("run", copy)
        Path(copy, ".written.json").unlink()
        if copy in ("marked", "no-empty-files"):
            Path(copy, ".written").mkdir()
        if copy == "marked":
            for name in names:
                Path(copy, ".written", name.replace("/", "@")).touch()
        if copy == "cut-list":
            Path(copy, ".written.json").write_text('["manifest.js')
        planted = plant(copy, ["checkpoint.pt", "log/evals.jsonl", "evals.csv", "plots/mine.svg"])
        opened = rgcore.open_run(copy)
        assert opened.metrics.equals(run.metrics) and len(opened.metrics) == 3
        assert opened.weights().keys() == run.weights().keys()
        opened.folder.ledger.claim()
        assert listed(copy) == names and intact(planted)
        assert not Path(copy, ".written").exists()


def test_two_writers_of_the_list_lose_no_name():
    def claim(prefix):
        ledger = Ledger(Path.cwd(), list)
        for number in range(10):
            ledger.claim(f"{prefix}{number}.csv")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(claim, "abc"))
    assert len(listed(".")) == 30


@pytest.mark.parametrize(
    ("gone", "table"), [("log/metrics.jsonl", "metrics.csv"), ("analysis/1/fits.jsonl", "fits.csv")]
)
def test_a_table_stays_if_its_record_is_gone(spec, gone, table):
    train = ("run", spec, "--out", "run", *QUICK)
    rg(*train, *sets("train.max_steps=2"))
    Path("run", gone).unlink()
    before = contents("run")
    for arguments in (("report", "run"), ("analyze", "run"), (*train, "--resume")):
        assert f"{table} is the only copy" in refusal(*arguments, status=1)
    assert contents("run") == before
    Path("run", table).rename("kept.csv")
    rg("report", "run")


def test_an_analysis_goes_only_if_the_new_one_has_all_its_spectra(spec):
    rg("run", spec, "--out", "run", *QUICK)
    rg("analyze", "run", *sets("analysis.drop_largest=1"))
    assert os.listdir("run/analysis") == ["2"]
    Path("run/captures/fc2.weight/c.6.0.0").write_bytes(b"cut")
    rg("analyze", "run", "--skip-damaged")
    assert sorted(os.listdir("run/analysis")) == ["2", "3"]


def test_a_carriage_return_stays_in_its_cell():
    rgcore.inspect({"a\rb": gaussian(9, 12), "c": gaussian(9, 13)}, out="run")
    assert list(pd.read_csv("run/fits.csv").matrix) == ["a\rb", "c"]


def in_this_process(tasks, jobs):
    for task in tasks:
        task.execute(1)
    yield set(), set()


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))]
)
def test_no_sequence_of_commands_changes_a_users_file(spec, seed, monkeypatch):
    monkeypatch.setattr("rg_studies.sweep.sweep.run_locally", in_this_process)
    save_file({"w": gaussian(12, 20)}, "w.safetensors")
    rng, planted, worked = random.Random(seed), {}, set()
    runs = ["a", "sw/base/seed-1"]
    train = (spec, *QUICK, *sets("train.threads=1"))
    rg("run", *train, "--out", "a", *sets("train.max_steps=3"))
    for _ in range(4):
        for folder in (*runs, "sw", "sw/comparison"):
            if Path(folder).exists():
                planted |= plant(folder, [*rng.sample(BESIDE_OURS, 4), rng.choice(LIKE_OURS)])
        longer = sets(f"train.max_steps={rng.randint(4, 9)}")
        commands = {
            "run": ("run", *train, "--out", rng.choice(runs)),
            "resume": ("run", *train, "--out", rng.choice(runs), "--resume", *longer),
            "overwrite": ("run", *train, "--out", rng.choice(runs), "--overwrite"),
            "analyze": ("analyze", rng.choice(runs), *sets(f"analysis.drop_largest={seed + 1}")),
            "report": ("report", rng.choice(runs)),
            "inspect": ("inspect", rng.choice(["w.safetensors", "a"]), "--out", "a", "--overwrite"),
            "compare": ("compare", rng.choice(["sw", "a"]), "--out", "sw/comparison"),
            "sweep": ("sweep", *train, "--out", "sw", *sets("sweep.seeds=[1]"), *longer),
            "record": (),
        }
        for name in rng.sample(list(commands), 6):
            if name == "record":
                with contextlib.suppress(rgcore.InputError):
                    record("a", overwrite=True)
            else:
                result = CliRunner().invoke(command, list(map(str, commands[name])))
                assert "RG_TRACEBACK" not in result.output, result.output
                worked |= {name} if result.exit_code == 0 else set()
            assert intact(planted), name
    assert len(worked) >= 3

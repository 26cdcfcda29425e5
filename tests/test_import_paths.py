"""Components that a spec names by import path or file: when they are imported, and what is kept."""

import json
import os
import pickle
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import tomli_w
from support import refusal, rg, rg_json, sets

import rgcore
from rg_studies.arms import arms_of
from rg_studies.sweep.task import SweepTask
from rgcore.plugin.code_digest import own_files
from rgcore.plugin.registry import Registry
from rgcore.spec.draft import Draft, flatten, parse_assignments
from rgcore.spec.keys import same_component
from rgcore.spec.structure import unstructure

MINE = """
from pathlib import Path

import attrs
from torch import nn

import rgcore
from my_layers import activation

Path(__file__).with_name("imported").touch()
print("hello")


class Net(nn.Sequential):
    def __init__(self, input_size, classes, width=8, schedule="none"):
        super().__init__(nn.Linear(input_size, width), activation(), nn.Linear(width, classes))


@attrs.frozen(kw_only=True)
class Halved:
    notes: Path | None = None
    share: float = 0.5

    def build(self, steps, steps_per_epoch):
        return lambda update, peak, floor: peak * self.share


@attrs.frozen
class Esd:
    def build(self):
        return rgcore.choose("spectrum", "weight-esd").build()


@attrs.frozen
class Store:
    def build(self, folder):
        return rgcore.choose("sink", "tensorstore").build(folder)
"""
TABLE = {
    "data": "rgcore.testing.toy.ToyData",
    "model": {"use": "mine.py:Net", "width": 12},
    "optimizer": {"use": "torch.optim.SGD", "lr": 0.1},
    "schedule": {"use": "mine.py:Halved", "notes": "notes.txt"},
    "train": {"steps": 4, "batch_size": 12, "eval_every": 2},
    "analysis": {"matrices": ["0.weight"], "nulls": [], "metrics": []},
}


@pytest.fixture(autouse=True)
def mine(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(MINE)
    Path("my_layers.py").write_text("from torch.nn import ReLU as activation\n")
    write_spec()
    return Path("mine.py").absolute()


def write_spec(**changes):
    Path("mine.toml").write_text(tomli_w.dumps(TABLE | changes))


def forget_imports():
    """As in a new process."""
    Path("imported").unlink()
    for name in [name for name in sys.modules if name.startswith("rg_file_")]:
        del sys.modules[name]


def test_a_stored_spec_runs_from_any_folder(mine, monkeypatch):
    first = rg_json("run", "mine.toml", "--out", "one")["metrics"]
    assert first["lr_sgd"] == 0.05
    stored = tomllib.loads(Path("one/spec.toml").read_text())
    assert stored["model"] == {"use": f"{mine}:Net", "width": 12}
    assert stored["schedule"]["notes"] == str(mine.with_name("notes.txt"))
    monkeypatch.chdir("one")
    assert (
        rg_json("run", "spec.toml", "--out", "../two")["metrics"]["val_loss"] == first["val_loss"]
    )


@pytest.mark.parametrize("file", ["mine.py", "my_layers.py"])
def test_an_edit_is_changed_code(file):
    rg("run", "mine.toml", "--out", "runs/one", *sets("train.max_steps=2"))
    Path(file).write_text(Path(file).read_text() + "# edited\n")
    again = ("run", "mine.toml", "--out", "runs/one", "--resume")
    assert "mine.py:Net: was" in refusal(*again)
    rg(*again, "--allow-changed-code")
    rg("run", "mine.toml", "--out", "runs/two", *sets("seed=2"))
    assert "code of mine.py:Net" in rg("compare", "runs/one", "runs/two").output


def test_an_edit_takes_effect_in_the_same_process():
    def activation():
        [arm] = arms_of(Draft(TABLE, ""), {}, Registry.discover()).arms
        return type(arm.spec.model.build(rgcore.DataInfo("features", 3, 2)).module[1]).__name__

    assert activation() == "ReLU"
    Path("my_layers.py").write_text("from torch.nn import Sigmoid as activation\n")
    assert activation() == "Sigmoid"


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"analysis": TABLE["analysis"] | {"spectra": ["mine.py:Esd"]}},
        {"capture": {"use": "mine.py:Store"}},
    ],
)
def test_reading_a_run_imports_nothing(changes):
    write_spec(**changes)
    rg("run", "mine.toml", "--out", "run")
    forget_imports()
    rg("report", "run")
    rg("compare", "run")
    rg("inspect", "run", "--out", "inspected")
    run = rgcore.open_run("run")
    assert len(run.fits) and len(run.weights()) == 4
    analyze = ("analyze", "run", *sets("analysis.drop_largest=1"))
    if changes:
        assert "only rg run, rg check and rg sweep import" in refusal(*analyze)
    else:
        rg(*analyze)
    if "capture" in changes:
        with pytest.raises(rgcore.InputError, match="named by its path"):
            run.matrix("0.weight", 0)
    elif changes:
        rg(*analyze, *sets("analysis.spectra=[weight-esd]"))
    assert not Path("imported").exists()


def test_a_resume_imports_what_the_spec_names_and_not_what_the_folder_does():
    Path("theirs.py").write_text("open('theirs.ran', 'w').close()\n")
    rg("run", "mine.toml", "--out", "run")
    manifest = Path("run/manifest.json")
    record = json.loads(manifest.read_text())
    record["spec"]["analysis"]["spectra"] = [{"use": "theirs.py:Esd"}]
    manifest.write_text(json.dumps(record))
    assert "named by its path" in refusal("run", "mine.toml", "--out", "run", "--resume")
    assert not Path("theirs.ran").exists()


@pytest.mark.slow
def test_a_sweep_runs_and_is_qualified_without_importing(mine, monkeypatch):
    grid = {"optimizer": ["torch.optim.Adam", "torch.optim.NAdam"]}
    write_spec(sweep={"seeds": [1], "grid": grid})
    states = rg_json("sweep", "mine.toml", "--out", "sweep")
    assert [each["arm"] for each in states] == [f"optimizer={x}" for x in grid["optimizer"]]
    forget_imports()
    monkeypatch.chdir("sweep")
    rg("compare", ".")
    following = rg_json("qualify", ".")["next_spec"]
    assert not mine.with_name("imported").exists()
    assert len(rg_json("check", following)["arms"]) == 2
    mine.write_text(MINE + "# edited\n")
    assert "code has changed" in refusal("qualify", ".")


@pytest.mark.slow
def test_a_pickled_task_runs_in_another_process_and_folder(tmp_path):
    [arm] = arms_of(Draft(TABLE, ""), {}, Registry.discover()).arms
    task = SweepTask("base", 1337, tmp_path / "sweep" / "run", unstructure(arm.spec))
    os.mkdir("node")
    job = "import pickle, sys; pickle.load(sys.stdin.buffer).execute(1)"
    subprocess.run([sys.executable, "-c", job], input=pickle.dumps(task), cwd="node", check=True)
    assert task.status() == "complete", task.state()


@pytest.mark.parametrize(
    ("use", "words"),
    [
        ("nowhere.py:Net", "there is no file"),
        ("mine.py:Nett", 'has no Nett. Did you mean "Net"?'),
        ("mine.py", 'as in "mine.py:Net"'),
        ("absent.Net", 'Install it, or name a file, as in "absent.py:Net"'),
        ("torch.nn.linear", 'Did you mean "Linear"?'),
        ("math.pi", "is a float, not a class or a function"),
        ("broken.py:Net", "at line 2: ZeroDivisionError"),
        ("exits.py:Net", "SystemExit"),
        ("prose.py:Net", "SyntaxError"),
        ("torch.optim.SGD", "SGD is no model"),
        ("mlp4", 'there is no model "mlp4"'),
    ],
)
def test_a_wrong_path_gets_one_message(use, words):
    Path("broken.py").write_text("import math\n1 / 0\n")
    Path("exits.py").write_text("raise SystemExit(3)\n")
    Path("prose.py").write_text("This is no code.\n")
    assert words in refusal("check", "mine.toml", *sets(f"model={use}"))


def test_tables_call_a_component_by_its_dotted_path():
    use = "rg_builtin.analysis_configs.UpdateEsd"
    run = rgcore.run(TABLE, "run", {"analysis.spectra": [use, "update-esd"]})
    assert set(run.summary.spectrum) == {use, "update-esd"}
    assert run.spectrum("0.weight", use).tolist() == run.spectrum("0.weight", "update-esd").tolist()


def test_other_kinds_need_a_config_class():
    assert "not a class with a build()" in refusal("check", "mine.toml", *sets("schedule=math.cos"))


def test_a_file_may_be_in_a_package_and_saved_by_any_editor():
    folder = Path("my models.v2/my_nets")
    folder.mkdir(parents=True)
    (folder / "__init__.py").touch()
    (folder / "parts.py").write_text("from torch.nn import Linear\n")
    source = "from .parts import Linear\r\ndef net(classes):\r\n    return Linear(72, classes)\r\n"
    (folder / "net.py").write_bytes(source.encode("utf-8-sig"))
    changes = sets(f"model={folder}/net.py:net", "analysis.matrices=")
    assert rg_json("check", "mine.toml", *changes)["parameters"] == 73 * 6


def test_overrides_reach_names_with_dots_and_colons():
    table = TABLE | {"interventions": ["my.code.Clip", "lib/mine.py:Brake"]}
    table["sweep"] = {"arms": {"torch.optim.SGD": {}}}
    changes = [
        "interventions.my.code.Clip.at=2",
        "interventions.mine.py:Brake.at=3",
        "interventions.Brake.by=4",
        "sweep.arms.torch.optim.SGD.train.steps=5",
        "model=./mine.py:Net",
        "model.schedule=slow",
    ]
    draft = Draft(table, "").override(parse_assignments(changes))
    clip, brake = draft.table["interventions"]
    assert (clip["at"], brake["at"], brake["by"]) == (2, 3, 4)
    assert draft.holds("interventions.my.code.Clip.at")
    assert draft.table["sweep"]["arms"] == {"torch.optim.SGD": {"train": {"steps": 5}}}
    assert draft.table["model"] == {"use": "./mine.py:Net", "width": 12, "schedule": "slow"}


def test_which_names_mean_one_component(mine):
    assert same_component("muon", "builtin:muon")
    assert same_component("mine.py:Net", f"{mine}:Net")
    assert same_component("torch.optim.SGD", "torch.optim:SGD")
    assert not same_component("mlp3", "mine.py:mlp3")
    assert not same_component("mine.py:Net", "other/mine.py:Net")


def test_an_option_that_is_a_list_of_tables_counts_whole_in_the_recipe():
    assert flatten({"layers": [{"a": 1}, {"a": 2}]}) != flatten({"layers": [{"a": 3}, {"a": 2}]})


def test_the_files_of_a_library_that_is_installed_beside_the_users_are_not_followed(tmp_path):
    files = {
        "mine.py": "import helper, library, torch",
        "helper.py": "",
        "library/__init__.py": "from . import deep",
        "library/deep.py": "",
        "library-1.dist-info/RECORD": "library/__init__.py,,\nlibrary/deep.py,,\n",
        "torch/__init__.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    followed = ("mine.py", "helper.py", "library/__init__.py")
    assert own_files(tmp_path / "mine.py") == [tmp_path / name for name in followed]

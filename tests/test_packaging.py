"""Wheels, in an environment that borrows this one's libraries but not its rg."""

import ast
import json
import shutil
import site
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from support import ROOT, refusal, rg

from rgcore.plugin.hooks import HOOK_OF_KIND

PLUGINS = sorted(path.parent for path in ROOT.glob("plugins/*/pyproject.toml"))
PUBLIC = {"rgcore", *(f"rgcore.{x}" for x in ("factors", "flows", "kernels", "optim", "testing"))}
NOT_SOURCE = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
pytestmark = pytest.mark.xdist_group("packaging")


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())


def test_the_root_lists_every_plugin_and_package():
    root = project(ROOT)
    own = {
        k: v for p in PLUGINS for k, v in project(p)["project"]["entry-points"]["rgcore"].items()
    }
    bundled = root["project"]["entry-points"]["rgcore.bundled"]
    assert len(own) == 6 and bundled == {name: f"_rg_bundled.{x}" for name, x in own.items()}
    expected = {
        ".".join(p.parent.relative_to(ROOT).parts) for p in ROOT.glob("rgcore/**/__init__.py")
    }
    expected |= {
        f"_rg_bundled.{x}" for p in PLUGINS for x in project(p)["tool"]["setuptools"]["packages"]
    }
    assert set(root["tool"]["setuptools"]["packages"]) == expected | {"_rg_bundled.specs"}
    needs = {need for p in PLUGINS for need in project(p)["project"]["dependencies"]}
    assert needs == set(root["project"]["optional-dependencies"]["gpt"])


def test_plugins_and_examples_use_only_the_public_api():
    imported = set()
    for file in (*ROOT.glob("plugins/*/rg_*/*.py"), *ROOT.glob("examples/*/rg_*/*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module)
    assert "rgcore" in imported
    assert {name for name in imported if name.lstrip("_").startswith("rg")} <= PUBLIC


class Environment:
    def __init__(self, folder):
        self.source = shutil.copytree(ROOT, folder / "source", ignore=NOT_SOURCE)
        venv.create(folder / "env")
        self.bin = folder / "env" / "bin"
        (packages,) = folder.glob("env/lib/*/site-packages")
        (libraries := folder / "libraries").mkdir()
        for item in Path(site.getsitepackages()[0]).iterdir():
            if "rgcore" not in item.name and not item.name.startswith(("rg_", "__")):
                (libraries / item.name).symlink_to(item)
        (packages / "libraries.pth").write_text(f"{libraries}\n")
        self.install(self.source)

    def run(self, program, *arguments, cwd=None):
        command = [self.bin / program, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def install(self, *folders):
        self.run("python", "-m", "pip", "install", "--no-index", "--no-build-isolation", *folders)

    def providers(self):
        listed = json.loads(self.run("rg", "list-plugins", "--json"))
        assert {plugin["status"] for plugin in listed} == {"ok"}
        return {plugin["name"]: plugin["provider"] for plugin in listed}


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("packaging"))


def test_each_plugin_replaces_its_bundled_copy_and_uninstalls_cleanly(environment):
    bundled = environment.providers()
    environment.install(*(environment.source / "plugins" / plugin.name for plugin in PLUGINS))
    assert environment.providers() == bundled | {p.name: f"rg-{p.name}" for p in PLUGINS}
    short = ("run", "specs/mnist_sct.toml", "--set", "train.max_steps=3", "--set", "optimizer=muon")
    first = json.loads(environment.run("rg", *short, "--json"))
    environment.run("python", "-m", "pip", "uninstall", "--yes", *(f"rg-{p.name}" for p in PLUGINS))
    assert environment.providers() == bundled
    assert json.loads(environment.run("rgcore", *short, "--json", "--overwrite")) == first


def test_new_plugins_of_every_kind_and_the_examples_work_unedited(environment):
    for kind in HOOK_OF_KIND:
        environment.run("rg", "new-plugin", kind, f"my-{kind}")
    folders = [*Path.cwd().glob("my-*"), *environment.source.glob("examples/*/")]
    environment.install(*folders)
    assert (
        len(folders) == 14 and {folder.name for folder in folders} <= environment.providers().keys()
    )
    copies = [shutil.copytree(folder, Path("copies", folder.name)) for folder in folders]
    environment.run("python", "-m", "pytest", "--quiet", *copies)
    environment.run("rg", "run", "spec.toml", cwd="my-spectrum")
    assert "my-spectrum" in environment.run("rg", "my-command", "my-spectrum/runs/spec")


def test_new_plugin_refuses_bad_names():
    rg("new-plugin", "spectrum", "mine")
    for name, cause in (("mine", "already exists"), ("../x", "cannot name"), ("log-flow", "taken")):
        assert cause in refusal("new-plugin", "spectrum", name)


def test_the_component_reference_is_current():
    written = subprocess.run(
        [sys.executable, ROOT / "tools/write_reference.py", "out.md"], check=True
    )
    assert Path(written.args[-1]).read_text() == (ROOT / "docs/reference.md").read_text(), (
        "run: make docs"
    )

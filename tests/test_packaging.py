"""Wheels, in an environment that borrows this one's libraries but not its rg."""

import json
import runpy
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from support import HOOK_OF_KIND, ROOT, refusal, rg
from wheels import Environment

from rgcore.plugin.hooks import API_ADDITIONS, API_VERSION, host_hooks

PLUGINS = sorted(path.parent for path in ROOT.glob("plugins/*/pyproject.toml"))
pytestmark = pytest.mark.xdist_group("packaging")


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())


def test_the_root_bundles_every_plugin_under_a_private_name_and_has_what_they_need():
    bundled = {point.name: point.value for point in metadata.entry_points(group="rgcore.bundled")}
    for plugin in PLUGINS:
        ((name, package),) = project(plugin)["project"]["entry-points"]["rgcore"].items()
        assert bundled[name] == f"_rg_bundled.{package}"
    root = project(ROOT)
    needs = {need for p in PLUGINS for need in project(p)["project"]["dependencies"]}
    extras = root["project"]["optional-dependencies"].values()
    assert needs <= set(root["project"]["dependencies"]).union(*extras)


def test_every_shipped_plugin_declares_the_api_that_it_needs():
    points = metadata.entry_points(group="rgcore.bundled")
    assert points.names == {
        package.parent.name for package in ROOT.glob("plugins/*/rg_*/") if package.suffix == ""
    }
    for point in points:
        version, additions = point.load().RG_API_VERSION
        assert version == API_VERSION and additions <= API_ADDITIONS, point.name


@pytest.mark.parametrize("kind", HOOK_OF_KIND)
def test_a_new_plugin_declares_the_current_api(kind):
    rg("new-plugin", kind, "mine")
    front = Path("mine/rg_mine/__init__.py").read_text()
    assert f"\nRG_API_VERSION = ({API_VERSION}, {API_ADDITIONS})\n" in front


def test_a_new_optimizer_refuses_a_floor_above_its_peak():
    rg("new-plugin", "optimizer", "mine")
    config = runpy.run_path("mine/rg_mine/__init__.py")["MineConfig"]
    with pytest.raises(ValueError, match=r"min_lr .* is above lr"):
        config(lr=0.1, min_lr=1.0)


def test_the_plugin_reference_names_every_hook():
    page = (ROOT / "docs/reference/plugins.md").read_text()
    hooks = set(host_hooks()) | set(HOOK_OF_KIND.values())
    assert [hook for hook in hooks if f"`{hook}" not in page] == []


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("packaging"))


@pytest.mark.slow
def test_each_plugin_replaces_its_bundled_copy_and_uninstalls_cleanly(environment):
    bundled = environment.providers()
    environment.install(*(environment.source / "plugins" / plugin.name for plugin in PLUGINS))
    assert environment.providers() == bundled | {p.name: f"rg-{p.name}" for p in PLUGINS}
    short = ("run", "specs/mnist_sct.toml", "--set", "train.max_steps=3", "--set", "optimizer=muon")
    first = json.loads(environment.run("rg", *short, "--json"))
    environment.uninstall(*(f"rg-{p.name}" for p in PLUGINS))
    assert environment.providers() == bundled
    assert json.loads(environment.run("rgcore", *short, "--json", "--overwrite")) == first


@pytest.mark.slow
def test_new_plugins_of_every_kind_and_the_examples_work_unedited(environment):
    for kind in (*HOOK_OF_KIND, "model-spectrum"):
        environment.run("rg", "new-plugin", kind, f"my-{kind}", cwd=Path.cwd())
    folders = [*Path.cwd().glob("my-*"), *environment.source.glob("examples/*/")]
    environment.install(*folders)
    assert {f"my-{kind}" for kind in HOOK_OF_KIND} < {folder.name for folder in folders}
    assert {folder.name for folder in folders} <= environment.providers().keys()
    copies = [shutil.copytree(folder, Path("copies", folder.name)) for folder in folders]
    environment.run("python", "-m", "pytest", "--quiet", *copies, cwd=Path.cwd())
    environment.run("rg", "run", "spec.toml", cwd="my-spectrum")
    assert "my-spectrum" in environment.run("rg", "my-command", "runs/spec", cwd="my-spectrum")


def test_new_plugin_refuses_bad_names():
    rg("new-plugin", "spectrum", "mine")
    for name, cause in (("mine", "already exists"), ("../x", "cannot name"), ("log-flow", "taken")):
        assert cause in refusal("new-plugin", "spectrum", name)


def test_the_component_reference_is_current():
    subprocess.run([sys.executable, ROOT / "tools/write_reference.py", "."], check=True)
    for name in ("keys.md", "python.md"):
        assert Path(name).read_text() == (ROOT / "docs/reference" / name).read_text(), (
            "run: make docs"
        )

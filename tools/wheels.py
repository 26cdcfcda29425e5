"""Runs each plugin's tests against its own wheel, installed alone beside the host's.

python tools/wheels.py [PLUGIN...]
"""

import argparse
import json
import os
import shutil
import site
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PLUGINS = sorted(file.parent.name for file in ROOT.glob("plugins/*/pyproject.toml"))
NOT_SOURCE = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
PYTEST_SETTINGS = "[pytest]\nmarkers =\n    slow\n    figures\n    xdist_group\n"


class Environment:
    """The host's wheel, in an environment that borrows this one's libraries but not its rg."""

    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "env" / "bin"
        self.source = shutil.copytree(ROOT, folder / "source", ignore=NOT_SOURCE)
        venv.create(folder / "env")
        (self.packages,) = folder.glob("env/lib/*/site-packages")
        (libraries := folder / "libraries").mkdir()
        for item in Path(site.getsitepackages()[0]).iterdir():
            if "rgcore" not in item.name and not item.name.startswith(("rg_", "_rg_", "__")):
                (libraries / item.name).symlink_to(item)
        (self.packages / "libraries.pth").write_text(f"{libraries}\n")
        self.variables = {"OMP_NUM_THREADS": "1", **os.environ, "RG_CACHE": str(folder / "cache")}
        self.variables.pop("PYTHONPATH", None)
        self.install(self.source)

    def run(self, program, *arguments, cwd=None):
        command, where = [self.bin / program, *arguments], cwd or self.folder
        done = subprocess.run(
            command, capture_output=True, text=True, cwd=where, env=self.variables
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def install(self, *folders):
        """pip builds a wheel of each folder, and installs that."""
        self.run("python", "-m", "pip", "install", "--no-index", "--no-build-isolation", *folders)

    def uninstall(self, *names):
        self.run("python", "-m", "pip", "uninstall", "--yes", *names)

    def providers(self):
        listed = json.loads(self.run("rg", "list-plugins", "--json"))
        assert {plugin["status"] for plugin in listed} == {"ok"}, listed
        return {plugin["name"]: plugin["provider"] for plugin in listed}


def check_alone(environment, name):
    """Returns pytest's last line, or raises AssertionError with all that it said."""
    source, bundled = environment.source / "plugins" / name, environment.providers()
    assert (source / "tests").is_dir(), "It has no tests."
    work = environment.folder / "work" / name
    shutil.copytree(source / "tests", work / "tests")
    (work / "pytest.ini").write_text(PYTEST_SETTINGS)
    # Out of the way, so that a test that reaches for it fails.
    copy = environment.packages / "_rg_bundled" / f"rg_{name.replace('-', '_')}"
    hidden = copy.rename(environment.folder / copy.name)
    try:
        environment.install(source)
        assert environment.providers() == bundled | {name: f"rg-{name}"}, "It replaced nothing."
        arguments = ("--quiet", "--tb=short", "--import-mode=importlib", "tests")
        return environment.run("python", "-m", "pytest", *arguments, cwd=work).splitlines()[-1]
    finally:
        environment.uninstall(f"rg-{name}")
        hidden.rename(copy)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PLUGIN", help=", ".join(PLUGINS))
    names, failed = parser.parse_args().names or PLUGINS, []
    if unknown := set(names) - set(PLUGINS):
        parser.error(f"no plugin {', '.join(unknown)}; choose from {', '.join(PLUGINS)}")
    with tempfile.TemporaryDirectory(prefix="rg-wheels-") as scratch:
        environment = Environment(Path(scratch))
        for name in names:
            try:
                print(f"{name}: {check_alone(environment, name)}", flush=True)
            except AssertionError as error:
                print(f"{name} failed:\n{error}", flush=True)
                failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)

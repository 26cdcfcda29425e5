"""Release 0.3.0, from this clone's history, in a folder of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VERSION = "0.3.0"
COMMIT = "31878a1"


def is_in_history() -> bool:
    """It is not in a shallow clone, or in a copy of the files alone."""
    command = ["git", "-C", ROOT, "cat-file", "-e", f"{COMMIT}^{{commit}}"]
    return bool(shutil.which("git")) and not subprocess.run(command, capture_output=True).returncode


def python_with(*folders: Path) -> list[str]:
    """A command for this Python, with these folders first on its path and without the cwd."""
    return ["env", f"PYTHONPATH={os.pathsep.join(map(str, folders))}", sys.executable, "-P"]


def install(folder: Path) -> Path:
    """Returns the folder to give `python_with`. The release shares this Python's libraries."""
    archive, source, site = folder / "source.zip", folder / "source", folder / "site"
    subprocess.run(["git", "-C", ROOT, "archive", "--output", archive, COMMIT], check=True)
    shutil.unpack_archive(archive, source)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--target", site, source]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", *offline]
    subprocess.run(pip, check=True, capture_output=True)
    program = "import rgcore, importlib.metadata as m; print(m.version('rgcore'), rgcore.__file__)"
    found = subprocess.check_output([*python_with(site), "-c", program], text=True)
    assert found.startswith(f"{VERSION} {site}"), found
    return site

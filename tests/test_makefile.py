"""`make demo`, in an empty folder and with stand-ins for Python and pip."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")
PYTHON = """#!/bin/sh
case $1 in
  --version) echo Python 3.{minor}.0 ;;
  -c) exec "{real}" -S -c "import sys; sys.version_info = (3, {minor}, 0); $2" ;;
  -m) [ "$3" != --clear ] || rm -rf .venv
      mkdir -p .venv/bin && cp -n "$0" .venv/bin/python
      cp tool .venv/bin/pip; cp tool .venv/bin/rg ;;
esac
"""


@pytest.fixture(autouse=True)
def _checkout(_isolated):
    for name in ("Makefile", "pyproject.toml", "setup.py", "constraints.txt"):
        shutil.copy(ROOT / name, name)
    scripts = {
        f"py{minor}": PYTHON.format(minor=minor, real=sys.executable) for minor in (9, 11, 12)
    }
    for name, text in (scripts | {"tool": '#!/bin/sh\necho "${0##*/} $*" >> calls\n'}).items():
        Path(name).write_text(text)
        Path(name).chmod(0o755)


def demo(*arguments):
    return make("demo", *arguments)


def make(*arguments):
    """What make said, and the calls of pip and rg."""
    Path("calls").write_text("")
    plain = {"PATH": os.environ["PATH"]}  # without the settings of a make that runs these tests
    done = subprocess.run(["make", *arguments], capture_output=True, text=True, env=plain)
    calls = Path("calls").read_text().splitlines()
    assert bool(done.returncode) == (not calls), done.stderr
    return done.stdout + done.stderr, calls


def test_an_old_python_is_refused_and_its_environment_replaced():
    said, calls = demo("PYTHON=./py9")
    assert "needs Python 3.11 or later, and ./py9 is Python 3.9.0" in said
    assert not calls and not Path(".venv").exists()

    subprocess.run(["./py9", "-m", "venv", ".venv"], check=True)
    said, (install, run) = demo("PYTHON=./py11")
    assert Path(".venv/bin/python").read_text() == Path("py11").read_text()
    assert "3 GB" in said and "--quiet" not in install and run.startswith("rg run")


def test_a_working_environment_is_kept_until_another_python_is_asked_for():
    demo("PYTHON=./py11")
    Path(".venv/mine").touch()
    assert len(demo()[1]) == len(demo("PYTHON=./py11")[1]) == 1
    os.utime(".venv/installed", (0, 0))
    assert len(demo()[1]) == 2 and not demo("PYTHON=./py9")[1] and Path(".venv/mine").exists()
    assert len(demo("PYTHON=./py12")[1]) == 2
    assert Path(".venv/bin/python").read_text() == Path("py12").read_text()


def test_torch_may_come_from_another_index_and_is_always_pinned():
    _, (torch, rest, _) = demo("PYTHON=./py11", "TORCH_INDEX=file:///cpu")
    assert torch.endswith("--index-url file:///cpu torch") and "--index-url" not in rest
    assert all("--constraint constraints.txt" in call for call in (torch, rest))


def test_the_demo_installs_no_test_tools_and_the_tests_add_them():
    _, (install, _) = demo("PYTHON=./py11")
    assert install.endswith("--editable .")
    Path(".venv/mine").touch()
    _, (tools,) = make("install")
    assert tools.endswith("--editable .[dev]")
    assert Path(".venv/mine").exists()

import json
from pathlib import Path

import pytest
import tomli_w
from click.testing import CliRunner

import rgcore
from rgcore.cli import rg


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RG_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def check():
    """`rg check` of some tables, with `source` in mine.py. Gives the row of each parameter."""

    def run(source="", **tables):
        Path("mine.py").write_text(f"import torch\nfrom torch import nn\n{source}")
        toy = {"data": "rgcore.testing.toy.ToyData", "model": "rgcore.testing.toy.ToyModel"}
        Path("spec.toml").write_text(tomli_w.dumps(toy | {"optimizer": "adamw"} | tables))
        result = CliRunner().invoke(rg, ["check", "spec.toml", "--json"], catch_exceptions=False)
        if result.exit_code == 2:
            raise rgcore.InputError(result.stderr)
        assert result.exit_code == 0, result.output
        return {row["parameter"]: row for row in json.loads(result.stdout)["routing"]}

    return run

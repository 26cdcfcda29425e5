import json
import sys

import pytest
from click.testing import CliRunner

import rgcore


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def rg_fit():
    """What `rg fit ARGUMENTS --json` prints."""
    plugin = sys.modules[type(rgcore.choose("fitter", "clauset").config).__module__]

    def run(*arguments):
        words = [*map(str, arguments), "--json"]
        result = CliRunner().invoke(plugin.rg_commands()["fit"], words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    return run


@pytest.fixture(scope="session")
def refusal(rg_fit):
    """The message with which `rg fit ARGUMENTS` is refused."""

    def run(*arguments):
        with pytest.raises(rgcore.InputError) as refused:
            rg_fit(*arguments)
        return str(refused.value)

    return run

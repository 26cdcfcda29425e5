import pytest


@pytest.fixture(autouse=True)
def _own_folder(tmp_path_factory, tmp_path, monkeypatch):
    monkeypatch.setenv("RG_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.chdir(tmp_path)
